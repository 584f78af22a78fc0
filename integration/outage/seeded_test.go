//go:build unix

package outage

import (
	"context"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/internal/program"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed of TestSeededFaults")
	seeds     = flag.Uint64("seeds", 1, "how many seeds TestSeededFaults runs")
)

const (
	warmUp    = 400 * time.Millisecond
	troubleAt = 1100 * time.Millisecond // before the edge of a short hold's window
	troubled  = 1300 * time.Millisecond
	// settling is how long a key may stay wrong once the journals are empty. Leases still give
	// back, and a limiter still undoes the takes that were given up.
	settling = 10 * time.Second
)

// TestSeededFaults has a round for each fault, with keys of its own. A seed chooses the order
// of the faults, the calls and the messages that come to harm, but not how they interleave.
func TestSeededFaults(t *testing.T) {
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			onEverySetup(t, seed, func(_ *testing.T, r *rig) { newTrial(r, seed).run() })
		})
	}
}

// A trial is one seed on one rig.
type trial struct {
	*rig
	random   *rand.Rand
	gateways []*gateway
	replica  *server
	judges   map[string]*redislimit.Limiter // by prefix; they bypass the relay

	unreplicated map[string]bool // the stored names that lost writes in the failover
	timely       int             // rounds whose short places were seen before any could lapse
}

func newTrial(r *rig, seed uint64) *trial {
	tr := &trial{rig: r, random: rand.New(rand.NewPCG(seed, 1)), judges: r.siblings(r.server.Addr), unreplicated: map[string]bool{}}
	tr.replica = serve(r.t, program.Find(r.t, r.program), "--replicaof", "127.0.0.1", r.server.port)
	tr.replica.await("INFO replication", "master_link_status:up")
	for node := 1; node <= gateways; node++ {
		tr.gateways = append(tr.gateways, newGateway(r, node, node == gateways))
	}
	return tr
}

func (tr *trial) run() {
	troubles := map[string]func(){
		"cut":      func() { tr.spoil(cut, 8) },
		"drop":     func() { tr.spoil(drop, 20) },
		"delay":    func() { tr.spoil(delay, 10) },
		"pause":    func() { pause(tr.server, troubled)() },
		"freeze":   func() { freeze(tr.server, troubled)() },
		"failover": tr.failOver,
	}
	names := slices.Sorted(maps.Keys(troubles))
	tr.random.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })
	var ledgers []*ledger
	for _, name := range names {
		ledgers = append(ledgers, tr.round(name, troubles[name]))
	}

	for _, g := range tr.gateways {
		for _, leases := range g.leases {
			assert.NoError(tr.t, leases.Close())
		}
		for _, guard := range g.guards {
			assert.NoError(tr.t, guard.Close())
			assert.Zero(tr.t, guard.drops.Load(), "drops")
		}
	}
	renewed := 0
	for _, l := range ledgers {
		var a audit
		assert.Empty(tr.t, until(time.Now().Add(settling), func() []string { a = tr.audit(l); return a.wrong }), l.name)
		tr.t.Logf("%-8s admitted %4d, %4d by the fallback; %d of %d keys had to be exact; excused %d lost answers, which charged %d of their %d units, and %d unreplicated records",
			l.name, l.admitted, l.fallbacks, a.exact, roundKeys, a.lostTakes, a.excess, a.lostUnits, a.unreplicated)
		assert.Positive(tr.t, l.fallbacks, "%s: calls that the fallback admitted", l.name)
		assert.Greater(tr.t, a.exact, roundKeys/2, "%s: keys that had to be exact", l.name)
		renewed += l.renewed
	}
	tr.t.Logf("%d tickets were renewed; short places were seen in time in %d rounds", renewed, tr.timely)
	assert.Positive(tr.t, renewed, "tickets renewed")
	assert.Positive(tr.t, tr.timely, "rounds whose short places were seen in time")
}

// round makes calls while there is trouble, and checks what would not last until the trial ends.
// The trouble spans the edge of a short hold's window, where renewals move their units.
func (tr *trial) round(name string, trouble func()) *ledger {
	l := &ledger{name: name}
	edge := nextEdge(time.Now().Add(troubleAt), shortHold)
	time.Sleep(time.Until(edge.Add(-troubleAt - warmUp)))
	take(tr.t, tr.judges[shortPlaces], name, 1) // It is never released, so it shows when a leak would lapse.

	ctx, cancel := context.WithCancel(tr.t.Context())
	var load sync.WaitGroup
	stop := func() { cancel(); load.Wait(); l.tickets.Wait() }
	defer stop()
	for _, g := range tr.gateways {
		for range callers {
			random := rand.New(rand.NewPCG(tr.random.Uint64(), 0))
			load.Go(func() {
				for ; ctx.Err() == nil; time.Sleep(15 * time.Millisecond) {
					g.call(random, l)
				}
			})
		}
	}
	time.Sleep(warmUp)
	trouble()

	// The server's own level and the nodes' replayed ones are each at most a burst.
	var debt int64
	mended := time.Now()
	eventually(tr.t, name+": the journals are empty", func() bool {
		debt = max(debt, usage(tr.t, tr.judges[bucket], name)[0].Debt)
		if time.Since(mended) < warmUp {
			return false
		}
		cancel()
		return tr.isQuiet()
	})
	assert.LessOrEqual(tr.t, debt, int64(burst), "%s: the bucket's debt", name)
	stop()
	eventually(tr.t, name+": the journals are empty again", tr.isQuiet)

	if lapse := edge.Add(shortHold); time.Until(lapse) > time.Second {
		assert.Empty(tr.t, until(lapse.Add(-300*time.Millisecond), func() []string { return tr.placesOut(l, shortPlaces) }), name)
		tr.timely += int(used(tr.t, tr.judges[shortPlaces], name))
	}
	return l
}

