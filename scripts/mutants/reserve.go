package main

var (
	reserveParking = check{name: "parking", dir: ".", tests: "^TestParkedReservation", verdict: parking.verdict}
	releaseParking = check{name: "parking", dir: ".", tests: "^TestParkedRelease", verdict: parking.verdict}
)

// reserveMutants are the faults of reservations and concurrency rules.
var reserveMutants = []mutant{
	{
		"reserve-ignores-swap", "reserve.go",
		"mark+level|e.old&slots.Refused) {", "mark+level|e.old&slots.Refused) && false {",
		append(stress("ReservationsKeep"), reserveParking, interleaving("Reservations/two_callers")),
	},
	{
		"reserve-books-nothing", "reserve.go",
		"r.before, _ = book(e.slot.Word(rs.booked), r.turn)", "",
		[]check{model},
	},
	{
		"reserve-counts-early", "meter_bucket.go",
		"s.word = max(s.word, g.ticks(c.turn))", "s.word = max(s.word, g.ticks(t))",
		[]check{model, interleaving("StackedReservations")},
	},
	{
		"booking-raises-nothing", "shard.go",
		"max(turn, before+1)", "max(turn, before)",
		[]check{interleaving("Cancel")},
	},
	{
		"cancel-unbooks-first", "reserve.go",
		"\twas := *r.under\n", "was := *r.under\nif r.isLast(tx) {\ntx.tb.cancels(r.tag).Add(1)\nunbook(tx.bookedWord(), r.turn, r.before)\n}\n",
		[]check{interleaving("Cancel")},
	},
	{
		"cancel-unnoticed", "decide.go",
		"tx.tb.cancels(tx.tag).Load() != cancels", "cancels != cancels",
		[]check{interleaving("Cancel")},
	},
	{
		"cancel-keeps-gap", "reserve.go",
		"if j.rule.has(i) {", "if false {",
		[]check{model, behaviour("CancelPutsEveryBucketBack")},
	},
	{
		"refund-ignores-turns", "decide_refund.go",
		"elapsed: max(tx.bookedUntil(), tx.now) - charged", "elapsed: tx.now - charged",
		[]check{model, behaviour("RefundLeavesWhatAReservationRestsOn")},
	},
	{
		"refund-ignores-level", "decide_refund.go",
		"taken.Level > 0 &&", "false &&",
		[]check{model, behaviour("RefundGivesABucketOnly")},
	},
	{
		"cancel-twice", "reserve.go",
		"atomic.SwapUint32(&r.cancelled, 1) != 0", "atomic.SwapUint32(&r.cancelled, 1) > 1",
		[]check{model},
	},
	{
		"cancel-late", "reserve.go",
		"tx.open(); tx.now <= r.turn {", "tx.open(); true {",
		[]check{model},
	},
	{
		"cancel-returns-all", "reserve.go",
		"credit(r.n, last-r.turn)", "credit(r.n, 0)",
		[]check{model, conformance("Reservations"), reserveParking, interleaving("Cancel")},
	},
	{
		"undo-under-reservation", "decide_refund.go",
		"case tx.bookedUntil() == booked:", "case true:",
		[]check{interleaving("UndoUnderAReservation")},
	},
	{
		"booked-not-copied", "shard_rebuild.go",
		"booked >= to.builtAt {", "false {",
		[]check{model},
	},
	{
		"widening-loses-state", "shard_rebuild.go",
		"if j < 0 {", "if j < 0 || from.ruleSet.booked != to.ruleSet.booked {",
		append(stress("FirstQueuedReservation"), behaviour("SnapshotKeepsQueued")),
	},
	{
		"release-ignores-swap", "adjust.go",
		"n))|e.old&slots.Refused) {", "n))|e.old&slots.Refused) && false {",
		append(stress("ReleasesAreExact"), releaseParking, interleaving("Releases/one_window")),
	},
	{
		"release-from-any-window", "adjust.go",
		"!w.covers(int64(word), t-spread, t+spread)", "t+spread < 0",
		[]check{model, interleaving("Releases")},
	},
	{
		"release-wakes-nobody", "adjust.go",
		"l.queues.notify(e.tag())", "",
		[]check{behaviour("ReleaseWakesWaiters")},
	},
	{
		"old-release-lost", "window.go",
		"prev = w.less(prev, n)", "",
		append(stress("ReleasesAreExact"), model, conformance("Concurrency"), releaseParking),
	},
	{
		"units-fade", "window.go",
		"previous == 0 || w.concurrent", "previous == 0",
		[]check{model, conformance("Concurrency")},
	},
	{
		"units-lapse-early", "window.go",
		"AlgorithmSlidingWindow || concurrent,", "AlgorithmSlidingWindow,",
		append(stress("OneUnitHasOneHolder"), conformance("Concurrency")),
	},
	{
		"units-out-saved", "meter_snapshot.go",
		"return r.Algorithm != AlgorithmConcurrency", "return true",
		[]check{behaviour("SnapshotKeepsBlocks")},
	},
}
