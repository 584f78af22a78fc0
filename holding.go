package weir

import "sync/atomic"

// A holding is the units that one key's queue has charged ahead for its
// sleepers. They are not debt, so Settle must know them, and without a lock.
type holding struct {
	tag uint64
	// units rises before the buckets are charged, and falls after they are
	// given back to, so a Settle that overlaps either loses nothing.
	units atomic.Int64
	next  atomic.Pointer[holding]
	prev  *holding
}

// holdings lists every queue's holding, by the first six bits of its tag. It is
// written under the queues' lock, and read without. A holding that is removed
// keeps its next and is never added again, so a reader on it misses no other.
type holdings [64]atomic.Pointer[holding]

func (hs *holdings) first(tag uint64) *atomic.Pointer[holding] { return &hs[tag>>58] }

func (hs *holdings) add(h *holding, tag uint64) {
	h.tag = tag
	if next := hs.first(tag).Load(); next != nil {
		h.next.Store(next)
		next.prev = h
	}
	hs.first(tag).Store(h)
}

func (hs *holdings) remove(h *holding) {
	link, next := hs.first(h.tag), h.next.Load()
	if h.prev != nil {
		link = &h.prev.next
	}
	if link.Store(next); next != nil {
		next.prev = h.prev
	}
}

// units returns how many are held for a key's sleepers.
func (hs *holdings) units(tag uint64) int64 {
	for h := hs.first(tag).Load(); h != nil; h = h.next.Load() {
		if h.tag == tag {
			return h.units.Load()
		}
	}
	return 0
}
