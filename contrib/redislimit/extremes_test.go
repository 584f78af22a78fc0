package redislimit_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/replay"
	"github.com/weir/weir/weirtest"
)

func TestSleepingWaitersFailWhenTheLimitBecomesZero(t *testing.T) {
	t.Parallel()
	for _, rule := range []weir.Rule{weir.TokenBucket(5, time.Hour, 5), weir.FixedWindow(5, time.Hour)} {
		clock := new(weirtest.Clock)
		l := startRedis(t).dial(t, clock, rule)
		take(t, l, "k", 5)
		waiters := []*waiter{asleep(t, clock, l, 1), asleep(t, clock, l, 2)}
		rule.Limit = 0
		require.NoError(t, l.SetRules(rule))
		for _, w := range waiters {
			<-w.done
			require.ErrorIs(t, w.err, weir.ErrImpossible)
		}
		usage, err := l.UsageContext(t.Context(), "k")
		require.NoError(t, err)
		require.EqualValues(t, 5, usage[0].Debt, "their turns have been given back")
	}
}

func TestLateChargesCountUnderZeroAndUnlimited(t *testing.T) {
	t.Parallel()
	clock := new(weirtest.Clock)
	l := startRedis(t).dial(t, clock, weir.TokenBucket(0, time.Hour, 0), weir.TokenBucket(weir.Unlimited, time.Minute, 0), weir.Calendar(weir.Unlimited, weir.Month, nil))
	now := clock.Now().UnixNano()
	late := &replay.Late{At: now, LevelsAt: now, Charges: []replay.Charge{{At: now, Units: 9}}}
	require.NoError(t, l.SettleContext(replay.With(t.Context(), late), "k", weir.Decision{Allowed: true}, 9))
	usage, err := l.UsageContext(t.Context(), "k")
	require.NoError(t, err)
	for i, want := range []int64{9, 0, 9} {
		require.Equal(t, want, usage[i].Limit-usage[i].Remaining+usage[i].Debt, "rule %d", i)
	}
}
