package monitor_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/monitor"
	"github.com/weir/weir/weirtest"
)

func daily(n int64) weir.Rule { return weir.TokenBucket(n, 24*time.Hour, n) }

func limiter(t *testing.T, rules ...weir.Rule) *weir.Limiter {
	l, err := weir.New(weir.Config{Rules: rules, SweepInterval: -1})
	require.NoError(t, err)
	return l
}

func watch(t *testing.T, b weir.Backend, c monitor.Config) *monitor.Monitor {
	m, err := monitor.New(b, c)
	require.NoError(t, err)
	return m
}

func take(t *testing.T, b weir.Backend, key string, n int64) weir.Decision {
	d, err := b.TakeContext(t.Context(), key, n)
	assert.NoError(t, err)
	return d
}

// plain is a wrapper that can neither peek nor wait.
type plain struct{ weir.Backend }

func (p plain) Unwrap() weir.Backend { return p.Backend }

var errDown = errors.New("down")

// broken fails every take.
type broken struct{ plain }

func (broken) TakeContext(ctx context.Context, _ string, _ int64) (weir.Decision, error) {
	return weir.Decision{}, errors.Join(errDown, ctx.Err())
}

func (broken) Outage() (active bool, outages, fallbacks int64) { return true, 2, 3 }

func (broken) Journal() (keys, bytes, dropped int64) { return 4, 5, 6 }

type settable struct {
	*monitor.Monitor
	limiter *weir.Limiter
}

func (s settable) SetRules(rules ...weir.Rule) error { return s.limiter.SetRules(rules...) }

func eachKind(t *testing.T, test func(*testing.T, func(*weir.Limiter) weir.Backend)) {
	t.Run("limiter", func(t *testing.T) { test(t, func(l *weir.Limiter) weir.Backend { return l }) })
	t.Run("plain", func(t *testing.T) { test(t, func(l *weir.Limiter) weir.Backend { return plain{l} }) })
}

func TestConformance(t *testing.T) {
	eachKind(t, func(t *testing.T, wrap func(*weir.Limiter) weir.Backend) {
		weirtest.TestBackend(t, func(t *testing.T, rules []weir.Rule, clock *weirtest.Clock) weir.Backend {
			l, err := weir.New(weir.Config{Rules: rules, Clock: clock, SweepInterval: -1})
			require.NoError(t, err)
			return settable{watch(t, wrap(l), monitor.Config{}), l}
		})
	})
}

// eager lets a refill fall between the two takes of a peek.
type eager struct {
	weir.Backend
	clock *weirtest.Clock
}

func (e eager) TakeContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	if n > 0 {
		e.clock.Advance(24 * time.Hour)
	}
	return e.Backend.TakeContext(ctx, key, n)
}

func TestPeekGivesBackWhatItTook(t *testing.T) {
	clock := new(weirtest.Clock)
	l, err := weir.New(weir.Config{Rules: []weir.Rule{daily(1)}, Clock: clock, SweepInterval: -1})
	require.NoError(t, err)
	require.True(t, l.Allow("k"))
	d, err := watch(t, eager{l, clock}, monitor.Config{}).PeekContext(t.Context(), "k", 1)
	require.NoError(t, err)
	require.True(t, d.Allowed)
	require.EqualValues(t, 1, d.Remaining)
	require.True(t, l.Allow("k"))
}

func TestCountsByRuleAndReason(t *testing.T) {
	rules := []weir.Rule{daily(9).Named("wide"), daily(2)}
	l, err := weir.New(weir.Config{Rules: rules, MaxKeys: 1, WhenFull: weir.DenyNewKeys, SweepInterval: -1})
	require.NoError(t, err)
	m := watch(t, l, monitor.Config{})
	for range 5 {
		take(t, m, "k", 1)
	}
	take(t, m, "k", 3)
	take(t, m, "new", 1)
	take(t, m, "new", 1)
	require.NoError(t, m.BlockContext(t.Context(), "k", time.Hour))
	for range 4 {
		take(t, m, "k", 1)
	}
	_, err = m.PeekContext(t.Context(), "k", 1)
	require.NoError(t, err)

	s := m.Snapshot()
	require.Equal(t, []monitor.RuleCounts{
		{Rule: "#1", Text: daily(2).String(), Allowed: 2, Denied: monitor.Denials{Limited: 3, Impossible: 1, Full: 2, Blocked: 4}},
		{Rule: "wide", Text: daily(9).String()},
	}, s.Rules)
	require.Equal(t, []monitor.KeyCount{{Key: m.KeyName("k"), Denials: 8}, {Key: m.KeyName("new"), Denials: 2}}, s.Top.Keys)
	require.Equal(t, l.Stats(), weir.Stats(*s.Table))
	require.Nil(t, s.Outage)
	require.Nil(t, s.Journal)
}

