package fleet

import (
	"context"
	"fmt"
	"hash/maphash"
	"math"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/typednil"
)

// Leases is a [weir.Backend] that saves calls to the backend it wraps. It takes a
// busy key's units in batches and spends them in memory, and it caches denials.
// For a quiet key, or one with little left, each call takes exactly its cost from
// the backend, as does every call under a concurrency rule. The package comment says
// how exact the result is. It is safe for concurrent use.
type Leases struct {
	backend  weir.Backend
	current  atomic.Pointer[terms]
	termsDue atomic.Int64 // when a plan next reads its backend's rules
	isPlan   bool
	*leaseFamily
}

// A leaseFamily is what Leases share with their plans.
type leaseFamily struct {
	config LeaseConfig
	start  time.Time
	seed   maphash.Seed
	table  accountTable
	swept  uint64 // the id of the parent's terms at the last sweep

	refills singleflight.Group
	closing chan struct{} // closed while holding closeMu
	closeMu sync.Mutex    // orders work.Add before work.Wait
	work    sync.WaitGroup
	close   func() error
}

// NewLeases wraps a backend. Call [Leases.Close] when done with it.
func NewLeases(backend weir.Backend, config LeaseConfig) (*Leases, error) {
	if what := typednil.Describe(reflect.ValueOf(backend)); what != "" {
		return nil, fmt.Errorf("fleet: the backend is %s; give NewLeases the one that the nodes share", what)
	}
	config, err := config.resolved()
	if err != nil {
		return nil, err
	}
	l := &Leases{backend: backend, leaseFamily: &leaseFamily{
		config: config, start: time.Now(), seed: maphash.MakeSeed(), closing: make(chan struct{}),
	}}
	if config.Clock != nil {
		l.start = config.Clock.Now()
	}
	t := l.readTerms()
	for i, r := range t.rules {
		if !leasable(r.Algorithm) && r.Algorithm != weir.AlgorithmConcurrency {
			return nil, fmt.Errorf("fleet: rule %d has the algorithm %v, which Leases does not support; use the backend without Leases", i+1, r.Algorithm)
		}
	}
	l.swept = t.id
	l.table.init(config.MaxKeys)
	l.close = sync.OnceValue(l.shutDown)
	first := l.nextSweep()
	l.work.Go(func() { l.sweepUntilClosed(first) })
	return l, nil
}

// WithRules returns the *Leases of a plan of l's backend, as made by [weir.WithRules].
// The two have one table and one sweeper, so a Block or Reset through either holds for
// both at once. A batch or a denial answers only calls under the rules that it was got
// under, and a key has those of one set of rules at a time. A plan needs no Close.
func (l *Leases) WithRules(rules ...weir.Rule) (weir.Backend, error) {
	backend, err := weir.WithRules(l.backend, rules...)
	if err != nil {
		return nil, err
	}
	plan := &Leases{backend: backend, isPlan: true, leaseFamily: l.leaseFamily}
	plan.readTerms()
	return plan, nil
}

// Unwrap returns the backend.
func (l *Leases) Unwrap() weir.Backend { return l.backend }

// Rules returns the backend's rules.
func (l *Leases) Rules() []weir.Rule { return l.backend.Rules() }

// Close waits for refills under way, gives back every unspent unit and ends
// its goroutines. It leaves the backend open, and later calls go straight to
// it. An error means that some units stay charged. It may be called twice.
// On a plan it does nothing.
func (l *Leases) Close() error {
	if l.isPlan {
		return nil
	}
	return l.close()
}

// TakeContext charges n units to key. If a batch covers them, or the cost is
// known to be denied, it takes no lock, allocates nothing and ignores ctx. The
// exception is one call in each batch, which starts a goroutine to fetch the
// next. A plan also reads its backend's rules four times in each TTL.
//
// Remaining counts this node's unspent units as available, and other nodes' as
// used. It does not reflect what other nodes have taken since this node last
// heard from the backend.
func (l *Leases) TakeContext(ctx context.Context, key string, n int64) (d weir.Decision, err error) {
	tag := maphash.String(l.seed, key)
	a := l.table.find(tag)
	if a != nil && n >= 0 && l.decide(&d, a, n) {
		return d, nil
	}
	t := l.readTerms()
	if a == nil && !t.concurrent && !l.closed() {
		a = l.table.open(tag, l.now())
	}
	if a == nil || t.concurrent {
		return l.backend.TakeContext(ctx, key, n)
	}
	return l.fetch(ctx, a, t, key, n)
}

