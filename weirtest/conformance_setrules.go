package weirtest

import (
	"time"

	"github.com/weir/weir"
)

// setRulesChecks are about which rules keep their usage when rules change.
func setRulesChecks() []check {
	hourly, daily := weir.FixedWindow(10, time.Hour), weir.FixedWindow(20, 24*time.Hour)
	return []check{
		{"SetRules/ByName", rules(hourly.Named("hour"), daily.Named("day")), func(s *subject) {
			s.take(4, passes(6, time.Hour))
			s.setRules(weir.FixedWindow(5, 24*time.Hour).Named("day"), hourly.Named("hour"))
			s.take(1, passes(0, 24*time.Hour))
		}},
		{"SetRules/Identical", rules(hourly, daily), func(s *subject) {
			s.take(4, passes(6, time.Hour))
			s.setRules(daily, hourly)
			s.take(1, passes(5, time.Hour).by(1))
		}},
		{"SetRules/ByPeriod", rules(hourly), func(s *subject) {
			s.take(4, passes(6, time.Hour))
			s.setRules(daily, weir.FixedWindow(7, time.Hour))
			s.take(1, passes(2, time.Hour).by(1))
		}},
		{"SetRules/NameGiven", rules(hourly), func(s *subject) {
			s.take(4, passes(6, time.Hour))
			s.setRules(weir.FixedWindow(12, time.Hour).Named("quota"))
			s.take(1, passes(7, time.Hour))
		}},
		{"SetRules/NearestBucket", rules(weir.TokenBucket(1, time.Hour, 10)), func(s *subject) {
			s.take(4, passes(6, 4*time.Hour))
			s.setRules(weir.TokenBucket(1, minute, 10), weir.TokenBucket(2, 2*time.Hour, 10))
			s.take(1, passes(5, 5*time.Hour).by(1))
		}},
		{"SetRules/LoweredAndRaised", rules(weir.FixedWindow(1_000_000, day)), func(s *subject) { loweredAndRaised(s, day) }},
		{"SetRules/NewRate", rules(weir.TokenBucket(1, 10*minute, 16)), func(s *subject) {
			s.take(3, passes(13, 30*minute))
			s.setRules(weir.TokenBucket(1, minute, 16)) // units are kept, not time
			s.take(1, passes(12, 4*minute))
		}},
		{"SetRules/LongerPeriod", rules(hourly.Named("main")), func(s *subject) {
			s.take(4, passes(6, time.Hour))
			s.setRules(daily.Named("main"))
			s.take(0, passes(16, day))
		}},
		{"SetRules/ShorterPeriod", rules(daily.Named("main")), func(s *subject) {
			s.take(4, passes(16, day))
			s.setRules(hourly.Named("main"))
			s.take(0, passes(10, 0))
		}},
		{"SetRules/NewAlgorithm", rules(hourly), newAlgorithm},
		{"SetRules/WindowToBucket", rules(hourly), func(s *subject) {
			s.take(4, passes(6, time.Hour))
			s.setRules(weir.TokenBucket(10, time.Hour, 10))
			s.take(1, passes(5, 30*minute))
		}},
		{"SetRules/TokenToLeaky", rules(weir.TokenBucket(1, minute, 10)), func(s *subject) {
			s.take(4, passes(6, 4*minute))
			s.at(90 * time.Second)
			s.setRules(weir.LeakyBucket(1, minute, 10)) // part of a unit is kept too
			s.take(1, passes(6, 210*time.Second))
		}},
		{"SetRules/RefundAfterLowering", rules(weir.TokenBucket(1, minute, 8)), func(s *subject) {
			old := s.take(8, passes(0, 8*minute))
			s.setRules(weir.TokenBucket(1, minute, 1))
			s.at(2 * minute) // the two units that were kept have refilled
			s.take(1, passes(0, minute))
			s.settle(old, -8)
			s.take(1, limited(0, minute, minute))
		}},
		{"SetRules/KeepsBlock", rules(hourly), func(s *subject) {
			s.block(time.Hour)
			s.setRules(weir.TokenBucket(1, minute, 3))
			s.take(1, blocked(3, time.Hour, 0))
		}},
		{"SetRules/Invalid", rules(hourly), invalidRules},
	}
}

func invalidRules(s *subject) {
	s.take(4, passes(6, time.Hour))
	valid := weir.FixedWindow(1, minute).Named("twice")
	for _, invalid := range [][]weir.Rule{
		nil,
		{valid, valid},
		{valid, weir.FixedWindow(-1, minute)},
		{weir.FixedWindow(1, 0)},
		{weir.TokenBucket(1, minute, 0)},
	} {
		if s.trySetRules(invalid...) == nil {
			s.fail("SetRules accepted %v", invalid)
		}
		s.expectRules()
		s.take(0, passes(6, time.Hour))
	}
}

// The units in use carry over as if just charged, and a refund finds them.
func newAlgorithm(s *subject) {
	taken := s.take(4, passes(6, time.Hour))
	s.at(10 * minute)
	s.setRules(weir.SlidingWindow(10, time.Hour))
	s.take(0, passes(6, 110*minute))
	s.settle(taken, -3)
	s.take(0, passes(9, 110*minute))
}

// A quota of a million is set to a thousand by mistake, and then put right.
func loweredAndRaised(s *subject, resetAfter time.Duration) {
	quota := s.rules[0]
	s.take(900_000, passes(100_000, resetAfter))
	s.setRules(resized(quota, 1000))
	s.take(1, limited(0, resetAfter, resetAfter))
	s.setRules(quota)
	s.take(0, passes(100_000, resetAfter))
}

// setRules raises a limit and then lowers it. A bucket keeps twice the new capacity, and
// any other rule its whole count.
func (p profile) setRules(s *subject) {
	taken := s.take(10, p.using(10))
	s.setRules(resized(p.rule, 15))
	s.take(2, passes(3, p.resetAfter(12)))
	s.setRules(resized(p.rule, 4))
	kept := int64(12)
	if isBucket(p.rule) {
		kept = 8
	}
	s.take(0, passes(0, p.resetAfter(kept)))
	s.settle(taken, 3-kept)
	s.take(1, passes(0, p.resetAfter(4)))
}

// resized returns r with another capacity. A bucket keeps its rate.
func resized(r weir.Rule, capacity int64) weir.Rule {
	if isBucket(r) {
		r.Burst = capacity
	} else {
		r.Limit = capacity
	}
	return r
}
