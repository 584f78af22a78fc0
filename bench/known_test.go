package bench

import (
	"cmp"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/bench/internal/floor"
)

// A runner is a warm limiter and its place in a sequence of calls.
type runner struct {
	name    string
	allow   allowFunc
	calls   []string
	next    int
	denied  bool
	oneCore bool
	// rewarm calls every key before each turn. The lead-in is too short to bring
	// a million back into the cache, which would flatter ten million beside them.
	rewarm bool
}

// knownKeys times calls on keys that the limiters hold already. All of them are
// alive at once and take turns, so a change in the host's speed reaches all.
func (c *comparison) knownKeys(w workload) {
	keys, calls := w.generate()
	turn := 4 * time.Millisecond
	if w.keys > thousand.keys {
		turn *= 10 // there is more to bring back into the cache
	}
	// Small limiters are built anew for each round, with new seeds and addresses.
	perBuild := 1
	if w.keys >= million.keys {
		perBuild = *rounds
	}
	for first := 0; first < *rounds; first += perBuild {
		c.scoped(func(tb testing.TB) {
			runners := c.runners(tb, w, keys, calls)
			var collectAt uint64
			for round := first; round < first+perBuild; round++ {
				// Collect between rounds, long before the runtime would within
				// one and make a contestant pay for scanning the others.
				runtime.GOMAXPROCS(slices.Max(c.cores))
				if heapInUse() >= collectAt {
					runtime.GC()
					collectAt = heapInUse() * 5 / 4
				}
				c.alternate(w, rotated(runners, round), min(turn, *sampleTime))
			}
		})
	}
}

func (c *comparison) runners(tb testing.TB, w workload, keys, calls []string) (runners []*runner) {
	entrants := c.lineUp(0)
	if w.name == tenMillion.name {
		entrants = c.finalists(entrants)
	}
	for _, e := range entrants {
		runners = append(runners, &runner{name: e.name, allow: w.prepare(tb, e, keys), calls: calls, denied: w.denied})
	}
	// What weir is measured against, besides its peers, takes turns with it too.
	switch {
	case w.name == thousand.name && c.limiter.MatchString("floor"):
		runners = append(runners, &runner{name: "floor", allow: floor.New().Allow, calls: calls, oneCore: true})
	case w.name == tenMillion.name && c.limiter.MatchString("weir"):
		keys = keys[:million.keys]
		allow := million.prepare(tb, contestants[0], keys)
		runners = append(runners, &runner{name: "weir-at-1M", allow: allow, calls: keys, oneCore: true, rewarm: true})
	}
	return runners
}

// round builds the entrants anew, and takes one sample of each in alternate turns.
func (c *comparison) round(w workload, entrants []contestant, keys, calls []string) {
	c.scoped(func(tb testing.TB) {
		var runners []*runner
		for _, e := range entrants {
			runners = append(runners, &runner{name: e.name, allow: w.prepare(tb, e, keys), calls: calls, denied: w.denied})
		}
		c.alternate(w, runners, min(4*time.Millisecond, *sampleTime))
	})
}

// finalists leaves out all peers but the two that were fastest at a million
// keys. If that workload did not run, it leaves out none.
func (c *comparison) finalists(entrants []contestant) []contestant {
	if len(c.atMillion) == 0 {
		return entrants
	}
	middle := func(e contestant) float64 {
		s := slices.Sorted(slices.Values(c.atMillion[e.name]))
		return s[len(s)/2]
	}
	slices.SortFunc(entrants, func(a, b contestant) int { return cmp.Compare(middle(a), middle(b)) })
	var chosen []contestant
	peers := 0
	for _, e := range entrants {
		if e.isPeer() {
			if peers++; peers > 2 {
				continue
			}
		}
		chosen = append(chosen, e)
	}
	return chosen
}

// alternate takes one sample of each runner on each number of cores.
func (c *comparison) alternate(w workload, runners []*runner, turn time.Duration) {
	type lane struct {
		*runner
		cores, done int
	}
	var lanes []*lane
	for _, cores := range c.cores {
		for _, r := range runners {
			if cores == 1 || !r.oneCore {
				lanes = append(lanes, &lane{runner: r, cores: cores})
			}
		}
	}
	var timed time.Duration
	for timed < *sampleTime || slices.ContainsFunc(lanes, func(l *lane) bool { return l.done == 0 }) {
		require.Less(c, timed, *sampleTime+1000*turn, "turns of %v are too short to time a call; raise -sample", turn)
		for _, l := range lanes {
			l.done += l.takeTurn(c, l.cores, turn)
		}
		timed += turn
	}
	for _, l := range lanes {
		perCall := float64(timed) / float64(l.done)
		runtime.GOMAXPROCS(l.cores)
		emit("Allow", w.name, l.name, l.done, metric{perCall, "ns/op"})
		if w.name == million.name && l.cores == c.cores[0] {
			c.atMillion[l.name] = append(c.atMillion[l.name], perCall)
		}
	}
}

// takeTurn returns the calls that goroutines, one per core and evenly spaced
// among the keys, complete in a given time. An untimed lead-in warms the
// caches.
func (r *runner) takeTurn(tb testing.TB, cores int, length time.Duration) int {
	const batch = 256 // calls between readings of the clock
	runtime.GOMAXPROCS(cores)
	if r.rewarm {
		pass(r.allow, r.calls)
	}
	var timed, made, admitted, baton atomic.Int64
	var wg sync.WaitGroup
	firstOff, leadIn := sync.OnceValue(time.Now), length/4
	for g := range cores {
		wg.Go(func() {
			meet(&baton, g, cores)
			start := firstOff()
			at := (r.next + g*len(r.calls)/cores) % len(r.calls)
			var inTime, all, passed int64
			for now := time.Duration(0); now < leadIn+length; all += batch {
				var n int64
				at, n = callBatch(r.allow, r.calls, at, batch)
				passed += n
				if now = time.Since(start); now >= leadIn && now < leadIn+length {
					inTime += batch
				}
			}
			timed.Add(inTime)
			made.Add(all)
			admitted.Add(passed)
		})
	}
	wg.Wait()
	r.next = (r.next + int(made.Load())/cores) % len(r.calls)
	want := made.Load()
	if r.denied {
		want = 0
	}
	require.Equal(tb, want, admitted.Load(), "%s: calls admitted of %d", r.name, made.Load())
	return int(timed.Load())
}

// meet passes a baton round n goroutines, of which this is number g. That is quick
// only once each has a core. After a contestant that sleeps on a lock, some are
// kept waiting for milliseconds, and the next contestant would pay for it.
func meet(baton *atomic.Int64, g, n int) {
	const laps, patience = 200, 50 * time.Millisecond
	for start := time.Now(); time.Since(start) < patience; {
		if at := int(baton.Load()); at >= laps*n {
			return
		} else if at%n == g {
			baton.Add(1)
		}
	}
}

// callBatch is apart so that its loop has few variables to reload after a call.
//
//go:noinline
func callBatch(allow allowFunc, calls []string, at, n int) (next int, admitted int64) {
	for range n {
		if allow(calls[at]) {
			admitted++
		}
		if at++; at == len(calls) {
			at = 0
		}
	}
	return at, admitted
}
