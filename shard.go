package weir

import (
	"math/bits"
	"sync/atomic"
)

// This file is the lock-free table. It stores words and knows nothing of what
// they mean.
//
// Glossary
//
//	tag     a key's secret 64-bit hash, never 0. The key itself is not kept.
//	shard   a pointer to an array, alone on its cache line. The low bits of a
//	        tag pick the shard, and the high bits the first slot to probe.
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
//  4. A word or log that is not zero never becomes zero. Copying writes by CAS
//     from zero, so a copier that wakes late changes nothing.
//  5. An array is published only after every word of the old one is frozen and
//     every kept slot is copied. Any goroutine can do all of that alone.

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

const cacheLine = 64

type shard struct {
	current atomic.Pointer[array] // never nil; changed only by CAS, to a new array
	_       [cacheLine - bits.UintSize/8]byte
}

// An array is three cache lines long, so that the runtime aligns it to one.
type array struct {
	// Fixed before the array is shared. The first line is all that a call on a
	// known key reads.
	words  []atomic.Uint64
	slots  int
	stride int     // words per slot
	block  int     // index in a slot of its block word, or 0
	layout *layout // how to read the state words; opaque to the table
	// floor is when the array was planned. A caller's time is raised to it, as
	// its reading may be older than the sweep that dropped its key.
	floor int64

	logs     []atomic.Pointer[callLog] // logWidth for each slot
	logWidth int
	limit    int64 // keys that fit before a move is needed
	most     int64 // the shard's share of MaxKeys
	shared   bool  // stands for every shard that has never held a key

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

// home returns the first slot to probe for tag.
func (a *array) home(tag uint64) int {
	i, _ := bits.Mul64(tag, uint64(a.slots))
	return int(i) * a.stride
}

// find returns tag's slot, or -1.
func (a *array) find(tag uint64) int {
	words := a.words
	for at := a.home(tag); uint(at) < uint(len(words)); {
		switch words[at].Load() {
		case tag:
			return at
		case 0:
			return -1
		}
		if at += a.stride; at == len(words) {
			at = 0
		}
	}
	return -1 // an array of no slots
}

// place returns tag's slot, taking an empty one if it has none, and whether it
// did. The slot must be counted already.
func (a *array) place(tag uint64) (at int, taken bool) {
	for at = a.home(tag); ; {
		found := a.words[at].Load()
		if found == 0 {
			hook(pointInsert)
			if a.words[at].CompareAndSwap(0, tag) {
				return at, true
			}
			found = a.words[at].Load()
		}
		if found == tag {
			return at, false
		}
		if at += a.stride; at == len(a.words) {
			at = 0
		}
	}
}

// insert returns a slot for tag, or -1 if the array is at its limit.
func (a *array) insert(tag uint64) int {
	for {
		n := a.count.Load()
		if n >= a.limit {
			return -1
		}
		hook(pointReserve)
		if a.count.CompareAndSwap(n, n+1) {
			break
		}
	}
	at, taken := a.place(tag)
	if !taken {
		a.count.Add(-1)
	}
	return at
}

// keys returns how many keys the array holds.
func (a *array) keys() int64 { return max(a.count.Load()-max(a.vacant.Load(), 0), 0) }

func (a *array) bytes() int64 {
	return int64(cap(a.words))*8 + int64(cap(a.logs))*bits.UintSize/8
}

// log returns one of a slot's logs.
func (a *array) log(at, column int) *atomic.Pointer[callLog] {
	return &a.logs[at/a.stride*a.logWidth+column]
}

// swap replaces a state word that is not frozen, if it has not changed.
func (a *array) swap(at, column int, old, next uint64) bool {
	hook(pointCommit)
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

// A move says which slots of a frozen array live on, and in what array. All
// who meet it fill that one array together.
type move struct {
	to      *array
	keep    bitmap // by slot number in the old array
	copying chores

	swept, evicted int64
	sweptTo        int64 // see upkeep
}

// moved takes the place of a move that has been published.
var moved = new(move)

// finish copies the kept slots of from and publishes the result. It reports
// whether it was the first to do so. Unless convert is nil it copies each slot's
// state, and must write only by CAS from zero.
func (m *move) finish(s *shard, from *array, convert func(fromAt, toAt int)) bool {
	m.copying.do(from.slots, func(first, end int) {
		for slot := m.keep.next(first, end); slot < end; slot = m.keep.next(slot+1, end) {
			at := slot * from.stride
			toAt, _ := m.to.place(from.words[at].Load())
			hook(pointCopy)
			if convert != nil {
				convert(at, toAt)
				continue
			}
			for column := from.stride - 1; column >= firstWord; column-- {
				word := from.words[at+column].Load() &^ frozenBit
				if word == 0 || isVacant(word) {
					word = blank
				}
				m.to.words[toAt+column].CompareAndSwap(0, word)
			}
		}
	})
	hook(pointPublish)
	won := s.current.CompareAndSwap(from, m.to)
	from.move.Store(moved)
	return won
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
