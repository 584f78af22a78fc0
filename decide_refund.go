package weir

import "github.com/weir/weir/internal/hook"

// This file gives units back. A refund, the undoing of a partial charge and a cancelled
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
