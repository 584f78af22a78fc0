package weir

import (
	"cmp"
	"math"
	"runtime"
	"sync/atomic"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slidinglog"
	"github.com/weir/weir/internal/slots"
)

// A rebuild replaces a shard's array, and is how a shard grows, shrinks, is swept,
// evicts and changes rules. It freezes the old array, builds a new one in private,
// offers that as the result, and publishes the result that won. Any caller that
// meets a frozen word can do all of this itself, so none depends on another.
//
// A rebuild loses no charge, because:
//
//  1. Every charge is a compare-and-swap (CAS) from a word or log that is not
//     frozen. It either comes before the freeze, and is copied, or fails, and its
//     caller tries again on the new array.
//  2. Copying starts only when every state word is frozen, those of empty slots
//     too, so a key that is inserted late cannot be charged in the old array.
//  3. Only one result wins, and it is published by a CAS from the old array, so a
//     slow builder cannot overwrite a later one.
//  4. Apart from eviction, only idle keys are dropped. Callers raise their time to
//     the new array's builtAt, so none can use a dropped key at a time when it was
//     not yet idle.
//
// A rebuild under new rules converts each key's state to them, by meter.carry.

// A rebuildRequest is what callers ask of an array's rebuild, before they freeze it.
// A builder that started earlier misses the request, so callers check the new array
// and ask again.
type rebuildRequest struct {
	wantRoom   atomic.Bool   // for one more key
	wantExtras atomic.Uint32 // of type extras
	tickets    atomic.Uint32 // drawn by would-be builders; see backOff
	// full is nil, or the last finding that no key is idle.
	full atomic.Pointer[fullNote]

	// sweepTo asks to drop the keys that were idle by this time, counted from minTime.
	sweepTo atomic.Int64
	// sweptTo is the sweepTo that the winning result honoured. It is stored before
	// that result is published.
	sweptTo atomic.Int64
}

// A rebuildResult is an array offered to replace a frozen one. One offer wins, and
// any caller may publish it.
type rebuildResult struct {
	to *array

	swept, evicted, evictedThrottled int64
	sweptTo                          int64 // the keys that were idle by this time have been dropped
}

// published takes the place of a rebuildResult that has been published.
var published = new(rebuildResult)

// makeRoom rebuilds tag's array, a, with room for one more key.
func (tb *table) makeRoom(tag uint64, a *array, now int64) {
	a.request.wantRoom.Store(true)
	tb.rebuild(tb.shard(tag), a, now)
}

// changeRules returns once shard s is under rs, the table's newest rules. It takes
// and returns the last array made by placeholderArray, or nil, so that shards share
// it.
func (tb *table) changeRules(s *shard, rs *ruleSet, unused *array) *array {
	for a := s.current.Load(); a.ruleSet.version != rs.version; a = s.current.Load() {
		if a.shared {
			unused = placeholderArray(rs, tb.maxKeysOf(s), unused)
			s.current.CompareAndSwap(a, unused)
			continue
		}
		tb.rebuild(s, a, unread)
	}
	return unused
}

// unread stands for a time that the caller has not read.
const unread = math.MinInt64

// rebuild returns once shard s holds a later array than a. It starts a rebuild or
// joins the one under way, and depends on no other goroutine to finish it.
func (tb *table) rebuild(s *shard, a *array, now int64) {
	if a.shared { // nothing to freeze or copy
		own := &array{ruleSet: a.ruleSet, builtAt: minTime, maxKeys: tb.maxKeysOf(s)}
		if rs := tb.ruleSet.Load(); rs.span > 0 {
			own.ruleSet, own.builtAt = rs, rs.base
		}
		s.current.CompareAndSwap(a, own)
		return
	}
	r := a.result.Load()
	if r == nil {
		a.Freeze(a.freezeRest)
		a.backOff()
		if r = tb.buildNext(s, a, now); r == nil || !a.result.CompareAndSwap(nil, r) {
			r = a.result.Load()
		}
	}
	if r == published {
		return
	}
	a.request.sweptTo.Store(r.sweptTo)
	hook.At(hook.Publish)
	won := s.current.CompareAndSwap(a, r.to)
	if a.result.Store(published); won {
		tb.swept.Add(r.swept)
		tb.evicted.Add(r.evicted)
		tb.evictedThrottled.Add(r.evictedThrottled)
		if s.refresh(r.to.ruleSet.directory); r.to.ruleSet.directory != a.ruleSet.directory {
			s.refresh(a.ruleSet.directory)
		}
	}
}

