package caddylimit

import (
	"context"
	"time"

	"github.com/weir/weir"
)

// This file keeps each zone to its own wait, where a request may wait longer for another.

// exceedsShorterWait reports whether a zone that waits less than the longest would have to
// hold the request for more than its own wait.
func (h *Handler) exceedsShorterWait(ctx context.Context, claims []weir.Claim, longest time.Duration) bool {
	for _, c := range claims {
		if own := time.Duration(h.zoneOf(c).Wait); own < longest && exceedsWait(ctx, c, own) {
			return true
		}
	}
	return false
}

// exceedsWait reports whether a claim is known to need more than wait. Nobody knows when the
// place of a concurrency rule will come free, so any wait may be enough for that.
func exceedsWait(ctx context.Context, c weir.Claim, wait time.Duration) bool {
	d, err := c.Backend.(weir.Peeker).PeekContext(ctx, c.Key, c.N)
	if d.Concurrent && d.Reason == weir.ReasonLimited && wait > 0 {
		return false
	}
	return err == nil && !d.Allowed && d.RetryAfter > wait
}

// impatient returns an interceptor for a zone that waits less than another. It stops waiting
// for a place once the request has been held for wait, and lets no leaky bucket pace a zone that
// does not wait.
func impatient(wait time.Duration, concurrent bool) weir.Interceptor {
	return func(ctx context.Context, c *weir.Call) {
		if c.Op != weir.OpWait && !c.Paced {
			c.Next(ctx)
			return
		}
		deadline := callOf(ctx).held.Add(wait)
		switch {
		case wait == 0:
			c.Op, c.Paced = weir.OpTake, false
		case concurrent && c.Op == weir.OpWait:
			var cancel context.CancelFunc
			ctx, cancel = context.WithDeadline(ctx, deadline)
			defer cancel()
		}
		if c.Next(ctx); c.Retry && !c.Decision.Allowed && concurrent && !time.Now().Before(deadline) {
			c.Err = &weir.WaitError{Decision: c.Decision, Err: context.DeadlineExceeded}
		}
	}
}
