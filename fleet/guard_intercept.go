package fleet

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/callctx"
)

// This file is what a Guard does with each operation.

// requeuePause is how long a waiter whose queue has failed sleeps before it tries again. It
// keeps the waiter from spinning if the backend fails only its waits.
const requeuePause = 10 * time.Millisecond

// intercept is g's [weir.Interceptor].
func (g *Guard) intercept(ctx context.Context, c *weir.Call) {
	switch key, length := c.Key, c.Duration; c.Op {
	case weir.OpTake, weir.OpPeek, weir.OpUsage, weir.OpReserve:
		g.decide(ctx, c)
	case weir.OpWait:
		g.wait(ctx, c)
	case weir.OpSettle, weir.OpRenew:
		if c.Decision.Fallback {
			c.Backend = g.fallback
			c.Next(ctx)
		} else if c.Op == weir.OpRenew || !g.keep(key, &c.Decision, c.N) {
			g.send(ctx, c)
		}
	case weir.OpBlock:
		if down := g.send(ctx, c); down || c.Err == nil && length <= 0 {
			c.Err = errors.Join(c.Err, g.fallback.BlockContext(ctx, key, length))
		}
	case weir.OpReset:
		if down := g.send(ctx, c); down || c.Err == nil {
			_ = g.fallback.ResetContext(ctx, key) // it does not fail
		}
	}
}

// send hands on a call that the fallback cannot answer, and reports whether the backend is down.
func (g *Guard) send(ctx context.Context, c *weir.Call) (down bool) {
	down, c.Err = g.call(ctx, func() error { return g.next(ctx, c) })
	return down
}

// next hands c on with the Timeout, unless it has a shorter one, and returns its error.
func (g *Guard) next(ctx context.Context, c *weir.Call) error {
	if c.Timeout <= 0 || g.timeout < c.Timeout {
		c.Timeout = g.timeout
	}
	c.Next(ctx)
	return c.Err
}

// decide has the backend answer c, or else the fallback.
func (g *Guard) decide(ctx context.Context, c *weir.Call) {
	if err := ctx.Err(); err != nil && !c.Paced { // a wait is refused further in, with a WaitError
		c.Err = err
		return
	}
	phase, ok := g.breaker.admit()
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
		c.Reservation = weir.NewReservation(r.Delay(), func(ctx context.Context) error {
			_, err := g.callWithin(ctx, r.CancelContext)
			return err
		})
	}
}

// fallBack has the fallback answer c, during an outage.
func (g *Guard) fallBack(ctx context.Context, c *weir.Call) {
	if local := g.fallback.local; local != nil && c.Leave > 0 {
		c.Leave = local.share.ofUnits(c.Leave)
	}
	c.Backend = g.fallback
	if c.Next(ctx); !c.Skipped {
		g.fallbacks.Add(1)
	}
}

// wait hands on a call that joins the backend's queue. If the backend fails, or a check finds
// it down, the caller is told to try again, and so reaches the fallback.
func (g *Guard) wait(ctx context.Context, c *weir.Call) {
	phase := g.breaker.phase()
	if phase.open() {
		g.fallBack(ctx, c)
		return
	}
	waiting, stop := context.WithCancelCause(ctx)
	var watcher sync.WaitGroup
	defer watcher.Wait()
	defer stop(nil)
	key := c.Key
	watcher.Go(func() { stop(g.watch(waiting, key)) })

	if c.Next(waiting); c.Err == nil || ctx.Err() != nil {
		return
	}
	down := errors.Is(context.Cause(waiting), ErrOutage) // if so, the watcher has told the breaker
	if !down && !isRefusal(c.Err) {
		down, c.Err = g.report(ctx, phase, c.Err)
	}
	if down {
		c.Decision = weir.Decision{Reason: weir.ReasonLimited, RetryAfter: requeuePause, Fallback: true}
		c.Err, c.Retry = nil, true
	}
}

// watch checks the backend once in each ProbeInterval. It returns ErrOutage if that is down,
// or nil once ctx has ended.
func (g *Guard) watch(ctx context.Context, key string) error {
	for {
		select {
		case <-time.After(g.breaker.interval):
			if g.isDown(ctx, key) {
				return ErrOutage
			}
		case <-ctx.Done():
			return nil
		}
	}
}

// isDown checks the backend by a peek at key.
func (g *Guard) isDown(ctx context.Context, key string) bool {
	down, _ := g.callWithin(ctx, func(ctx context.Context) error {
		peeker := weir.Wrap(g.backend, func(ctx context.Context, c *weir.Call) { c.Next(ctx) })
		_, err := peeker.PeekContext(ctx, key, 0)
		return err
	})
	return down
}

// isRefusal reports whether err ends a wait for a reason other than the backend's failure.
func isRefusal(err error) bool { return err != nil && errors.As(err, new(*weir.WaitError)) }

// callWithin is call for a function that is given the Timeout as its context's deadline.
func (f *guardFamily) callWithin(ctx context.Context, do func(context.Context) error) (down bool, err error) {
	bounded, cancel := context.WithTimeout(ctx, f.timeout)
	defer cancel()
	return f.call(ctx, func() error { return do(bounded) })
}

// call runs do if the breaker allows it, and tells the breaker how it ended. If the backend is
// down, the error wraps ErrOutage.
func (f *guardFamily) call(ctx context.Context, do func() error) (down bool, err error) {
	if err := ctx.Err(); err != nil {
		return false, err
	}
	phase, ok := f.breaker.admit()
	if !ok {
		return true, ErrOutage
	}
	return f.report(ctx, phase, do())
}

// report tells the breaker how a call to the backend ended, and returns what call does.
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
	if f.onError != nil {
		f.onError(err)
	}
	if errors.Is(err, context.DeadlineExceeded) {
		// Do not wrap err: the caller would mistake it for its own deadline.
		return true, fmt.Errorf("%w: no answer within %v", ErrOutage, f.timeout)
	}
	return true, fmt.Errorf("%w: %w", ErrOutage, err)
}
