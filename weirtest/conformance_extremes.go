package weirtest

import (
	"context"
	"errors"
	"time"

	"github.com/weir/weir"
)

// This file checks rules whose limit is 0 or unlimited.

// extremeShapes returns a rule of each algorithm that every backend has. Each holds 10 units,
// and regains them in an hour.
func extremeShapes() []weir.Rule {
	return rules(weir.TokenBucket(10, time.Hour, 10), weir.LeakyBucket(10, time.Hour, 10),
		weir.FixedWindow(10, time.Hour), weir.SlidingWindow(10, time.Hour), weir.SlidingLog(10, time.Hour))
}

func withLimit(r weir.Rule, limit int64) weir.Rule {
	r.Limit = limit
	return r
}

// extremeChecks returns those for some rules that hold 10 units.
func extremeChecks(finite ...weir.Rule) (checks []check) {
	for _, r := range finite {
		name := r.Algorithm.String()
		checks = append(checks,
			check{name + "/Unlimited", rules(withLimit(r, weir.Unlimited)), unlimitedNeverDenies},
			check{name + "/Zero", rules(withLimit(r, 0)), zeroAlwaysDenies},
			check{name + "/ThroughZero", rules(r), throughZero},
			check{name + "/ThroughUnlimited", rules(r), throughUnlimited},
			check{name + "/ExtremePlans", rules(r), extremePlans})
	}
	return checks
}

// extremeStackChecks put such a rule before a finite one.
func extremeStackChecks() (checks []check) {
	for _, r := range extremeShapes() {
		name, finite := r.Algorithm.String(), weir.FixedWindow(5, minute)
		checks = append(checks,
			check{name + "/UnlimitedBesideFinite", rules(withLimit(r, weir.Unlimited), finite), unlimitedBesideFinite},
			check{name + "/ZeroBesideFinite", rules(withLimit(r, 0), finite), zeroAlwaysDenies})
	}
	return checks
}

// extremePlanChecks give finite plans to a parent that has such a rule.
func extremePlanChecks() (checks []check) {
	for _, r := range extremeShapes() {
		name := "plan/" + r.Algorithm.String()
		run := func(s *subject) {
			plan := s.plan(r)
			plan.allows(7)
			s.setRules(s.rules[0].Named("renamed"))
			plan.uses(7).denies(4, weir.ReasonLimited)
			s.reset()
			plan.uses(0)
		}
		checks = append(checks,
			check{name + "/OfZero", rules(withLimit(r, 0)), run},
			check{name + "/OfUnlimited", rules(withLimit(r, weir.Unlimited)), run})
	}
	return checks
}

func extremeReservationChecks() (checks []check) {
	for _, r := range extremeShapes()[:2] {
		name := r.Algorithm.String()
		checks = append(checks,
			check{name + "/ReserveUnlimited", rules(withLimit(r, weir.Unlimited)), func(s *subject) {
				s.reserve(weir.Unlimited, 0)()
				s.reserveWithin(1, 0, 0)
			}},
			check{name + "/ReserveZero", rules(withLimit(r, 0)), func(s *subject) {
				s.reserve(0, weir.Never)
				s.reserve(1, weir.Never)
			}})
	}
	return append(checks, check{"ReserveUnderExtremePlans", rules(weir.TokenBucket(1, minute, 1)), func(s *subject) {
		s.reserve(1, 0)
		s.reserve(1, minute)
		s.planIfAny(withLimit(s.rules[0], weir.Unlimited)).reserve(5, 0)()
		s.planIfAny(withLimit(s.rules[0], 0)).reserve(1, weir.Never)
		s.reserve(1, 2*minute)
	}})
}

// allows takes n units, which must pass.
func (s *subject) allows(n int64) weir.Decision {
	s.t.Helper()
	d, err := s.backend.TakeContext(s.t.Context(), s.key, n)
	if s.must("TakeContext", err); !d.Allowed || d.Limit != s.rules[d.RuleIndex].Capacity() {
		s.fail("TakeContext of %d returned %+v; want a pass", n, d)
	}
	return d
}

// denies takes n units, which must be denied for that reason.
func (s *subject) denies(n int64, why weir.Reason) {
	s.t.Helper()
	if d := s.try(n); d.Allowed || d.Reason != why || (d.RetryAfter == weir.Never) != (why == weir.ReasonImpossible) {
		s.fail("TakeContext of %d returned %+v; want a denial as %v", n, d, why)
	}
}

