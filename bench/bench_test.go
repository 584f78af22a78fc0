package bench

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// warmUp outlasts the calibration of weir's clock. Every contestant gets it.
const warmUp = 30 * time.Millisecond

// BenchmarkAllow times one decision on a known key, one contestant after
// another. It is for profiling; ratios come from TestCompare. With several
// cores, ns/op is wall time divided by the calls of all of them.
func BenchmarkAllow(b *testing.B) {
	for _, w := range workloads {
		b.Run("workload="+w.name, func(b *testing.B) {
			keys, calls := w.generate()
			for _, c := range contestants {
				runContestant(b, c, func(tb testing.TB) func(*testing.B) {
					allow := w.prepare(tb, c, keys)
					return func(b *testing.B) { w.measure(b, allow, calls) }
				})
			}
		})
	}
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
	// The warm-up goes round all the keys, so that it spends none.
	for start, i := time.Now(), 0; time.Since(start) < warmUp; i++ {
		allow(keys[i%len(keys)])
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

func TestKeysAreDistinctAndOfTheStatedLength(t *testing.T) {
	for length, keys := range map[int][]string{36: uuidKeys(1000), 200: urlKeys(1000)} {
		for _, key := range keys {
			require.Len(t, key, length)
		}
		slices.Sort(keys)
		require.Len(t, slices.Compact(keys), 1000)
	}
}
