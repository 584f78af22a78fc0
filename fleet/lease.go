package fleet

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/callctx"
)

// Leases is a [weir.Backend] that saves calls to the backend it wraps. It takes a
// busy key's units in batches and spends them in memory, and it caches denials.
// For a quiet key, or one with little left, each call takes exactly its cost from
// the backend, as does every call under a concurrency rule. The package comment says
// how exact the result is. It can do all that the backend can, and is safe for concurrent use.
//
// Only the backend can keep a queue or a reserve, so these go to it too: a reservation, a wait
// that was denied or is under a leaky bucket, and a claim with Leave.
//
// A block or a reset holds on this node at once, and on others when their batches or denials end.
//
// A limit of 64 or less is never leased, nor is a key of over 512 bytes. Memory is 8 bytes
// for each of MaxKeys, about 150 for a tracked key, and under 2 KB for one with batches and
// denials. To make room, a quiet key is dropped first, then a denied one, and never one
// with a batch.
type Leases struct {
	*weir.Wrapper
	backend  weir.Backend
	batches  *batches
	current  atomic.Pointer[terms]
	termsDue atomic.Int64 // when a plan next reads its backend's rules
	isPlan   bool
	*leaseFamily
}

func newLeases(backend weir.Backend, isPlan bool, f *leaseFamily) *Leases {
	l := &Leases{backend: backend, isPlan: isPlan, leaseFamily: f}
	l.Wrapper, l.batches = weir.Wrap(backend, l.intercept), &batches{l, l}
	l.Adopt(l)
	l.readTerms()
	return l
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
	if backend == nil || backend == (*weir.Limiter)(nil) {
		return nil, errors.New("fleet: the backend is nil; give NewLeases the one that the nodes share")
	}
	config, err := config.resolved()
	if err != nil {
		return nil, err
	}
	l := newLeases(backend, false, &leaseFamily{
		config: config, start: time.Now(), seed: maphash.MakeSeed(), closing: make(chan struct{}),
	})
	if config.Clock != nil {
		l.start = config.Clock.Now()
	}
	t := l.current.Load()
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
// both at once. Only plans with identical rules share a batch or a denial. A key has those
// of one plan at a time, so one that keeps changing plans saves few calls. A plan needs no Close.
func (l *Leases) WithRules(rules ...weir.Rule) (weir.Backend, error) {
	backend, err := weir.WithRules(l.backend, rules...)
	if err != nil {
		return nil, err
	}
	return newLeases(backend, true, l.leaseFamily), nil
}

// SetRules changes the backend's rules. Batches and denials from the old rules are
// not used again. A change made to the backend itself is noticed within a quarter of the TTL.
func (l *Leases) SetRules(rules ...weir.Rule) error {
	was := l.current.Load()
	err := l.Wrapper.SetRules(rules...)
	if l.readTerms().id != was.id && !l.isPlan { // its plans may have changed too, and do not know yet
		for _, a := range l.table.all {
			a.mu.Lock()
			a.invalidateDenials()
			a.stop()
			a.mu.Unlock()
		}
	}
	return err
}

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
	if l.current.Load().leaky && callctx.IsPaced(ctx) {
		return l.Wrapper.TakeContext(ctx, key, n)
	}
	if a := l.account(key); a != nil && n >= 0 && l.decide(&d, a, n) {
		return d, nil
	}
	t := l.readTerms()
	a := l.openAccount(key, t)
	if a == nil {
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
	return a.denied.Load().lookup(d, t, n, now)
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

func (l *Leases) account(key string) *account { return l.table.find(maphash.String(l.seed, key)) }

// openAccount finds or adds the account of key. It returns nil if calls on those terms are to
// go straight to the backend.
func (l *Leases) openAccount(key string, t *terms) *account {
	if t.concurrent {
		return nil
	}
	a := l.account(key)
	if a == nil && !l.closed() {
		a = l.table.open(maphash.String(l.seed, key), l.now())
	}
	return a
}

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
