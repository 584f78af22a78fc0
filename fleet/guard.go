package fleet

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/typednil"
)

// ErrOutage is wrapped by the error from a [Guard]'s SettleContext,
// BlockContext or ResetContext when the backend failed or was not tried. A call
// that timed out may still take effect.
var ErrOutage = errors.New("fleet: the backend is unavailable")

// A Guard is a [weir.Backend] that keeps answering when the one that it wraps
// does not. It is safe for concurrent use.
//
// Each call to the backend has a deadline, and if it fails the [Fallback]
// answers. Several failures in a row begin an outage. During an outage the
// fallback answers at once, except that one call in each ProbeInterval tries the
// backend. The first such call to succeed ends the outage.
//
// The fallback's Decisions have Fallback set, which tells SettleContext to settle
// them with the fallback.
//
// With [Leases], put the Guard inside: it then sees only the calls that need
// the server, and costs the others nothing.
type Guard struct {
	backend  weir.Backend
	fallback *fallback
	isPlan   bool
	*guardFamily
}

// A guardFamily is what a Guard shares with its plans.
type guardFamily struct {
	timeout   time.Duration
	onError   func(error)
	breaker   breaker
	fallbacks atomic.Int64
	kept      keptReleases
}

// NewGuard returns a Guard of backend, or an error that names what is wrong.
// The backend's calls must return when their context ends, and its Rules must
// answer while it is down.
func NewGuard(backend weir.Backend, c GuardConfig) (*Guard, error) {
	if what := typednil.Describe(reflect.ValueOf(backend)); what != "" {
		return nil, fmt.Errorf("fleet: the backend is %s; give NewGuard the one to guard", what)
	}
	if guardedAlready(backend) {
		return nil, errors.New("fleet: the backend has a Guard already; use only one")
	}
	c, err := c.complete()
	if err != nil {
		return nil, err
	}
	s, err := newFallback(backend, c)
	if err != nil {
		return nil, err
	}
	return &Guard{backend, s, false, &guardFamily{
		timeout: c.Timeout, onError: c.OnError,
		breaker: breaker{failures: uint32(c.Failures), interval: c.ProbeInterval, start: time.Now()},
	}}, nil
}

// WithRules returns a *Guard of a plan of g's backend, as made by [weir.WithRules]. The
// two have one breaker and the same counts. In an outage a key has one local usage, which
// each measures against the node's share of its own rules. A plan needs no Close.
func (g *Guard) WithRules(rules ...weir.Rule) (weir.Backend, error) {
	backend, err := weir.WithRules(g.backend, rules...)
	if err != nil {
		return nil, err
	}
	s, err := g.fallback.forPlan(backend)
	if err != nil {
		return nil, err
	}
	return &Guard{backend, s, true, g.guardFamily}, nil
}

// guardedAlready reports whether b is or wraps a Guard. Guards cannot be nested:
// the outer one would take the inner one's fallback Decisions for its own, and
// settle them in the wrong limiter.
func guardedAlready(b weir.Backend) bool {
	if _, ok := b.(*Guard); ok {
		return true
	}
	wrapper, ok := b.(interface{ Unwrap() weir.Backend })
	return ok && guardedAlready(wrapper.Unwrap())
}

// TakeContext asks the backend, or else the fallback. If ctx ends first it
// returns ctx's error, which does not count against the backend.
func (g *Guard) TakeContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	return g.decide(ctx, key, n, true)
}

// PeekContext is TakeContext without the charge. If the backend is not a
// [weir.Peeker], it is charged and then refunded. The refund has a Timeout of its own,
// and is sent even if ctx has ended.
func (g *Guard) PeekContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	return g.decide(ctx, key, n, false)
}

func (g *Guard) decide(ctx context.Context, key string, n int64, charge bool) (weir.Decision, error) {
	d, down, err := g.ask(ctx, key, n, charge)
	switch {
	case down:
		return g.fallBack(key, n, charge)
	case err != nil:
		return weir.Decision{}, err
	}
	return d, nil
}

func (g *Guard) fallBack(key string, n int64, charge bool) (weir.Decision, error) {
	g.fallbacks.Add(1)
	return g.fallback.decide(key, n, charge)
}

