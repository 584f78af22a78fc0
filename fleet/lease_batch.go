package fleet

import (
	"math"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

// A roundTrip is when a backend call began and ended, by this node's clock.
// The backend decided somewhere in between. Like every time in these files,
// they count from NewLeases.
type roundTrip struct{ sent, received time.Duration }

// A batch is units that the backend has charged and this node may spend.
type batch struct {
	roundTrip
	taken  weir.Decision
	units  int64
	window time.Duration // from taken to the end of the first window to close
	// pinned says that a rule is a log, which finds its entry by the very
	// instant of the charge, so decisions must keep that instant.
	pinned bool

	// expires is when spending stops. It only falls, to batchStopped.
	expires atomic.Int64
	// backendLeft is what the backend had left after this batch, less what this
	// node has since charged there directly, plus what it has given back.
	backendLeft atomic.Int64
	// renewed is set by the one caller that asks for the next batch.
	renewed  atomic.Bool
	recorded int64 // units already counted as demand, under the key's mutex

	_ [64]byte
	// left is the unspent units, from 0 to units, or batchSealed once they have
	// been taken out to be given back. That is final. It has a cache line to
	// itself, as nothing else is written on each call.
	left atomic.Int64
	_    [56]byte
}

const (
	batchSealed  = -1
	batchStopped = math.MinInt64
)

func newBatch(taken weir.Decision, units int64, trip roundTrip, ttl time.Duration, rules []weir.Rule) *batch {
	b := &batch{roundTrip: trip, taken: taken, units: units, window: windowLeft(rules, taken.UnixNano)}
	for _, r := range rules {
		b.pinned = b.pinned || r.Algorithm == weir.AlgorithmSlidingLog
	}
	// Counting from the question, the window ends no later here than there.
	b.expires.Store(int64(min(trip.received+ttl, trip.sent+b.window)))
	b.backendLeft.Store(taken.Remaining)
	b.left.Store(units)
	return b
}

// windowLeft returns for how long a charge at a Unix time stays in the window
// or log of every rule.
func windowLeft(rules []weir.Rule, at int64) time.Duration {
	left := weir.Never
	for _, r := range rules {
		switch {
		case r.Period <= 0:
		case r.Algorithm == weir.AlgorithmSlidingLog:
			left = min(left, r.Period)
		case r.Algorithm == weir.AlgorithmFixedWindow, r.Algorithm == weir.AlgorithmSlidingWindow:
			left = min(left, r.Period-(time.Duration(at)%r.Period+r.Period)%r.Period)
		}
	}
	return left
}

func (b *batch) live(now time.Duration) bool { return b != nil && int64(now) < b.expires.Load() }

// low reports whether it is time for the next batch, with that much left.
func (b *batch) low(left int64) bool { return left <= b.units/4 }

// spend takes n units, which is not negative, and returns how many are left.
func (b *batch) spend(n int64) (left int64, ok bool) {
	for {
		left = b.left.Load()
		if left < n {
			return 0, false
		}
		if n == 0 || b.left.CompareAndSwap(left, left-n) {
			return left - n, true
		}
	}
}

// sameWindow reports whether the backend counts what d charged in the same place as
// the batch.
func (b *batch) sameWindow(d *weir.Decision) bool {
	if b.pinned && d.UnixNano != b.taken.UnixNano || d.Fallback != b.taken.Fallback {
		return false
	}
	return d.UnixNano >= b.taken.UnixNano && uint64(d.UnixNano-b.taken.UnixNano) < uint64(b.window)
}

// refund puts back n units, unless that is more than has been spent.
func (b *batch) refund(n int64) bool {
	for {
		left := b.left.Load()
		if left == batchSealed || n > b.units-left {
			return false
		}
		if b.left.CompareAndSwap(left, left+n) {
			return true
		}
	}
}

// ageDecision restates d as of a later time.
func ageDecision(d *weir.Decision, age time.Duration) {
	if d.UnixNano != 0 {
		d.UnixNano += int64(age)
	}
	if d.ResetAfter > 0 {
		d.ResetAfter = max(d.ResetAfter-age, 0)
	}
}
