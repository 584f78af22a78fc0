package apitest

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

func TestRacingReservationsKeepTheirOwnTurnsBesideAnUnusedPlan(t *testing.T) {
	const callers, each = 5, 40
	for round := range 1000 / testrig.SeedDivisor {
		l, err := weir.New(weir.Config{MaxKeys: 1, Rules: []weir.Rule{weir.TokenBucket(1, time.Hour, 1), weir.TokenBucket(2, time.Hour, 1)}})
		require.NoError(t, err)
		_, err = l.WithRules(weir.TokenBucket(5, time.Hour, 5), weir.TokenBucket(9, time.Hour, 5))
		require.NoError(t, err)
		delays := make([]time.Duration, callers*each)
		testrig.AllAtOnce(callers, func(caller int) {
			for i := range each {
				r := l.Reserve("k", 1, weir.Never)
				delays[caller*each+i] = r.Delay()
			}
		})
		slices.Sort(delays)
		for i := 1; i < len(delays); i++ {
			require.Greater(t, delays[i]-delays[i-1], 59*time.Minute, "round %d, turn %d", round, i)
		}
		require.NoError(t, l.Close())
	}
}

func TestCancelledReservationUnderASmallPlanForgivesNothing(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		large := p.Rules(t, weir.TokenBucket(1000, 24*time.Hour, 1000))
		small, err := large.WithRules(weir.TokenBucket(10, 24*time.Hour, 10))
		require.NoError(t, err)
		var passed int64
		for range 5 {
			passed += testrig.Drain(large.Limiter, "k")
			r := small.Reserve("k", 1, weir.Never)
			require.True(t, r.OK())
			r.Cancel()
		}
		require.EqualValues(t, 1000, passed)
	})
}
