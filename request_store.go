package weir

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/weir/weir/internal/callctx"
	"github.com/weir/weir/internal/replay"
)

// This file does one call on a store that takes them one at a time: a Limiter, or any other
// Backend. For the latter it holds all that stands in for a missing method.

// do answers c as if its Op were op.
func (l *Limiter) do(c *Call, op Op) {
	switch op {
	case OpTake:
		if len(c.request.calls) == 1 && c.Leave == 0 && !(c.Paced && l.ruleSet.Load().needsTurns()) {
			c.Decision = l.Take(c.Key, c.N)
			c.setHeld(c.Decision.Allowed)
		} else {
			l.decideCall(c, take)
		}
	case OpPeek:
		l.decideCall(c, peek)
	case OpRenew:
		c.Err = l.renew(c.Key, &c.Decision, c.N)
	case OpWait:
		if c.Decision, c.Err = l.WaitContext(c.ctx, c.Key, c.N); c.Err == nil {
			l.noteWaited(c)
		}
	default:
		c.Err = doPlainly(c.ctx, c)
	}
}

// noteWaited records that c has been charged at the end of a wait.
func (l *Limiter) noteWaited(c *Call) {
	c.under, c.booked = l.meters(), minTime
	c.setHeld(true)
}

// decideCall decides c on the general path.
func (l *Limiter) decideCall(c *Call, want intent) {
	tx := l.txn(c.Key)
	tx.leave, tx.paced, tx.holder = c.Leave, c.Paced, c.holder
	if c.Decision = tx.decide(c.N, want); want == take {
		c.under, c.booked = tx.meters, tx.bookedUntil()
		c.setHeld(c.Decision.Allowed)
	}
}

// doPlainly answers c by the methods of its Backend.
func doPlainly(ctx context.Context, c *Call) (err error) {
	switch b := c.Backend; c.Op {
	case OpTake:
		c.Decision, err = takePlainly(ctx, c)
	case OpPeek:
		c.Decision, err = peekPlainly(ctx, b, c.Key, addCosts(c.N, c.Leave))
	case OpWait:
		if waiter, ok := b.(Waiter); ok {
			c.Decision, err = waiter.WaitContext(ctx, c.Key, c.N)
		} else {
			c.Decision, err = takePlainly(ctx, c)
		}
	case OpUsage:
		reader, ok := b.(interface {
			UsageContext(context.Context, string) ([]Decision, error)
		})
		if !ok {
			return unsupported(b, "UsageContext")
		}
		c.Usage, err = reader.UsageContext(ctx, c.Key)
	case OpReserve:
		reserver, ok := b.(interface {
			ReserveContext(context.Context, string, int64, time.Duration) (*Reservation, error)
		})
		if !ok {
			return unsupported(b, "ReserveContext")
		}
		c.Reservation, err = reserver.ReserveContext(ctx, c.Key, c.N, c.Duration)
	case OpSettle:
		err = b.SettleContext(ctx, c.Key, c.Decision, c.N)
	case OpRenew:
		err = renewPlainly(ctx, c)
	case OpBlock:
		err = b.BlockContext(ctx, c.Key, c.Duration)
	case OpReset:
		err = b.ResetContext(ctx, c.Key)
	}
	return err
}

// takePlainly is TakeContext with c's Paced and Leave.
func takePlainly(ctx context.Context, c *Call) (Decision, error) {
	b := c.Backend
	if c.Paced && c.N > 0 {
		// Only a Waiter's own queue is sure to pace the call.
		switch waiter, ok := b.(Waiter); {
		case !ok || c.Leave != 0 || !c.request.waiting || !slices.ContainsFunc(b.Rules(), Rule.needsTurns):
		case !c.request.hasQueued(): // a denial sends the caller there, unless it is a fallback's
			d, err := peekPlainly(ctx, b, c.Key, 0)
			if d.Allowed {
				d.Allowed, d.Reason, d.Fallback = false, ReasonLimited, false
			}
			return d, err
		case c.Timeout == 0 && b.Rules()[0].Algorithm != AlgorithmConcurrency:
			return waiter.WaitContext(ctx, c.Key, c.N)
		}
		ctx = callctx.Paced(ctx)
	}
	if c.Leave == 0 {
		return b.TakeContext(ctx, c.Key, c.N)
	}
	if d, err := peekPlainly(ctx, b, c.Key, addCosts(c.N, c.Leave)); err != nil || !d.Allowed || d.Reason != ReasonNone {
		return d, err // with a Reason, it is a denial that shadow mode lets through
	}
	d, err := b.TakeContext(ctx, c.Key, c.N)
	if err == nil && d.Allowed && d.Remaining < c.Leave && d.Limit != Unlimited && d.Reason == ReasonNone {
		giveBack(ctx, b, c.Key, d, c.N) // another call has come between
		d.Allowed, d.Reason, d.Level, d.RetryAfter = false, ReasonLimited, 0, min(d.ResetAfter, retryHint)
	}
	return d, err
}

// hasQueued reports whether one of the request's calls has waited in a queue.
func (r *request) hasQueued() bool {
	return slices.ContainsFunc(r.calls, func(c Call) bool { return c.Op == OpWait })
}

// peekPlainly decides without charging. Without a Peeker it relies on two things: a cost of 0
// writes nothing, and a denial charges nothing. It then cannot predict a full table.
func peekPlainly(ctx context.Context, b Backend, key string, n int64) (Decision, error) {
	if peeker, ok := b.(Peeker); ok {
		return peeker.PeekContext(ctx, key, n)
	}
	d, err := b.TakeContext(ctx, key, 0)
	if err != nil || n == 0 || d.Allowed && n > 0 && n <= d.Remaining {
		return d, err
	}
	if d, err = b.TakeContext(ctx, key, n); err == nil && d.Allowed && d.Reason == ReasonNone {
		giveBack(ctx, b, key, d, n) // units came free between the two calls
		d.Remaining, d.Level = d.Remaining+min(n, d.Limit-d.Remaining), 0
	}
	return d, err
}

// renewPlainly takes c's units again by a Settle, and then releases the old ones. If the
// window changes in between, the new ones are taken for older than they are, and lapse unreleased.
func renewPlainly(ctx context.Context, c *Call) error {
	now, err := c.Backend.TakeContext(ctx, c.Key, 0)
	if err == nil {
		err = c.Backend.SettleContext(ctx, c.Key, c.Decision, c.N)
	}
	if err != nil && !errors.As(err, new(*replay.Pending)) { // which will yet be charged
		return err
	}
	old := c.Decision
	c.Decision.UnixNano = now.UnixNano
	return c.Backend.SettleContext(ctx, c.Key, old, -c.N)
}

// giveBack refunds n units, even if ctx has ended. It leaves a failure for the backend
// to report, since the denial that it follows is right all the same.
func giveBack(ctx context.Context, b Backend, key string, taken Decision, n int64) {
	ctx, cancel := callctx.Detach(ctx, callctx.Timeout)
	defer cancel()
	_ = b.SettleContext(ctx, key, taken, -n)
}
