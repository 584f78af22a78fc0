package weir

import (
	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slots"
)

// This file is the words that a slot has only while some key of its array needs them. A caller
// that finds one missing has the array rebuilt with it, and a later rebuild leaves it out again.

// extras is how many such words an array's slots have after their state words.
type extras uint32

const (
	noExtras     extras = iota
	withBlocks          // a block word
	withBookings        // that, and then a booked word
)

// widen rebuilds tag's array, a, with at least those extras, and with room if the key is new.
func (tb *table) widen(tag uint64, a *array, want extras, isNew bool, now int64) {
	if a.request.wantExtras.Load() < uint32(want) {
		a.request.wantExtras.Store(uint32(want))
	}
	if isNew {
		a.request.wantRoom.Store(true)
	}
	tb.rebuild(tb.shard(tag), a, now)
}

// extrasOf returns those that a slot needs at a Unix time.
func (a *array) extrasOf(at int, now int64) extras {
	switch {
	case a.hasBookings() && blockEnd(a.loadBooked(at)) >= now:
		return withBookings
	case a.blockEnd(at) > now:
		return withBlocks
	}
	return noExtras
}

func (a *array) hasBlocks() bool   { return a.extras >= withBlocks }
func (a *array) hasBookings() bool { return a.extras >= withBookings }

// blockColumn and bookedColumn return where a slot has those words, if it has them.
func (rs *ruleSet) blockColumn() int  { return slots.First + rs.words }
func (rs *ruleSet) bookedColumn() int { return slots.First + rs.words + 1 }

// blockEnd returns the Unix time at which a slot's block ends, or minTime.
func (a *array) blockEnd(at int) int64 {
	if !a.hasBlocks() {
		return minTime
	}
	return blockEnd(a.loadBlock(at))
}

// A block word is the frozen bit and 63 bits of time: the end of the block, in
// nanoseconds from minTime. So 0 and slots.Touched are blocks that ended long ago.
func blockWord(now, d int64) uint64 { return min(uint64(now-minTime)+uint64(d), slots.Frozen-1) }

func blockEnd(word uint64) int64 { return int64(word&^slots.Frozen) + minTime }

// loadBlock returns a slot's block word. The array must have them.
func (a *array) loadBlock(at int) uint64 { return a.Word(at + a.ruleSet.blockColumn()).Load() }

// swapBlock replaces a slot's block word if it is still old.
func (a *array) swapBlock(at int, old, next uint64) bool {
	return a.Swap(at, a.ruleSet.blockColumn(), old, next)
}

// loadBooked returns a slot's booked word, or 0 if it has none.
func (a *array) loadBooked(at int) uint64 {
	if !a.hasBookings() {
		return 0
	}
	hook.At(hook.Load)
	return a.bookedWord(at).Load()
}

// bookedWord returns a slot's. The array must have them.
func (a *array) bookedWord(at int) *slots.Word { return a.Word(at + a.ruleSet.bookedColumn()) }

// book records a reservation's turn, a Unix time, in a booked word, and returns the time that
// the word held. It reports false if the word is frozen: so are the state words then, which
// come before it.
//
// A booked word has the form of a block word, and is no earlier than any turn of its key that
// is pending. It changes before the state words do, so whoever has loaded a reservation's
// charge then finds its turn. Every booking raises it, if only by a nanosecond, so a
// reservation can tell whether it is still the last. A time that is too late only makes
// refunds smaller.
func book(word *slots.Word, turn int64) (before int64, ok bool) {
	for {
		hook.At(hook.Commit)
		old := word.Load()
		before, ok = blockEnd(old), old&slots.Frozen == 0
		if !ok || word.CompareAndSwap(old, bookedWord(turn, before)) {
			return before, ok
		}
	}
}

// unbook takes back what book did, and reports false if the word has changed since.
func unbook(word *slots.Word, turn, before int64) bool {
	hook.At(hook.Commit)
	return word.CompareAndSwap(bookedWord(turn, before), max(blockWord(before, 0), slots.Touched))
}

// bookedWord returns the word that book writes for a turn, if it held before.
func bookedWord(turn, before int64) uint64 { return blockWord(max(turn, before+1), 0) }
