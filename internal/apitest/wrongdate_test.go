package apitest

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
	"github.com/weir/weir/weirtest"
)

// These tests set a host's wall clock to a wrong date, and then correct it.

const oneDay = 24 * time.Hour

var (
	trueNoon  = time.Date(2030, time.May, 5, 12, 0, 0, 0, time.UTC)
	yearAhead = trueNoon.AddDate(1, 0, 0)
	bootDate  = time.Unix(0, 0)
)

// A host has a wall clock that can be set, and perhaps a monotonic one that cannot.
type host struct {
	t         *testing.T
	now       time.Time
	monotonic bool
	// fast puts limiters on the fast path, as the built-in clock does. They then learn of
	// a new date from a sweep.
	fast     bool
	limiters []*weir.Limiter
}

// onEveryHost runs test with each kind of clock, which shows trueNoon at first.
func onEveryHost(t *testing.T, test func(t *testing.T, h *host)) {
	for _, kind := range []string{"wall only", "monotonic", "fast path"} {
		t.Run(kind, func(t *testing.T) {
			h := &host{t: t, now: trueNoon, monotonic: kind != "wall only", fast: kind == "fast path"}
			if h.monotonic {
				now := time.Now()
				h.now = now.Add(-time.Duration(now.Nanosecond()))
				h.set(trueNoon)
			}
			test(t, h)
		})
	}
}

func (h *host) config(rules ...string) weir.Config {
	var clock weir.Clock = funcClock(func() time.Time { return h.now })
	if h.fast {
		clock = steadyClock{Clock: clock}
	}
	c := configOf(h.t, clock, rules...)
	c.SweepInterval = time.Hour
	return c
}

func (h *host) start(rules ...string) *weir.Limiter {
	h.limiters = append(h.limiters, limiterOf(h.t, h.config(rules...)))
	return h.limiters[len(h.limiters)-1]
}

func (h *host) restore(data []byte, rules ...string) *weir.Limiter {
	h.limiters = append(h.limiters, restored(h.t, h.config(rules...), data))
	return h.limiters[len(h.limiters)-1]
}

func (h *host) pass(d time.Duration) { h.now = h.now.Add(d) }

// set sets the wall clock, in no time.
func (h *host) set(to time.Time) {
	if !h.monotonic {
		h.now = to
	} else {
		h.now = withWallMoved(h.now, to.Sub(h.now.Round(0)))
	}
	for _, l := range h.limiters {
		if h.fast {
			l.Sweep()
		}
	}
}

// requireWait checks that key is denied for exactly d, which passes.
func (h *host) requireWait(l *weir.Limiter, key string, d time.Duration) {
	h.t.Helper()
	require.Equal(h.t, d, l.Take(key, 1).RetryAfter)
	h.pass(d - time.Second)
	require.False(h.t, l.Allow(key))
	h.pass(time.Second)
	require.True(h.t, l.Allow(key))
}

func TestCountsMoveToTodayWhenAClockThatWasAheadIsCorrected(t *testing.T) {
	onEveryHost(t, func(t *testing.T, h *host) {
		l := h.start("100/day calendar", "100/min")
		l.Allow("early")
		h.set(yearAhead)
		taken := l.Take("k", 100)
		for i := range 20 {
			require.True(t, l.Take(testrig.Key("unvisited", i), 100).Allowed)
		}
		h.set(trueNoon.Add(time.Minute))
		require.Equal(t, []int64{100, 100}, inUse(l, "k"))
		h.pass(time.Minute)
		require.Equal(t, []int64{100, 0}, inUse(l, "k"), "the bucket refills as time passes")

		l.Settle("k", taken, -30)
		require.EqualValues(t, 30, testrig.Drain(l, "k"), "a refund follows the counts")
		h.requireWait(l, "k", 12*time.Hour-2*time.Minute)
		for i := range 20 {
			require.True(t, l.Take(testrig.Key("unvisited", i), 100).Allowed, "midnight renews every shard")
		}
	})
}

