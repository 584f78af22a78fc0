package fleet

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir"
)

// WaitContext is [weir.Limiter.WaitContext]. If the backend is a [weir.Waiter], a call
// that has to wait for a bucket or a concurrency rule joins its queue, and so is served in
// order and paced. The backend is checked before the wait and once in each ProbeInterval
// of it. Under other rules, or while the backend is down, the caller tries again after
// each denial, in no order and unpaced.
func (g *Guard) WaitContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	waiter, ok := g.backend.(weir.Waiter)
	return retry(ctx, g, key, n, func(ctx context.Context, key string, n int64) (weir.Decision, error) {
		if !ok {
			return g.TakeContext(forCalls(ctx), key, n)
		}
		// A wait cannot be given the Timeout, so a call that can comes first.
		rules := g.Rules()
		charge, cost := true, n
		if everyCallQueues(rules) {
			charge, cost = false, 0 // a backend that cannot peek would be charged any other cost
		}
		d, down, err := g.ask(forCalls(ctx), key, cost, charge)
		if err == nil && (!charge || shouldQueue(ctx, rules, d)) {
			d, down, err = g.queue(ctx, waiter, key, n)
		}
		if down {
			return g.fallBack(key, n, true)
		}
		return d, err
	})
}

// forCalls returns the context for a wait's calls to the backend. [weir.WaitAll] asks for a
// turn only if it is now by giving a context that goes on although its deadline has come.
// That deadline must not stand in for the Timeout, or be blamed for the backend's failure.
func forCalls(ctx context.Context) context.Context {
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) <= 0 {
		return withoutDeadline{ctx}
	}
	return ctx
}

// A withoutDeadline ends when the context in it does, but reports no deadline.
type withoutDeadline struct{ context.Context }

func (withoutDeadline) Deadline() (time.Time, bool) { return time.Time{}, false }

// queue waits at the backend. It gives up if a check finds the backend down.
func (g *Guard) queue(ctx context.Context, waiter weir.Waiter, key string, n int64) (d weir.Decision, down bool, err error) {
	waiting, stop := context.WithCancelCause(ctx)
	var watcher sync.WaitGroup
	defer watcher.Wait()
	defer stop(nil)
	watcher.Go(func() {
		for {
			select {
			case <-time.After(g.breaker.interval):
			case <-waiting.Done():
				return
			}
			if _, down, _ := g.ask(forCalls(waiting), key, 0, false); down {
				stop(ErrOutage)
				return
			}
		}
	})
	phase := g.breaker.phase()
	d, err = waiter.WaitContext(waiting, key, n)
	switch {
	case err == nil || ctx.Err() != nil:
		return d, false, err
	case errors.Is(context.Cause(waiting), ErrOutage): // the watcher has told the breaker
		return d, true, err
	case errors.As(err, new(*weir.WaitError)):
		return d, false, err
	}
	down, err = g.report(forCalls(ctx), phase, err)
	return d, down, err
}

// WaitContext is [weir.Limiter.WaitContext]. If the backend is a [weir.Waiter], a call
// that has to wait for a bucket or a concurrency rule joins its queue, and so is served in
// order and paced. Under a leaky bucket every call does, and none is paid from a batch.
// Under other rules the caller tries again after each denial, in no order.
func (l *Leases) WaitContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	waiter, ok := l.backend.(weir.Waiter)
	if !ok {
		return retry(ctx, l, key, n, l.TakeContext)
	}
	rules := l.recentTerms(l.now()).rules
	return retry(ctx, l, key, n, func(ctx context.Context, key string, n int64) (weir.Decision, error) {
		if !everyCallQueues(rules) {
			if d, err := l.TakeContext(ctx, key, n); err != nil || !shouldQueue(ctx, rules, d) {
				return d, err
			}
		} else if a := l.account(key); a != nil && a.unspent() > 0 {
			l.release(ctx, a) // the waiter would queue behind those units
		}
		d, err := waiter.WaitContext(ctx, key, n)
		if a := l.account(key); a != nil {
			a.mu.Lock()
			defer a.mu.Unlock()
			a.invalidateDenials()
			if err == nil {
				a.noteDirectCharge(n)
			}
		}
		return d, err
	})
}

// everyCallQueues reports whether a wait under rules must join the backend's queue even if
// a take would pass. A leaky bucket paces it, and a concurrency rule may have earlier waiters.
func everyCallQueues(rules []weir.Rule) bool {
	return slices.ContainsFunc(rules, func(r weir.Rule) bool {
		return r.Algorithm == weir.AlgorithmLeakyBucket || r.Algorithm == weir.AlgorithmConcurrency
	})
}

// shouldQueue reports whether the caller that got d from a take should join the backend's
// queue. Only a bucket keeps its place, and only if it can wait that long.
func shouldQueue(ctx context.Context, rules []weir.Rule, d weir.Decision) bool {
	if d.Allowed || d.Reason == weir.ReasonImpossible {
		return false
	}
	if deadline, ok := ctx.Deadline(); ok && d.RetryAfter > time.Until(deadline) {
		return false
	}
	return slices.ContainsFunc(rules, func(r weir.Rule) bool { return r.Burst > 0 })
}

// An attempt is one try at a wait. A denial with no error is one to wait out.
type attempt func(ctx context.Context, key string, n int64) (weir.Decision, error)

// retry repeats try as [weir.WaitAll] does a take on b.
func retry(ctx context.Context, b weir.Backend, key string, n int64, try attempt) (weir.Decision, error) {
	return weir.WaitAll(ctx, weir.Claim{Backend: &retried{b, try}, Key: key, N: n})
}

// A retried is a Backend that is no Waiter, and whose takes are attempts.
type retried struct {
	weir.Backend
	try attempt
}

func (r *retried) TakeContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	return r.try(ctx, key, n)
}

func (r *retried) Unwrap() weir.Backend { return r.Backend }
