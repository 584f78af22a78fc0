package weir

import (
	"time"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slidinglog"
	"github.com/weir/weir/internal/slots"
	"github.com/weir/weir/internal/tsc"
)

// This file is the kernel: the fast path, which decides a call under any rules, plan and number of
// claims, provided that the verdict is clear. A known key allocates nothing, except in a log.
// Each rule has a meter, which is its arithmetic, and one or two words in the key's slot.
//
//  1. A lookup (lookup.go) finds each key's slot, loads its first state word and reads the clock.
//  2. prepare works out a charge for each rule, and writes nothing.
//  3. commit makes the charges, one after another. If it cannot finish, table.undo takes back
//     those that it has made.
//
// What is in doubt goes to the general path in decide.go, which gives the same answers: a key's
// first denial, a block, waiters, a rebuild, a change of rate and a supplied clock.
//
// A time older than a word can only overstate usage, so it is safe to allow a call by it. A denial
// or a refund needs a time that was read after the word.

// A target is one key's part in a call. Fill it in field by field: the compiler builds a literal
// elsewhere and copies it, which takes over half as long as a whole Allow.
type target struct {
	entry
	table *table
	plan  *plan
	n     int64   // the cost
	logs  logRefs // zero until one is needed

	wrapper *Wrapper // whose Observer is to be told of a claim, or nil
	rule    uint8    // the position of the tightest, which a Decision describes
	retry   bool     // a charge may be worked out afresh if its rule's state has changed
}

// A charge is what a call does to one rule.
type charge struct {
	word      *slots.Word // nil for a log
	old, next uint64      // as it was loaded, and what is to replace it
	left      int64       // the whole units that this leaves
}

// aim points k at a key that has been found, under the numbers that planFor has given.
func (k *target) aim(tb *table, p *plan, e entry, n int64) {
	k.entry, k.table, k.plan, k.n = e, tb, p, n
}

func (k *target) unixNano() int64 { return k.rules.base + k.t }

// planFor returns the numbers for a call that has found its key under rs, or nil if it has not or
// they are out of date. The caller's plan, p, is nil if there were no plans before the lookup.
func (rs *ruleSet) planFor(p *plan) *plan {
	switch {
	case rs == nil:
		return nil
	case !rs.planned:
		return &rs.plan
	case p == nil || p.generation != rs.generation:
		return nil
	}
	return p
}

// newCharges returns one for each rule. Once inlined it allocates on the caller's stack, where
// clearing the room for the most rules would slow the usual call.
func (p *plan) newCharges() []charge {
	const fewRules = 5
	if len(p.meters) <= fewRules {
		return make([]charge, len(p.meters), fewRules)
	}
	return make([]charge, len(p.meters), maxRules)
}

// run takes or peeks at one key that has been found. It fills in d, which must be zero, unless d
// is nil.
func (l *Limiter) run(p *plan, e entry, n int64, want intent, d *Decision) bool {
	var targets [1]target
	k, charges := &targets[0], p.newCharges()
	k.aim(l.table, p, e, n)
	switch failed := k.prepare(charges); {
	case failed < len(charges):
		// A key's first denial has to be recorded, which only the general path does.
		if hasBeenRefused := k.old&slots.Refused != 0; (hasBeenRefused || want == peek) && k.refuses(charges, failed, d) {
			return false
		}
	case want == peek:
		if k.describeUncharged(charges, d) {
			return true
		}
	default:
		// With one rule calls are linearizable, so a word that has changed needs a new lookup.
		k.retry = len(charges) > 1
		if done := swapAll(charges); done == len(charges) || commit(targets[:], charges, done) {
			if d != nil {
				k.describe(charges, 0, d)
			}
			return true
		}
	}
	return l.decideSlow(k.tag(), k.n, want, d)
}

// decideSlow hands a call over to the general path.
//
//go:noinline
func (l *Limiter) decideSlow(tag uint64, n int64, want intent, d *Decision) bool {
	var tx keyTxn // a literal would be copied
	tx.tb, tx.tag, tx.plan, tx.verdictOnly = l.table, tag, &l.plan, d == nil
	decision := tx.decide(n, want)
	if d != nil {
		*d = decision
	}
	return decision.Allowed
}

