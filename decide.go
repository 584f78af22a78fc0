package weir

import (
	"runtime"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slots"
)

// This file is the general path, which can decide any call in any situation.
// keyTxn.decide repeats three steps until it has an answer:
//
//  1. open loads the key's state, and then reads the clock.
//  2. evaluate asks each rule's meter whether the cost fits, and then checks for a
//     block or a full table. This is where a denial is decided.
//  3. commit charges each rule by compare-and-swap (CAS). If another caller or a
//     rebuild got there first, the loop starts again.
//
// A denial charges nothing. It may move the key to a faster rate, and a key's first
// denial by a rule sets the Refused bit, which protects it from eviction. The kernel
// (kernel.go) denies only keys that have that bit, so a key's first denial
// always comes from evaluate.

// A keyTxn is an optimistic transaction on one key: a snapshot of its state under
// every rule, and a time read after that state. Every operation outside the
// kernel opens one, computes with the meters and stores by CAS. If the CAS fails, it
// opens the transaction again.
type keyTxn struct {
	tb  *table
	tag uint64
	// plan holds the caller's numbers, if the table has plans. Nil means the rule set's.
	plan *planHolder

	rules  *ruleSet // of a, in the edition that was the latest before the state was loaded
	meters []meter  // the caller's, under those rules
	under  *[]meter // where those are kept
	a      *array
	at     int // the key's slot, or -1; the cells are then zero
	yields int // so far, by ensureSlot

	// waiting is what the key's waiters, who come first, have yet to be charged. It is
	// loaded before the cells, so that a waiter who leaves meanwhile is not missed.
	waiting backlog

	// These matter only to decide.
	leave  int64   // the units that must be left after the charge
	paced  bool    // the call passes only if a waiter would not have to sleep
	holder *waiter // the caller's place among the key's waiters, if it has held one

	verdictOnly bool // the caller is Allow, so a call that passes needs no description

	read    reading
	precise bool  // use clock.precise, never the TSC
	batched bool  // the caller has read any supplied clock, whose latest reading will do
	served  bool  // the rule set is good at now; if not, the key is absent and t is 0
	now     int64 // Unix time: the reading, raised to any later time that the state implies
	t       int64 // now, counted from the rule set's base
	lag     int64 // how far the clock's own reading is behind now

	block, booked uint64 // the block word and the booked word as loaded, or 0
	cells         [maxRules]cell
}

// open loads the key's state and then reads the time. It first finishes any rebuild
// that is under way, and starts one if the key's base has run out.
func (tx *keyTxn) open() {
	for {
		wasAbsent, cancels := tx.a != nil && tx.at < 0, tx.tb.cancels(tx.tag).Load()
		if tx.a = tx.tb.arrayOf(tx.tag); !tx.load() || tx.a.isWorn() {
			tx.tb.rebuild(tx.tb.shard(tx.tag), tx.a, unread)
			continue
		}
		// A cancellation changes the state and the booked word one after the other.
		if mayBeHalfCancelled := tx.booked != 0 && tx.tb.cancels(tx.tag).Load() != cancels; mayBeHalfCancelled {
			continue
		}
		switch {
		case tx.batched && tx.tb.clock.supplied != nil:
			tx.read = reading{now: tx.tb.clock.latest.Load()}
		case tx.precise:
			tx.read = tx.tb.clock.precise()
		case wasAbsent && tx.at < 0 && tx.read.now >= tx.a.notBefore(tx.rules):
			// The key is still absent, so the last reading will do.
		default:
			tx.read = tx.tb.clock.read()
		}
		rs := tx.rules
		tx.now, tx.t = max(tx.read.now, tx.a.notBefore(tx.rules)), 0
		if tx.served = tx.tb.serves(rs, tx.now); tx.served {
			tx.t = tx.now - rs.base
			for i := range rs.meters {
				tx.t = max(tx.t, rs.meters[i].notBefore(tx.cells[i].state()))
			}
			if tx.now = rs.base + tx.t; rs.latest() != rs { // the state may be of a later window
				continue
			}
		} else if tx.tb.passEdge(rs, tx.now) {
			continue
		} else if tx.at >= 0 {
			tx.tb.rebuild(tx.tb.shard(tx.tag), tx.a, tx.now)
			continue
		}
		tx.lag = tx.now - tx.read.raw()
		return
	}
}

