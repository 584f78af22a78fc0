// Package stacks checks that wrapping a backend does not change what it means. It puts Monitor,
// Guard and Leases round a store in every order, and runs the conformance suites and a seeded
// comparison with the bare store on each. The tests of every store use it.
package stacks

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"testing"
	"time"
	_ "time/tzdata" // for the calendar suite

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/monitor"
	"github.com/weir/weir/weirtest"
)

// A Factory makes a store that knows no key yet, as for [weirtest.TestBackend].
type Factory = func(t *testing.T, rules []weir.Rule, clock *weirtest.Clock) weir.Backend

// A Layer is one kind of wrapper.
type Layer string

// The layers.
const (
	Monitor Layer = "Monitor"
	Guard   Layer = "Guard"
	Leases  Layer = "Leases"
)

// A Stack is wrappers, from the outermost in.
type Stack []Layer

// All returns the bare stack, and every choice of the layers in every order.
func All() []Stack {
	all := []Stack{nil}
	for i := 0; i < len(all); i++ {
		for _, layer := range []Layer{Monitor, Guard, Leases} {
			if !slices.Contains(all[i], layer) {
				all = append(all, append(slices.Clone(all[i]), layer))
			}
		}
	}
	return all
}

// String returns a name for a subtest, such as "Leases-Guard".
func (s Stack) String() string {
	names := make([]string, len(s))
	for i, layer := range s {
		names[i] = string(layer)
	}
	return cmp.Or(strings.Join(names, "-"), "bare")
}

// Wrap puts s round store until t ends. It fails t if the guard's fallback answers any call.
func (s Stack) Wrap(t *testing.T, store weir.Backend, leases fleet.LeaseConfig) weir.Backend {
	t.Helper()
	leases.MaxKeys, leases.Timeout = 64, time.Minute
	for _, layer := range slices.Backward(s) {
		switch layer {
		case Monitor:
			m, err := monitor.New(store, monitor.Config{})
			require.NoError(t, err)
			store = m
		case Guard:
			g, err := fleet.NewGuard(store, fleet.GuardConfig{Nodes: 3, MaxKeys: 64, Timeout: time.Minute})
			require.NoError(t, err)
			t.Cleanup(func() {
				_, _, fallbacks := g.Outage()
				assert.Zero(t, fallbacks, "calls that the fallback answered")
				assert.NoError(t, g.Close())
			})
			store = g
		case Leases:
			l, err := fleet.NewLeases(store, leases)
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, l.Close()) })
			store = l
		}
	}
	return store
}

// A complete backend has every method that a store or a wrapper of this project has.
type complete interface {
	weir.Backend
	weir.Peeker
	weir.Waiter
	UsageContext(ctx context.Context, key string) ([]weir.Decision, error)
	ReserveContext(ctx context.Context, key string, n int64, maxDelay time.Duration) (*weir.Reservation, error)
	SetRules(rules ...weir.Rule) error
}

func completeOf(t *testing.T, b weir.Backend) complete {
	t.Helper()
	c, ok := b.(complete)
	require.True(t, ok, "a %T lacks a method that every backend should have", b)
	return c
}

func planOf(t *testing.T, b weir.Backend, rules []weir.Rule) complete {
	t.Helper()
	plan, err := weir.WithRules(b, rules...)
	require.NoError(t, err)
	return completeOf(t, plan)
}

// each runs test on the given stacks, or on all if there are none.
func each(t *testing.T, stacks []Stack, test func(*testing.T, Stack)) {
	if len(stacks) == 0 {
		stacks = All()
	}
	for _, s := range stacks {
		t.Run(s.String(), func(t *testing.T) { test(t, s) })
	}
}

// Conform runs every suite of weirtest on the given stacks, or on all if there are none. The
// suites expect exact answers, so Leases remember denials but take no batches.
func Conform(t *testing.T, newStore Factory, stacks ...Stack) {
	each(t, stacks, func(t *testing.T, s Stack) {
		factory := func(t *testing.T, rules []weir.Rule, clock *weirtest.Clock) weir.Backend {
			return completeOf(t, s.Wrap(t, newStore(t, rules, clock), fleet.LeaseConfig{Clock: clock, MaxBatch: 1}))
		}
		weirtest.TestBackend(t, factory)
		weirtest.TestPlans(t, factory)
		weirtest.TestCalendar(t, factory)
		weirtest.TestConcurrency(t, factory)
		weirtest.TestReservations(t, factory, func(b weir.Backend, key string, n int64, maxDelay time.Duration) (time.Duration, func()) {
			reserver, _ := b.(complete)
			r, err := reserver.ReserveContext(t.Context(), key, n, maxDelay)
			if !assert.NoError(t, err) {
				return -1, func() {}
			}
			return r.Delay(), func() { assert.NoError(t, r.CancelContext(t.Context())) }
		})
	})
}

// Compare makes the same seeded calls on a bare store and on each of the given stacks, or on
// all if there are none. The answers must be equal. Once Leases take batches, they must be
// within the bounds that package fleet states.
func Compare(t *testing.T, newStore Factory, stacks ...Stack) {
	each(t, stacks, func(t *testing.T, s Stack) {
		for _, sc := range exactScenes() {
			t.Run("exact/"+sc.name, func(t *testing.T) { compareExactly(t, newStore, s, sc) })
		}
		if slices.Contains(s, Leases) {
			for _, sc := range leasedScenes() {
				t.Run("leased/"+sc.name, func(t *testing.T) { compareWithinBounds(t, newStore, s, sc) })
			}
		}
	})
}

// A scene is the rules of a comparison.
type scene struct {
	name  string
	rules []weir.Rule
	// other has the same rules with other numbers, for SetRules, and plan has those of a plan.
	other, plan []weir.Rule
}

// sceneOf returns the scene whose rules are those that sized makes for three sizes.
func sceneOf(name string, size, other, plan int64, sized func(n int64) []weir.Rule) scene {
	return scene{name, sized(size), sized(other), sized(plan)}
}
