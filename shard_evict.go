package weir

import (
	"encoding/binary"
	"math"
	"math/bits"
	"slices"
	"sync/atomic"

	"github.com/cespare/xxhash/v2"

	"github.com/weir/weir/internal/slots"
)

// This file is what a shard does when it holds its share of MaxKeys.

// A evictionClass is how much a key deserves to stay. Refused and blocked keys are
// throttled. While they hold no more than three quarters of a shard, only
// ordinary keys are evicted. The quarter that is left lets keys under their
// limit keep their counts, and keeps the moves far apart.
type evictionClass uint8

const (
	ordinary evictionClass = iota
	refused
	blocked
)

func (a *array) evictionClass(at int, now int64) evictionClass {
	switch {
	case a.blockEnd(at) > now:
		return blocked
	case a.IsRefused(at):
		return refused
	}
	return ordinary
}

// rank orders keys of one standing, nearest to unused first. An ordinary key
// weighs the greatest share of a rule's capacity that it uses, a refused key that
// share times how long it lasts, and a blocked key the time left. Ties fall by a
// salted hash, as evicting in slot order would leave long runs to probe.
func (a *array) rank(at int, of evictionClass, now int64, salt uint64) uint64 {
	var weight float32
	if of == blocked {
		weight = float32(uint64(a.blockEnd(at) - now))
	} else {
		for i := range a.ruleSet.meters {
			m := &a.ruleSet.meters[i]
			s := a.state(at, m)
			t := max(now-m.base, m.notBefore(s))
			if idle := m.idleAt(s); idle > t {
				share := float32(m.used(s, t)) / float32(m.capacity)
				if of == refused {
					share *= float32(idle - t)
				}
				weight = max(weight, share)
			}
		}
	}
	var salted [8]byte
	binary.LittleEndian.PutUint64(salted[:], a.Tag(at)^salt)
	return uint64(math.Float32bits(weight))<<32 | xxhash.Sum64(salted[:])>>32
}

// evict unmarks the throttled keys beyond their share, and then ordinary ones to
// make about an eighth of the kept keys, and at least one. Where more are used
// just as little, as in a flood, it takes up to three eighths, which saves two
// moves in three and their garbage.
func (r *rebuildResult) evict(a *array, keep slots.Set, now, kept int64, salt uint64) {
	var keys [blocked + 1]slots.Set
	for i := range keys {
		keys[i] = slots.NewSet(a.Len())
	}
	for slot := keep.Next(0, a.Len()); slot < a.Len(); slot = keep.Next(slot+1, a.Len()) {
		keys[a.evictionClass(slot*a.Stride(), now)].Add(slot)
	}
	drop := func(from evictionClass, least, most int64) {
		r.evicted += dropLowest(keep, keys[from], least, most, func(slot int) uint64 { return a.rank(slot*a.Stride(), from, now, salt) })
	}

	others := keys[ordinary].Count()
	excess := kept - others - a.maxKeys*3/4
	if excess > 0 {
		drop(refused, excess, excess)
	}
	if rest := excess - keys[refused].Count(); rest > 0 {
		rest += a.maxKeys / 16 // or every key that is refused later would go at the next move
		drop(blocked, rest, rest)
	}
	r.evictedThrottled = r.evicted
	if rest := max(kept/8, 1) - r.evicted; rest > 0 {
		least := max(min(rest, others/2), 1)
		drop(ordinary, least, max(min(3*kept/8, 3*others/4), least))
	}
}