func TestSeriesAreBoundedHoweverRulesChange(t *testing.T) {
	l := limiter(t, daily(1000))
	m := watch(t, l, monitor.Config{})
	take(t, m, "k", 1)
	for i := range 200 { // the first is named as the unnamed rule is labelled
		require.NoError(t, l.SetRules(daily(1000).Named(fmt.Sprint("#", i))))
		take(t, m, "k", 1)
	}
	rules := m.Snapshot().Rules
	require.Len(t, rules, 64)
	require.Equal(t, monitor.RuleCounts{Rule: "#0", Allowed: 2}, rules[0])
	require.Equal(t, monitor.RuleCounts{Rule: "(other)", Allowed: 137}, rules[63])
}

func TestShadow(t *testing.T) {
	l := limiter(t, daily(1))
	m := watch(t, l, monitor.Config{Shadow: true})
	outer := watch(t, m, monitor.Config{})
	require.Equal(t, weir.ReasonNone, take(t, outer, "k", 1).Reason)

	waited, err := outer.WaitContext(t.Context(), "k", 1)
	require.NoError(t, err)
	peeked, err := outer.PeekContext(t.Context(), "k", 1)
	require.NoError(t, err)
	for _, d := range []weir.Decision{take(t, outer, "k", 1), waited, peeked} {
		require.True(t, d.Allowed)
		require.Equal(t, weir.ReasonLimited, d.Reason)
		require.Zero(t, d.RetryAfter)
	}

	m.SetShadow(false)
	require.NoError(t, m.SettleContext(t.Context(), "k", waited, -1))
	require.False(t, take(t, outer, "k", 1).Allowed, "nothing was charged, so nothing came back")
	for _, s := range []monitor.Snapshot{m.Snapshot(), outer.Snapshot()} {
		require.Equal(t, monitor.Denials{Limited: 2}, s.Rules[0].Shadowed)
		require.Equal(t, monitor.Denials{Limited: 1}, s.Rules[0].Denied)
		require.Zero(t, s.Refunds)
	}
}

func TestErrors(t *testing.T) {
	l := limiter(t, daily(1))
	require.True(t, l.Allow("k"))
	m := watch(t, plain{broken{plain{l}}}, monitor.Config{})
	for _, call := range []func(context.Context, string, int64) (weir.Decision, error){m.TakeContext, m.PeekContext, m.WaitContext} {
		m.SetShadow(false)
		_, err := call(t.Context(), "k", 1)
		require.ErrorIs(t, err, errDown)

		m.SetShadow(true)
		d, err := call(t.Context(), "k", 1)
		require.NoError(t, err)
		require.True(t, d.Allowed)
		require.NoError(t, m.SettleContext(t.Context(), "k", d, -1))

		gone, cancel := context.WithCancel(t.Context())
		cancel()
		_, err = call(gone, "k", 1)
		require.ErrorIs(t, err, context.Canceled)
	}
	require.False(t, l.Allow("k"))
	s := m.Snapshot()
	require.EqualValues(t, 6, s.Errors)
	require.Equal(t, &monitor.Outage{Active: true, Outages: 2, Fallbacks: 3}, s.Outage)
	require.Equal(t, &monitor.Journal{Keys: 4, Bytes: 5, Dropped: 6}, s.Journal)
	require.Equal(t, 1, s.Table.Keys)
}

func TestWaitCountsOnce(t *testing.T) {
	eachKind(t, func(t *testing.T, wrap func(*weir.Limiter) weir.Backend) {
		synctest.Test(t, func(t *testing.T) {
			m, start := watch(t, wrap(limiter(t, daily(1))), monitor.Config{}), time.Now()
			for range 3 {
				_, err := m.WaitContext(t.Context(), "k", 1)
				require.NoError(t, err)
			}
			require.Equal(t, 48*time.Hour, time.Since(start))
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			_, err := m.WaitContext(ctx, "k", 1)
			require.ErrorIs(t, err, context.DeadlineExceeded)

			s := m.Snapshot()
			require.EqualValues(t, 3, s.Rules[0].Allowed)
			require.Equal(t, monitor.Denials{Limited: 1}, s.Rules[0].Denied)
			require.Zero(t, s.Errors)
		})
	})
}

