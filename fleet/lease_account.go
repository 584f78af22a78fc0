package fleet

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

// An account is this node's state for one key: its batches, its cached denials
// and an estimate of its demand.
//
// An account holds at most two batches, including any that is being fetched or
// given back. To ensure that, a refill first gives back the older batch, and does
// not start while another goroutine is giving one back. The bounds in the package
// comment depend on this.
//
// Every plan uses the same account for a key. Its live batches are all on the same terms,
// and calls on other terms go to the backend until those batches end.
type account struct {
	tag uint64
	// held is the older batch and the newer; either may be nil. It and denied
	// are written under mu and read without it.
	held   [2]atomic.Pointer[batch]
	denied atomic.Pointer[denials]

	mu     sync.Mutex // never held across a backend call
	key    string     // a copy, made for the first batch and constant from then
	demand demand
	// changes counts the events that can make a denial out of date. A denial is
	// cached only if changes did not move during the backend call.
	changes uint64
	// stops and resets let a refill notice what happened during its backend call.
	// After a stop the new batch must not be spent, and after a reset it is
	// discarded.
	stops, resets uint64
	refilling     bool
	returning     int  // goroutines that are giving back
	dropped       bool // removed from the table, so it must not be given a batch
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

// unspentOn is unspent for the batches on those terms.
func (a *account) unspentOn(t *terms) (units int64) {
	for i := range a.held {
		if b := a.held[i].Load(); b != nil && b.terms.id == t.id {
			units += max(b.left.Load(), 0)
		}
	}
	return units
}

// leasedToOthers reports whether there is a live batch on other terms.
func (a *account) leasedToOthers(t *terms, now time.Duration) bool {
	for i := range a.held {
		if b := a.held[i].Load(); b.live(now) && b.terms.id != t.id {
			return true
		}
	}
	return false
}

// describe sets d to the Decision for a call that was paid from b, after which b
// had left units.
func (a *account) describe(d *weir.Decision, b *batch, left int64, now time.Duration) {
	latest := b // the batch with the backend's most recent answer
	for i := range a.held {
		if other := a.held[i].Load(); other != b && other.serves(b.terms, now) {
			left += max(other.left.Load(), 0)
			if i == 1 {
				latest = other
			}
		}
	}
	*d = latest.taken
	d.Remaining = min(max(latest.backendLeft.Load(), -left), d.Limit-left) + left
	d.Fallback = b.taken.Fallback // see batch.sameWindow
	if b.pinned {
		d.UnixNano = b.taken.UnixNano
	} else {
		ageDecision(d, max(now-latest.received, 0))
	}
}

// foretell sets d to the answer to a peek, and reports true, if a batch could pay n units.
func (a *account) foretell(d *weir.Decision, t *terms, n int64, now time.Duration) bool {
	for i := range a.held {
		if b := a.held[i].Load(); b.serves(t, now) && b.left.Load() >= n {
			a.describe(d, b, max(b.left.Load(), 0), now)
			d.Level = 0
			return true
		}
	}
	return false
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

// The caller must hold a.mu for the methods below.

// recordDemand adds units to the demand estimate, along with whatever has been
// spent from the batches since the last call.
func (a *account) recordDemand(units int64, now, horizon time.Duration) {
	for i := range a.held {
		if b := a.held[i].Load(); b != nil {
			spent := b.units - b.left.Load()
			units, b.recorded = units+spent-b.recorded, spent
		}
	}
	a.demand.add(units, now, horizon)
}

// noteDirectCharge records that n units were charged to the backend directly, not
// through a batch. If that is more than the backend had left after a batch, the
// key may be in debt, so spending from that batch stops.
func (a *account) noteDirectCharge(n int64) {
	for i := range a.held {
		if b := a.held[i].Load(); b != nil && b.backendLeft.Add(-min(n, b.backendLeft.Load()+1)) < 0 {
			b.expires.Store(batchStopped)
		}
	}
}

// invalidateDenials drops the cached denials, and keeps backend calls that are in
// flight from caching theirs.
func (a *account) invalidateDenials() {
	a.changes++
	a.denied.Store(nil)
}

// stop ends spending from the batches, including one that is being fetched.
func (a *account) stop() {
	a.stops++
	a.demand.remaining = 0
	for i := range a.held {
		if b := a.held[i].Load(); b != nil {
			b.expires.Store(batchStopped)
		}
	}
}

// seal removes batch i, makes it unspendable, and appends its unspent units to
// rest.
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

// holdsUnits reports whether the account has a batch, or is fetching one or
// giving one back.
func (a *account) holdsUnits() bool {
	return a.refilling || a.returning > 0 || a.held[0].Load() != nil || a.held[1].Load() != nil
}
