package weir

import (
	"context"
	"slices"
)

// WaitAll sleeps until [TakeAll] would pass, and charges the claims. It fails
// as [Limiter.Wait] does, with a [*WaitError], or with a backend's error.
//
// A claim on a [Waiter] joins its queue if it stands alone, or has to wait for a leaky bucket
// or a [Concurrency] rule. Otherwise the claims are tried again after
// each RetryAfter, so callers are served in no particular order. No claim stays charged while
// another is waited for, except that the units of a concurrency rule are kept for up to 100 ms
// while a leaky bucket paces the call.
func WaitAll(ctx context.Context, claims ...Claim) (Decision, error) {
	return WaitEach(ctx, nil, claims...)
}

// WaitEach is like [WaitAll], but also sets each as [TakeEach] does.
func WaitEach(ctx context.Context, each []Decision, claims ...Claim) (d Decision, err error) {
	if err := validateClaims(claims); err != nil {
		return Decision{}, err
	}
	if len(claims) == 0 {
		return Decision{Allowed: true}, nil
	}
	if c := claims[0]; len(claims) == 1 && c.Leave == 0 && wrapperOf(c.Backend) == nil {
		if waiter, ok := c.Backend.(Waiter); ok {
			if d, err = waiter.WaitContext(ctx, c.Key, c.N); len(each) > 0 {
				each[0] = d
			}
			return d, err
		}
	}
	for queue, patient := -1, false; ; {
		if d, err = attempt(ctx, each, claims, queue, d, patient); err != nil || d.Allowed {
			return d, err
		}
		if err := checkWaitable(ctx, d); err != nil { // a wrapper's own denial
			return waitFailed(d, err)
		}
		// Two claims that reach one count by different backends could otherwise take
		// turns without end.
		c := claims[d.Claim]
		if c.shouldQueue(d, len(claims) == 1) && (queue < 0 || c.Key != claims[queue].Key || !sameTable(c.Backend, claims[queue].Backend)) {
			queue, patient = int(d.Claim), patient || queue >= 0
			continue
		}
		queue, patient = -1, true
		sleepUntilRetry(ctx, c.Backend, d)
	}
}

// attempt waits in the queue of claims[queue], if that is not -1, and then takes the claims
// if it is their turn. Last is the denial of the attempt before, and patient says that the
// caller has waited already.
func attempt(ctx context.Context, each []Decision, claims []Claim, queue int, last Decision, patient bool) (Decision, error) {
	r := newRequest(ctx)
	r.waiting, r.denial, r.patient = true, last, patient
	for _, c := range claims {
		r.add(Call{Op: OpTake, Claim: c, Paced: true})
	}
	if queue >= 0 {
		r.calls[queue].Op = OpWait
	}
	r.run()
	d, err := r.outcome(each)
	r.free()
	return d, err
}

// shouldQueue reports whether a claim that got the denial d is to join its backend's queue.
func (c Claim) shouldQueue(d Decision, alone bool) bool {
	_, ok := c.Backend.(Waiter)
	return ok && c.Leave == 0 && !d.Fallback && (alone || d.Reason != ReasonFull && slices.ContainsFunc(c.Backend.Rules(), Rule.needsTurns))
}
