package fleet

import (
	"context"
	"math/rand/v2"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir"
)

const (
	maxKeptReleases = 1 << 18
	// looksPerProbe is how often in each ProbeInterval a guard with kept releases looks
	// whether the outage has ended. So no call has to look for such releases.
	looksPerProbe = 20
	// releaseSenders is how many kept releases are sent at a time.
	releaseSenders = 64
)

// keptReleases are the releases that were made during an outage, of units that the backend
// gave under a concurrency rule. Unless they are sent later, those units stay out until they
// lapse. None has been sent yet, so none can take effect twice.
type keptReleases struct {
	mu     sync.Mutex
	all    []release // a timer is set whenever there are any
	lapsed time.Time // when the units of all of them will have
	closed bool
}

type release struct {
	guard *Guard
	key   string
	taken weir.Decision
	delta int64
}

// keep keeps a correction for later if it is a release during an outage, and reports whether
// it did.
func (g *Guard) keep(key string, taken *weir.Decision, delta int64) bool {
	if !taken.Concurrent || delta >= 0 || !g.breaker.phase().open() {
		return false
	}
	k, rules := &g.kept, g.Rules()
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.closed || len(k.all) == maxKeptReleases || len(rules) != 1 || rules[0].Algorithm != weir.AlgorithmConcurrency {
		return false
	}
	if lapsed := time.Now().Add(rules[0].Period).Add(rules[0].Period); lapsed.After(k.lapsed) {
		k.lapsed = lapsed
	}
	if k.all = append(k.all, release{g, strings.Clone(key), *taken, delta}); len(k.all) == 1 {
		g.lookLater()
	}
	return true
}

func (f *guardFamily) lookLater() {
	time.AfterFunc(max(f.breaker.interval/looksPerProbe, time.Millisecond), f.look)
}

// look sends the kept releases if the outage has ended. If the node is too idle to notice
// that, it probes the backend.
func (f *guardFamily) look() {
	k := &f.kept
	k.mu.Lock()
	if time.Now().After(k.lapsed) {
		k.all = nil
	}
	all, open := k.all, f.breaker.phase().open()
	if !open {
		k.all = nil
	} else if all != nil {
		f.lookLater()
	}
	k.mu.Unlock()

	if !open {
		sendReleases(all)
	} else if all != nil && f.breaker.isIdle() {
		r := &all[rand.IntN(len(all))] // any one key may be on a server that stays down
		r.guard.isDown(context.Background(), r.key)
	}
}

// sendReleases settles with the guards again, so a new outage keeps those not yet sent.
func sendReleases(all []release) {
	var senders errgroup.Group
	senders.SetLimit(releaseSenders)
	for _, r := range all {
		senders.Go(func() error { return r.guard.SettleContext(context.Background(), r.key, r.taken, r.delta) })
	}
	_ = senders.Wait() // OnError has been told of each failure
}

func (k *keptReleases) close() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.closed, k.all = true, nil
}
