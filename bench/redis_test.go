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

// callers is how many goroutines call a remote limiter at once.
const callers = 64

// A remoteWorkload is a number of keys, called in turn. Every call must pass.
type remoteWorkload struct {
	name    string
	keys    int
	entrant func(remote) bool
}

var remoteWorkloads = []remoteWorkload{
	{"redis-1k", 1000, func(remote) bool { return true }},
	{"redis-busy", 10, func(r remote) bool { return !r.variant }},
}

// redis times decisions against one redis-server, on the most cores. In a round
// each limiter takes one turn, with an empty server and a new client.
func (c *comparison) redis(w remoteWorkload) {
	// So slow a refill leaves every key in use, and stored, throughout.
	q := quota{keys: w.keys, limit: 1_000_000_000, period: year}
	entrants := slices.DeleteFunc(slices.Clone(remotes), func(r remote) bool {
		return !w.entrant(r) || !c.limiter.MatchString(r.name)
	})
	keys := ipv4Keys(w.keys)
	c.scoped(func(tb testing.TB) {
		server := startRedis(tb)
		for round := range *rounds {
			for _, r := range rotated(entrants, round) {
				c.scoped(func(tb testing.TB) {
					server.empty(tb)
					allow := r.build(tb, server.addr, q)
					runtime.GC()
					crowd(tb, allow, keys, *sampleTime/2) // connects, loads the script and adds the keys
					before, start := server.cpu(tb), time.Now()
					n := crowd(tb, allow, keys, 2**sampleTime)
					elapsed, busy := time.Since(start), server.cpu(tb)-before
					emit("Remote", w.name, r.name, n,
						metric{float64(elapsed) / float64(n), "ns/decision"},
						metric{float64(busy) / float64(n), "server-ns/decision"})
				})
			}
		}
	})
}

// crowd has all the callers go round the keys for about a given time, and at least until
// each key has been called. It returns how many calls they made, all of which must pass.
func crowd(tb testing.TB, allow allowFunc, keys []string, length time.Duration) int {
	var made, admitted atomic.Int64
	var stop atomic.Bool
	time.AfterFunc(length, func() { stop.Store(true) })
	var wg sync.WaitGroup
	for g := range callers {
		wg.Go(func() {
			var all, passed int64
			for at := g * len(keys) / callers; all <= int64(len(keys)/callers) || !stop.Load(); all++ {
				if allow(keys[at]) {
					passed++
				}
				if at++; at == len(keys) {
					at = 0
				}
			}
			made.Add(all)
			admitted.Add(passed)
		})
	}
	wg.Wait()
	require.Equal(tb, made.Load(), admitted.Load(), "calls admitted")
	return int(made.Load())
}

// The comparison is fair only if everyone does the same job, and on the server:
// a second client must find the keys spent.
func TestRemotesShareExactlyTheLimit(t *testing.T) {
	server := startRedis(t)
	q := quota{keys: 4, limit: 20, period: year}
	keys := ipv4Keys(q.keys)
	for _, r := range remotes {
		t.Run(r.name, func(t *testing.T) {
			server.empty(t)
			allow := r.build(t, server.addr, q)
			var admitted atomic.Int64
			var wg sync.WaitGroup
			for range callers {
				wg.Go(func() { admitted.Add(int64(pass(allow, keys))) })
			}
			wg.Wait()
			require.EqualValues(t, q.keys*q.limit, admitted.Load())
			require.Zero(t, pass(r.build(t, server.addr, q), keys))
		})
	}
}
