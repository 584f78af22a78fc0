package weirtest

import (
	"strings"
	"time"

	"github.com/weir/weir"
)

// planRuleChecks are about which of its parent's rules each rule of a plan stands for.
func planRuleChecks() []check {
	bucket, hourly := weir.TokenBucket(1, minute, 20).Named("burst"), weir.FixedWindow(10, time.Hour).Named("hour")
	short, long := weir.TokenBucket(1, minute, 10), weir.TokenBucket(1, time.Hour, 100)
	return []check{
		{"plan/Pairing", rules(bucket, hourly), pairing},
		{"plan/ParentKeepsPairing", rules(hourly), parentKeepsPairing},
		{"plan/NamesInAnyOrder", rules(short.Named("short"), long.Named("long")), anyOrder},
		{"plan/PeriodsInAnyOrder", rules(short, long), anyOrder},
		{"plan/Partial", rules(bucket, hourly), partial},
		{"plan/OwnSetRules", rules(bucket, hourly), ownSetRules},
		{"plan/ParentAddsRule", rules(hourly), parentAddsRule},
		{"plan/ParentDropsRule", rules(bucket, hourly), parentDropsRule},
	}
}

// showing checks that Rules returns those rules, and returns s with them in force.
func (s *subject) showing(rules ...weir.Rule) *subject {
	s.t.Helper()
	s.rules = rules
	s.expectRules()
	return s
}

func pairing(s *subject) {
	bucket, hourly := s.rules[0], s.rules[1]
	s.take(4, passes(6, time.Hour).by(1))
	for _, c := range []struct {
		named string // by the error
		rules []weir.Rule
	}{
		{"extra", rules(bucket, hourly, hourly.Named("extra"))},
		{"extra", rules(weir.FixedWindow(10, day).Named("extra"))},
		{"burst", rules(weir.LeakyBucket(1, minute, 20).Named("burst"), hourly)},
		{"hour", rules(bucket, weir.SlidingWindow(10, time.Hour).Named("hour"))},
		{"hour", rules(bucket, weir.FixedWindow(10, minute).Named("hour"))},
		{"hour", rules(bucket, resized(hourly, -1))},
	} {
		if _, err := weir.WithRules(s.backend, c.rules...); err == nil || !strings.Contains(err.Error(), c.named+"=") {
			s.fail("WithRules of %v returned %v; want an error that names %q", c.rules, err, c.named)
		}
	}
	s.expectRules()

	plan := s.plan(weir.TokenBucket(1, time.Hour, 30), weir.FixedWindow(7, time.Hour))
	plan.showing(plan.rules[0].Named("burst"), plan.rules[1].Named("hour"))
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

// The plan lists the long rule first. Each bucket keeps its own usage.
func anyOrder(s *subject) {
	short, long := resized(s.rules[0], 20), resized(s.rules[1], 35)
	s.take(10, passes(0, 10*minute))
	s.at(time.Hour) // the short bucket has refilled, and the long one holds nine
	plan := s.plan(long, short).showing(short, long)
	plan.take(20, passes(0, 20*minute))
	s.at(2 * time.Hour)
	plan.take(0, passes(7, 28*time.Hour).by(1))
}

// A plan has its parent's numbers, now and later, for the rules that it does not give.
func partial(s *subject) {
	bucket, hourly := s.rules[0], s.rules[1]
	large := resized(hourly, 100)
	plan := s.plan(large.Named("")).showing(bucket, large)
	plan.take(15, passes(5, 15*minute))
	s.take(0, passes(0, time.Hour).by(1))
	ofPlan := plan.plan(resized(bucket, 500)).showing(resized(bucket, 500), large)
	ofPlan.take(0, passes(85, time.Hour).by(1))

	s.setRules(resized(bucket, 30), resized(hourly, 5))
	plan.showing(resized(bucket, 30), large).take(0, passes(15, 15*minute))
	ofPlan.expectRules()
}

// SetRules on a plan replaces the rules that it gives, and the plans made from it follow.
func ownSetRules(s *subject) {
	bucket, hourly := s.rules[0], s.rules[1]
	plan := s.plan(resized(hourly, 100))
	ofPlan := plan.plan(resized(bucket, 500))
	s.take(4, passes(6, time.Hour).by(1))
	s.must("SetRules", plan.trySetRules(resized(hourly, 12)))
	plan.showing(bucket, resized(hourly, 12)).take(0, passes(8, time.Hour).by(1))
	ofPlan.showing(resized(bucket, 500), resized(hourly, 12))
	s.expectRules()
}

func parentAddsRule(s *subject) {
	hourly, added := s.rules[0], weir.TokenBucket(1, minute, 3).Named("added")
	large := resized(hourly, 20)
	plan := s.plan(large)
	plan.take(15, passes(5, time.Hour))
	s.setRules(added, hourly)
	plan.showing(added, large).take(3, passes(0, 3*minute))
	s.at(3 * minute)
	plan.take(0, passes(2, 57*minute).by(1))
}

// A plan's rule goes when its parent's does.
func parentDropsRule(s *subject) {
	bucket, hourly := s.rules[0], s.rules[1]
	small, large := resized(bucket, 4), resized(hourly, 20)
	plan := s.plan(small, large)
	plan.take(4, passes(0, 4*minute))
	s.setRules(hourly, bucket)
	plan.showing(large, small).take(1, limited(0, minute, 4*minute).by(1))
	s.setRules(hourly)
	plan.showing(large).take(1, passes(15, time.Hour))
}
