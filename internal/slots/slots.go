// Package slots is a lock-free, open-addressed hash array of 64-bit words. It
// knows tags, flag bits and how to freeze and copy itself. It does not know what
// a payload means, so it knows no rule, algorithm or clock.
//
// A tag is a key's hash, and is never 0. A slot is a tag followed by a fixed
// number of state words, and is named by the index of its tag, called at. Slots
// are also numbered from 0: a slot's index is its number times the stride.
//
// An [Array] never grows and never deletes. Its owner replaces it instead:
// freeze it, copy the slots to keep into a new one, and publish that.
//
// # Invariants
//
//  1. A tag is written once, by compare-and-swap from 0, and its slot is never
//     reused. So a caller that has found a slot never touches another key's state.
//  2. An array always has an empty slot, so every probe ends.
//  3. A frozen word never changes again.
//  4. A word that is not zero never becomes zero.
//  5. A new array is private to the goroutine that fills it, which may use plain
//     writes. Once it is shared, its words are only read and written atomically.
package slots

import (
	"math/bits"
	"sync/atomic"

	"github.com/weir/weir/internal/hook"
)

// A state word is laid out as
//
//	| Frozen: 1 bit | Refused: 1 bit | payload: 62 bits |
//
// Payloads below PayloadEnd belong to the array's owner, for whom 0 and Touched
// must both mean unused. A payload from there up to firstLink marks the word as
// cleared, and its low bits hold a stamp. The stamp makes the compare-and-swap of a
// caller fail if it loaded the word before an earlier clearing. A payload from
// firstLink up is a link; see [Pair].
const (
	Frozen     = 1 << 63 // the array is being replaced
	Refused    = 1 << 62 // in a slot's first state word: the key has been denied
	PayloadEnd = 7 << 59
	firstLink  = 15 << 58
	Touched    = 1 // an unused payload that is not zero; see invariant 4
)

// First is the column of a slot's first state word. Column 0 is the tag.
const First = 1

// Cleared returns a state word that is cleared, with a stamp such as the time.
func Cleared(stamp int64) uint64 { return PayloadEnd | uint64(stamp)&(1<<58-1) }

func isCleared(word uint64) bool { return word&^(Frozen|Refused)-PayloadEnd < firstLink-PayloadEnd }

// Payload returns what a state word holds for the owner: 0 if it is cleared, and never 0 for a link.
func Payload(word uint64) int64 {
	if isCleared(word) {
		return 0
	}
	return int64(word &^ (Frozen | Refused))
}

// A Word is an atomic.Uint64 that can also be assigned to while its array is
// private, which is several times faster. It must be an element of a slice or a
// global variable, to be aligned on 32-bit platforms.
type Word uint64

// Load reads w atomically.
func (w *Word) Load() uint64 { return atomic.LoadUint64((*uint64)(w)) }

// CompareAndSwap sets w to next if it is old, and reports whether it was.
func (w *Word) CompareAndSwap(old, next uint64) bool {
	return atomic.CompareAndSwapUint64((*uint64)(w), old, next)
}

// An Array is a run of slots. The zero Array has none, and no room. Its words
// hold no pointers, so the garbage collector does not scan them.
type Array struct {
	// These are fixed before the array is shared. A lookup reads the first three.
	words  []Word
	slots  int
	stride int   // words per slot
	growAt int64 // the most tags that fit

	// spare is nil, or zeroed words for the next array, which takes them by swap.
	spare    atomic.Pointer[[]Word]
	freezing sharedWork

	// count is the tags written plus the inserts under way, never above growAt.
	count atomic.Int64
	// cleared counts the slots whose first state word is cleared. It is updated
	// after the word, so it may be briefly off.
	cleared atomic.Int64
}

// Len returns the number of slots.
func (a *Array) Len() int { return a.slots }

// Stride returns the number of words in a slot.
func (a *Array) Stride() int { return a.stride }

// GrowAt returns the most tags that fit.
func (a *Array) GrowAt() int64 { return a.growAt }

// Count returns the number of tags, counting inserts that are under way.
func (a *Array) Count() int64 { return a.count.Load() }