func (tr *trial) isQuiet() bool {
	return tr.relay.inFlight.Load() == 0 && !slices.ContainsFunc(tr.gateways, func(g *gateway) bool {
		return slices.ContainsFunc(g.guards, func(g *guard) bool { return !g.hasReplayed() })
	})
}

// spoil goes on until both a request and a reply have come to harm.
func (tr *trial) spoil(h harm, oneIn int) {
	eventually(tr.t, "the relay has harmed requests and replies", func() bool {
		tr.relay.spoil(h, oneIn)
		defer tr.relay.mend()
		time.Sleep(troubled)
		requests, replies := tr.relay.harmed(h)
		return requests > 0 && replies > 0
	})
}

// failOver promotes the replica a moment before the primary is lost, and notes which records
// differ between the two.
func (tr *trial) failOver() {
	over := time.After(troubled)
	written := tr.server.offset()
	eventually(tr.t, "the replica has caught up", func() bool { return tr.replica.offset() >= written })
	tr.replica.do("REPLICAOF NO ONE")
	eventually(tr.t, "the primary has a write of its own", func() bool { return tr.server.offset() > tr.replica.offset() })
	tr.down()
	eventually(tr.t, "the primary is idle", func() bool { return tr.relay.inFlight.Load() == 0 })
	had, has := tr.contents(tr.server), tr.contents(tr.replica)
	for _, names := range []map[string]map[string]string{had, has} {
		for name := range names {
			if !maps.Equal(had[name], has[name]) {
				tr.unreplicated[untagged(name)] = true
			}
		}
	}
	tr.server.Stop()
	tr.server, tr.judges = tr.replica, tr.siblings(tr.replica.Addr)
	<-over
	tr.up()
}

// contents returns the fields of every hash on a server.
func (tr *trial) contents(s *server) map[string]map[string]string {
	client, ctx := redis.NewClient(&redis.Options{Addr: s.Addr, ReadTimeout: patience}), tr.t.Context()
	defer client.Close()
	names, err := client.Keys(ctx, "*").Result()
	require.NoError(tr.t, err)
	pipe, replies := client.Pipeline(), map[string]*redis.MapStringStringCmd{}
	for _, name := range names {
		replies[name] = pipe.HGetAll(ctx, name)
	}
	_, err = pipe.Exec(ctx)
	require.NoError(tr.t, err)
	all := map[string]map[string]string{}
	for name, reply := range replies {
		all[name] = reply.Val()
	}
	return all
}

// An audit compares a ledger with the server.
type audit struct {
	wrong             []string
	exact             int // keys with no excuse
	lostTakes         int
	lostUnits, excess int64 // what those takes could have charged, and what they did
	unreplicated      int
}

func (tr *trial) audit(l *ledger) audit {
	a := audit{wrong: tr.placesOut(l, longPlaces)}
	for i, d := range tr.survey(l, quota) {
		key := l.key(i)
		for _, prefix := range []string{quota, longPlaces, shortPlaces} {
			if tr.unreplicated[storedName(prefix, key)] {
				a.unreplicated++
			}
		}
		if tr.unreplicated[storedName(quota, key)] {
			continue
		}
		takes, units := tr.relay.lost(storedName(quota, key))
		excess := inUse(d) - l.cost[i]
		if takes == 0 {
			a.exact++
		}
		a.lostTakes, a.lostUnits, a.excess = a.lostTakes+takes, a.lostUnits+units, a.excess+excess
		if excess < 0 || excess > units {
			a.wrong = append(a.wrong, fmt.Sprintf("%s holds %d for a cost of %d, with %d excused;", key, inUse(d), l.cost[i], units))
		}
		if blocked := d.Reason == weir.ReasonBlocked; blocked != l.blocked[i] {
			a.wrong = append(a.wrong, fmt.Sprintf("%s has blocked = %v;", key, blocked))
		}
	}
	return a
}

func (tr *trial) placesOut(l *ledger, prefix string) (wrong []string) {
	for i, d := range tr.survey(l, prefix) {
		if inUse(d) != 0 && !tr.unreplicated[storedName(prefix, l.key(i))] {
			wrong = append(wrong, fmt.Sprintf("%s has %d %s places out;", l.key(i), inUse(d), prefix))
		}
	}
	return wrong
}

// survey returns the usage of each of a round's keys, under a limiter's first rule.
func (tr *trial) survey(l *ledger, prefix string) (all [roundKeys]weir.Decision) {
	var asking sync.WaitGroup
	for i := range all {
		asking.Go(func() { all[i] = usage(tr.t, tr.judges[prefix], l.key(i))[0] })
	}
	asking.Wait()
	return all
}

// until repeats check until it finds nothing wrong or the deadline is past, and returns its last findings.
func until(deadline time.Time, check func() []string) []string {
	for ; ; time.Sleep(200 * time.Millisecond) {
		if wrong := check(); len(wrong) == 0 || time.Now().After(deadline) {
			return wrong
		}
	}
}
