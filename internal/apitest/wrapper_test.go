package apitest

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
	"github.com/weir/weir/monitor"
	"github.com/weir/weir/weirtest"
)

func monitored(t *testing.T, b weir.Backend) *monitor.Monitor {
	m, err := monitor.New(b, monitor.Config{})
	require.NoError(t, err)
	return m
}

func passOn(ctx context.Context, c *weir.Call) { c.Next(ctx) }

func TestDeniedRequestChargesNoMonitoredLimiterEvenForAMoment(t *testing.T) {
	first, second := claimLimiter(t, "1/hour", nil), claimLimiter(t, "1/hour", nil)
	require.True(t, second.Allow("spent"))
	claims := []weir.Claim{claimOn(monitored(t, first), 1), {Backend: monitored(t, second), Key: "spent", N: 1}}
	testrig.AllAtOnce(2, func(caller int) {
		for range 20_000 {
			if caller == 0 {
				d, err := weir.TakeAll(t.Context(), claims...)
				assert.True(t, err == nil && !d.Allowed)
			} else if !assert.True(t, first.Peek("k", 1).Allowed) {
				return
			}
		}
	})
	require.Zero(t, first.Len())
}

func TestMonitorCountsOnlyTheRequestsThatPass(t *testing.T) {
	first, second := monitored(t, claimLimiter(t, "1000/day", nil)), monitored(t, claimLimiter(t, "5/day", nil))
	for range 100 {
		takeClaims(t, claimOn(first, 1), claimOn(second, 1))
	}
	require.EqualValues(t, 5, first.Snapshot().Rules[0].Allowed)
	require.Zero(t, first.Snapshot().Refunds)
	require.EqualValues(t, 95, second.Snapshot().Rules[0].Denied.Total())
}

func TestMonitorCountsAWaitOnSeveralClaimsOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first, second := monitored(t, claimLimiter(t, "10/s leaky", nil)), monitored(t, claimLimiter(t, "1/s", nil))
		for range 3 {
			_, err := weir.WaitAll(t.Context(), claimOn(first, 1), claimOn(second, 1))
			require.NoError(t, err)
		}
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(500*time.Millisecond, cancel)
		_, err := weir.WaitAll(ctx, claimOn(first, 1), claimOn(second, 1))
		waitDenial(t, err, context.Canceled)
		for m, denied := range map[*monitor.Monitor]int64{first: 0, second: 1} {
			require.EqualValues(t, 3, m.Snapshot().Rules[0].Allowed)
			require.Equal(t, denied, m.Snapshot().Rules[0].Denied.Total())
		}
	})
}

// A renaming is a wrapper with only the methods of a Backend, which changes keys and contexts.
type renaming struct{ weir.Backend }

func (b renaming) Unwrap() weir.Backend { return b.Backend }

func (b renaming) TakeContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	return b.Backend.TakeContext(ctx, "renamed "+key, n)
}

// A foreignWaiter paces only the callers of its own WaitContext.
type foreignWaiter struct {
	weir.Backend
	weir.Waiter
}

func (b foreignWaiter) TakeContext(_ context.Context, key string, n int64) (weir.Decision, error) {
	return b.Backend.TakeContext(context.Background(), key, n)
}

func TestEveryWrapperKeepsALeakyBucketsPace(t *testing.T) {
	for name, wrap := range map[string]func(l *weir.Limiter) weir.Backend{
		"plain":              func(l *weir.Limiter) weir.Backend { return renaming{l} },
		"plain over monitor": func(l *weir.Limiter) weir.Backend { return renaming{monitored(t, l)} },
		"monitor over plain": func(l *weir.Limiter) weir.Backend { return monitored(t, renaming{l}) },
		"plain over Wrap":    func(l *weir.Limiter) weir.Backend { return renaming{weir.Wrap(l, passOn)} },
		"Wrap":               func(l *weir.Limiter) weir.Backend { return weir.Wrap(l, passOn) },
		"Wrap over a Waiter": func(l *weir.Limiter) weir.Backend { return weir.Wrap(foreignWaiter{l, l}, passOn) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b := wrap(claimLimiter(t, "20/s leaky, 1000/day", nil))
				start, left := time.Now(), make([]time.Duration, 10)
				testrig.AllAtOnce(len(left), func(i int) {
					_, err := weir.WaitAll(t.Context(), claimOn(b, 1))
					assert.NoError(t, err)
					left[i] = time.Since(start)
				})
				slices.Sort(left)
				for i, at := range left {
					require.Equal(t, time.Duration(i)*50*time.Millisecond, at)
				}
			})
		})
	}
}

func TestSecondLeakyClaimIsPacedByItsOwnWaiter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slow := claimLimiter(t, "5/s leaky burst 50", nil)
		claims := []weir.Claim{claimOn(claimLimiter(t, "100/s leaky", nil), 1), claimOn(foreignWaiter{slow, slow}, 1)}
		start := time.Now()
		testrig.AllAtOnce(10, func(int) {
			_, err := weir.WaitAll(t.Context(), claims...)
			assert.NoError(t, err)
		})
		require.GreaterOrEqual(t, time.Since(start), 9*200*time.Millisecond)
	})
}

