package weir

import "time"

// This file works out when a queue's waiters may leave, and charges them as they do.

// admit charges the head and allows it, if its turn has come. Otherwise it returns a denial
// that says when to try again, and whether something other than a bucket is the cause.
func (q *queue) admit(w *waiter) (_ Decision, stalled bool) {
	for {
		tx := q.open(w.l, w.n)
		if w.until != never {
			q.since = max(q.since, min(w.until, tx.now))
		}
		if w.fixed.OK() {
			if d, stands := q.admitFixed(w); stands {
				return d, false
			}
			q.unfix()
			continue
		}
		d := tx.evaluate(w.n, allRules)
		if w.n == 0 || d.Reason == ReasonImpossible {
			return d, true
		}
		turn, rule := q.turn(w)
		switch {
		case !d.Allowed && tx.alarmFor(d) > turn:
			return d, true
		case turn > tx.now:
			return q.denial(rule, turn), false
		case w.holds:
			return d, false
		case !tx.ensureSlot():
			continue
		case !tx.canChargeAt(turn):
			turn = tx.now
		}
		done, all := tx.commitInTurn(tx.spendAt(w.n, turn))
		if all {
			q.rates = tx.rates()
			return q.departure(turn, q.loose-w.n), false
		}
		if done != 0 {
			tx.tb.undoAfter(tx.bookedUntil(), tx.tag, tx.meters, done, w.n, turn)
		}
	}
}

// canChargeAt reports whether a charge may count from a turn that has passed. There must be a
// bucket to gain by that, and no other rule that can tell the two times apart.
func (tx *keyTxn) canChargeAt(turn int64) bool {
	for i := range tx.meters {
		m := &tx.meters[i]
		if m.kind == kindLog || m.kind != kindBucket && m.window.at(turn-m.base) != m.window.at(tx.t) {
			return false
		}
	}
	return tx.rules.hasBuckets()
}

// turn returns the Unix time at which the buckets let the head out, and which is the last to.
func (q *queue) turn(w *waiter) (turn int64, rule int) {
	tx, rs := &q.tx, q.tx.rules
	if rates := tx.rates(); rates != q.rates { // the state says nothing of the time before a new rate
		q.rates, q.since = rates, tx.now
	}
	if w.version != rs.version || tx.bookedUntil() >= w.paced {
		w.version, w.paced = rs.version, never
	}
	turn = max(q.since, w.arrived, tx.a.notBefore(tx.rules))
	drained, leaky := int64(minTime), 0
	for i := range tx.meters {
		m, s := &tx.meters[i], tx.cells[i].state()
		if m.kind != kindBucket {
			continue
		}
		if fits := m.base + m.fitsAt(s, tx.t, w.n); fits > turn {
			turn, rule = fits, i
		}
		if at := m.base + m.idleAt(s); m.rule.Algorithm == AlgorithmLeakyBucket && at > drained {
			drained, leaky = at, i
		}
	}
	// Only a time that the head sleeps until is kept. Another call may yet win one that has come.
	if drained = min(w.paced, drained); drained > tx.now {
		w.paced = drained
	}
	if drained > turn {
		return drained, leaky
	}
	return turn, rule
}

// rates returns a number that changes with the rate of any of the key's buckets.
func (tx *keyTxn) rates() (sum uint64) {
	for i := range tx.meters {
		if m := &tx.meters[i]; m.namesRate() {
			sum = 31*sum + m.rateOf(tx.cells[i].state(), new(gcra)).rateID()
		}
	}
	return sum
}

// denial is keyTxn.denial, with the queue's units counted.
func (q *queue) denial(i int, end int64) Decision {
	q.tx.waiting = backlog{units: q.loose, due: never}
	return q.tx.denial(i, end)
}

// departure returns the Decision for a head that has been charged for a turn, and has that
// many units behind it.
func (q *queue) departure(turn, behind int64) Decision {
	tx, at := &q.tx, max(turn, q.tx.a.notBefore(q.tx.rules))
	q.since, tx.t, tx.now = max(q.since, turn), tx.t+at-tx.now, at
	tx.waiting = backlog{units: behind, due: never}
	d := tx.describeCharge()
	d.Allowed, d.Reason, d.RetryAfter = true, ReasonNone, 0
	return d
}

// admitFixed is admit for a head that has a reservation. It reports false if that no longer
// stands, as after a block, a Reset or the addition of a window.
func (q *queue) admitFixed(w *waiter) (_ Decision, stands bool) {
	tx, r := &q.tx, &w.fixed
	if tx.rules.windows != 0 || blockEnd(tx.block) > max(r.turn, tx.now) || r.isForgotten(tx) {
		return Decision{}, false
	}
	if r.turn > tx.now {
		_, rule := tx.turn(w.n)
		return q.denial(rule, r.turn), true
	}
	d := q.departure(r.turn, q.loose)
	if d.Level = w.n; w.n > 0 { // the rest of the level may be the units of later turns
		d.UnixNano = r.turn
	}
	return d, true
}

