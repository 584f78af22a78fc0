package weir

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/callctx"
	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slots"
	"github.com/weir/weir/internal/tsc"
)

// A reservation is charged at once, beyond the burst, and its units count from its turn.
// The turn is a promise, so the key's slot has a word, the booked word, for the last one made.
// A refund reads it, and gives back no units that a promised turn relies on.

// A Reservation is units that have been charged for use after a delay. The zero value
// is one that could not be met. Do not cancel both a Reservation and a copy of it.
type Reservation struct {
	l     *Limiter                     // nil if it could not be met, or is another backend's
	other *func(context.Context) error // cancels another backend's
	under *[]meter                     // the numbers that it was charged by
	tag   uint64
	n     int64
	turn  int64 // the Unix time at which to act
	// before is the Unix time of the key's last turn until this one was booked. It is set only if
	// there is a delay.
	before    int64
	delay     time.Duration
	jump      jump   // the first, which is kept here so that two rules need no allocation
	cancelled uint32 // set atomically
}

// A jump records that a reservation moved a bucket by more than its units, as it does when
// its turn is another bucket's. Cancel can then put the bucket back.
type jump struct {
	rule  ruleMask // with one bit set, or none if there was no jump
	from  int64    // the Unix time at which the bucket was to be idle
	ticks int64    // by how much it was moved from there
	rate  *gcra    // of those ticks, if it is not the reservation's own
	next  *jump
}

// add adds a jump to the list that starts with j.
func (j *jump) add(other jump) {
	if j.rule != 0 {
		earlier := *j
		other.next = &earlier
	}
	*j = other
}

// Reserve charges n units to key now, and says how long the caller must wait before
// using them. It takes no lock unless callers are waiting on key, and with up to two rules it
// allocates nothing for a known key.
//
// Reservations take their turns in one order with [Limiter.Wait]. A leaky bucket paces
// them as it does waiters, but does not bound their number. One is not OK, and charges
// nothing, if:
//
//   - its delay would be more than maxDelay, for which [Never] means no bound, or more
//     than the bucket can count: 19 hours at the least, and nine years at 10 a second;
//   - some rule is not a bucket, or can never hold n;
//   - the key is blocked, or is new to a table that is full under [DenyNewKeys].
//
// A reservation keeps its time, whatever is later blocked, settled or changed. While
// reservations queue in a shard, it takes 16 more bytes a slot.
func (l *Limiter) Reserve(key string, n int64, maxDelay time.Duration) (r Reservation) {
	e := lookup(l.table, key)
	rs := e.rules
	if rs == nil || !rs.isLoneCost(n) || rs.leaky || maxDelay < 0 {
		return l.reserveSlow(key, e.tag(), n, maxDelay)
	}
	// The usual reservation, on a known key under a single token bucket, is made by one swap.
	fc := &rs.lone
	mark := fc.ticks(e.t)
	level := fc.level(e.old, mark, n)
	r.l, r.under, r.tag, r.n, r.turn = l, &rs.meters, e.tag(), n, rs.base+e.t
	var booked *slots.Word
	if level > fc.depth {
		if !fc.refusesAgain(e.old, level) {
			return l.reserveSlow(key, e.tag(), n, maxDelay)
		}
		booked = l.bookedWordOf(e)
		r.delay = fc.untilDrained(level - fc.depth)
		isSurelyTooLate := r.delay-tsc.MaxLag > maxDelay // even if the clock trails
		isInDoubt := r.delay > maxDelay || level-fc.depth > maxBacklog
		switch {
		case isSurelyTooLate:
			return Reservation{}
		case isInDoubt || booked == nil:
			return l.reserveSlow(key, e.tag(), n, maxDelay)
		}
		r.turn += int64(r.delay)
		r.before, _ = book(booked, r.turn)
	}
	if hook.At(hook.Commit); !e.slot.Word(slots.First).CompareAndSwap(e.old, mark+level|e.old&slots.Refused) {
		if r.delay > 0 {
			unbook(booked, r.turn, r.before)
		}
		return l.reserveSlow(key, e.tag(), n, maxDelay)
	}
	return r
}

