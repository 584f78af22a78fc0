package weir

import "github.com/weir/weir/internal/hook"

// This file gives units back. A refund, the undoing of a partial charge and a cancelled
// reservation all return only what of their own charge still counts.

// refund gives back up to n units of the charge that taken describes. The transaction must
// be open.
func (tx *keyTxn) refund(taken *Decision, n int64) {
	rules := len(tx.meters)
	tx.update(tx.meters, func(i int, m *meter, s state) state {
		charged, spread, ok := m.find(taken)
		switch {
		case !ok:
			return s
		case m.kind != kindBucket:
			return m.refund(s, tx.t, charged, spread, n)
		}
		c := credit{n: n, rate: &m.bucket, left: m.bucket.depth, elapsed: max(tx.bookedUntil(), tx.now) - charged}
		// Among several rules, the position alone may be from before SetRules reordered them.
		if taken.Level > 0 && int(taken.RuleIndex) == i && taken.Rule == m.rule.Name && (rules == 1 || taken.Limit == m.capacity) {
			c.left = m.levelLeft(taken, n, c.elapsed)
		}
		if tx.bookedUntil() > tx.now { // turns must not rest on a level that may be a guess, or out of date
			c.left = min(c.left, m.bucket.cost(n))
		}
		if !m.planned { // more can only be from before the bucket was lowered
			c.left = min(c.left, 2*m.bucket.depth)
		}
		return m.refundBucket(s, tx.t, c)
	})
	tx.freed()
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
		case !rules.has(i) || m.history.cuts != was[i].history.cuts:
			return s
		case m.kind != kindBucket:
			return m.refund(s, tx.t, charged, 0, n)
		case tx.bookedUntil() == booked:
			return m.refundBucket(s, tx.t, was[i].credit(n, tx.now-charged))
		}
		return m.refundBucket(s, tx.t, was[i].credit(n, max(tx.bookedUntil(), tx.now)-charged))
	})
	tx.freed()
}
