package fleet_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
)

func TestLeasesKeepNoUnitsOfAConcurrencyRule(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.PerSecond(1e6, 1e6)}, SweepInterval: -1})
		require.NoError(t, err)
		leases, err := fleet.NewLeases(l, fleet.LeaseConfig{})
		require.NoError(t, err)
		defer leases.Close()
		require.NoError(t, l.SetRules(weir.Concurrency(1000, time.Hour)))
		for range 5000 {
			d, err := leases.TakeContext(t.Context(), "k", 1)
			require.NoError(t, err)
			require.True(t, d.Allowed)
			time.Sleep(time.Millisecond)
			require.NoError(t, leases.SettleContext(t.Context(), "k", d, -1))
		}
		require.EqualValues(t, 1000, l.Peek("k", 1).Remaining)
	})
}

func TestLeasesPassConcurrencyCallsStraightThrough(t *testing.T) {
	withLessee(t, "1000/hour concurrent", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		var last weir.Decision
		for i := range int64(1000) {
			last = n.take("k", 1)
			require.Equal(t, i+1, n.charged("k"))
		}
		require.False(t, n.take("k", 1).Allowed)
		n.link.Settle("k", last, -1) // as another node would
		last = n.take("k", 1)
		require.True(t, last.Allowed)
		require.NoError(t, n.SettleContext(t.Context(), "k", last, -1))
		assert.EqualValues(t, 999, n.charged("k"))
	})
}

func TestPlacesAreCountedAcrossAnOutage(t *testing.T) {
	withGuard(t, fleet.GuardConfig{Nodes: 3}, func(t *testing.T, g guardRig) {
		require.NoError(t, g.backend.limiter.SetRules(weir.Concurrency(9, time.Hour)))
		remote := g.take("k", 1)
		g.take("k", 2)
		g.fail()
		first, second := g.take("k", 1), g.take("k", 1)
		assert.Zero(t, g.passes("k", 5), "the share of the 6 that were left is 2")
		require.NoError(t, g.SettleContext(t.Context(), "k", remote, -1))
		require.NoError(t, g.SettleContext(t.Context(), "k", first, -1))
		assert.Equal(t, 2, g.passes("k", 5))

		g.mend()
		assert.EqualValues(t, 9-5, g.take("k", 0).Remaining)
		require.NoError(t, g.SettleContext(t.Context(), "k", second, -1))
		assert.EqualValues(t, 4, g.used("k"))
	})
}

// releaseInAnOutage takes all 3 units of a key, begins an outage, and releases 2 of them.
func (g guardRig) releaseInAnOutage() (third weir.Decision) {
	require.NoError(g.t, g.backend.limiter.SetRules(weir.Concurrency(3, time.Hour)))
	first, second, third := g.take("k", 1), g.take("k", 1), g.take("k", 1)
	g.fail()
	for _, d := range []weir.Decision{first, second} {
		require.NoError(g.t, g.SettleContext(g.t.Context(), "k", d, -1))
	}
	return third
}

func TestReleasesInAnOutageAreSentOnceWhenItEnds(t *testing.T) {
	for name, end := range map[string]func(guardRig){
		"on a busy node": func(g guardRig) {
			for g.take("other", 0).Fallback {
				time.Sleep(time.Millisecond)
			}
			time.Sleep(51 * time.Millisecond)
		},
		"on an idle node": func(guardRig) { time.Sleep(2151 * time.Millisecond) },
	} {
		t.Run(name, func(t *testing.T) {
			withGuard(t, fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
				g.releaseInAnOutage()
				time.Sleep(time.Minute)
				assert.InDelta(t, 3+5+30, g.backend.calls.Load(), 1, "it probes once in two intervals")
				g.backend.refuse.Store(false)
				end(g)
				assert.EqualValues(t, 2, g.backend.limiter.Peek("k", 0).Remaining)
				time.Sleep(time.Minute)
				assert.EqualValues(t, 2, g.backend.settlements.Load())
			})
		})
	}
}

func TestKeptReleasesAreDroppedOnceTheyAreOfNoUse(t *testing.T) {
	for name, change := range map[string]func(guardRig, weir.Decision){
		"the units have lapsed": func(guardRig, weir.Decision) { time.Sleep(2*time.Hour + time.Second) },
		"the guard is closed": func(g guardRig, third weir.Decision) {
			require.ErrorIs(g.t, g.Close(), fleet.ErrDropped)
			assert.ErrorIs(g.t, g.SettleContext(g.t.Context(), "k", third, -1), fleet.ErrOutage)
		},
	} {
		t.Run(name, func(t *testing.T) {
			withGuard(t, fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
				change(g, g.releaseInAnOutage())
				g.mend()
				require.False(t, g.take("k", 0).Fallback)
				time.Sleep(time.Minute)
				assert.Zero(t, g.backend.settlements.Load())
			})
		})
	}
}

func TestKeptReleasesRefundNoRateLimitThatHasReplacedTheirRule(t *testing.T) {
	withGuard(t, fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
		g.releaseInAnOutage()
		require.NoError(t, g.backend.limiter.SetRules(weir.TokenBucket(1, time.Hour, 5)))
		require.True(t, g.backend.limiter.Take("k", 5).Allowed)
		g.mend()
		require.False(t, g.take("k", 0).Fallback)
		time.Sleep(time.Minute)
		require.EqualValues(t, 2, g.backend.settlements.Load())
		assert.False(t, g.take("k", 1).Allowed)
	})
}

func TestClosingAPlanKeepsTheGuardsReleases(t *testing.T) {
	withGuard(t, fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
		g.releaseInAnOutage()
		plan, err := g.WithRules(weir.Concurrency(9, time.Hour))
		require.NoError(t, err)
		require.NoError(t, plan.(*fleet.Guard).Close())
		g.mend()
		time.Sleep(time.Minute)
		assert.EqualValues(t, 1, g.used("k"))
	})
}

func TestEveryFallbackDescribesAConcurrencyRule(t *testing.T) {
	for _, fallback := range []fleet.Fallback{fleet.FallbackLocal, fleet.FallbackAllow, fleet.FallbackDeny} {
		withGuard(t, fleet.GuardConfig{Fallback: fallback}, func(t *testing.T, g guardRig) {
			require.NoError(t, g.backend.limiter.SetRules(weir.Concurrency(6, time.Hour)))
			g.backend.refuse.Store(true)
			assert.True(t, g.take("k", 1).Concurrent, fallback)
			assert.True(t, g.take("k", 7).Concurrent, fallback)
		})
	}
}
