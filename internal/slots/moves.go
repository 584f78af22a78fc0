package slots

import (
	"sync/atomic"

	"github.com/weir/weir/internal/hook"
)

// A Pair is a state word, and then a label that says how to read it. The label is written at
// most once, and before the state word has a payload above Touched. So within one pair equal
// words mean equal state, which a compare-and-swap relies on.
//
// To change the label, a caller fills in a new pair, and swaps the old one's state word for a
// link to that. A link never gives way to anything but a later link, so whoever has loaded the
// old state fails its swap.
type Pair [2]Word

// Pair returns the pair that starts at an index. It may hold a link.
func (a *Array) Pair(i int) *Pair { return (*Pair)(a.words[i:]) }

// IsLink reports whether a state word leads to another pair.
func IsLink(word uint64) bool { return word&^(Frozen|Refused) >= firstLink }

// Moves holds the pairs that an array's links lead to. None is ever reused: the next array has
// each pair back in its slot. The zero value is empty.
type Moves struct {
	newest atomic.Pointer[chunk]
	count  atomic.Int64
}

// A chunk holds the pairs with numbers from first on. Each is as long as all before it.
type chunk struct {
	first   int64
	pairs   []Pair
	earlier *chunk
}

const firstChunk = 4

// Len returns the number of pairs that have been added.
func (ms *Moves) Len() int64 { return ms.count.Load() }

// Bytes returns the memory of the pairs, and of the room for more.
func (ms *Moves) Bytes() int64 { return 16 * ms.newest.Load().end() }

func (c *chunk) end() int64 {
	if c == nil {
		return 0
	}
	return c.first + int64(len(c.pairs))
}

// Add fills in a new pair, which is private until its link has been swapped in.
func (ms *Moves) Add(word, label uint64) (p *Pair, link uint64) {
	number := ms.count.Add(1) - 1
	for c := ms.newest.Load(); c.end() <= number; c = ms.newest.Load() {
		ms.newest.CompareAndSwap(c, &chunk{c.end(), make([]Pair, max(c.end(), firstChunk)), c})
	}
	link = firstLink | uint64(number)
	p = ms.at(link)
	*p = Pair{Word(word), Word(label)}
	return p, link
}

func (ms *Moves) at(link uint64) *Pair {
	c, number := ms.newest.Load(), int64(link&^(Frozen|Refused)-firstLink)
	for number < c.first {
		c = c.earlier
	}
	return &c.pairs[number-c.first]
}

// Follow returns the pair that a link leads to in the end, and its state word.
func (ms *Moves) Follow(link uint64) (p *Pair, word uint64) {
	for word = link; IsLink(word); word = p[0].Load() {
		p = ms.at(word)
		hook.At(hook.Load)
	}
	return p, word
}

// Shorten makes a slot's pair, which holds a link, lead straight to a later one on its way.
func (p *Pair) Shorten(link uint64) {
	if old := p[0].Load(); old&^Refused < link {
		hook.At(hook.Commit)
		p[0].CompareAndSwap(old, link|old&Refused)
	}
}

// Freeze freezes the pairs that a slot's frozen word leads to, if it is a link.
func (ms *Moves) Freeze(word uint64) {
	for IsLink(word) {
		hook.At(hook.Freeze)
		word = atomic.OrUint64((*uint64)(&ms.at(word)[0]), Frozen)
	}
}

// Return replaces a link that Fill has copied to a private array by the frozen pair that it leads to.
func (ms *Moves) Return(p *Pair) {
	if link := uint64(p[0]); IsLink(link) {
		moved, word := ms.Follow(link)
		*p = Pair{thawed(word) | Word(link&Refused), Word(moved[1].Load())}
	}
}
