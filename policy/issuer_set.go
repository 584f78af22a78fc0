package policy

import (
	"maps"
	"sync"
	"time"
)

// A ticketSet remembers ids for settledMemory or longer, and never forgets one for want of room. Each
// replica numbers its tickets in order, so it takes about a bit for each. The zero value is empty.
type ticketSet struct {
	mu     sync.Mutex
	blocks map[ticketID]*numberBlock
	swept  time.Time
}

const blockSize = 4096

// A numberBlock has a bit for each of blockSize numbers in a row.
type numberBlock struct {
	bits    [blockSize / 64]uint64
	changed time.Time
}

func blockOf(id ticketID) ticketID { return ticketID{id.issuer, id.number / blockSize} }

func (s *ticketSet) has(id ticketID) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	b := s.blocks[blockOf(id)]
	return b != nil && b.bits[id.number%blockSize/64]>>(id.number%64)&1 != 0
}

// add adds id, and reports whether it is new.
func (s *ticketSet) add(id ticketID, now time.Time) bool {
	now = now.Round(0) // tickets expire by the wall clock, even if it is set back
	s.mu.Lock()
	defer s.mu.Unlock()
	if now.Sub(s.swept).Abs() > time.Minute {
		s.swept = now
		maps.DeleteFunc(s.blocks, func(_ ticketID, b *numberBlock) bool { return now.Sub(b.changed) > settledMemory })
	}
	if s.blocks == nil {
		s.blocks = map[ticketID]*numberBlock{}
	}
	b := s.blocks[blockOf(id)]
	if b == nil {
		b = new(numberBlock)
		s.blocks[blockOf(id)] = b
	}
	if now.After(b.changed) {
		b.changed = now
	}
	word, bit := &b.bits[id.number%blockSize/64], uint64(1)<<(id.number%64)
	isNew := *word&bit == 0
	*word |= bit
	return isNew
}