// uses checks the units in use under the first rule, if the backend can tell them.
func (s *subject) uses(want int64) *subject {
	s.t.Helper()
	reader, ok := s.backend.(interface {
		UsageContext(context.Context, string) ([]weir.Decision, error)
	})
	if !ok {
		return s
	}
	usage, err := reader.UsageContext(s.t.Context(), s.key)
	if errors.Is(err, errors.ErrUnsupported) {
		return s
	}
	if s.must("UsageContext", err); usage[0].Limit-usage[0].Remaining+usage[0].Debt != want {
		s.fail("UsageContext returned %+v; want %d units in use", usage[0], want)
	}
	return s
}

// counting returns n, or 0 if the first rule is a bucket, which counts nothing while it is unlimited.
func (s *subject) counting(n int64) int64 {
	if isBucket(s.rules[0]) {
		return 0
	}
	return n
}

// wait waits for n units, which must take no time.
func (s *subject) wait(n int64) error {
	ctx, cancel := context.WithTimeout(s.t.Context(), 10*time.Second)
	defer cancel()
	_, err := weir.WaitAll(ctx, weir.Claim{Backend: s.backend, Key: s.key, N: n})
	return err
}

func unlimitedNeverDenies(s *subject) {
	s.allows(0)
	taken := s.allows(1000)
	if want := weir.Unlimited - s.counting(1000); taken.Remaining != want {
		s.fail("a take of 1000 left %d; want %d", taken.Remaining, want)
	}
	s.settle(taken, -400)
	s.must("a wait", s.wait(5))
	s.must("a second wait", s.wait(5))
	s.uses(s.counting(610))

	for _, n := range []int64{weir.Unlimited, 1 << 52, weir.Unlimited, 1} {
		s.settle(s.allows(n), weir.Unlimited)
	}
	d, err := weir.TakeAll(s.t.Context(), weir.Claim{Backend: s.backend, Key: s.key, N: 1, Leave: weir.Unlimited})
	if s.must("TakeAll", err); !d.Allowed {
		s.fail("a claim with a Leave got %+v; want a pass", d)
	}
	s.uses(s.counting(2 * min(10*int64(s.rules[0].Period), 1e15)))
	s.denies(-1, weir.ReasonImpossible)
	s.block(minute)
	s.denies(1, weir.ReasonBlocked)
}

func zeroAlwaysDenies(s *subject) {
	for _, n := range []int64{0, 1, weir.Unlimited, -1} {
		s.take(n, impossible(0, 0))
		if err := s.wait(n); !errors.Is(err, weir.ErrImpossible) {
			s.fail("a wait for %d returned %v; want ErrImpossible", n, err)
		}
	}
	s.uses(0)
}

func unlimitedBesideFinite(s *subject) {
	s.take(0, passes(5, 0).by(1))
	s.take(2, passes(3, minute).by(1))
	s.take(3, passes(0, minute).by(1))
	s.take(1, limited(0, minute, minute).by(1))
	s.take(6, impossible(0, minute).by(1))
	s.uses(s.counting(5))
}

// Charges from before the limit became 0 are kept, and can still be settled.
func throughZero(s *subject) {
	finite := s.rules[0]
	first, second := s.allows(4), s.allows(4)
	s.setRules(withLimit(finite, 0))
	s.denies(0, weir.ReasonImpossible)
	s.uses(8).settle(first, -3)
	s.uses(5).settle(second, 4)
	s.uses(9).setRules(finite)
	s.allows(1)
	s.denies(1, weir.ReasonLimited)
	if !isBucket(finite) {
		return
	}
	s.setRules(withLimit(finite, 0))
	s.at(30 * minute)
	s.uses(5) // it has gone on refilling
}

func throughUnlimited(s *subject) {
	finite := s.rules[0]
	before := s.allows(10)
	s.setRules(withLimit(finite, weir.Unlimited))
	during := s.allows(20)
	s.uses(s.counting(30)).settle(before, -5)
	s.setRules(finite)
	if s.uses(s.counting(25)); !isBucket(finite) {
		s.denies(1, weir.ReasonLimited)
		s.settle(during, -20)
		s.allows(5)
		return
	}
	s.allows(10)
	s.settle(during, -20) // which was charged nothing
	s.denies(1, weir.ReasonLimited)
	s.settle(during, 3)
	s.uses(13)
}

func extremePlans(s *subject) {
	none, all := s.planIfAny(withLimit(s.rules[0], 0)), s.planIfAny(withLimit(s.rules[0], weir.Unlimited))
	taken := s.allows(8)
	none.denies(0, weir.ReasonImpossible)
	none.denies(1, weir.ReasonImpossible)
	none.uses(8).settle(taken, -2)
	s.uses(6)
	all.allows(100)
	all.uses(s.counting(106))
	s.uses(6+s.counting(100)).denies(5, weir.ReasonLimited)
	all.reset()
	s.allows(10)
}
