package weir

import (
	"bytes"
	"context"
	"fmt"
	"math/bits"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/slots"
)

// A stageClock starts on the hour, and moves only when added to.
type stageClock struct{ atomic.Int64 }

func (c *stageClock) Now() time.Time { return time.Unix(1_800_000_000, c.Load()) }

func leadsTo(de *slots.Entry, a *array) bool { return a.Len() > 0 && de.Words.Load() == a.Word(0) }

// checkTable reports a shard whose array has been replaced, or a directory entry that is
// not up to date among those of the rule sets of l's arrays and of some earlier
// ones. No call may be under way.
func checkTable(l *Limiter, earlier ...*array) error {
	ruleSets := map[*ruleSet]bool{}
	for _, a := range earlier {
		ruleSets[a.ruleSet] = true
	}
	for i := range l.shards {
		a := l.shards[i].current.Load()
		if a.result.Load() != nil {
			return fmt.Errorf("shard %d has an array that has been replaced", i)
		}
		ruleSets[a.ruleSet] = true
	}
	for rs := range ruleSets {
		for i := 0; rs.directory != nil && i < len(l.shards); i++ {
			a, de := l.shards[i].current.Load(), &rs.directory.Entries[i]
			n, stride := rs.directory.Shape(de.Len.Load())
			switch wanted := a.ruleSet.isEditionOf(rs) && a.Len() > 0; {
			case de.Locked.Load():
				return fmt.Errorf("shard %d's directory entry is left busy", i)
			case !wanted && de.Words.Load() != nil:
				return fmt.Errorf("shard %d has a directory entry that it should not", i)
			case wanted && (!leadsTo(de, a) || n != a.Len() || stride != a.Stride()):
				return fmt.Errorf("shard %d's directory entry does not lead to its array", i)
			case wanted && rs.base+rs.directory.NotBefore.Load() < a.builtAt:
				return fmt.Errorf("shard %d's builtAt is later than its directory's NotBefore", i)
			}
		}
	}
	return nil
}

func needDirectory(t *testing.T) {
	if !slots.HasDirectory {
		t.Skip("this build has no directory")
	}
}

func TestDirectoryFollowsEveryRebuild(t *testing.T) {
	needDirectory(t)
	const keys = 3000
	clock := new(stageClock)
	l := newLimiter(Config{Rules: []Rule{TokenBucket(1, time.Hour, 5)}, MaxKeys: 1 << 13, Clock: clock}, true)
	var earlier []*array
	// reached checks the directory, and counts the keys that it leads to.
	reached := func() (n int) {
		require.NoError(t, checkTable(l, earlier...))
		earlier = append(earlier, l.shards[0].current.Load())
		for i := range keys {
			if lookupGeneric(l.table, strconv.Itoa(i)).rules != nil {
				n++
			}
		}
		return n
	}
	for i := range keys {
		l.Allow(strconv.Itoa(i))
	}
	require.Equal(t, keys, reached(), "after growth")

	require.NoError(t, l.Block("0", time.Minute))
	require.Equal(t, keys-1, reached(), "beside a block")
	require.False(t, l.Allow("0"))
	clock.Add(int64(time.Minute))
	l.Sweep()
	require.Equal(t, keys, reached(), "after the block")

	require.NoError(t, l.SetRules(TokenBucket(1, time.Hour, 6), SlidingWindow(9, time.Hour)))
	require.Equal(t, keys, reached(), "under new rules")

	base := l.Base()
	clock.Add(int64(40 * 365 * 24 * time.Hour))
	l.Allow("0")
	require.NotEqual(t, base, l.Base())
	require.Equal(t, 1, reached(), "on a new base")

	clock.Add(int64(24 * time.Hour))
	l.Sweep()
	require.Zero(t, reached(), "after a sweep")
}

func oneShard(maxKeys int) (*Limiter, func() *array) {
	l := newLimiter(Config{Rules: []Rule{TokenBucket(1, time.Hour, 5)}, MaxKeys: maxKeys, Clock: new(stageClock)}, true)
	return l, l.shards[0].current.Load
}

func TestLastKeyThatFitsAllocatesTheNextArray(t *testing.T) {
	const maxKeys = 2000
	l, current := oneShard(maxKeys)
	taken := 0
	for i := range maxKeys {
		before := current()
		spare := spareBytes(before)
		require.True(t, l.Allow(strconv.Itoa(i)))
		if spare > 0 {
			require.Equal(t, spare, current().Bytes(), "at %d keys", i)
			taken++
		}
	}
	require.GreaterOrEqual(t, taken, 3)
	require.Zero(t, spareBytes(current()), "a full array cannot grow")
}

func spareBytes(a *array) int64 { return a.Bytes() - 8*int64(a.Len()*a.Stride()) }