// load finds the key in tx.a and loads its state. It reports false if that is
// frozen.
func (tx *keyTxn) load() bool {
	tx.rules = tx.a.rules()
	tx.under, tx.waiting = tx.rules.metersFor(tx.plan), tx.tb.backlog(tx.tag)
	if tx.holder != nil && tx.tb.waiters.first(tx.tag) == tx.holder {
		tx.waiting = backlog{}
	}
	a, meters := tx.a, *tx.under
	tx.meters = meters
	tx.at, tx.block, tx.booked = a.Find(tx.tag), 0, 0
	if tx.at < 0 {
		clear(tx.cells[:len(meters)])
		return true
	}
	for i := range meters {
		hook.At(hook.Load)
		if tx.cells[i].load(a, tx.at, &meters[i]); tx.cells[i].isFrozen() {
			return false
		}
		if tx.cells[i].moved != nil {
			a.planned.detours.Add(1)
		}
		if meters[i].refillsAtOnce() {
			tx.cells[i] = cell{}
		}
	}
	if a.hasBlocks() {
		hook.At(hook.Load)
		tx.block = a.loadBlock(tx.at)
	}
	tx.booked = a.loadBooked(tx.at)
	return (tx.block|tx.booked)&slots.Frozen == 0
}

// bookedUntil returns the Unix time of the key's last reservation, or one long past.
func (tx *keyTxn) bookedUntil() int64 { return blockEnd(tx.booked) }

// lastTurn returns the time of the key's last reservation from the base, or tx.t if that
// is later.
func (tx *keyTxn) lastTurn() int64 { return tx.t + max(tx.bookedUntil(), tx.now) - tx.now }

// spend returns the charge for n units that leave now.
func (tx *keyTxn) spend(n int64) spend {
	return spend{n: n, t: tx.t, turn: tx.t, booked: tx.lastTurn()}
}

// spendAt returns the charge for n units that are queued to leave at a Unix time.
func (tx *keyTxn) spendAt(n, turn int64) spend {
	shift := tx.t - tx.now
	return spend{n: n, t: tx.t, turn: turn + shift, queued: true, booked: max(tx.bookedUntil(), min(turn, tx.now)) + shift}
}

// counted returns the state of rule i as a caller finds it: in a bucket, the waiters' units
// count as in use. Once the first of them is due they stop refilling, or a caller could
// pass a waiter who is only slow to wake.
func (tx *keyTxn) counted(i int) state {
	m, s := &tx.meters[i], tx.cells[i].state()
	if tx.waiting.units == 0 || m.kind != kindBucket {
		return s
	}
	if tx.waiting.due <= tx.now {
		s = m.asOf(s, tx.t)
	}
	return m.plus(s, tx.t, tx.waiting.units)
}

// fullUntil returns a Unix time before which the key cannot be stored. That is after
// tx.now only for a new key in a full shard, under DenyNewKeys.
func (tx *keyTxn) fullUntil() int64 {
	if tx.at >= 0 || !tx.tb.denyNew {
		return minTime
	}
	return tx.a.fullUntil(tx.now)
}

// While maxBuilders callers are building a table's arrays, one that needs room yields instead
// of joining them, up to maxYields times. Thousands could otherwise queue up inside the garbage
// collector, each keeping alive an array that a later caller has replaced.
const (
	maxBuilders = 16
	maxYields   = 1 << 15
)

// ensureSlot gives the key a slot if it has none. If it cannot, it makes room or yields,
// and reports false, and the transaction must be opened again.
func (tx *keyTxn) ensureSlot() bool {
	if tx.at < 0 && tx.served {
		tx.at = tx.tb.insert(tx.a, tx.tag, tx.a.Home(tx.tag))
	}
	switch {
	case tx.at >= 0:
		return true
	case tx.tb.builders.Load() >= maxBuilders && tx.yields < maxYields:
		tx.a = nil // or this caller would keep it alive too
		tx.yields++
		runtime.Gosched()
	default:
		tx.tb.makeRoom(tx.tag, tx.a, tx.now)
	}
	return false
}

