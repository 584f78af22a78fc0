package fleet

import (
	"sync/atomic"
	"time"
)

// A breaker is a circuit breaker. While it is open, it lets only one call in each
// interval, a probe, reach the backend. It is lock-free, and a call to a healthy
// backend writes nothing to it.
type breaker struct {
	failures uint32 // how many consecutive failures open it
	interval time.Duration
	start    time.Time

	// state holds a breakerPhase in its high 32 bits. While the breaker is
	// closed, the low 32 bits count consecutive failures.
	state atomic.Uint64
	// nextProbe is when the next probe is due, measured from start. It is set
	// before the breaker opens. A caller claims the probe by advancing it with a
	// CAS.
	nextProbe atomic.Int64
}

// A breakerPhase counts the times that a breaker has opened or closed, so it is
// odd while the breaker is open. A call's result counts only in the phase that
// admitted the call, so a late result can neither end an outage nor begin
// another.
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

// isHealthy reports whether the breaker is closed, and the last call was answered.
func (b *breaker) isHealthy() bool {
	state := b.state.Load()
	return uint32(state) == 0 && !breakerPhase(state>>32).open()
}

// isIdle reports whether a probe has been due for a whole interval, with no call to make it.
func (b *breaker) isIdle() bool {
	return time.Since(b.start)-b.interval >= time.Duration(b.nextProbe.Load())
}

func (b *breaker) succeeded(p breakerPhase) {
	if p.open() {
		b.state.CompareAndSwap(p.word(), (p + 1).word())
	} else if old := b.state.Load(); old != p.word() && breakerPhase(old>>32) == p {
		b.state.CompareAndSwap(old, p.word()) // if the CAS fails, the next success clears the count
	}
}

func (b *breaker) failed(p breakerPhase) {
	for {
		old := b.state.Load()
		if breakerPhase(old>>32) != p {
			return
		}
		// The next probe is a full interval after the failure, however long the
		// call took.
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
