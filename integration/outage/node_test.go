//go:build unix

package outage

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/monitor"
)

const (
	limit   = 96 // nothing refills while a test runs
	nodes   = 4
	calls   = 100 // in one round
	timeout = 200 * time.Millisecond
)

// A choice is a way to set up a node, and how many calls of a round it passes
// in an outage, and charges to the server afterwards.
type choice struct {
	name     string
	fallback fleet.Fallback
	leased   bool
	passes   int
	charged  int
}

var choices = []choice{
	{"local", fleet.FallbackLocal, false, limit / nodes, limit / nodes},
	{"allow", fleet.FallbackAllow, false, calls, 0},
	{"deny", fleet.FallbackDeny, false, 0, 0},
	{"leased", fleet.FallbackLocal, true, limit / nodes, limit / nodes},
}

// A node is one gateway's limiter, with its own connection.
type node struct {
	choice
	t       *testing.T
	redis   *redislimit.Limiter
	guard   *fleet.Guard
	monitor *monitor.Monitor
	close   func()

	keys   atomic.Int64 // how many have been handed out
	causes sync.Map     // the text of each error from the server

	mu      sync.Mutex
	slowest time.Duration
}

func newNode(t *testing.T, url string, c choice) *node {
	n := &node{choice: c, t: t}
	var err error
	n.redis, err = redislimit.Dial(url, redislimit.Config{Prefix: "weir", Rules: []weir.Rule{weir.TokenBucket(1, time.Hour, limit)}})
	require.NoError(t, err)
	guard, err := fleet.NewGuard(n.redis, fleet.GuardConfig{
		Fallback: c.fallback, Nodes: nodes, Timeout: timeout, ProbeInterval: 250 * time.Millisecond,
		OnError: func(err error) { n.causes.Store(err.Error(), true) },
	})
	require.NoError(t, err)
	n.guard = guard
	var backend weir.Backend = guard
	var leases *fleet.Leases
	if c.leased {
		leases, err = fleet.NewLeases(guard, fleet.LeaseConfig{})
		require.NoError(t, err)
		backend = leases
	}
	n.monitor, err = monitor.New(backend, monitor.Config{})
	require.NoError(t, err)
	n.close = sync.OnceFunc(func() {
		if leases != nil {
			_ = leases.Close() // on a loaded machine, giving back may time out
		}
		assert.NoError(t, guard.Close())
		assert.NoError(t, n.redis.Close())
	})
	t.Cleanup(n.close)
	return n
}

func (n *node) newKey() string { return fmt.Sprintf("%s-%d", n.name, n.keys.Add(1)) }

func (n *node) outage() monitor.Outage { return *n.monitor.Snapshot().Outage }

// take has no deadline of its own, so the guard's alone bounds it.
func (n *node) take(key string) bool {
	start := time.Now()
	d, err := n.monitor.TakeContext(context.Background(), key, 1)
	took := time.Since(start)
	assert.NoError(n.t, err, n.name)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.slowest = max(n.slowest, took)
	return d.Allowed
}

// load calls until ctx ends. No key is used up, so each call needs a write.
func (n *node) load(ctx context.Context) {
	for ctx.Err() == nil {
		key := n.newKey()
		for i := 0; i < limit/nodes-1 && ctx.Err() == nil; i++ {
			n.take(key)
			time.Sleep(40 * time.Millisecond)
		}
	}
}

// round makes more calls than the limit allows, and returns how many passed.
func (n *node) round(key string) (passed int) {
	for range calls {
		if n.take(key) {
			passed++
		}
	}
	return passed
}

// expectExact waits for a round that the server answers throughout, which must
// pass exactly the limit. It returns the key that this used up.
func (n *node) expectExact() (key string) {
	eventually(n.t, n.name+" is answered by the server", func() bool {
		before := n.outage()
		if before.Active {
			return false
		}
		key = n.newKey()
		passed := n.round(key)
		if n.outage() != before {
			return false
		}
		assert.Equal(n.t, limit, passed, n.name)
		return true
	})
	return key
}

// remaining asks the server itself.
func (n *node) remaining(key string) int64 {
	var d weir.Decision
	eventually(n.t, "the server answers a peek", func() bool {
		ctx, cancel := context.WithTimeout(n.t.Context(), time.Second)
		defer cancel()
		var err error
		d, err = n.redis.PeekContext(ctx, key, 0)
		return err == nil
	})
	return d.Remaining
}

func (n *node) errors() string {
	var all strings.Builder
	for text := range n.causes.Range {
		fmt.Fprintln(&all, text)
	}
	return all.String()
}
