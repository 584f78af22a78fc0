package weir

import (
	"encoding/binary"
	"math"
	"slices"

	"github.com/cespare/xxhash/v2"
)

// This file is what a shard does when it holds its share of MaxKeys.

// A standing is how much a key deserves to stay. Keys are evicted from the
// lowest standing present and no other, so a flood of keys that are not
// throttled never displaces one that is.
type standing uint8

const (
	ordinary standing = iota
	refused
	blocked
)

func (a *array) standing(at int, now int64) standing {
	switch {
	case a.blockEnd(at) > now:
		return blocked
	case a.words[at+firstWord].Load()&refusedBit != 0:
		return refused
	}
	return ordinary
}

// rank orders keys of one standing, least used first: by the greatest share of
// a rule's capacity in use or, if blocked, by the time left. Ties fall by a
// salted hash, as evicting in slot order would leave long runs to probe.
func (a *array) rank(at int, now int64, salt uint64) uint64 {
	var weight float32
	if end := a.blockEnd(at); end > now {
		weight = float32(uint64(end - now))
	} else {
		for i := range a.layout.meters {
			m := &a.layout.meters[i]
			s := a.state(at, m)
			if t := max(now-m.base, m.notBefore(s)); m.idleAt(s) > t {
				weight = max(weight, float32(m.used(s, t))/float32(m.capacity))
			}
		}
	}
	var salted [8]byte
	binary.LittleEndian.PutUint64(salted[:], a.words[at].Load()^salt)
	return uint64(math.Float32bits(weight))<<32 | xxhash.Sum64(salted[:])>>32
}

// evict unmarks about an eighth of the kept keys, and at least one. Where more
// are used just as little, as in a flood, it takes up to three eighths, which
// saves two moves in three and their garbage.
func (m *move) evict(a *array, keep bitmap, now, kept int64, salt uint64) {
	each := func(visit func(slot, at int)) {
		for slot := keep.next(0, a.slots); slot < a.slots; slot = keep.next(slot+1, a.slots) {
			visit(slot, slot*a.stride)
		}
	}
	var counts [blocked + 1]int64
	each(func(_, at int) { counts[a.standing(at, now)]++ })
	lowest := ordinary
	for counts[lowest] == 0 {
		lowest++
	}

	// A sample finds the cut. Slots are in the order of a secret hash, so the
	// first few are as good as any.
	sample := make([]uint64, 0, 128)
	each(func(_, at int) {
		if len(sample) < cap(sample) && a.standing(at, now) == lowest {
			sample = append(sample, a.rank(at, now, salt))
		}
	})
	slices.Sort(sample)
	quantile := func(victims int64) int64 {
		return max(min(victims, counts[lowest]/2)*int64(len(sample))/counts[lowest]-1, 0)
	}
	last := quantile(kept / 8)
	for last < quantile(3*kept/8) && sample[last+1]>>32 == sample[last]>>32 {
		last++
	}
	cut := sample[last]

	each(func(slot, at int) {
		if a.standing(at, now) == lowest && a.rank(at, now, salt) <= cut {
			keep.clear(slot)
			m.evicted++
		}
	})
}

// A fullNote says that a full array under DenyNewKeys is not worth searching
// for room before a time, unless its count of freed has changed.
type fullNote struct {
	until int64
	freed uint32
}

// rest is the least time between two searches of a large array, so that a
// stream of new keys cannot keep it moving: 0.1 s at the default MaxKeys.
func (a *array) rest() int64 {
	if a.most < 1<<10 {
		return 0
	}
	return a.most * 25_000
}

// fullUntil returns when an array under DenyNewKeys will have room for a new
// key, which is no later than now if a move would make some.
func (a *array) fullUntil(now int64) int64 {
	if a.count.Load() < a.most {
		return now
	}
	note, freed := a.upkeep.full.Load(), a.upkeep.freed.Load()
	current := note != nil && note.freed == freed
	if current && now < note.until {
		return note.until
	}
	var keys int64
	first := int64(math.MaxInt64)
	for at := 0; at < len(a.words) && first > now; at += a.stride {
		if a.words[at].Load() != 0 {
			keys++
			first = min(first, a.idleAt(at))
		}
	}
	if first <= now || keys < a.most {
		return now
	}
	if current {
		first = max(first, now+a.rest())
	}
	a.upkeep.full.CompareAndSwap(note, &fullNote{until: first, freed: freed})
	return first
}
