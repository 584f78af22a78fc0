package weir

import (
	"encoding/binary"
	"math"
	"math/bits"
	"sync/atomic"

	"github.com/cespare/xxhash/v2"

	"github.com/weir/weir/internal/slots"
)

// This file makes room in a shard that holds its share of MaxKeys. Under EvictLeastUsed it chooses the
// keys that the shard's next array leaves out. Under DenyNewKeys it searches for an idle key, one
// whose state equals a new key's.

// An evictionClass says how strongly a key is protected from eviction. Refused and
// blocked keys are called throttled. While they fill no more than three quarters of
// a shard, only ordinary keys are evicted. The remaining quarter lets keys under
// their limit keep their counts, and keeps rebuilds infrequent.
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
	case a.IsRefused(at) || a.ruleSet.concurrent: // a key that is not idle has units out
		return refused
	}
	return ordinary
}

// rank orders the keys of one eviction class; the lowest is evicted first. The high
// 32 bits are a weight: for an ordinary key the greatest share of a rule's capacity
// that it uses, for a refused key that share times how long it will last, and for a
// blocked key the time left. The low 32 bits break ties by a salted hash, as
// evicting in slot order would leave long runs to probe.
func (a *array) rank(at int, of evictionClass, now int64, salt uint64) uint64 {
	var weight float32
	if of == blocked {
		weight = float32(uint64(a.blockEnd(at) - now))
	} else {
		for i, meters := 0, a.rules().meters; i < len(meters); i++ {
			m := &meters[i]
			s := a.state(at, m)
			t := max(now-m.base, m.notBefore(s))
			if idle := m.idleAt(s); idle > t {
				share := m.share(s, t)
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

// evict removes keys from keep until a sixteenth of the shard's places are free. It
// removes at least one. Freeing fewer would cost more, since each eviction copies the
// whole shard: as it is, a newcomer pays for sixteen keys. Throttled keys go first while
// they are beyond their share, and otherwise only ordinary keys do.
func (r *rebuildResult) evict(a *array, keep slots.Set, now, kept int64, salt uint64) {
	var keys [blocked + 1]slots.Set
	for i := range keys {
		keys[i] = slots.NewSet(a.Len())
	}
	for slot := keep.Next(0, a.Len()); slot < a.Len(); slot = keep.Next(slot+1, a.Len()) {
		keys[a.evictionClass(slot*a.Stride(), now)].Add(slot)
	}
	drop := func(from evictionClass, n int64) {
		r.evicted += keep.RemoveLowest(keys[from], n, func(slot int) uint64 { return a.rank(slot*a.Stride(), from, now, salt) })
	}

	room := a.maxKeys / 16
	needed := max(kept-a.maxKeys+room, 1)
	excessBlocked := keys[blocked].Count() - a.maxKeys*3/4
	switch excess := excessBlocked + keys[refused].Count(); {
	case excessBlocked > needed:
		drop(blocked, needed)
	case excessBlocked > 0:
		// Leave room in the share, or every key that is refused later would be the next to go.
		drop(blocked, excessBlocked+room)
	case excess > 0:
		drop(refused, min(excess, needed))
	}
	r.evictedThrottled = r.evicted
	if rest := needed - r.evicted; rest > 0 {
		drop(ordinary, max(min(rest, keys[ordinary].Count()/2), 1))
	}
}

// A fullNote caches the finding that a full array under DenyNewKeys has no idle key.
// Until it expires, only the slots that have since been refunded, reset or unblocked
// need to be looked at.
type fullNote struct {
	// until is the constant searching during the search, and then the Unix time before
	// which no other slot is idle. From then on it only falls. Searches that overlap
	// share a note.
	until atomic.Int64
	// freed has a bit for each slot to look at again. The note is in place before its
	// search begins, so either the search sees a refund or the refund sees the note.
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

// reviewFreed returns now if a slot marked as freed is idle. Otherwise it lowers the
// note's time to allow for those slots, unmarks them, and returns that time.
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
// stream of new keys cannot keep it rebuilding: 26 ms at the default MaxKeys.
func (a *array) searchInterval() int64 {
	if a.maxKeys < 1<<10 {
		return 0
	}
	return a.maxKeys * 25_000
}

// fullUntil returns the Unix time at which an array under DenyNewKeys will have room
// for a new key. That is no later than now if a rebuild would make room.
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
