package keyhash

import "math/bits"

// A Batch groups calls by key. The zero value is ready, and each Group reuses the memory of the last.
type Batch struct {
	Tags  []uint64 // of the distinct keys, in order of their first calls
	Calls []int64  // for each tag, how many calls have it
	KeyOf []int    // for each call, the position of its tag

	// index is an open-addressed set of positions in Tags. Each has 1 + base added, and
	// base rises past them all for the next batch, so the set needs no clearing.
	index []uint64
	base  uint64
}

// Group hashes the keys, one for each call, and counts the calls of each.
func (b *Batch) Group(h *Hasher, keys []string) {
	if len(keys) > cap(b.Tags) {
		n := 1 << bits.Len(uint(len(keys)-1))
		b.Tags, b.Calls, b.KeyOf, b.index = make([]uint64, n), make([]int64, n), make([]int, n), make([]uint64, 8*n)
	}
	tags, calls, keyOf, index := b.Tags[:len(keys)], b.Calls[:len(keys)], b.KeyOf[:len(keys)], b.index
	h.Tags(tags, keys)
	base, n := b.base+1, 0
	for i, tag := range tags {
		for at := int(tag >> 32); ; at++ {
			place := &index[at&(len(index)-1)]
			if *place < base {
				*place, tags[n], calls[n], keyOf[i] = base+uint64(n), tag, 1, n
				n++
				break
			}
			if k := int(*place - base); tags[k] == tag {
				calls[k]++
				keyOf[i] = k
				break
			}
		}
	}
	b.Tags, b.Calls, b.KeyOf, b.base = tags[:n], calls[:n], keyOf, base+uint64(n)
}
