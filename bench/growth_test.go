package bench

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
)

// newKeys times filling an empty limiter with a million keys, shared out among
// the cores. Collecting garbage is part of the cost, so each contestant is alone.
func (c *comparison) newKeys() {
	keys := ipv4Keys(million.keys)
	for round := range *rounds {
		for _, cores := range c.cores {
			runtime.GOMAXPROCS(cores)
			for _, e := range c.lineUp(round) {
				c.scoped(func(tb testing.TB) {
					runtime.GC()
					allow := e.build(tb, million.quota)
					var admitted atomic.Int64
					var wg sync.WaitGroup
					start := time.Now()
					for share := range slices.Chunk(keys, (len(keys)+cores-1)/cores) {
						wg.Go(func() { admitted.Add(int64(pass(allow, share))) })
					}
					wg.Wait()
					perCall := float64(time.Since(start)) / float64(len(keys))
					require.EqualValues(tb, len(keys), admitted.Load(), e.name)
					emit("Allow", "new-keys", e.name, len(keys), metric{perCall, "ns/op"})
				})
			}
		}
	}
}

// growing times each call of one goroutine that adds a million keys.
func (c *comparison) growing() {
	keys := ipv4Keys(million.keys)
	times := make([]time.Duration, len(keys))
	for round := range fewRounds() {
		for _, e := range c.lineUp(round) {
			c.scoped(func(tb testing.TB) {
				runtime.GC()
				allow := e.build(tb, million.quota)
				for i, key := range keys {
					times[i] = timeCall(tb, allow, key)
				}
				emit("Latency", "growing", e.name, len(times), percentiles(times)...)
			})
		}
	}
}

// sweeping times each call of one goroutine while another sweeps weir's table.
func (c *comparison) sweeping() {
	const enough, mostSweeps = 100_000, 50
	runtime.GOMAXPROCS(max(2, slices.Max(c.cores)))
	keys := ipv4Keys(million.keys)
	times := make([]time.Duration, 0, 1<<21)
	for range fewRounds() {
		times = times[:0]
		for sweeps := 0; len(times) < enough; sweeps++ {
			require.Less(c, sweeps, mostSweeps, "too few calls overlapped a sweep")
			c.scoped(func(tb testing.TB) { times = timeDuringSweep(tb, keys, times) })
		}
		emit("Latency", "sweeping", "weir", len(times), percentiles(times)...)
	}
}

// timeDuringSweep fills a table, lets half its keys go idle, and appends the
// times of the calls on the other half that begin during one sweep.
func timeDuringSweep(tb testing.TB, keys []string, times []time.Duration) []time.Duration {
	const burst = 1_000_000
	config := million.config(weir.Config{SweepInterval: -1})
	config.Rules = []weir.Rule{weir.TokenBucket(1000, time.Second, burst)}
	l := openWeir(tb, config)
	busy, idle := keys[:len(keys)/2], keys[len(keys)/2:]
	for i := range busy {
		l.Take(busy[i], burst/2) // minutes' worth
		l.Take(idle[i], 1)       // a millisecond's
	}
	require.Equal(tb, len(keys), l.Len())
	time.Sleep(5 * time.Millisecond)
	runtime.GC()

	var begun, ended atomic.Bool
	go func() {
		begun.Store(true)
		l.Sweep()
		ended.Store(true)
	}()
	for !begun.Load() {
		runtime.Gosched()
	}
	for i := 0; !ended.Load(); i++ {
		times = append(times, timeCall(tb, l.Allow, busy[i%len(busy)]))
	}
	require.EqualValues(tb, len(idle), l.Stats().Swept, "keys dropped")
	require.Equal(tb, len(busy), l.Len())
	return times
}

var epoch = time.Now()

// timeCall returns the time of a call that must pass, and of reading the clock.
func timeCall(tb testing.TB, allow allowFunc, key string) time.Duration {
	before := time.Since(epoch)
	ok := allow(key)
	took := time.Since(epoch) - before
	if !ok {
		tb.Fatalf("%s was denied", key)
	}
	return took
}

// percentiles sorts times, and summarizes them by nearest rank.
func percentiles(times []time.Duration) []metric {
	slices.Sort(times)
	at := func(perMille int) float64 { return float64(times[(len(times)*perMille+999)/1000-1]) }
	return []metric{{at(500), "p50-ns"}, {at(990), "p99-ns"}, {at(999), "p99.9-ns"}, {at(1000), "max-ns"}}
}

func TestPercentiles(t *testing.T) {
	var times []time.Duration
	for d := time.Duration(2000); d > 0; d-- {
		times = append(times, d)
	}
	require.Equal(t, []metric{{1000, "p50-ns"}, {1980, "p99-ns"}, {1998, "p99.9-ns"}, {2000, "max-ns"}}, percentiles(times))
}
