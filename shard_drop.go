package weir

import (
	"cmp"
	"encoding/binary"
	"math"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"github.com/cespare/xxhash/v2"

	"github.com/weir/weir/internal/slots"
)

// This file keeps memory bounded, by choosing when and which keys a rebuild drops.
// Sweeps come first.

// sweep drops the keys that have been idle for at least grace.
func (tb *table) sweep(grace time.Duration) {
	tb.renew()
	now, size := int64(unread), 0
	for i := range tb.shards {
		s := &tb.shards[i]
		for a := s.current.Load(); a.Len() > 0; a = s.current.Load() {
			if now == unread {
				now = tb.clock.precise().now
			}
			sweepTo := max(now-int64(grace), minTime)
			if !a.needsSweep(now, sweepTo) && !tb.hasOldRates(a) {
				break
			}
			if asked := a.request.sweepTo.Load(); asked < sweepTo-minTime && !a.request.sweepTo.CompareAndSwap(asked, sweepTo-minTime) {
				continue
			}
			tb.rebuild(s, a, now)
			// Stop once the sweep has been done. Checking the new array instead could go
			// on for ever, dropping a key each time that its caller is about to charge it.
			if a.request.sweptTo.Load() >= sweepTo-minTime {
				break
			}
		}
		size += s.current.Load().Len()
	}
	tb.retireRates(size)
}

// renew gives a new base to the shards whose rules are outdated, which the kernel
// would not notice by itself. That moves the edges of calendar rules if the wall clock
// has moved, as it does when it is set and across a suspend.
func (tb *table) renew() {
	if !tb.ruleSet.Load().hasCalendar {
		return
	}
	tb.clock.checkWall()
	for i := range tb.shards {
		s := &tb.shards[i]
		for a := s.current.Load(); a.Len() > 0 && tb.isOutdated(a.ruleSet); a = s.current.Load() {
			tb.rebuild(s, a, unread)
		}
	}
	if lead := tb.clock.wallLead.Load(); tb.followedLead.Swap(lead) != lead {
		// Those whom the clock woke may have seen the old edges.
		tb.waiters.notifyAll()
		tb.clock.sleepers.wakeAll()
	}
}

// rebaseEarly moves the shards to a new base while the old one still serves. If it ran out,
// each shard would be converted by its next caller, and a batch would wait for them all.
func (tb *table) rebaseEarly() {
	now := tb.clock.precise().now
	rs := tb.ruleSet.Load().latest()
	if !rs.isAging(now) {
		return
	}
	rs, now = tb.ruleSetFor(now)
	tb.rebase(rs, now)
	for i := range tb.shards {
		s := &tb.shards[i]
		for a := s.current.Load(); a.Len() > 0 && a.ruleSet.base < now; a = s.current.Load() {
			if tb.rebuild(s, a, now); tb.ruleSet.Load().base < now { // another change of the rule set came first
				return
			}
		}
	}
}

// needsSweep reports whether a rebuild would free anything. It writes nothing.
func (a *array) needsSweep(now, sweepTo int64) bool {
	needed := noExtras
	for at := 0; at < a.Len()*a.Stride(); at += a.Stride() {
		if a.Tag(at) == 0 {
			continue
		}
		if a.droppable(at, now, sweepTo) {
			return true
		}
		needed = max(needed, a.extrasOf(at, now))
	}
	return a.Count() == 0 || a.extras > needed || a.hasMoves()
}

// A sweeper sweeps in the background. Between sweeps it is a timer and not a
// goroutine. It holds the table by a weak pointer, so it ends if the limiter is
// dropped without Close.
type sweeper struct {
	mu    sync.Mutex  // held during a sweep, so that stop waits for one
	timer *time.Timer // nil unless running
	// wallOnly says that sweeps are off. The timer then runs only for renew.
	wallOnly, stopped bool
}

func (s *sweeper) start(tb *table, interval time.Duration) {
	if s.wallOnly = interval < 0; s.wallOnly {
		s.watchWall(tb)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.schedule(tb, cmp.Or(interval, defaultSweepInterval))
}

// watchWall starts the timer, though sweeps are off, if the rules need renew.
func (s *sweeper) watchWall(tb *table) {
	if !s.wallOnly || !tb.ruleSet.Load().hasCalendar || !hasMonotonic(tb.clock.start) {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.timer == nil && !s.stopped {
		s.schedule(tb, defaultSweepInterval)
	}
}

// schedule starts the timer. The caller holds s.mu.
func (s *sweeper) schedule(tb *table, interval time.Duration) {
	limiter := weak.Make(tb)
	s.timer = time.AfterFunc(interval, func() {
		if tb := limiter.Value(); tb != nil {
			tb.sweeper.run(tb, interval)
		}
	})
}

func (s *sweeper) run(tb *table, interval time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.timer == nil {
		return
	}
	defer s.timer.Reset(interval)
	if tb.rebaseEarly(); s.wallOnly {
		tb.renew()
		return
	}
	// A key that was busy a moment ago is likely to be back, so give it a grace
	// period. A supplied clock gets none, as it may stand still and never let that
	// pass.
	var grace time.Duration
	if tb.clock.supplied == nil {
		grace = min(interval, time.Second)
	}
	tb.clock.checkDrift()
	tb.sweep(grace)
}

func (s *sweeper) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped = true; s.timer != nil {
		s.timer.Stop()
		s.timer = nil
	}
}

// The rest of this file handles a shard that holds its share of MaxKeys: eviction under
// EvictLeastUsed, and the search for an idle key under DenyNewKeys.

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
		r.evicted += dropLowest(keep, keys[from], n, func(slot int) uint64 { return a.rank(slot*a.Stride(), from, now, salt) })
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

// dropLowest removes from keep the n > 0 candidates of lowest rank, or all if there are
// no more, and returns how many it removed.
func dropLowest(keep, candidates slots.Set, n int64, rank func(slot int) uint64) int64 {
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
		keep.Remove(int(ranked & slotMask))
	}
	return int64(len(lowest))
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
