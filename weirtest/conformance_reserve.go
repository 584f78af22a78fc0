package weirtest

import (
	"slices"
	"time"

	"github.com/weir/weir"
)

// A reserver makes a reservation; see TestReservations.
type reserver func(b weir.Backend, key string, n int64, maxDelay time.Duration) (delay time.Duration, cancel func())

// reservationChecks are about the turns that Reserve gives, and what Cancel gives back.
func reservationChecks() []check {
	bucket := weir.TokenBucket(1, minute, 5).Named("main")
	single, twiceAsFast := weir.TokenBucket(1, minute, 1), weir.TokenBucket(2, minute, 1)
	return []check{
		{"reserve/Queue", rules(bucket), reservationsQueue},
		{"reserve/RefusalIsFree", rules(bucket), refusalIsFree},
		{"reserve/Cancel", rules(bucket), cancel},
		{"reserve/CancelLate", rules(bucket), cancelLate},
		{"reserve/CancelStacked", rules(bucket, weir.TokenBucket(1, time.Hour, 6)), cancelStacked},
		{"reserve/CancelUnderSmallPlan", rules(weir.TokenBucket(1000, day, 1000)), cancelUnderSmallPlan},
		{"reserve/RefundKeepsTurns", rules(single), refundKeepsTurns},
		{"reserve/RefundWithoutLevel", rules(bucket), levellessRefundKeepsTurns},
		{"reserve/CancelAfterLowering", rules(bucket), cancelAfterLowering},
		{"reserve/FasterPlan", rules(single), func(s *subject) {
			s.reserve(1, 0)
			s.reserve(1, minute)
			s.planIfAny(twiceAsFast).reserve(1, 90*time.Second)
		}},
		{"reserve/FasterRules", rules(single), func(s *subject) {
			s.reserve(1, 0)
			s.reserve(1, minute)
			s.setRules(twiceAsFast)
			s.reserve(1, 90*time.Second)
		}},
		{"reserve/SlowerPlan", rules(twiceAsFast), func(s *subject) {
			s.reserve(1, 0)
			s.reserve(1, 30*time.Second)
			s.planIfAny(single).reserve(1, minute) // by the key's rate, which cannot fall yet
			s.reserve(1, 2*minute)                 // the slower caller's unit lasts a minute
		}},
		{"reserve/ConcurrentReserves", rules(bucket), concurrentReserves},
		{"reserve/Leaky", rules(weir.LeakyBucket(1, minute, 5)), func(s *subject) {
			s.reserve(2, 0)
			s.reserve(5, 2*minute)
			s.reserve(1, 7*minute)
		}},
		{"reserve/Stacked", rules(weir.TokenBucket(1, minute, 1), weir.TokenBucket(1, time.Hour, 3)), func(s *subject) {
			for _, delay := range []time.Duration{0, minute, 2 * minute, time.Hour} {
				s.reserve(1, delay)
			}
		}},
		{"reserve/OnlyBuckets", rules(bucket, weir.FixedWindow(10, time.Hour)), func(s *subject) {
			s.reserve(1, weir.Never)
			s.take(0, passes(5, 0))
		}},
	}
}

// reserveWithin expects a reservation with that delay, or for Never one that is not OK.
func (s *subject) reserveWithin(n int64, maxDelay, want time.Duration) (cancel func()) {
	s.t.Helper()
	delay, cancel := s.reserver(s.backend, s.key, n, maxDelay)
	if delay != want {
		s.fail("Reserve of %d has a delay of %v; want %v", n, delay, want)
	}
	return cancel
}

func (s *subject) reserve(n int64, want time.Duration) (cancel func()) {
	s.t.Helper()
	return s.reserveWithin(n, weir.Never, want)
}

func reservationsQueue(s *subject) {
	s.take(3, passes(2, 3*minute))
	s.reserve(2, 0)
	for i := range time.Duration(100) {
		s.reserve(1, (i+1)*minute)
	}
	s.at(101*minute - tick)
	s.take(1, limited(0, tick, 4*minute+tick))
	s.at(101 * minute)
	s.take(1, passes(0, 5*minute))
}

func refusalIsFree(s *subject) {
	s.reserve(6, weir.Never)
	s.reserve(-1, weir.Never)
	s.reserveWithin(5, 0, 0)
	s.reserveWithin(1, minute-tick, weir.Never)
	s.block(time.Second)
	s.reserve(1, weir.Never)
	s.block(0)
	s.reserveWithin(1, minute, minute)
}

func cancel(s *subject) {
	s.reserve(5, 0)
	cancelFirst, cancelLast := s.reserve(5, 5*minute), s.reserve(2, 7*minute)
	cancelLast()
	cancelLast()
	s.reserve(1, 6*minute)
	cancelFirst() // one of its units has been built on
	s.reserve(1, 3*minute)
}

func cancelLate(s *subject) {
	s.reserve(5, 0)
	cancel := s.reserve(2, 2*minute)
	s.at(2*minute + tick)
	cancel()
	s.take(1, limited(0, minute-tick, 5*minute-tick))
}

// The last reservation is wholly undone, even in a bucket that was not what it waited for.
func cancelStacked(s *subject) {
	s.reserve(5, 0)
	cancel := s.reserve(5, 4*time.Hour)
	cancel()
	s.at(minute)
	s.take(1, passes(0, 5*minute))
}

// To reserve and cancel under a small plan forgives nothing, and does not slow the key.
func cancelUnderSmallPlan(s *subject) {
	const interval = day / 1000
	small := s.planIfAny(weir.TokenBucket(10, day, 10))
	s.take(1000, passes(0, day))
	for range 5 {
		cancel := small.reserve(1, 991*interval)
		cancel()
		s.take(1, limited(0, interval, day))
	}
}

// A refund gives back nothing that a turn rests on.
func refundKeepsTurns(s *subject) {
	taken := s.take(1, passes(0, minute))
	s.reserve(1, minute)
	s.settle(taken, -1)
	s.reserve(1, 2*minute)
}

// While a turn is pending, the capacity does not stand in for a missing level.
func levellessRefundKeepsTurns(s *subject) {
	taken := s.take(1, passes(4, minute))
	s.reserve(5, minute)
	s.settle(weir.Decision{Allowed: true, UnixNano: taken.UnixNano}, -1)
	s.reserve(1, 2*minute)
}

// Lowering a bucket forgives most of a large reservation, so Cancel must not do so again.
func cancelAfterLowering(s *subject) {
	cancel := s.reserve(5, 0)
	s.setRules(resized(s.rules[0], 1))
	s.reserve(1, 2*minute)
	cancel()
	s.reserve(1, 3*minute)
}

func concurrentReserves(s *subject) {
	s.reserve(5, 0)
	delays := make([]time.Duration, 64)
	s.together(len(delays), func(i int) error {
		delays[i], _ = s.reserver(s.backend, s.key, 1, weir.Never)
		return nil
	})
	slices.Sort(delays)
	for i, delay := range delays {
		if delay != time.Duration(i+1)*minute {
			s.fail("the reservations have delays %v; want one for each minute", delays)
		}
	}
}