// unfix cancels the waiters' reservations, the last first. The waiters keep their places.
func (q *queue) unfix() {
	for place := q.waiters.Back(); place != nil; place = place.Prev() {
		if w := waiterAt(place); w.fixed.OK() {
			q.addLoose(w.n)
			q.tx.open()
			w.fixed.giveBack(&q.tx, allRules)
			w.fixed = Reservation{}
		}
	}
}

// reserve is Reserve behind the waiters, whose turns it first fixes.
func (q *queue) reserve(l *Limiter, n int64, maxDelay time.Duration) Reservation {
	q.serve(nil)
	defer q.serve(nil)
	d := q.forecast(l, n)
	if !d.Allowed && (d.Reason != ReasonLimited || d.RetryAfter > maxDelay) {
		return Reservation{}
	}
	if n == 0 { // which needs no turn of its own
		return q.tx.reserve(l, 0, minTime, maxDelay)
	}
	last, next := int64(minTime), q.waiters.Front()
	for place := q.waiters.Back(); place != nil; place = place.Prev() {
		if w := waiterAt(place); w.fixed.OK() {
			last, next = w.fixed.turn, place.Next()
			break
		}
	}
	for next != nil {
		w := waiterAt(next)
		if next = next.Next(); w.holds { // it cannot promise to leave at any one time
			q.fail(w, nil)
			continue
		}
		if w.fixed = (Reservation{l: w.l, turn: last}); w.n > 0 {
			w.fixed = q.tx.reserve(w.l, w.n, last, Never)
		}
		if !w.fixed.OK() {
			return Reservation{}
		}
		last = w.fixed.turn
		q.addLoose(-w.n)
	}
	return q.tx.reserve(l, n, last, maxDelay)
}

// forecast returns, as RetryAfter, the least time that a new waiter for n units must wait.
// It leaves the transaction open.
func (q *queue) forecast(l *Limiter, n int64) Decision {
	tx := q.open(l, n)
	d := tx.evaluate(n, allRules)
	if d.Reason == ReasonImpossible {
		return d
	}
	// No waiter ahead of this one leaves until a block ends.
	stall := max(blockEnd(tx.block), tx.now) - tx.now
	for i := range tx.meters {
		m := &tx.meters[i]
		if m.kind != kindBucket || n == 0 {
			continue
		}
		turn := q.turnBehind(m, tx.cells[i].state(), q.loose, n)
		if paced := q.turnBehind(m, state{}, q.units, n); paced > tx.now && stall > 0 {
			turn = max(turn, paced+min(stall, maxTime-paced))
		}
		if turn > tx.now && until(turn, tx.now, tx.lag) > d.RetryAfter {
			d = q.denial(i, turn)
		}
	}
	if d.Allowed && d.Concurrent && q.waiters.Len() > 0 && keepsOrder(tx.meters) {
		d = q.denial(0, tx.now+int64(retryHint)) // the free units are for those ahead
	}
	if !d.Allowed && tx.at >= 0 {
		tx.a.MarkRefused(tx.at)
	}
	return d
}

// turnBehind returns the Unix time at which a bucket in state s would let out n units, if
// others were to leave first.
func (q *queue) turnBehind(m *meter, s state, others, n int64) int64 {
	return m.base + m.turn(m.plus(m.asOf(s, q.tx.t), q.tx.t, others), n)
}

// checkRoom returns d, which forecast has just given for n units, or ErrQueueFull and a
// denial if their caller may not join the queue.
func (q *queue) checkRoom(n int64, d Decision) (Decision, error) {
	tx := &q.tx
	for i := range tx.meters {
		m := &tx.meters[i]
		if m.kind != kindBucket || m.refillsAtOnce() || n == 0 || d.Reason == ReasonImpossible || q.units == 0 {
			continue
		}
		if m.rule.Algorithm == AlgorithmLeakyBucket && q.units+n > m.capacity {
			return q.denial(i, q.shrinksTo(m.capacity-n)), ErrQueueFull
		}
		if m.bucket.cost(q.units+n) == m.bucket.ceiling {
			return q.denial(i, q.shrinksTo(q.units-1)), ErrQueueFull
		}
	}
	return d, nil
}

// shrinksTo returns the earliest Unix time at which the queue can be down to target
// units, which must be fewer than it has now.
func (q *queue) shrinksTo(target int64) int64 {
	tx, last, left, ahead := &q.tx, q.head(), q.units, int64(0)
	for left -= last.n; left > target; left -= last.n {
		if !last.fixed.OK() {
			ahead += last.n
		}
		last = waiterAt(last.place.Next())
	}
	turn := q.head().until
	if q.head().ready { // it leaves when its other claims let it, which is not known
		turn, ahead = tx.now+1, max(ahead, 1)
	}
	if last.fixed.OK() {
		return max(turn, last.fixed.turn)
	}
	for i := range tx.meters {
		if m := &tx.meters[i]; m.kind == kindBucket && (last != q.head() || last.ready) {
			turn = max(turn, q.turnBehind(m, tx.cells[i].state(), ahead, min(last.n, m.capacity)))
		}
	}
	return turn
}
