package bench

import (
	"flag"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

var round = flag.Uint("round", 0, "rotate the order of the contestants by this many places")

// warmUp outlasts the calibration of weir's clock. Every contestant gets it.
const warmUp = 30 * time.Millisecond

// BenchmarkAllow times one decision on a known key. With several cores, ns/op
// is wall time divided by the calls of all of them.
func BenchmarkAllow(b *testing.B) {
	for _, w := range workloads {
		b.Run("workload="+w.name, func(b *testing.B) {
			keys := ipv4Keys(w.keys)
			for _, c := range lineUp() {
				runContestant(b, c, func(tb testing.TB) func(*testing.B) {
					allow := w.prepare(tb, c, keys)
					return func(b *testing.B) { w.measure(b, allow, keys) }
				})
			}
		})
	}
}

// BenchmarkMemory reports the live heap per key at a million keys. Each key is
// a string of its own, as if cut from a request, so a limiter that keeps it
// pays for it.
func BenchmarkMemory(b *testing.B) {
	b.Run("workload=bytes-per-key", func(b *testing.B) {
		q := ample(1_000_000)
		keys := ipv4Keys(q.keys)
		for _, c := range lineUp() {
			runContestant(b, c, func(tb testing.TB) func(*testing.B) {
				before := liveHeap()
				allow := c.build(tb, q)
				admitted := pass(func(key string) bool { return allow(strings.Clone(key)) }, keys)
				require.Equal(tb, q.keys, admitted)
				perKey := (liveHeap() - before) / float64(q.keys)
				runtime.KeepAlive(allow)
				return func(b *testing.B) {
					b.ReportMetric(perKey, "B/key")
					b.ReportMetric(0, "ns/op") // omits it
				}
			})
		}
	})
}

// lineUp returns the contestants in this round's order.
func lineUp() []contestant {
	first := *round % uint(len(contestants))
	return slices.Concat(contestants[first:], contestants[:first])
}

// runContestant runs the benchmark that setUp returns. The testing package
// calls a benchmark many times, but setUp runs once, and only if c is selected.
// What it builds is released before the next contestant starts, so that nobody's
// garbage collection scans another's heap.
func runContestant(b *testing.B, c contestant, setUp func(testing.TB) func(*testing.B)) {
	s := &scope{TB: b}
	defer s.close()
	var benchmark func(*testing.B)
	b.Run("limiter="+c.name, func(b *testing.B) {
		s.TB = b
		if benchmark == nil {
			benchmark = setUp(s)
			runtime.GC()
		}
		b.ResetTimer()
		benchmark(b)
	})
	benchmark = nil
}

// A scope holds cleanups back until close. A testing.B would run them after
// each call of its benchmark function.
type scope struct {
	testing.TB
	cleanups []func()
}

func (s *scope) Cleanup(f func()) { s.cleanups = append(s.cleanups, f) }

func (s *scope) close() {
	for _, f := range slices.Backward(s.cleanups) {
		f()
	}
	s.cleanups = nil
}

// prepare returns a warm limiter that knows every key. It adds them in another
// order than they are timed in, or else state allocated key by key would be
// read sequentially.
func (w workload) prepare(tb testing.TB, c contestant, keys []string) allowFunc {
	allow := c.build(tb, w.quota)
	passes := 1
	if w.denied {
		passes = w.limit
	}
	arrivals := shuffled(keys)
	for range passes {
		require.Equal(tb, len(keys), pass(allow, arrivals), "calls admitted within the limit")
	}
	for start := time.Now(); time.Since(start) < warmUp; {
		pass(allow, keys[:min(len(keys), 1000)])
	}
	return allow
}

// measure makes b.N calls on GOMAXPROCS goroutines, which start evenly spaced
// among the keys, and checks how many passed.
func (w workload) measure(b *testing.B, allow allowFunc, keys []string) {
	var started, admitted atomic.Int64
	spacing := len(keys) / runtime.GOMAXPROCS(0)
	b.ReportAllocs()
	b.RunParallel(func(pb *testing.PB) {
		i := int(started.Add(1)-1) * spacing
		var n int64
		for pb.Next() {
			if allow(keys[i]) {
				n++
			}
			if i++; i == len(keys) {
				i = 0
			}
		}
		admitted.Add(n)
	})
	b.StopTimer()
	want := int64(b.N)
	if w.denied {
		want = 0
	}
	require.Equal(b, want, admitted.Load(), "calls admitted of %d", b.N)
}

// pass calls each key once and returns how many were admitted.
func pass(allow allowFunc, keys []string) (admitted int) {
	for _, key := range keys {
		if allow(key) {
			admitted++
		}
	}
	return admitted
}

// liveHeap returns the bytes in use once garbage is gone, including what waits
// for a finalizer or for a goroutine to exit.
func liveHeap() float64 {
	for range 3 {
		runtime.GC()
	}
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc)
}

// The comparison is fair only if everyone does the same job.
func TestContestantsAdmitExactlyTheLimit(t *testing.T) {
	q := quota{keys: 100, limit: 10, period: year}
	keys := ipv4Keys(q.keys)
	for _, c := range contestants {
		t.Run(c.name, func(t *testing.T) {
			allow := c.build(t, q)
			var admitted atomic.Int64
			var wg sync.WaitGroup
			for range 3 * q.limit {
				wg.Go(func() { admitted.Add(int64(pass(allow, keys))) })
			}
			wg.Wait()
			require.EqualValues(t, q.keys*q.limit, admitted.Load())
		})
	}
}

func TestContestantsAcceptEveryWorkload(t *testing.T) {
	for _, w := range workloads {
		for _, c := range contestants {
			require.True(t, c.build(t, w.quota)("192.0.2.1"), "%s on %s", c.name, w.name)
		}
	}
}