// store replaces the state of rule i, and reports false if it had changed.
func (tx *keyTxn) store(i int, next state) bool {
	a, m, c := tx.a, &tx.meters[i], &tx.cells[i]
	if m.refillsAtOnce() {
		return true
	}
	if m.kind == kindLog {
		a.Touch(tx.at)
		hook.At(hook.LogAppend)
		if !a.log(tx.at, m.column).CompareAndSwap(c.log, next.log) {
			return false
		}
		c.log = next.log
		return true
	}
	if prev := uint64(next.prev); prev != c.prev {
		if next.word == slots.Payload(c.word) { // a release from the previous window
			return a.Swap(tx.at, m.column+1, c.prev, prev)
		}
		// A sliding window advances in three steps: close the first word, copy its count to the
		// second, and write the new first word. Only Limiter.Move writes a previous count beside
		// an unused word, which needs no closing.
		if m.window.count(slots.Payload(c.word)) > 0 {
			if !a.Swap(tx.at, m.column, c.word, c.word|closedBit) {
				return false
			}
			c.word |= closedBit
		}
		if !a.Swap(tx.at, m.column+1, c.prev, prev) {
			return false
		}
		c.prev = prev
	}
	word := max(uint64(next.word), slots.Touched)
	if m.namesRate() && next.rate == nil && !a.label(a.pairOf(c, tx.at, m), m) {
		return a.move(c, tx.at, m, word)
	}
	if word |= c.word & slots.Refused; !a.swap(c, tx.at, m, word) {
		return false
	}
	c.word, c.rate = word, next.rate
	return true
}

// update applies change once to the key's state under each meter of was that is
// still in force, retrying across rebuilds. The index i refers to was. It stops and
// reports false if the key is new and there is no room for it.
func (tx *keyTxn) update(was []meter, change func(i int, m *meter, s state) state) bool {
	for i := 0; i < len(was); {
		j := tx.rules.index(&was[i])
		if j < 0 {
			i++
			continue
		}
		s, wasClosed := tx.meters[j].reopened(tx.cells[j].state(), tx.t)
		if wasClosed {
			tx.store(j, s)
			tx.open()
			continue
		}
		switch next := change(i, &tx.meters[j], s); {
		case next == s:
			i++
		case tx.fullUntil() > tx.now:
			return false
		case tx.ensureSlot() && tx.store(j, next):
			i++
		default:
			tx.open()
		}
	}
	return true
}

// An intent says how much a decision may write.
type intent uint8

const (
	peek  intent = iota // write nothing
	check               // record a denial, but do not charge
	take                // record a denial, or charge
)

// decide is the general path of Allow, Take and Peek.
func (tx *keyTxn) decide(n int64, want intent) Decision {
	for needed := addCosts(n, tx.leave); ; {
		if tx.open(); want != peek && !tx.speedUp(needed) {
			continue
		}
		d := tx.evaluate(needed, allRules)
		if tx.paced && n > 0 && d.Reason != ReasonImpossible {
			d = tx.inTurn(d)
		}
		switch {
		case !d.Allowed && int64(d.RetryAfter) <= tx.tb.clock.maxLag && !tx.precise:
			tx.precise = true // the TSC may trail by that much, so confirm the denial
		case !d.Allowed:
			if want == peek || tx.recordDenials(d.Reason, 1) {
				return d
			}
		case want != take || n == 0:
			return d
		case tx.ensureSlot() && tx.commit(n):
			return tx.describeCharge()
		}
	}
}

// inTurn returns d, unless a waiter would have to sleep for longer than d says.
func (tx *keyTxn) inTurn(d Decision) Decision {
	for i := range tx.meters {
		if m := &tx.meters[i]; m.rule.Algorithm == AlgorithmLeakyBucket {
			if drained := m.base + m.idleAt(tx.counted(i)); drained > tx.now && until(drained, tx.now, tx.lag) > d.RetryAfter {
				d = tx.denial(i, drained)
			}
		}
	}
	first := tx.tb.waiters.first(tx.tag)
	anotherIsAhead := first != nil && first != tx.holder
	if d.Allowed && anotherIsAhead && tx.rules.needsTurns() && keepsOrder(tx.meters) {
		return tx.denial(0, tx.now+int64(retryHint))
	}
	return d
}

// denial returns a denial by rule i that lasts at least until a Unix time.
func (tx *keyTxn) denial(i int, end int64) Decision {
	d := tx.evaluate(0, 1<<i)
	if d.Allowed {
		d.Allowed, d.Reason = false, ReasonLimited
	}
	d.RetryAfter = max(d.RetryAfter, until(end, tx.now, tx.lag))
	return d
}

// speedUp moves the key's buckets to the caller's rates where those are faster, unless a
// cost of n is impossible. It reports false if the transaction must be opened again.
func (tx *keyTxn) speedUp(n int64) bool {
	if !tx.rules.planned || !canHoldAll(tx.meters, n) {
		return true
	}
	for i := range tx.meters {
		s := tx.cells[i].state()
		if next := tx.meters[i].spedUp(s, tx.t, tx.lastTurn()); next != s {
			if !tx.store(i, next) {
				return false
			}
			tx.tb.waiters.notify(tx.tag)
		}
	}
	return true
}

