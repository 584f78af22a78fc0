package apitest

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
	"github.com/weir/weir/weirtest"
)

func rulesIn(t *testing.T, texts ...string) []weir.Rule { return configOf(t, nil, texts...).Rules }

func TestReshapeKeepsUsageAndDropsThePlansNumbers(t *testing.T) {
	shapes := []string{"a=10/day token", "a=10/day leaky", "a=10/day fixed", "a=10/day sliding", "a=10/day log", "a=10/day", "a=10/day UTC+01:00"}
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		for i, from := range shapes {
			for j, to := range shapes {
				if i == j {
					continue
				}
				before, after := rulesIn(t, from, "b=100/hour fixed"), rulesIn(t, to, "b=100/hour fixed")
				r, larger := p.Rules(t, before...), rulesIn(t, "a=5"+from[2:], "b=900/hour fixed")
				plan := planOf(t, r.Limiter, larger...)
				child, idle := planOf(t, plan, larger[0]), planOf(t, r.Limiter, larger...)
				require.True(t, plan.Take("k", 50).Allowed)

				require.ErrorContains(t, r.SetRules(after...), "does not pair")
				require.ErrorContains(t, plan.Reshape(after...), "call Reshape on the limiter")
				require.NoError(t, r.Reshape(after...))
				require.Equal(t, []weir.Rule{after[0], larger[1]}, child.Rules())
				require.Equal(t, []int64{50, 50}, inUse(plan, "k"), "%s to %s", from, to)
				require.False(t, plan.Allow("k"))

				require.NoError(t, r.Reshape(before...))
				require.Equal(t, []weir.Rule{before[0], larger[1]}, idle.Rules())
				require.NoError(t, plan.SetRules(larger...))
				require.EqualValues(t, 460, testrig.Drain(child, "k"))
			}
		}
	})
}

func TestReshapeLosesNoChargeUnderTraffic(t *testing.T) {
	shapes := []string{"a=1000000/365d fixed", "a=1000000/365d log", "a=100/365d token", "a=1000000/365d sliding"}
	for _, clock := range []weir.Clock{nil, weirtest.NewClock(savedAt)} {
		l := limiterOf(t, configOf(t, clock, shapes[0]))
		plan := planOf(t, l, rulesIn(t, "a=2000000/365d fixed")...)
		var passed [64]atomic.Int64
		var calls atomic.Int64
		testrig.AllAtOnce(4, func(worker int) {
			for i := 0; worker == 0 && calls.Load() < 3*int64(len(passed)); i++ {
				require.NoError(t, l.Reshape(rulesIn(t, shapes[i%len(shapes)])...))
			}
			for i := 0; worker > 0 && i < len(passed); i++ {
				for range 3 {
					if plan.Allow(testrig.Key("k", i)) {
						passed[i].Add(1)
					}
				}
				calls.Add(1)
			}
		})
		for i := range passed {
			require.Equal(t, passed[i].Load(), unitsUsed(plan, testrig.Key("k", i)))
		}
	}
}

func TestOpenTicketsOutliveAChangeOfHold(t *testing.T) {
	for _, hold := range []time.Duration{4 * time.Second, time.Hour} {
		clock := weirtest.NewClock(savedAt)
		l := limiterOf(t, configOf(t, clock, "2/1m concurrent"))
		plan := planOf(t, l, weir.Concurrency(5, time.Minute))
		early, late := acquire(t, claimOn(plan, 1)), acquire(t, claimOn(plan, 3))
		clock.Advance(time.Second)
		require.NoError(t, l.Reshape(weir.Concurrency(2, hold)))
		require.NoError(t, early.Release())
		for range 12 {
			require.EqualValues(t, 3, unitsUsed(plan, "k"))
			clock.Advance(hold / 4)
		}
		require.False(t, plan.Allow("k"))
		require.NoError(t, late.Release())
		require.Zero(t, unitsUsed(plan, "k"))
	}
}

func TestReshapeWorksOnARestoredLimiterThatHadPlans(t *testing.T) {
	c := configOf(t, weirtest.NewClock(savedAt), "10/day")
	l := limiterOf(t, c)
	require.True(t, planOf(t, l, rulesIn(t, "100/day")...).Take("k", 70).Allowed)
	l = restored(t, c, saved(t, l))
	require.Error(t, l.SetRules(rulesIn(t, "10/day token")...))
	require.NoError(t, l.Reshape(rulesIn(t, "10/day token")...))
	require.EqualValues(t, 70, unitsUsed(l, "k"))
}
