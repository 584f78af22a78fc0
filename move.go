package weir

import (
	"math/bits"
	"sync/atomic"

	"github.com/weir/weir/internal/hook"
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
				hook.At(hook.Freeze)
				words[i].Or(frozenBit)
			}
		}
		for i := from * int(a.logWidth); i < to*int(a.logWidth); i++ {
			for g := a.logs[i].Load(); !g.IsFrozen(); g = a.logs[i].Load() {
				hook.At(hook.FreezeLog)
				a.logs[i].CompareAndSwap(g, g.Freeze())
			}
		}
	})
}

// A move is a planner's offer of an array to follow a frozen one. One offer
// wins, and anyone may publish it.
type move struct {
	to *array

	swept, evicted, evictedThrottled int64
	sweptTo                          int64 // see upkeep
}

// moved takes the place of a move that has been published.
var moved = new(move)

// publish makes m's array the shard's, and reports whether it was the first to.
func (m *move) publish(s *shard, from *array) bool {
	hook.At(hook.Publish)
	won := s.current.CompareAndSwap(from, m.to)
	from.move.Store(moved)
	return won
}

// slotsFrom returns the slots of a frozen array whose first payload is at least
// least, which is from blank to payloadEnd. It takes no branch on a slot's
// contents, which would often be mispredicted.
func (a *array) slotsFrom(least uint64) bitmap {
	found, words, stride := newBitmap(a.slots), a.words, a.stride
	for i := range found {
		part := words[64*i*stride : min(64*(i+1)*stride, len(words))]
		var set uint64
		for at := len(part) - stride + firstWord; uint(at) < uint(len(part)); at -= stride {
			_, within := bits.Sub64(part[at].Load()&^(frozenBit|refusedBit)-least, payloadEnd-least, 0)
			set, _ = bits.Add64(set, set, within)
		}
		found[i] = set
	}
	return found
}

// place writes a tag to the words of a private array, and returns its slot.
func place(words []atomicWord, slots, stride int, tag uint64) int {
	at := homeSlot(tag, slots) * stride
	for words[at] != 0 {
		if at += stride; at == len(words) {
			at = 0
		}
	}
	words[at] = atomicWord(tag)
	return at
}

// fill copies the kept slots of a frozen array into a, which is private. Their
// state must be words alone, and a's slots must begin with the same columns.
func (a *array) fill(from *array, keep bitmap) {
	if a.stride == pair {
		fillPairs(a.words, from.words, keep)
		return
	}
	for slot := keep.next(0, from.slots); slot < from.slots; slot = keep.next(slot+1, from.slots) {
		hook.At(hook.Copy)
		old := from.words[slot*from.stride:][:from.stride]
		at := place(a.words, a.slots, a.stride, old[0].Load())
		for column := firstWord; column < len(old); column++ {
			a.words[at+column] = thawed(old[column].Load())
		}
	}
}

// pair is the stride of a slot with one state word.
const pair = firstWord + 1

// fillPairs is fill for that stride, which as a constant saves a quarter of the time.
func fillPairs(words, old []atomicWord, keep bitmap) {
	for i, rest := range keep {
		for ; rest != 0; rest &= rest - 1 {
			hook.At(hook.Copy)
			at := (i*64 + bits.TrailingZeros64(rest)) * pair
			state := thawed(old[at+firstWord].Load())
			words[place(words, len(words)/pair, pair, old[at].Load())+firstWord] = state
		}
	}
}

// thawed returns what a frozen state word is copied as.
func thawed(word uint64) atomicWord {
	if word &^= frozenBit; word == 0 || isVacant(word) {
		return blank
	}
	return atomicWord(word)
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

func (b bitmap) count() (n int64) {
	for _, word := range b {
		n += int64(bits.OnesCount64(word))
	}
	return n
}
