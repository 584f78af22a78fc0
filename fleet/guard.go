package fleet

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

// ErrOutage is wrapped by the error from a [Guard]'s SettleContext, BlockContext or
// ResetContext, or from cancelling its reservation, when the backend failed or was not tried.
// A call that timed out may still take effect.
var ErrOutage = errors.New("fleet: the backend is unavailable")

// A Guard is a [weir.Backend] that keeps answering when the one that it wraps
// does not. It can do all that the other can, and is safe for concurrent use.
//
// Each call to the backend has a deadline, and if it fails the [Fallback]
// answers. Several failures in a row begin an outage. During an outage the
// fallback answers at once, except that one call in each ProbeInterval tries the
// backend. The first such call to succeed ends the outage.
//
// A call whose context ends first returns the context's error, which does not count against
// the backend. A wait has no deadline of the Guard's; the backend is checked once in each
// ProbeInterval of it.
//
// The fallback's Decisions have Fallback set, and are settled and renewed by the fallback. Any
// other correction, block or reset that cannot reach the backend is lost, with [ErrOutage],
// though [FallbackLocal] applies the last two to the calls that it answers. But during an
// outage, a release under a concurrency rule is kept, and sent when that ends.
//
// With [Leases], put the Guard inside: it then sees only the calls that need
// the server, and costs the others nothing.
type Guard struct {
	*weir.Wrapper
	backend  weir.Backend
	fallback *fallback
	*guardFamily
}

func newGuard(backend weir.Backend, s *fallback, f *guardFamily) *Guard {
	g := &Guard{backend: backend, fallback: s, guardFamily: f}
	g.Wrapper = weir.Wrap(backend, g.intercept)
	g.Adopt(g)
	return g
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
	if backend == nil || backend == (*weir.Limiter)(nil) {
		return nil, errors.New("fleet: the backend is nil; give NewGuard the one to guard")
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
	return newGuard(backend, s, &guardFamily{
		timeout: c.Timeout, onError: c.OnError,
		breaker: breaker{failures: uint32(c.Failures), interval: c.ProbeInterval, start: time.Now()},
	}), nil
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
	return newGuard(backend, s, g.guardFamily), nil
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

// Outage reports whether there is an outage now, how many have begun, and how
// many calls the fallback has answered. A monitor shows all three.
func (g *Guard) Outage() (active bool, outages, fallbacks int64) {
	p := g.breaker.phase()
	return p.open(), (int64(p) + 1) / 2, g.fallbacks.Load()
}

// Close stops the fallback's sweeper, drops the releases that wait for an outage to
// end, and returns nil. It leaves the backend open. It may be called twice, and calls
// made after it still decide correctly. On a plan it does nothing.
func (g *Guard) Close() error {
	if g.fallback.isPlan {
		return nil
	}
	g.kept.close()
	if local := g.fallback.local; local != nil {
		return local.close()
	}
	return nil
}
