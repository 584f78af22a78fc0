package weir

import (
	"math/bits"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slots"
)

// This file is the kernel, the fast path of kernel.go, written out for the commonest calls: those under
// one or two rules, alone or in a batch. It keeps the charges in registers, which saves from a fifth
// to a half of such a call's time.

// decide is the way into the kernel for a call on one key, given the result of its lookup. Plan
// p was loaded before that. It fills in d, which must be zero, unless d is nil.
func (l *Limiter) decide(p *plan, e entry, n int64, want intent, d *Decision) bool {
	if e.rules == nil {
		e = l.lookupInShard(e, n, want)
	}
	if p = e.rules.planFor(p); p == nil || !p.isFastCost(n) {
		return l.decideSlow(e.tag(), n, want, d)
	}
	m := &p.meters[0]
	fc := &m.check
	mark := fc.mark(e.t)
	level := fc.level(e.old, mark, n)
	next := mark + level | e.old&slots.Refused
	switch {
	case len(p.meters) > 2 || fc.also != nothingMore && !fc.agrees(e.old, e.second(fc), mark, level):
		if len(p.meters) == 1 && want == take {
			return l.takeExactly(p, e, n, d)
		}
		return l.run(p, e, n, want, d)
	case len(p.meters) == 2 && want == peek:
		return l.run(p, e, n, want, d)
	case len(p.meters) == 2:
		if level > fc.depth {
			next = 0
		}
		return l.takeTwo(p, e, n, d, next)
	case level > fc.depth:
		refused := d == nil && fc.refusesAgain(e.old, level) || e.isRefusedBy(m, e.old, 0, n, d)
		return !refused && l.run(p, e, n, want, d)
	case d == nil:
	case m.kind == kindBucket:
		if want == peek {
			level -= uint64(n) * fc.unit
		}
		left := int64(fc.perUnit.Into(fc.depth - level))
		d.Allowed, d.Rule, d.Limit, d.UnixNano = true, m.rule.Name, m.capacity, m.base+e.t
		if d.Remaining, d.ResetAfter = left, fc.untilDrained(level); want == peek {
			return true
		}
		d.Level = m.capacity - left
	case want == peek:
		return l.run(p, e, n, want, d)
	default:
		m.describePass(d, next, e.t, e.left(m, next))
	}
	hook.At(hook.Commit)
	return e.slot.Word(slots.First).CompareAndSwap(e.old, next) || l.decideSlow(e.tag(), n, want, d)
}

// takeTwo is the rest of decide for two rules. The next word of the first is 0 unless that passes.
func (l *Limiter) takeTwo(p *plan, e entry, n int64, d *Decision, next uint64) bool {
	m := &p.meters[1]
	fc := &m.check
	old, mark := e.load(fc), fc.mark(e.t)
	level := fc.level(old, mark, n)
	switch {
	case m.kind == kindLog && next != 0:
		return l.takeBesideLog(p, e, n, d, next)
	case fc.also != nothingMore && !fc.agrees(old, e.second(fc), mark, level):
	case level > fc.depth:
		if next != 0 && e.isRefusedBy(m, old, 1, n, d) {
			return false
		}
	case next == 0:
		if e.isRefusedBy(&p.meters[0], e.old, 0, n, d) {
			return false
		}
	default:
		if hook.At(hook.Commit); !e.slot.Word(slots.First).CompareAndSwap(e.old, next) {
			break
		}
		second := mark + level
		if hook.At(hook.Commit); !e.slot.Word(fc.column).CompareAndSwap(old, second) {
			if second = l.rechargeSecond(p, e, n); second == 0 {
				return l.decideSlow(e.tag(), n, take, d)
			}
		}
		if d != nil {
			e.describeTwo(p, d, next, second, e.left(m, second))
		}
		return true
	}
	return l.run(p, e, n, take, d)
}

// rechargeSecond goes on when the first of two rules has been charged, and the word of the second
// has changed. It returns that rule's next word, or 0 if it has had to undo the first.
func (l *Limiter) rechargeSecond(p *plan, e entry, n int64) uint64 {
	targets := []target{{entry: e, table: l.table, plan: p, n: n, retry: true}}
	charges := []charge{{}, {word: e.slot.Word(p.meters[1].column)}}
	if !commit(targets, charges, 1) {
		return 0
	}
	return charges[1].next
}

