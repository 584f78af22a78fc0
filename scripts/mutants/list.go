package main

var (
	parking = check{
		name: "parking", dir: ".", tests: "^TestParkedCall",
		verdict: "wrong total|wrong table|got wrong answers|made no progress",
	}
	spots = check{
		name: "spots", dir: ".", tests: "^(TestParkedFollower|TestGlanceKeeps)",
		verdict: "wrong spot",
	}
	// Overlap is up to the scheduler, so it gets many histories to find a fault in.
	linearizability = check{
		name: "linearizability", dir: "linearize", tests: "^TestLinearizableOnAnAdvancingClock",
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
		"skip-freeze", "move.go",
		"words[i].Or(frozenBit)", "",
		[]check{parking, interleaving("OneRule/Take_and_sweep"), linearizability},
	},
	{
		"skip-log-freeze", "move.go",
		"a.logs[i].CompareAndSwap(g, g.freeze())", "break",
		[]check{parking, interleaving("OneRule/Take_and_sweep")},
	},
	{
		"no-time-floor", "rebuild.go",
		"floor: now,", "floor: y.base,",
		[]check{interleaving("MovingClock")},
	},
	{
		"undo-twice", "decide.go",
		"v.l.undo(v.tag, v.a.layout, done, n, v.now)", "for range 2 { v.l.undo(v.tag, v.a.layout, done, n, v.now) }",
		[]check{parking, interleaving("StackedRules")},
	},
	{
		"no-undo", "decide.go",
		"v.l.undo(v.tag, v.a.layout, done, n, v.now)", "",
		[]check{parking, interleaving("StackedRules")},
	},
	{
		"no-quick-undo", "quick_stacked.go",
		"l.undo(p.tag(), y, 1<<i-1, n, y.base+p.t)", "",
		[]check{parking, interleaving("StackedRules")},
	},
	{
		"no-claim-undo", "quick_claims.go",
		"c.rule == 0 && c.claim != ch.claim", "false",
		[]check{parking, interleaving("TakeAll")},
	},
	{
		"late-publisher-overwrites", "move.go",
		"s.current.CompareAndSwap(from, m.to)", "s.current.Swap(m.to) == from",
		[]check{parking, interleaving("WholeMove/key_swept")},
	},
	{
		"skip-close", "view.go",
		"if m.window.count(payload(c.word)) > 0 {", "if false {",
		[]check{interleaving("SlidingRoll/late_caller/sliding/quick")},
	},
	{
		"publish-early", "rebuild.go",
		"m.to.fill(a, keep)", "s.current.CompareAndSwap(a, m.to)\nm.to.fill(a, keep)",
		[]check{parking, interleaving("OneRule/Take_and_sweep"), linearizability},
	},
	{
		"wait-for-helper", "move.go",
		"for part := range parts {\n\t\trun(part)", "for c.done.Load() != 1<<parts-1 {\n\t\thook(pointLoad)",
		[]check{parking, interleaving("OneRule/Take_and_sweep")},
	},
	{
		"denial-waits-for-move", "decide.go",
		"v.l.replace(v.l.shard(v.tag), v.a, v.now)", "",
		[]check{parking, interleaving("OneRule/two_callers_and_sweep/log")},
	},
	{
		"endless-sweep", "sweep.go",
		"a.upkeep.sweptTo.Load() >= sweepTo-minTime", "false",
		[]check{interleaving("WholeMove/key_swept")},
	},
	{
		"store-for-cas", "shard.go",
		"!a.words[at+column].CompareAndSwap(old, next)", "atomic.SwapUint64((*uint64)(&a.words[at+column]), next)&frozenBit != 0",
		[]check{parking, interleaving("OneRule/two_callers$")},
	},
	{
		"ignore-lost-cas", "quick.go",
		"if p.slot.word(firstWord).CompareAndSwap(p.old, mark+level|p.old&refusedBit) {",
		"if w := p.slot.word(firstWord); w.CompareAndSwap(p.old, mark+level|p.old&refusedBit) || w.Load()&frozenBit == 0 {",
		[]check{interleaving("OneRule/two_callers$")},
	},
	{
		"take-ignores-lost-cas", "quick.go",
		"\t\treturn l.commitOne(p, next, n, d)\n\t}\n\thook(pointCommit)\n\treturn p.slot.word(firstWord).CompareAndSwap(p.old, next) ||",
		"\t\treturn l.commitOne(p, next, n, d)\n\t}\n\thook(pointCommit)\n\treturn p.slot.word(firstWord).CompareAndSwap(p.old, next) || p.slot.word(firstWord).Load()&frozenBit == 0 ||",
		[]check{parking, interleaving("OneRule/two_callers$")},
	},
	{
		"torn-shortcut", "spot.go",
		"first != cut.words.Load() || ", "",
		[]check{spots},
	},
	{
		"no-shortcut-floor", "spot.go",
		"p.t < p.y.shortcuts.floor.Load()", "p.t < 0",
		[]check{spots},
	},
	{
		"shortcut-left-stale", "shortcut.go",
		"s.current.Load() == a {", "true {",
		[]check{parking},
	},
	{
		"shortcut-past-blocks", "shortcut.go",
		" && a.block == 0", "",
		[]check{parking, interleaving("OneRule/Block")},
	},
	{
		"insert-twice", "shard.go",
		"\t\t\tfound = a.words[at].Load()\n", "",
		[]check{interleaving("OneRule/new_key_twice")},
	},
}
