package weirtest

import (
	"path"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir"
)

// TestBackend checks that a [weir.Backend] means what a [weir.Limiter] does: for
// every algorithm and for stacked rules, in every field of a Decision, through
// Settle, Block and Reset, with odd costs and keys, with a claim's Leave, with limits
// of 0 and [weir.Unlimited], and under concurrency. If the backend is a [weir.Peeker], or has the method
//
//	SetRules(...weir.Rule) error
//
// those are checked too; otherwise their subtests are skipped. The rest is left to
// [TestPlans], [TestCalendar], [TestConcurrency] and [TestReservations], for backends
// that have those features.
//
// Each subtest calls factory once, with its own t. The backend must apply rules,
// take its time from clock, and know no key yet: on a shared server, give each
// its own prefix. Release it with t.Cleanup. Subtests run one at a time.
//
// The clock reads only whole microseconds, so a backend that counts in those can
// pass. The rules last a minute or more, so state may expire in real time,
// provided that is no sooner than the state is due to lapse by the clock.
func TestBackend(t *testing.T, factory func(t *testing.T, rules []weir.Rule, clock *Clock) weir.Backend) {
	t.Helper()
	runChecks(t, factory, slices.Concat(algorithmChecks(), settleChecks(), stackChecks(), commonChecks(profiles()...), setRulesChecks(),
		extremeChecks(extremeShapes()...), extremeStackChecks()))
}

// TestPlans checks that a backend's plans, made by [weir.WithRules], mean what those
// of a [weir.Limiter] do: a key has one usage under all of them, and a plan passes the
// checks of [TestBackend] that do not change the rules. It fails if the backend has no
// plans. The factory is as for TestBackend.
func TestPlans(t *testing.T, factory func(t *testing.T, rules []weir.Rule, clock *Clock) weir.Backend) {
	t.Helper()
	alike := without(slices.Concat(algorithmChecks(), settleChecks(), stackChecks(), commonChecks(profiles()...)), "SetRules")
	runChecks(t, factory, slices.Concat(planChecks(), planRuleChecks(), extremePlanChecks(), onPlan(alike)))
}

// TestCalendar checks a backend's [weir.Calendar] rules: the edges of days, weeks and
// months, in zones that change their clocks, and what [TestBackend] checks of every
// algorithm. The factory is as for TestBackend. Import time/tzdata if the system has
// no zone database.
func TestCalendar(t *testing.T, factory func(t *testing.T, rules []weir.Rule, clock *Clock) weir.Backend) {
	t.Helper()
	runChecks(t, factory, slices.Concat(calendarChecks(t), extremeChecks(weir.Calendar(10, weir.Month, nil))))
}

// TestConcurrency checks a backend's [weir.Concurrency] rules: when units are released,
// renewed or lapse, and most of what [TestBackend] checks of every algorithm. The
// factory is as for TestBackend.
func TestConcurrency(t *testing.T, factory func(t *testing.T, rules []weir.Rule, clock *Clock) weir.Backend) {
	t.Helper()
	runChecks(t, factory, slices.Concat(concurrencyChecks(), extremeChecks(weir.Concurrency(10, time.Hour))))
}

// TestReservations checks a backend that makes reservations as [weir.Limiter.Reserve]
// does. The factory is as for [TestBackend]. The function reserve makes one on a backend
// from the factory, or on one of its plans, and returns its delay, which is [weir.Never] if
// it is not OK, and a function that cancels it. It may be called from several goroutines at
// once. Subtests that need plans or SetRules are skipped if the backend has none.
func TestReservations(t *testing.T, factory func(t *testing.T, rules []weir.Rule, clock *Clock) weir.Backend,
	reserve func(b weir.Backend, key string, n int64, maxDelay time.Duration) (delay time.Duration, cancel func()),
) {
	t.Helper()
	checks := slices.Concat(reservationChecks(), extremeReservationChecks())
	for i, c := range checks {
		checks[i].run = func(s *subject) {
			s.reserver = reserve
			c.run(s)
		}
	}
	runChecks(t, factory, checks)
}

func runChecks(t *testing.T, factory func(*testing.T, []weir.Rule, *Clock) weir.Backend, checks []check) {
	t.Helper()
	for _, c := range checks {
		t.Run(c.name, func(t *testing.T) {
			s := &subject{t: t, clock: new(Clock), rules: c.rules, key: "key"}
			s.backend = factory(t, slices.Clone(c.rules), s.clock)
			if s.backend == nil {
				t.Fatal("the factory's Backend is nil; return the one to test")
			}
			c.run(s)
		})
	}
}

// A check is one subtest, and the rules that its backend starts with.
type check struct {
	name  string
	rules []weir.Rule
	run   func(*subject)
}

// without returns the checks whose names do not end with one of those given.
func without(checks []check, names ...string) []check {
	return slices.DeleteFunc(checks, func(c check) bool { return slices.Contains(names, path.Base(c.name)) })
}

func rules(r ...weir.Rule) []weir.Rule { return r }

func isBucket(r weir.Rule) bool {
	return r.Algorithm == weir.AlgorithmTokenBucket || r.Algorithm == weir.AlgorithmLeakyBucket
}
