package redislimit_test

import (
	"io"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/weirtest"
)

func hourly(a weir.Algorithm, n int64) weir.Rule {
	r := weir.Rule{Algorithm: a, Limit: n, Period: time.Hour}
	if a <= weir.AlgorithmLeakyBucket {
		r.Burst = n
	}
	return r
}

func TestRecordsOfOtherRules(t *testing.T) {
	t.Parallel()
	s, clock := startRedis(t), new(weirtest.Clock)
	t.Run("KeepTheirExpiry", func(t *testing.T) {
		for key, clock := range map[string]weir.Clock{"a": nil, "b": clock} {
			slow, fast := s.dial(t, clock, rules(t, "slow=1/hour")...), s.dial(t, clock, rules(t, "fast=100/s burst 5")...)
			take(t, fast, key, 1)
			take(t, slow, key, 1)
			require.NoError(t, fast.SettleContext(t.Context(), key, take(t, fast, key, 1), -1))
			require.Greater(t, s.PTTL(t.Context(), nameOf(key)).Val(), 59*time.Minute)
		}
	})
	t.Run("GoOnceTheyLapse", func(t *testing.T) {
		old, next := s.dial(t, clock, rules(t, "1000/hour log")...), s.dial(t, clock, rules(t, "10/day")...)
		for range 100 {
			take(t, old, "lapsed", 1)
			clock.Advance(time.Second)
		}
		clock.Advance(time.Hour)
		for range 2 {
			take(t, next, "lapsed", 1)
		}
		require.EqualValues(t, 1, s.HLen(t.Context(), nameOf("lapsed")).Val())
		require.EqualValues(t, 1, s.HGet(t.Context(), nameOf("lapsed"), "s").Val()[1])
	})
	t.Run("AreBounded", func(t *testing.T) {
		for i := range 40 {
			take(t, s.dial(t, clock, weir.FixedWindow(1, time.Hour).Named(strconv.Itoa(i))), "many", 1)
		}
		require.EqualValues(t, 32, s.HGet(t.Context(), nameOf("many"), "s").Val()[1])
	})
}

func drain(t *testing.T, l weir.Backend, key string) (passed int64) {
	t.Helper()
	for passed < 1e4 && take(t, l, key, 1).Allowed {
		passed++
	}
	return passed
}

func TestRollbackRestoresNoQuota(t *testing.T) {
	t.Parallel()
	s, clock := startRedis(t), new(weirtest.Clock)
	for a := range weir.AlgorithmSlidingLog + 1 {
		restart := func(limit int64) weir.Backend { return s.dial(t, clock, hourly(a, limit).Named("q")) }
		require.True(t, take(t, restart(5000), a.String(), 100).Allowed)
		require.True(t, take(t, restart(6000), a.String(), 4900).Allowed)
		require.Zero(t, drain(t, restart(5000), a.String()), a)
		require.EqualValues(t, 1, drain(t, restart(5001), a.String()), a)
	}
}

func TestUsageReportsEveryRule(t *testing.T) {
	t.Parallel()
	s, clock := startRedis(t), new(weirtest.Clock)
	rules := []weir.Rule{weir.Calendar(8, weir.Month, nil)}
	for a := range weir.AlgorithmSlidingLog + 1 {
		rules = append(rules, hourly(a, 10+3*int64(a)))
	}
	local, err := weir.New(weir.Config{Rules: rules, Clock: clock, SweepInterval: -1})
	require.NoError(t, err)
	remote := s.dial(t, clock, rules...)
	for _, l := range []weir.Backend{local, remote} {
		require.NoError(t, l.SettleContext(t.Context(), "k", take(t, l, "k", 5), 7))
	}
	usage, err := remote.UsageContext(t.Context(), "k")
	require.NoError(t, err)
	require.EqualValues(t, 4, usage[0].Debt)
	for i, want := range local.Usage("k") {
		want.RetryAfter, want.ResetAfter = roundUp(want.RetryAfter), roundUp(want.ResetAfter)
		require.Equal(t, want, usage[i], rules[i])
	}
}

func TestPlansShareBatchesAndClose(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	parent := s.dial(t, nil, weir.TokenBucket(1, time.Hour, 1))
	var wg sync.WaitGroup
	var plan weir.Backend
	begin := make(chan struct{})
	for i := range int64(1000) {
		own, err := weir.WithRules(parent, weir.TokenBucket(1+i, time.Hour, 1+i))
		require.NoError(t, err)
		plan = own
		wg.Go(func() {
			<-begin
			d, err := own.TakeContext(t.Context(), strconv.FormatInt(i, 10), 1)
			assert.NoError(t, err)
			assert.Equal(t, i, d.Remaining)
		})
	}
	close(begin)
	wg.Wait()
	require.Less(t, s.scriptCalls(t), 500)
	require.NoError(t, plan.(io.Closer).Close())
	require.EqualValues(t, 998, take(t, plan, "0", 1).Remaining)
	require.NoError(t, parent.Close())
	require.ErrorIs(t, plan.ResetContext(t.Context(), "0"), redislimit.ErrClosed)
}
