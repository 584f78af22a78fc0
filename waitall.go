package weir

import (
	"context"
	"errors"
	"slices"
	"time"
)

// WaitAll sleeps until [TakeAll] would pass, and charges the claims. It fails
// as [Limiter.Wait] does, with a [*WaitError], or with a backend's error.
//
// A single claim on a [Waiter] joins its queue, and so does a claim that has to wait
// for a [Concurrency] rule. Otherwise the claims are tried again after each RetryAfter,
// so callers are served in no particular order, and a leaky bucket acts as a token
// bucket. No claim stays charged while another is waited for.
func WaitAll(ctx context.Context, claims ...Claim) (Decision, error) {
	return WaitEach(ctx, nil, claims...)
}

// WaitEach is like [WaitAll], but also sets each as [TakeEach] does.
func WaitEach(ctx context.Context, each []Decision, claims ...Claim) (d Decision, err error) {
	if err := validateClaims(claims); err != nil {
		return Decision{}, err
	}
	if len(claims) == 1 {
		if waiter, ok := claims[0].Backend.(Waiter); ok {
			if d, err = waiter.WaitContext(ctx, claims[0].Key, claims[0].N); len(each) > 0 {
				each[0] = d
			}
			return d, err
		}
	}
	for queue := slices.IndexFunc(claims, Claim.hasQueueForUnits); ; {
		if err := ctx.Err(); err != nil {
			return waitFailed(d, err)
		}
		if queue >= 0 {
			d, err = takeInTurn(ctx, each, claims, queue)
		} else {
			d, err = TakeEach(ctx, each, claims...)
		}
		if err != nil || d.Allowed {
			return d, err
		}
		denied := min(int(d.Claim), len(claims)-1)
		b := claims[denied].Backend
		concurrent := slices.ContainsFunc(b.Rules(), func(r Rule) bool { return r.Algorithm == AlgorithmConcurrency })
		if err := checkWaitable(ctx, d, concurrent); err != nil {
			return waitFailed(d, err)
		}
		// Two claims that reach one count by different backends could otherwise take
		// turns without end.
		if _, ok := b.(Waiter); ok && concurrent && (queue < 0 || claims[queue].Key != claims[denied].Key || !sameTable(claims[queue].Backend, b)) {
			queue = denied
			continue
		}
		queue = -1
		sleepUntilRetry(ctx, b, d)
	}
}

// hasQueueForUnits reports whether others already wait for the units of a concurrency
// rule that c asks for.
func (c Claim) hasQueueForUnits() bool {
	l := limiterOf(c.Backend)
	if _, ok := c.Backend.(Waiter); !ok || l == nil {
		return false
	}
	return l.ruleSet.Load().concurrent && l.queues.find(l.tag(c.Key)) != nil
}

// takeInTurn is TakeEach, except that it first waits for claims[i], which is on a
// Waiter. It releases that claim again unless all pass.
func takeInTurn(ctx context.Context, each []Decision, claims []Claim, i int) (Decision, error) {
	c, n := claims[i], int64(0)
	paid := &prepaid{Backend: c.Backend}
	claims = slices.Clone(claims)
	for j := range claims {
		if claims[j].Key == c.Key && sameBackend(claims[j].Backend, c.Backend) {
			claims[j].Backend, n = paid, addCosts(n, claims[j].N)
		}
	}
	waiter, _ := c.Backend.(Waiter)
	var err error
	if paid.taken, err = waiter.WaitContext(ctx, c.Key, n); err != nil {
		if failed := new(*WaitError); errors.As(err, failed) {
			(*failed).Decision.Claim = uint8(i)
		}
		if paid.taken.Claim = uint8(i); i < len(each) {
			each[i] = paid.taken
		}
		return paid.taken, err
	}
	d, err := TakeEach(ctx, each, claims...)
	if err != nil || !d.Allowed {
		giveBack(ctx, c.Backend, c.Key, paid.taken, n)
	}
	return d, err
}

// A prepaid stands for a backend that has been charged already, and that its maker
// refunds.
type prepaid struct {
	Backend
	taken Decision
}

func (p *prepaid) TakeContext(context.Context, string, int64) (Decision, error) { return p.taken, nil }

func (*prepaid) SettleContext(context.Context, string, Decision, int64) error { return nil }

// limiterOf returns the Limiter that b is or wraps, or nil.
func limiterOf(b Backend) *Limiter {
	for {
		switch wrapper := b.(type) {
		case *Limiter:
			return wrapper
		case interface{ Unwrap() Backend }:
			b = wrapper.Unwrap()
		default:
			return nil
		}
	}
}

// sameTable reports whether two backends may keep their keys in one place.
func sameTable(a, b Backend) bool {
	la, lb := limiterOf(a), limiterOf(b)
	return la == nil && lb == nil || la != nil && lb != nil && la.table == lb.table
}

// sleepUntilRetry waits for a denial's RetryAfter, or until ctx is done. It sleeps
// on the clock of the Limiter that b is or wraps, and otherwise in real time.
func sleepUntilRetry(ctx context.Context, b Backend, d Decision) {
	if l := limiterOf(b); l != nil {
		// RetryAfter counts from the clock's own reading, step back included.
		r := l.clock.precise()
		if d.UnixNano == 0 { // a wrapper's own denial
			d.UnixNano = r.raw()
		}
		l.clock.sleep(ctx, min(d.UnixNano, r.raw())+min(int64(max(d.RetryAfter, 1)), maxTime-r.now), nil)
		return
	}
	timer := time.NewTimer(max(d.RetryAfter, time.Microsecond))
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-ctx.Done():
	}
}
