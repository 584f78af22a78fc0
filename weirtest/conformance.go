package weirtest

import (
	"reflect"
	"slices"
	"testing"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/typednil"
)

// TestBackend checks that a [weir.Backend] means what a [weir.Limiter] does: for
// every algorithm and for stacked rules, in every field of a Decision, through
// Settle, Block and Reset, with odd costs and keys, and under concurrency. If
// the backend is a [weir.Peeker], or has the method
//
//	SetRules(...weir.Rule) error
//
// those are checked too; otherwise their subtests are skipped.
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
	for _, c := range slices.Concat(algorithmChecks(), stackChecks(), commonChecks(), setRulesChecks()) {
		t.Run(c.name, func(t *testing.T) {
			s := &subject{t: t, clock: new(Clock), rules: c.rules, key: "key"}
			s.backend = factory(t, slices.Clone(c.rules), s.clock)
			if what := typednil.Describe(reflect.ValueOf(s.backend)); what != "" {
				t.Fatalf("the factory's Backend is %s; return the one to test", what)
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

func rules(r ...weir.Rule) []weir.Rule { return r }
