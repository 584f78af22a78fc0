package fleet

import (
	"sync/atomic"
	"time"
)

// A breaker keeps calls from a backend that keeps failing, but for one probe
// in each interval. It is lock-free, and a healthy call writes nothing.
type breaker struct {
	failures uint32 // in a row, that open it
	interval time.Duration
	start    time.Time

	// state holds a breakerPhase in its high half and, while that is closed, the
	// failures in a row in its low half.
	state atomic.Uint64
	// nextProbe is a time since start. It is set before the breaker opens, and
	// a probe is claimed by moving it on.
	nextProbe atomic.Int64
}

// A breakerPhase counts the times that a breaker has opened or closed. The
// result of a call counts only in the phase that admitted it, so stragglers
// neither end an outage nor begin another.
type breakerPhase uint32

func (p breakerPhase) open() bool { return p%2 == 1 }

// word returns the state at the start of p.
func (p breakerPhase) word() uint64 { return uint64(p) << 32 }

func (b *breaker) phase() breakerPhase { return breakerPhase(b.state.Load() >> 32) }

// admit reports whether a call may go to the backend.
func (b *breaker) admit() (breakerPhase, bool) {
	p := b.phase()
	if !p.open() {
		return p, true
	}
	now, due := time.Since(b.start), b.nextProbe.Load()
	return p, int64(now) >= due && b.nextProbe.CompareAndSwap(due, int64(now+b.interval))
}

func (b *breaker) succeeded(p breakerPhase) {
	if p.open() {
		b.state.CompareAndSwap(p.word(), (p + 1).word())
	} else if old := b.state.Load(); old != p.word() && breakerPhase(old>>32) == p {
		b.state.CompareAndSwap(old, p.word()) // if this loses, the next success does it
	}
}

func (b *breaker) failed(p breakerPhase) {
	for {
		old := b.state.Load()
		if breakerPhase(old>>32) != p {
			return
		}
		// A rest follows the failure, however long the call took.
		b.nextProbe.Store(int64(time.Since(b.start) + b.interval))
		next := old + 1
		if uint32(next) >= b.failures {
			next = (p + 1).word()
		}
		if p.open() || b.state.CompareAndSwap(old, next) {
			return
		}
	}
}
