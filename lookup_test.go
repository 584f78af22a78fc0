//go:build !purego

package weir

import (
	"math"
	"math/rand/v2"
	"reflect"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/keyhash"
	"github.com/weir/weir/internal/slots"
	"github.com/weir/weir/internal/tsc"
)

// These tests hold glance, where it is assembly, to glanceInGo.

// stopCounter makes l's counter tell one Unix time.
func stopCounter(l *Limiter, now int64) {
	cal := &tsc.Calibration{Trusted: math.MaxUint64}
	cal.Offset.Store(now)
	l.clock.counter.Calibration.Store(cal)
}

func requireSameGlance(t *testing.T, l *Limiter, key string) spot {
	defer func() {
		if fault := recover(); fault != nil {
			t.Fatalf("wrong spot for key %q: %v", key, fault)
		}
	}()
	tag, got := glance(l.table, key, l.hasher.UnlessShort(key))
	wantTag, want := glanceInGo(l.table, key, l.hasher.UnlessShort(key))
	if tag != wantTag || tag != l.tag(key) || got != want {
		t.Fatalf("wrong spot for key %q: got tag %x and %+v, want tag %x and %+v", key, tag, got, wantTag, want)
	}
	return got
}

func TestGlanceAgreesWithGo(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	randomKey := func() string {
		key := make([]byte, 5+r.IntN(15))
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
		l.hasher = keyhash.New(rand.NewPCG(uint64(i), 0).Uint64)
		keys := []string{""}
		for range 8000 {
			keys = append(keys, randomKey())
		}
		for _, key := range keys {
			clock.Add(1000)
			l.Take(key, 1+r.Int64N(5))
		}
		require.NoError(t, l.Block(keys[1], time.Hour))
		stopCounter(l, clock.Now().UnixNano())
		for _, key := range keys {
			if p := requireSameGlance(t, l, key); p.y != nil {
				a := l.shard(p.tag()).current.Load()
				switch at, home := a.Find(p.tag()), a.Home(p.tag()); {
				case at < home:
					seen["wrapped"]++
				case at > home:
					seen["displaced"]++
				default:
					seen["at home"]++
				}
			} else {
				seen["no shortcut"]++
			}
			if requireSameGlance(t, l, randomKey()).t != 0 {
				seen["absent"]++
			}
		}
	}
	require.Len(t, seen, 5, "cases met: %v", seen)
}

func TestGlanceKeepsToItsTimes(t *testing.T) {
	const key = "203.0.113.7"
	clock := new(stageClock)
	l := newLimiter(Config{Rules: []Rule{TokenBucket(1, time.Hour, 5)}, MaxKeys: 100, Clock: clock}, true)
	l.Allow(key)
	l.Allow("gone")
	l.Reset("gone")
	clock.Add(1000)
	l.Sweep()
	y, floor := l.layout.Load(), clock.Now().UnixNano()
	for now, found := range map[int64]bool{y.base - 1: false, floor - 1: false, floor: true, y.base + y.span - 1: true, y.base + y.span: false} {
		stopCounter(l, now)
		p := requireSameGlance(t, l, key)
		require.Equal(t, found, p.y != nil, "wrong spot at %d from the floor", now-floor)
	}
}

func TestGlanceAvoidsTagZero(t *testing.T) {
	l := newLimiter(Config{Rules: []Rule{FixedWindow(1, time.Hour)}}, true)
	l.hasher = keyhash.Hasher{}
	stopCounter(l, 0)
	for _, key := range []string{"203.0.113.7", "k"} {
		tag, _ := glance(l.table, key, 0)
		require.EqualValues(t, 1, tag, "wrong spot")
	}
}

// Each time lies between two of the runtime's, so a delay only widens the range
// that is accepted. The pauses outlast an anchor, which must then be renewed.
func TestGlanceTellsTheTime(t *testing.T) {
	l := newLimiter(Config{Rules: []Rule{FixedWindow(1, time.Hour)}}, true)
	if !l.UsesCounter() {
		t.Skip("this machine's counter is not used")
	}
	l.Allow("k")
	for found, giveUp := 0, time.Now().Add(time.Minute); found < 30; {
		require.True(t, time.Now().Before(giveUp), "only %d glances found the key by the counter", found)
		for _, pause := range []int64{0, 0, tsc.TrustFor / 2, 20 * tsc.TrustFor} {
			before := l.clock.runtime() + pause
			for l.clock.runtime() < before {
				continue
			}
			calibrated := l.clock.counter.Calibration.Load() != nil
			_, p := glance(l.table, "k", l.hasher.UnlessShort("k"))
			if after := l.clock.runtime(); p.y != nil {
				require.LessOrEqual(t, p.y.base+p.t, after, "wrong spot")
				require.GreaterOrEqual(t, p.y.base+p.t, before-tsc.MaxLag, "wrong spot")
				if calibrated {
					found++
				}
			}
			l.clock.read()
		}
	}
}

const glancedKey = "203.0.113.7"

// glanced returns a limiter that holds glancedKey, and the time, which stands still.
func glanced() (l *Limiter, now int64) {
	l, _ = oneShard(100)
	l.Allow(glancedKey)
	return l, l.clock.read().now
}

