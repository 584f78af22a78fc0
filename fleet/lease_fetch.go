package fleet

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/weir/weir"
)

const (
	// maxLeasedKey is the longest key, in bytes, that gets batches. Giving back
	// needs a copy of the key, and this bounds the copies.
	maxLeasedKey = 512
	// maxRefillWaits is how many refills a caller waits for. If other callers use
	// them all up first, it takes its own cost from the backend directly.
	maxRefillWaits = 3
)

// fetch decides a call that needs the backend. It fetches a batch if the key is
// busy enough, and otherwise takes exactly n units.
func (l *Leases) fetch(ctx context.Context, a *account, t *terms, key string, n int64) (d weir.Decision, err error) {
	for i := 0; i < maxRefillWaits && l.worthBatch(a, t, key, n); i++ {
		if err := ctx.Err(); err != nil {
			return weir.Decision{}, err
		}
		select {
		case result := <-l.refills.DoChan(a.key, l.refiller(a, n)):
			err = result.Err
		case <-ctx.Done():
			return weir.Decision{}, ctx.Err()
		}
		if l.decide(&d, a, n) {
			return d, nil
		}
		if err != nil {
			return weir.Decision{}, err
		}
	}
	d, err = l.takeDirect(ctx, a, t, key, n)
	if err != nil || d.Reason != weir.ReasonLimited || a.unspent() == 0 {
		return d, err
	}
	// The backend may have denied the call only because this node holds unspent
	// units. Try to spend those, or else give them back and ask again.
	if l.decide(&d, a, n) {
		return d, nil
	}
	if l.release(ctx, a); ctx.Err() != nil {
		return d, nil
	}
	return l.takeDirect(ctx, a, t, key, n)
}

// worthBatch reports whether to take a batch for a cost of n. If so, a.key is set.
func (l *Leases) worthBatch(a *account, t *terms, key string, n int64) bool {
	if len(key) > maxLeasedKey || l.closed() {
		return false
	}
	now := l.now()
	a.mu.Lock()
	defer a.mu.Unlock()
	if l.batchSize(a, t, n, now) == 0 {
		return false
	}
	if a.key == "" && key != "" {
		a.key = strings.Clone(key)
	}
	return true
}

// batchSize returns the size of batch to take for a cost of n, or 0 for none. The
// caller must hold a.mu.
func (l *Leases) batchSize(a *account, t *terms, n int64, now time.Duration) int64 {
	if a.dropped || a.leasedToOthers(t, now) {
		return 0
	}
	a.recordDemand(0, now, l.horizon())
	return a.demand.size(n, l.config.MaxBatch, now, l.horizon(), t)
}

// takeDirect asks the backend for exactly n units.
func (l *Leases) takeDirect(ctx context.Context, a *account, t *terms, key string, n int64) (weir.Decision, error) {
	take := l.beginTake(a, t, n)
	d, err := l.backend.TakeContext(ctx, key, n)
	if err == nil {
		l.endTake(take, &d)
	}
	return d, err
}

// A directTake is a call to the backend for exactly its cost.
type directTake struct {
	account *account
	terms   *terms
	n       int64
	sent    time.Duration
	changes uint64 // the account's, when it was sent
}

func (l *Leases) beginTake(a *account, t *terms, n int64) directTake {
	sent := l.now()
	a.mu.Lock()
	defer a.mu.Unlock()
	return directTake{a, t, n, sent, a.changes}
}

// endTake updates the account's demand and cached denials from the backend's answer d, and
// makes d count this node's unspent units as available.
func (l *Leases) endTake(take directTake, d *weir.Decision) {
	a, t, n, trip := take.account, take.terms, take.n, roundTrip{take.sent, l.now()}
	a.mu.Lock()
	defer a.mu.Unlock()
	if d.Reason == weir.ReasonImpossible {
		d.Remaining = min(addUnits(a.unspentOn(t), d.Remaining), d.Limit)
		return
	}
	if d.Allowed {
		a.recordDemand(n, trip.received, l.horizon())
		a.noteDirectCharge(n)
		if n > 0 {
			a.demand.observe(d, t, trip)
			a.invalidateDenials()
		}
		d.Remaining = min(addUnits(a.unspentOn(t), d.Remaining), max(d.Limit-n, d.Remaining))
		restateLevel(d, n)
		return
	}
	a.demand.observe(d, t, trip)
	if d.Reason == weir.ReasonBlocked {
		a.stop()
	}
	// Do not cache a rule's denial while this node holds units, since giving them
	// back may let the call pass.
	lasting := d.Reason == weir.ReasonBlocked || d.Reason == weir.ReasonLimited && a.unspent() == 0
	if lasting && take.changes == a.changes {
		c := deniedCost{n: n, decision: *d, received: trip.received, until: trip.sent + min(d.RetryAfter, l.config.Recheck)}
		if now := l.now(); now < c.until && now >= a.demand.at { // the second test fails if the clock has stepped back
			a.denied.Store(a.denied.Load().with(c, t))
		}
	}
}

// refillAhead fetches the next batch before the current one runs out. It ignores
// errors: the caller that finds the batch empty tries again, and gets the error
// then.
func (l *Leases) refillAhead(a *account, n int64) {
	_, _, _ = l.refills.Do(a.key, l.refiller(a, n))
}

func (l *Leases) refiller(a *account, n int64) func() (any, error) {
	return func() (any, error) {
		if !l.beginWork() {
			return nil, nil
		}
		defer l.work.Done()
		return nil, l.refill(a, n)
	}
}

// refill takes a batch for calls that cost n, if one is still needed. A denial is
// not an error. It lowers the recorded Remaining, so a batch of that size is not
// asked for again.
func (l *Leases) refill(a *account, n int64) error {
	// Give back the older batch to make room. If that fails, its units stay
	// charged.
	err := l.giveBack(a, func(i int, b *batch, now time.Duration) bool {
		return !b.live(now) || i == 0 && !a.hasEnough(n, now)
	})
	if errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	t, sent := l.readTerms(), l.now()
	a.mu.Lock()
	units := l.batchSize(a, t, n, sent)
	if units == 0 || a.returning > 0 || a.held[0].Load() != nil || a.hasEnough(n, sent) {
		a.mu.Unlock()
		return nil
	}
	stops, resets := a.stops, a.resets
	a.refilling = true
	a.mu.Unlock()

	ctx, cancel := context.WithTimeout(context.Background(), l.config.Timeout)
	defer cancel()
	d, err := l.backend.TakeContext(ctx, a.key, units)
	trip, after := roundTrip{sent, l.now()}, l.readTerms()

	a.mu.Lock()
	defer a.mu.Unlock()
	a.refilling = false
	if err != nil {
		return fmt.Errorf("fleet: taking a batch: %w", err)
	}
	a.demand.observe(&d, t, trip)
	switch {
	case d.Reason == weir.ReasonBlocked:
		a.stop()
	case d.Allowed && resets == a.resets:
		b := newBatch(d, units, trip, l.config.TTL, after)
		if stops != a.stops || after.id != t.id {
			b.expires.Store(batchStopped)
		}
		a.held[0].Store(a.held[1].Load())
		a.held[1].Store(b)
		a.invalidateDenials()
	}
	return nil
}
