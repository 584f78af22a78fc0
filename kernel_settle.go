package weir

import (
	"math"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slots"
)

// This file is the kernel's part in a settlement. That needs no undoing: the general path goes
// on from the rule at which the kernel has stopped.

// settle implements Settle, for an allowed call and a delta that is not 0.
func (l *Limiter) settle(key string, taken *Decision, delta int64) {
	p, e := l.plan.Load(), lookup(l.table, key)
	tag, delta := e.tag(), max(delta, -math.MaxInt64)
	var booked bool
	if e.rules != nil {
		booked = extras(e.rules.directory.Extra(tag)) >= withBookings
	} else {
		// If the array that this asks is a later one than the slot's, that slot is frozen.
		e = l.lookupInShard(e, 0, peek)
		booked = l.arrayOf(tag).hasBookings()
	}
	// Under DenyNewKeys the key's array has to be told of a refund, which the general path does.
	if p = e.rules.planFor(p); p == nil || booked || l.denyNew {
		l.settleSlow(tag, nil, 0, taken, delta)
		return
	}
	// This is correct written out for a refund to a single bucket, which saves a fifth.
	var next uint64
	if m, word := &p.meters[0], e.old&^slots.Refused; len(p.meters) == 1 && m.kind == kindBucket && isCharged(word) && e.countsInRateOf(m) {
		next = m.refundedBucket(word, e.t, taken, -delta, m.isDescribedBy(taken, 0, 1))
	}
	if hook.At(hook.Commit); next == 0 || !e.slot.Word(slots.First).CompareAndSwap(e.old, next|e.old&slots.Refused) {
		if done := l.correct(p, e, taken, delta); done < len(p.meters) {
			l.settleSlow(tag, p.meters, done, taken, delta)
			return
		}
	}
	if l.queues.sets.Load() != nil {
		l.queues.notify(tag)
	}
}

// isCharged reports whether a word, without its Refused bit, has been written and is not cleared,
// moved or frozen.
func isCharged(word uint64) bool { return word-1 < slots.PayloadEnd-1 }

// settleSlow is settle on the general path, for the meters of was after those that are done.
//
//go:noinline
func (l *Limiter) settleSlow(tag uint64, was []meter, done int, taken *Decision, delta int64) {
	tx := keyTxn{tb: l.table, tag: tag, plan: &l.plan}
	if tx.open(); done == 0 {
		was = tx.meters
	}
	tx.settle(was, allRules<<done, taken, delta)
}

// correct settles a key's rules in turn, as meter.settled says, until it meets one that needs the
// general path. It returns the position of that, or the number of rules.
func (tb *table) correct(p *plan, e entry, taken *Decision, delta int64) int {
	for i := range p.meters {
		m := &p.meters[i]
		if m.kind == kindLog {
			return i
		}
		old := e.load(&m.check)
		word := old &^ slots.Refused
		if !isCharged(word) {
			return i
		}
		var next uint64
		if m.kind != kindBucket {
			next = m.refundedWindow(word, e.t, taken, -delta)
		} else {
			if m.column != slots.First {
				e.t = tb.laterTime(e)
			}
			if !e.countsInRateOf(m) || e.t >= e.rules.span {
				return i
			}
			next = m.refundedBucket(word, e.t, taken, -delta, m.isDescribedBy(taken, i, len(p.meters)))
		}
		if next == 0 {
			next = e.settled(p.meters, i, word, taken, delta)
		}
		if hook.At(hook.Commit); next == 0 || next != word && !e.slot.Word(m.column).CompareAndSwap(old, next|old&slots.Refused) {
			return i
		}
	}
	return len(p.meters)
}

// settled returns the word of the rule at a position after meter.settled, or 0 if that has more
// than one word to change.
func (e entry) settled(meters []meter, position int, word uint64, taken *Decision, delta int64) uint64 {
	m := &meters[position]
	s := state{word: int64(word), prev: int64(e.prev(m))}
	if m.kind != kindBucket && !m.window.isCurrent(s.word, s.prev, e.t) {
		return 0
	}
	if next := m.settled(s, taken, position, len(meters), delta, e.t, e.t); next.prev == s.prev {
		return uint64(next.word)
	}
	return 0
}

// The next two are meter.settled written out for the usual refund: n units of a recent charge under
// the same rule. That saves Settle nearly a third. They return the next word, or 0 for any other case.

// maxQuickTime is as many nanoseconds as any bucket can count in ticks without overflow.
const maxQuickTime = math.MaxInt64 / maxTickRate / 2

func (m *meter) refundedBucket(word uint64, t int64, taken *Decision, n int64, isDescribed bool) uint64 {
	fc, elapsed := &m.check, m.base+t-taken.UnixNano
	// The test of the time also turns away a Limit of Unlimited, which is over twice any other.
	longest := max(uint64(elapsed), uint64(taken.Limit)/maxTickRate)
	if fc.also == exactAlways || uint64(n) > uint64(m.capacity) || longest > maxQuickTime || taken.UnixNano <= m.history.since {
		return 0
	}
	left := fc.depth
	if isDescribed {
		whole, exact := uint64(taken.Level)*fc.unit, uint64(taken.ResetAfter)*fc.num
		if taken.Level > m.capacity || uint64(taken.ResetAfter) > maxQuickTime || exact <= whole-fc.unit || exact > whole+fc.num {
			return 0
		}
		left = min(exact, whole)
	}
	back := min(n*int64(fc.unit), int64(left)-elapsed*int64(fc.num), int64(word-fc.ticks(t)))
	return word - uint64(max(back, 0))
}

func (m *meter) refundedWindow(word uint64, t int64, taken *Decision, n int64) uint64 {
	w, charged, tolerance := &m.window, taken.UnixNano-m.base, taken.tolerance()
	start := w.start(w.number(int64(word)))
	if n < 0 || word&closedBit != 0 || taken.UnixNano <= m.history.since || taken.UnixNano > maxTime ||
		min(charged-tolerance, t) < start || max(charged+tolerance, t) >= start+w.period {
		return 0
	}
	return uint64(w.less(int64(word), n))
}
