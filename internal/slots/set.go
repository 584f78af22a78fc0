package slots

import (
	"math"
	"math/bits"
	"slices"
)

// A Set is a bitmap of slot numbers.
type Set []uint64

// NewSet returns an empty set for that many slots.
func NewSet(slots int) Set { return make(Set, (slots+63)/64) }

// Add puts a slot in the set.
func (s Set) Add(slot int) { s[slot>>6] |= 1 << (slot & 63) }

// Remove takes a slot out of the set.
func (s Set) Remove(slot int) { s[slot>>6] &^= 1 << (slot & 63) }

// Next returns the first member from slot on, or at least end if none is before end.
func (s Set) Next(slot, end int) int {
	for ; slot < end; slot = slot&^63 + 64 {
		if rest := s[slot>>6] >> (slot & 63); rest != 0 {
			return slot + bits.TrailingZeros64(rest)
		}
	}
	return end
}

// Count returns the number of members.
func (s Set) Count() (n int64) {
	for _, word := range s {
		n += int64(bits.OnesCount64(word))
	}
	return n
}

// RemoveLowest removes from s the n > 0 candidates of lowest rank, or all if there are
// no more, and returns how many it removed.
func (s Set) RemoveLowest(candidates Set, n int64, rank func(slot int) uint64) int64 {
	// A slot's number replaces the lowest bits of its rank, which only break ties.
	end := 64 * len(candidates)
	slotMask := uint64(1)<<bits.Len(uint(end)) - 1
	lowest, cutoff := make([]uint64, 0, 2*n), uint64(math.MaxUint64)
	trim := func() {
		if int64(len(lowest)) > n {
			slices.Sort(lowest)
			lowest, cutoff = lowest[:n], lowest[n]
		}
	}
	for slot := candidates.Next(0, end); slot < end; slot = candidates.Next(slot+1, end) {
		if ranked := rank(slot)&^slotMask | uint64(slot); ranked < cutoff {
			if lowest = append(lowest, ranked); len(lowest) == cap(lowest) {
				trim()
			}
		}
	}
	trim()
	for _, ranked := range lowest {
		s.Remove(int(ranked & slotMask))
	}
	return int64(len(lowest))
}
