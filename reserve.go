package weir

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slots"
	"github.com/weir/weir/internal/tsc"
)

// A reservation is charged as a waiter's units are, beyond the burst, and gets its turn
// from the same function, turnOf. Unlike a waiter it cannot be moved, so the key's booked
// word records the last turn that has been promised.

// A Reservation is units that have been charged for use after a delay. The zero value
// is one that could not be met. Do not cancel both a Reservation and a copy of it.
type Reservation struct {
	l   *Limiter // nil if it could not be met
	tag uint64
	n   int64
	// turn is the Unix time at which to act, and before that of the key's last
	// reservation when this one was made.
	turn, before int64
	delay        time.Duration
	cancelled    uint32 // set atomically
}

// Reserve charges n units to key now, and says how long the caller must wait before
// using them. It takes no lock, and allocates nothing for a known key.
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
// A reservation keeps its time, whatever is later blocked, settled or changed. Once
// reservations queue, the table takes 8 more bytes a slot.
func (l *Limiter) Reserve(key string, n int64, maxDelay time.Duration) (r Reservation) {
	e := lookup(l.table, key)
	rs := e.rules
	if rs == nil || !rs.loneBucket || rs.leaky || !rs.isFast(n) || maxDelay < 0 {
		return l.reserveSlow(key, e.tag(), n, maxDelay)
	}
	fc := &rs.checks[0]
	mark := fc.ticks(e.t)
	level := fc.level(e.old, mark, n)
	r.l, r.tag, r.n, r.turn, r.before = l, e.tag(), n, rs.base+e.t, minTime
	if level > fc.depth {
		if !fc.refusesAgain(e.old, level) {
			return l.reserveSlow(key, e.tag(), n, maxDelay)
		}
		switch r.delay = time.Duration(fc.perNano.Into(level - fc.depth + fc.num - 1)); {
		case r.delay-tsc.MaxLag > maxDelay:
			return Reservation{}
		case r.delay > maxDelay || level-fc.depth > maxBacklog || rs.booked == 0:
			return l.reserveSlow(key, e.tag(), n, maxDelay)
		}
		r.turn += int64(r.delay)
		r.before = book(e.slot.Word(rs.booked), r.turn)
	}
	if hook.At(hook.Commit); !e.slot.Word(slots.First).CompareAndSwap(e.old, mark+level|e.old&slots.Refused) {
		return l.reserveSlow(key, e.tag(), n, maxDelay)
	}
	return r
}

// reserveSlow is Reserve for any rules and any key.
func (l *Limiter) reserveSlow(key string, tag uint64, n int64, maxDelay time.Duration) Reservation {
	rs := l.ruleSet.Load()
	if rs.windows != 0 || maxDelay < 0 {
		return Reservation{}
	}
	if !rs.leaky && n > 0 {
		var d Decision
		if l.take(key, n, &d) {
			return Reservation{l: l, tag: tag, n: n, turn: d.UnixNano, before: minTime}
		}
		if d.Reason != ReasonLimited {
			return Reservation{}
		}
	}
	tx := keyTxn{tb: l.table, tag: tag, plan: &l.plan, precise: true}
	b := booking{Reservation: Reservation{l: l, tag: tag, n: n, before: minTime}, maxDelay: maxDelay, booked: minTime}
	for {
		tx.open()
		if d := tx.evaluate(n, allRules); tx.a.rules().windows != 0 || !d.Allowed && d.Reason != ReasonLimited {
			tx.recordDenials(d.Reason, 1)
			return Reservation{}
		}
		ok := b.forecast(&tx)
		switch {
		case b.delay > 0 && !tx.recordDenials(ReasonLimited, 1): // which protects the key from eviction
			continue
		case !ok:
			return Reservation{}
		case n == 0:
			return b.Reservation
		case tx.a.rules().booked == 0:
			l.hasReservations.Store(true)
			tx.open()
		}
		if r, moved := b.commit(&tx); !moved {
			return r
		}
	}
}

// A booking is a Reservation that the general path is making.
type booking struct {
	Reservation
	maxDelay time.Duration
	rules    []meter
	turns    [maxRules]int64 // by rule
	booked   int64           // the turn that it last recorded
}

// forecast finds the turn, and reports whether it will do. It charges nothing.
func (b *booking) forecast(tx *keyTxn) (ok bool) {
	b.rules, ok = tx.meters, true
	for i := range b.rules {
		b.turns[i] = minTime
	}
	// What a rule is charged depends on the turn, which any later rule may move.
	for i := 1; i < len(b.rules); i++ {
		b.charge(tx, i, &b.rules[i], tx.cells[i].state())
	}
	for i := range b.rules {
		_, fits := b.charge(tx, i, &b.rules[i], tx.cells[i].state())
		ok = ok && fits
	}
	return ok
}

// charge returns rule i's state with the units added, and moves the booking to the turn
// that results. It reports whether that turn will do.
func (b *booking) charge(tx *keyTxn, i int, m *meter, s state) (state, bool) {
	g := &m.bucket
	level := g.level(m.atOwnRate(s, tx.t).word, tx.t)
	b.turns[i] = max(turnOf(m, g.ticks(tx.t)+min(level+g.cost(b.n), g.maxLevel()), b.n, 0), tx.now)
	if b.turn, b.delay = slices.Max(b.turns[:len(b.rules)]), 0; b.turn > tx.now {
		b.delay = until(b.turn, tx.now, tx.lag)
	}
	// The units count from the turn, unless a slower bucket paces those that follow. Take
	// can pass a leaky bucket's queue, so beside one they always do.
	if b.turns[i] < b.turn && (tx.a.rules().leaky || !b.waitsForSlower(m.rule)) {
		level = max(level, min(g.gained(b.turn-tx.now), g.maxLevel()))
	}
	level += g.cost(b.n)
	return state{word: g.ticks(tx.t) + level}, b.delay <= b.maxDelay && level-g.depth <= maxBacklog
}