// decide tries to answer from a batch or a cached denial. It reports whether it
// set d.
func (l *Leases) decide(d *weir.Decision, a *account, n int64) bool {
	now := l.now()
	t := l.recentTerms(now)
	if b, left := l.spend(a, t, n, now); b != nil {
		a.describe(d, b, left, now)
		restateLevel(d, n)
		return true
	}
	ds := a.denied.Load()
	return ds != nil && ds.terms == t.id && ds.lookup(d, n, now)
}

// spend takes n units from the oldest batch on those terms that has them, if any does.
func (l *Leases) spend(a *account, t *terms, n int64, now time.Duration) (b *batch, left int64) {
	for i := range a.held {
		if b = a.held[i].Load(); !b.serves(t, now) {
			continue
		}
		left, ok := b.spend(n)
		if !ok {
			continue
		}
		if b.low(left) && n > 0 && !b.renewed.Load() && b.renewed.CompareAndSwap(false, true) {
			go l.refillAhead(a, n)
		}
		return b, left
	}
	return nil, 0
}

// SettleContext corrects an allowed call by delta units: in a batch if one can
// take the correction, and otherwise at the backend.
func (l *Leases) SettleContext(ctx context.Context, key string, taken weir.Decision, delta int64) error {
	if !taken.Allowed || delta == 0 {
		return nil
	}
	if a := l.account(key); a != nil && a.denied.Load() == nil && l.settle(a, &taken, delta) {
		return nil
	}
	err := l.backend.SettleContext(ctx, key, taken, delta)
	if a := l.account(key); a != nil {
		now := l.now()
		a.mu.Lock()
		defer a.mu.Unlock()
		a.invalidateDenials()
		if delta > 0 {
			a.noteDirectCharge(delta)
			a.recordDemand(min(delta, max(a.demand.remaining, 0)), now, l.horizon())
			a.demand.remaining = max(max(a.demand.remaining, 0)-delta, 0)
		}
	}
	return err
}

// settle applies a correction to a batch, and reports whether it could.
func (l *Leases) settle(a *account, taken *weir.Decision, delta int64) bool {
	now := l.now()
	t := l.recentTerms(now)
	if delta > 0 {
		for i := range a.held { // a Guard's fallback and its backend keep separate counts
			if b := a.held[i].Load(); b != nil && b.taken.Fallback != taken.Fallback {
				return false
			}
		}
		b, _ := l.spend(a, t, delta, now)
		return b != nil
	}
	for i := range a.held {
		if b := a.held[i].Load(); b.serves(t, now) && b.sameWindow(taken) && b.refund(-max(delta, -math.MaxInt64)) {
			return true
		}
	}
	return false
}

// BlockContext blocks key at the backend, or lifts its block. That holds on
// this node at once, and on others when their batches or denials end.
func (l *Leases) BlockContext(ctx context.Context, key string, d time.Duration) error {
	err := l.backend.BlockContext(ctx, key, d)
	if a := l.account(key); a != nil { // a call that failed may still have taken effect
		a.mu.Lock()
		a.invalidateDenials()
		if d > 0 {
			a.stop()
		}
		a.mu.Unlock()
		if d > 0 && a.unspent() > 0 {
			l.release(ctx, a)
		}
	}
	return err
}

// ResetContext forgets key, at the backend and on this node. Other nodes keep
// their batches and denials until those end.
func (l *Leases) ResetContext(ctx context.Context, key string) error {
	err := l.backend.ResetContext(ctx, key)
	if a := l.account(key); a != nil {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.invalidateDenials()
		if err == nil {
			// Discard the batches. The reset erased their charges, so giving
			// their units back would refund charges made after it.
			a.resets++
			a.seal(nil, 0)
			a.seal(nil, 1)
		}
		a.stop()
	}
	return err
}

func (l *Leases) account(key string) *account { return l.table.find(maphash.String(l.seed, key)) }

// horizon returns how long a batch is sized to last.
func (l *Leases) horizon() time.Duration { return l.config.TTL / 2 }

func (l *Leases) sweepInterval() time.Duration { return l.config.TTL / 4 }

// now returns the time since NewLeases.
func (l *Leases) now() time.Duration {
	if l.config.Clock == nil {
		return time.Since(l.start)
	}
	return l.config.Clock.Now().Sub(l.start)
}
