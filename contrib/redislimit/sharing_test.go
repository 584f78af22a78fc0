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

// alternate has two limiters take turns, and counts what each admits.
func alternate(t *testing.T, a, b weir.Backend) (passed [2]int) {
	for range 30 {
		for i, l := range []weir.Backend{a, b} {
			if take(t, l, t.Name(), 1).Allowed {
				passed[i]++
			}
		}
	}
	return passed
}

func TestDifferentRulesOnOnePrefix(t *testing.T) {
	t.Parallel()
	s, clock := startRedis(t), new(weirtest.Clock)
	for a := range weir.AlgorithmSlidingLog + 1 {
		t.Run(a.String()+"/Unrelated", func(t *testing.T) {
			small, large := s.dial(t, clock, hourly(a, 3)), s.dial(t, clock, hourly(a, 20), hourly((a+1)%5, 25))
			require.Equal(t, [2]int{3, 20}, alternate(t, small, large))
			require.NoError(t, small.ResetContext(t.Context(), t.Name()))
			require.Equal(t, [2]int{3, 0}, alternate(t, small, large))
		})
		// Of 6 units used, a new node that has the rule by name, or had the old rule, knows.
		for _, name := range []string{"", "api"} {
			t.Run(a.String()+"/Deploy/"+name, func(t *testing.T) {
				before, after := hourly(a, 10).Named(name), hourly(a, 20).Named(name)
				old, next := s.dial(t, clock, before), s.dial(t, clock, after)
				if name == "" {
					next = s.dial(t, clock, before)
					require.NoError(t, next.SetRules(after))
				}
				take(t, old, t.Name(), 6)
				want := [2]int{14, 4}
				if a == weir.AlgorithmSlidingLog || name != "" {
					want = [2]int{12, 2} // they have one usage
				}
				require.Equal(t, want, alternate(t, next, old))
			})
		}
	}
	t.Run("Expiry", func(t *testing.T) {
		for key, clock := range map[string]weir.Clock{"a": nil, "b": clock} {
			slow, fast := s.dial(t, clock, weir.TokenBucket(1, time.Hour, 1)), s.dial(t, clock, weir.TokenBucket(100, time.Second, 5))
			take(t, fast, key, 1)
			take(t, slow, key, 1)
			require.NoError(t, fast.SettleContext(t.Context(), key, take(t, fast, key, 1), -1))
			require.NoError(t, fast.ResetContext(t.Context(), key))
			require.Greater(t, s.PTTL(t.Context(), "weir:"+key+":01").Val(), 59*time.Minute)
		}
	})
	t.Run("OldUsageIsTakenOverOnce", func(t *testing.T) {
		clock := new(weirtest.Clock)
		take(t, s.dial(t, clock, weir.TokenBucket(1, time.Hour, 5).Named("api")), "once", 4)
		fast := s.dial(t, clock, weir.TokenBucket(1, time.Second, 5).Named("api"))
		require.Zero(t, take(t, fast, "once", 1).Remaining)
		clock.Advance(time.Minute)
		take(t, s.dial(t, clock, hourly(weir.AlgorithmFixedWindow, 1)), "once", 1) // drops what has lapsed
		restarted := s.dial(t, clock, fast.Rules()...)
		require.True(t, take(t, restarted, "once", 5).Allowed)
	})
	t.Run("RecordsAreBounded", func(t *testing.T) {
		l := s.dial(t, clock, weir.FixedWindow(1000, time.Hour))
		for i := range int64(150) {
			require.EqualValues(t, 999, take(t, l, "many", 1).Remaining)
			require.NoError(t, l.SetRules(weir.FixedWindow(1001+i, time.Hour)))
		}
		require.Len(t, s.HGet(t.Context(), "weir:many:04", "s").Val(), 8+128*56)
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
