package weir

import (
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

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