func TestCountsFollowAClockTo1970AndBack(t *testing.T) {
	onEveryHost(t, func(t *testing.T, h *host) {
		l := h.start("100/day calendar", "100/10d token")
		l.Take("k", 60)
		l.Take("unvisited", 60)
		h.set(bootDate.Add(23 * time.Hour))
		require.EqualValues(t, 40, testrig.Drain(l, "k"))
		require.Equal(t, time.Hour, l.Usage("k")[0].RetryAfter)

		h.set(trueNoon.Add(2 * time.Hour))
		require.Equal(t, []int64{100, 100}, inUse(l, "k"))
		require.Equal(t, []int64{60, 60}, inUse(l, "unvisited"))
		h.requireWait(l, "k", 10*time.Hour)
	})
}

func TestAnyOtherJumpForwardRenewsAQuota(t *testing.T) {
	for _, to := range []time.Time{trueNoon.Add(-oneDay), trueNoon.Add(oneDay), bootDate.AddDate(20, 0, 0)} {
		onEveryHost(t, func(t *testing.T, h *host) {
			l := h.start("100/day calendar")
			l.Take("k", 100)
			h.set(bootDate)
			require.False(t, l.Allow("k"))
			h.set(to)
			require.EqualValues(t, 100, testrig.Drain(l, "k"))
		})
	}
}

func TestRunningIntoTheWindowThatWasLeftRenewsAQuota(t *testing.T) {
	onEveryHost(t, func(t *testing.T, h *host) {
		l := h.start("100/day calendar")
		h.set(trueNoon.Add(3 * oneDay))
		l.Take("k", 100)
		h.set(trueNoon)
		for range 5 {
			require.False(t, l.Allow("k"))
			h.pass(oneDay)
			require.EqualValues(t, 100, testrig.Drain(l, "k"))
		}
	})
}

func TestStepBackOfLessThanAWindowCreatesNoCapacity(t *testing.T) {
	onEveryHost(t, func(t *testing.T, h *host) {
		l := h.start("100/day calendar")
		l.Take("k", 100)
		data := saved(t, l)
		h.set(trueNoon.Add(-23 * time.Hour))
		h.requireWait(l, "k", 35*time.Hour)

		h.set(trueNoon.Add(-23 * time.Hour))
		h.requireWait(h.restore(data, "100/day calendar"), "k", 35*time.Hour)
	})
}

func TestFixedQuotaGoesOnAfterALongStepBack(t *testing.T) {
	onEveryHost(t, func(t *testing.T, h *host) {
		l := h.start("100/2d fixed")
		h.set(yearAhead)
		wait := l.Take("k", 100).ResetAfter
		h.set(trueNoon)
		h.requireWait(l, "k", wait)
	})
}

func TestNobodyWaitsForTheDateOfASnapshotThatIsAhead(t *testing.T) {
	for rule, wait := range map[string]time.Duration{
		"5/hour": 12 * time.Minute, "5/hour leaky": 12 * time.Minute, "5/hour fixed": time.Hour, "5/hour sliding": 72 * time.Minute,
		"5/hour log": time.Hour, "5/day calendar": 12 * time.Hour, "5/month": 26*oneDay + 12*time.Hour,
	} {
		t.Run(rule, func(t *testing.T) {
			onEveryHost(t, func(t *testing.T, h *host) {
				h.set(yearAhead)
				l := h.start(rule)
				l.Take("k", 5)
				require.NoError(t, l.Block("blocked", time.Hour))
				data := saved(t, l)

				h.set(trueNoon)
				l = h.restore(data, rule)
				require.Equal(t, trueNoon, l.Peek("k", 1).Time().UTC())
				require.Equal(t, time.Hour, l.Peek("blocked", 1).RetryAfter)

				data = saved(t, l)
				h.pass(time.Minute) // the next downtime counts
				h.requireWait(h.restore(data, rule), "k", wait-time.Minute)
			})
		})
	}
}

func TestBuiltInClockRestoresASnapshotThatIsAhead(t *testing.T) {
	for _, years := range []int{1, 30} { // the bubble's clock shows 2000, which against 2030 is unset
		synctest.Test(t, func(t *testing.T) {
			c := configOf(t, weirtest.NewClock(time.Now().AddDate(years, 0, 0)), "5/day calendar", "5/hour")
			l := limiterOf(t, c)
			l.Take("k", 5)
			c.Clock = nil
			l = restored(t, c, saved(t, l))
			require.Equal(t, []int64{5, 5}, inUse(l, "k"))
			time.Sleep(oneDay - 1)
			require.Equal(t, []int64{5, 0}, inUse(l, "k"))
			time.Sleep(time.Nanosecond)
			require.True(t, l.Take("k", 5).Allowed)
		})
	}
}