func TestInsideTakeAll(t *testing.T) {
	eachKind(t, func(t *testing.T, wrap func(*weir.Limiter) weir.Backend) {
		var claims []weir.Claim
		var monitors []*monitor.Monitor
		for i, rule := range []weir.Rule{daily(5), daily(1), daily(1), weir.TokenBucket(1, 99*time.Hour, 1), weir.TokenBucket(1, 999*time.Hour, 1)} {
			m := watch(t, wrap(limiter(t, rule)), monitor.Config{Shadow: i == 1 || i == 4})
			monitors, claims = append(monitors, m), append(claims, weir.Claim{Backend: m, Key: "k", N: 1})
		}
		d, err := weir.TakeAll(t.Context(), claims...)
		require.True(t, err == nil && d.Allowed)
		d, err = weir.TakeAll(t.Context(), claims...)
		require.True(t, err == nil && !d.Allowed)
		require.EqualValues(t, 3, d.Claim, "the longest wait that is enforced")

		// Allowed, refunds, shadowed, denied.
		for i, want := range [][4]int64{{1, 0, 0, 0}, {1, 0, 1, 0}, {1, 0, 0, 1}, {1, 0, 0, 1}, {1, 0, 1, 0}} {
			s := monitors[i].Snapshot()
			require.Equal(t, want, [4]int64{s.Rules[0].Allowed, s.Refunds, s.Rules[0].Shadowed.Total(), s.Rules[0].Denied.Total()}, "claim %d", i)
		}
		require.EqualValues(t, 4, take(t, monitors[0], "k", 0).Remaining)
		require.Zero(t, take(t, monitors[1], "k", 0).Remaining, "a shadowed claim is not given back")
	})
}

func TestCountsAreExactUnderConcurrency(t *testing.T) {
	m := watch(t, limiter(t, weir.TokenBucket(1, 24*time.Hour, 1000)), monitor.Config{})
	var wg sync.WaitGroup
	for range 16 {
		wg.Go(func() {
			for i := range 500 {
				if take(t, m, "k", 1); i%100 == 0 {
					m.SetShadow(!m.Snapshot().Shadow)
				}
			}
		})
	}
	wg.Wait()
	s := m.Snapshot()
	require.EqualValues(t, 1000, s.Rules[0].Allowed)
	require.EqualValues(t, 7000, s.Rules[0].Denied.Limited+s.Rules[0].Shadowed.Limited)
	require.EqualValues(t, 7000, s.Top.Denials)
	require.EqualValues(t, 7000, s.Top.Keys[0].Denials+s.Top.Slack)
}

func TestCallsDoNotAllocate(t *testing.T) {
	m := watch(t, limiter(t, daily(1000)), monitor.Config{})
	for _, cost := range []int64{1, 1000} {
		require.Zero(t, testing.AllocsPerRun(100, func() { _, _ = m.TakeContext(t.Context(), "k", cost) }))
	}
	r := m.Snapshot().Rules[0]
	require.Equal(t, [2]int64{101, 101}, [2]int64{r.Allowed, r.Denied.Limited})
}

func TestNewRefusesBadInput(t *testing.T) {
	for want, c := range map[string]monitor.Config{
		"Name has 129":    {Name: strings.Repeat("n", 129)},
		`Name is "a\n"`:   {Name: "a\n"},
		`Name is "\xff"`:  {Name: "\xff"},
		"TopKeys is 129":  {TopKeys: 129},
		"TopWindow is -1": {TopWindow: -1},
		"LogLimit":        {LogLimit: weir.Rule{Limit: -1}},
	} {
		_, err := monitor.New(limiter(t, daily(1)), c)
		require.ErrorContains(t, err, want)
	}
	for b, want := range map[weir.Backend]string{nil: "nil", (*weir.Limiter)(nil): "nil"} {
		_, err := monitor.New(b, monitor.Config{})
		require.ErrorContains(t, err, "backend is "+want)
	}
}
