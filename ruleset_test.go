package weir

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// Each case makes the first calls after midnight, and returns what key "k" has then spent of
// the new day's quota. Its month has three units from the day before.
func TestCalendarEdgeRenewsTheQuotaAndRebuildsNoArray(t *testing.T) {
	rules := []Rule{Calendar(3, Day, nil), Calendar(100, Month, nil)}
	config := Config{Rules: rules, MaxKeys: 1 << 13, SweepInterval: -1}
	for name, first := range map[string]func(t *testing.T, l, plan *Limiter) int64{
		"known key": func(t *testing.T, l, _ *Limiter) int64 {
			require.Equal(t, []bool{true, true, false}, []bool{l.Allow("k"), l.Take("k", 2).Allowed, l.Allow("k")})
			return 3
		},
		"new key": func(t *testing.T, l, _ *Limiter) int64 {
			key := "new"
			for a := arrayOf(l, key); a.Count() == a.GrowAt(); a = arrayOf(l, key) {
				key += "er"
			}
			require.Equal(t, 24*time.Hour, l.Take(key, 3).ResetAfter)
			require.False(t, l.Allow(key))
			return 0
		},
		"batch": func(t *testing.T, l, _ *Limiter) int64 {
			allowed := make([]bool, 6)
			l.AllowBatch(allowed, []string{"k", "1", "k", "k", "k", "2"})
			require.Equal(t, []bool{true, true, true, true, false, true}, allowed)
			return 3
		},
		"plan": func(t *testing.T, _, plan *Limiter) int64 {
			require.True(t, plan.Take("k", plan.Rules()[0].Limit).Allowed)
			require.Equal(t, 24*time.Hour, plan.Take("k", 1).RetryAfter)
			return plan.Rules()[0].Limit
		},
		"claims": func(t *testing.T, l, plan *Limiter) int64 {
			d, err := TakeAll(t.Context(), Claim{Backend: l, Key: "k", N: 2}, Claim{Backend: plan, Key: "1", N: 3})
			require.NoError(t, err)
			require.True(t, d.Allowed)
			return 2
		},
		"snapshot": func(t *testing.T, l, _ *Limiter) int64 {
			for today := range int64(2) {
				var saved bytes.Buffer
				require.NoError(t, l.Save(&saved))
				restored, err := Restore(config, &saved)
				require.NoError(t, err)
				require.Equal(t, []int64{today, 3 + today}, heldUnits(restored, "k"))
				require.Equal(t, []int64{0, 3}, heldUnits(restored, "1"))
				l.Allow("k")
			}
			return 2
		},
		"move out": func(t *testing.T, l, _ *Limiter) int64 {
			to := newLimiter(config, true)
			l.Move("1", to)
			require.Equal(t, []int64{0, 3}, heldUnits(to, "1"))
			l.Take("2", 2)
			l.Move("2", to)
			require.Equal(t, []int64{2, 5}, heldUnits(to, "2"))
			return 0
		},
		"move in": func(_ *testing.T, l, _ *Limiter) int64 {
			from := newLimiter(config, true)
			from.Take("k", 2)
			from.Move("k", l)
			return 2
		},
	} {
		for _, planned := range []bool{false, true} {
			t.Run(fmt.Sprint(name, "/planned=", planned), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) { // whose time starts at midnight on the first of a month
					l := newLimiter(config, true)
					plan := l
					if planned {
						var err error
						plan, err = l.WithRules(Calendar(5, Day, nil))
						require.NoError(t, err)
					}
					for i := range 300 {
						plan.Take(strconv.Itoa(i), 3)
					}
					l.Take("k", 3)
					time.Sleep(24*time.Hour - 1)
					require.False(t, l.Allow("k"))
					before := arraysOf(l)
					time.Sleep(time.Nanosecond)
					today := first(t, l, plan)
					require.Equal(t, []int64{today, 3 + today}, heldUnits(l, "k"))
					require.True(t, slices.Equal(before, arraysOf(l)), "an array was rebuilt")
					require.NoError(t, checkTable(l))
				})
			})
		}
	}
}

func TestWaitersLeaveAtEachCalendarEdgeAndRebuildNoArray(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLimiter(Config{Rules: []Rule{Calendar(2, Day, nil)}, MaxKeys: 100}, true)
		l.Take("k", 2)
		start, before := time.Now(), arrayOf(l, "k")
		waited := make([]time.Duration, 5)
		var waiters sync.WaitGroup
		for i := range waited {
			waiters.Go(func() {
				if l.Wait(context.Background(), "k", 1) == nil {
					waited[i] = time.Since(start)
				}
			})
		}
		waiters.Wait()
		slices.Sort(waited)
		require.Equal(t, []time.Duration{stressDay, stressDay, 2 * stressDay, 2 * stressDay, 3 * stressDay}, waited)
		require.Same(t, before, arrayOf(l, "k"))
	})
}

