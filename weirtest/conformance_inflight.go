package weirtest

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

const hold = 10 * minute

// concurrencyChecks are about when the units of a concurrency rule come back.
func concurrencyChecks() []check {
	ten := weir.Concurrency(10, hold).Named("main")
	checks := []check{
		{"concurrent/Release", rules(ten), release},
		{"concurrent/ReleaseInNextWindow", rules(ten), releaseInNextWindow},
		{"concurrent/Lapse", rules(ten), lapse},
		{"concurrent/Renewal", rules(ten), renewal},
		{"concurrent/ReleaseWhileBlocked", rules(ten), releaseWhileBlocked},
		{"concurrent/LowerLimit", rules(ten), lowerLimit},
		{"concurrent/LongerHold", rules(ten), func(s *subject) { newHold(s, time.Hour) }},
		{"concurrent/ShorterHold", rules(ten), func(s *subject) { newHold(s, 2*minute) }},
		{"concurrent/ReplacedByBucket", rules(ten), func(s *subject) { replacedByBucket(s, minute) }},
		{"concurrent/ReplacedAtOnce", rules(ten), func(s *subject) { replacedByBucket(s, 0) }},
		{"concurrent/StandsAlone", rules(ten), standsAlone},
		{"concurrent/ConcurrentHolders", rules(ten), concurrentHolders},
	}
	// The checks that are left out expect an exact RetryAfter.
	common := commonChecks(profile{ten, time.Second, time.Second, 2 * hold})
	return append(checks, without(common, "RetryAfter", "Block")...)
}

func release(s *subject) {
	first := s.take(6, passes(4, 2*hold))
	s.at(9 * minute) // time alone frees nothing
	s.take(5, limited(4, time.Second, 11*minute))
	second := s.take(4, passes(0, 11*minute))
	s.settle(first, -6)
	s.take(0, passes(6, 11*minute))
	s.settle(second, -4)
	s.take(0, passes(10, 0))
}

func releaseInNextWindow(s *subject) {
	s.at(hold - tick)
	old := s.take(6, passes(4, hold+tick))
	s.at(hold)
	s.settle(old, -1)
	s.take(0, passes(5, hold))
	s.at(15 * minute)
	recent := s.take(3, passes(2, 15*minute))
	s.settle(old, -9) // frees only what is left of its own window
	s.take(0, passes(7, 15*minute))
	s.settle(recent, -3)
	s.take(0, passes(10, 0))
}

func lapse(s *subject) {
	s.at(hold - tick)
	leaked := s.take(10, passes(0, hold+tick))
	s.at(2*hold - tick)
	s.take(1, limited(0, tick, tick))
	s.at(2 * hold)
	s.take(4, passes(6, 2*hold))
	s.settle(leaked, -10)
	s.take(0, passes(6, 2*hold))
	s.at(3 * hold)
	s.settle(leaked, -10)
	s.take(0, passes(6, hold))
}

// renew renews n units as an open ticket would. A ticket chooses its own time for that, so
// this turns a correction into the call that it sends.
func (s *subject) renew(taken *weir.Decision, n int64) {
	s.t.Helper()
	renewer := weir.Wrap(s.backend, func(ctx context.Context, c *weir.Call) {
		c.Op = weir.OpRenew
		c.Next(ctx)
		*taken = c.Decision
	})
	s.must("renewing", renewer.SettleContext(s.t.Context(), s.key, *taken, n))
}

// Units that are renewed outlast their hold tenfold, count once, and can still be released.
func renewal(s *subject) {
	kept := s.take(6, passes(4, 2*hold))
	s.take(3, passes(1, 2*hold)) // these lapse
	for at := hold / 2; at <= 10*hold; at += hold / 2 {
		s.at(at)
		s.renew(&kept, 6)
		if at < 2*hold {
			s.take(0, passes(1, 2*hold-at%hold))
		} else {
			s.take(0, passes(4, 2*hold-at%hold))
		}
	}
	s.settle(kept, -6)
	s.take(0, passes(10, 0))
}

func releaseWhileBlocked(s *subject) {
	taken := s.take(10, passes(0, 2*hold))
	s.block(minute)
	s.take(1, blocked(0, minute, 2*hold))
	s.settle(taken, -4)
	s.at(minute)
	s.take(4, passes(0, 19*minute))
}

// A lower limit does not bring back the units that are out.
func lowerLimit(s *subject) {
	taken := s.take(10, passes(0, 2*hold))
	s.setRules(weir.Concurrency(2, hold).Named("main"))
	s.settle(taken, -8)
	s.take(1, limited(0, time.Second, 2*hold))
	s.settle(taken, -1)
	s.take(1, passes(0, 2*hold))
}

// Units stay out when the hold changes, and can still be released.
func newHold(s *subject, changed time.Duration) {
	taken := s.take(10, passes(0, 2*hold))
	s.at(minute)
	s.setRules(weir.Concurrency(10, changed))
	s.take(1, limited(0, time.Second, 2*changed-minute))
	s.settle(taken, -4)
	s.take(0, passes(4, 2*changed-minute))
}

// A unit of a concurrency rule is no unit of the bucket that takes its place.
func replacedByBucket(s *subject, after time.Duration) {
	old := s.take(4, passes(6, 2*hold))
	s.at(after)
	s.setRules(weir.TokenBucket(1, minute, 10).Named("main"))
	s.take(10, passes(0, 10*minute))
	s.settle(old, -4)
	s.take(1, limited(0, minute, 10*minute))
}

func standsAlone(s *subject) {
	if s.trySetRules(s.rules[0], weir.FixedWindow(10, time.Hour)) == nil {
		s.fail("SetRules accepted another rule beside a concurrency rule; want an error")
	}
	s.expectRules()
}

// Callers release units of the last window while others acquire and release in this one.
func concurrentHolders(s *subject) {
	old := s.take(8, passes(2, 2*hold))
	s.at(hold)
	var out atomic.Int64
	out.Store(8)
	s.together(32, func(i int) error {
		if i%4 == 0 {
			out.Add(-1)
			return s.backend.SettleContext(s.t.Context(), s.key, old, -1)
		}
		for range 10 {
			d, err := s.backend.TakeContext(s.t.Context(), s.key, 3)
			if err != nil {
				return err
			}
			if !d.Allowed {
				continue
			}
			if n := out.Add(3); n > 10 {
				s.t.Errorf("%d units are out; want at most 10", n)
			}
			out.Add(-3)
			if err := s.backend.SettleContext(s.t.Context(), s.key, d, -3); err != nil {
				return err
			}
		}
		return nil
	})
	s.take(0, passes(10, 0))
}
