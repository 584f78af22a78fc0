//go:build unix

package outage

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/internal/program"
)

func init() { logging.Disable() } // go-redis would log each connection that a test breaks

// A setup is a server program and a client library.
type setup struct{ program, client string }

var setups = []setup{
	{"redis-server", "valkey-go"}, {"redis-server", "go-redis"},
	{"valkey-server", "valkey-go"}, {"valkey-server", "go-redis"},
}

func (s setup) String() string { return s.program + "/" + s.client }

// A rig is a server with a relay before it.
type rig struct {
	setup
	t      *testing.T
	server *server
	relay  *relay
}

func newRig(t *testing.T, s setup, seed uint64) *rig {
	r := &rig{setup: s, t: t, server: serve(t, program.Find(t, s.program), "--repl-diskless-sync-delay", "0")}
	r.relay = newRelay(t, r.server.Addr, seed)
	return r
}

// onEverySetup runs test on a rig of each setup. The tests mostly wait, so all run at once,
// whatever -parallel says.
func onEverySetup(t *testing.T, seed uint64, test func(*testing.T, *rig)) {
	var all sync.WaitGroup
	for _, s := range setups {
		all.Go(func() { t.Run(s.String(), func(t *testing.T) { test(t, newRig(t, s, seed)) }) })
	}
	all.Wait()
}

// down begins an outage in which no call reaches the server, and up ends it.
func (r *rig) down() { r.relay.point("") }
func (r *rig) up()   { r.relay.point(r.server.Addr) }

// A stall stops a server for a while, and returns a function that waits until it runs again.
type stall func(*server, time.Duration) (wait func())

func pause(s *server, d time.Duration) func() {
	s.do(fmt.Sprintf("CLIENT PAUSE %d ALL", d.Milliseconds()))
	return func() { s.await("PING", "PONG") }
}

func freeze(s *server, d time.Duration) func() {
	require.NoError(s.t, s.Process.Signal(syscall.SIGSTOP))
	time.AfterFunc(d, func() { _ = s.Process.Signal(syscall.SIGCONT) }) // the test may have ended
	return func() { s.await("PING", "PONG") }
}

// connect returns a limiter on a connection of its own.
func (r *rig) connect(addr, prefix string, rules ...weir.Rule) (l *redislimit.Limiter) {
	c := redislimit.Config{Prefix: prefix, Rules: rules, DisableMigration: true}
	var err error
	if r.client == "go-redis" {
		client := redis.NewClient(&redis.Options{Addr: addr})
		r.t.Cleanup(func() { client.Close() })
		l, err = redislimit.NewGoRedis(client, c)
	} else {
		l, err = redislimit.Dial("redis://"+addr, c)
	}
	require.NoError(r.t, err)
	r.t.Cleanup(func() { l.Close() })
	return l
}

// direct returns a limiter that the relay cannot harm, and relayed one that it can.
func (r *rig) direct(rules ...weir.Rule) *redislimit.Limiter {
	return r.connect(r.server.Addr, "weir", rules...)
}

func (r *rig) relayed(rules ...weir.Rule) *redislimit.Limiter {
	return r.connect(r.relay.addr, "weir", rules...)
}

// A guard counts the drops that it reports.
type guard struct {
	*fleet.Guard
	t     *testing.T
	drops atomic.Int64
}

// patient suits a guard that must not mistake a loaded machine for an outage.
var patient = fleet.GuardConfig{Timeout: 10 * time.Second, ProbeInterval: 100 * time.Millisecond}

func (r *rig) guard(l *redislimit.Limiter, c fleet.GuardConfig) *guard {
	g := &guard{t: r.t}
	c.OnError = func(err error) {
		if errors.Is(err, fleet.ErrDropped) {
			g.drops.Add(1)
		}
	}
	var err error
	g.Guard, err = fleet.NewGuard(l, c)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { assert.NoError(r.t, g.Close()) })
	return g
}

func (g *guard) hasReplayed() bool {
	keys, _, _ := g.Journal()
	return keys == 0
}

// awaitReplay makes no call, so the guard has to find the server by itself.
func (g *guard) awaitReplay() {
	g.t.Helper()
	eventually(g.t, "the journal is empty", g.hasReplayed)
}

func take(t *testing.T, b weir.Backend, key string, n int64) weir.Decision {
	t.Helper()
	d, err := b.TakeContext(t.Context(), key, n)
	require.NoError(t, err)
	return d
}

// passes makes so many calls of one unit, and returns how many passed.
func passes(t *testing.T, b weir.Backend, key string, calls int) (passed int) {
	t.Helper()
	for range calls {
		if take(t, b, key, 1).Allowed {
			passed++
		}
	}
	return passed
}

// usage asks again if a client has to replace its connection first.
func usage(t *testing.T, l *redislimit.Limiter, key string) (each []weir.Decision) {
	t.Helper()
	eventually(t, "the server gives a key's usage", func() bool {
		each, _ = l.UsageContext(t.Context(), key)
		return each != nil
	})
	return each
}

func inUse(d weir.Decision) int64 { return d.Limit - d.Remaining + d.Debt }

// used returns the units that a key has in use under the first rule.
func used(t *testing.T, l *redislimit.Limiter, key string) int64 {
	t.Helper()
	return inUse(usage(t, l, key)[0])
}

// monthly returns a quota in a zone where midnight is hours away, so no test sees it renewed.
func monthly(limit int64) weir.Rule {
	rule := weir.Calendar(limit, weir.Month, time.UTC)
	rule.Zone = farFromMidnight
	return rule
}

var farFromMidnight = [...]string{"UTC+06:00", "UTC-06:00"}[time.Now().UTC().Hour()/12]

// nextEdge returns the start of the first window of that period to begin after t.
func nextEdge(t time.Time, period time.Duration) time.Time {
	return t.Add(period - time.Duration(t.UnixNano())%period)
}
