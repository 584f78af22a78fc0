//go:build !purego

package weir

import (
	"math"
	"math/rand/v2"
	"reflect"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/keyhash"
	"github.com/weir/weir/internal/slots"
	"github.com/weir/weir/internal/tsc"
)

// These tests hold lookup and lookupAt, where they are assembly, to lookupGeneric.

// stopTSC makes l's TSC tell one Unix time.
func stopTSC(l *Limiter, now int64) {
	cal := &tsc.Calibration{Trusted: math.MaxUint64}
	cal.Offset.Store(now)
	l.clock.tsc.Calibration.Store(cal)
}

func requireSameLookup(t *testing.T, l *Limiter, key string) entry {
	defer func() {
		if fault := recover(); fault != nil {
			t.Fatalf("wrong entry for key %q: %v", key, fault)
		}
	}()
	got, want := lookup(l.table, key), lookupGeneric(l.table, key)
	if got != want || got.tag() != l.tag(key) {
		t.Fatalf("wrong entry for key %q: got %+v, want %+v and tag %x", key, got, want, l.tag(key))
	}
	var ticks, genericTicks uint64
	if at, generic := lookupAt(l.table, &key, &ticks), lookupAtGeneric(l.table, &key, &genericTicks); at != want || generic != want {
		t.Fatalf("wrong entry for key %q: lookupAt got %+v and its generic twin %+v, want %+v", key, at, generic, want)
	}
	return got
}

func TestLookupAgreesWithGo(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	randomKey := func() string {
		key := make([]byte, []int{5 + r.IntN(15), 4 + r.IntN(keyhash.BlockSize+20)}[r.IntN(2)])
		for i := range key {
			key[i] = byte(r.Uint32())
		}
		return string(key)
	}
	bucket, sliding := TokenBucket(1, time.Hour, 5), SlidingWindow(5, time.Hour)
	seen := map[string]int{}
	for i, rules := range [][]Rule{{bucket}, {sliding}, {sliding, bucket, sliding, sliding}, {SlidingLog(5, time.Hour)}} {
		clock := new(stageClock)
		l := newLimiter(Config{Rules: rules, MaxKeys: 1 << 17, Clock: clock}, true)
		l.hasher = keyhash.New(keyhash.Seed{byte(i)})
		keys := []string{""}
		for range 8000 {
			keys = append(keys, randomKey())
		}
		for _, key := range keys {
			clock.Add(1000)
			l.Take(key, 1+r.Int64N(5))
		}
		for _, key := range keys[:30] {
			require.NoError(t, l.Block(key, time.Hour))
		}
		if dir := l.ruleSet.Load().directory; dir != nil {
			dir.Entries[0].Words.Store(nil) // as a writer that has stalled leaves it
		}
		stopTSC(l, clock.Now().UnixNano())
		for k, key := range keys {
			if e := requireSameLookup(t, l, key); e.rules != nil {
				require.GreaterOrEqual(t, k, 30, "wrong entry for a blocked key")
				a := l.shard(e.tag()).current.Load()
				switch at, home := a.Find(e.tag()), a.Home(e.tag()); {
				case a.hasBlocks():
					seen["beside a block"]++
				case at < home:
					seen["wrapped"]++
				case at > home:
					seen["displaced"]++
				default:
					seen["at home"]++
				}
			} else {
				seen["no directory entry"]++
			}
			if requireSameLookup(t, l, randomKey()).t != 0 {
				seen["absent"]++
			}
		}
	}
	require.Len(t, seen, 6, "cases met: %v", seen)
}

func TestLookupHashesAsGoDoes(t *testing.T) {
	r := rand.NewChaCha8([32]byte{})
	l, now := oneKnownKey()
	stopTSC(l, now)
	for n := range 8 * (keyhash.BlockSize + 20) {
		l.hasher = keyhash.New(keyhash.Seed{byte(n), byte(n >> 8)})
		key, id := make([]byte, n/8), r.Uint64()
		_, _ = r.Read(key)
		requireSameLookup(t, l, string(key))
		_, e := lookupID(l.table, id)
		require.Equal(t, requireSameLookup(t, l, IDKey(id)), e, "wrong entry for ID %d", id)
	}
}