func TestInterceptorSeesEveryOperation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var seen []string
		w := weir.Wrap(claimLimiter(t, "1/s", nil), func(ctx context.Context, c *weir.Call) {
			seen = append(seen, c.Op.String())
			c.Next(ctx)
		})
		ctx := t.Context()
		d, err := w.TakeContext(ctx, "k", 1)
		_, peekErr := w.PeekContext(ctx, "k", 1)
		usage, usageErr := w.UsageContext(ctx, "k")
		_, waitErr := w.WaitContext(ctx, "k", 1)
		r, reserveErr := w.ReserveContext(ctx, "k", 1, weir.Never)
		require.NoError(t, errors.Join(err, peekErr, usageErr, waitErr, reserveErr,
			w.SettleContext(ctx, "k", d, 1), w.BlockContext(ctx, "k", time.Hour), w.ResetContext(ctx, "k"), w.SetRules(rulesOf(t, "2/s")...)))
		require.Equal(t, []string{"take", "peek", "usage", "take", "wait", "reserve", "settle", "block", "reset"}, seen)
		require.Zero(t, usage[0].Remaining)
		require.Equal(t, time.Second, r.Delay())
		require.Equal(t, rulesOf(t, "2/s"), w.Rules())
	})
}

func TestInterceptorThatRefusesLeavesNothingCharged(t *testing.T) {
	refuse := func(c *weir.Call) { c.Decision = weir.Decision{Reason: weir.ReasonBlocked, RetryAfter: time.Hour} }
	for name, intercept := range map[string]weir.Interceptor{
		"before":                  func(_ context.Context, c *weir.Call) { refuse(c) },
		"after":                   func(ctx context.Context, c *weir.Call) { c.Next(ctx); refuse(c) },
		"after, with another key": func(ctx context.Context, c *weir.Call) { c.Next(ctx); c.Key = "other"; refuse(c) },
	} {
		clock := new(weirtest.Clock)
		x, y := claimLimiter(t, "5/min fixed", clock), claimLimiter(t, "5/min fixed", clock)
		for range 2 { // the second time the keys are known
			d := takeClaims(t, claimOn(x, 1), claimOn(weir.Wrap(y, intercept), 1))
			require.Equal(t, time.Hour, d.RetryAfter, name)
			require.Equal(t, []int64{5, 5}, leftIn(x, y), name)
		}
	}
}

// A counting embeds a Wrapper that has not adopted it.
type counting struct {
	*weir.Wrapper
	takes atomic.Int64
}

func (b *counting) TakeContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	b.takes.Add(1)
	return b.Wrapper.TakeContext(ctx, key, n)
}

func TestTypeThatEmbedsAWrapperIsNotPassedOver(t *testing.T) {
	b := &counting{Wrapper: weir.Wrap(claimLimiter(t, "5/s", nil), passOn)}
	require.True(t, takeClaims(t, claimOn(b, 1), claimOn(claimLimiter(t, "5/s", nil), 1)).Allowed)
	require.EqualValues(t, 1, b.takes.Load())
}

func TestWrapperNamesTheMethodThatAPlainBackendLacks(t *testing.T) {
	w := weir.Wrap(renaming{claimLimiter(t, "5/s", nil)}, passOn)
	_, err := w.UsageContext(t.Context(), "k")
	require.ErrorIs(t, err, errors.ErrUnsupported)
	require.ErrorContains(t, err, "has no UsageContext")
}

func TestLeaveKeepsUnitsForOthersAndCostsNoRate(t *testing.T) {
	forEachReach(t, func(t *testing.T, reach func(*weir.Limiter) weir.Backend) {
		l := claimLimiter(t, "10/s, 1000/day", nil)
		batch := weir.Claim{Backend: reach(l), Key: "k", N: 1, Leave: 6}
		for range 4 {
			require.True(t, takeClaims(t, batch).Allowed)
		}
		d := takeClaims(t, claimOn(claimLimiter(t, "5/s", nil), 1), batch)
		require.Equal(t, 100*time.Millisecond, d.RetryAfter)
		require.EqualValues(t, 6, d.Remaining)

		start := time.Now()
		for range 50 {
			_, err := weir.WaitAll(t.Context(), batch)
			require.NoError(t, err)
		}
		require.Equal(t, 5*time.Second, time.Since(start))
		require.EqualValues(t, 6, testrig.Drain(l, "k"))

		batch.Leave = 10
		require.Equal(t, weir.ReasonImpossible, takeClaims(t, batch).Reason)
		batch.Leave = -1
		_, err := weir.TakeAll(t.Context(), batch)
		require.ErrorIs(t, err, weir.ErrInvalidClaims)
	})
}

