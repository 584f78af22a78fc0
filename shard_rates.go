package weir

import (
	"math/bits"
	"sync/atomic"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slots"
)

// This file is how an array stores the buckets of a limiter that has plans.
//
// Such a bucket is a slots.Pair: its timestamp, labelled with the rateID of the rate that it
// counts in. A key that takes on another rate moves to a new pair, which costs the same in an
// array of any size. The kernel does not follow links, so a moved key takes the general path
// until a rebuild has put it back.

// plannedBuckets is what an array has besides its slots, if its rule set has planned buckets.
type plannedBuckets struct {
	rates *rateSet // has every rate that a label names; see table.ratesFor
	moves slots.Moves
	// detours counts the calls that have had to follow a link.
	detours atomic.Int64
}

// isWorn reports whether moves and detours have cost as much as a rebuild would. That also
// bounds the memory of the moves.
func (a *array) isWorn() bool { return a.planned != nil && a.wearLeft() < 0 }

func (a *array) wearLeft() int64 {
	return int64(2*a.Len()+32) - a.planned.moves.Len() - a.planned.detours.Load()
}

// hasMoves reports whether some key may have left its pair.
func (a *array) hasMoves() bool { return a.planned != nil && a.planned.moves.Len() > 0 }

// pairOf returns the pair in which a cell of a planned bucket was found.
func (a *array) pairOf(c *cell, at int, m *meter) *slots.Pair {
	if c.moved != nil {
		return c.moved
	}
	return a.Pair(at + m.column)
}

// loadRate completes the cell of a planned bucket, whose word has been loaded from its slot.
func (c *cell) loadRate(a *array, at int, m *meter) {
	if slots.IsLink(c.word) {
		c.moved, c.word = a.planned.moves.Follow(c.word)
	}
	if id := a.pairOf(c, at, m)[1].Load() &^ slots.Frozen; id != m.check.rateID && slots.Payload(c.word) > slots.Touched {
		c.rate = a.planned.rates.find(id)
	}
}

// label reports whether a pair counts in m's rate, and makes it do so if it has no rate yet.
func (a *array) label(p *slots.Pair, m *meter) bool {
	if old := p[1].Load(); old <= slots.Touched {
		a.planned.rates.add(m.check.rateID, &m.bucket)
		hook.At(hook.AddRate)
		p[1].CompareAndSwap(old, m.check.rateID)
	}
	return p[1].Load() == m.check.rateID
}

// move replaces a cell by a word that counts in m's rate, and reports false if it had changed.
func (a *array) move(c *cell, at int, m *meter, word uint64) bool {
	a.planned.rates.add(m.check.rateID, &m.bucket)
	hook.At(hook.AddRate)
	p, link := a.planned.moves.Add(word, m.check.rateID)
	if !a.swap(c, at, m, link|c.word&slots.Refused) {
		return false
	}
	if c.moved != nil {
		a.Pair(at + m.column).Shorten(link)
	}
	*c = cell{word: word, moved: p}
	return true
}

// eachPair visits the planned buckets of a range of slot numbers.
func (a *array) eachPair(from, to int, visit func(*slots.Pair)) {
	for i := range a.ruleSet.meters {
		if m := &a.ruleSet.meters[i]; m.namesRate() {
			for slot := from; slot < to; slot++ {
				visit(a.Pair(slot*a.Stride() + m.column))
			}
		}
	}
}

// ratesFor returns the set of rates for a new array. That is the table's, which stays in the cache.
func (tb *table) ratesFor(a *array) *rateSet {
	tb.retireRates(a.Len() * len(tb.shards))
	return tb.rates.Load()
}

// retireRates starts the table's rates afresh if they outnumber its size in slots. Rebuilds then
// leave behind those that no key has any more.
func (tb *table) retireRates(size int) {
	if rates := tb.rates.Load(); rates.count.Load() > int64(size) {
		tb.rates.CompareAndSwap(rates, new(rateSet))
	}
}

// hasOldRates reports whether a keeps a set of rates alive that the table has replaced.
func (tb *table) hasOldRates(a *array) bool {
	return a.planned != nil && a.planned.rates != tb.rates.Load()
}

// A rateSet finds a rate by its ID. It is a binary trie that only grows, so it needs no lock.
type rateSet struct {
	root  atomic.Pointer[rateNode]
	count atomic.Int64
}

type rateNode struct {
	id       uint64
	rate     gcra
	children [2]atomic.Pointer[rateNode]
}

// search returns the node with an ID, or else nil and the place for it.
func (s *rateSet) search(id uint64) (*rateNode, *atomic.Pointer[rateNode]) {
	const scatter = 0x9e3779b97f4a7c15 // an odd number, so that each ID has its own path
	for place, path := &s.root, id*scatter; ; path = bits.RotateLeft64(path, 1) {
		node := place.Load()
		if node == nil || node.id == id {
			return node, place
		}
		place = &node.children[path>>63]
	}
}

// find returns a rate that has been added. Its phase may be that of any base.
func (s *rateSet) find(id uint64) *gcra {
	node, _ := s.search(id)
	return &node.rate
}

func (s *rateSet) add(id uint64, rate *gcra) {
	for node, place := s.search(id); node == nil; node, place = s.search(id) {
		if place.CompareAndSwap(nil, &rateNode{id: id, rate: *rate}) {
			s.count.Add(1)
		}
	}
}
