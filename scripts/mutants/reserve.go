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
		"r.before = book(e.slot.Word(rs.booked), r.turn)", "",
		[]check{model},
	},
	{
		"reserve-keeps-place", "reserve.go",
		"moved = moved || b.turn != made.turn && max(b.turn, made.turn) > tx.now", "",
		[]check{interleaving("StackedReservations")},
	},
	{
		"reserve-counts-early", "reserve.go",
		"tx.a.rules().leaky || !b.waitsForSlower(m.rule)", "tx.a.rules().leaky",
		[]check{interleaving("StackedReservations")},
	},
	{
		"reserve-books-twice", "reserve.go",
		"before != b.turn || b.booked != b.turn", "true",
		[]check{behaviour("CancellingFromTheLast")},
	},
	{
		"cancel-twice", "reserve.go",
		"atomic.SwapUint32(&r.cancelled, 1) != 0", "atomic.SwapUint32(&r.cancelled, 1) > 1",
		[]check{model},
	},
	{
		"cancel-late", "reserve.go",
		" || tx.now > r.turn {", " {",
		[]check{interleaving("Cancel/past_its_time")},
	},
	{
		"cancel-returns-all", "ruleset.go",
		"case last <= turn:", "case true:",
		[]check{model, conformance("Reservations"), reserveParking, interleaving("Cancel")},
	},
	{
		"undo-under-reservation", "decide.go",
		" || m.kind == kindBucket && tx.bookedUntil() > max(booked, tx.now)", "",
		[]check{interleaving("UndoUnderAReservation")},
	},
	{
		"booked-not-copied", "shard_rebuild.go",
		"end >= to.builtAt {", "end >= to.builtAt && false {",
		[]check{model},
	},
	{
		"widening-loses-state", "shard_rebuild.go",
		"if i < 0 {", "if i < 0 || from.ruleSet.booked != to.ruleSet.booked {",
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
		"\tl.queues.refunded(e.tag())\n" + also + "\t\tl.queues.refunded(tx.tag)\n", "" + also + "",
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