// freezeRest freezes the moved pairs and the logs of a range of slot numbers, whose words are frozen.
func (a *array) freezeRest(from, to int) {
	if a.hasMoves() {
		a.eachPair(from, to, func(p *slots.Pair) { a.planned.moves.Freeze(p[0].Load()) })
	}
	for i := from * a.ruleSet.logs; i < to*a.ruleSet.logs; i++ {
		for g := a.logs[i].Load(); !g.IsFrozen(); g = a.logs[i].Load() {
			hook.At(hook.FreezeLog)
			a.logs[i].CompareAndSwap(g, g.Freeze())
		}
	}
}

// refresh brings s's entry in a directory up to date, unless dir is nil. It must
// follow every rebuild to or from dir's rules, or an old array would be kept alive.
// The entry leads nowhere if the array has other rules, or the shard has queues. Extras
// make it wide.
func (s *shard) refresh(dir *slots.Directory) {
	for dir != nil && dir.TryLock(s.number) {
		a, hasQueues := s.current.Load(), s.queues.Load() != 0
		if a.ruleSet.directory == dir && !hasQueues {
			dir.Set(s.number, &a.Array, a.builtAt-a.ruleSet.base)
		} else {
			dir.Set(s.number, nil, 0)
		}
		if s.current.Load() == a && (s.queues.Load() != 0) == hasQueues {
			return
		}
	}
}

// backOff limits how many callers build a replacement for a. Building allocates, and
// while the garbage collector holds up allocations, every caller of a frozen shard
// would otherwise queue for an array of its own. So callers draw tickets, and those
// without a winning one yield and draw again. This is still lock-free: a caller left
// alone draws a winner itself, and winners are far apart only once several builders
// have stalled.
func (a *array) backOff() {
	for a.result.Load() == nil {
		if n := a.request.tickets.Add(1); n <= 2 || n == 64 || n == 2048 || n%(1<<15) == 0 {
			return
		}
		runtime.Gosched()
	}
}

// ruleSetFor returns the table's rule set for a Unix time, in a new edition or on a new base
// if the old one has run out, and the later of now and the time from which that holds.
func (tb *table) ruleSetFor(now int64) (*ruleSet, int64) {
	for {
		rs := tb.ruleSet.Load()
		if latest := rs.latest(); latest != rs {
			tb.ruleSet.CompareAndSwap(rs, latest)
			continue
		}
		now = max(now, rs.madeAt)
		if rs.span > 0 {
			now = max(now, rs.begins)
		}
		if tb.serves(rs, now) {
			return rs, now
		}
		if !tb.passEdge(rs, now) {
			tb.rebase(rs, now)
		}
	}
}

// passEdge reports whether rs has a later edition, after giving it one for a Unix time beyond
// its span if that is possible. Only the table's own rule set gets one, so that the next knows of it.
func (tb *table) passEdge(rs *ruleSet, now int64) bool {
	if rs.editions != nil && !tb.isOutdated(rs) && rs.isEditionOf(tb.ruleSet.Load()) {
		if next := rs.nextEdition(now); next != nil {
			rs.publishEdition(next)
			tb.ruleSet.CompareAndSwap(rs, rs.latest())
		}
	}
	return rs.latest() != rs
}

// rebase replaces the table's rule set, if that is still rs, by the same rules on a new base.
func (tb *table) rebase(rs *ruleSet, base int64) {
	next := rs.rebased(base, tb.clock.wallLead.Load())
	if slots.HasDirectory && tb.fast && rs.logs == 0 {
		next.directory = slots.NewDirectory(len(tb.shards), slots.First+next.words)
	}
	tb.ruleSet.CompareAndSwap(rs, next)
}

