package weir

import (
	"math"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slots"
)

// This file is the fast path. It handles the common case: the built-in clock, a key
// that has or can get a slot and is not blocked, at most maxFastRules rules with no
// sliding log, and a clear verdict. A known key allocates nothing.
//
//  1. lookup (lookup.go) finds the key's slot, loads its first state word and reads
//     the clock.
//  2. takeFast applies the first rule's fastCheck. If that rejects the cost,
//     takeExact confirms the rejection with meter.step.
//  3. One compare-and-swap for each rule charges the cost.
//
// A sliding log on its own has a shorter way to pass too; see appendToLog.
//
// Everything else, including a key's first denial, goes through takeSlow to the
// general path in decide.go, which gives the same answers.
//
// A time older than the state can only overstate usage, so it is safe to allow a call
// by it. A denial needs a time that was read after the state.

// takeFast decides using the entry that lookup found. It leaves each rare case to a
// call in tail position, since continuing after a call would make the compiler keep
// its variables in memory.
func (tb *table) takeFast(e entry, n int64, d *Decision) bool {
	rs := e.rules
	if rs == nil {
		return tb.takeInShard(e, n, d)
	}
	if !rs.isFast(n) {
		return tb.takeSlow(e.tag(), n, d)
	}
	fc := &rs.checks[0]
	mark := fc.mark(e.t)
	level := fc.level(e.old, mark, n)
	if level > fc.depth {
		switch {
		case !fc.refusesAgain(e.old, level):
		case d == nil:
			return false
		case rs.loneBucket:
			return fc.describeRefusal(d, &rs.meters[0], level, e.t, n)
		}
		return tb.takeExact(e, n, d)
	}
	if fc.sliding && !fc.slides(e.old, e.prev(fc), mark, level) {
		return tb.takeExact(e, n, d)
	}
	next := mark + level | e.old&slots.Refused
	switch {
	case len(rs.meters) > 1:
		return tb.takeStacked(e, next, n, d)
	case d == nil:
	case rs.loneBucket:
		// Fill in d before the swap. Written after it, d would still be on its way to
		// the cache when the caller copies it.
		fc.describePass(d, &rs.meters[0], level, e.t)
		d.Level = d.Limit - d.Remaining
	default:
		return tb.commitOne(e, next, n, d)
	}
	hook.At(hook.Commit)
	return e.slot.Word(slots.First).CompareAndSwap(e.old, next) || tb.takeSlow(e.tag(), n, d)
}

// takeInShard handles a key that lookup did not find through the directory.
func (tb *table) takeInShard(missed entry, n int64, d *Decision) bool {
	tag := missed.tag()
	if a := tb.arrayOf(tag); a.rules().loneLog {
		return tb.appendToLog(a, tag, n, d) || tb.takeSlow(tag, n, d)
	}
	if e := tb.lookupInShard(missed, n, true); e.rules != nil {
		return tb.takeFast(e, n, d)
	}
	return tb.takeSlow(tag, n, d)
}

// appendToLog admits a known key under a rule set where loneLog holds. If the cost does
// not clearly pass, or another caller gets there first, it charges nothing and reports false.
func (tb *table) appendToLog(a *array, tag uint64, n int64, d *Decision) bool {
	at, rs := a.Find(tag), a.rules()
	if at < 0 || n < 1 {
		return false
	}
	m, ref := &rs.meters[0], a.log(at, 0)
	hook.At(hook.Load)
	old := ref.Load()
	if old == nil || old.IsFrozen() {
		return false
	}
	now := max(tb.clock.read().now, a.notBefore(), old.Newest())
	if !rs.covers(now) || a.blockEnd(at) > now {
		return false
	}
	next, used := old.AddWithin(m.capacity, now, n, now-int64(m.rule.Period))
	if next == nil {
		return false
	}
	a.Touch(at)
	if hook.At(hook.LogAppend); !ref.CompareAndSwap(old, next) {
		return false
	}
	if d != nil {
		d.Allowed, d.Rule, d.Limit, d.Remaining, d.ResetAfter, d.UnixNano = true, m.rule.Name, m.capacity, m.capacity-used, m.rule.Period, now
	}
	return true
}

// takeExact decides with meter.step, after the first rule's fast check has failed.
func (tb *table) takeExact(e entry, n int64, d *Decision) bool {
	prev := e.prev(&e.rules.checks[0])
	switch next, v := e.rules.meters[0].step(e.old, prev, e.t, n); {
	case v == pass && len(e.rules.meters) > 1:
		return tb.takeStacked(e, next, n, d)
	case v == pass:
		return tb.commitOne(e, next, n, d)
	case v == refuse && e.old&slots.Refused != 0 && describeRefusal(d, e.rules.meters, e.old, prev, e.t, n):
		return false
	}
	return tb.takeSlow(e.tag(), n, d) // which records a key's first denial
}

