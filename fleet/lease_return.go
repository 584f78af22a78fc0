package fleet

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// maxReturns is how many keys a sweep gives back concurrently.
const maxReturns = 16

// giveBack seals the batches selected by which, and returns their unspent units
// to the backend. It never retries: only the backend can do that without
// refunding twice.
func (l *Leases) giveBack(a *account, which func(i int, b *batch, now time.Duration) bool) error {
	now := l.now()
	a.mu.Lock()
	defer a.mu.Unlock()
	a.recordDemand(0, now, l.horizon())
	var rest []leftover
	for i := range a.held {
		if b := a.held[i].Load(); b != nil && which(i, b, now) {
			rest = a.seal(rest, i)
		}
	}
	if len(rest) == 0 {
		return nil
	}
	a.returning++
	kept := a.held[1].Load()
	a.mu.Unlock()

	ctx, cancel := context.WithTimeout(context.Background(), l.config.Timeout)
	defer cancel()
	var failed error
	for _, r := range rest {
		if err := r.batch.terms.backend.SettleContext(ctx, a.key, r.batch.forReturn(now), -r.units); err != nil {
			failed = fmt.Errorf("fleet: giving back %d units: %w", r.units, err)
		} else if kept != nil && now < r.batch.sent+r.batch.window {
			kept.backendLeft.Add(r.units)
		}
	}

	a.mu.Lock()
	a.returning--
	a.invalidateDenials()
	return failed
}

func everyBatch(int, *batch, time.Duration) bool           { return true }
func expiredBatch(_ int, b *batch, now time.Duration) bool { return !b.live(now) }

// release gives back all of a key's units. If ctx ends first it returns, and the
// work continues in the background.
func (l *Leases) release(ctx context.Context, a *account) {
	if !l.beginWork() {
		return
	}
	done := make(chan struct{})
	go func() {
		defer l.work.Done()
		defer close(done)
		_ = l.giveBack(a, everyBatch) // on failure the units stay charged, which cannot over-admit
	}()
	select {
	case <-done:
	case <-ctx.Done():
	}
}

// beginWork adds one to l.work and returns true, unless Close has been called.
func (l *Leases) beginWork() bool {
	l.closeMu.Lock()
	defer l.closeMu.Unlock()
	if l.closed() {
		return false
	}
	l.work.Add(1)
	return true
}

func (l *Leases) closed() bool {
	select {
	case <-l.closing:
		return true
	default:
		return false
	}
}

func (l *Leases) shutDown() error {
	l.closeMu.Lock()
	close(l.closing)
	l.closeMu.Unlock()
	l.work.Wait()
	err := l.sweep(true)
	for i, a := range l.table.all {
		a.mu.Lock()
		a.seal(nil, 0)
		a.seal(nil, 1)
		a.mu.Unlock()
		l.table.drop(i, a)
	}
	return err
}

func (l *Leases) nextSweep() <-chan time.Time {
	if fake, ok := l.config.Clock.(interface {
		After(time.Duration) <-chan time.Time
	}); ok {
		return fake.After(l.sweepInterval())
	}
	return time.After(l.sweepInterval())
}

func (l *Leases) sweepUntilClosed(due <-chan time.Time) {
	for {
		select {
		case <-due:
			due = l.nextSweep()
			_ = l.sweep(false) // on failure the units stay charged, which cannot over-admit
		case <-l.closing:
			return
		}
	}
}

// sweep gives back the expired batches, or every batch if all is set, and drops
// idle accounts. If the rules have changed, it stops every batch and drops every
// cached denial. After one backend call times out it gives back no more, so that
// it does not wait out a timeout for each key.
func (l *Leases) sweep(all bool) error {
	id := l.readTerms().id
	newRules := id != l.swept
	l.swept = id
	which := expiredBatch
	if all {
		which = everyBatch
	}
	var returns errgroup.Group
	var stalled atomic.Bool
	returns.SetLimit(maxReturns)
	now := l.now()
	for i, a := range l.table.all {
		a.mu.Lock()
		if newRules {
			a.invalidateDenials()
			a.stop()
		}
		due := a.expired(now) || all && a.holdsUnits()
		idle := now-a.demand.at > l.config.TTL && !a.denied.Load().live(now)
		a.mu.Unlock()
		if due {
			returns.Go(func() error {
				if stalled.Load() {
					return nil
				}
				err := l.giveBack(a, which)
				if errors.Is(err, context.DeadlineExceeded) {
					stalled.Store(true)
				}
				return err
			})
		} else if idle {
			l.table.drop(i, a)
		}
	}
	return returns.Wait()
}
