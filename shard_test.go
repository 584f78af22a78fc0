package weir

import (
	"fmt"
	"math/bits"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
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
