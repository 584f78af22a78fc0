// Package inflight keeps what a call under way has been charged, and gives it back.
// The HTTP and gRPC adapters use it to release the units of concurrency rules, and
// for refunds and other corrections. All of those go ahead even if the client has gone.
package inflight

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/joint"
)

// timeout bounds one call to a remote backend.
const timeout = time.Second

// IsConcurrency reports whether a backend with these rules limits concurrency. Such a
// rule stands alone.
func IsConcurrency(rules []weir.Rule) bool {
	return len(rules) == 1 && rules[0].Algorithm == weir.AlgorithmConcurrency
}

// A charge is what was taken from one key of one backend.
type charge struct {
	weir.Claim
	taken weir.Decision
}

// Charges are some of what one call was charged. The zero value is empty.
type Charges []charge

// Held returns the units of concurrency rules among the claims of an allowed call.
// each holds the decision on each claim.
func Held(claims []weir.Claim, each []weir.Decision) Charges {
	var held Charges
	for i := range claims {
		if each[i].Concurrent {
			held = held.With(claims[i], &each[i])
		}
	}
	return held
}

// With adds a claim of an allowed call, summing those on the same backend and key as
// weir.TakeEach does. It leaves out a claim that was allowed without a charge: a free
// one, or a denial that shadow mode let through.
func (cs Charges) With(c weir.Claim, taken *weir.Decision) Charges {
	if c.N <= 0 || taken.Reason != weir.ReasonNone {
		return cs
	}
	same := func(o charge) bool { return o.Key == c.Key && canCompare(c.Backend) && o.Backend == c.Backend }
	if i := slices.IndexFunc(cs, same); i >= 0 {
		cs[i].N += c.N
		return cs
	}
	return append(cs, charge{c, *taken})
}

// canCompare reports whether == with b is sure not to panic.
func canCompare(b weir.Backend) bool {
	return reflect.TypeOf(b).Kind() == reflect.Pointer || reflect.ValueOf(b).Comparable()
}

// Release gives back the units of concurrency rules, even if ctx has ended, and returns
// the errors of the backends that failed.
func (cs Charges) Release(ctx context.Context) (err error) {
	for i := range cs {
		err = errors.Join(err, cs[i].giveBack(ctx))
	}
	return err
}

// Refund gives back every charge, even if ctx has ended, and calls failed with the
// error of each backend that fails.
func (cs Charges) Refund(ctx context.Context, failed func(error)) {
	if cs.areJoined() {
		claims, taken := make([]weir.Claim, len(cs)), make([]weir.Decision, len(cs))
		for i, c := range cs {
			claims[i], taken[i] = weir.Claim{Backend: c.Backend, Key: c.Key, N: -c.N}, c.taken
		}
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), timeout)
		defer cancel()
		if err := weir.SettleEach(ctx, taken, claims...); err != nil {
			failed(err)
		}
		return
	}
	for i := range cs {
		if err := cs[i].giveBack(ctx); err != nil {
			failed(err)
		}
	}
}

// areJoined reports whether several charges can be settled in one call. Others each get a
// timeout of their own, so that one stalled backend costs the rest nothing.
func (cs Charges) areJoined() bool {
	return len(cs) > 1 && !slices.ContainsFunc(cs, func(c charge) bool { return !joint.Joins(cs[0].Backend, c.Backend) })
}

func (c *charge) giveBack(ctx context.Context) error { return Settle(ctx, c.Claim, &c.taken, -c.N) }

// Settle corrects an allowed claim by delta units, even if ctx has ended. It passes over
// a denial that shadow mode let through.
func Settle(ctx context.Context, c weir.Claim, taken *weir.Decision, delta int64) error {
	if delta == 0 || taken.Reason != weir.ReasonNone {
		return nil
	}
	ctx, cancel := detach(ctx, c.Backend)
	defer cancel()
	return c.Backend.SettleContext(ctx, c.Key, *taken, delta)
}

// Block blocks a claim's key for d, even if ctx has ended.
func Block(ctx context.Context, c weir.Claim, d time.Duration) error {
	ctx, cancel := detach(ctx, c.Backend)
	defer cancel()
	return c.Backend.BlockContext(ctx, c.Key, d)
}

// detach returns a context for one call to b that does not end with ctx.
func detach(ctx context.Context, b weir.Backend) (context.Context, context.CancelFunc) {
	if _, local := b.(*weir.Limiter); local {
		return ctx, func() {} // it ignores the context
	}
	return context.WithTimeout(context.WithoutCancel(ctx), timeout)
}
