//go:build !purego

package weir

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// These tests hold glance, where it is assembly, to glanceInGo.

// stopCounter makes l's counter tell one Unix time.
func stopCounter(l *Limiter, now int64) {
	cal := &calibration{trusted: math.MaxUint64}
	cal.offset.Store(now)
	l.clock.counter.calibration.Store(cal)
}

func requireSameGlance(t *testing.T, l *Limiter, key string) spot {
	tag, got := glance(l, key, l.hasher.unlessShort(key))
	wantTag, want := glanceInGo(l, key, l.hasher.unlessShort(key))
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
		l.hasher = *seededHasher(uint64(i))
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
				switch at, home := a.find(p.tag()), a.home(p.tag()); {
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
	l.hasher = hasher{}
	stopCounter(l, 0)
	for _, key := range []string{"203.0.113.7", "k"} {
		tag, _ := glance(l, key, 0)
		require.EqualValues(t, 1, tag)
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
		for _, pause := range []int64{0, 0, trustFor / 2, 20 * trustFor} {
			before := l.clock.runtime() + pause
			for l.clock.runtime() < before {
				continue
			}
			calibrated := l.clock.counter.calibration.Load() != nil
			_, p := glance(l, "k", l.hasher.unlessShort("k"))
			if after := l.clock.runtime(); p.y != nil {
				require.LessOrEqual(t, p.y.base+p.t, after)
				require.GreaterOrEqual(t, p.y.base+p.t, before-counterSlack)
				if calibrated {
					found++
				}
			}
			l.clock.read()
		}
	}
}
