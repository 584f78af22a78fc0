package apitest

import (
	"runtime"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"
	"weak"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

func TestSweepKeepsWhatAnyRuleOrBlockNeeds(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Rules(t, weir.TokenBucket(1, time.Second, 1), weir.FixedWindow(5, time.Minute))
		require.True(t, r.Allow("used"))
		require.NoError(t, r.Block("blocked", time.Hour))
		for _, step := range []struct {
			at   time.Duration
			keys int
		}{{time.Minute - 1, 2}, {time.Minute, 1}, {time.Hour - 1, 1}, {time.Hour, 0}} {
			r.At(step.at).Sweep()
			require.Equal(t, step.keys, r.Len(), "at %v", step.at)
		}
	})
}

func TestBackgroundSweeps(t *testing.T) {
	for name, c := range map[string]struct {
		config weir.Config
		every  time.Duration
	}{
		"default":        {weir.Config{}, 10 * time.Second},
		"every minute":   {weir.Config{SweepInterval: time.Minute}, time.Minute},
		"supplied clock": {weir.Config{Clock: funcClock(time.Now)}, 10 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c.config.Rules = []weir.Rule{weir.TokenBucket(1, time.Second, 1000)}
				l, err := weir.New(c.config)
				require.NoError(t, err)
				defer l.Close()
				require.True(t, l.Take("lasting", 1000).Allowed)
				for range 3 {
					require.True(t, l.Allow("brief"))
					time.Sleep(c.every - 1)
					require.Equal(t, 2, l.Len())
					time.Sleep(time.Nanosecond)
					synctest.Wait()
					require.Equal(t, 1, l.Len())
				}
			})
		})
	}
}

func TestWithoutASweeperCallsStillDecide(t *testing.T) {
	for name, interval := range map[string]time.Duration{"closed": time.Second, "turned off": -1} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.FixedWindow(2, time.Second)}, SweepInterval: interval})
				require.NoError(t, err)
				if interval > 0 {
					require.NoError(t, l.Close())
				}
				for range 2 {
					require.EqualValues(t, 2, testrig.Drain(l, "a"))
					time.Sleep(time.Hour)
					require.Equal(t, 1, l.Len())
				}
				l.Sweep()
				require.Zero(t, l.Len())
				require.NoError(t, l.Close())
			})
		})
	}
}

func requireCollected[T any](t *testing.T, p weak.Pointer[T]) {
	t.Helper()
	require.Eventually(t, func() bool {
		runtime.GC()
		return p.Value() == nil
	}, 20*time.Second, time.Millisecond)
}

func TestDroppedLimiterIsCollected(t *testing.T) {
	l, err := weir.New(weir.Config{Rules: testrig.EveryAlgorithm(1, time.Millisecond), SweepInterval: 5 * time.Millisecond})
	require.NoError(t, err)
	require.True(t, l.Allow("a"))
	require.Eventually(t, func() bool { return l.Len() == 0 }, 20*time.Second, time.Millisecond)
	dropped := weak.Make(l)
	l = nil
	requireCollected(t, dropped)
}

func TestKeysAreNotRetained(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		rules := testrig.EveryAlgorithm(10, time.Hour)
		from, to := p.Rules(t, rules...), p.Rules(t, rules...)
		buffer := new([64]byte)
		key, original := unsafe.String(&buffer[0], len(buffer)), string(buffer[:])
		require.NoError(t, from.Wait(t.Context(), key, 1))
		require.True(t, from.Allow(key))
		from.Settle(key, from.Take(key, 1), 1)
		require.NoError(t, from.Block(key, time.Minute))
		from.Move(key, to.Limiter)

		buffer[0]++
		testrig.RequireCharged(t, to.Limiter, key, 0)
		requireCollected(t, weak.Make(buffer))
		testrig.RequireCharged(t, to.Limiter, original, 4)
		runtime.KeepAlive(from)
	})
}