func TestLookupKeepsToItsTimes(t *testing.T) {
	const key = "203.0.113.7"
	clock := new(stageClock)
	l := newLimiter(Config{Rules: []Rule{TokenBucket(1, time.Hour, 5)}, MaxKeys: 100, Clock: clock}, true)
	l.Allow(key)
	l.Allow("gone")
	l.Reset("gone")
	clock.Add(1000)
	l.Sweep()
	rs, notBefore := l.ruleSet.Load(), clock.Now().UnixNano()
	for now, found := range map[int64]bool{rs.base - 1: false, notBefore - 1: false, notBefore: true, rs.base + rs.span - 1: true, rs.base + rs.span: false} {
		stopTSC(l, now)
		e := requireSameLookup(t, l, key)
		require.Equal(t, found, e.rules != nil, "wrong entry at %d from NotBefore", now-notBefore)
	}
}

func TestLookupAvoidsTagZero(t *testing.T) {
	l := newLimiter(Config{Rules: []Rule{FixedWindow(1, time.Hour)}}, true)
	l.hasher = keyhash.Hasher{}
	stopTSC(l, 0)
	for _, key := range []string{"203.0.113.7", "k"} {
		require.EqualValues(t, 1, lookup(l.table, key).tag(), "wrong entry")
	}
}

// Each time lies between two of the runtime's, so a delay only widens the range
// that is accepted. The pauses outlast an anchor, which must then be renewed.
func TestLookupTellsTheTime(t *testing.T) {
	l := newLimiter(Config{Rules: []Rule{FixedWindow(1, time.Hour)}}, true)
	if !l.Stats().TSC {
		t.Skip("this machine's TSC is not used")
	}
	l.Allow("k")
	for found, giveUp := 0, time.Now().Add(time.Minute); found < 30; {
		require.True(t, time.Now().Before(giveUp), "only %d lookups found the key by the TSC", found)
		for _, pause := range []int64{0, 0, tsc.TrustFor / 2, 20 * tsc.TrustFor} {
			before := l.clock.runtime() + pause
			for l.clock.runtime() < before {
				continue
			}
			calibrated := l.clock.tsc.Calibration.Load() != nil
			e := lookup(l.table, "k")
			if after := l.clock.runtime(); e.rules != nil {
				require.LessOrEqual(t, e.rules.base+e.t, after, "wrong entry")
				require.GreaterOrEqual(t, e.rules.base+e.t, before-tsc.MaxLag, "wrong entry")
				if calibrated {
					found++
				}
			}
			l.clock.read()
		}
	}
}

const knownKey = "203.0.113.7"

// oneKnownKey returns a limiter that holds knownKey, and the time, which stands still.
func oneKnownKey() (l *Limiter, now int64) {
	l, _ = oneShard(100)
	l.Allow(knownKey)
	return l, l.clock.read().now
}

func TestLookupDoesWithoutACalibration(t *testing.T) {
	l, _ := oneKnownKey()
	require.NotNil(t, requireSameLookup(t, l, knownKey).rules, "wrong entry")
	l.AllowID(7)
	require.NotPanics(t, func() {
		_, e := lookupID(l.table, 7)
		require.Equal(t, lookupGeneric(l.table, IDKey(7)), e, "wrong entry")
		_, generic := lookupIDGeneric(l.table, 7)
		require.Equal(t, generic, e, "wrong entry")
	}, "wrong entry")
}

func TestLookupTrustsTheCounterOnlyAfterItsAnchor(t *testing.T) {
	const trusted = 1 << 50 // ticks, which last for days
	l, now := oneKnownKey()
	stopTSC(l, now)
	cal := l.clock.tsc.Calibration.Load()
	cal.Trusted = trusted
	for age, found := range map[int64]bool{-trusted / 2: false, trusted / 2: true, 2 * trusted: false} {
		cal.Anchor.Store(tsc.Read() - uint64(age))
		require.Equal(t, found, requireSameLookup(t, l, knownKey).rules != nil, "wrong entry at %d ticks from the anchor", age)
	}
}

// eachLookupAt runs test on both versions, with known keys that the assembly hashes in each of
// its ways, and one that it leaves to Go.
func eachLookupAt(t *testing.T, test func(t *testing.T, l *Limiter, at func(ticks *uint64) entry)) {
	for name, find := range map[string]func(*table, *string, *uint64) entry{"native": lookupAt, "generic": lookupAtGeneric} {
		for _, n := range []int{0, 3, 11, keyhash.BlockSize, keyhash.BlockSize + 1} {
			t.Run(name+"/"+strconv.Itoa(n), func(t *testing.T) {
				l, _ := oneShard(100)
				key := strings.Repeat("k", n)
				l.Allow(key)
				test(t, l, func(ticks *uint64) entry {
					e := find(l.table, &key, ticks)
					require.Equal(t, l.tag(key), e.tag(), "wrong entry")
					require.NotNil(t, e.rules, "wrong entry")
					return e
				})
			})
		}
	}
}

