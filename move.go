package weir

import (
	"math/bits"
	"sync/atomic"
)

// This file is the table's part in a move: freezing, copying and publishing.
// rebuild.go decides what to keep.

// freeze makes every state word and log final, those of empty slots too: a tag
// may still be written, but no state can follow it.
//
//go:noinline // the closure of an inlined copy would keep its calls to hook
func (a *array) freeze() {
	a.freezing.do(a.slots, func(from, to int) {
		words, stride := a.words[from*a.stride:to*a.stride], a.stride
		for column := firstWord; column < stride; column++ {
			for i := column; i < len(words); i += stride {
				hook(pointFreeze)
				words[i].Or(frozenBit)
			}
		}
		for i := from * a.logWidth; i < to*a.logWidth; i++ {
			for g := a.logs[i].Load(); !g.isFrozen(); g = a.logs[i].Load() {
				hook(pointFreezeLog)
				a.logs[i].CompareAndSwap(g, g.freeze())
			}
		}
	})
}

// A move is a planner's offer of an array to follow a frozen one. One offer
// wins, and anyone may publish it.
type move struct {
	to *array

	swept, evicted int64
	sweptTo        int64 // see upkeep
}

// moved takes the place of a move that has been published.
var moved = new(move)

// publish makes m's array the shard's, and reports whether it was the first to.
func (m *move) publish(s *shard, from *array) bool {
	hook(pointPublish)
	won := s.current.CompareAndSwap(from, m.to)
	from.move.Store(moved)
	return won
}

// fill copies the kept slots of a frozen array into a, which is private and
// empty. Unless convert is nil, it copies each slot's state.
func (a *array) fill(from *array, keep bitmap, convert func(fromAt, toAt int)) {
	// Finding an empty slot in a bitmap takes no branch that is hard to predict.
	taken := newBitmap(a.slots + 1)
	for i, rest := range keep {
		for ; rest != 0; rest &= rest - 1 {
			hook(pointCopy)
			at := (i*64 + bits.TrailingZeros64(rest)) * from.stride
			tag := from.words[at].Load()
			slot := taken.nextClear(homeSlot(tag, a.slots))
			if slot == a.slots {
				slot = taken.nextClear(0)
			}
			taken.set(slot)
			toAt := slot * a.stride
			a.words[toAt] = atomicWord(tag)
			if convert != nil {
				convert(at, toAt)
				continue
			}
			for column := firstWord; column < from.stride; column++ {
				word := from.words[at+column].Load() &^ frozenBit
				if word == 0 || isVacant(word) {
					word = blank
				}
				a.words[toAt+column] = atomicWord(word)
			}
		}
	}
}

// chores shares a job that is safe to repeat among whoever turns up. Each takes
// parts that nobody has begun, then repeats any that are still not done, so
// nobody waits.
type chores struct {
	begun atomic.Uint32 // parts handed out; may pass their number
	done  atomic.Uint32 // a bit for each part that someone has finished
}

// do returns once work has been run over all of [0, n), by anyone.
func (c *chores) do(n int, work func(from, to int)) {
	size := max((n+31)/32, 64)
	parts := (n + size - 1) / size
	run := func(part int) {
		if c.done.Load()&(1<<part) == 0 {
			work(part*size, min((part+1)*size, n))
			c.done.Or(1 << part)
		}
	}
	for int(c.begun.Load()) < parts {
		if part := int(c.begun.Add(1)) - 1; part < parts {
			run(part)
		}
	}
	for part := range parts {
		run(part)
	}
}

type bitmap []uint64

func newBitmap(n int) bitmap { return make(bitmap, (n+63)/64) }
func (b bitmap) set(i int)   { b[i>>6] |= 1 << (i & 63) }
func (b bitmap) clear(i int) { b[i>>6] &^= 1 << (i & 63) }

// next returns the first bit set from i on, or at least end if none is before.
func (b bitmap) next(i, end int) int {
	for ; i < end; i = i&^63 + 64 {
		if rest := b[i>>6] >> (i & 63); rest != 0 {
			return i + bits.TrailingZeros64(rest)
		}
	}
	return end
}

// nextClear returns the first bit that is clear from i on. There must be one.
func (b bitmap) nextClear(i int) int {
	for ; ; i = i&^63 + 64 {
		if rest := ^b[i>>6] >> (i & 63); rest != 0 {
			return i + bits.TrailingZeros64(rest)
		}
	}
}
