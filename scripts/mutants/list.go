package main

var (
	parking = check{
		name: "parking", dir: ".", tests: "^TestParkedCall",
		verdict: "wrong total|wrong table|got wrong answers|made no progress",
	}
	lookups = check{
		name: "lookups", dir: ".", tests: "^(TestParkedDirectoryReader|TestLookupKeeps)",
		verdict: "wrong entry",
	}
	batches = check{name: "batches", dir: "internal/apitest", tests: "^TestBatchDecides", verdict: "Not equal"}
	// Overlap is up to the scheduler, so it gets many histories to find a fault in.
	linearizability = check{
		name: "linearizability", dir: "integration/linearize", tests: "^TestLinearizableOnAnAdvancingClock",
		verdict: "is Illegal", flags: []string{"-histories=200"},
	}
)

func interleaving(scenes string) check {
	return check{
		name: "interleaving", dir: ".", tests: "^TestInterleave" + scenes,
		verdict: "wrong outcome|wrong table|made no progress",
	}
}

var mutants = []mutant{
	{
		"skip-freeze", "internal/slots/copy.go",
		"atomic.OrUint64((*uint64)(&words[i]), Frozen)", "",
		[]check{parking, interleaving("OneRule/Take_and_sweep"), linearizability},
	},
	{
		"skip-log-freeze", "shard_rebuild.go",
		"a.logs[i].CompareAndSwap(g, g.Freeze())", "break",
		[]check{parking, interleaving("OneRule/Take_and_sweep")},
	},
	{
		"no-built-at", "shard_rebuild.go",
		"builtAt: now,", "builtAt: rs.base,",
		[]check{interleaving("MovingClock")},
	},
	{
		"undo-twice", "decide.go",
		"tx.tb.undoAfter(tx.bookedUntil(), tx.tag, tx.meters, 1<<i-1, n, tx.now)", "for range 2 { tx.tb.undoAfter(tx.bookedUntil(), tx.tag, tx.meters, 1<<i-1, n, tx.now) }",
		[]check{parking, interleaving("StackedRules")},
	},
	{
		"no-undo", "decide.go",
		"tx.tb.undoAfter(tx.bookedUntil(), tx.tag, tx.meters, 1<<i-1, n, tx.now)", "",
		[]check{parking, interleaving("StackedRules")},
	},
	{
		"late-publisher-overwrites", "shard_rebuild.go",
		"s.current.CompareAndSwap(a, r.to)", "s.current.Swap(r.to) == a",
		[]check{parking, interleaving("WholeRebuild/key_swept")},
	},
	{
		"skip-close", "decide.go",
		"if m.window.count(slots.Payload(c.word)) > 0 {", "if false {",
		[]check{interleaving("SlidingRoll/late_caller/sliding/fast")},
	},
	{
		"publish-early", "shard_rebuild.go",
		"r.to.copyFrom(a, was, keep)", "s.current.CompareAndSwap(a, r.to)\nr.to.copyFrom(a, was, keep)",
		[]check{parking, interleaving("OneRule/Take_and_sweep"), linearizability},
	},
	{
		"wait-for-helper", "internal/slots/copy.go",
		"for chunk := range chunks {\n\t\trun(chunk)", "for w.done.Load() != 1<<chunks-1 {\n\t\thook.At(hook.Load)",
		[]check{parking, interleaving("OneRule/Take_and_sweep")},
	},
	{
		"denial-waits-for-rebuild", "decide.go",
		"tx.tb.rebuild(tx.tb.shard(tx.tag), tx.a, tx.now)\n\treturn false", "return false",
		[]check{parking, interleaving("OneRule/two_callers_and_sweep/log")},
	},
	{
		"endless-sweep", "shard_sweep.go",
		"a.request.sweptTo.Load() >= sweepTo-minTime", "false",
		[]check{interleaving("WholeRebuild/key_swept")},
	},
	{
		"store-for-cas", "internal/slots/slots.go",
		"!w.CompareAndSwap(old, next)", "atomic.SwapUint64((*uint64)(w), next)&Frozen != 0",
		[]check{parking, interleaving("OneRule/two_callers$")},
	},
	{
		"ignore-lost-cas", "limiter.go",
		"if e.slot.Word(slots.First).CompareAndSwap(e.old, mark+level|e.old&slots.Refused) {",
		"if w := e.slot.Word(slots.First); w.CompareAndSwap(e.old, mark+level|e.old&slots.Refused) || w.Load()&slots.Frozen == 0 {",
		[]check{interleaving("OneRule/two_callers$")},
	},
	{
		"torn-directory", "internal/slots/directory.go",
		"first == e.Words.Load() && ", "",
		[]check{lookups},
	},
	{
		"no-directory-not-before", "lookup.go",
		"t >= rs.directory.NotBefore.Load()", "t >= 0",
		[]check{lookups},
	},
	{
		"directory-left-stale", "shard_rebuild.go",
		"s.current.Load() == a && ", "",
		[]check{parking},
	},
	{
		"directory-past-blocks", "lookup.go",
		"stride == dir.Stride ||", "true ||",
		[]check{interleaving("OneRule/Block")},
	},
	{
		"directory-never-wide", "internal/slots/directory.go",
		" | uint32(a.stride-d.Stride)<<WideShift", "",
		[]check{parking},
	},
	{
		"shard-past-blocks", "lookup.go",
		"e.isOpen(a.hasBlocks())", "e.isOpen(false)",
		[]check{interleaving("OneRule/Block")},
	},
	{
		"batch-past-blocks", "internal/slots/findall.go",
		"wide|1<<(i%MaxSearches)", "wide",
		append(stress("Blocks"), batches),
	},
	{
		"batch-past-displaced-blocks", "internal/slots/findall.go",
		"wide |= ", "wide &= ",
		[]check{batches},
	},
	{
		"batch-charges-once", "decide.go",
		"d.Remaining); tx.ensureSlot() && tx.commit(n)", "d.Remaining); tx.ensureSlot() && tx.commit(1)",
		stress("Batches"),
	},
	{
		"insert-twice", "internal/slots/slots.go",
		"\t\t\tfound = a.words[at].Load()\n", "",
		[]check{interleaving("OneRule/new_key_twice")},
	},
}
