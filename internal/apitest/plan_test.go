package apitest

import (
	"context"
	"errors"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

func planOf(t *testing.T, l *weir.Limiter, rules ...weir.Rule) *weir.Limiter {
	t.Helper()
	p, err := l.WithRules(rules...)
	require.NoError(t, err)
	return p
}

func unitsUsed(l *weir.Limiter, key string) int64 {
	d := l.Usage(key)[0]
	return d.Limit - d.Remaining + d.Debt
}

func TestUsageBelongsToTheKey(t *testing.T) {
	testrig.OnEveryAlgorithm(t, 10, time.Hour, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		r := p.Rules(t, rule.Named("main"))
		require.True(t, r.Take("k", 4).Allowed)
		large := planOf(t, r.Limiter, testrig.EveryAlgorithm(1000, time.Hour)[rule.Algorithm])
		require.Equal(t, "main", large.Rules()[0].Name)
		require.EqualValues(t, 6, testrig.Drain(r.Limiter, "k"))
		require.EqualValues(t, 990, testrig.Drain(large, "k"))
		require.False(t, r.Allow("k"))
		require.EqualValues(t, 990, r.Usage("k")[0].Debt)

		large.Move("k", r.Limiter)
		require.NoError(t, large.Close())
		require.EqualValues(t, 1000, unitsUsed(large, "k"))
		require.Equal(t, 1, large.Len())
		r.Reset("k")
		require.Zero(t, unitsUsed(large, "k"))
	})
}

func TestAnyCallSpeedsABucketUpAndOnlyAChargeSlowsIt(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Rules(t, weir.TokenBucket(1, time.Hour, 10))
		minutely, secondly := planOf(t, r.Limiter, weir.TokenBucket(1, time.Minute, 100)), planOf(t, r.Limiter, weir.TokenBucket(1, time.Second, 100))
		require.True(t, r.Take("k", 10).Allowed)
		require.Equal(t, time.Hour, secondly.Peek("k", 91).RetryAfter)
		require.Equal(t, time.Minute, minutely.Take("k", 91).RetryAfter)
		require.Equal(t, time.Minute, r.Take("k", 1).RetryAfter)
		require.Equal(t, 11*time.Minute, minutely.Take("k", 1).ResetAfter)
		taken := secondly.Take("k", 89) // a third rate
		require.Equal(t, 100*time.Second, taken.ResetAfter)
		require.Equal(t, 91*time.Second, r.Take("k", 1).RetryAfter)

		r.Settle("k", taken, -10)
		require.Equal(t, 90*time.Second, r.Peek("k", 0).ResetAfter)
		r.Settle("k", taken, 1)
		require.Equal(t, 91*time.Hour, secondly.Peek("k", 0).ResetAfter)
	})
}

func TestSlidingWindowWeighsALargerPlansWholeCount(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Rules(t, weir.SlidingWindow(10, time.Hour))
		large := planOf(t, r.Limiter, weir.SlidingWindow(100, time.Hour))
		large.Take("spent", 100)
		r.Settle("debtor", r.Take("debtor", 10), 10)
		r.At(90 * time.Minute)
		require.EqualValues(t, 50, unitsUsed(r.Limiter, "spent"))
		require.EqualValues(t, 10, unitsUsed(r.Limiter, "debtor"))
	})
}

func TestPlanRulesMustPair(t *testing.T) {
	bucket, fixed := weir.TokenBucket(1, time.Second, 1).Named("a"), weir.FixedWindow(5, time.Hour).Named("b")
	r := testrig.Path(weir.New).Rules(t, bucket, bucket.Named("c"), fixed)
	r.Allow("k")
	before := r.Stats()
	for want, rules := range map[string][]weir.Rule{
		`rule 4 ("5/hour fixed") pairs with none`: {bucket, bucket.Named(""), fixed, fixed.Named("")},
		`rule 1 ("1/s leaky") pairs with none`:    {weir.LeakyBucket(1, time.Second, 1), bucket.Named(""), fixed},
		`rule 1 ("b=5/min fixed") does not pair`:  {weir.FixedWindow(5, time.Minute).Named("b")},
		"limit is -1":                             {bucket, bucket.Named(""), weir.FixedWindow(-1, time.Hour)},
	} {
		b, err := weir.WithRules(r.Limiter, rules...)
		require.ErrorContains(t, err, want)
		require.True(t, b == nil, "%#v", b)
	}
	require.Equal(t, before, r.Stats())
	_, err := weir.WithRules(struct{ weir.Backend }{r.Limiter}, r.Rules()...)
	require.ErrorIs(t, err, errors.ErrUnsupported)

	plan := planOf(t, r.Limiter, r.Rules()...)
	require.ErrorContains(t, r.SetRules(bucket, weir.SlidingLog(5, time.Hour)), `does not pair with "b=5/hour fixed"`)
	require.NoError(t, r.SetRules(bucket, bucket.Named("c"), weir.FixedWindow(7, time.Hour)))
	require.EqualValues(t, 5, plan.Usage("k")[2].Limit)
	require.NoError(t, plan.SetRules(bucket, bucket.Named(""), weir.FixedWindow(9, time.Hour)))
	require.Equal(t, []int64{6, 8}, []int64{r.Usage("k")[2].Remaining, plan.Usage("k")[2].Remaining})
}

func TestWaitOnPlans(t *testing.T) {
	inLobby(t, "1/s burst 1", func(t *testing.T, b *lobby) {
		slow, fast := b.Limiter, planOf(t, b.Limiter, weir.TokenBucket(10, time.Second, 10))
		b.Limiter = fast
		b.join(10, 5)
		b.expect(0, 500)

		// A smaller plan waits for the bucket to drain at its present rate, and a
		// wait that is given up leaves that rate alone.
		b.Limiter = slow
		ctx := ctxOf(t, 100*time.Millisecond)
		require.ErrorIs(t, slow.Wait(ctx, "k", 1), context.Canceled)
		require.Equal(t, 900*time.Millisecond, slow.Peek("k", 0).ResetAfter)
		b.join(1, 1)
		b.expect(0, 500, 1500, 2500)

		b.join(1)
		require.NoError(t, slow.SetRules(weir.TokenBucket(100, time.Second, 1)))
		synctest.Wait()
		b.expect(0, 500, 1500, 2500, 2510)
	})
}

func TestPlansAreSmallAndLeaveNothing(t *testing.T) {
	const tenants = 50_000
	r := testrig.Path(testrig.NewFast).Rules(t, weir.TokenBucket(1, time.Second, 1))
	fill := func() []*weir.Limiter {
		plans := make([]*weir.Limiter, tenants)
		for i := range plans {
			plans[i] = planOf(t, r.Limiter, weir.TokenBucket(int64(i+1), time.Minute, int64(i+1)))
			require.True(t, plans[i].Allow(testrig.Key("tenant", i)))
		}
		return plans
	}
	goroutines, before := runtime.NumGoroutine(), liveHeapBytes()
	plans := fill()
	each := (liveHeapBytes() - before) / tenants
	t.Log(each, "bytes a tenant")
	require.LessOrEqual(t, each, int64(640))
	require.LessOrEqual(t, runtime.NumGoroutine(), goroutines)
	require.Zero(t, testing.AllocsPerRun(10, func() { plans[999].Allow("tenant999") }))

	r.At(time.Hour).Sweep()
	require.Less(t, liveHeapBytes()-before, int64(400_000), "only the shards' empty arrays are left")
	runtime.KeepAlive(r)
}
