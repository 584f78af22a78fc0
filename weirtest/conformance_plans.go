package weirtest

import (
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir"
)

// planChecks are about one key under several sets of numbers.
func planChecks() []check {
	hourly := weir.FixedWindow(10, time.Hour).Named("hour")
	checks := []check{
		{"plan/Pairing", rules(weir.TokenBucket(1, minute, 20).Named("burst"), hourly), pairing},
		{"plan/ParentKeepsPairing", rules(hourly), parentKeepsPairing},
		{"plan/token/LastRate", rules(weir.TokenBucket(1, time.Hour, 10)), lastRate},
		{"plan/leaky/LastRate", rules(weir.LeakyBucket(1, time.Hour, 10)), lastRate},
		{"plan/sliding/WholeCountWeighs", rules(weir.SlidingWindow(10, 10*minute)), wholeCountWeighs},
	}
	for _, p := range profiles() {
		add := func(name string, run func(*subject)) {
			checks = append(checks, check{"plan/" + p.rule.Algorithm.String() + "/" + name, rules(p.rule), run})
		}
		add("OneUsage", p.oneUsage)
		add("OneBlock", p.oneBlock)
		add("OwnNumbers", p.ownNumbers)
		add("ConcurrentPlans", p.concurrentPlans)
	}
	return checks
}

// onPlan returns checks that run on a plan, whose parent has other limits and rates.
func onPlan(checks []check) (planned []check) {
	for _, c := range checks {
		parent := slices.Clone(c.rules)
		for i, r := range parent {
			parent[i] = resized(r, r.Capacity()/2+1)
			if r.Burst > 0 {
				parent[i].Limit *= 3
			}
		}
		planned = append(planned, check{"plan/" + c.name, parent, func(s *subject) { c.run(s.plan(c.rules...)) }})
	}
	return planned
}

// plan returns the subject for a new plan, on the same key.
func (s *subject) plan(rules ...weir.Rule) *subject {
	s.t.Helper()
	backend, err := weir.WithRules(s.backend, slices.Clone(rules)...)
	s.must("WithRules", err)
	plan := *s
	plan.backend, plan.rules = backend, rules
	return &plan
}

func pairing(s *subject) {
	bucket, hourly := s.rules[0], s.rules[1]
	s.take(4, passes(6, time.Hour).by(1))
	for _, c := range []struct {
		named string // by the error
		rules []weir.Rule
	}{
		{"hour", rules(bucket)},
		{"extra", rules(bucket, hourly, hourly.Named("extra"))},
		{"burst", rules(weir.LeakyBucket(1, minute, 20).Named("burst"), hourly)},
		{"hour", rules(bucket, weir.SlidingWindow(10, time.Hour).Named("hour"))},
		{"hour", rules(bucket, weir.FixedWindow(10, minute).Named("hour"))},
		{"hour", rules(bucket, resized(hourly, 0))},
	} {
		if _, err := weir.WithRules(s.backend, c.rules...); err == nil || !strings.Contains(err.Error(), c.named+"=") {
			s.fail("WithRules of %v returned %v; want an error that names %q", c.rules, err, c.named)
		}
	}
	s.expectRules()

	plan := s.plan(weir.TokenBucket(1, time.Hour, 30), weir.FixedWindow(7, time.Hour))
	plan.rules = rules(plan.rules[0].Named("burst"), plan.rules[1].Named("hour"))
	plan.expectRules()
	plan.take(1, passes(2, time.Hour).by(1))
	plan.plan(bucket, resized(hourly, 8)).take(1, passes(2, time.Hour).by(1))
}

func parentKeepsPairing(s *subject) {
	plan := s.plan(resized(s.rules[0], 20))
	plan.take(4, passes(16, time.Hour))
	if other := weir.FixedWindow(10, minute).Named("hour"); s.trySetRules(other) == nil {
		s.fail("SetRules accepted %v, which does not pair with a plan", other)
	}
	s.expectRules()
	plan.take(0, passes(16, time.Hour))
}