func TestGlanceDoesWithoutACalibration(t *testing.T) {
	l, _ := glanced()
	require.NotNil(t, requireSameGlance(t, l, glancedKey).y, "wrong spot")
}

func TestGlanceTrustsTheCounterOnlyAfterItsAnchor(t *testing.T) {
	const trusted = 1 << 50 // ticks, which last for days
	l, now := glanced()
	stopCounter(l, now)
	cal := l.clock.counter.Calibration.Load()
	cal.Trusted = trusted
	for age, found := range map[int64]bool{-trusted / 2: false, trusted / 2: true, 2 * trusted: false} {
		cal.Anchor.Store(tsc.Read() - uint64(age))
		require.Equal(t, found, requireSameGlance(t, l, glancedKey).y != nil, "wrong spot at %d ticks from the anchor", age)
	}
}

// The remaining tests hold glance to the order of its loads, by writing the words
// that it reads. Whether a fault shows is up to the processor, so the mutants that
// they must catch run them for longer with the flag -stress.

// glanceDuring glances at glancedKey while write runs over and over, and requires
// isRight of every spot. It uses more threads than two cores can run, so that the
// system also stops some between two instructions.
func glanceDuring(t *testing.T, l *Limiter, write func(), isRight func(spot) bool) {
	const readers = 3
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), readers+1)))
	var wg sync.WaitGroup
	var done atomic.Bool
	for range readers {
		wg.Go(func() {
			for !done.Load() {
				if _, p := glance(l.table, glancedKey, 0); !isRight(p) && !done.Swap(true) {
					t.Errorf("wrong spot: %+v", p)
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
func TestGlanceInOrderMixesNoArrays(t *testing.T) {
	l, now := glanced()
	stopCounter(l, now)
	c, tag := l.layout.Load().shortcuts, l.tag(glancedKey)
	// With its words and slots on two cache lines, a shortcut is read less at once.
	for i := 0; i < 100 && reflect.ValueOf(c.Entries).Pointer()%cacheLine != cacheLine-8; i++ {
		c.Entries = new(struct {
			_    [7]uint64
			cuts [1]slots.Entry
		}).cuts[:]
	}
	cut, sizes := &c.Entries[0], [2]int{1, 1024}
	cut.Words.Store(nil)
	var words []slots.Word
	glanceDuring(t, l, func() {
		if len(words) <= sizes[1]*c.Stride {
			words = make([]slots.Word, 1<<16)
		}
		words = words[1:]
		cut.Words.Store(nil)
		cut.Len.Store(uint32(sizes[reflect.ValueOf(words).Pointer()/8%2]))
		cut.Words.Store(&words[0])
	}, func(p spot) bool {
		return p == spot{} || int(p.t) == slots.Home(tag, sizes[reflect.ValueOf(p.slot.Word(0)).Pointer()/8%2])*c.Stride
	})
}

// Each set of shortcuts gets a floor in the future before it leads anywhere.
func TestGlanceInOrderReadsTheFloorAfterTheShortcut(t *testing.T) {
	l, now := glanced()
	stopCounter(l, now)
	first, a := *l.layout.Load(), arrayOf(l, glancedKey)
	write := func() {
		y := first
		y.shortcuts = slots.NewDirectory(1, a.Stride())
		y.shortcuts.Entries[0].Len.Store(uint32(a.Len()))
		l.layout.Store(&y)
		y.shortcuts.NotBefore.Store(now - y.base + 1)
		y.shortcuts.Entries[0].Words.Store(a.Word(0))
	}
	write()
	glanceDuring(t, l, write, func(p spot) bool { return p.y == nil })
}

// Each calibration gets a later offset before it gets an anchor that is trusted.
func TestGlanceInOrderReadsTheOffsetAfterTheAnchor(t *testing.T) {
	l, now := glanced()
	write := func() {
		cal, ticks := &tsc.Calibration{Trusted: 1 << 62}, tsc.Read()
		cal.Offset.Store(now)
		cal.Anchor.Store(ticks + 1<<61)
		l.clock.counter.Calibration.Store(cal)
		cal.Offset.Store(now + 1)
		cal.Anchor.Store(ticks - 1<<61)
	}
	write()
	glanceDuring(t, l, write, func(p spot) bool { return p.y == nil || p.y.base+p.t == now+1 })
}

// The key's state is the time at which it was written, in units of two ticks. The
// margin is for the processor, which may read the counter a little early.
func TestGlanceInOrderReadsTheTimeAfterTheState(t *testing.T) {
	if !tsc.IsUsable() {
		t.Skip("this machine's counter is not used")
	}
	const margin = 1 << 18
	l, now := glanced()
	start := tsc.ReadOrdered() / 2
	cal := &tsc.Calibration{Rate: 1 << 63, Trusted: math.MaxUint64}
	cal.Offset.Store(now - int64(start))
	l.clock.counter.Calibration.Store(cal)
	state := l.layout.Load().follow(l.tag(glancedKey)).slot.Word(slots.First)
	write := func() { state.CompareAndSwap(state.Load(), tsc.ReadOrdered()/2-start) }
	write()
	glanceDuring(t, l, write, func(p spot) bool { return p.y == nil || int64(p.old) <= p.y.base+p.t-now+margin })
}