// halveTicks makes l's TSC tell its present time at a reading, and a nanosecond more for every two ticks.
func halveTicks(l *Limiter, ticks uint64) {
	cal := &tsc.Calibration{Rate: 1 << 63, Trusted: math.MaxUint64}
	cal.Offset.Store(l.clock.read().now - int64(ticks/2))
	l.clock.tsc.Calibration.Store(cal)
}

func TestLookupAtGoesByTheTicksThatItIsGiven(t *testing.T) {
	eachLookupAt(t, func(t *testing.T, l *Limiter, at func(*uint64) entry) {
		start := at(new(uint64)).t
		halveTicks(l, 1000)
		ticks := uint64(1500)
		require.Equal(t, start+250, at(&ticks).t, "wrong entry")
		require.EqualValues(t, 1500, ticks, "wrong entry")
	})
}

func TestLookupAtLeavesItsReadingForTheNext(t *testing.T) {
	if !tsc.IsUsable() {
		t.Skip("this machine's TSC is not used")
	}
	const margin = 1 << 18 // the processor may read the TSC a little early or late
	eachLookupAt(t, func(t *testing.T, l *Limiter, at func(*uint64) entry) {
		before := tsc.ReadOrdered() - margin
		halveTicks(l, before)
		var ticks uint64
		first := at(&ticks)
		require.True(t, before <= ticks && ticks <= tsc.ReadOrdered()+margin, "wrong entry: %d ticks, read after %d", ticks, before)
		require.Equal(t, first, at(&ticks), "wrong entry")
	})
}

func TestLookupAtIgnoresTicksWithoutACalibration(t *testing.T) {
	eachLookupAt(t, func(t *testing.T, l *Limiter, at func(*uint64) entry) {
		for _, given := range []uint64{0, 1500} {
			ticks := given
			e := at(&ticks)
			require.Equal(t, l.clock.read().now, e.rules.base+e.t, "wrong entry")
			require.Equal(t, given, ticks, "wrong entry")
		}
	})
}

// A booked word, which follows the block word, must not be taken for a block.
func TestLookupInSlotsWithBlockAndBookedWords(t *testing.T) {
	const keys, reserved, blocked = 300, 0, 1 // the last two are remainders of a key's number
	bucket := TokenBucket(1, time.Hour, 5)
	for _, rules := range [][]Rule{{bucket}, {bucket, TokenBucket(1, time.Minute, 5)}} {
		l := newLimiter(Config{Rules: rules, MaxKeys: 2000, Clock: new(stageClock)}, true)
		for id := range uint64(keys) {
			switch l.TakeID(id, 5); id % 3 {
			case reserved:
				r := l.Reserve(IDKey(id), 1, Never)
				require.Positive(t, r.Delay())
			case blocked:
				require.NoError(t, l.Block(IDKey(id), time.Hour))
			}
		}
		a := arrayOf(l, "")
		require.Equal(t, slots.First+len(rules)+2, a.Stride())
		stopTSC(l, l.clock.read().now)
		for id := range uint64(2 * keys) {
			e := requireSameLookup(t, l, IDKey(id))
			_, byID := lookupID(l.table, id)
			require.Equal(t, e, byID, "wrong entry for ID %d", id)
			require.Equal(t, id < keys && id%3 != blocked, e.rules != nil, "wrong entry for ID %d", id)
			if e.rules != nil {
				require.Equal(t, a.Find(e.tag()), a.IndexOf(e.slot), "wrong entry for ID %d", id)
			}
		}
	}
}

// The remaining tests hold lookup to the order of its loads, by writing the words
// that it reads. Whether a fault shows is up to the processor, so the mutants that
// they must catch run them for longer with the flag -stress.

// lookUpDuring looks up knownKey while write runs over and over, and requires
// isRight of every entry. It uses more threads than two cores can run, so that the
// system also stops some between two instructions.
func lookUpDuring(t *testing.T, l *Limiter, write func(), isRight func(entry) bool) {
	const readers = 3
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), readers+1)))
	var wg sync.WaitGroup
	var done atomic.Bool
	for range readers {
		wg.Go(func() {
			for !done.Load() {
				if e := lookup(l.table, knownKey); !isRight(e) && !done.Swap(true) {
					t.Errorf("wrong entry: %+v", e)
				}
			}
		})
	}
	for start := time.Now(); !done.Load() && time.Since(start) < *stressFor/3; {
		for range 100 {
			write()
		}
	}
	done.Store(true)
	wg.Wait()
}

