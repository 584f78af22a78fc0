//go:build unix

package outage

import (
	"flag"
	"runtime"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/fleet"
)

var fullFlood = flag.Bool("full-flood", false, "flood a guard of the default bounds with 10 million keys")

const (
	bytesPerKey = 30      // in the mirror, for each rule
	otherBytes  = 3 << 20 // A valkey-go client takes over 1 MiB for each connection that it tries.
)

// The setups take turns, since they share the heap.
func TestFloodInAnOutage(t *testing.T) {
	for _, s := range setups {
		t.Run(s.String(), func(t *testing.T) {
			if r := newRig(t, s, 0); *fullFlood {
				flood(t, r, 10_000_000, fleet.GuardConfig{}, 1<<24*bytesPerKey+64<<20)
			} else {
				c := fleet.GuardConfig{MaxKeys: 1 << 13, MaxJournal: 2 << 20, ProbeInterval: 100 * time.Millisecond}
				flood(t, r, 25_000, c, int64(c.MaxKeys)*bytesPerKey+c.MaxJournal)
			}
		})
	}
}

func flood(t *testing.T, r *rig, keys int, c fleet.GuardConfig, bound int64) {
	limiter := r.direct(monthly(1e9))
	take(t, limiter, "busy", 1)
	base := liveHeap()
	g := r.guard(limiter, c)
	require.NoError(t, r.server.Process.Signal(syscall.SIGSTOP))
	var admitted, peak int64
	for i := range keys {
		d, err := g.TakeContext(t.Context(), "tenant-"+strconv.Itoa(i), 1)
		if err != nil || !d.Fallback {
			require.Failf(t, "the fallback did not answer", "%+v, %v", d, err)
		}
		if d.Allowed {
			admitted++
		}
		if (i+1)%(keys/10) == 0 {
			peak = max(peak, liveHeap()-base)
		}
	}
	kept, size, dropped := g.Journal()
	assert.Positive(t, kept)
	assert.Positive(t, dropped)
	assert.Positive(t, g.drops.Load(), "drops are reported")
	assert.GreaterOrEqual(t, kept+dropped, admitted, "each key is kept, or counted as dropped")

	require.NoError(t, r.server.Process.Signal(syscall.SIGCONT))
	eventually(t, "the outage ends", func() bool { return !take(t, g, "busy", 1).Fallback })
	start, calls, slowest := time.Now(), 0, time.Duration(0)
	_, _, fallbacksBefore := g.Outage()
	for left, moved := kept, start; left > 0; calls++ {
		began := time.Now()
		take(t, g, "busy", 1)
		slowest = max(slowest, time.Since(began))
		if now, _, _ := g.Journal(); now < left {
			left, moved = now, time.Now()
		}
		require.Less(t, time.Since(moved), patience, "the replay has stopped with %d keys left", left)
		time.Sleep(time.Millisecond)
	}
	took := time.Since(start)
	peak = max(peak, liveHeap()-base)

	_, outages, fallbacks := g.Outage()
	stored, err := strconv.ParseInt(r.server.ask("DBSIZE")[1:], 10, 64)
	require.NoError(t, err)
	t.Logf("%d keys: heap %.1f MiB of %.1f; journal %d keys in %.1f MiB, %d dropped", keys, mib(peak), mib(bound), kept, mib(size), dropped)
	t.Logf("replay %v; of %d calls meanwhile the slowest took %v, and the fallback answered %d",
		took.Round(time.Millisecond), calls, slowest.Round(time.Millisecond), fallbacks-fallbacksBefore)
	assert.LessOrEqual(t, peak, bound+otherBytes, "heap")
	assert.EqualValues(t, 1, outages, "the replay tripped the breaker")
	_, _, dropped = g.Journal() // The busy key's charges may have pushed out a few more.
	assert.Greater(t, stored+dropped, admitted, "each key has reached the server, or is counted as dropped")
}

func liveHeap() int64 {
	runtime.GC()
	runtime.GC() // which empties each sync.Pool
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}

func mib(bytes int64) float64 { return float64(bytes) / (1 << 20) }
