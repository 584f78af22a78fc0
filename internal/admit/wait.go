package admit

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/callctx"
)

// LongestWait returns how long a request with these claims may be held.
func (g *Gate) LongestWait(claims []weir.Claim) time.Duration {
	if g.Wait == nil {
		return g.MaxWait
	}
	var longest time.Duration
	for _, c := range claims {
		longest = max(longest, g.Wait(c))
	}
	return longest
}

func (g *Gate) waitOf(c weir.Claim) time.Duration {
	if g.Wait == nil {
		return g.MaxWait
	}
	return g.Wait(c)
}

// wait calls weir.WaitEach for at most the longest wait. If that fails because the claims are
// denied, it returns the denial and no error.
func (g *Gate) wait(ctx context.Context, longest time.Duration, claims []weir.Claim, each []weir.Decision) (weir.Decision, error) {
	bounded, cancel := context.WithTimeout(ctx, longest)
	defer cancel()
	waiting, ranOut := claims, (*bool)(nil)
	if slices.ContainsFunc(claims, func(c weir.Claim) bool { return g.waitOf(c) < longest }) {
		waiting, ranOut = g.withOwnWaits(claims, longest)
	}
	d, err := weir.WaitEach(bounded, each, waiting...)
	if err == nil {
		return d, nil
	}
	var failed *weir.WaitError
	if errors.As(err, &failed) && failed.Decision.Reason != weir.ReasonNone {
		return failed.Decision, nil
	}
	if callctx.Ended(ctx) == nil && (failed != nil || callctx.Ended(bounded) != nil || ranOut != nil && *ranOut) {
		// The wait ran out before the backend answered. That is not a backend
		// failure, so ask once more without waiting.
		return weir.TakeEach(ctx, each, claims...)
	}
	return d, err
}

// withOwnWaits returns a copy of the claims, in which each that waits less than the longest keeps
// to its own time. The flag is set when that time ends in a queue.
func (g *Gate) withOwnWaits(claims []weir.Claim, longest time.Duration) (_ []weir.Claim, ranOut *bool) {
	waiting, ranOut := slices.Clone(claims), new(bool)
	for i, c := range claims {
		if own := g.waitOf(c); own < longest && !IsMissing(c.Backend) {
			waiting[i].Backend = weir.Wrap(c.Backend, impatient(own, ranOut))
		}
	}
	return waiting, ranOut
}

// impatient returns the interceptor of a claim that may wait this long from now. One that may not
// wait joins no queue, and is not paced.
func impatient(wait time.Duration, ranOut *bool) weir.Interceptor {
	deadline := time.Now().Add(wait)
	return func(ctx context.Context, c *weir.Call) {
		c.Deadline = deadline
		if c.Op == weir.OpWait && wait > 0 {
			queued, cancel := context.WithDeadline(ctx, deadline)
			defer cancel()
			c.Next(queued)
			*ranOut = *ranOut || callctx.Ended(queued) != nil
			return
		}
		if wait <= 0 && (c.Op == weir.OpWait || c.Paced) {
			c.Op, c.Paced = weir.OpTake, false
		}
		c.Next(ctx)
	}
}
