package fleet_test

import (
	"testing"
	"testing/synctest"
	"time"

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
		_, err = fleet.NewLeases(l, fleet.LeaseConfig{})
		require.ErrorContains(t, err, "algorithm concurrent, which Leases does not support")

		// Leases made earlier learn of the change at their next sweep.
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
