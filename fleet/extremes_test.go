package fleet_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
)

func TestEveryFallbackHeedsZeroAndUnlimited(t *testing.T) {
	for _, mode := range []fleet.Fallback{fleet.FallbackLocal, fleet.FallbackAllow, fleet.FallbackDeny} {
		for _, rule := range []weir.Rule{weir.TokenBucket(0, time.Hour, 0), weir.LeakyBucket(0, time.Hour, 5), weir.FixedWindow(0, time.Hour), weir.Concurrency(0, time.Hour)} {
			withGuard(t, fleet.GuardConfig{Fallback: mode, Nodes: 3}, func(t *testing.T, g guardRig) {
				require.NoError(t, g.backend.limiter.SetRules(rule))
				g.fail()
				reserves := func() bool {
					r, err := g.ReserveContext(t.Context(), "k", 1, 0)
					require.NoError(t, err)
					return r.OK()
				}
				for n := range int64(2) {
					d := g.take("k", n)
					require.True(t, d.Fallback && !d.Allowed && d.Reason == weir.ReasonImpossible && d.RetryAfter == weir.Never, "%v, %v: %+v", mode, rule, d)
				}
				require.False(t, reserves())
				usage, err := g.UsageContext(t.Context(), "k")
				require.NoError(t, err)
				require.True(t, usage[0].Limit == 0 && usage[0].Reason == weir.ReasonImpossible, "%v, %v: %+v", mode, rule, usage)

				open := rule
				open.Limit = weir.Unlimited
				require.NoError(t, g.backend.limiter.SetRules(open))
				for range 3 {
					d := g.take("k", weir.Unlimited)
					require.True(t, d.Fallback && d.Allowed && d.Limit == weir.Unlimited, "%v, %v: %+v", mode, open, d)
				}
				require.Equal(t, rule.Algorithm <= weir.AlgorithmLeakyBucket, reserves())
				g.backend.refuse.Store(false)
			})
		}
	}
}

func TestUnlimitedCountsSurviveAnOutage(t *testing.T) {
	withGuard(t, fleet.GuardConfig{Nodes: 3}, func(t *testing.T, g guardRig) {
		store := g.backend.limiter
		require.NoError(t, store.SetRules(weir.FixedWindow(weir.Unlimited, 24*time.Hour).Named("day")))
		g.take("k", 30)
		g.fail()
		d := g.take("k", 500)
		require.EqualValues(t, 30/3+500, d.Limit-d.Remaining)

		require.NoError(t, store.SetRules(weir.FixedWindow(0, 24*time.Hour).Named("day")))
		require.NoError(t, g.SettleContext(t.Context(), "k", d, 7))
		g.backend.refuse.Store(false)
		time.Sleep(time.Minute)
		g.expectJournal(0, 0)
		require.EqualValues(t, 537, store.Usage("k")[0].Debt)
	})
}

func TestLeasesBatchAnUnlimitedRuleUntilItIsZero(t *testing.T) {
	for _, rule := range []weir.Rule{weir.TokenBucket(weir.Unlimited, time.Hour, 0), weir.FixedWindow(weir.Unlimited, time.Hour)} {
		synctest.Test(t, func(t *testing.T) {
			store, err := weir.New(weir.Config{Rules: []weir.Rule{rule}})
			require.NoError(t, err)
			defer store.Close()
			backend := &outageBackend{limiter: store}
			l, err := fleet.NewLeases(backend, fleet.LeaseConfig{})
			require.NoError(t, err)
			for range 1000 {
				d, err := l.TakeContext(t.Context(), "k", 1)
				require.NoError(t, err)
				require.True(t, d.Allowed && d.Remaining >= weir.Unlimited-1000, "%+v", d)
				synctest.Wait()
			}
			require.Less(t, backend.calls.Load(), int64(200))

			rule.Limit = 0
			require.NoError(t, store.SetRules(rule))
			time.Sleep(time.Minute)
			d, err := l.TakeContext(t.Context(), "k", 0)
			require.NoError(t, err)
			require.Equal(t, weir.ReasonImpossible, d.Reason)
			require.NoError(t, l.Close())
			if rule.Algorithm == weir.AlgorithmFixedWindow {
				require.EqualValues(t, 1000, store.Usage("k")[0].Debt)
			}
		})
	}
}