// spendDays spends a daily quota of two on each of n days, beside a bucket that refills one a day.
// It returns the first day, from 0, that ended on another base, or -1.
func spendDays(t *testing.T, l *Limiter, n int64) (rebasedOn int64) {
	rebasedOn = -1
	var base int64
	for day := range n {
		require.True(t, l.Take("k", 2).Allowed, "on day %d", day)
		require.False(t, l.Allow("k"), "on day %d", day)
		if day == 0 {
			base = l.Base()
		}
		time.Sleep(stressDay - 1)
		require.Equal(t, []int64{2, day + 1}, heldUnits(l, "k"), "on day %d", day)
		if rebasedOn < 0 && arrayOf(l, "k").ruleSet.base != base {
			rebasedOn = day
		}
		time.Sleep(time.Nanosecond)
	}
	return rebasedOn
}

func TestCalendarGetsANewBaseBeforeItsEditionsRunOut(t *testing.T) {
	rules := []Rule{Calendar(2, Day, nil), TokenBucket(1, stressDay, 1800)}
	for name, c := range map[string]struct {
		sweepInterval time.Duration
		rebasedOn     int64
	}{
		"from a caller, at the last": {-1, lastEdition + 1},
		"from the sweeper, halfway":  {7 * time.Hour, lastEdition/2 + 1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				l, err := New(Config{Rules: rules, MaxKeys: 100, SweepInterval: c.sweepInterval})
				require.NoError(t, err)
				defer l.Close()
				require.Equal(t, c.rebasedOn, spendDays(t, l, lastEdition+5))
			})
		})
	}
}

func TestEarlyRebaseComesHalfwayAndKeepsUsage(t *testing.T) {
	const keys = 200
	l, clock := stagedLimiter(1<<13, TokenBucket(7, time.Hour, 9), SlidingWindow(9, time.Hour), Calendar(9, Month, nil))
	l.Allow("first")
	base := l.Base()
	clock.Add(l.ruleSet.Load().baseSpan / 2)
	for id := range uint64(keys) {
		l.TakeID(id, 1+int64(id%9))
	}
	l.rebaseEarly()
	require.Equal(t, base, l.Base())

	clock.Add(1)
	usage := func() (all [][]Decision) {
		for id := range uint64(keys) {
			all = append(all, l.Usage(IDKey(id)))
		}
		return all
	}
	before := usage()
	l.rebaseEarly()
	for _, a := range arraysOf(l) {
		require.Equal(t, clock.Now().UnixNano(), a.ruleSet.base)
	}
	require.NoError(t, checkTable(l))
	require.Equal(t, before, usage())
}

// keyApartFrom returns a key of another shard.
func keyApartFrom(l *Limiter, key string) string {
	for i := 0; ; i++ {
		if other := strconv.Itoa(i); l.shard(l.tag(other)) != l.shard(l.tag(key)) {
			return other
		}
	}
}

// The key's shard is still on an old base at the edge, of which the table's rule set must learn.
func TestQuotaIsNotRenewedTwiceWhenTheClockStepsBackOverAnEdge(t *testing.T) {
	clock := new(stageClock) // at 08:00
	l, err := New(Config{Rules: []Rule{Calendar(1, Day, time.UTC)}, Clock: clock, SweepInterval: -1})
	require.NoError(t, err)
	require.True(t, l.Allow("k"))
	clock.Add(-int64(30 * time.Hour))
	require.True(t, l.Allow(keyApartFrom(l, "k"))) // which gives the table a new base

	clock.Store(int64(29 * time.Hour)) // 13:00 on the second day
	require.True(t, l.Allow("k"))
	clock.Add(-int64(30 * time.Hour)) // 07:00 on the first, which is not far back
	require.False(t, l.Allow("k"))
	clock.Add(int64(9 * time.Hour))
	require.False(t, l.Allow("k"))
	clock.Add(int64(9 * time.Hour)) // 01:00 on the second
	require.False(t, l.Allow("k"), "a second call on one date")
}

// An empty shard keeps its old base.
func TestPlanStaysCurrentAfterAnEmptyShardPassesAnEdge(t *testing.T) {
	l, clock := stagedLimiter(0, TokenBucket(1000, time.Second, 1000), Calendar(1000, Day, time.UTC))
	clock.Add(int64(14 * time.Hour)) // to 22:00
	plan, err := l.WithRules(Calendar(2000, Day, time.UTC))
	require.NoError(t, err)
	quiet := keyApartFrom(l, "busy")
	require.True(t, plan.Allow(quiet))
	base := l.Base()

	clock.Add(int64(19 * time.Hour))
	require.True(t, plan.Allow("busy"))
	l.Sweep()
	l.rebaseEarly()
	require.Greater(t, l.Base(), base)

	clock.Add(int64(8 * time.Hour)) // past midnight
	allow := func() { plan.Allow("busy") }
	require.Zero(t, testing.AllocsPerRun(10, allow))
	require.True(t, plan.Allow(quiet))
	require.Zero(t, testing.AllocsPerRun(10, allow), "each call makes the plan again")
}
