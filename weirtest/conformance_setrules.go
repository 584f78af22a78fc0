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
		{"SetRules/ByPosition", rules(hourly), func(s *subject) {
			s.take(4, passes(6, time.Hour))
			s.setRules(weir.FixedWindow(7, time.Hour), daily)
			s.take(1, passes(2, time.Hour))
		}},
		{"SetRules/NewRate", rules(weir.TokenBucket(1, 10*minute, 16)), func(s *subject) {
			s.take(3, passes(13, 30*minute))
			s.setRules(weir.TokenBucket(1, minute, 16)) // units are kept, not time
			s.take(1, passes(12, 4*minute))
		}},
		{"SetRules/NewPeriod", rules(hourly.Named("main")), func(s *subject) {
			s.take(4, passes(6, time.Hour))
			s.setRules(daily.Named("main"))
			s.take(0, passes(20, 0))
		}},
		{"SetRules/NewAlgorithm", rules(hourly.Named("main")), func(s *subject) {
			s.take(4, passes(6, time.Hour))
			s.setRules(weir.SlidingWindow(10, time.Hour).Named("main"))
			s.take(0, passes(10, 0))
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
		{valid, weir.FixedWindow(0, minute)},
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

// setRules raises a limit and then cuts it. Units in use are kept, up to twice
// the new limit.
func (p profile) setRules(s *subject) {
	s.take(10, p.using(10))
	s.setRules(resized(p.rule, 15))
	taken := s.take(2, passes(3, p.resetAfter(12)))
	s.setRules(resized(p.rule, 4))
	s.take(0, passes(0, p.resetAfter(8)))
	s.settle(taken, -5)
	s.take(1, passes(0, p.resetAfter(4)))
}

// resized returns r with another capacity. A bucket keeps its rate.
func resized(r weir.Rule, capacity int64) weir.Rule {
	if r.Burst > 0 {
		r.Burst = capacity
	} else {
		r.Limit = capacity
	}
	return r
}
