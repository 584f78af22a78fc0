package bench

import (
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
)

// held reports the live heap per key at a million keys, and the time that a
// full collection then takes. Each key is a string of its own, as if cut from a
// request, so a limiter that keeps it pays for it; nothing else is in the heap.
func (c *comparison) held() {
	for round := range fewRounds() {
		for _, e := range c.lineUp(round) {
			c.scoped(func(tb testing.TB) {
				allow, perKey := holdMillion(tb, e)
				start := time.Now()
				runtime.GC()
				took := time.Since(start)
				runtime.KeepAlive(allow)
				emit("Memory", "held", e.name, 1, metric{perKey, "B/key"}, metric{float64(took) / 1e3, "us/GC"})
			})
		}
	}
}

// holdMillion builds a contestant and gives it a million keys. It returns the live heap for each.
func holdMillion(tb testing.TB, e contestant) (allow allowFunc, perKey float64) {
	before := liveHeap()
	allow = e.build(tb, million.quota)
	for i := range uint32(million.keys) {
		if !allow(ipv4(i).String()) {
			tb.Fatalf("%s denied a new key", e.name)
		}
	}
	return allow, (liveHeap() - before) / float64(million.keys)
}

// heapCurve reports weir's worst and best heap per key from 100,000 keys to ten
// million, in steps of 2%. MaxKeys shapes the table, so each stretch has its own.
func (c *comparison) heapCurve() {
	var worst, best float64
	worstAt, counts, from := 0, 0, 100_000
	for _, to := range []int{500_000, 1_000_000, 2_000_000, 5_000_000, 10_000_000} {
		c.scoped(func(tb testing.TB) {
			before := liveHeap()
			l := openWeir(tb, ample(to).config(weir.Config{}))
			for held, n := 0, from; held < to; n = min(n+n/50, to) {
				for ; held < n; held++ {
					l.Allow(strconv.Itoa(held))
				}
				require.Equal(tb, n, l.Len())
				perKey := (liveHeap() - before) / float64(n)
				if perKey > worst {
					worst, worstAt = perKey, n
				}
				if counts++; counts == 1 || perKey < best {
					best = perKey
				}
			}
		})
		from = to
	}
	emit("Memory", "heap-curve", "weir", counts,
		metric{worst, "worst-B/key"}, metric{float64(worstAt), "keys-at-worst"}, metric{best, "best-B/key"})
}

// idle reports what weir costs when there is nothing to do: New, the heap of an
// unused default limiter, and a sweep of 100,000 keys that are all in use.
func (c *comparison) idle() {
	q := ample(100_000)
	for range *rounds {
		c.scoped(func(tb testing.TB) {
			const limiters = 100
			config := q.config(weir.Config{})
			before, start := liveHeap(), time.Now()
			var l *weir.Limiter
			for range limiters {
				l = openWeir(tb, config) // tb keeps it alive
			}
			perNew := float64(time.Since(start)) / limiters
			heap := (liveHeap() - before) / limiters

			require.Equal(tb, q.keys, pass(l.Allow, ipv4Keys(q.keys)))
			runtime.GC()
			allocs := testing.AllocsPerRun(1, l.Sweep)
			require.Equal(tb, q.keys, l.Len())
			emit("Memory", "idle", "weir", limiters,
				metric{heap, "B/limiter"}, metric{perNew, "ns/New"}, metric{allocs, "allocs/sweep"})
		})
	}
}

// liveHeap returns the bytes in use once garbage is gone, including what waits
// for a finalizer or for a goroutine to exit.
func liveHeap() float64 {
	for range 3 {
		runtime.GC()
	}
	return float64(heapInUse())
}

func heapInUse() uint64 {
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return m.HeapAlloc
}
