package fleet_test

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
)

func TestNodesShareWhatWasLeft(t *testing.T) {
	for _, rule := range []string{"1000/month", "1000/1h fixed", "1000/1h sliding", "1000/1h log", "1000/1h", "1000/1h leaky", "1000/1h concurrent"} {
		for _, used := range []int64{0, 1, 401, 999, 1000} {
			passed := 0
			for node := 1; node <= 3; node++ {
				withGuard(t, fleet.GuardConfig{Nodes: 3, Node: node}, func(_ *testing.T, g guardRig) {
					g.setRules(rule)
					g.backend.limiter.Take("k", used) // as other nodes would
					g.take("k", 0)
					g.backend.refuse.Store(true)
					passed += g.passes("k", 1000)
				})
			}
			assert.EqualValues(t, 1000-used, passed, "%s, with %d used", rule, used)
		}
	}
}

func TestMirrorFollowsTheBackendDownAsWellAsUp(t *testing.T) {
	withGuard(t, fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
		for _, key := range []string{"reset elsewhere", "reset", "refunded", "settled", "lifted elsewhere"} {
			g.take(key, 6)
		}
		require.NoError(t, g.BlockContext(t.Context(), "lifted elsewhere", time.Hour))
		require.NoError(t, g.backend.limiter.Block("lifted elsewhere", 0))
		g.backend.limiter.Reset("reset elsewhere")
		g.take("reset elsewhere", 1)
		require.NoError(t, g.ResetContext(t.Context(), "reset"))
		require.NoError(t, g.SettleContext(t.Context(), "refunded", g.take("refunded", 4), -3))
		require.NoError(t, g.SettleContext(t.Context(), "settled", g.take("settled", 1), 3))
		g.take("lifted elsewhere", 1)

		g.fail()
		for key, want := range map[string]int{"reset elsewhere": 11, "reset": 12, "refunded": 5, "settled": 2, "lifted elsewhere": 5} {
			assert.Equal(t, want, g.passes(key, 20), key)
		}
	})
}

func TestMirrorKeepsTheBlocksThatItHasSeen(t *testing.T) {
	withGuard(t, fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
		require.NoError(t, g.BlockContext(t.Context(), "here", time.Hour))
		require.NoError(t, g.backend.limiter.Block("elsewhere", time.Hour))
		g.take("elsewhere", 1)
		g.fail()
		time.Sleep(time.Minute)
		for _, key := range []string{"here", "elsewhere"} {
			d := g.take(key, 1)
			assert.Equal(t, weir.ReasonBlocked, d.Reason, key)
			assert.Equal(t, 59*time.Minute, d.RetryAfter, key)
		}
	})
}

func TestMirrorIsByKeyAndNotByPlan(t *testing.T) {
	withGuard(t, fleet.GuardConfig{Nodes: 2}, func(t *testing.T, g guardRig) {
		plan := g.plan(weir.FixedWindow(40, 24*time.Hour))
		plan.take("k", 20)
		plan.backend.refuse.Store(true)
		g.fail()
		assert.Zero(t, g.passes("k", 20))
		assert.Equal(t, 10, plan.passes("k", 20))
	})
}

func TestMirrorCountsTheRulesThatAnAnswerDoesNotDescribe(t *testing.T) {
	withGuard(t, fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
		g.setRules("5/s", "100/day")
		for range 18 {
			require.Equal(t, "", g.take("k", 5).Rule)
			time.Sleep(time.Second)
		}
		g.fail()
		passed := 0
		for range 10 {
			passed += g.passes("k", 5)
			time.Sleep(time.Second)
		}
		assert.Equal(t, 10, passed)
	})
}

func TestMirrorIgnoresAnAnswerThatHasBeenOvertaken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		backend := &outageBackend{limiter: leaseLimiter(t, nil, daily(12))}
		g := guardRig{guardOf(t, slowToAnswer(backend, 1, 50*time.Millisecond), fleet.GuardConfig{}), t, backend}
		var slow sync.WaitGroup
		slow.Go(func() { assert.EqualValues(t, 11, g.take("k", 1).Remaining) })
		time.Sleep(time.Millisecond)
		g.take("k", 11)
		slow.Wait()
		g.fail()
		assert.Zero(t, g.passes("k", 20))
	})
}

func TestUsageInAnOutageIsTheMirrorsAndSaysSo(t *testing.T) {
	withCompleteGuard(t, daily(12), fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
		g.take("k", 5)
		g.fail()
		g.take("k", 2)
		usage, err := g.UsageContext(t.Context(), "k")
		require.NoError(t, err)
		assert.EqualValues(t, 5, usage[0].Remaining)
		assert.True(t, usage[0].Fallback)
	})
}

// slowToAnswer holds up the answers to the calls of one cost.
func slowToAnswer(b weir.Backend, cost int64, delay time.Duration) *weir.Wrapper {
	return weir.Wrap(b, func(ctx context.Context, c *weir.Call) {
		if c.Next(ctx); c.N == cost && c.Err == nil {
			time.Sleep(delay)
		}
	})
}

// A clocked backend shows its time, as a Redis limiter does.
type clocked struct{ *weir.Wrapper }

func (clocked) Now() time.Time { return time.Now() }

func TestMirrorCarriesNothingOverAnEdgeThatAnAnswerCrosses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		backend := &outageBackend{limiter: leaseLimiter(t, nil, daily(12))}
		g := guardRig{guardOf(t, clocked{slowToAnswer(backend, 12, 50*time.Millisecond)}, fleet.GuardConfig{}), t, backend}
		time.Sleep(24*time.Hour - time.Millisecond)
		require.True(t, g.take("k", 12).Allowed)
		g.fail()
		assert.Equal(t, 12, g.passes("k", 20))
	})
}

func TestMirrorKeepsWhatTheBackendHasYetToBeTold(t *testing.T) {
	withGuard(t, fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
		g.backend.delay.Store(int64(10 * time.Millisecond))
		var slow sync.WaitGroup
		slow.Go(func() { assert.EqualValues(t, 11, g.take("k", 1).Remaining) })
		synctest.Wait()
		g.backend.delay.Store(0)
		g.backend.refuse.Store(true)
		require.True(t, g.take("k", 12).Fallback)
		slow.Wait()
		assert.Zero(t, g.passes("k", 20))
	})
}
