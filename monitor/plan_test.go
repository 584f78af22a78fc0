package monitor_test

import (
	"errors"
	"runtime"
	"strconv"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/monitor"
)

func planOf(t *testing.T, b weir.Backend, rules ...weir.Rule) *monitor.Monitor {
	t.Helper()
	p, err := weir.WithRules(b, rules...)
	require.NoError(t, err)
	require.IsType(t, new(monitor.Monitor), p)
	return p.(*monitor.Monitor)
}

func TestPlansShareTheMonitorsFigures(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := watch(t, limiter(t, daily(1).Named("api")), monitor.Config{Name: "gateway"})
		two := planOf(t, m, daily(2))
		pro := planOf(t, two, daily(3).Named("pro"))
		for i, b := range []weir.Backend{m, two, pro} {
			d := take(t, b, "k", 1)
			require.True(t, d.Allowed)
			require.EqualValues(t, i+1, d.Limit)
			require.EqualValues(t, i+1, b.Rules()[0].Limit)
			require.False(t, take(t, b, "k", 1).Allowed, "usage belongs to the key")
		}
		m.SetShadow(true)
		require.True(t, take(t, pro, "k", 1).Allowed)

		s := m.Snapshot()
		assert.Equal(t, []monitor.RuleCounts{
			{Rule: "api", Text: "1/day token", Allowed: 2, Denied: monitor.Denials{Limited: 2}},
			{Rule: "pro", Allowed: 1, Denied: monitor.Denials{Limited: 1}, Shadowed: monitor.Denials{Limited: 1}},
		}, s.Rules)
		assert.Equal(t, []monitor.KeyCount{{Key: m.KeyName("k"), Denials: 4}}, s.Top.Keys)
		assert.Equal(t, s, pro.Snapshot())
	})
}

func TestAPlanCountsUnderTheRulesThatItsParentGains(t *testing.T) {
	l := limiter(t, daily(1).Named("api"))
	m := watch(t, l, monitor.Config{})
	plan := planOf(t, m, daily(5))
	require.True(t, take(t, plan, "k", 1).Allowed)

	require.NoError(t, l.SetRules(weir.SlidingLog(1, time.Hour).Named("hourly"), daily(1).Named("api")))
	require.True(t, take(t, plan, "k", 1).Allowed)
	require.False(t, take(t, plan, "k", 1).Allowed)
	assert.Equal(t, []monitor.RuleCounts{
		{Rule: "api", Text: "1/day token", Allowed: 1},
		{Rule: "hourly", Text: "1/hour log", Allowed: 1, Denied: monitor.Denials{Limited: 1}},
	}, m.Snapshot().Rules)
}

func TestPlanNamesCannotCrowdOutTheMonitorsOwn(t *testing.T) {
	m := watch(t, limiter(t, daily(1).Named("api")), monitor.Config{})
	for i := range 100 {
		name := strconv.Itoa(i)
		take(t, planOf(t, m, daily(2).Named(name)), name, 1)
	}
	rules := m.Snapshot().Rules
	require.Len(t, rules, 65)
	assert.Equal(t, monitor.RuleCounts{Rule: "api", Text: "1/day token"}, rules[0])
	assert.Equal(t, monitor.RuleCounts{Rule: "(other)", Allowed: 37}, rules[64])
}

func TestWithRulesReportsTheBackendsRefusal(t *testing.T) {
	l := limiter(t, daily(1))
	p, err := watch(t, l, monitor.Config{}).WithRules(weir.FixedWindow(1, time.Hour))
	require.ErrorContains(t, err, "a plan changes only")
	require.True(t, p == nil, "%#v", p)
	_, err = watch(t, plain{l}, monitor.Config{}).WithRules(daily(2))
	require.ErrorIs(t, err, errors.ErrUnsupported)
}

func TestTakeAllAndWaitOnMonitoredPlans(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		requests, tokens := watch(t, limiter(t, daily(1)), monitor.Config{}), watch(t, limiter(t, daily(1)), monitor.Config{})
		claims := []weir.Claim{
			{Backend: planOf(t, requests, daily(5)), Key: "k", N: 1},
			{Backend: planOf(t, tokens, daily(96)), Key: "k", N: 60},
		}
		for _, want := range []bool{true, false} {
			d, err := weir.TakeAll(t.Context(), claims...)
			require.NoError(t, err)
			require.Equal(t, want, d.Allowed)
		}
		assert.EqualValues(t, 4, take(t, claims[0].Backend, "k", 0).Remaining, "the denied call was not charged")
		assert.Zero(t, requests.Snapshot().Refunds)
		assert.EqualValues(t, 1, tokens.Snapshot().Rules[0].Denied.Limited)

		start := time.Now()
		_, err := weir.WaitAll(t.Context(), claims[1])
		require.NoError(t, err)
		assert.Equal(t, 6*time.Hour, time.Since(start), "24 units at the plan's 96 a day")
		assert.EqualValues(t, 2, tokens.Snapshot().Rules[0].Allowed)
	})
}

func liveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestPlansAreSmallAndCollected(t *testing.T) {
	const tenants = 5000
	l := limiter(t, daily(1))
	m := watch(t, l, monitor.Config{})
	take(t, planOf(t, m, daily(2)), "k", 1)
	bytesEach := func(parent weir.Backend) int64 {
		plans, before := make([]weir.Backend, tenants), liveHeap()
		for i := range plans {
			var err error
			plans[i], err = weir.WithRules(parent, daily(int64(i+1)))
			require.NoError(t, err)
		}
		defer runtime.KeepAlive(plans)
		return (liveHeap() - before) / tenants
	}
	goroutines := runtime.NumGoroutine()
	added := bytesEach(m) - bytesEach(l)
	t.Log(added, "bytes more than a bare plan")
	assert.LessOrEqual(t, added, int64(128))
	assert.LessOrEqual(t, runtime.NumGoroutine(), goroutines)

	p := planOf(t, m, daily(1000))
	assert.Zero(t, testing.AllocsPerRun(100, func() { _, _ = p.TakeContext(t.Context(), "k", 1) }))
	dropped, limiter, child := weak.Make(p), weak.Make(p.Unwrap().(*weir.Limiter)), planOf(t, p, daily(3))
	runtime.GC()
	assert.Nil(t, dropped.Value())
	runtime.KeepAlive(child) // which follows the rules of p's limiter
	runtime.GC()
	assert.Nil(t, limiter.Value())
	runtime.KeepAlive(m)
}
