//go:build unix

package outage

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/fleet"
)

// This file has the nodes of the seeded test, and the calls that they make.

const (
	gateways  = 3
	roundKeys = 300
	hotKeys   = 3 // the first of a round's, which are busy enough for leases
	shortHold = 4 * time.Second
	burst     = 30
)

// These are the prefixes of a gateway's limiters.
const (
	quota       = "quota"
	bucket      = "bucket"
	longPlaces  = "long"  // A place that leaks stays out.
	shortPlaces = "short" // Tickets have to renew their places.
)

var rulesOf = map[string][]weir.Rule{
	quota:       {monthly(1e9), weir.TokenBucket(1e6, time.Second, 1e7)},
	bucket:      {weir.TokenBucket(100, time.Second, burst)},
	longPlaces:  {weir.Concurrency(1000, time.Hour)},
	shortPlaces: {weir.Concurrency(1000, shortHold)},
}

// siblings returns a limiter for each prefix, all on one connection.
func (r *rig) siblings(addr string) map[string]*redislimit.Limiter {
	owner, all := r.connect(addr, "owner", monthly(1)), map[string]*redislimit.Limiter{}
	for prefix, rules := range rulesOf {
		var err error
		all[prefix], err = owner.Sibling(prefix, rules...)
		require.NoError(r.t, err)
	}
	return all
}

// A gateway is one node.
type gateway struct {
	t        *testing.T
	backends map[string]weir.Backend // by prefix
	plan     weir.Backend            // of the quota
	guards   []*guard
	leases   []*fleet.Leases
}

func newGateway(r *rig, node int, leased bool) *gateway {
	g := &gateway{t: r.t, backends: map[string]weir.Backend{}}
	for prefix, l := range r.siblings(r.relay.addr) {
		guard := r.guard(l, fleet.GuardConfig{Nodes: gateways, Node: node, ProbeInterval: 100 * time.Millisecond})
		g.guards, g.backends[prefix] = append(g.guards, guard), guard.Guard
		if leased {
			leases, err := fleet.NewLeases(guard.Guard, fleet.LeaseConfig{TTL: 300 * time.Millisecond, Timeout: patience})
			require.NoError(r.t, err)
			r.t.Cleanup(func() { assert.NoError(r.t, leases.Close()) })
			g.leases, g.backends[prefix] = append(g.leases, leases), leases
		}
	}
	var err error
	g.plan, err = weir.WithRules(g.backends[quota], monthly(2e9), weir.TokenBucket(2e6, time.Second, 2e7))
	require.NoError(r.t, err)
	return g
}

// A ledger is what really happened to the keys of one round.
type ledger struct {
	name    string
	tickets sync.WaitGroup // those that are open

	mu                  sync.Mutex
	cost                [roundKeys]int64
	blocked             [roundKeys]bool
	admitted, fallbacks int
	renewed             int // tickets
}

func (l *ledger) key(i int) string { return fmt.Sprint(l.name, "-", i) }

func (l *ledger) admit(i int, d weir.Decision, cost int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cost[i] += cost
	if l.admitted++; d.Fallback {
		l.fallbacks++
	}
}

// call makes one call, chosen at random.
func (g *gateway) call(random *rand.Rand, l *ledger) {
	ctx, backend := context.Background(), g.backends[quota]
	i, estimate, cost := random.IntN(roundKeys), 1+random.Int64N(20), random.Int64N(40)
	if random.IntN(3) == 0 {
		i %= hotKeys
	} else if i%2 == 0 && random.IntN(2) == 0 {
		backend = g.plan
	}
	key := l.key(i)
	switch kind := random.IntN(40); {
	case kind == 0 && i >= hotKeys:
		assert.NoError(g.t, backend.BlockContext(ctx, key, time.Hour))
		l.mu.Lock()
		defer l.mu.Unlock()
		l.blocked[i] = true
	case kind < 8:
		_, err := g.backends[bucket].TakeContext(ctx, l.name, 5)
		assert.NoError(g.t, err)
	case kind < 28:
		d, err := backend.TakeContext(ctx, key, estimate)
		if !assert.NoError(g.t, err) || !d.Allowed {
			return
		}
		if kind < 18 {
			cost = estimate
		}
		assert.NoError(g.t, backend.SettleContext(ctx, key, d, cost-estimate))
		l.admit(i, d, cost)
	default:
		ticket, err := weir.Acquire(ctx, weir.Claim{Backend: backend, Key: key, N: estimate},
			weir.Claim{Backend: g.backends[longPlaces], Key: key, N: 1}, weir.Claim{Backend: g.backends[shortPlaces], Key: key, N: 1})
		if assert.NoError(g.t, err) && ticket.Allowed {
			lasts := time.Duration(random.Int64N(int64(shortHold / 3)))
			l.tickets.Go(func() { g.hold(l, i, ticket, lasts, cost) })
		}
	}
}

// hold keeps a ticket for a while, and ends it at its real cost.
func (g *gateway) hold(l *ledger, i int, ticket *weir.Ticket, lasts time.Duration, cost int64) {
	began := ticket.Decisions()
	time.Sleep(lasts)
	if ticket.Decisions()[2].UnixNano != began[2].UnixNano {
		l.mu.Lock()
		l.renewed++
		l.mu.Unlock()
	}
	if cost < 5 {
		cost = 0
		assert.NoError(g.t, ticket.Cancel())
	} else {
		assert.NoError(g.t, ticket.Settle(0, cost))
		assert.NoError(g.t, ticket.Release())
	}
	l.admit(i, began[0], cost)
}