// prepare fills in the charge to each rule, until it meets one that does not clearly pass. It
// returns the position of that, or the number of rules.
func (k *target) prepare(charges []charge) int {
	meters, least := k.plan.meters[:len(charges)], int64(never)
	for i := range charges {
		m, c := &meters[i], &charges[i]
		fc := &m.check
		old, mark := k.load(fc), fc.mark(k.t)
		level := fc.level(old, mark, k.n)
		c.word, c.old, c.next = k.slot.Word(fc.column), old, mark+level|old&slots.Refused
		if level > fc.depth || fc.also != nothingMore && !fc.agrees(old, k.second(fc), mark, level) {
			if m.kind == kindFixed || !k.step(m, c) {
				return i
			}
		} else if c.left = int64(fc.perUnit.Into(fc.depth-level)) + fc.beyond; fc.also == roomForPrev && old&hasPrevBit != 0 {
			c.left = k.left(m, c.next)
		}
		if c.left < least {
			k.rule, least = uint8(i), c.left
		}
	}
	return len(charges)
}

// load returns a rule's word.
func (e entry) load(fc *fastCheck) uint64 {
	if fc.column == slots.First {
		return e.old
	}
	hook.At(hook.Load)
	return e.slot.Word(fc.column).Load()
}

// second returns a sliding window's previous word, or the rate of a planned bucket's.
func (e entry) second(fc *fastCheck) uint64 {
	hook.At(hook.Load)
	return e.slot.Word(fc.secondColumn).Load()
}

// prev returns a sliding window's second word, and 0 for any other rule.
func (e entry) prev(m *meter) uint64 {
	if m.kind != kindSliding {
		return 0
	}
	return e.second(&m.check)
}

// countsInRateOf reports whether m can read its word as it is. Only a planned bucket's may
// count in another rate.
func (e entry) countsInRateOf(m *meter) bool {
	return m.check.rateID == 0 || e.second(&m.check) == m.check.rateID
}

// step is the exact test of a log, or of a rule whose word is c.old. It reports whether that
// passes, and then completes c.
func (k *target) step(m *meter, c *charge) bool {
	if m.kind == kindLog {
		log := k.loadLog(m, k.findLogs())
		c.word, c.left = nil, m.capacity-k.n-log.After(m.expired(k.t))
		return log != nil && c.left >= m.check.beyond
	}
	if !k.countsInRateOf(m) {
		return false
	}
	next, v := m.step(c.old, k.prev(m), k.t, k.n)
	if v == pass {
		c.next, c.left = next, k.left(m, next)
	}
	return v == pass
}

func (k *target) findLogs() logRefs {
	if k.logs.array == nil {
		k.logs = k.table.logsOf(k.entry)
	}
	return k.logs
}

// loadLog returns m's log, or nil if the kernel cannot use it. A log is loaded after e's time, so
// it must say itself that this is not too early. The block word is loaded after it, as always.
func (e entry) loadLog(m *meter, logs logRefs) *slidinglog.Log {
	if logs.array == nil {
		return nil
	}
	hook.At(hook.Load)
	log := logs.of(m).Load()
	if log == nil || !log.Serves(m.base+e.t, m.expired(e.t)) || !e.isOpen(logs.array.hasBlocks()) {
		return nil
	}
	// If every rule is a log, nothing else checks the first state word for a Reset or a rebuild.
	if isPlainlyInUse := e.old&^slots.Refused == slots.Touched; e.rules.flagsOnly && !isPlainlyInUse {
		return nil
	}
	return log
}

// swapAll is all that it takes to commit the usual call. It stops at a log, or at a word that
// has changed, and returns how many charges it has made.
func swapAll(charges []charge) int {
	for i := range charges {
		c := &charges[i]
		if hook.At(hook.Commit); c.word == nil || !c.word.CompareAndSwap(c.old, c.next) {
			return i
		}
	}
	return len(charges)
}

// commit goes on from where swapAll has stopped, among the charges of one target after another.
// If it cannot make them all, it undoes those that are made.
func commit(targets []target, charges []charge, done int) bool {
	for i, first := 0, 0; i < len(targets); i++ {
		k := &targets[i]
		own := charges[first:][:len(k.plan.meters)]
		for done < first+len(own) {
			if !k.recharge(&k.plan.meters[done-first], &charges[done]) {
				k.undo(1<<(done-first) - 1)
				for j := range i {
					targets[j].undo(allRules)
				}
				return false
			}
			k.rule = tightest(own)
			done += 1 + swapAll(charges[done+1:])
		}
		first += len(own)
	}
	return true
}

func (k *target) undo(rules ruleMask) {
	if rules != 0 {
		k.table.undo(k.tag(), k.plan.meters, rules, k.n, k.unixNano())
	}
}

// tightest returns the position of the first charge among those that leave the fewest units.
func tightest(charges []charge) (rule uint8) {
	for i := range charges {
		if charges[i].left < charges[rule].left {
			rule = uint8(i)
		}
	}
	return rule
}