// The words of one array with the size of the next would lead out of bounds. The
// arrays here are empty and overlap, and have 1 and 1,024 slots by turns.
func TestLookupInOrderMixesNoArrays(t *testing.T) {
	l, now := oneKnownKey()
	stopTSC(l, now)
	dir, tag := l.ruleSet.Load().directory, l.tag(knownKey)
	// With its Words and Len on two cache lines, a directory entry is read less at once.
	for i := 0; i < 100 && reflect.ValueOf(dir.Entries).Pointer()%cacheLine != cacheLine-8; i++ {
		dir.Entries = new(struct {
			_    [7]uint64
			cuts [1]slots.Entry
		}).cuts[:]
	}
	de, sizes := &dir.Entries[0], [2]int{1, 1024}
	de.Words.Store(nil)
	var words []slots.Word
	lookUpDuring(t, l, func() {
		if len(words) <= sizes[1]*dir.Stride {
			words = make([]slots.Word, 1<<16)
		}
		words = words[1:]
		de.Words.Store(nil)
		de.Len.Store(uint32(sizes[reflect.ValueOf(words).Pointer()/8%2]))
		de.Words.Store(&words[0])
	}, func(e entry) bool {
		return e == miss(tag) || int(e.t) == slots.Home(tag, sizes[reflect.ValueOf(e.slot.Word(0)).Pointer()/8%2])*dir.Stride
	})
}

// Each directory gets a NotBefore in the future before it leads anywhere.
func TestLookupInOrderReadsTheFloorAfterTheShortcut(t *testing.T) {
	l, now := oneKnownKey()
	stopTSC(l, now)
	first, a := *l.ruleSet.Load(), arrayOf(l, knownKey)
	write := func() {
		rs := first
		rs.directory = slots.NewDirectory(1, a.Stride())
		rs.directory.Entries[0].Len.Store(uint32(a.Len()))
		l.ruleSet.Store(&rs)
		rs.directory.NotBefore.Store(now - rs.base + 1)
		rs.directory.Entries[0].Words.Store(a.Word(0))
	}
	write()
	lookUpDuring(t, l, write, func(e entry) bool { return e.rules == nil })
}

// Each calibration gets a later offset before it gets an anchor that is trusted.
func TestLookupInOrderReadsTheOffsetAfterTheAnchor(t *testing.T) {
	l, now := oneKnownKey()
	write := func() {
		cal, ticks := &tsc.Calibration{Trusted: 1 << 62}, tsc.Read()
		cal.Offset.Store(now)
		cal.Anchor.Store(ticks + 1<<61)
		l.clock.tsc.Calibration.Store(cal)
		cal.Offset.Store(now + 1)
		cal.Anchor.Store(ticks - 1<<61)
	}
	write()
	lookUpDuring(t, l, write, func(e entry) bool { return e.rules == nil || e.rules.base+e.t == now+1 })
}

// The key's state is the time at which it was written, in units of two ticks. The
// margin is for the processor, which may read the TSC a little early.
func TestLookupInOrderReadsTheTimeAfterTheState(t *testing.T) {
	if !tsc.IsUsable() {
		t.Skip("this machine's TSC is not used")
	}
	const margin = 1 << 18
	l, now := oneKnownKey()
	start := tsc.ReadOrdered() / 2
	cal := &tsc.Calibration{Rate: 1 << 63, Trusted: math.MaxUint64}
	cal.Offset.Store(now - int64(start))
	l.clock.tsc.Calibration.Store(cal)
	state := lookupGeneric(l.table, knownKey).slot.Word(slots.First)
	write := func() { state.CompareAndSwap(state.Load(), tsc.ReadOrdered()/2-start) }
	write()
	lookUpDuring(t, l, write, func(e entry) bool { return e.rules == nil || int64(e.old) <= e.rules.base+e.t-now+margin })
}

// Each array gets its block before its state, which is 0 until then.
func TestLookupInOrderReadsTheBlockAfterTheState(t *testing.T) {
	l, now := oneKnownKey()
	stopTSC(l, now)
	de, tag := &l.ruleSet.Load().directory.Entries[0], l.tag(knownKey)
	write := func() {
		slot := []slots.Word{slots.Word(tag), 0, 0}
		de.Words.Store(&slot[0])
		slot[2].CompareAndSwap(0, blockWord(now, 1))
		slot[slots.First].CompareAndSwap(0, slots.Touched)
	}
	de.Len.Store(1 | 1<<slots.WideShift)
	write()
	lookUpDuring(t, l, write, func(e entry) bool { return e.rules == nil || e.old == 0 })
}