func TestKeysThatComeAndGoRebuildAnArrayRarely(t *testing.T) {
	l, current := oneShard(2000)
	for i := 0; i < 500 || current().Count() < current().GrowAt()-1; i++ {
		l.Allow(strconv.Itoa(i))
	}
	rebuilds := 0
	for i := range 1000 {
		before, key := current(), "passing"+strconv.Itoa(i)
		l.Allow(key)
		l.Reset(key)
		if current() != before {
			rebuilds++
		}
	}
	require.Positive(t, rebuilds)
	require.Less(t, rebuilds, 20)
}

// A stallingClock holds up as many readings as stalls says, until resume is closed.
type stallingClock struct {
	stageClock
	stalls atomic.Int64
	resume chan struct{}
}

func (c *stallingClock) Now() time.Time {
	if c.stalls.Add(-1) >= 0 {
		<-c.resume
	}
	return c.stageClock.Now()
}

func TestNewKeyYieldsToStalledBuildersAndThenGoesOn(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // so that others run only when this yields
	clock := &stallingClock{resume: make(chan struct{})}
	l, err := New(Config{Rules: []Rule{TokenBucket(1, time.Hour, 1)}, Clock: clock, SweepInterval: -1})
	require.NoError(t, err)
	rebuild := func(s *shard) { l.rebuild(s, s.current.Load(), unread) }
	for i := range maxBuilders {
		rebuild(&l.shards[i]) // gives the shard an array of its own
	}
	clock.stalls.Store(maxBuilders)
	var others sync.WaitGroup
	for i := range maxBuilders {
		others.Go(func() { rebuild(&l.shards[i]) })
	}
	for clock.stalls.Load() > 0 {
		runtime.Gosched()
	}

	ranFirst := false
	others.Go(func() { ranFirst = l.Len() == 0 })
	require.True(t, l.Allow("k"))
	close(clock.resume)
	others.Wait()
	require.True(t, ranFirst)
	require.False(t, l.Allow("k"))
	require.Zero(t, l.builders.Load())
}

func TestShardsAndArraysFillWholeCacheLines(t *testing.T) {
	require.EqualValues(t, cacheLine, sizeOf[shard](1))
	if bits.UintSize == 64 {
		require.EqualValues(t, 3*cacheLine, sizeOf[array](1))
	}
}

func stagedLimiter(maxKeys int, rules ...Rule) (*Limiter, *stageClock) {
	clock := new(stageClock)
	return newLimiter(Config{Rules: rules, MaxKeys: maxKeys, Clock: clock}, true), clock
}

func arraysOf(l *Limiter) (arrays []*array) {
	for i := range l.shards {
		arrays = append(arrays, l.shards[i].current.Load())
	}
	return arrays
}

func TestClaimsOnALargeTableStayInTheKernel(t *testing.T) {
	l, _ := stagedLimiter(0, TokenBucket(1, time.Hour, 100))
	small, _ := stagedLimiter(100, TokenBucket(1, time.Hour, 100))
	for id := uint64(0); !l.large.Load(); id++ {
		require.Less(t, id, uint64(cachedSlots), "the table never counted as large")
		l.AllowID(id)
	}
	claims := []Claim{{Backend: small, Key: "a", N: 1}, {Backend: l, Key: "a", N: 1}, {Backend: small, Key: "b", N: 1}, {Backend: l, Key: "b", N: 1}}
	_, err := TakeAll(t.Context(), claims...)
	require.NoError(t, err)
	require.False(t, small.large.Load())

	var d Decision
	require.Zero(t, testing.AllocsPerRun(9, func() { require.True(t, takeAllFast(&d, nil, claims)) }))
	for _, c := range claims {
		require.Equal(t, []int64{11}, heldUnits(c.Backend.(*Limiter), c.Key))
	}
	// The prefetch looks at claims that have yet to be checked.
	unused, _ := stagedLimiter(0, TokenBucket(1, time.Hour, 100))
	for _, later := range []Backend{nil, (*Limiter)(nil), unused, Wrap(l, nil)} {
		require.False(t, takeAllFast(&d, nil, []Claim{claims[1], {Backend: later, N: 1}}))
	}
}

// hourlyPlan returns a plan of l that holds five units, and refills n an hour.
func hourlyPlan(t *testing.T, l *Limiter, n int) *Limiter {
	plan, err := l.WithRules(TokenBucket(int64(n), time.Hour, 5))
	require.NoError(t, err)
	return plan
}

func TestChangeOfRateRebuildsNoArray(t *testing.T) {
	const keys = 500
	l, current := oneShard(2000)
	slow := hourlyPlan(t, l, 2)
	for id := range uint64(keys) {
		slow.AllowID(id)
	}
	before := current()
	for id := range uint64(keys) {
		d := hourlyPlan(t, l, 3+int(id)).TakeID(id, 1)
		require.EqualValues(t, 3, d.Remaining)
		require.InDelta(t, 2*time.Hour/time.Duration(3+id), d.ResetAfter, 10)
	}
	require.Same(t, before, current())
	require.EqualValues(t, keys, before.planned.moves.Len())
}