// ask sends the backend a take, or a peek if charge is false.
func (g *Guard) ask(ctx context.Context, key string, n int64, charge bool) (d weir.Decision, down bool, err error) {
	down, err = g.call(ctx, func(ctx context.Context) (err error) {
		if peeker, ok := g.backend.(weir.Peeker); ok && !charge {
			d, err = peeker.PeekContext(ctx, key, n)
			return err
		}
		if d, err = g.backend.TakeContext(ctx, key, n); err == nil && !charge && d.Allowed && n > 0 {
			// The refund is a call of its own, and is owed even if the caller has gone.
			refund, cancel := context.WithTimeout(context.WithoutCancel(ctx), g.timeout)
			defer cancel()
			err = g.backend.SettleContext(refund, key, d, -n)
			d.Remaining += n
		}
		return err
	})
	return d, down, err
}

// SettleContext settles with whichever made taken, the backend or the fallback.
// A correction that cannot reach the backend is lost, with [ErrOutage]. But during
// an outage, a release under a concurrency rule is kept, and sent when that ends.
func (g *Guard) SettleContext(ctx context.Context, key string, taken weir.Decision, delta int64) error {
	switch {
	case !taken.Allowed || delta == 0:
		return nil
	case taken.Fallback:
		return g.fallback.settle(key, taken, delta)
	case g.keep(key, &taken, delta):
		return nil
	}
	_, err := g.call(ctx, func(ctx context.Context) error { return g.backend.SettleContext(ctx, key, taken, delta) })
	return err
}

// BlockContext blocks key in the backend. If the backend is down it returns
// [ErrOutage], and the block is not sent later; [FallbackLocal] then applies the
// block to the calls that it answers. Lifting a block also lifts the fallback's.
func (g *Guard) BlockContext(ctx context.Context, key string, d time.Duration) error {
	down, err := g.call(ctx, func(ctx context.Context) error { return g.backend.BlockContext(ctx, key, d) })
	if local := g.fallback.local; local != nil && (down || err == nil && d <= 0) {
		return errors.Join(err, local.limiter().Block(key, d))
	}
	return err
}

// ResetContext forgets key in the backend and in the fallback. If the backend
// is down it returns [ErrOutage], and the reset is not sent later.
func (g *Guard) ResetContext(ctx context.Context, key string) error {
	down, err := g.call(ctx, func(ctx context.Context) error { return g.backend.ResetContext(ctx, key) })
	if local := g.fallback.local; local != nil && (down || err == nil) {
		local.limiter().Reset(key)
	}
	return err
}

// call runs f with a deadline if the breaker allows it, and reports the result to
// the breaker. If the backend is down, the error wraps ErrOutage.
func (g *Guard) call(ctx context.Context, f func(context.Context) error) (down bool, err error) {
	if err := ctx.Err(); err != nil {
		return false, err
	}
	phase, ok := g.breaker.admit()
	if !ok {
		return true, ErrOutage
	}
	bounded, cancel := context.WithTimeout(ctx, g.timeout)
	defer cancel()
	return g.report(ctx, phase, f(bounded))
}

// report tells the breaker how a call to the backend ended, and returns what call does.
func (g *guardFamily) report(ctx context.Context, phase breakerPhase, err error) (down bool, _ error) {
	if err == nil || errors.Is(err, weir.ErrFull) {
		g.breaker.succeeded(phase)
		return false, err
	}
	if err := ctx.Err(); err != nil {
		return false, err
	}
	// A socket can notice the caller's deadline before the context does.
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) <= 0 {
		return false, context.DeadlineExceeded
	}
	g.breaker.failed(phase)
	if g.onError != nil {
		g.onError(err)
	}
	if errors.Is(err, context.DeadlineExceeded) {
		// Do not wrap err: the caller would mistake it for its own deadline.
		return true, fmt.Errorf("%w: no answer within %v", ErrOutage, g.timeout)
	}
	return true, fmt.Errorf("%w: %w", ErrOutage, err)
}

// Rules returns the backend's rules, not this node's share of them. To change the
// rules, change the backend's; the fallback picks up the change.
func (g *Guard) Rules() []weir.Rule { return g.backend.Rules() }

// Unwrap returns the backend.
func (g *Guard) Unwrap() weir.Backend { return g.backend }

// Outage reports whether there is an outage now, how many have begun, and how
// many takes and peeks the fallback has answered. A monitor shows all three.
func (g *Guard) Outage() (active bool, outages, fallbacks int64) {
	p := g.breaker.phase()
	return p.open(), (int64(p) + 1) / 2, g.fallbacks.Load()
}

// Close stops the fallback's sweeper, drops the releases that wait for an outage to
// end, and returns nil. It leaves the backend open. It may be called twice, and calls
// made after it still decide correctly. On a plan it does nothing.
func (g *Guard) Close() error {
	if g.isPlan {
		return nil
	}
	g.kept.close()
	if local := g.fallback.local; local != nil {
		return local.close()
	}
	return nil
}
