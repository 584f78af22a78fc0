package weir

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slidinglog"
	"github.com/weir/weir/internal/slots"
)

// This file changes a key's state other than by deciding a call: it settles, blocks, resets and moves.

// ErrFull is what [Limiter.Block] returns for a new key under [DenyNewKeys],
// when there is no room to store it.
var ErrFull = errors.New("weir: the table is full and denies new keys; raise MaxKeys or use EvictLeastUsed")

// Settle corrects an allowed call by delta units, in every rule. For a denied
// call it does nothing.
//
// A positive delta is charged now without asking, and may run the key into debt. Debts
// add up, but one call adds at most two capacities to a bucket.
//
// A negative delta gives back only what of the call's own charge still counts. A window
// or log gets it back for as long as the window or entry that was charged still weighs. A
// bucket gets back no more than taken.Level, less what has refilled since or will have by
// the last pending reservation. Under a [Concurrency] rule it releases units, unless they
// have lapsed.
//
// Two refunds whose calls overlap may both count one stretch of refill, so estimates far above
// the real costs can let a bucket pass somewhat more than its capacity.
//
// A window or log counts up to 2 × 10^15, or 20 for each nanosecond of its period if that is less. A
// bucket keeps 19 years of refill at a round rate, and at any rate nine days or two capacities,
// whichever is more.
func (l *Limiter) Settle(key string, taken Decision, delta int64) {
	if taken.Allowed && delta != 0 {
		l.settle(key, &taken, delta)
	}
}

// Block denies every call on key for d. It only ever extends a block, but d ≤ 0
// lifts one. A block is independent of the rules: it survives Settle and SetRules,
// and when it ends the key's usage is what it would have been.
//
// A call that overlaps Block may still pass. The error is [ErrFull] if the block could not be stored.
func (l *Limiter) Block(key string, d time.Duration) error {
	tx := l.txn(key)
	defer l.queues.serve(tx.tag)
	return tx.setBlock(d)
}

// setBlock extends the key's block to d from now, or lifts it if d ≤ 0. If the array
// has no block words yet, it is first rebuilt with them.
func (tx *keyTxn) setBlock(d time.Duration) error {
	for {
		tx.open()
		next := uint64(slots.Touched)
		if d > 0 {
			next = max(blockWord(tx.now, int64(d)), tx.block)
		}
		switch {
		case next == max(tx.block, slots.Touched):
			return nil
		case tx.fullUntil() > tx.now:
			return ErrFull
		case !tx.a.hasBlocks():
			tx.tb.widen(tx.tag, tx.a, withBlocks, tx.at < 0, tx.now)
		case tx.ensureSlot():
			if d > 0 {
				tx.a.Touch(tx.at)
			}
			if tx.a.swapBlock(tx.at, tx.block, next) {
				tx.a.markFreed(tx.at)
				return nil
			}
		}
	}
}

// Reset forgets key, and any block on it.
func (l *Limiter) Reset(key string) {
	tx := l.txn(key)
	tx.reset()
	l.queues.serve(tx.tag)
}

// reset clears the key's state under every rule, and lifts its block.
func (tx *keyTxn) reset() {
	tx.open()
	tx.clearEach(tx.meters, func(int) bool { return true })
	for tx.bookedUntil() >= tx.now && !tx.a.Swap(tx.at, tx.rules.bookedColumn(), tx.booked, slots.Touched) {
		tx.open()
	}
	if tx.block > slots.Touched {
		_ = tx.setBlock(0) // lifting needs no room
	}
	// A first state word that belongs to no rule still holds the Refused bit and marks
	// the slot as in use, so clear it too.
	if tx.at >= 0 {
		switch old := tx.a.Word(tx.at + slots.First).Load(); {
		case old&slots.Frozen != 0:
		case tx.rules.flagsOnly:
			tx.a.Swap(tx.at, slots.First, old, slots.Cleared(tx.now))
		case slots.IsLink(old): // which has to stay
			tx.a.Swap(tx.at, slots.First, old, old&^slots.Refused)
		}
	}
	tx.a.markFreed(tx.at)
}

// clearEach makes the key unused under the chosen meters of was that are still in force. Each
// is cleared only once, as a second clearing could erase a later charge.
func (tx *keyTxn) clearEach(was []meter, chosen func(i int) bool) {
	for i := 0; i < len(was) && tx.at >= 0; {
		if j := tx.rules.index(&was[i]); j < 0 || !chosen(i) || tx.clear(j) {
			i++
		} else {
			tx.open()
		}
	}
}