// commitOne charges the only rule, which has passed, by storing next.
func (tb *table) commitOne(e entry, next uint64, n int64, d *Decision) bool {
	if m := &e.rules.meters[0]; d != nil {
		m.describePass(d, next, e.t, m.left(next, e.prev(&e.rules.checks[0]), e.t))
	}
	hook.At(hook.Commit)
	return e.slot.Word(slots.First).CompareAndSwap(e.old, next) || tb.takeSlow(e.tag(), n, d)
}

// describeRefusal fills in d, unless nil, for a refusal by the first rule. It
// reports false if another rule might have a longer wait.
func describeRefusal(d *Decision, meters []meter, word, prev uint64, t, n int64) bool {
	if d == nil || len(meters) > 1 {
		return d == nil
	}
	m, s := &meters[0], state{word: slots.Payload(word), prev: slots.Payload(prev)}
	if d.Reason = ReasonLimited; m.kind != kindBucket {
		m.describe(d, s, t, 0)
		d.RetryAfter = until(m.fitsAt(s, t, n), t, 0)
		return true
	}
	// The same for a bucket, which is known to count in its own rate here.
	g := &m.bucket
	d.Rule, d.Limit, d.UnixNano, d.Remaining = m.rule.Name, m.capacity, m.base+t, max(m.capacity-g.used(s.word, t), 0)
	d.ResetAfter, d.RetryAfter = until(g.when(s.word), t, 0), until(g.drainsAt(s.word, m.capacity-n), t, 0)
	return true
}

// takeSlow hands a call over to the general path.
func (tb *table) takeSlow(tag uint64, n int64, d *Decision) bool {
	return tb.takeSlowUnder(nil, tag, n, d)
}

// takeSlowUnder is takeSlow with the numbers of a plan; see keyTxn.plan.
//
//go:noinline
func (tb *table) takeSlowUnder(numbers *planHolder, tag uint64, n int64, d *Decision) bool {
	tx := keyTxn{tb: tb, tag: tag, plan: numbers}
	decision := tx.decide(n, take)
	if d != nil {
		*d = decision
	}
	return decision.Allowed
}

// The next part is the fast path for several rules on one key. All are
// checked before any is charged, and a charge that cannot be completed is undone.

// takeStacked checks the remaining rules, and then charges them all. The first rule
// has passed, and next is its new word.
func (tb *table) takeStacked(e entry, next uint64, n int64, d *Decision) bool {
	rs, t := e.rules, e.t
	words := [maxFastRules]struct{ old, next uint64 }{{e.old, next}}
	rules := min(len(rs.meters), maxFastRules)
	for i := 1; i < rules; i++ {
		fc := &rs.checks[i]
		hook.At(hook.Load)
		old := e.slot.Word(fc.column).Load()
		mark := fc.mark(t)
		level := fc.level(old, mark, n)
		words[i].old, words[i].next = old, mark+level|old&slots.Refused
		if level > fc.depth || fc.sliding && !fc.slides(old, e.prev(fc), mark, level) {
			var v verdict
			if words[i].next, v = e.step(i, old, n); v != pass {
				if d == nil && tb.stillRefuses(e, i, old, n) {
					return false
				}
				return tb.takeSlow(e.tag(), n, d)
			}
		}
	}
	for i := range rules {
		if hook.At(hook.Commit); !e.slot.Word(rs.checks[i].column).CompareAndSwap(words[i].old, words[i].next) {
			if words[i].next = tb.recharge(e, i, n); words[i].next == 0 {
				return tb.takeSlow(e.tag(), n, d)
			}
		}
	}
	if d != nil {
		best, least := 0, int64(math.MaxInt64)
		for i := range rules {
			if left := rs.meters[i].left(words[i].next, e.prev(&rs.checks[i]), t); left < least {
				best, least = i, left
			}
		}
		d.RuleIndex = uint8(best)
		rs.meters[best].describePass(d, words[best].next, t, least)
	}
	return true
}

// stillRefuses reports whether rule i, whose state is word, refuses a key that has
// been refused before. It looks the key up again, because a denial needs a time that
// was read after word.
func (tb *table) stillRefuses(was entry, i int, word uint64, n int64) bool {
	e := tb.lookupInShard(miss(was.tag()), n, false)
	if e.rules == nil || e.slot.Word(0) != was.slot.Word(0) || e.old&slots.Refused == 0 {
		return false
	}
	_, v := e.step(i, word, n)
	return v == refuse
}

