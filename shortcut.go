package weir

import (
	"sync/atomic"

	"github.com/weir/weir/internal/hook"
)

// shortcuts lead from a tag straight to the words of its shard's array. The way
// through the shard and the array's own fields reads two more cache lines, one
// after the other. Shortcuts are written only by moves, so they need no padding.
//
// They are a cache. Each layout has its own, so whatever they lead to is laid
// out alike. One that is out of date is harmless: an array is frozen before it
// is replaced, and the hot path decides nothing by a frozen word.
type shortcuts struct {
	byShard []shortcut
	mask    uint64 // the number of shards, less one
	stride  int    // words per slot
	// floor, from the layout's base, is no earlier than that of any array that a
	// shortcut has led to. It only rises, and is written before the shortcut
	// and read after it.
	floor atomic.Int64
}

// A shortcut leads nowhere, or to a published array that has no block words.
type shortcut struct {
	// words is nil while slots changes, and never returns to an earlier array.
	// So slots belongs to a pointer that is read both before and after it.
	words atomic.Pointer[atomicWord]
	slots atomic.Uint32
	// busy admits one writer. Nobody waits for it: other writers leave their
	// work to that one, and callers take the long way meanwhile.
	busy atomic.Bool
}

func newShortcuts(shards, stride int) *shortcuts {
	return &shortcuts{byShard: make([]shortcut, shards), mask: uint64(shards - 1), stride: stride}
}

// renew brings the shortcut to a shard up to date, unless c is nil. It must
// follow every move to or from c's layout, or an old array would be kept alive.
func (c *shortcuts) renew(s *shard) {
	if c == nil {
		return
	}
	for cut := &c.byShard[s.number]; ; {
		if hook.At(hook.LockDirectory); !cut.busy.CompareAndSwap(false, true) {
			return
		}
		a := s.current.Load()
		cut.words.Store(nil)
		if a.layout.shortcuts == c && a.slots > 0 && a.block == 0 {
			floor := a.floor - a.layout.base
			for seen := c.floor.Load(); seen < floor && !c.floor.CompareAndSwap(seen, floor); {
				seen = c.floor.Load()
			}
			cut.slots.Store(uint32(a.slots))
			hook.At(hook.WriteDirectory)
			cut.words.Store(&a.words[0])
		}
		hook.At(hook.LockDirectory)
		if cut.busy.Store(false); s.current.Load() == a {
			return
		}
	}
}