// dropLowest unmarks in keep about least of the candidates, those of the lowest
// rank, and returns how many. It takes more if they weigh the same as the last
// of those, up to about most.
func dropLowest(keep, candidates slots.Set, least, most int64, rank func(slot int) uint64) (dropped int64) {
	count, end := candidates.Count(), 64*len(candidates)
	cut := uint64(math.MaxUint64)
	if least < count {
		// A sample finds the cut. Slots are in the order of a secret hash, so the
		// first few are as good as any. An exact number needs them all.
		sample := make([]uint64, 0, 128)
		if least == most {
			sample = slices.Grow(sample, int(count))
		}
		for slot := candidates.Next(0, end); slot < end && len(sample) < cap(sample); slot = candidates.Next(slot+1, end) {
			sample = append(sample, rank(slot))
		}
		slices.Sort(sample)
		quantile := func(victims int64) int64 { return max(victims*int64(len(sample))/count-1, 0) }
		last := quantile(least)
		for last < quantile(most) && sample[last+1]>>32 == sample[last]>>32 {
			last++
		}
		cut = sample[last]
	}
	for slot := candidates.Next(0, end); slot < end; slot = candidates.Next(slot+1, end) {
		if rank(slot) <= cut {
			keep.Remove(slot)
			dropped++
		}
	}
	return dropped
}

// A fullNote says that a full array under DenyNewKeys is not worth searching for
// room, except in the slots that have been refunded, reset or unblocked.
type fullNote struct {
	// until is searching, and then the Unix time before which no other slot is
	// idle. From then on it only falls. Searches that overlap share a note.
	until atomic.Int64
	// freed has a bit for each such slot. The note is in place before its search
	// begins, so either the search sees such a call or the call sees the note.
	freed []atomic.Uint64
}

const searching = minTime

func (a *array) newFullNote(until int64) *fullNote {
	note := &fullNote{freed: make([]atomic.Uint64, (a.Len()+63)/64)}
	note.until.Store(until)
	return note
}

// markFreed tells a full array that a slot may now be idle sooner than it was.
func (a *array) markFreed(at int) {
	if note := a.request.full.Load(); note != nil && at >= 0 {
		slot := at / a.Stride()
		note.freed[slot/64].Or(1 << (slot % 64))
	}
}

// reviewFreed returns now if a freed slot is idle. Otherwise it allows for those
// slots in the note's time, and returns that.
func (a *array) reviewFreed(note *fullNote, now int64) int64 {
	for i := range note.freed {
		for marks := note.freed[i].Load(); marks != 0; marks &= marks - 1 {
			bit, at := marks&-marks, (64*i+bits.TrailingZeros64(marks))*a.Stride()
			idle := a.idleAt(at)
			if idle <= now {
				return now
			}
			for next := max(idle, now+a.searchInterval()); ; {
				if seen := note.until.Load(); seen <= next || note.until.CompareAndSwap(seen, next) {
					break
				}
			}
			if note.freed[i].And(^bit); a.idleAt(at) < idle { // freed again meanwhile
				note.freed[i].Or(bit)
			}
		}
	}
	return note.until.Load()
}

// searchInterval is the least time between two searches of a large array, so that a
// stream of new keys cannot keep it moving: 26 ms at the default MaxKeys.
func (a *array) searchInterval() int64 {
	if a.maxKeys < 1<<10 {
		return 0
	}
	return a.maxKeys * 25_000
}

// fullUntil returns when an array under DenyNewKeys will have room for a new
// key, which is no later than now if a move would make some.
func (a *array) fullUntil(now int64) int64 {
	if a.Count() < a.maxKeys {
		return now
	}
	note := a.request.full.Load()
	again := note != nil
	if again && now < note.until.Load() {
		return a.reviewFreed(note, now)
	}
	if !again || note.until.Load() != searching {
		a.request.full.CompareAndSwap(note, a.newFullNote(searching))
		note = a.request.full.Load()
	}
	var keys int64
	first := int64(math.MaxInt64)
	for at := 0; at < a.Len()*a.Stride() && first > now; at += a.Stride() {
		if a.Tag(at) != 0 {
			keys++
			first = min(first, a.idleAt(at))
		}
	}
	if first <= now || keys < a.maxKeys {
		return now
	}
	if again {
		first = max(first, now+a.searchInterval())
	}
	note.until.CompareAndSwap(searching, first)
	return first
}
