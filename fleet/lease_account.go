package fleet

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

// An account is what this node has and knows of one key.
//
// It holds at most two batches, counting those on their way from or to the
// backend: a refill first gives back the older, and does not start while
// another goroutine is giving back. The bounds in the package comment rest on
// that.
type account struct {
	tag uint64
	// held is the older batch and the newer; either may be nil. It and denied
	// are written under mu and read without it.
	held   [2]atomic.Pointer[batch]
	denied atomic.Pointer[denials]

	mu     sync.Mutex // never held across a backend call
	key    string     // a copy, made for the first batch and constant from then
	demand demand
	// changes counts what may have made a denial on its way here untrue.
	changes uint64
	// stops and resets count the calls that void a batch on its way here.
	stops, resets uint64
	refilling     bool
	returning     int  // goroutines that are giving back
	dropped       bool // from the table, so it must get no batch
}

// A leftover is the unspent part of a sealed batch.
type leftover struct {
	batch *batch
	units int64
}

// unspent returns the units in the batches, live or not.
func (a *account) unspent() (units int64) {
	for i := range a.held {
		if b := a.held[i].Load(); b != nil {
			units += max(b.left.Load(), 0)
		}
	}
	return units
}

// describe sets d to the decision on a call that has left that many units in b.
func (a *account) describe(d *weir.Decision, b *batch, left int64, now time.Duration) {
	latest := b // the backend's last word
	for i := range a.held {
		if other := a.held[i].Load(); other != b && other.live(now) {
			left += max(other.left.Load(), 0)
			if i == 1 {
				latest = other
			}
		}
	}
	*d = latest.taken
	d.Remaining = min(max(latest.backendLeft.Load()+left, 0), d.Limit)
	d.Fallback = b.taken.Fallback // see batch.sameWindow
	if b.pinned {
		d.UnixNano = b.taken.UnixNano
	} else {
		ageDecision(d, max(now-latest.received, 0))
	}
}

// hasEnough reports whether the newer batch has n units and is not running low.
func (a *account) hasEnough(n int64, now time.Duration) bool {
	b := a.held[1].Load()
	if !b.live(now) {
		return false
	}
	left := b.left.Load()
	return left >= n && !b.low(left)
}

// The methods below need mu.

// recordDemand adds to the demand what the batches have spent since it last did, and
// further units.
func (a *account) recordDemand(units int64, now, horizon time.Duration) {
	for i := range a.held {
		if b := a.held[i].Load(); b != nil {
			spent := b.units - b.left.Load()
			units, b.recorded = units+spent-b.recorded, spent
		}
	}
	a.demand.add(units, now, horizon)
}

// noteDirectCharge notes n units that were charged to the backend past the batches. A
// batch stops if the key cannot have had that many left.
func (a *account) noteDirectCharge(n int64) {
	for i := range a.held {
		if b := a.held[i].Load(); b != nil && b.backendLeft.Add(-min(n, b.backendLeft.Load()+1)) < 0 {
			b.expires.Store(batchStopped)
		}
	}
}

// invalidateDenials forgets the denials, and those on their way.
func (a *account) invalidateDenials() {
	a.changes++
	a.denied.Store(nil)
}

// stop ends spending from the batches, and from one on its way.
func (a *account) stop() {
	a.stops++
	a.demand.remaining = 0
	for i := range a.held {
		if b := a.held[i].Load(); b != nil {
			b.expires.Store(batchStopped)
		}
	}
}

// seal takes batch i out, and appends what is left of it to rest.
func (a *account) seal(rest []leftover, i int) []leftover {
	if b := a.held[i].Swap(nil); b != nil {
		if units := b.left.Swap(batchSealed); units > 0 {
			return append(rest, leftover{b, units})
		}
	}
	return rest
}

// expired reports whether there is a batch that can no longer be spent.
func (a *account) expired(now time.Duration) bool {
	older, newer := a.held[0].Load(), a.held[1].Load()
	return older != nil && !older.live(now) || newer != nil && !newer.live(now)
}

// holdsUnits reports whether the account has units, here or on their way.
func (a *account) holdsUnits() bool {
	return a.refilling || a.returning > 0 || a.held[0].Load() != nil || a.held[1].Load() != nil
}
