package fleet_test

import (
	"context"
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

func TestGuardReleasesUnitsWhereTheyWereAcquired(t *testing.T) {
	withGuard(t, fleet.GuardConfig{Nodes: 3}, func(t *testing.T, g guardRig) {
		require.NoError(t, g.backend.limiter.SetRules(weir.Concurrency(6, time.Hour)))
		remote := g.take("k", 1)
		g.backend.refuse.Store(true)
		first, second := g.take("k", 1), g.take("k", 1)
		assert.Zero(t, g.passes("k", 5), "the share is 2")
		assert.ErrorIs(t, g.SettleContext(t.Context(), "k", remote, -1), fleet.ErrOutage)
		assert.Zero(t, g.passes("k", 5), "the backend's unit frees none of the fallback's")
		require.NoError(t, g.SettleContext(t.Context(), "k", first, -1))
		assert.Equal(t, 1, g.passes("k", 5))

		g.mend()
		require.False(t, g.take("k", 0).Fallback)
		require.NoError(t, g.SettleContext(t.Context(), "k", second, -1))
		assert.EqualValues(t, 5, g.take("k", 0).Remaining)
		g.backend.refuse.Store(true)
		assert.Equal(t, 1, g.passes("k", 5))
	})
}

func TestAPeekByTakingReleasesItsUnit(t *testing.T) {
	for name, patience := range map[string]time.Duration{"slow backend": time.Hour, "caller gives up": 90 * time.Millisecond} {
		t.Run(name, func(t *testing.T) {
			withGuardOutside(t, "2/hour concurrent", func(t *testing.T, g *fleet.Guard, n *lessee) {
				n.link.delay.Store(int64(40 * time.Millisecond)) // only one round trip fits in the Timeout
				ctx, cancel := context.WithTimeout(t.Context(), patience)
				defer cancel()
				d, _ := g.PeekContext(ctx, "k", 1)
				assert.False(t, d.Fallback)
				assert.Zero(t, n.charged("k"))
			})
		})
	}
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
