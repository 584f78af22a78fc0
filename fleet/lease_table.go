package fleet

import (
	"math"
	"math/bits"
	"sync"
	"sync/atomic"
	"time"
)

// accountTable is a fixed-size, set-associative cache of accounts. As in a
// weir.Limiter, a key is identified by its tag, a 64-bit hash with a secret seed.
type accountTable struct {
	slots      []atomic.Pointer[account] // written under mu, read without it
	sets, ways uint64
	mu         sync.Mutex // lock order: this, then an account's mu
	// occupied has a bit for each run of slots, set while the run holds an account, so
	// that a sweep costs next to nothing in an empty table. It is written under mu.
	occupied []atomic.Uint64
}

// runSlots is how many slots share a bit of accountTable.occupied.
const runSlots = 256

func (t *accountTable) init(maxKeys int) {
	t.ways = uint64(min(maxKeys, 8))
	t.sets = uint64(maxKeys) / t.ways
	t.slots = make([]atomic.Pointer[account], t.sets*t.ways)
	t.occupied = make([]atomic.Uint64, (len(t.slots)-1)/runSlots/64+1)
}

// run returns the slots that share a bit with slot i, and that bit and its word.
func (t *accountTable) run(i int) (slots []atomic.Pointer[account], word *atomic.Uint64, bit uint64) {
	r := i / runSlots
	return t.slots[r*runSlots : min((r+1)*runSlots, len(t.slots))], &t.occupied[r/64], 1 << (r % 64)
}

// all yields each account with its slot. It may miss those that are added meanwhile.
func (t *accountTable) all(yield func(int, *account) bool) {
	for w := range t.occupied {
		for word := t.occupied[w].Load(); word != 0; word &= word - 1 {
			first := (w*64 + bits.TrailingZeros64(word)) * runSlots
			slots, _, _ := t.run(first)
			for i := range slots {
				if a := slots[i].Load(); a != nil && !yield(first+i, a) {
					return
				}
			}
		}
	}
}

// first returns the index of the first slot in tag's set.
func (t *accountTable) first(tag uint64) int {
	i, _ := bits.Mul64(tag, t.sets)
	return int(i * t.ways)
}

func (t *accountTable) set(tag uint64) []atomic.Pointer[account] {
	return t.slots[t.first(tag):][:t.ways]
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

// open finds or adds an account. If the set is full it evicts the account with
// the lowest keepPriority. It returns nil if it cannot evict one because they
// hold units.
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
	_, word, bit := t.run(t.first(tag)) // a set lies within one run
	word.Or(bit)
	return a
}

// keepPriority ranks a slot for eviction, lowest first: an empty slot, then
// accounts by how busy they are, then those with cached denials. An account that
// holds units ranks +Inf, and is never evicted.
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
	if t.slots[i].Load() != a || !tryEvict(&t.slots[i]) {
		return
	}
	slots, word, bit := t.run(i)
	for j := range slots {
		if slots[j].Load() != nil {
			return
		}
	}
	word.And(^bit)
}

// tryEvict empties a slot unless its account holds units, and reports whether the
// slot is now empty. The caller must hold the table's mu.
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
