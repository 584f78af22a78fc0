package weirtest

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/weir/weir"
)

// planChecks are about one key under several sets of numbers.
func planChecks() []check {
	checks := []check{
		{"plan/token/LastRate", rules(weir.TokenBucket(1, time.Hour, 10)), lastRate},
		{"plan/leaky/LastRate", rules(weir.LeakyBucket(1, time.Hour, 10)), lastRate},
		{"plan/token/Upgrade", rules(weir.TokenBucket(100, time.Hour, 100)), upgrade},
		{"plan/token/PeekMovesNothing", rules(weir.TokenBucket(100, time.Hour, 100)), peekMovesNothing},
		{"plan/token/GivenUpWait", rules(weir.TokenBucket(1000, day, 1000)), givenUpWait},
		{"plan/sliding/WholeCountWeighs", rules(weir.SlidingWindow(10, 10*minute)), wholeCountWeighs},
	}
	for _, p := range profiles() {
		add := func(name string, run func(*subject)) {
			checks = append(checks, check{"plan/" + p.rule.Algorithm.String() + "/" + name, rules(p.rule), run})
		}
		add("OneUsage", p.oneUsage)
		add("SettleUnderSmallPlan", p.settleUnderSmallPlan)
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
			if isBucket(r) {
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

// planIfAny is plan for a suite that a backend without plans may run too.
func (s *subject) planIfAny(rules ...weir.Rule) *subject {
	s.t.Helper()
	if _, err := weir.WithRules(s.backend, slices.Clone(rules)...); errors.Is(err, errors.ErrUnsupported) {
		s.t.Skipf("%T has no plans", s.backend)
	}
	return s.plan(rules...)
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
	fast.takeFaster(91, limited(90, minute, 10*minute)) // even a denial speeds the key up
	s.take(1, limited(0, minute, 10*minute))            // and none slows it down
	middling.take(2, passes(88, 120*minute))            // but a charge does
	s.at(20 * minute)
	taken := fast.take(90, passes(0, 100*minute)) // units are kept, not time
	s.take(1, limited(0, 91*minute, 100*minute))
	s.settle(taken, -10) // a refund leaves the rate alone
	s.take(0, passes(0, 90*minute))
	s.settle(taken, 1)
	s.take(0, passes(0, 91*time.Hour))
	fast.takeFaster(0, passes(9, 91*minute))
}

// A key that has drained a slow plan waits only as long as its new one says.
func upgrade(s *subject) {
	s.take(100, passes(0, time.Hour))
	fast := s.plan(weir.TokenBucket(100, minute, 100))
	fast.takeFaster(50, limited(0, 30*time.Second, minute))
	s.at(30 * time.Second)
	fast.take(50, passes(0, minute))
}

func peekMovesNothing(s *subject) {
	s.take(100, passes(0, time.Hour))
	fast := s.plan(weir.TokenBucket(100, minute, 100))
	fast.expect("PeekContext", 50, fast.peek(50), limited(0, 30*minute, time.Hour))
	fast.take(101, impossible(0, time.Hour))
	s.take(50, limited(0, 30*minute, time.Hour))
}

// A wait under a small plan that is given up forgives nothing, and does not slow the key.
func givenUpWait(s *subject) {
	small := s.plan(weir.TokenBucket(10, day, 10))
	waiter, ok := small.backend.(weir.Waiter)
	if !ok {
		s.t.Skipf("%T is not a weir.Waiter", small.backend)
	}
	s.take(1000, passes(0, day))
	ctx, giveUp := context.WithCancel(s.t.Context())
	go func() {
		defer giveUp()
		asleep, stop := context.WithTimeout(ctx, time.Second) // in case it sleeps in real time
		defer stop()
		_ = s.clock.WaitForSleepers(asleep, 1)
	}()
	if d, err := waiter.WaitContext(ctx, s.key, 1); !errors.Is(err, context.Canceled) {
		s.fail("WaitContext returned %+v, %v; want it to wait until it is cancelled", d, err)
	}
	s.take(1, limited(0, day/1000, day))
}

// A charge under a small plan does not cut what a large one has spent.
func (p profile) settleUnderSmallPlan(s *subject) {
	taken := s.take(1, p.using(1))
	large := s.plan(resized(p.rule, 1000))
	large.take(900, passes(99, p.resetAfter(901)))
	s.settle(taken, 1)
	large.take(0, passes(98, p.resetAfter(902)))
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
		if isBucket(r) {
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
