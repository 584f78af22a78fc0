package fair_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fair"
)

func TestCeilingsOfZeroAndUnlimited(t *testing.T) {
	for _, finite := range []weir.Rule{weir.TokenBucket(10, time.Hour, 10), weir.LeakyBucket(10, time.Hour, 10), weir.Concurrency(10, time.Hour)} {
		synctest.Test(t, func(t *testing.T) {
			none, all := finite, finite
			none.Limit, all.Limit = 0, weir.Unlimited
			l, ceiling := onBuiltInClock(t, fair.Config{}, none)
			defer ceiling.Close()
			take := func(key string, n int64) weir.Decision {
				d, err := l.TakeContext(t.Context(), key, n)
				require.NoError(t, err)
				return d
			}
			require.Equal(t, weir.ReasonImpossible, take("a", 0).Reason)

			require.NoError(t, l.SetRules(finite))
			require.True(t, take("a", 10).Allowed)
			result := make(chan error)
			for _, key := range []string{"a", "b"} {
				go func() {
					_, err := l.WaitContext(t.Context(), key, 1)
					result <- err
				}()
			}
			synctest.Wait()
			require.NoError(t, l.SetRules(none))
			require.ErrorIs(t, <-result, weir.ErrImpossible)
			require.ErrorIs(t, <-result, weir.ErrImpossible)
			require.Zero(t, take("b", 1).ResetAfter, "that is another key's usage")
			usage, err := l.UsageContext(t.Context(), "a")
			require.NoError(t, err)
			require.True(t, !usage[0].Allowed && usage[0].Debt > 0, "%+v", usage)

			require.NoError(t, l.SetRules(all))
			for _, n := range []int64{1, weir.Unlimited, weir.Unlimited, 1e9, 1} {
				d := take("a", n)
				require.True(t, d.Allowed && d.Limit == weir.Unlimited, "%+v", d)
				require.NoError(t, l.SettleContext(t.Context(), "a", d, n))
			}
		})
	}
}

func TestTheFiniteRuleOfACeilingIsShared(t *testing.T) {
	all, finite := weir.TokenBucket(weir.Unlimited, time.Second, 0), weir.TokenBucket(100, time.Hour, 100)
	for _, rules := range [][]weir.Rule{{all, finite}, {finite, weir.FixedWindow(weir.Unlimited, time.Minute)}} {
		l, _ := onBuiltInClock(t, fair.Config{}, rules...)
		for range 100 {
			_, err := l.TakeContext(t.Context(), "noisy", 1)
			require.NoError(t, err)
		}
		d, err := l.TakeContext(t.Context(), "quiet", 1)
		require.NoError(t, err)
		require.True(t, d.Allowed && d.Limit == 100, "%v: %+v", rules, d)
	}
}
