package fleet

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/callctx"
	"github.com/weir/weir/internal/replay"
)

// This file is what a Guard does with each operation.

// requeuePause is how long a waiter whose queue has failed sleeps before it tries again. It
// keeps the waiter from spinning if the backend fails only its waits.
const requeuePause = 10 * time.Millisecond

// intercept is g's [weir.Interceptor].
func (g *Guard) intercept(ctx context.Context, c *weir.Call) {
	switch c.Op {
	case weir.OpTake, weir.OpPeek, weir.OpUsage, weir.OpReserve:
		g.decide(ctx, c)
	case weir.OpWait:
		g.wait(ctx, c)
	default:
		g.correct(ctx, c)
	}
}

// admit reports whether a call on key may go to the backend now. Before that it sends what the
// journal has for the key. If isPrecious, it also checks a backend that has been failing.
func (g *Guard) admit(ctx context.Context, key string, isPrecious bool) (_ breakerPhase, ok bool) {
	phase, ok := g.breaker.admit()
	var err error
	switch {
	case !ok:
	case g.journal.has(key):
		bounded, cancel := context.WithTimeout(ctx, flushPatience*g.timeout)
		defer cancel()
		if err = g.catchUp(bounded, key); err != nil && bounded.Err() != nil {
			return phase, false // no call has failed; there are only many to make
		}
	case isPrecious && !g.breaker.isHealthy():
		err = g.peek(ctx, g.backend, key)
	}
	if err != nil {
		_, _ = g.report(ctx, phase, err)
	}
	return phase, ok && err == nil
}

// next hands c on with the Timeout, unless it has a shorter one, and returns its error.
func (g *Guard) next(ctx context.Context, c *weir.Call) error {
	if c.Timeout <= 0 || g.timeout < c.Timeout {
		c.Timeout = g.timeout
	}
	g.fallback.ask(ctx, c)
	return c.Err
}

// decide has the backend answer c, or else the fallback.
func (g *Guard) decide(ctx context.Context, c *weir.Call) {
	if err := ctx.Err(); err != nil && !c.Paced { // a wait is refused further in, with a WaitError
		c.Err = err
		return
	}
	key := c.Key
	phase, ok := g.admit(ctx, key, false)
	if !ok {
		g.fallBack(ctx, c)
		return
	}
	c.Fallback = g.fallback
	err := g.next(ctx, c)
	if c.Skipped {
		return
	}
	if isRefusal(err) { // which hides the backend's error, if there was one
		if c.Decision.Fallback {
			g.breaker.failed(phase)
		} else {
			g.breaker.succeeded(phase)
		}
		return
	}
	_, c.Err = g.report(ctx, phase, err)
	switch r := c.Reservation; {
	case err != nil && (c.Decision.Fallback || c.Backend == g.fallback && (c.Usage != nil || r != nil)):
		g.fallbacks.Add(1)
		c.Err = nil
	case err == nil && r != nil && r.OK():
		key := strings.Clone(key)
		c.Reservation = weir.NewReservation(r.Delay(), func(ctx context.Context) error { return g.cancel(ctx, key, r) })
	}
}

// fallBack has the fallback answer c, without asking the backend.
func (g *Guard) fallBack(ctx context.Context, c *weir.Call) {
	if err := callctx.Ended(ctx); err != nil && !c.Paced {
		c.Err = err
		return
	}
	c.Backend, c.Leave = g.fallback, g.fallback.ShareOf(c.Leave)
	if c.Next(ctx); !c.Skipped {
		g.fallbacks.Add(1)
	}
}

// correct sends a settlement, a renewal, a block or a reset, or else has the fallback keep it.
func (g *Guard) correct(ctx context.Context, c *weir.Call) {
	if c.Err = ctx.Err(); c.Err != nil || c.Decision.Fallback && g.local == nil { // which counts nothing
		return
	}
	asked := actionOf(c)
	if replay.IsPreview(ctx) {
		g.fallback.await(&asked, nil)
		return
	}
	phase, ok := breakerPhase(0), false
	if !g.refundsDroppedCharge(c) {
		phase, ok = g.admit(ctx, c.Key, true)
		if late := replay.From(ctx); !ok && late != nil && c.Op == weir.OpSettle {
			c.Err = g.keepLate(asked, late)
			return
		}
	}
	if !ok {
		c.Err = g.fallback.correct(&asked)
		c.Decision = asked.taken
		return
	}
	failure := g.next(ctx, c)
	down, err := g.report(ctx, phase, failure)
	switch rest := resender(failure); {
	case rest != nil:
		g.fallback.await(&asked, rest)
		c.Err = nil
	case !down || asked.op == weir.OpRenew: // its ticket tries again
		c.Err = err
	case asked.op == weir.OpBlock: // twice is the same as once
		c.Err = g.fallback.correct(&asked)
	default:
		g.fallback.await(&asked, nil)
		g.journal.dropped.Add(1)
		c.Err = fmt.Errorf("%w; %w, as it may have been made", err, ErrDropped)
	}
}

