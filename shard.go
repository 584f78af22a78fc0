package weir

import (
	"math/bits"
	"sync/atomic"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slidinglog"
)

// This file is the lock-free table. It stores words and knows nothing of what
// they mean.
//
// Glossary
//
//	tag     a key's secret 64-bit hash, never 0. The key itself is not kept.
//	shard   a pointer to an array, alone on its cache line. The middle bits of
//	        a tag pick the shard, and the high bits the first slot to probe.
//	array   an open-addressed run of slots. It holds no pointers unless a rule
//	        is a sliding log, so the garbage collector does not scan it.
//	slot    a tag, then the key's state words, then a block word if any key of
//	        the array is blocked. It is named by the index of its tag.
//	move    the replacement of one array by another, which is how a shard
//	        grows, shrinks, is swept, evicts and changes rules.
//
// Invariants
//
//  1. A tag is written once, by CAS from 0, and its slot is never reused. So a
//     caller that has found a slot can never touch another key's state.
//  2. An array always has an empty slot, so every probe ends.
//  3. A frozen word or log never changes again.
//  4. A word or log that is not zero never becomes zero.
//  5. An array is private to its planner until every word of the old one is
//     frozen and every kept slot is copied. Any goroutine can do all of that
//     alone. From then on its words are only read and written atomically.

// A state word is
//
//	| frozen: 1 bit | refused: 1 bit | payload: 62 bits |
//
// Only a slot's first state word uses refused, which protects the key from
// eviction. Payloads below payloadEnd belong to the rules, for which 0 and
// blank mean unused. A payload from payloadEnd up marks the word as vacant:
// unused, and cleared at the time in its low bits. That time keeps a caller
// who loaded the word before an earlier clearing from taking it as unchanged.
//
// A block word is the frozen bit and 63 bits of time; see blockWord.
const (
	frozenBit  = 1 << 63
	refusedBit = 1 << 62
	payloadEnd = 7 << 59
	blank      = 1

	firstWord = 1 // index in a slot of its first state word
)

func vacantWord(now int64) uint64 { return payloadEnd | uint64(now)&(1<<59-1) }

func isVacant(word uint64) bool { return word&^(frozenBit|refusedBit) >= payloadEnd }

// payload returns what a state word holds for its rule.
func payload(word uint64) int64 {
	if isVacant(word) {
		return 0
	}
	return int64(word &^ (frozenBit | refusedBit))
}

// An atomicWord is an atomic.Uint64 that can also be assigned to, which is
// several times quicker, while its array is private. It must be an element of a
// slice, to be aligned on 32-bit platforms.
type atomicWord uint64

func (w *atomicWord) Load() uint64   { return atomic.LoadUint64((*uint64)(w)) }
func (w *atomicWord) Or(mask uint64) { atomic.OrUint64((*uint64)(w), mask) }
func (w *atomicWord) CompareAndSwap(old, next uint64) bool {
	return atomic.CompareAndSwapUint64((*uint64)(w), old, next)
}

const (
	cacheLine  = 64
	shardShift = 32 // leaves 18 bits for the slot above those of the most shards
)

type shard struct {
	current atomic.Pointer[array] // never nil; changed only by CAS, to a new array
	number  int
	_       [cacheLine - 2*bits.UintSize/8]byte
}

// An array is three cache lines long, so that the runtime aligns it to one.
type array struct {
	// Fixed before the array is shared. A call on a known key reads only the
	// first line, and none of it if it takes a shortcut.
	words  []atomicWord
	slots  int
	stride int     // words per slot
	block  int     // index in a slot of its block word, or 0
	layout *layout // how to read the state words; opaque to the table
	// floor is when the array was planned. A caller's time is raised to it, as
	// its reading may be older than the sweep that dropped its key.
	floor int64

	logs     []atomic.Pointer[slidinglog.Log] // logWidth for each slot
	limit    int64                            // keys that fit before a move is needed
	most     int64                            // the shard's share of MaxKeys
	logWidth int32
	shared   bool // stands for every shard that has never held a key

	// spare is nil, or zero words for the next array. A planner takes it by swap.
	spare atomic.Pointer[[]atomicWord]
	// move is nil, then the one move that won, then moved once that is
	// published, so that a stalled caller keeps no later array alive.
	move     atomic.Pointer[move]
	freezing chores

	// count is the tags written plus the inserts under way, never above limit.
	count atomic.Int64
	// vacant is the slots whose first word is vacant. It may trail them.
	vacant atomic.Int64

	upkeep upkeep // requests to whoever plans the move; opaque to the table
}

// homeSlot returns the number of the first slot to probe for tag.
func homeSlot(tag uint64, slots int) int {
	i, _ := bits.Mul64(tag, uint64(slots))
	return int(i)
}

func (a *array) home(tag uint64) int { return homeSlot(tag, a.slots) * a.stride }

// find returns tag's slot, or -1.
func (a *array) find(tag uint64) int {
	if at, found := probe(a.words, a.stride, tag, a.home(tag)); found {
		return at
	}
	return -1
}

// probe returns tag's slot, or else the empty one that it would take. It starts
// at tag's home, or wherever an earlier probe for tag ended.
func probe(words []atomicWord, stride int, tag uint64, at int) (end int, found bool) {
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

// insert returns a slot for tag, or -1 if the array is at its limit, and whether
// it took the last. It starts where probe may.
func (a *array) insert(tag uint64, at int) (slot int, last bool) {
	for {
		n := a.count.Load()
		if n >= a.limit {
			return -1, false
		}
		hook.At(hook.Reserve)
		if a.count.CompareAndSwap(n, n+1) {
			last = n+1 == a.limit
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

// keys returns how many keys the array holds.
func (a *array) keys() int64 { return max(a.count.Load()-max(a.vacant.Load(), 0), 0) }

func (a *array) bytes() int64 {
	if a.shared {
		return 0
	}
	words := cap(a.words)
	if spare := a.spare.Load(); spare != nil {
		words += cap(*spare)
	}
	return sizeOf[array](1) + int64(words)*8 + int64(cap(a.logs))*bits.UintSize/8
}

// log returns one of a slot's logs.
func (a *array) log(at, column int) *atomic.Pointer[slidinglog.Log] {
	return &a.logs[at/a.stride*int(a.logWidth)+column]
}

// swap replaces a state word that is not frozen, if it has not changed.
func (a *array) swap(at, column int, old, next uint64) bool {
	hook.At(hook.Commit)
	if !a.words[at+column].CompareAndSwap(old, next) {
		return false
	}
	if column == firstWord && isVacant(old) != isVacant(next) {
		if isVacant(next) {
			a.vacant.Add(1)
		} else {
			a.vacant.Add(-1)
		}
	}
	return true
}

// inUse reports whether a slot's first word has been written and not vacated.
func (a *array) inUse(at int) bool { return payload(a.words[at+firstWord].Load()) != 0 }

// touch marks a slot as in use ahead of a write that is not to its first word.
// It is only a hint for counting: moves look at every word before dropping one.
func (a *array) touch(at int) {
	if old := a.words[at+firstWord].Load(); old&frozenBit == 0 && payload(old) == 0 {
		a.swap(at, firstWord, old, blank)
	}
}

// markRefused sets a slot's refused bit, and reports false if it is frozen.
func (a *array) markRefused(at int) bool {
	for {
		old := a.words[at+firstWord].Load()
		if old&refusedBit != 0 {
			return true
		}
		if old&frozenBit != 0 {
			return false
		}
		if a.swap(at, firstWord, old, old|refusedBit) {
			return true
		}
	}
}