// buildNext chooses which keys of a frozen array to keep, and builds the array that
// replaces it. It returns nil if another builder has won meanwhile.
func (tb *table) buildNext(s *shard, a *array, now int64) *rebuildResult {
	if a.result.Load() != nil {
		return nil
	}
	tb.builders.Add(1)
	defer tb.builders.Add(-1)
	was := a.rules() // before the time, so that no edge comes between them
	if now == unread {
		now = tb.clock.precise().now
	}
	rs, now := tb.ruleSetFor(max(now, a.builtAt))
	wantRoom, maxKeys := a.request.wantRoom.Load(), tb.maxKeysOf(s)
	full := wantRoom && a.Count() >= maxKeys
	if converts := !rs.isEditionOf(a.ruleSet) && a.Len() > 0; converts || full && tb.denyNew {
		// Converting state, or finding that there is no room, needs a time no earlier
		// than the last write. So read the clock again, now that the array is frozen.
		rs, now = tb.ruleSetFor(max(now, tb.clock.precise().now))
	}

	// Growth keeps idle keys: under a fast refill a busy key is idle between
	// any two calls, and dropping it would only bring it back.
	sweepTo := min(a.request.sweepTo.Load()+minTime, now)
	if full || !rs.isEditionOf(a.ruleSet) {
		sweepTo = now
	}
	if was.hasCalendar && rs.wallLead != was.wallLead {
		// The wall clock has been set, so counts may outlast the edge that a knows of.
		sweepTo = min(sweepTo, was.base+was.span-1)
	}
	r := new(rebuildResult)
	keep, needed := r.selectLive(a, now, sweepTo)
	kept := keep.Count()
	// Evict only if sweeping frees too little to keep rebuilds infrequent.
	if full && !tb.denyNew && kept > maxKeys-max(maxKeys/32, 1) {
		// Vary the salt. With a fixed one, past survivors would win every tie against
		// newer keys.
		r.evict(a, keep, now, kept, tb.salt+uint64(tb.evicted.Load()))
		kept -= r.evicted
	}

	if a.result.Load() != nil {
		return nil
	}
	r.to = &array{ruleSet: rs, builtAt: now, maxKeys: maxKeys}
	var size slots.Size
	switch {
	case r.evicted > 0:
		size = tb.sizeFor(s, maxKeys, maxKeys) // it will fill again
	case wantRoom:
		size = tb.sizeFor(s, withRoom(kept), maxKeys)
	case kept > 0:
		size = tb.sizeFor(s, kept+1, maxKeys)
	}
	tb.allocate(r.to, size, max(needed, extras(a.request.wantExtras.Load())), a)
	r.to.copyFrom(a, was, keep)
	r.to.SetCount(kept)
	r.sweptTo = sweepTo - minTime
	if full && tb.denyNew && kept > maxKeys-maxKeys/8 {
		r.to.request.full.Store(r.to.newFullNote(now + r.to.searchInterval()))
	}
	hook.At(hook.Offer)
	return r
}

// cachedSlots is as many as are likely to stay in the cache. A shard's size stands for the others'.
const cachedSlots = 64 << 10

// allocate gives a new array its slots, or none for the zero size, with those extras. It takes
// the spare memory of the array that it replaces.
func (tb *table) allocate(a *array, size slots.Size, with extras, replaced *array) {
	rs := a.ruleSet
	if a.extras = with; size == (slots.Size{}) {
		return
	}
	a.Allocate(size, slots.First+rs.words+int(with), &replaced.Array)
	a.logs = make([]atomic.Pointer[slidinglog.Log], a.Len()*rs.logs)
	if a.Len()*len(tb.shards) > cachedSlots && !tb.large.Load() {
		tb.large.Store(true)
	}
	if rs.namesRates() {
		a.planned = &plannedBuckets{rates: tb.ratesFor(a)}
	}
}

// copyFrom copies some slots of an array that no longer changes, and is read under was, into a
// private one.
func (a *array) copyFrom(from *array, was *ruleSet, keep slots.Set) {
	sameRates := a.planned == nil || from.planned != nil && a.planned.rates == from.planned.rates
	if rs := a.ruleSet; rs.isEditionOf(from.ruleSet) && rs.logs == 0 && from.extras == noExtras && sameRates {
		if a.Fill(&from.Array, keep); from.hasMoves() {
			a.eachPair(0, a.Len(), from.planned.moves.Return)
		}
		return
	}
	for slot := keep.Next(0, from.Len()); slot < from.Len(); slot = keep.Next(slot+1, from.Len()) {
		hook.At(hook.Copy)
		convertSlot(from, was, slot*from.Stride(), a)
	}
}

