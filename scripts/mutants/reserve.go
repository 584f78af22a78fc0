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
		"r.before, _ = book(booked, r.turn)", "",
		[]check{model},
	},
	{
		"reserve-counts-early", "gcra.go",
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
		"\twas := *r.under\n", "was := *r.under\nif r.isLast(tx) {\ntx.tb.cancels(r.tag).Add(1)\nunbook(tx.a.bookedWord(tx.at), r.turn, r.before)\n}\n",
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
		"refund-ignores-turns", "meter.go",
		"m.bucket.depth, elapsed: m.base + booked - charged", "m.bucket.depth, elapsed: m.base + t - charged",
		[]check{model, behaviour("RefundLeavesWhatAReservationRestsOn")},
	},
	{
		"refund-ignores-level", "meter.go",
		"return d.Level > 0 &&", "return false &&",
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
		"undo-under-reservation", "adjust.go",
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
		"r.to.copyFrom(a, was, keep)", "if r.to.hasBookings() && !a.hasBookings() {\nkeep, kept = slots.NewSet(a.Len()), 0\n}\nr.to.copyFrom(a, was, keep)",
		[]check{model, reserveParking},
	},
	{
		"release-ignores-swap", "adjust.go",
		"next|old&slots.Refused) {", "next|old&slots.Refused) && false {",
		[]check{releaseParking, interleaving("Releases/one_window")},
	},
	{
		"release-from-any-window", "adjust.go",
		"min(charged-tolerance, t) >= start &&", "",
		[]check{model, interleaving("Releases")},
	},
	{
		"release-wakes-nobody", "adjust.go",
		"l.queues.notify(tag)", "",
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
		"units-out-saved", "snapshot.go",
		"return r.Algorithm != AlgorithmConcurrency", "return true",
		[]check{behaviour("SnapshotKeepsBlocks")},
	},
	{
		"settle-past-bookings", "adjust.go",
		"extras(e.rules.directory.Extra(tag)) >= withBookings", "false",
		[]check{interleaving("RefundUnderAReservation/directory")},
	},
	{
		"settle-past-shards-bookings", "adjust.go",
		"l.arrayOf(tag).hasBookings()", "false",
		[]check{interleaving("RefundUnderAReservation/shard")},
	},
	{
		"booked-word-not-there", "reserve.go",
		"tb.arrayOf(e.tag()); a.hasBookings()", "tb.arrayOf(e.tag()); a.hasBlocks()",
		[]check{interleaving("Reservations/first_to_queue")},
	},
}
