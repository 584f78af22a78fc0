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
// A claim on a [Waiter] joins its queue if it stands alone, if a leaky bucket has to pace it,
// or if it has to wait for a [Concurrency] rule. Otherwise the claims are tried again after
// each RetryAfter, so callers are served in no particular order. No claim stays charged while
// another is waited for.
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
	// The call waits in the queue of one claim, or of none, and then tries the others.
	for queue := slices.IndexFunc(claims, Claim.hasQueueForUnits); ; {
		if err := ctx.Err(); err != nil {
			return waitFailed(d, err)
		}
		if queue < 0 {
			queue = slices.IndexFunc(claims, Claim.isPaced)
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
		c := claims[denied]
		if err := checkWaitable(ctx, d); err != nil {
			return waitFailed(d, err)
		}
		// Two claims that reach one count by different backends could otherwise take
		// turns without end.
		if _, ok := c.Backend.(Waiter); ok && (d.Concurrent || c.isPaced()) && (queue < 0 || !c.mayShareUsage(claims[queue])) {
			queue = denied
			continue
		}
		queue = -1
		sleepUntilRetry(ctx, c.Backend, d)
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

// isPaced reports whether c has to wait for its turn in a leaky bucket.
func (c Claim) isPaced() bool {
	if _, ok := c.Backend.(Waiter); !ok || c.N <= 0 {
		return false
	}
	if l, ok := c.Backend.(*Limiter); ok {
		return l.ruleSet.Load().leaky
	}
	return slices.ContainsFunc(c.Backend.Rules(), func(r Rule) bool { return r.Algorithm == AlgorithmLeakyBucket })
}

func (c Claim) mayShareUsage(o Claim) bool { return c.Key == o.Key && sameTable(c.Backend, o.Backend) }

// takeInTurn is TakeEach, except that it first waits for claims[queue], which is on a
// Waiter, and that any other paced claim passes only if its turn is now. Unless all pass,
// it gives back what it has waited for.
func takeInTurn(ctx context.Context, each []Decision, claims []Claim, queue int) (d Decision, err error) {
	rest := slices.Clone(claims)
	var paid []*prepaid
	defer func() {
		for _, p := range paid {
			if err != nil || !d.Allowed {
				giveBack(ctx, p.Backend, p.key, p.taken, p.n)
			}
		}
	}()
	for i, patience := queue, ctx; i >= 0; patience = (impatient{ctx, time.Now()}) {
		p := prepay(rest, i)
		waiter, _ := p.Backend.(Waiter)
		if p.taken, err = waiter.WaitContext(patience, p.key, p.n); err != nil {
			return turnMissed(ctx, each, p.taken, err, i, i == queue)
		}
		paid = append(paid, p)
		i = slices.IndexFunc(rest, func(c Claim) bool {
			return c.isPaced() && !slices.ContainsFunc(paid, func(p *prepaid) bool { return c.mayShareUsage(Claim{Backend: p.Backend, Key: p.key}) })
		})
	}
	return TakeEach(ctx, each, rest...)
}

// prepay gives claims[i], and the others on its backend and key, a prepaid for their backend.
func prepay(claims []Claim, i int) *prepaid {
	p := &prepaid{Backend: claims[i].Backend, key: claims[i].Key}
	for j := range claims {
		if claims[j].Key == p.key && sameBackend(claims[j].Backend, p.Backend) {
			claims[j].Backend, p.n = p, addCosts(p.n, claims[j].N)
		}
	}
	return p
}

// turnMissed returns the result of takeInTurn when the wait for claim i has failed. If that
// wait was not allowed to sleep, and only had to, the result is a denial with no error.
func turnMissed(ctx context.Context, each []Decision, d Decision, err error, i int, slept bool) (Decision, error) {
	if d.Claim = uint8(i); i < len(each) {
		each[i] = d
	}
	var failed *WaitError
	if !errors.As(err, &failed) {
		return d, err
	}
	if failed.Decision.Claim = uint8(i); !slept && ctx.Err() == nil && (errors.Is(err, context.DeadlineExceeded) || errors.Is(err, ErrQueueFull)) {
		return d, nil
	}
	return d, err
}

// An impatient is a context whose deadline has come, but which goes on. A Waiter then admits
// a call only if it need not sleep.
type impatient struct {
	context.Context
	now time.Time
}

func (c impatient) Deadline() (time.Time, bool) { return c.now, true }

// A prepaid stands for a backend on which a key has been charged n units already, and that
// its maker refunds.
type prepaid struct {
	Backend
	key   string
	n     int64
	taken Decision
}

func (p *prepaid) TakeContext(context.Context, string, int64) (Decision, error) { return p.taken, nil }

func (*prepaid) SettleContext(context.Context, string, Decision, int64) error { return nil }
