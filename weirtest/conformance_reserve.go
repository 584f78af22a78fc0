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
	return []check{
		{"reserve/Queue", rules(bucket), reservationsQueue},
		{"reserve/RefusalIsFree", rules(bucket), refusalIsFree},
		{"reserve/Cancel", rules(bucket), cancel},
		{"reserve/CancelLate", rules(bucket), cancelLate},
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
