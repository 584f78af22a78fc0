package apitest

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

// A shard that the first plan has yet to reach takes a new base, and keeps its old slots.
func TestNewBaseDuringTheFirstPlanKeepsCountsExact(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		for range 3 { // the key may be in the very shard that is being rebuilt
			r := p.Rules(t, weir.Calendar(3, weir.Day, nil))
			for i := range 100 {
				r.Allow(testrig.Key("k", i))
			}
			r.Stall(t, func() { planOf(t, r.Limiter, weir.Calendar(5, weir.Day, nil)) }, func() {
				r.At(24 * time.Hour)
				require.EqualValues(t, 3, testrig.Drain(r.Limiter, "k0"))
			})
			testrig.RequireCharged(t, r.Limiter, "k0", 3)
		}
	})
}

func TestPastDebtForgivesNoneOfALargerPlansCount(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Rules(t, weir.SlidingWindow(10, time.Hour))
		taken := r.Take("repaid", 10)
		r.Settle("repaid", taken, 1)
		r.Settle("repaid", taken, -1)
		small, large := planOf(t, r.Limiter, weir.SlidingWindow(2, time.Hour)), planOf(t, r.Limiter, weir.SlidingWindow(100, time.Hour))
		r.Settle("upgraded", r.Take("upgraded", 10), 1)
		require.True(t, large.Take("upgraded", 89).Allowed)

		r.At(90 * time.Minute)
		require.EqualValues(t, 50, unitsUsed(r.Limiter, "upgraded"))
		require.EqualValues(t, 5, unitsUsed(small, "repaid"))
	})
}