func TestRacingClaimsNeverTakeWhatTheyMustLeave(t *testing.T) {
	for range 200 {
		l := claimLimiter(t, "200/day token, 50/week token", nil)
		testrig.AllAtOnce(4, func(int) {
			for range 20 {
				_, err := weir.TakeAll(t.Context(), weir.Claim{Backend: l, Key: "k", N: 1, Leave: 20})
				assert.NoError(t, err)
			}
		})
		require.Equal(t, []int64{20}, leftIn(l))
	}
}

func TestShadowedClaimThatFailsItsRequestLeavesNothingCharged(t *testing.T) {
	places := claimLimiter(t, "1/1h concurrent", nil)
	shadow := monitored(t, weir.Wrap(claimLimiter(t, "5/s", nil), func(ctx context.Context, c *weir.Call) { c.Err = ctx.Err() }))
	shadow.SetShadow(true)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := weir.Acquire(ctx, claimOn(places, 1), claimOn(shadow, 1))
	require.ErrorIs(t, err, context.Canceled)
	require.Zero(t, unitsUsed(places, "k"))
}

func TestInterceptorThatPanicsLeavesNothingCharged(t *testing.T) {
	places := claimLimiter(t, "1/1h concurrent", nil)
	faulty := weir.Wrap(claimLimiter(t, "5/s", nil), func(ctx context.Context, c *weir.Call) {
		c.Next(ctx)
		panic("faulty")
	})
	require.PanicsWithValue(t, "faulty", func() { acquire(t, claimOn(places, 1), claimOn(faulty, 1)) })
	require.Zero(t, unitsUsed(places, "k"))
}

func TestWaitHeedsALeaveThatItsOwnClaimLacks(t *testing.T) {
	for name, claims := range map[string]func(*weir.Limiter) []weir.Claim{
		"set by an interceptor": func(l *weir.Limiter) []weir.Claim {
			return []weir.Claim{claimOn(weir.Wrap(l, func(ctx context.Context, c *weir.Call) { c.Leave = 2; c.Next(ctx) }), 2)}
		},
		"of a summed claim": func(l *weir.Limiter) []weir.Claim {
			return []weir.Claim{claimOn(l, 1), {Backend: l, Key: "k", N: 1, Leave: 2}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				l := claimLimiter(t, "4/1h concurrent", nil)
				first := acquire(t, claimOn(l, 1))
				time.AfterFunc(time.Minute, func() { assert.NoError(t, first.Release()) })
				d, err := weir.WaitAll(t.Context(), claims(l)...)
				require.NoError(t, err)
				require.EqualValues(t, 2, d.Remaining)
			})
		})
	}
}

func TestRefusedWaitDescribesEveryClaim(t *testing.T) {
	slow, fast := claimLimiter(t, "1/day token", nil), claimLimiter(t, "1/hour token", nil)
	require.True(t, slow.Allow("k") && fast.Allow("k"))
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	each := make([]weir.Decision, 2)
	d, err := weir.WaitEach(ctx, each, claimOn(slow, 1), claimOn(fast, 1))
	waitDenial(t, err, context.DeadlineExceeded)
	require.Equal(t, d, each[0])
	require.Equal(t, weir.ReasonLimited, each[1].Reason)
}

func TestAChargeIsUndoneAcrossAChangeOfShapeOnlyIfItWasCarriedOver(t *testing.T) {
	fixed, log := weir.FixedWindow(100, time.Hour).Named("r"), weir.SlidingLog(100, 2*time.Hour).Named("r")
	for name, c := range map[string]struct {
		from, to weir.Rule
		delay    time.Duration
		used     int64
	}{
		"window to window":       {fixed, weir.SlidingWindow(100, time.Hour).Named("r"), time.Second, 30},
		"window to log":          {fixed, log, time.Second, 30},
		"its window had ended":   {fixed, weir.FixedWindow(100, 24*time.Hour).Named("r"), time.Hour, 25},
		"a bucket may have none": {weir.TokenBucket(1, time.Hour, 100).Named("r"), log, time.Second, 40},
	} {
		clock := new(weirtest.Clock)
		l, err := weir.New(weir.Config{Rules: []weir.Rule{c.from}, Clock: clock, SweepInterval: -1})
		require.NoError(t, err)
		l.Take("k", 5)
		regretful := weir.Wrap(l, func(ctx context.Context, call *weir.Call) {
			call.Next(ctx)
			require.True(t, call.Passed)
			clock.Advance(c.delay)
			require.NoError(t, l.SetRules(c.to))
			l.Take("k", 25)
			call.Decision.Allowed = false
		})
		_, err = weir.TakeAll(t.Context(), weir.Claim{Backend: regretful, Key: "k", N: 10}, weir.Claim{Backend: l, Key: "other", N: 1})
		require.NoError(t, err)
		assert.Equal(t, 100-c.used, l.Peek("k", 0).Remaining, name)
	}
}