// recharge loads a rule's state again and charges it, for as long as it clearly passes.
func (k *target) recharge(m *meter, c *charge) (ok bool) {
	if m.kind == kindLog {
		most := m.window.limit
		if !k.retry { // it must leave the units that prepare found
			most = m.capacity - c.left
		}
		c.left, ok = k.appendToLog(m, k.logs, k.n, most)
		return ok
	}
	for k.retry {
		hook.At(hook.Load)
		if c.old = c.word.Load(); !k.step(m, c) {
			break
		}
		if hook.At(hook.Commit); c.word.CompareAndSwap(c.old, c.next) {
			return true
		}
	}
	return false
}

// appendToLog charges a log with n units, if it then holds no more than most, and returns the units
// left. It is not part of prepare, so that no call is added to a log in vain.
func (e entry) appendToLog(m *meter, logs logRefs, n, most int64) (left int64, ok bool) {
	for old := e.loadLog(m, logs); old != nil; old = e.loadLog(m, logs) {
		next, used := old.AddWithin(most, m.base+e.t, n, m.expired(e.t))
		if next == nil {
			break
		}
		if hook.At(hook.LogAppend); logs.of(m).CompareAndSwap(old, next) {
			return m.capacity - used, true
		}
	}
	return 0, false
}

// What follows writes the Decisions of calls that pass. They equal those of meter.describe, but take
// no division for the usual rules.

// left returns the whole units that a bucket's or window's next word leaves.
func (e entry) left(m *meter, next uint64) int64 {
	word, w := int64(next&^slots.Refused), &m.window
	if m.kind == kindBucket {
		return int64(m.check.perUnit.Into(uint64(m.bucket.depth + m.bucket.ticks(e.t) - word)))
	}
	left := m.capacity - w.count(word)
	if word&hasPrevBit == 0 {
		return left
	}
	return max(left-w.weigh(w.count(int64(e.second(&m.check))), w.number(word), e.t), 0)
}

// describe replaces d by the Decision on k's charges. Claim is k's position among those of its call.
func (k *target) describe(charges []charge, claim int, d *Decision) {
	*d = Decision{}
	d.Claim, d.RuleIndex = uint8(claim), k.rule
	k.plan.meters[k.rule].describePass(d, charges[k.rule].next, k.t, charges[k.rule].left)
}

// describeUncharged fills in d for a call that could make the charges, but does not. It reports
// false if the state has changed too much to tell.
func (k *target) describeUncharged(charges []charge, d *Decision) bool {
	m, c := &k.plan.meters[k.rule], &charges[k.rule]
	d.RuleIndex = k.rule
	if m.kind <= kindFixed {
		m.describePass(d, c.next-uint64(k.n)*m.check.unit, k.t, c.left+k.n)
		if d.Level = 0; d.Remaining == d.Limit {
			d.ResetAfter = 0
		}
		return true
	}
	var s state
	if m.kind == kindLog {
		if s.log = k.loadLog(m, k.logs); s.log == nil {
			return false
		}
	} else if s.word, s.prev = int64(c.old&^slots.Refused), int64(k.prev(m)); !m.window.isCurrent(s.word, s.prev, k.t) {
		return false
	}
	m.describe(d, s, k.t, 0)
	d.Allowed = true
	return d.Remaining >= k.n
}

// describePass fills in d for an allowed call, given the next word and the units left.
func (m *meter) describePass(d *Decision, next uint64, t, left int64) {
	d.Allowed, d.Rule, d.Limit, d.Remaining, d.UnixNano = true, m.rule.Name, m.capacity, left, m.base+t
	switch word := int64(next &^ slots.Refused); m.kind {
	case kindBucket:
		if d.Level = m.capacity - left; m.check.also != exactAlways {
			d.ResetAfter = m.check.untilDrained(uint64(word) - m.check.ticks(t))
		} else {
			d.ResetAfter = until(max(m.bucket.when(word), t), t, 0)
		}
	case kindFixed:
		d.ResetAfter = m.untilWindowEnds(word, t)
	case kindSliding:
		d.ResetAfter, d.Concurrent = m.untilWindowEnds(word, t)+time.Duration(m.window.period), m.window.concurrent
	case kindLog:
		d.ResetAfter = m.rule.Period
	}
}

// untilWindowEnds returns the wait from t until the end of a word's window.
func (m *meter) untilWindowEnds(word, t int64) time.Duration {
	return time.Duration(m.window.start(m.window.number(word)+1) - t)
}

// The rest denies a call. The fast clock may trail the true time by tsc.MaxLag, so the kernel denies
// only if the verdict would still stand that much later.

