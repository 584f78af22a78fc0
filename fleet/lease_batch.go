package fleet

import (
	"math"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

// A roundTrip is when a backend call began and ended, by this node's clock. The
// backend decided at some time in between. Like all the local times of Leases,
// both are measured from NewLeases.
type roundTrip struct{ sent, received time.Duration }

// A batch is units that the backend has charged and this node may spend.
type batch struct {
	roundTrip
	terms  *terms
	taken  weir.Decision
	units  int64
	window time.Duration // time from the charge until the first of the rules' windows ends
	// pinned is set if any rule is a sliding log. A log finds the entry to refund
	// by the exact time of the charge, so Decisions paid from this batch must
	// carry that time.
	pinned bool

	// expires is when spending stops. The only change made to it is to
	// batchStopped.
	expires atomic.Int64
	// backendLeft estimates the units that the key has left at the backend: the
	// Remaining reported with this batch, less what this node has since charged
	// there directly, plus what it has given back.
	backendLeft atomic.Int64
	// renewed is set by the one caller that asks for the next batch.
	renewed  atomic.Bool
	recorded int64 // units already counted as demand; guarded by the account's mu

	_ [64]byte
	// left is the number of unspent units, from 0 to units. It becomes
	// batchSealed for good when they are removed to be given back. It is the only
	// field that every call writes, so it has a cache line to itself.
	left atomic.Int64
	_    [56]byte
}

const (
	batchSealed  = -1
	batchStopped = math.MinInt64
)

func newBatch(taken weir.Decision, units int64, trip roundTrip, ttl time.Duration, t *terms) *batch {
	b := &batch{roundTrip: trip, terms: t, taken: taken, units: units, window: windowLeft(t.rules, taken.UnixNano)}
	for _, r := range t.rules {
		b.pinned = b.pinned || r.Algorithm == weir.AlgorithmSlidingLog
	}
	// The window is measured from when the request was sent, so the batch expires
	// no later than the window ends at the backend.
	b.expires.Store(int64(min(trip.received+ttl, trip.sent+b.window)))
	b.backendLeft.Store(taken.Remaining)
	b.left.Store(units)
	return b
}

// windowLeft returns how long a charge made at Unix time at, in nanoseconds,
// stays in the current window or log of every rule. Buckets set no bound. It
// returns 0 if a rule's algorithm or zone is unknown, so that nothing is leased
// under it.
func windowLeft(rules []weir.Rule, at int64) time.Duration {
	left := weir.Never
	for _, r := range rules {
		switch {
		case !leasable(r.Algorithm):
			return 0
		case r.Period <= 0:
		case r.Algorithm == weir.AlgorithmSlidingLog:
			left = min(left, r.Period)
		case r.Algorithm == weir.AlgorithmFixedWindow, r.Algorithm == weir.AlgorithmSlidingWindow, r.Algorithm == weir.AlgorithmCalendar:
			left = min(left, time.Duration(windowEnd(r, at)-at))
		}
	}
	return left
}

// leasable reports whether Leases knows how long a charge lasts under a.
func leasable(a weir.Algorithm) bool {
	switch a {
	case weir.AlgorithmTokenBucket, weir.AlgorithmLeakyBucket, weir.AlgorithmFixedWindow,
		weir.AlgorithmSlidingWindow, weir.AlgorithmSlidingLog, weir.AlgorithmCalendar:
		return true
	}
	return false
}

func (b *batch) live(now time.Duration) bool { return b != nil && int64(now) < b.expires.Load() }

// serves reports whether b, which may be nil, can pay for calls on those terms.
func (b *batch) serves(t *terms, now time.Duration) bool { return b.live(now) && b.terms.id == t.id }

// low reports whether left is few enough units that the next batch should be
// fetched.
func (b *batch) low(left int64) bool { return left <= b.units/4 }

// spend takes n units if the batch has them, and returns how many are left. n
// must not be negative.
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

// sameWindow reports whether d's charge is counted in the same window or log
// entry as the batch, and by the same limiter (a Guard's backend or its
// fallback). Only then can d be refunded into the batch.
func (b *batch) sameWindow(d *weir.Decision) bool {
	if b.pinned && d.UnixNano != b.taken.UnixNano || d.Fallback != b.taken.Fallback {
		return false
	}
	return d.UnixNano >= b.taken.UnixNano && uint64(d.UnixNano-b.taken.UnixNano) < uint64(b.window)
}

// forReturn returns the Decision with which to give back unspent units at the time now.
//
// A bucket refunds only what has not refilled since the charge, because the call may have
// done its work by then. These units did none, and a bucket that others keep busy still
// counts them all. So the Decision has no Level, and the latest time that still names the
// window that was charged. It keeps its time if a log needs that to find the entry, or if
// the rules have changed, since a rule added meanwhile was not charged.
func (b *batch) forReturn(now time.Duration) weir.Decision {
	d := b.taken
	d.Level = 0
	if !b.pinned && slices.Equal(b.terms.backend.Rules(), b.terms.rules) {
		ageDecision(&d, max(min(now-b.received, b.window-1), 0))
	}
	return d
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

// ageDecision adjusts d's time and ResetAfter for age having passed since it was
// made.
func ageDecision(d *weir.Decision, age time.Duration) {
	if d.UnixNano != 0 {
		d.UnixNano += int64(age)
	}
	if d.ResetAfter > 0 {
		d.ResetAfter = max(d.ResetAfter-age, 0)
	}
}

// restateLevel makes the Level of a call that cost n agree with its Remaining, which does
// not count this node's unspent units as in use.
func restateLevel(d *weir.Decision, n int64) {
	if n == 0 {
		d.Level = 0
	} else if d.Level > 0 {
		d.Level = max(d.Limit-d.Remaining, n)
	}
}