// clear makes rule i unused, and reports false if its state had changed.
func (tx *keyTxn) clear(i int) bool {
	m := &tx.meters[i]
	if m.kind == kindLog {
		hook.At(hook.LogAppend)
		return tx.a.log(tx.at, m.column).CompareAndSwap(tx.cells[i].log, slidinglog.Empty())
	}
	if c := &tx.cells[i]; m.refillsAtOnce() { // so the transaction has not kept its state
		if c.load(tx.a, tx.at, m); c.isFrozen() {
			return false
		}
	}
	return tx.a.swap(&tx.cells[i], tx.at, m, slots.Cleared(tx.now))
}

// SetUsage replaces key's usage with so many units under each rule, in order, which count as
// just charged. It is for starting from counts that are kept elsewhere. A rule with no number,
// or a negative one, stays as it is, and so does a block. A call on the key that overlaps it
// may find the key unused.
func (l *Limiter) SetUsage(key string, used ...int64) {
	tx := l.txn(key)
	tx.open()
	was := tx.meters[:min(len(tx.meters), len(used))]
	// A rule that has one word needs no clearing, unless it is to be unused.
	needsClearing := func(i int) bool { return used[i] == 0 || used[i] > 0 && was[i].kind > kindFixed }
	for i := 0; i < len(was) && tx.at >= 0; i++ {
		if needsClearing(i) {
			tx.clearEach(was, needsClearing)
			tx.open()
			break
		}
	}
	tx.update(was, func(i int, m *meter, s state) state {
		if used[i] <= 0 {
			return s
		}
		if m.kind <= kindFixed {
			s = state{}
		}
		return m.charge(s, tx.spend(used[i]))
	})
	tx.a.markFreed(tx.at)
	l.queues.notify(tx.tag)
}

// Move transfers key's usage and block to another limiter, and forgets the key here.
// Rules pair and keep usage as for [Limiter.SetRules], and that is added to any that the
// key already has there. It is best effort: a call on the key that overlaps it may be
// lost, and if to has no room the key stays here. Plans share their usage already, so
// between them it does nothing.
func (l *Limiter) Move(key string, to *Limiter) {
	if to == nil || to.table == l.table {
		return
	}
	src, dst := l.txn(key), to.txn(key)
	if src.open(); src.at < 0 {
		return
	}
	dst.open()
	match := matchRules(rulesOf(src.meters), rulesOf(dst.meters))
	stored := dst.update(dst.meters, func(j int, m *meter, s state) state {
		if match[j] < 0 {
			return s
		}
		from, had := &src.meters[match[j]], src.cells[match[j]].state()
		used := m.unitsFrom(from, had, src.now)
		if used == 0 {
			return s
		}
		// Usage keeps its age if there is none to merge with and the two
		// clocks agree. Otherwise it counts from now.
		hasUsage := m.used(s, dst.t) > 0
		clocksAgree := max(dst.now-src.now, src.now-dst.now) <= int64(time.Millisecond)
		if hasUsage || !clocksAgree || !m.countsLike(from) || !dst.served {
			return m.charge(s, dst.spend(used))
		}
		next := m.carry(from, had, max(src.now, dst.now), minTime)
		switch m.kind {
		case kindBucket:
			if next = m.atOwnRate(next, dst.t, dst.t, 0); next.rate != nil { // more than m can count
				next = m.charge(state{}, dst.spend(used))
			}
		case kindLog: // a stored log must never become nil
			next.log = next.log.Rewrite(m.expired(dst.t), maxCount(m.rule.Period))
		}
		if next.prev == 0 {
			next.prev = s.prev
		}
		return next
	})
	if left := blockEnd(src.block) - src.now; blockEnd(src.block) > src.now && stored {
		stored = to.Block(key, time.Duration(min(uint64(left), math.MaxInt64))) == nil
	}
	if stored {
		l.Reset(key)
	}
}

func validateCorrections(each []Decision, claims []Claim) error {
	if len(each) < len(claims) {
		return fmt.Errorf("weir: %d decisions for %d claims; give the one that TakeEach set for each claim", len(each), len(claims))
	}
	return validateClaims(claims)
}