// sizeFor returns the size for shard s to hold that many keys, or maxKeys if that is
// less.
func (tb *table) sizeFor(s *shard, keys, maxKeys int64) slots.Size {
	return slots.SizeFor(keys, maxKeys, float64(s.number)/float64(len(tb.shards)))
}

// withRoom returns the keys to allow for when a newcomer has found no room. Without
// the margin, keys that come and go could cause one rebuild after another.
func withRoom(keys int64) int64 { return keys + keys/8 + 1 }

// selectLive returns the slots of a to keep, and the extras that they need. It counts
// the idle keys that it leaves out in r.swept.
func (r *rebuildResult) selectLive(a *array, now, sweepTo int64) (keep slots.Set, needed extras) {
	// In the two commonest cases, each slot's first state word is enough to tell.
	switch rs := a.ruleSet; {
	case a.extras != noExtras || a.hasMoves():
	case sweepTo == minTime: // growth, which keeps every key if all are in use
		if keep = a.AtLeast(slots.Touched); keep.Count() == a.Count() {
			return keep, noExtras
		}
	case rs.loneBucket && rs.covers(sweepTo):
		keep = a.AtLeast(rs.meters[0].leastBusyWord(max(sweepTo-rs.base, 0)))
		r.swept = a.AtLeast(slots.Touched).Count() - keep.Count()
		return keep, noExtras
	}
	keep = slots.NewSet(a.Len())
	for slot, at := 0, 0; slot < a.Len(); slot, at = slot+1, at+a.Stride() {
		if a.Tag(at) == 0 {
			continue
		}
		if !a.droppable(at, now, sweepTo) {
			keep.Add(slot)
			needed = max(needed, a.extrasOf(at, now))
		} else if a.isInUse(at) {
			r.swept++
		}
	}
	return keep, needed
}

// droppable reports whether a slot was idle by sweepTo, or was reset or never
// charged and is idle now.
func (a *array) droppable(at int, now, sweepTo int64) bool {
	if !a.isInUse(at) {
		return a.idleAt(at) <= now
	}
	return sweepTo > minTime && a.idleAt(at) <= sweepTo
}

// convertSlot copies a frozen slot into a private array, whose rules, base and
// columns may differ.
func convertSlot(from *array, was *ruleSet, at int, to *array) {
	toAt, booked := to.Place(from.Tag(at)), blockEnd(from.loadBooked(at))
	for i := range to.ruleSet.meters {
		m := &to.ruleSet.meters[i]
		j := was.index(m)
		if j < 0 {
			continue
		}
		old := &was.meters[j]
		s := from.state(at, old)
		if !to.ruleSet.isEditionOf(was) {
			s = m.carry(old, s, to.builtAt, booked)
		}
		to.putState(toAt, m, s)
	}
	if booked >= to.builtAt {
		*to.bookedWord(toAt) = slots.Word(blockWord(booked, 0))
	}
	to.putMarks(toAt, from.IsRefused(at), from.blockEnd(at))
}

// putState writes a rule's state to a new slot of a private array.
func (a *array) putState(at int, m *meter, s state) {
	switch {
	case s.log != nil:
		a.log(at, m.column).Store(s.log)
	case s.word == 0:
	case m.namesRate():
		rate := cmp.Or(s.rate, &m.bucket)
		id := rate.rateID()
		a.planned.rates.add(id, rate)
		*a.Pair(at + m.column) = slots.Pair{slots.Word(s.word), slots.Word(id)}
	default:
		if *a.Word(at + m.column) = slots.Word(s.word); s.prev != 0 {
			*a.Word(at + m.column + 1) = slots.Word(s.prev)
		}
	}
}

// putMarks completes a slot after putState. It marks the slot as in use, perhaps as
// refused, and as blocked until a Unix time unless that has passed.
func (a *array) putMarks(at int, refused bool, blockEnd int64) {
	first := a.Word(at + slots.First)
	if *first = max(*first, slots.Touched); refused {
		*first |= slots.Refused
	}
	if blockEnd > a.builtAt {
		*a.Word(at + a.ruleSet.blockColumn()) = slots.Word(blockWord(blockEnd, 0))
	}
}