// waitsForSlower reports whether the turn is that of a bucket with a lower rate than r's.
func (b *booking) waitsForSlower(r Rule) bool {
	for i := range b.rules {
		if b.turns[i] == b.turn && b.rules[i].rule.isSlowerThan(r) {
			return true
		}
	}
	return false
}

// commit charges each rule in turn, all for the turn that was forecast. If another call
// moves that turn meanwhile, commit gives back what has not been built on, and the
// caller must start again. To go on could put two reservations in one order in one
// bucket, and in the other order in the next.
func (b *booking) commit(tx *keyTxn) (_ Reservation, moved bool) {
	ok, charged, made := true, 0, b.Reservation
	stored := tx.update(b.rules, func(i int, m *meter, s state) state {
		next, fits := b.charge(tx, i, m, s)
		moved = moved || b.turn != made.turn && max(b.turn, made.turn) > tx.now
		if ok = ok && fits && !moved; !ok {
			charged = min(charged, i)
			return s
		}
		if b.delay > 0 && tx.at >= 0 {
			b.book(tx)
		}
		charged, made = i+1, b.Reservation
		return next
	})
	switch {
	case ok && stored:
		return made, false
	case charged == 0:
	case made.delay == 0:
		tx.tb.undo(tx.tag, b.rules, 1<<charged-1, b.n, made.turn)
	default:
		tx.cancel(b.rules[:charged], &made)
	}
	return Reservation{}, moved
}

// book records b's turn. An attempt that finds its own earlier record keeps the time
// that it found then, or Cancel would leave the turn booked.
func (b *booking) book(tx *keyTxn) {
	if before := tx.book(b.turn); before != b.turn || b.booked != b.turn {
		b.before = before
	}
	b.booked = b.turn
}

// book records a reservation for a Unix time, and returns the time of the last one so
// far. The key must have a slot with a booked word.
func (tx *keyTxn) book(turn int64) (before int64) {
	return book(tx.a.Word(tx.at+tx.a.rules().booked), turn)
}

// OK reports whether the units were charged. If not, Cancel does nothing.
func (r *Reservation) OK() bool { return r.l != nil }

// Delay returns how long to wait before acting, counted from when the reservation was
// made. It is [Never] if the reservation is not OK.
func (r *Reservation) Delay() time.Duration {
	if r.l == nil {
		return Never
	}
	return r.delay
}

// Cancel gives back, once, the units that later reservations and waiters have not built
// on: all of them if this is the last. With a leaky bucket or several rules, only the last
// gets any back.
//
// Once its time has passed a reservation counts as used, and Cancel does nothing. So on
// a running clock it does nothing for one that had no delay. For units that you may
// want back afterwards, use [Limiter.Take] and [Limiter.Settle].
func (r *Reservation) Cancel() {
	if r.l == nil || r.n == 0 || atomic.SwapUint32(&r.cancelled, 1) != 0 {
		return
	}
	tx := keyTxn{tb: r.l.table, tag: r.tag, plan: &r.l.plan, precise: true}
	if tx.open(); tx.now <= r.turn {
		tx.cancel(tx.meters, r)
	}
}

// cancel gives r's spare units back to the buckets among was. It stops if r's turn passes
// meanwhile, since the units may then have refilled and been spent by others.
func (tx *keyTxn) cancel(was []meter, r *Reservation) {
	known := int64(minTime) // the last turn, in case this call has erased it from the key's words
	tx.update(was, func(_ int, m *meter, s state) state {
		last, held := tx.lastTurn(r)
		if last = max(last, known); m.kind != kindBucket || !held && known < r.turn || tx.at < 0 || tx.now > r.turn {
			return s
		}
		g := m.bucketOf(s)
		spare := tx.a.rules().spare(&g, r.n, r.turn, last)
		switch column := tx.a.rules().booked; {
		case column == 0 || spare == 0:
		case last > r.turn: // which the timestamp will no longer show
			tx.book(last)
		case tx.bookedUntil() == last && r.before < last:
			tx.a.Swap(tx.at, column, tx.booked, max(blockWord(r.before, 0), slots.Touched))
		}
		known, s.word = last, g.refund(s.word, tx.t, spare)
		return s
	})
	tx.a.markFreed(tx.at)
	tx.tb.waiters.refunded(tx.tag)
}

// lastTurn returns the Unix time at which the last of the units now charged may be used,
// and at the least r's turn. It also reports whether r's units can still be among them,
// which they cannot if the key has been forgotten since.
func (tx *keyTxn) lastTurn(r *Reservation) (last int64, held bool) {
	last, held = max(tx.bookedUntil(), r.turn), tx.bookedUntil() >= r.turn
	for i := range tx.meters {
		if m, s := tx.meters[i], tx.cells[i].state(); m.kind == kindBucket {
			m.bucket = m.bucketOf(s)
			m.bucket.depth = m.bucket.cost(m.capacity)
			last = max(last, turnOf(&m, s.word, r.n, 0))
			held = held || m.base+m.idleAt(s) > r.turn && m.used(s, max(r.turn-m.base, tx.t)) >= r.n
		}
	}
	return last, held
}