// keepLate journals a settlement that is late already, with its own time. The mirror has had its preview.
func (g *Guard) keepLate(a action, late *replay.Late) error {
	a.key = strings.Clone(a.key)
	shard := g.journal.lock(a.key)
	defer shard.mu.Unlock()
	return g.fallback.recordStep(shard, a.key, func(ctx context.Context) error {
		return g.backend.SettleContext(replay.With(ctx, late), a.key, a.taken, a.n)
	})
}

// refundsDroppedCharge reports whether c gives back what the backend may never have been charged.
func (g *Guard) refundsDroppedCharge(c *weir.Call) bool {
	if !c.Decision.Fallback || c.N >= 0 {
		return false
	}
	shard := g.journal.lock(c.Key)
	defer shard.mu.Unlock()
	return shard.mayHaveDropped(&c.Decision)
}

// cancel cancels a reservation of the backend's, now or later.
func (g *Guard) cancel(ctx context.Context, key string, r *weir.Reservation) error {
	late := &replay.Late{At: g.now()}
	rest := step(func(ctx context.Context) error { return r.CancelContext(replay.With(ctx, late)) })
	if phase, ok := g.admit(ctx, key, true); ok {
		bounded, cancel := context.WithTimeout(ctx, g.timeout)
		defer cancel()
		failure := r.CancelContext(bounded)
		_, err := g.report(ctx, phase, failure)
		if rest = resender(failure); rest == nil {
			return err
		}
	}
	shard := g.journal.lock(key)
	defer shard.mu.Unlock()
	return g.fallback.recordStep(shard, key, rest)
}

// wait hands on a call that joins the backend's queue. If the backend fails, or a check finds
// it down, the caller is told to try again, and so reaches the fallback.
func (g *Guard) wait(ctx context.Context, c *weir.Call) {
	phase, ok := g.breaker.phase(), false
	if !phase.open() {
		phase, ok = g.admit(ctx, c.Key, false)
	}
	if !ok {
		g.fallBack(ctx, c)
		return
	}
	waiting, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	defer g.watch(c.Key, stop)()

	if g.fallback.ask(waiting, c); c.Err == nil || ctx.Err() != nil {
		return
	}
	down := errors.Is(context.Cause(waiting), ErrOutage) // if so, the breaker has been told
	if !down && !isRefusal(c.Err) {
		down, c.Err = g.report(ctx, phase, c.Err)
	}
	if down {
		c.Decision = weir.Decision{Reason: weir.ReasonLimited, RetryAfter: requeuePause, Fallback: true}
		c.Err, c.Retry = nil, true
	}
}

// isRefusal reports whether err ends a wait for a reason other than the backend's failure.
func isRefusal(err error) bool { return err != nil && errors.As(err, new(*weir.WaitError)) }

// report tells the breaker how a call to the backend ended, and returns the error for its caller.
// If the backend is down, that wraps ErrOutage.
func (f *guardFamily) report(ctx context.Context, phase breakerPhase, err error) (down bool, _ error) {
	switch {
	case err == nil || errors.Is(err, weir.ErrFull):
		f.breaker.succeeded(phase)
		return false, err
	case errors.Is(err, errors.ErrUnsupported):
		return false, err
	case callctx.Ended(ctx) != nil:
		return false, callctx.Ended(ctx)
	}
	f.breaker.failed(phase)
	f.tell(err)
	if errors.Is(err, context.DeadlineExceeded) {
		// Do not wrap err: the caller would mistake it for its own deadline.
		return true, fmt.Errorf("%w: no answer within %v", ErrOutage, f.timeout)
	}
	return true, fmt.Errorf("%w: %w", ErrOutage, err)
}

func (f *guardFamily) tell(err error) {
	if f.onError != nil {
		f.onError(err)
	}
}
