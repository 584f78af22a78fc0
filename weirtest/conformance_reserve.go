package weirtest

import (
	"slices"
	"time"

	"github.com/weir/weir"
)

// A reserver is a backend that has reservations, as a wrapper of a Limiter can.
type reserver interface {
	Reserve(key string, n int64, maxDelay time.Duration) weir.Reservation
}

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

func (s *subject) reserver() reserver {
	s.t.Helper()
	r, ok := s.backend.(reserver)
	if !ok {
		s.fail("a %T has no Reserve method like a Limiter's", s.backend)
	}
	return r
}

// reserveWithin expects a reservation with that delay, or for Never one that is not OK.
func (s *subject) reserveWithin(n int64, maxDelay, want time.Duration) *weir.Reservation {
	s.t.Helper()
	r := s.reserver().Reserve(s.key, n, maxDelay)
	if r.Delay() != want {
		s.fail("Reserve of %d has a delay of %v; want %v", n, r.Delay(), want)
	}
	return &r
}

func (s *subject) reserve(n int64, want time.Duration) *weir.Reservation {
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
	first, last := s.reserve(5, 5*minute), s.reserve(2, 7*minute)
	last.Cancel()
	last.Cancel()
	s.reserve(1, 6*minute)
	first.Cancel() // one of its units has been built on
	s.reserve(1, 3*minute)
}

func cancelLate(s *subject) {
	s.reserve(5, 0)
	r := s.reserve(2, 2*minute)
	s.at(2*minute + tick)
	r.Cancel()
	s.take(1, limited(0, minute-tick, 5*minute-tick))
}

func concurrentReserves(s *subject) {
	s.reserve(5, 0)
	backend, delays := s.reserver(), make([]time.Duration, 64)
	s.together(len(delays), func(i int) error {
		r := backend.Reserve(s.key, 1, weir.Never)
		delays[i] = r.Delay()
		return nil
	})
	slices.Sort(delays)
	for i, delay := range delays {
		if delay != time.Duration(i+1)*minute {
			s.fail("the reservations have delays %v; want one for each minute", delays)
		}
	}
}