// The parent's bucket holds 10, and gains one an hour.
func lastRate(s *subject) {
	every := func(period time.Duration) *subject {
		r := resized(s.rules[0], 100)
		r.Period = period
		return s.plan(r)
	}
	fast, middling := every(minute), every(10*minute)
	s.take(10, passes(0, 10*time.Hour))
	fast.take(91, limited(90, time.Hour, 10*time.Hour)) // a denial leaves the rate alone
	fast.take(0, passes(90, 10*time.Hour))
	middling.take(2, passes(88, 120*minute))
	s.at(20 * minute)
	taken := fast.take(90, passes(0, 100*minute)) // units are kept, not time
	s.take(1, limited(0, 91*minute, 100*minute))
	s.settle(taken, -10) // so does a refund
	s.take(0, passes(0, 90*minute))
	s.settle(taken, 1) // a charge keeps twice the caller's capacity
	fast.take(0, passes(80, 20*time.Hour))
}

func wholeCountWeighs(s *subject) {
	s.plan(resized(s.rules[0], 100)).take(100, passes(0, 20*minute))
	s.at(15 * minute)
	s.take(1, limited(0, 246*time.Second, 5*minute)) // until the hundred weigh nine
}

// oneUsage spends five times the parent's capacity under a larger plan.
func (p profile) oneUsage(s *subject) {
	retry := p.retry
	switch p.rule.Algorithm {
	case weir.AlgorithmTokenBucket, weir.AlgorithmLeakyBucket:
		retry = 41 * minute
	case weir.AlgorithmSlidingWindow:
		retry = 20*minute - 108*time.Second // until the fifty weigh nine
	}
	s.take(4, p.using(4))
	large := s.plan(resized(p.rule, 50))
	s.take(6, p.using(10))
	taken := large.take(40, passes(0, p.resetAfter(50)))
	for range 2 { // going back and forth forgives nothing
		s.take(1, limited(0, retry, p.resetAfter(50)))
		s.take(11, impossible(0, p.resetAfter(50)))
		large.take(0, passes(0, p.resetAfter(50)))
	}
	s.settle(taken, -40)
	large.take(0, passes(40, p.resetAfter(10)))
	large.on("other").take(1, passes(49, p.resetAfter(1)))
}

func (p profile) oneBlock(s *subject) {
	large := s.plan(resized(p.rule, 50))
	s.take(4, p.using(4))
	large.block(time.Hour)
	s.take(1, blocked(6, time.Hour, p.resetAfter(4)))
	s.reset()
	large.take(50, passes(0, p.resetAfter(50)))
	large.reset()
	s.take(10, p.using(10))
}

// SetRules changes the numbers of the backend that it is called on, and no usage.
func (p profile) ownNumbers(s *subject) {
	plan, sibling := s.plan(resized(p.rule, 20)), s.plan(resized(p.rule, 30))
	s.take(10, p.using(10))
	s.setRules(resized(p.rule, 2))
	plan.take(0, passes(10, p.resetAfter(10)))
	plan.setRules(resized(p.rule, 15))
	plan.take(1, passes(4, p.resetAfter(11)))
	sibling.take(0, passes(19, p.resetAfter(11)))
	s.take(0, passes(0, p.resetAfter(11)))
	s.expectRules()
}

// Three plans race for a key. The largest holds 10, and calls more often than that.
func (p profile) concurrentPlans(s *subject) {
	callers := []*subject{s}
	for i := range int64(2) {
		r := resized(p.rule, 4+3*i)
		if r.Burst > 0 {
			r.Limit += 1 + i
		}
		callers = append(callers, s.plan(r))
	}
	for round := range rushRounds {
		decisions := make([]weir.Decision, 63)
		s.together(len(decisions), func(i int) (err error) {
			decisions[i], err = callers[i%len(callers)].backend.TakeContext(s.t.Context(), strconv.Itoa(round), 1)
			return err
		})
		var used []int64
		for _, d := range decisions {
			if d.Allowed {
				used = append(used, d.Limit-d.Remaining)
			}
		}
		slices.Sort(used)
		if want := []int64{1, 2, 3, 4, 5, 6, 7, 8, 9, 10}; !slices.Equal(used, want) {
			s.fail("the calls that passed left %v units in use; want %v", used, want)
		}
	}
}
