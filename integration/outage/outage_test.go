//go:build unix

package outage

import (
	"context"
	"os"
	"runtime"
	"runtime/pprof"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/weir/weir/internal/program"
)

const (
	faultLasts = 7 * time.Second
	// slowestCall is the guard's timeout, with slack for a loaded machine.
	slowestCall = faultLasts / 4
	callers     = 3 // on each node
	mostProbes  = 8 // among the calls of one round
)

func TestFaults(t *testing.T) {
	goroutines, sockets := runtime.NumGoroutine(), openSockets()
	// The subtests mostly wait, so all run at once, whatever -parallel says.
	var all sync.WaitGroup
	for _, name := range []string{"redis-server", "valkey-server"} {
		for kind, start := range faults {
			all.Go(func() {
				t.Run(name+"/"+kind, func(t *testing.T) { survive(t, start(t, program.Find(t, name))) })
			})
		}
	}
	all.Wait()

	defer func() {
		if t.Failed() {
			_ = pprof.Lookup("goroutine").WriteTo(t.Output(), 1)
		}
	}()
	eventually(t, "every goroutine has ended", func() bool { return runtime.NumGoroutine() <= goroutines })
	assert.LessOrEqual(t, openSockets(), sockets, "sockets")
}

func survive(t *testing.T, f fault) {
	var fleet []*node
	for _, c := range choices {
		fleet = append(fleet, newNode(t, f.url, c))
	}
	ctx, cancel := context.WithCancel(t.Context())
	var load sync.WaitGroup
	stopLoad := func() { cancel(); load.Wait() }
	defer stopLoad()
	for _, n := range fleet {
		for range callers {
			load.Go(func() { n.load(ctx) })
		}
	}
	var spent string
	for _, n := range fleet {
		spent = n.expectExact()
	}

	f.begin()
	over := time.After(faultLasts)
	for _, n := range fleet {
		eventually(t, n.name+" reports an outage", func() bool { return n.outage().Active })
	}
	inOutage := map[*node]string{}
	for _, n := range fleet {
		before := n.outage()
		inOutage[n] = n.newKey()
		assert.Equal(t, n.passes, n.round(inOutage[n]), "%s, in the outage", n.name)
		assert.Greater(t, n.outage().Fallbacks, before.Fallbacks, n.name)
	}
	<-over
	for _, n := range fleet {
		assert.True(t, n.outage().Active, n.name)
		assert.Positive(t, n.outage().Outages, n.name)
		assert.Contains(t, n.errors(), f.cause, n.name)
	}

	f.end()
	mended := time.Now()
	for _, n := range fleet {
		eventually(t, n.name+" reports no outage", func() bool { return !n.outage().Active })
	}
	t.Logf("all nodes recovered in %v", time.Since(mended).Round(time.Millisecond))
	for _, n := range fleet {
		assert.Zero(t, fleet[0].remaining(n.expectExact()), "%s: another node sees the key as used up", n.name)
	}
	if f.forgets {
		assert.EqualValues(t, limit, fleet[0].remaining(spent))
	} else {
		assert.Zero(t, fleet[0].remaining(spent), "a key used up before the fault")
	}

	stopLoad()
	assert.Positive(t, f.survivor.clients())
	for _, n := range fleet {
		t.Logf("%s: slowest call %v", n.name, n.slowest.Round(time.Millisecond))
		assert.Less(t, n.slowest, slowestCall, n.name)
		// A probe whose answer was lost may have been charged too.
		eventually(t, n.name+" has replayed its journal", func() bool { keys, _, _ := n.guard.Journal(); return keys == 0 })
		assert.InDelta(t, n.charged+mostProbes/2, limit-n.remaining(inOutage[n]), mostProbes/2, "%s, charged for the outage", n.name)
		n.close()
	}
	eventually(t, "the server has no clients", func() bool { return f.survivor.clients() == 0 })
}

// openSockets counts this process's sockets on Linux, and is 0 elsewhere.
func openSockets() (count int) {
	const dir = "/proc/self/fd/"
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if target, _ := os.Readlink(dir + entry.Name()); strings.HasPrefix(target, "socket:") {
			count++
		}
	}
	return count
}
