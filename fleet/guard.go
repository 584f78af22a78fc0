package fleet

import (
	"cmp"
	"errors"
	"fmt"
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

var (
	// ErrOutage is wrapped by the error of a [Guard]'s correction that the backend has not
	// answered, and that cannot be sent later.
	ErrOutage = errors.New("fleet: the backend is unavailable")
	// ErrDropped is wrapped by the errors that report charges or corrections which will not
	// reach the backend. They are returned to a caller that is still there, and otherwise go
	// to OnError.
	ErrDropped = errors.New("fleet: entries were dropped from the journal")
)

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
// ProbeInterval while anyone waits.
//
// The fallback's Decisions have Fallback set. What [FallbackLocal] admits goes in a journal, as
// does each settlement, renewal, block and reset that cannot be sent; those then return nil. A
// key's entry is sent before the next call on that key, or else in the background. Only what
// would still count is charged.
//
// A Redis limiter makes each of them exactly once. Any other backend gets none twice, so one
// that is sent and fails is dropped, with [ErrOutage]. It charges all of its rules alike, with the
// most that any of them still counts.
//
// With [Leases], put the Guard inside: it then sees only the calls that need
// the server, and costs the others nothing.
//
// There is one breaker for the whole backend. If only some calls fail, as when one shard of
// a Cluster is down, outages can begin and end repeatedly, and during each the fallback
// answers for every key. Probes are real calls, so an idle Guard with an empty journal
// reports an outage until its next call. Claims that go to a server in one call have the
// shortest Timeout among their Guards.
//
// Callers see decisions and not errors, so a middleware's FailOpen does not apply. The
// fallback's decisions are settled, renewed and released like any others, also after the
// outage. Hand each claim's own Decision back unchanged.
type Guard struct {
	*weir.Wrapper
	backend  weir.Backend
	fallback *fallback
	*guardFamily
}

func newGuard(backend weir.Backend, f *guardFamily, isPlan bool) *Guard {
	g := &Guard{backend: backend, fallback: &fallback{guardFamily: f, backend: backend, isPlan: isPlan}, guardFamily: f}
	g.Wrapper = weir.Wrap(backend, g.intercept)
	g.Adopt(g)
	return g
}

// A guardFamily is what a Guard shares with its plans.
type guardFamily struct {
	root    weir.Backend // that of the Guard which is no plan
	clock   weir.Clock   // that of a backend which understands package replay, or nil
	mode    Fallback
	share   nodeShare
	timeout time.Duration
	onError func(error)

	breaker   breaker
	fallbacks atomic.Int64
	local     *localLimiter // the mirror; nil unless the mode is FallbackLocal
	journal   journal
	replayer  replayer
	sleepers  sleepers
	closing   sync.Once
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
	f := &guardFamily{
		root: backend, clock: clockOf(backend), mode: c.Fallback, share: nodeShare{int64(c.Node), int64(c.Nodes)}, timeout: c.Timeout, onError: c.OnError,
		breaker: breaker{failures: uint32(c.Failures), interval: c.ProbeInterval, start: time.Now()},
		journal: journal{maxBytes: c.MaxJournal, seed: maphash.MakeSeed()},
	}
	f.journal.wake = f.lookLater
	mirror := weir.Config{Rules: backend.Rules(), MaxKeys: c.MaxKeys, Clock: cmp.Or[weir.Clock](f.clock, wallClock{})}
	if err = mirror.Validate(); err == nil && c.Fallback == FallbackLocal {
		f.local, err = newLocalLimiter(backend, f.share, mirror)
	}
	if err != nil {
		return nil, fmt.Errorf("fleet: making the fallback: %w", err)
	}
	return newGuard(backend, f, false), nil
}

// guardedAlready reports whether b is or wraps a Guard. Guards cannot be nested: the outer one
// would take the inner one's fallback Decisions for its own.
func guardedAlready(b weir.Backend) bool {
	_, ok := b.(*Guard)
	return ok || b != nil && guardedAlready(unwrap(b))
}

// clockOf returns the first Clock among b and the backends that it wraps, or nil.
func clockOf(b weir.Backend) weir.Clock {
	if clock, ok := b.(weir.Clock); ok || b == nil {
		return clock
	}
	return clockOf(unwrap(b))
}

func unwrap(b weir.Backend) weir.Backend {
	if wrapper, ok := b.(interface{ Unwrap() weir.Backend }); ok {
		return wrapper.Unwrap()
	}
	return nil
}

type wallClock struct{}

func (wallClock) Now() time.Time { return time.Now() }

// now returns the Unix time by the backend's clock, or else by this machine's.
func (f *guardFamily) now() int64 {
	if f.clock == nil {
		return time.Now().UnixNano()
	}
	return f.clock.Now().UnixNano()
}

// WithRules returns a *Guard of a plan of g's backend, as made by [weir.WithRules]. The
// two have one breaker, one journal and the same counts. In an outage a key has one local usage,
// which each measures against the node's share of its own rules. A plan needs no Close.
func (g *Guard) WithRules(rules ...weir.Rule) (weir.Backend, error) {
	backend, err := weir.WithRules(g.backend, rules...)
	if err != nil {
		return nil, err
	}
	plan := newGuard(backend, g.guardFamily, true)
	// Make the local plan now, so that an outage brings no error that this call could give.
	if _, err := plan.fallback.currentShare(); err != nil {
		return nil, err
	}
	return plan, nil
}

// Outage reports whether there is an outage now, how many have begun, and how
// many calls the fallback has answered. A monitor shows all three.
func (g *Guard) Outage() (active bool, outages, fallbacks int64) {
	p := g.breaker.phase()
	return p.open(), (int64(p) + 1) / 2, g.fallbacks.Load()
}

// Journal reports for how many keys there is something to send to the backend, how many bytes
// that takes, and how many entries have been dropped so far. A monitor shows all three.
func (g *Guard) Journal() (keys, bytes, dropped int64) {
	return g.journal.keys.Load(), g.journal.bytes.Load(), g.journal.dropped.Load()
}

// Close sends the journal, so call it before the backend is closed. It gives up after a second
// without progress, or 30 s in all, and then returns an error that wraps [ErrDropped] and counts
// the rest. It also stops the fallback's sweeper, and leaves the backend open.
//
// It may be called twice. Calls made after it still decide, but nothing more is kept for later.
// On a plan it does nothing.
func (g *Guard) Close() (err error) {
	if g.fallback.isPlan {
		return nil
	}
	g.closing.Do(func() {
		if err = g.closeJournal(); g.local != nil {
			err = errors.Join(err, g.local.close())
		}
	})
	return err
}