// describeCharge returns the Decision for a charge that has just been made.
func (tx *keyTxn) describeCharge() Decision {
	if tx.verdictOnly {
		return Decision{Allowed: true}
	}
	d := tx.evaluate(0, allRules)
	if m := &tx.meters[d.RuleIndex]; m.kind == kindBucket {
		d.Level = m.used(tx.cells[d.RuleIndex].state(), tx.t)
	}
	return d
}

// recordDenials counts denials for a full table, and sets the Refused bit for a
// denial by a rule. It reports false if the slot was frozen, and the caller must decide again.
func (tx *keyTxn) recordDenials(why Reason, calls int64) bool {
	if why == ReasonFull {
		tx.tb.refusedFull.Add(calls)
	}
	if why != ReasonLimited || tx.at < 0 || tx.a.MarkRefused(tx.at) {
		return true
	}
	// Finish the rebuild here. If the first state word holds only flags, open does
	// not read it, and may not see that it is frozen.
	tx.tb.rebuild(tx.tb.shard(tx.tag), tx.a, tx.now)
	return false
}

// evaluate decides whether a cost of n passes the given rules, of which there must
// be at least one, and whether a block or a full table denies it. It charges
// nothing, so Remaining and ResetAfter do not include n.
func (tx *keyTxn) evaluate(n int64, rules ruleMask) (best Decision) {
	meters, first := tx.meters, true
	for i := range meters {
		if !rules.has(i) {
			continue
		}
		m, s := &meters[i], tx.counted(i)
		d := Decision{RuleIndex: uint8(i)}
		m.describe(&d, s, tx.t, tx.lag)
		switch {
		case !m.canHold(n):
			d.Reason, d.RetryAfter = ReasonImpossible, Never
		case n > d.Remaining && m.capacity != Unlimited:
			d.Reason, d.RetryAfter = ReasonLimited, until(m.fitsAt(s, tx.t, n), tx.t, tx.lag)
		default:
			d.Allowed = true
		}
		if first || d.outranks(&best) {
			best, first = d, false
		}
	}
	best.UnixNano = tx.now
	if best.Reason == ReasonImpossible {
		return best
	}
	why, end := ReasonBlocked, blockEnd(tx.block)
	if tx.at < 0 && n > 0 {
		why, end = ReasonFull, tx.fullUntil()
	}
	if end > tx.now {
		best.Allowed, best.Reason = false, why
		best.RetryAfter = max(best.RetryAfter, until(end, tx.now, tx.lag))
	}
	return best
}

// commit charges n units, which evaluate has allowed, to each rule in turn. If it cannot
// charge one, it undoes those already charged and reports false.
func (tx *keyTxn) commit(n int64) bool {
	for i := range tx.meters {
		m, c := &tx.meters[i], &tx.cells[i]
		for !tx.store(i, m.charge(c.state(), tx.spend(n))) {
			if i == 0 {
				return false
			}
			// Retrying this rule is cheaper than undoing the others.
			hook.At(hook.Load)
			c.load(tx.a, tx.at, m)
			if !tx.stillFits(i, n) {
				tx.tb.undoAfter(tx.bookedUntil(), tx.tag, tx.meters, 1<<i-1, n, tx.now)
				return false
			}
		}
	}
	return true
}

// stillFits reports whether rule i, whose cell has been loaded again, can be charged n units
// without a new transaction.
func (tx *keyTxn) stillFits(i int, n int64) bool {
	m, c := &tx.meters[i], &tx.cells[i]
	hasOtherRate, needsLaterTime := c.rate != nil, m.notBefore(c.state()) > tx.t
	if c.isFrozen() || hasOtherRate || needsLaterTime || tx.paced {
		return false
	}
	return n+tx.leave <= m.capacity-m.used(tx.counted(i), tx.t)
}

// commitInTurn charges c to each rule in turn, until it finds one changed. It returns those
// that it has charged, which the caller must undo unless that is all of them.
func (tx *keyTxn) commitInTurn(c spend) (done ruleMask, all bool) {
	for i := range tx.meters {
		if !tx.store(i, tx.meters[i].charge(tx.cells[i].state(), c)) {
			return 1<<i - 1, false
		}
	}
	return allRules, true
}

// turn returns the Unix time from which the buckets, as they stand, let out a caller that
// waits for n units, and the bucket that is the last to. It may be long past.
func (tx *keyTxn) turn(n int64) (turn int64, rule int) {
	turn = minTime
	for i := range tx.meters {
		if m := &tx.meters[i]; m.kind == kindBucket {
			if at := m.base + m.turn(tx.cells[i].state(), n); at > turn {
				turn, rule = at, i
			}
		}
	}
	return turn, rule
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