// bookedWordOf returns the booked word of an entry's slot, or nil if it has none or is frozen.
func (tb *table) bookedWordOf(e entry) *slots.Word {
	if a := tb.arrayOf(e.tag()); a.hasBookings() {
		if at := a.IndexOf(e.slot); at >= 0 {
			return a.bookedWord(at)
		}
	}
	return nil
}

// reserveSlow is Reserve for any rules and any key.
func (l *Limiter) reserveSlow(key string, tag uint64, n int64, maxDelay time.Duration) Reservation {
	rs := l.ruleSet.Load()
	if rs.windows != 0 || maxDelay < 0 {
		return Reservation{}
	}
	if !rs.leaky && n > 0 {
		var d Decision
		if l.decideKey(key, n, take, &d) {
			return Reservation{l: l, under: rs.metersFor(&l.plan), tag: tag, n: n, turn: d.UnixNano}
		}
		if d.Reason != ReasonLimited {
			return Reservation{}
		}
	}
	if keepsOrder(l.meters()) {
		if q := l.queues.lockIfAny(tag); q != nil {
			defer q.unlock()
			return q.reserve(l, n, maxDelay)
		}
	}
	tx := keyTxn{tb: l.table, tag: tag, precise: true}
	return tx.reserve(l, n, minTime, maxDelay)
}

// reserve makes a reservation under l's numbers, for a turn no earlier than a Unix time.
func (tx *keyTxn) reserve(l *Limiter, n, notBefore int64, maxDelay time.Duration) Reservation {
	for tx.plan = &l.plan; ; {
		if tx.open(); !tx.speedUp(n) {
			continue
		}
		if d := tx.evaluate(n, allRules); tx.rules.windows != 0 || !d.Allowed && d.Reason != ReasonLimited {
			tx.recordDenials(d.Reason, 1)
			return Reservation{}
		}
		turn, _ := tx.turn(n)
		r := Reservation{l: l, under: tx.under, tag: tx.tag, n: n, turn: max(turn, notBefore, tx.now)}
		c := tx.spend(n)
		if r.turn > tx.now {
			r.delay, c = until(r.turn, tx.now, tx.lag), tx.spendAt(n, r.turn)
		}
		// A key that has to wait counts as refused, which protects it from eviction.
		if r.delay > 0 && tx.at >= 0 && !tx.recordDenials(ReasonLimited, 1) {
			continue
		}
		switch {
		case r.delay > maxDelay || !tx.canBook(c):
			return Reservation{}
		case n == 0:
			return r
		case !tx.ensureSlot():
		case r.delay > 0 && !tx.a.hasBookings():
			tx.tb.widen(tx.tag, tx.a, withBookings, false, tx.now)
		case r.commit(tx, c):
			return r
		}
	}
}

// canBook reports whether every bucket has room for a reservation.
func (tx *keyTxn) canBook(c spend) bool {
	for i := range tx.meters {
		if !tx.meters[i].canBook(tx.cells[i].state(), c) {
			return false
		}
	}
	return true
}

// commit books r's turn and charges c. If another call has changed a bucket meanwhile, it
// cancels what it has charged so far, and reports false.
func (r *Reservation) commit(tx *keyTxn, c spend) bool {
	if r.delay > 0 {
		for i := range tx.meters {
			m, s := &tx.meters[i], tx.cells[i].state()
			if next := m.charge(s, c); next.rate != nil || m.idleAt(s) < c.turn {
				s = m.asOf(s, tx.t)
				r.jump.add(jump{rule: 1 << i, from: m.base + max(m.idleAt(s), tx.t), ticks: m.level(next, tx.t) - m.level(s, tx.t), rate: next.rate})
			}
		}
		var ok bool
		if r.before, ok = book(tx.a.bookedWord(tx.at), r.turn); !ok {
			return false
		}
	}
	done, all := tx.commitInTurn(c)
	if !all && (done != 0 || r.delay > 0) {
		tx.open()
		r.giveBack(tx, done)
	}
	return all
}

// NewReservation returns one that is OK, for a backend other than a [Limiter] to give out.
// The first Cancel calls cancel, which may be nil.
func NewReservation(delay time.Duration, cancel func(context.Context) error) *Reservation {
	return &Reservation{other: &cancel, delay: delay}
}

// OK reports whether the units were charged. If not, Cancel does nothing.
func (r *Reservation) OK() bool { return r.l != nil || r.other != nil }