// recharge retries the charge to rule i, whose word has changed since it passed, and
// returns the new word. If the rule no longer clearly passes, recharge undoes the
// charges to the rules before it and returns 0.
func (tb *table) recharge(e entry, i int, n int64) uint64 {
	rs := e.rules
	for fc := &rs.checks[i]; ; {
		hook.At(hook.Load)
		old := e.slot.Word(fc.column).Load()
		next, v := e.step(i, old, n)
		if v != pass {
			break
		}
		if hook.At(hook.Commit); e.slot.Word(fc.column).CompareAndSwap(old, next) {
			return next
		}
	}
	if i > 0 {
		tb.undo(e.tag(), rs.meters, 1<<i-1, n, rs.base+e.t)
	}
	return 0
}

// The rest of this file is the fast path of a limiter that has plans.

// takePlanned is the fast path under plan p, which was loaded from numbers before the
// lookup. It handles a known key whose buckets already refill at that plan's rates.
func (tb *table) takePlanned(numbers *planHolder, p *plan, e entry, n int64, d *Decision) bool {
	if e.rules == nil {
		e = tb.lookupInShard(e, n, false)
	}
	if e.rules == nil || e.rules.generation != p.generation || uint64(n-1) >= uint64(p.maxCost) ||
		e.rules.flagsOnly && e.old&^slots.Refused != slots.Touched {
		return tb.takeSlowUnder(numbers, e.tag(), n, d)
	}
	var words [maxFastRules]struct{ old, prev, next uint64 }
	meters := p.meters[:min(len(p.meters), maxFastRules)]
	for i := range meters {
		m, w, v := &meters[i], &words[i], unsure
		w.old, w.prev = e.load(m)
		if d != nil && len(meters) == 1 && m.kind == kindBucket {
			// This word was loaded after the time. A Decision that is to be linearizable
			// needs a later one, or it could count a newer charge without its refill.
			if e.t = max(e.t, tb.clock.read().now-m.base); e.t >= e.rules.span {
				return tb.takeSlowUnder(numbers, e.tag(), n, d)
			}
		}
		if e.countsInRateOf(m, w.old) {
			w.next, v = m.step(w.old, w.prev, e.t, n)
		}
		if v == pass {
			continue
		}
		// A denial needs a time that was read after the word.
		if v == refuse && e.old&slots.Refused != 0 && e.countsInRatesOf(meters[i+1:]) {
			if t := tb.clock.read().now - m.base; t >= e.t && t < e.rules.span {
				if _, v = m.step(w.old, w.prev, t, n); v == refuse && describeRefusal(d, meters, w.old, w.prev, t, n) {
					return false
				}
			}
		}
		return tb.takeSlowUnder(numbers, e.tag(), n, d)
	}
	for i := range meters {
		if hook.At(hook.Commit); !e.slot.Word(meters[i].column).CompareAndSwap(words[i].old, words[i].next) {
			if i > 0 {
				tb.undo(e.tag(), meters, 1<<i-1, n, e.rules.base+e.t)
			}
			return tb.takeSlowUnder(numbers, e.tag(), n, d)
		}
	}
	if d != nil {
		best, least := 0, int64(math.MaxInt64)
		for i := range meters {
			if left := meters[i].left(words[i].next, words[i].prev, e.t); left < least {
				best, least = i, left
			}
		}
		d.RuleIndex = uint8(best)
		meters[best].describePass(d, words[best].next, e.t, least)
	}
	return true
}

// load returns m's word in the entry's slot and, for a sliding window, its second.
func (e entry) load(m *meter) (word, prev uint64) {
	if word = e.old; m.column != slots.First {
		hook.At(hook.Load)
		word = e.slot.Word(m.column).Load()
	}
	if m.kind == kindSliding {
		hook.At(hook.Load)
		prev = e.slot.Word(m.column + 1).Load()
	}
	return word, prev
}

// countsInRateOf reports whether m can read word, from the entry's slot, as it is.
// That is so unless m is a bucket, and the word may count in another rate.
func (e entry) countsInRateOf(m *meter, word uint64) bool {
	return m.kind != kindBucket || e.rateID(m.column, word) == m.rateID
}

// countsInRatesOf is countsInRateOf for several meters. Otherwise even a denial may have to
// move a bucket to a faster rate.
func (e entry) countsInRatesOf(meters []meter) bool {
	for i := range meters {
		if word, _ := e.load(&meters[i]); !e.countsInRateOf(&meters[i], word) {
			return false
		}
	}
	return true
}

// rateID returns the ID of the rate in which word, from a column of the slot, counts.
func (e entry) rateID(column int, word uint64) uint64 {
	return e.slot.Word(column + 1 + int(word&rateBit>>rateShift)).Load()
}