func TestHostThatBootsWithAnOldDateKeepsItsCounts(t *testing.T) {
	rules := []string{"100/day calendar", "100/10d token", "100/day fixed"}
	for name, boot := range map[string]time.Time{"1970": bootDate, "a year behind": trueNoon.AddDate(-1, 0, 0)} {
		t.Run(name, func(t *testing.T) {
			onEveryHost(t, func(t *testing.T, h *host) {
				l := h.start(rules...)
				l.Take("k", 60)
				data := saved(t, l)
				h.set(boot)
				l = h.restore(data, rules...)
				require.EqualValues(t, 40, testrig.Drain(l, "k"))

				h.set(trueNoon.Add(time.Hour))
				require.Equal(t, []int64{100, 100, 100}, inUse(h.restore(saved(t, l), rules...), "k"))
				require.Equal(t, []int64{100, 100, 100}, inUse(l, "k"))
				require.Equal(t, 11*time.Hour, l.Usage("k")[0].RetryAfter)
			})
		})
	}
}

func TestSnapshotSavedIn1970RemembersTheWindowThatWasLeft(t *testing.T) {
	rules := []string{"100/day calendar", "100/10d token"}
	onEveryHost(t, func(t *testing.T, h *host) {
		l := h.start(rules...)
		l.Take("k", 60)
		data := saved(t, l)
		for range 2 {
			h.set(bootDate)
			l = h.restore(data, rules...)
			require.True(t, l.Take("k", 20).Allowed)
			data = saved(t, l)
		}
		l = h.restore(data, rules...)
		h.set(trueNoon.Add(time.Hour))
		require.Equal(t, []int64{100, 100}, inUse(l, "k"), "corrected while it runs")
		require.Equal(t, []int64{100, 100}, inUse(h.restore(data, rules...), "k"), "corrected while it is down")
		h.pass(oneDay)
		require.Equal(t, []int64{0, 90}, inUse(h.restore(data, rules...), "k"), "corrected on the next day")
	})
}

func TestWaitersDoNotSleepUntilAWrongDate(t *testing.T) {
	for rule, wait := range map[string]time.Duration{"1/day calendar": 12 * time.Hour, "1/day token": oneDay} {
		synctest.Test(t, func(t *testing.T) {
			clock := weirtest.NewClock(yearAhead)
			l, other := limiterOf(t, configOf(t, clock, rule)), limiterOf(t, configOf(t, clock, "1000/s"))
			l.Allow("alone")
			l.Allow("joint")
			var left atomic.Int64
			go func() {
				if l.Wait(t.Context(), "alone", 1) == nil {
					left.Add(1)
				}
			}()
			go func() {
				_, err := weir.WaitAll(t.Context(), weir.Claim{Backend: l, Key: "joint", N: 1}, weir.Claim{Backend: other, Key: "k", N: 1})
				if err == nil {
					left.Add(1)
				}
			}()
			synctest.Wait()

			clock.Set(trueNoon)
			l.Allow("anyone")
			for _, step := range []time.Duration{0, wait - 1} {
				clock.Advance(step)
				synctest.Wait()
				require.Zero(t, left.Load(), rule)
			}
			clock.Advance(1)
			synctest.Wait()
			require.EqualValues(t, 2, left.Load(), rule)
		})
	}
}

func TestClockThatFlapsUnderTrafficGivesOneQuota(t *testing.T) {
	clock := weirtest.NewClock(trueNoon)
	l := limiterOf(t, configOf(t, clock, "100/day calendar"))
	require.EqualValues(t, 100, testrig.Drain(l, "k"))
	var stop atomic.Bool
	var admitted atomic.Int64
	var traffic sync.WaitGroup
	for range 4 {
		traffic.Go(func() {
			for !stop.Load() {
				if l.Allow("k") {
					admitted.Add(1)
				}
			}
		})
	}
	for i := range 2000 {
		clock.Set([]time.Time{bootDate, trueNoon}[i%2])
		assert.LessOrEqual(t, l.Take("k", 1).RetryAfter, oneDay)
	}
	stop.Store(true)
	traffic.Wait()
	require.Zero(t, admitted.Load())
	require.Equal(t, 12*time.Hour, l.Take("k", 1).RetryAfter)
}
