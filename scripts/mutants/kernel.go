package main

var claimParking = check{name: "parking", dir: ".", tests: "^TestParked(Claims|SetRules)", verdict: parking.verdict}

// kernelMutants are the faults of the kernel that need no plan or reservation.
var kernelMutants = []mutant{
	// Committing.
	{
		"no-own-undo", "kernel.go",
		"k.undo(1<<(done-first) - 1)", "",
		[]check{parking, planParking, interleaving("ThreeRules"), interleaving("StackedClaims")},
	},
	{
		"undo-of-uncharged-rule", "kernel.go",
		"k.undo(1<<(done-first) - 1)", "k.undo(1<<done - 1)",
		[]check{interleaving("StackedClaims")},
	},
	{
		"no-claim-undo", "kernel.go",
		"targets[j].undo(allRules)", "_ = j",
		[]check{parking, interleaving("TakeAll")},
	},
	{
		"claim-half-undone", "kernel.go",
		"targets[j].undo(allRules)", "targets[j].undo(1)",
		[]check{interleaving("StackedClaims")},
	},
	{
		"kernel-ignores-lost-swap", "kernel.go",
		"!c.word.CompareAndSwap(c.old, c.next) {", "!c.word.CompareAndSwap(c.old, c.next) && false {",
		[]check{parking, interleaving("ThreeRules")},
	},
	{
		"recharge-ignores-lost-swap", "kernel.go",
		"hook.At(hook.Commit); c.word.CompareAndSwap(c.old, c.next) {", "hook.At(hook.Commit); c.word.CompareAndSwap(c.old, c.next) || true {",
		[]check{interleaving("ThreeRules/three_callers")},
	},
	{
		"exact-ignores-lost-swap", "kernel_short.go",
		"ok = e.slot.Word(slots.First).CompareAndSwap(e.old, next)", "ok = e.slot.Word(slots.First).CompareAndSwap(e.old, next) || true",
		[]check{interleaving("FadedWindow/Take")},
	},
	{
		"append-ignores-lost-swap", "kernel.go",
		"CompareAndSwap(old, next) {", "CompareAndSwap(old, next) || true {",
		[]check{interleaving("OneRule/two_callers$/log")},
	},
	{
		"log-from-later-time", "internal/slidinglog/slidinglog.go",
		"return g.newest.at <= t && (", "return (",
		[]check{interleaving("MovingClock//log")},
	},
	{
		"kernel-reads-frozen-log", "internal/slidinglog/slidinglog.go",
		"g.rare.frozen == nil && (", "(",
		[]check{interleaving("OneRule/Take_and_sweep/log")},
	},
	{
		"log-with-dropped-calls", "internal/slidinglog/slidinglog.go",
		"g.rare.dropped <= expired", "true",
		[]check{{name: "parking", dir: ".", tests: "^TestParkedLog", verdict: "has passed calls"}},
	},
	{
		"log-after-the-block-word", "kernel.go",
		" || !e.isOpen(logs.array.hasBlocks())", "",
		[]check{{name: "parking", dir: ".", tests: "^TestParkedLog", verdict: "Should be false"}},
	},

	// The short path.
	{
		"take-ignores-lost-cas", "kernel_short.go",
		"CompareAndSwap(e.old, next) ||", "CompareAndSwap(e.old, next) || e.slot.Word(slots.First).Load()&slots.Frozen == 0 ||",
		[]check{parking, interleaving("OneRule/two_callers$")},
	},
	{
		"first-of-two-lost", "kernel_short.go",
		"CompareAndSwap(e.old, next) {\n\t\t\tbreak", "CompareAndSwap(e.old, next) && false {\nbreak",
		[]check{interleaving("StackedRules/two_callers$")},
	},
	{
		"lost-beside-a-log", "kernel_short.go",
		"!fits || !e.slot.Word(slots.First).CompareAndSwap(e.old, next) {", "!fits || !e.slot.Word(slots.First).CompareAndSwap(e.old, next) && false {",
		[]check{interleaving("StackedRules//sliding.log")},
	},
	{
		"no-undo-beside-a-log", "kernel_short.go",
		"l.undo(e.tag(), p.meters, 1, n, e.rules.base+e.t)", "",
		[]check{interleaving("StackedRules//sliding.log")},
	},
	{
		"second-of-two-lost", "kernel_short.go",
		"CompareAndSwap(old, second) {", "CompareAndSwap(old, second) && false {",
		[]check{interleaving("StackedRules/two_callers$")},
	},
	{
		"recharge-second-fails-unnoticed", "kernel_short.go",
		"second == 0 {", "false {",
		[]check{interleaving("StackedRules/two_callers$")},
	},
	{
		"recharge-second-undoes-nothing", "kernel_short.go",
		"!commit(targets, charges, 1)", "!targets[0].recharge(&p.meters[1], &charges[1])",
		[]check{interleaving("StackedRules/two_callers$")},
	},

	// Denials and refunds.
	{
		"denial-by-old-time", "kernel.go",
		"if stale {", "if stale && false {",
		[]check{interleaving("LaterBucket/(denial|Peek)")},
	},
	{
		"short-denial-by-old-time", "kernel_short.go",
		"position == 0 && ", "",
		[]check{interleaving("LaterBucket/denial")},
	},
	{
		"refund-by-old-time", "adjust.go",
		"e.t = tb.laterTime(e)", "",
		[]check{interleaving("LaterBucket/late_refund")},
	},
	{
		"refund-ignores-lost-swap", "adjust.go",
		"!e.slot.Word(slots.First).CompareAndSwap(e.old, next|e.old&slots.Refused) {", "!e.slot.Word(slots.First).CompareAndSwap(e.old, next|e.old&slots.Refused) && false {",
		[]check{interleaving("OneRule/Settle$/token")},
	},
	{
		"rule-settled-twice", "adjust.go",
		"allRules<<done", "allRules",
		[]check{interleaving("LaterBucket/two_refunds")},
	},
	{
		"peek-mixes-windows", "kernel.go",
		"; !m.window.isCurrent(s.word, s.prev, k.t) {", "; false {",
		[]check{interleaving("FadedWindow/Peek")},
	},

	// Claims.
	{
		"leave-with-retry", "takeall.go",
		"k.retry = c.Leave == 0", "k.retry = true",
		[]check{interleaving("Leave//fixed")},
	},
	{
		"lone-leave-ignored", "kernel_short.go",
		"level > fc.depth-uint64(c.Leave)*fc.unit", "level > fc.depth",
		[]check{interleaving("Leave//token")},
	},
	{
		"leave-ignored-by-log", "kernel.go",
		"most = m.capacity - c.left", "",
		[]check{interleaving("Leave//log")},
	},
	{
		"claims-keep-own-times", "takeall.go",
		"return k.t, e.t == k.t", "return e.t, e.t == k.t",
		[]check{claimParking},
	},
	{
		"time-shared-across-bases", "takeall.go",
		"e.rules != k.rules || ", "",
		[]check{claimParking},
	},
	{
		"time-shared-across-sweep", "takeall.go",
		"e.t == k.t ||", "true ||",
		[]check{claimParking},
	},
	{
		"same-key-not-summed", "takeall.go",
		" || tag == k.tag()", "",
		[]check{model},
	},
	{
		"claims-left-in-doubt", "takeall.go",
		"margin/4 < last-first &&", "false &&",
		[]check{claimParking},
	},
}