// refuses reports whether k is surely denied, after prepare has stopped at position first. It
// then fills in d, unless that is nil, for the rule with the longest wait.
func (k *target) refuses(charges []charge, first int, d *Decision) (denied bool) {
	meters, charges := k.plan.meters[first:], charges[first:]
	if d == nil {
		charges = charges[:1]
	}
	// Only the first word was loaded before the time. A fixed window's and a log's say which
	// time they are for.
	stale := false
	for i := range meters {
		m := &meters[i]
		// Even a denial may have to move the key to a faster rate.
		if m.namesRate() && (!k.countsInRateOf(m) || slots.IsLink(k.load(&m.check))) {
			return false
		}
		if i < len(charges) {
			if i > 0 {
				charges[i].old = k.load(&m.check)
			}
			stale = stale || m.check.column > slots.First && m.kind != kindFixed
		}
	}
	if stale {
		if k.t = k.table.laterTime(k.entry); k.t >= k.rules.span {
			return false
		}
	}
	for i := range charges {
		v := k.judge(&meters[i], charges[i].old, first+i, d)
		if v == unsure {
			return false
		}
		denied = denied || v == refuse
	}
	return denied
}

// laterTime reads the clock again for e. The result may be beyond its rule set's span.
func (tb *table) laterTime(e entry) int64 { return max(e.t, tb.clock.read().now-e.rules.base) }

// judge returns the verdict of the rule at a position, given its word. If that is a refusal with
// a longer wait than d has, it describes it in d, unless d is nil.
func (k *target) judge(m *meter, word uint64, position int, d *Decision) verdict {
	switch {
	case m.kind == kindLog:
		return k.judgeLog(m, k.findLogs(), position, k.n, d)
	case m.kind == kindFixed:
		return m.judgeFixed(word, position, k.t, k.n, d)
	case m.kind == kindBucket && m.check.also != exactAlways:
		return m.judgeBucket(word, position, k.t, k.n, d)
	}
	prev := k.prev(m)
	_, v := m.step(word, prev, k.t, k.n)
	if v == refuse && d != nil {
		m.describeRefusal(d, position, state{word: int64(word &^ slots.Refused), prev: int64(prev)}, k.t, k.n)
	}
	return v
}

// judgeBucket is judge for a bucket whose fast check can count its ticks.
func (m *meter) judgeBucket(word uint64, position int, t, n int64, d *Decision) verdict {
	fc := &m.check
	level := fc.level(word, fc.ticks(t), n)
	switch {
	case level <= fc.depth:
		return pass
	case !fc.refusesAgain(word|slots.Refused, level):
		return unsure
	case d != nil && m.refuseIn(d, position, t, fc.untilDrained(level-fc.depth)):
		level -= uint64(n) * fc.unit
		d.Remaining, d.ResetAfter = int64(fc.perUnit.Into(fc.depth-min(level, fc.depth))), fc.untilDrained(level)
	}
	return refuse
}

func (m *meter) judgeFixed(word uint64, position int, t, n int64, d *Decision) verdict {
	if word &^= slots.Refused; word >= slots.PayloadEnd { // frozen or cleared
		return unsure
	}
	wait, left := m.untilWindowEnds(int64(word), t), m.capacity-m.window.count(int64(word))
	switch {
	case wait > time.Duration(m.window.period): // the word is for a later window
		return unsure
	case wait <= 0 || n <= left:
		return pass
	case wait <= tsc.MaxLag:
		return unsure
	case d != nil && m.refuseIn(d, position, t, wait):
		d.Remaining, d.ResetAfter = max(left, 0), wait
	}
	return refuse
}

func (e entry) judgeLog(m *meter, logs logRefs, position int, n int64, d *Decision) verdict {
	log, room := e.loadLog(m, logs), m.capacity-n
	if log == nil {
		return unsure
	}
	if log.After(m.expired(e.t+tsc.MaxLag)) <= room {
		if log.After(m.expired(e.t)) <= room {
			return pass
		}
		return unsure
	}
	if d != nil {
		m.describeRefusal(d, position, state{log: log}, e.t, n)
	}
	return refuse
}

// describeRefusal is refuseIn and the rest of the description, for any rule that refuses n units.
func (m *meter) describeRefusal(d *Decision, position int, s state, t, n int64) {
	if m.refuseIn(d, position, t, until(m.fitsAt(s, t, n), t, 0)) {
		m.describe(d, s, t, 0)
	}
}

// refuseIn begins to describe m's refusal in d, unless d has one with a wait that is as long.
func (m *meter) refuseIn(d *Decision, position int, t int64, wait time.Duration) bool {
	if wait <= d.RetryAfter {
		return false
	}
	d.Reason, d.RuleIndex, d.RetryAfter = ReasonLimited, uint8(position), wait
	d.Rule, d.Limit, d.UnixNano = m.rule.Name, m.capacity, m.base+t
	return true
}