func TestMovedKeyReturnsToItsSlotOnceItsDetoursCostARebuild(t *testing.T) {
	l, current := oneShard(100)
	hourlyPlan(t, l, 2).Allow("k")
	fast := hourlyPlan(t, l, 3)
	fast.Allow("k")
	before, want := current(), fast.Peek("k", 1)
	require.True(t, before.hasMoves())
	for range 2*before.Len() + 40 {
		require.Equal(t, want, fast.Peek("k", 1))
	}
	require.False(t, current().hasMoves())
}

func TestResetKeyThatHadMovedLeavesLen(t *testing.T) {
	l, current := oneShard(100)
	plans := []*Limiter{hourlyPlan(t, l, 2), hourlyPlan(t, l, 3), hourlyPlan(t, l, 4)}
	for _, plan := range plans {
		plan.Allow("reset")
		plan.Allow("kept")
	}
	require.True(t, current().hasMoves())
	for _, plan := range plans {
		l.Reset("reset")
		require.Equal(t, 1, l.Len())
		require.EqualValues(t, 4, plan.Take("reset", 1).Remaining)
		require.Equal(t, 2, l.Len())
	}
	l.Reset("reset")
	l.Sweep()
	require.EqualValues(t, 1, current().Count())
	require.Equal(t, []int64{3}, heldUnits(plans[2], "kept"))
}

// ratesKept returns the number of rates in all the sets that l keeps alive.
func ratesKept(l *Limiter) (n int64) {
	sets := map[*rateSet]bool{l.rates.Load(): true}
	for _, a := range arraysOf(l) {
		if a.planned != nil {
			sets[a.planned.rates] = true
		}
	}
	for set := range sets {
		n += set.count.Load()
	}
	return n
}

func TestRatesThatNoKeyHasAreFreedWithoutSweeps(t *testing.T) {
	l, _ := oneShard(100)
	lasting := hourlyPlan(t, l, 2)
	lasting.Take("lasting", 3)
	for n := range 3000 {
		l.Reset("k")
		require.True(t, hourlyPlan(t, l, 3+n).Allow("k"))
		require.Less(t, ratesKept(l), int64(100))
	}
	require.Equal(t, 90*time.Minute, l.Usage("lasting")[0].ResetAfter)
}

// The lasting key's shard has nothing to sweep, but shares the others' set of rates.
func TestSweeperFreesRatesThatNoKeyHas(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, err := New(Config{Rules: []Rule{TokenBucket(1, time.Hour, 5)}, MaxKeys: 1 << 13})
		require.NoError(t, err)
		defer l.Close()
		hourlyPlan(t, l, 2).Take("lasting", 3)
		for n := range 500 {
			if key := strconv.Itoa(n); arrayOf(l, key) != arrayOf(l, "lasting") {
				hourlyPlan(t, l, 3600+n).Allow(key)
			}
		}
		require.Greater(t, ratesKept(l), int64(300))
		time.Sleep(time.Minute)
		synctest.Wait()
		require.EqualValues(t, 1, ratesKept(l))
		require.Equal(t, 89*time.Minute, l.Usage("lasting")[0].ResetAfter)
	})
}

func TestSlotsNarrowAgainAfterReservationsAndBlocks(t *testing.T) {
	l, clock := stagedLimiter(100, TokenBucket(1, time.Hour, 5))
	strideAfter := func(d time.Duration) int {
		clock.Add(int64(d))
		l.Sweep()
		require.NoError(t, checkTable(l))
		require.Equal(t, 2, l.Len())
		return arrayOf(l, "").Stride()
	}
	l.Take("blocked", 5)
	l.Take("queued", 5)
	require.Equal(t, 2, strideAfter(0))
	require.NoError(t, l.Block("blocked", 2*time.Hour))
	require.Equal(t, 3, strideAfter(0))
	r := l.Reserve("queued", 1, Never)
	require.Equal(t, time.Hour, r.Delay())
	require.Equal(t, 4, strideAfter(time.Hour))
	require.Equal(t, 3, strideAfter(1))
	require.Equal(t, ReasonBlocked, l.Peek("blocked", 1).Reason)
	require.Equal(t, 2, strideAfter(time.Hour-1))
	require.Equal(t, []int64{3}, heldUnits(l, "blocked"))
	require.Equal(t, []int64{4}, heldUnits(l, "queued"))
}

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

func TestCalendarGetsANewBaseBeforeItsWindowNumbersRunOut(t *testing.T) {
	rules := []Rule{Calendar(2, Day, nil), TokenBucket(1, stressDay, 1800)}
	daily := newWindow(rules[0], 0)
	last := daily.lastNumber()
	for name, c := range map[string]struct {
		sweepInterval time.Duration
		rebasedOn     int64
	}{
		"from a caller, at the last": {-1, last + 1 - firstWindow},
		"from the sweeper, halfway":  {7 * time.Hour, last/2 + 1 - firstWindow},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				l, err := New(Config{Rules: rules, MaxKeys: 100, SweepInterval: c.sweepInterval})
				require.NoError(t, err)
				defer l.Close()
				require.Equal(t, c.rebasedOn, spendDays(t, l, last+5))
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