// SettleEach corrects the charges of a call of [TakeEach] or [WaitEach] that passed. It
// settles each[i] on the backend and key of claims[i], whose N is here the correction.
// Redis limiters that share a client are settled in one call. It tries every claim, and
// returns their errors joined.
func SettleEach(ctx context.Context, each []Decision, claims ...Claim) error {
	if err := validateCorrections(each, claims); err != nil {
		return err
	}
	r := newRequest(ctx)
	for i, c := range claims {
		r.addCorrection(c, &each[i], 0)
	}
	return r.settle()
}

// addCorrection adds an OpSettle by c.N, unless that would do nothing. Refunds of one charge
// are summed, so that together they give back no more than still counts of it.
func (r *request) addCorrection(c Claim, taken *Decision, timeout time.Duration) {
	if !taken.Allowed || c.N == 0 {
		return
	}
	for i := range r.calls {
		o := &r.calls[i]
		areRefunds := c.N < 0 && o.N < 0 && o.N+c.N < 0 // whose sum does not overflow
		if areRefunds && o.Key == c.Key && o.Decision.UnixNano == taken.UnixNano && sameBackend(o.Backend, c.Backend) {
			o.N += c.N
			return
		}
	}
	r.add(&Call{Op: OpSettle, Claim: c, Decision: *taken, Timeout: timeout})
}

// settle runs and frees a request of corrections, and returns their errors joined.
func (r *request) settle() (err error) {
	if len(r.calls) > 0 {
		r.run()
	}
	for i := range r.calls {
		if failure := r.calls[i].Err; err == nil {
			err = failure
		} else if failure != nil && !errors.Is(err, failure) { // calls on one store fail together
			err = errors.Join(err, failure)
		}
	}
	r.free()
	return err
}

// What follows is the kernel's part in a settlement. That needs no undoing: the general path goes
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
	// A refund to a single bucket is tried here first, which saves a fifth of the time of table.correct.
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
	isUnderThisRule := taken.UnixNano > m.history.since && taken.UnixNano <= maxTime
	isInThisWindow := min(charged-tolerance, t) >= start && max(charged+tolerance, t) < start+w.period
	if n < 0 || word&closedBit != 0 || !isUnderThisRule || !isInThisWindow {
		return 0
	}
	return uint64(w.less(int64(word), n))
}

// The rest is the general path's part. A refund, the undoing of a partial charge and a cancelled
// reservation all return only what of their own charge still counts.

// settle corrects the charge that taken describes by delta units, under the chosen meters of was
// that are still in force. The transaction must be open.
func (tx *keyTxn) settle(was []meter, rules ruleMask, taken *Decision, delta int64) {
	tx.update(was, func(i int, m *meter, s state) state {
		if !rules.has(i) {
			return s
		}
		return m.settled(s, taken, i, len(was), delta, tx.t, tx.lastTurn())
	})
	if delta < 0 {
		tx.freed()
	} else if tx.rules.planned { // the key's rate may have risen
		tx.tb.waiters.notify(tx.tag)
	}
}

// freed tells those who wait for room that the key's usage has fallen.
func (tx *keyTxn) freed() {
	tx.a.markFreed(tx.at)
	tx.tb.waiters.notify(tx.tag)
}

// undo takes back n units that were charged at a Unix time to the given ones of the
// meters was. It never creates capacity.
func (tb *table) undo(tag uint64, was []meter, rules ruleMask, n, charged int64) {
	tb.undoAfter(minTime, tag, was, rules, n, charged)
}

// undoAfter is undo for a caller that knows the key's booked time from before the
// charge. The reservations up to then do not rest on it.
func (tb *table) undoAfter(booked int64, tag uint64, was []meter, rules ruleMask, n, charged int64) {
	hook.At(hook.Undo)
	tx := keyTxn{tb: tb, tag: tag}
	tx.open()
	tx.update(was, func(i int, m *meter, s state) state {
		switch {
		case !rules.has(i):
			return s
		case m.history.cuts != was[i].history.cuts:
			return m.undoCarried(&was[i], s, tx.t, charged, n)
		case m.kind != kindBucket:
			return m.refund(s, tx.t, charged, 0, n)
		case tx.bookedUntil() == booked:
			return m.refundBucket(s, tx.t, was[i].credit(n, tx.now-charged))
		}
		return m.refundBucket(s, tx.t, was[i].credit(n, max(tx.bookedUntil(), tx.now)-charged))
	})
	tx.freed()
}