// describeTwo fills in d for a call that has given two rules those words, and has left so many
// units in the second.
func (e entry) describeTwo(p *plan, d *Decision, first, second uint64, secondLeft int64) {
	m, next, left := &p.meters[0], first, e.left(&p.meters[0], first)
	if secondLeft < left {
		m, next, left, d.RuleIndex = &p.meters[1], second, secondLeft, 1
	}
	m.describePass(d, next, e.t, left)
}

// isRefusedBy reports whether the bucket or fixed window at a position surely denies a key that has
// been denied before. It then fills in d, unless that is nil.
func (e entry) isRefusedBy(m *meter, word uint64, position int, n int64, d *Decision) bool {
	switch {
	case e.old&slots.Refused == 0:
		return false
	case m.kind == kindFixed:
		return m.judgeFixed(word, position, e.t, n, d) == refuse
	}
	// A later bucket's word was loaded after the time.
	return position == 0 && m.judgeBucket(word, position, e.t, n, d) == refuse
}

// takeExactly is the rest of decide for a single rule whose fast check is not enough.
func (l *Limiter) takeExactly(p *plan, e entry, n int64, d *Decision) bool {
	var next uint64
	var left int64
	var ok bool
	m := &p.meters[0]
	switch {
	case m.kind == kindLog: // which most calls search only once
		logs := l.logsOf(e)
		if e.old&slots.Refused != 0 && e.judgeLog(m, logs, 0, n, d) == refuse {
			return false
		}
		left, ok = e.appendToLog(m, logs, n, m.window.limit)
	case e.countsInRateOf(m):
		var v verdict
		if next, v = m.step(e.old, e.prev(m), e.t, n); v != pass {
			return l.run(p, e, n, take, d)
		}
		if d != nil {
			left = e.left(m, next)
		}
		hook.At(hook.Commit)
		ok = e.slot.Word(slots.First).CompareAndSwap(e.old, next)
	}
	if ok && d != nil {
		m.describePass(d, next, e.t, left)
	}
	return ok || l.decideSlow(e.tag(), n, take, d)
}

// takeBesideLog is the rest of takeTwo when the first rule passes, and the second is a log.
func (l *Limiter) takeBesideLog(p *plan, e entry, n int64, d *Decision, next uint64) bool {
	m, logs := &p.meters[1], l.logsOf(e)
	log := e.loadLog(m, logs)
	fits := log != nil && log.After(m.expired(e.t)) <= m.window.limit-n
	if hook.At(hook.Commit); !fits || !e.slot.Word(slots.First).CompareAndSwap(e.old, next) {
		return l.run(p, e, n, take, d)
	}
	left, ok := e.appendToLog(m, logs, n, m.window.limit)
	if !ok {
		l.undo(e.tag(), p.meters, 1, n, e.rules.base+e.t)
		return l.decideSlow(e.tag(), n, take, d)
	}
	if d != nil {
		e.describeTwo(p, d, next, 0, left)
	}
	return true
}

// takeLeaving decides a claim with a Leave, if it is on a Limiter with a single bucket and the verdict
// is clear. If it reports false, nothing is charged and d is of no use.
func takeLeaving(c *Claim, d *Decision) (decided bool) {
	l, _ := c.Backend.(*Limiter)
	if l == nil {
		return false
	}
	p, e := l.plan.Load(), lookup(l.table, c.Key)
	if e.rules == nil {
		e = l.lookupInShard(e, 0, peek)
	}
	if p = e.rules.planFor(p); p == nil || len(p.meters) > 1 || !p.isFastCost(c.N) {
		return false
	}
	if canLeave := uint64(c.Leave) <= uint64(p.maxCost-c.N); !canLeave {
		return false
	}
	m := &p.meters[0]
	fc := &m.check
	mark := fc.mark(e.t)
	level := fc.level(e.old, mark, c.N)
	switch {
	case m.kind != kindBucket || fc.also != nothingMore && !fc.agrees(e.old, e.second(fc), mark, level):
		return false
	case level > fc.depth-uint64(c.Leave)*fc.unit:
		return e.isRefusedBy(m, e.old, 0, c.N+c.Leave, d)
	}
	next := mark + level | e.old&slots.Refused
	m.describePass(d, next, e.t, int64(fc.perUnit.Into(fc.depth-level)))
	hook.At(hook.Commit)
	return e.slot.Word(slots.First).CompareAndSwap(e.old, next)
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
