package policy

import (
	"maps"
	"sync"
	"time"
)

// settledMemory is how long it is remembered that a ticket has been settled. It is longer than any
// ticket of that request lasts, by a margin for clocks that differ.
const settledMemory = ticketLife + time.Minute

// A numberSet remembers numbers for settledMemory or longer, and never forgets one for want of room.
// Tickets are numbered in order, so it takes about a bit for each. The zero value is empty.
type numberSet struct {
	mu     sync.Mutex
	blocks map[uint64]*numberBlock
	swept  time.Time
}

const blockSize = 4096

// A numberBlock has a bit for each of blockSize numbers in a row.
type numberBlock struct {
	bits    [blockSize / 64]uint64
	changed time.Time
}

func (s *numberSet) has(n uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	b := s.blocks[n/blockSize]
	return b != nil && b.bits[n%blockSize/64]>>(n%64)&1 != 0
}

// add adds n, and reports whether it is new.
func (s *numberSet) add(n uint64, now time.Time) bool {
	now = now.Round(0) // tickets expire by the wall clock, even if it is set back
	s.mu.Lock()
	defer s.mu.Unlock()
	if now.Sub(s.swept).Abs() > time.Minute {
		s.swept = now
		maps.DeleteFunc(s.blocks, func(_ uint64, b *numberBlock) bool { return now.Sub(b.changed) > settledMemory })
	}
	if s.blocks == nil {
		s.blocks = map[uint64]*numberBlock{}
	}
	b := s.blocks[n/blockSize]
	if b == nil {
		b = new(numberBlock)
		s.blocks[n/blockSize] = b
	}
	if now.After(b.changed) {
		b.changed = now
	}
	word, bit := &b.bits[n%blockSize/64], uint64(1)<<(n%64)
	isNew := *word&bit == 0
	*word |= bit
	return isNew
}
