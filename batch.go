package weir

import (
	"fmt"
	"math/bits"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/keyhash"
	"github.com/weir/weir/internal/slots"
)

// AllowBatch sets allowed[i] to what Allow(keys[i]) would return, for each key in
// order, if all the calls were made at one instant. So of a key's repeats, the first
// that fit pass. It is faster than a loop, since it seldom reads the clock and waits
// for many keys' memory at once. It panics if allowed is shorter than keys.
//
// A batch is not a transaction: other calls may come between its keys, and different
// keys may be decided at different times during the call. A key's repeats are decided
// together, at its first position, so a full table may evict other keys than it would
// in a loop.
func (l *Limiter) AllowBatch(allowed []bool, keys []string) {
	if len(allowed) < len(keys) {
		panic(fmt.Sprintf("weir: AllowBatch has room for %d results but %d keys; make allowed as long as keys", len(allowed), len(keys)))
	}
	b, ok := l.batches.Get().(*batch)
	if !ok {
		b = new(batch)
	}
	b.group(&l.hasher, keys)
	allowed = allowed[:len(keys)]
	for i := range allowed {
		allowed[i] = true
	}
	if l.clock.supplied != nil {
		l.clock.precise() // deciding reads it no more; see keyTxn.batched
	}
	all := true
	for from := 0; from < len(b.tags); from += slots.MaxSearches {
		to := min(from+slots.MaxSearches, len(b.tags))
		all = l.decideChunk(b.tags[from:to], b.calls[from:to]) && all
	}
	if !all {
		for i, k := range b.keyOf {
			allowed[i] = b.calls[k] > 0
			b.calls[k]--
		}
	}
	if cap(b.tags) <= max(4*len(keys), 1<<12) { // or small batches would keep a huge one's memory
		l.batches.Put(b)
	}
}

// A batch is the working memory of one call of AllowBatch.
type batch struct {
	tags  []uint64 // of the distinct keys, in order of their first calls
	calls []int64  // for each tag, its calls, and later those of them that pass
	keyOf []int    // for each call, the position of its tag

	// index is an open-addressed set of positions in tags. Each has 1 + base added, and
	// base rises past them all for the next batch, so the set needs no clearing.
	index []uint64
	base  uint64
}

// group hashes the keys and counts the calls of each.
func (b *batch) group(h *keyhash.Hasher, keys []string) {
	if len(keys) > cap(b.tags) {
		n := 1 << bits.Len(uint(len(keys)-1))
		b.tags, b.calls, b.keyOf, b.index = make([]uint64, n), make([]int64, n), make([]int, n), make([]uint64, 8*n)
	}
	tags, calls, keyOf, index := b.tags[:len(keys)], b.calls[:len(keys)], b.keyOf[:len(keys)], b.index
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
	b.tags, b.calls, b.keyOf, b.base = tags[:n], calls[:n], keyOf, base+uint64(n)
}

// decideChunk charges each tag for as many of its calls as pass, and lowers its count to
// that. All the states are loaded before the one time, as a denial needs. It reports
// whether every call passed.
func (l *Limiter) decideChunk(tags []uint64, calls []int64) (all bool) {
	var found [slots.MaxSearches]slots.Search
	var now entry // only its rules and its time
	p := l.plan.Load()
	if rs := l.ruleSet.Load(); rs.directory != nil {
		wide := rs.directory.FindAll(&found, tags)
		if t := l.clock.read().now - rs.base; rs.admits(t) {
			now = entry{rules: rs, t: t}
		}
		// Block words are loaded after the time. A key that has one set counts as not found.
		for ; wide != 0; wide &= wide - 1 {
			if s := &found[bits.TrailingZeros64(wide)]; hasBeenBlocked(s.Slot, rs.directory) {
				s.State = slots.Frozen
			}
		}
	}
	all = true
	for i := 0; i < len(tags); i++ {
		if i += passBuckets(now, found[i:len(tags)], calls[i:]); i == len(tags) {
			break
		}
		e := miss(tags[i])
		if s := &found[i]; now.rules != nil && s.State != slots.Frozen {
			e = entry{now.rules, s.Slot, s.State, now.t}
		}
		passed := l.takeCalls(p, e, calls[i])
		all, calls[i] = all && passed == calls[i], passed
	}
	return all
}

// passBuckets is the kernel written out for a single bucket, which saves a third of a
// batch's time. It stops at the first key that it cannot charge for all its calls by one
// swap, and returns how many it has charged.
func passBuckets(now entry, found []slots.Search, calls []int64) int {
	if now.rules == nil {
		return 0
	}
	fc := &now.rules.lone
	mark := fc.ticks(now.t)
	for i, n := range calls[:len(found)] {
		s := found[i]
		level := fc.level(s.State, mark, n)
		if !now.rules.isLoneCost(n) || level > fc.depth {
			return i
		}
		if hook.At(hook.Commit); !s.Slot.Word(slots.First).CompareAndSwap(s.State, mark+level|s.State&slots.Refused) {
			return i
		}
	}
	return len(found)
}

// takeCalls decides a key's calls, given its entry or a miss, and returns how many pass.
// Plan p was loaded before the lookup.
func (l *Limiter) takeCalls(p *plan, e entry, calls int64) int64 {
	// These would read a supplied clock again. And if they try repeats as one cost, a full
	// table counts that as one more denial.
	if l.fast && (calls == 1 || !l.denyNew) {
		if l.decide(p, e, calls, take, nil) {
			return calls
		}
		if calls == 1 {
			return 0
		}
	}
	return l.takeUpTo(e.tag(), calls)
}

// takeUpTo decides that many calls of one unit at one instant, and returns how many pass.
func (l *Limiter) takeUpTo(tag uint64, calls int64) int64 {
	tx := keyTxn{tb: l.table, tag: tag, plan: &l.plan, precise: true, batched: true}
	for {
		if tx.open(); !tx.speedUp(1) {
			continue
		}
		d := tx.evaluate(1, allRules)
		if !d.Allowed {
			if tx.recordDenials(d.Reason, calls) {
				return 0
			}
			continue
		}
		if n := min(calls, d.Remaining); tx.ensureSlot() && tx.commit(n) {
			for n < calls && tx.at >= 0 && !tx.recordDenials(ReasonLimited, calls-n) {
				tx.open()
			}
			return n
		}
	}
}