// Keys returns the number of tags whose slot has not been cleared.
func (a *Array) Keys() int64 { return max(a.count.Load()-max(a.cleared.Load(), 0), 0) }

// Word returns the word at an index: a slot's index plus a column.
func (a *Array) Word(i int) *Word { return &a.words[i] }

// Tag returns a slot's tag, or 0 if it is empty.
func (a *Array) Tag(at int) uint64 { return a.words[at].Load() }

// Home returns the number of the first slot to probe for tag, among that many.
// It depends on the tag's high bits.
func Home(tag uint64, slots int) int {
	i, _ := bits.Mul64(tag, uint64(slots))
	return int(i)
}

// Home returns the index of the first slot to probe for tag.
func (a *Array) Home(tag uint64) int { return Home(tag, a.slots) * a.stride }

// Find returns the index of tag's slot, or -1.
func (a *Array) Find(tag uint64) int {
	if at, found := a.Probe(tag, a.Home(tag)); found {
		return at
	}
	return -1
}

// Probe is the function [Probe] on a's words.
func (a *Array) Probe(tag uint64, at int) (end int, found bool) {
	return Probe(a.words, a.stride, tag, at)
}

// Probe returns the index of tag's slot, or else of the empty slot that tag would
// take. It starts at tag's home, or where an earlier probe for tag ended. It loads
// each tag once: a second load could miss tag itself being inserted.
func Probe(words []Word, stride int, tag uint64, at int) (end int, found bool) {
	for uint(at) < uint(len(words)) {
		if seen := words[at].Load(); seen == tag || seen == 0 {
			return at, seen != 0
		}
		if at += stride; at == len(words) {
			at = 0
		}
	}
	return 0, false // an array of no slots
}

// Insert returns the index of a slot for tag, or -1 if the array has no room, and
// reports whether it took the last of the room. It starts where Probe may.
func (a *Array) Insert(tag uint64, at int) (slot int, last bool) {
	for {
		n := a.count.Load()
		if n >= a.growAt {
			return -1, false
		}
		hook.At(hook.Reserve)
		if a.count.CompareAndSwap(n, n+1) {
			last = n+1 == a.growAt
			break
		}
	}
	for {
		found := a.words[at].Load()
		if found == 0 {
			hook.At(hook.Insert)
			if a.words[at].CompareAndSwap(0, tag) {
				return at, last
			}
			found = a.words[at].Load()
		}
		if found == tag {
			a.count.Add(-1)
			return at, false
		}
		if at += a.stride; at == len(a.words) {
			at = 0
		}
	}
}

// Swap replaces a state word if it is still old, which must not be frozen.
func (a *Array) Swap(at, column int, old, next uint64) bool {
	return a.SwapWord(&a.words[at+column], column, old, next)
}

// SwapWord is Swap for a column's word, be it in its slot or in a pair that has moved.
func (a *Array) SwapWord(w *Word, column int, old, next uint64) bool {
	hook.At(hook.Commit)
	if !w.CompareAndSwap(old, next) {
		return false
	}
	if column == First && isCleared(old) != isCleared(next) {
		if isCleared(next) {
			a.cleared.Add(1)
		} else {
			a.cleared.Add(-1)
		}
	}
	return true
}

// Touch marks a slot as in use, ahead of a write to anything but its first state
// word. It is only a hint for counting keys: the owner must look at all of a
// slot's state before it drops the slot.
func (a *Array) Touch(at int) {
	if old := a.words[at+First].Load(); old&Frozen == 0 && Payload(old) == 0 {
		a.Swap(at, First, old, Touched)
	}
}

// IsRefused reports whether a slot's Refused bit is set.
func (a *Array) IsRefused(at int) bool { return a.words[at+First].Load()&Refused != 0 }

// MarkRefused sets a slot's Refused bit. It reports false if the slot was frozen
// before that could be done.
func (a *Array) MarkRefused(at int) bool {
	for {
		old := a.words[at+First].Load()
		if old&Refused != 0 {
			return true
		}
		if old&Frozen != 0 {
			return false
		}
		if a.Swap(at, First, old, old|Refused) {
			return true
		}
	}
}