// Delay returns how long to wait before acting, counted from when the reservation was
// made. It is [Never] if the reservation is not OK.
func (r *Reservation) Delay() time.Duration {
	if !r.OK() {
		return Never
	}
	return r.delay
}

// Cancel gives the units back, once. If other reservations have queued behind this one, it
// may not be fully refunded: their turns stay where they are, so it gets back only the units
// that do not refill between its turn and the last. A bucket that SetRules has lowered since
// gets none back.
//
// Once its time has passed a reservation counts as used, and Cancel does nothing. So on
// a running clock it does nothing for one that had no delay. For units that you may
// want back afterwards, use [Limiter.Take] and [Limiter.Settle].
func (r *Reservation) Cancel() {
	ctx := context.Background()
	if r.other != nil {
		var cancel context.CancelFunc
		ctx, cancel = callctx.Detach(ctx, callctx.Timeout)
		defer cancel()
	}
	_ = r.CancelContext(ctx) // units that stay charged admit nobody
}

// CancelContext is Cancel with the error of a remote backend. Only its first call is sent.
func (r *Reservation) CancelContext(ctx context.Context) error {
	switch {
	case !r.OK() || atomic.SwapUint32(&r.cancelled, 1) != 0:
	case r.other != nil && *r.other != nil:
		return (*r.other)(ctx)
	case r.n > 0:
		tx := keyTxn{tb: r.l.table, tag: r.tag, plan: &r.l.plan, precise: true}
		if tx.open(); tx.now <= r.turn {
			r.giveBack(&tx, allRules)
		}
	}
	return nil
}

// isForgotten reports whether the key has been reset or evicted while r was pending.
func (r *Reservation) isForgotten(tx *keyTxn) bool {
	return r.delay > 0 && tx.now <= r.turn && tx.bookedUntil() < r.turn
}

// giveBack takes r's units off the given ones of the rules that it was charged by. The
// transaction must be open.
func (r *Reservation) giveBack(tx *keyTxn, rules ruleMask) {
	if r.n == 0 || r.isForgotten(tx) {
		return
	}
	was := *r.under
	tx.update(was, func(i int, m *meter, s state) state {
		wasCharged := rules.has(i) && !was[i].refillsAtOnce()
		// A bucket that has been lowered or replaced may have dropped the units already.
		hasBeenCut := m.history.setbacks != was[i].history.setbacks
		// Racing reservations can be booked in one order and charged in the other.
		wasBookedInOrder := r.before < r.turn
		last := max(tx.bookedUntil(), tx.now) // the last turn that stays
		switch {
		case !wasCharged || hasBeenCut:
			return s
		case r.isLast(tx) && wasBookedInOrder:
			return r.undone(tx, i, m, s)
		case r.isLast(tx):
			last = r.before
		}
		// Turns are rounded up to nanoseconds, so the true gap may be up to one longer.
		if turnsAreRounded := was[i].bucket.num > 1; turnsAreRounded && last > r.turn {
			last++
		}
		return m.refundBucket(s, tx.t, was[i].credit(r.n, last-r.turn))
	})
	// The turn stays booked until its units are gone, so that no other refund counts on them.
	for r.isLast(tx) {
		if tx.tb.cancels(r.tag).Add(1); unbook(tx.a.bookedWord(tx.at), r.turn, r.before) {
			break
		}
		tx.open()
	}
	tx.freed()
}

// isLast reports whether r is pending, and no later reservation is.
func (r *Reservation) isLast(tx *keyTxn) bool {
	return r.delay > 0 && tx.now <= r.turn && tx.booked == bookedWord(r.turn, r.before)
}

// undone returns the state of r's rule i, whose meter is now m, as if r had not been made.
// No later reservation may rest on it.
func (r *Reservation) undone(tx *keyTxn, i int, m *meter, s state) state {
	then, previous := &(*r.under)[i].bucket, max(r.before, tx.now)
	ticks := then.cost(r.n)
	for j := &r.jump; j != nil; j = j.next {
		if j.rule.has(i) {
			then = cmp.Or(j.rate, then)
			ticks = max(j.ticks-then.gained(previous-j.from), 0)
		}
	}
	return m.withdraw(s, tx.t, then, ticks, r.turn-previous)
}
