package fleet

import (
	"context"
	"hash/maphash"
	"math"

	"github.com/weir/weir"
)

// This file is what Leases do with each operation, apart from a lone TakeContext.

// batches stands in for the store of a claim that a batch may pay. It has the methods of
// Leases, but is no wrapper, so a request charges and refunds it like any plain backend.
type batches struct {
	weir.Backend
	weir.Peeker
}

// intercept is l's [weir.Interceptor].
func (l *Leases) intercept(ctx context.Context, c *weir.Call) {
	switch c.Op {
	case weir.OpTake:
		l.take(ctx, c)
	case weir.OpWait, weir.OpReserve:
		l.passOn(ctx, c)
	case weir.OpPeek:
		l.peek(ctx, c)
	case weir.OpUsage:
		l.usage(ctx, c)
	case weir.OpSettle:
		l.settle(ctx, c)
	case weir.OpRenew:
		c.Next(ctx)
	case weir.OpBlock:
		l.block(ctx, c)
	case weir.OpReset:
		l.reset(ctx, c)
	}
}

// take has a claim on a busy key paid from its batches. One on a quiet key goes on to the
// store, to be decided together with the other claims there.
func (l *Leases) take(ctx context.Context, c *weir.Call) {
	t, n := l.readTerms(), c.N
	a := l.openAccount(c.Key, t)
	switch {
	case a == nil || c.Leave > 0 || c.Paced && t.leaky:
		l.passOn(ctx, c)
	case a.unspent() > 0 || l.worthBatch(a, t, c.Key, n):
		c.Backend = l.batches
		c.Next(ctx)
	case !a.denied.Load().lookup(&c.Decision, t, n, l.now()):
		take := l.beginTake(a, t, n)
		c.Next(ctx)
		// A denial is of this cost only if no other claim on the key was added to it.
		if c.Err == nil && (c.Passed || !c.Decision.Allowed && c.N == n && c.Leave == 0) {
			l.endTake(take, &c.Decision)
		}
	}
}

// passOn hands on a take, a wait or a reservation that no batch can pay.
func (l *Leases) passOn(ctx context.Context, c *weir.Call) {
	op, tag, n := c.Op, maphash.String(l.seed, c.Key), c.N
	if a := l.table.find(tag); a != nil && a.unspent() > 0 && (c.Leave == 0 || c.Paced && l.current.Load().leaky) {
		l.release(ctx, a) // the caller's turn would come after those units
	}
	c.Next(ctx)
	switch r := c.Reservation; {
	case c.Passed:
		l.noteChange(tag, n)
	case op == weir.OpWait: // it may have caused denials while it lasted
		l.noteChange(tag, 0)
	case r != nil && r.OK():
		l.noteChange(tag, n)
		c.Reservation = weir.NewReservation(r.Delay(), func(ctx context.Context) error {
			defer l.noteChange(tag, 0)
			return r.CancelContext(ctx)
		})
	}
}

// noteChange records that a key's usage at the backend has changed, by a charge of n if that
// is not 0.
func (l *Leases) noteChange(tag uint64, n int64) {
	if a := l.table.find(tag); a != nil {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.invalidateDenials()
		a.noteDirectCharge(n)
	}
}

// peek answers as a take would, without charging or fetching anything.
func (l *Leases) peek(ctx context.Context, c *weir.Call) {
	a, t, now := l.account(c.Key), l.readTerms(), l.now()
	if a == nil {
		c.Next(ctx)
		return
	}
	if c.N >= 0 && (a.foretell(&c.Decision, t, c.N, now) || a.denied.Load().lookup(&c.Decision, t, c.N, now)) {
		return
	}
	unspent := a.unspentOn(t)
	if c.N > 0 && c.N <= t.capacity {
		c.N = max(c.N-unspent, 0) // a take would give those back if it had to
	}
	c.Next(ctx)
	countAsAvailable(&c.Decision, unspent)
}

func (l *Leases) usage(ctx context.Context, c *weir.Call) {
	a := l.account(c.Key)
	if c.Next(ctx); a != nil {
		unspent := a.unspentOn(l.readTerms())
		for i := range c.Usage {
			countAsAvailable(&c.Usage[i], unspent)
		}
	}
}

// countAsAvailable restates the backend's answer d without this node's unspent units.
func countAsAvailable(d *weir.Decision, unspent int64) {
	repaid := min(d.Debt, unspent)
	d.Debt, d.Remaining = d.Debt-repaid, min(addUnits(unspent-repaid, d.Remaining), d.Limit)
}

// settle makes a correction in a batch if one can take it, and otherwise at the backend.
func (l *Leases) settle(ctx context.Context, c *weir.Call) {
	key, delta := c.Key, c.N
	if a := l.account(key); a != nil && a.denied.Load() == nil && l.settleInBatch(a, &c.Decision, delta) {
		return
	}
	c.Next(ctx)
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
}

// settleInBatch applies a correction to a batch, and reports whether it could.
func (l *Leases) settleInBatch(a *account, taken *weir.Decision, delta int64) bool {
	now := l.now()
	t := l.recentTerms(now)
	if delta > 0 {
		for i := range a.held { // a Guard's fallback may have counted nothing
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

func (l *Leases) block(ctx context.Context, c *weir.Call) {
	key, blocks := c.Key, c.Duration > 0
	c.Next(ctx)
	if a := l.account(key); a != nil { // a call that failed may still have taken effect
		a.mu.Lock()
		a.invalidateDenials()
		if blocks {
			a.stop()
		}
		a.mu.Unlock()
		if blocks && a.unspent() > 0 {
			l.release(ctx, a)
		}
	}
}

func (l *Leases) reset(ctx context.Context, c *weir.Call) {
	key := c.Key
	c.Next(ctx)
	if a := l.account(key); a != nil {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.invalidateDenials()
		if c.Err == nil {
			// Discard the batches. The reset erased their charges, so giving
			// their units back would refund charges made after it.
			a.resets++
			a.seal(nil, 0)
			a.seal(nil, 1)
		}
		a.stop()
	}
}
