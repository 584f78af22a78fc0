package fleet

import (
	"math"
	"math/bits"
	"sync"
	"sync/atomic"
	"time"
)

// accountTable is a set-associative cache of accounts, of fixed size. A key is
// known by its tag, a secret 64-bit hash, as it is in a weir.Limiter.
type accountTable struct {
	slots      []atomic.Pointer[account] // written under mu, read without it
	sets, ways uint64
	mu         sync.Mutex // taken before any account's
}

func (t *accountTable) init(maxKeys int) {
	t.ways = uint64(min(maxKeys, 8))
	t.sets = uint64(maxKeys) / t.ways
	t.slots = make([]atomic.Pointer[account], t.sets*t.ways)
}

func (t *accountTable) set(tag uint64) []atomic.Pointer[account] {
	i, _ := bits.Mul64(tag, t.sets)
	return t.slots[i*t.ways : (i+1)*t.ways]
}

// find returns the account with that tag, or nil.
func (t *accountTable) find(tag uint64) *account {
	set := t.set(tag)
	for i := range set {
		if a := set[i].Load(); a != nil && a.tag == tag {
			return a
		}
	}
	return nil
}

// open finds or adds an account. In a full set it replaces the one in least
// demand, denied keys last and those with units never; so it may return nil.
func (t *accountTable) open(tag uint64, now time.Duration) *account {
	t.mu.Lock()
	defer t.mu.Unlock()
	if a := t.find(tag); a != nil {
		return a
	}
	var slot *atomic.Pointer[account]
	set, least := t.set(tag), math.Inf(1)
	for i := range set {
		if worth := keepPriority(set[i].Load(), now); worth < least {
			slot, least = &set[i], worth
		}
	}
	if slot == nil || !tryEvict(slot) {
		return nil
	}
	a := &account{tag: tag, demand: demand{at: now}}
	slot.Store(a)
	return a
}

func keepPriority(a *account, now time.Duration) float64 {
	if a == nil {
		return -1
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case a.holdsUnits():
		return math.Inf(1)
	case a.denied.Load().live(now):
		return busyStreak + 1
	}
	return float64(a.demand.streak)
}

// drop empties slot i if it holds a, and a has no units.
func (t *accountTable) drop(i int, a *account) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.slots[i].Load() == a {
		tryEvict(&t.slots[i])
	}
}

// tryEvict empties a slot unless its account has units. It needs the table's mu.
func tryEvict(slot *atomic.Pointer[account]) bool {
	a := slot.Load()
	if a == nil {
		return true
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.holdsUnits() {
		return false
	}
	a.dropped = true
	slot.Store(nil)
	return true
}
