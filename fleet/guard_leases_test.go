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

// withLeasedGuard gives test a Guard of 10,000 a day among 10 nodes, and a take
// of one unit through Leases round it.
func withLeasedGuard(t *testing.T, test func(t *testing.T, g guardRig, leases *fleet.Leases, take func() weir.Decision)) {
	withGuard(t, fleet.GuardConfig{Nodes: 10}, func(t *testing.T, g guardRig) {
		require.NoError(t, g.backend.limiter.SetRules(weir.FixedWindow(10_000, 24*time.Hour)))
		leases, err := fleet.NewLeases(g.Guard, fleet.LeaseConfig{})
		require.NoError(t, err)
		defer leases.Close()
		test(t, g, leases, func() weir.Decision {
			d, err := leases.TakeContext(t.Context(), "k", 1)
			require.NoError(t, err)
			synctest.Wait()
			return d
		})
	})
}

func TestGuardInsideLeases(t *testing.T) {
	withLeasedGuard(t, func(t *testing.T, g guardRig, _ *fleet.Leases, take func() weir.Decision) {
		for range 100 {
			take()
		}
		require.Less(t, g.backend.calls.Load(), int64(50), "the key is leased")
		g.backend.hang.Store(true)
		time.Sleep(time.Second) // the batches expire, and cannot be given back
		passed := 0
		for range 2000 {
			if take().Allowed {
				passed++
			}
		}
		assert.InDelta(t, 1000, passed, 20, "a tenth of what was left, and of the units that it held")
		g.expect(true, 1)

		g.mend()
		assert.True(t, take().Allowed, "the fallback's denial is not remembered for the rest of the day")
		g.expect(false, 1)
		time.Sleep(time.Minute)
		// A backend with no ids may have lost the refund that was sent as it hung.
		_, _, dropped := g.Journal()
		assert.EqualValues(t, 1, dropped)
		assert.InDelta(t, 10_000-101-passed, g.backend.limiter.Peek("k", 0).Remaining, 10_000/16)
	})
}

func TestLeasesGiveBackWhatTheFallbackGaveThem(t *testing.T) {
	withLeasedGuard(t, func(t *testing.T, g guardRig, leases *fleet.Leases, take func() weir.Decision) {
		g.fail()
		for range 300 {
			require.True(t, take().Allowed)
			time.Sleep(time.Millisecond)
		}
		_, _, fallbacks := g.Outage()
		require.Less(t, fallbacks, int64(100), "the key is leased")
		require.NoError(t, leases.Close())
		g.mend()
		time.Sleep(time.Minute)
		assert.EqualValues(t, 300, g.used("k"))
	})
}

func TestFallbacksPassIsSettledThroughLeases(t *testing.T) {
	withLeasedGuard(t, func(t *testing.T, g guardRig, leases *fleet.Leases, take func() weir.Decision) {
		g.backend.refuse.Store(true)
		own := take()
		g.backend.refuse.Store(false)
		for range 100 {
			take()
		}
		require.NoError(t, leases.SettleContext(t.Context(), "k", own, -1))
		require.NoError(t, leases.SettleContext(t.Context(), "k", own, 3))
		require.NoError(t, leases.Close())
		assert.EqualValues(t, 100+3, g.used("k"))
	})
}
