package redislimit

import (
	"encoding/binary"
	"hash/maphash"
	"math/bits"
	"math/rand/v2"
	"slices"
	"sync"
)

// An id lets the script do a request once, however often it arrives. lua/ids.lua is the server's
// half. The zero id is none.
type id struct {
	client uint64
	lane   uint32
	number int64 // even, so that the next can undo it
}

func (i id) append(b []byte) []byte {
	return appendNumber(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(b, i.client), i.lane), i.number)
}

// lanes gives out ids. A key has one request at a time on each lane, and the server remembers
// one number for each lane that a key has seen. So keys are spread over many sets of lanes, and
// a request takes the lowest that is free in its set.
type lanes struct {
	client uint64
	seed   maphash.Seed
	sets   [256]laneSet
}

type laneSet struct {
	mu     sync.Mutex
	busy   []uint64 // a bit for each lane
	number int64    // the last that was given
}

func (ls *lanes) init() { ls.client, ls.seed = rand.Uint64(), maphash.MakeSeed() }

func (ls *lanes) of(key string) *laneSet {
	return &ls.sets[maphash.String(ls.seed, key)%uint64(len(ls.sets))]
}

// acquire gives r an id, if it has none.
func (ls *lanes) acquire(r *request) {
	if r.id.number != 0 {
		return
	}
	s := ls.of(r.key)
	s.mu.Lock()
	defer s.mu.Unlock()
	word := slices.IndexFunc(s.busy, func(w uint64) bool { return ^w != 0 })
	if word < 0 {
		word, s.busy = len(s.busy), append(s.busy, 0)
	}
	bit := bits.TrailingZeros64(^s.busy[word])
	s.busy[word] |= 1 << bit
	s.number += 2
	r.id = id{ls.client, uint32(64*word + bit), s.number}
}

// release takes away r's id, if it has one. It must never be sent with that again.
func (ls *lanes) release(r *request) {
	if r.id.number == 0 {
		return
	}
	s := ls.of(r.key)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.busy[r.id.lane/64] &^= 1 << (r.id.lane % 64)
	r.id = id{}
}
