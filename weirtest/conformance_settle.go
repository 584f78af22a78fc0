package weirtest

import (
	"time"

	"github.com/weir/weir"
)

// settleChecks are about how much a late refund gives back, and how debts add up.
func settleChecks() []check {
	checks := []check{
		{"sliding/RefundAcrossEdge", rules(weir.SlidingWindow(10_000, time.Hour)), refundAcrossEdge},
		{"stacked/RefundByOwnLevel", rules(weir.TokenBucket(1, minute, 10), weir.TokenBucket(1, time.Hour, 20)), refundByOwnLevel},
	}
	for _, bucket := range []func(int64, time.Duration, int64) weir.Rule{weir.TokenBucket, weir.LeakyBucket} {
		add := func(name string, r weir.Rule, run func(*subject)) {
			checks = append(checks, check{r.Algorithm.String() + "/" + name, rules(r), run})
		}
		add("RefundAfterRefill", bucket(1000, minute, 1000), refundAfterRefill)
		add("RefundByLevel", bucket(1, minute, 10), refundByLevel)
		add("RefundWithoutLevel", bucket(1, minute, 10), refundWithoutLevel)
		add("DebtsAddUp", bucket(10_000, time.Hour, 10_000), debtsAddUp)
	}
	return checks
}

// A charge that has refilled is not there to give back. The units in use are others'.
func refundAfterRefill(s *subject) {
	old := s.take(900, passes(100, 54*time.Second))
	s.at(2 * minute)
	s.take(1000, passes(0, minute))
	s.settle(old, -900)
	s.take(900, limited(0, 54*time.Second, minute))
}

// A refund gives back at most the level that its charge left, less what has refilled.
func refundByLevel(s *subject) {
	s.take(2, passes(8, 2*minute))
	taken := s.take(4, passes(4, 6*minute))
	s.at(210 * time.Second)
	s.take(7, passes(0, 570*time.Second))
	s.settle(taken, -4) // two and a half are left of the six
	s.take(0, passes(3, 7*minute))
}

// The capacity stands in for the level of a Decision that was stored without it.
func refundWithoutLevel(s *subject) {
	taken := s.take(4, passes(6, 4*minute))
	s.at(7 * minute)
	s.take(10, passes(0, 10*minute))
	s.settle(weir.Decision{Allowed: true, UnixNano: taken.UnixNano}, -4)
	s.take(0, passes(3, 7*minute))
}

// A Decision's level is that of the bucket which it describes, and limits no other's refund.
func refundByOwnLevel(s *subject) {
	const hourly = 1
	s.take(10, passes(0, 10*minute))
	s.at(time.Hour)
	taken := s.take(2, passes(8, 2*minute))
	s.at(3 * time.Hour) // the first bucket has long refilled, and the second holds nine
	s.take(10, passes(0, 10*minute))
	s.settle(taken, -2)
	s.take(1, limited(0, minute, 10*minute))
	s.at(4 * time.Hour)
	s.take(0, passes(4, 16*time.Hour).by(hourly))
}

// Twenty calls each turn out to cost ten times their estimate.
func debtsAddUp(s *subject) {
	var open []weir.Decision
	for range 20 {
		open = append(open, s.try(500))
	}
	for _, taken := range open {
		s.settle(taken, 4500)
	}
	s.take(500, limited(0, 9*time.Hour+3*minute, 10*time.Hour))
}

func refundAcrossEdge(s *subject) {
	s.at(time.Hour - tick)
	taken := s.take(8000, passes(2000, time.Hour+tick))
	s.at(time.Hour)
	s.settle(taken, -7900)
	s.take(0, passes(9900, time.Hour))
}
