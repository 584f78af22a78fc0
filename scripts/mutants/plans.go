package main

var (
	model = check{
		name: "model", dir: "internal/refmodel", tests: "^TestAgreesWithReferenceModel", defaultBuild: true,
		verdict: `limiter \d:|Not equal`,
	}
	planParking = check{name: "parking", dir: ".", tests: "^TestParkedPlan", verdict: parking.verdict}
	edgeParking = check{name: "parking", dir: ".", tests: "^TestParkedCallBehind", verdict: parking.verdict}
)

func conformance(suite string) check {
	return check{
		name: "conformance", dir: "weirtest", tests: "^TestLimiterHasConforming" + suite, defaultBuild: true,
		verdict: `TakeContext of \d+|Reserve of \d+|the calls that passed`,
	}
}

// behaviour is a test of the exported API.
func behaviour(test string) check {
	return check{
		name: "behaviour", dir: "internal/apitest", tests: "^Test" + test, defaultBuild: true,
		verdict: "Not equal|slept on",
	}
}

// planMutants are the faults of plans and calendar rules.
var planMutants = []mutant{
	{
		"plan-reads-any-rate", "kernel.go",
		"if !k.countsInRateOf(m) {", "if false {",
		[]check{model},
	},
	{
		"allow-reads-any-rate", "meter.go",
		"return second == fc.rateID", "return true",
		[]check{model},
	},
	{
		"plan-on-old-base", "kernel.go",
		"p == nil || p.generation != rs.generation", "p == nil",
		[]check{model},
	},
	{
		"plan-on-unplanned-shard", "kernel.go",
		"case !rs.planned:", "case !rs.planned && p != nil && p.meters[0].check.column != 0:\nreturn p\ncase !rs.planned:",
		[]check{planParking},
	},
	{
		"generation-repeats", "ruleset.go",
		"rs.generation+1", "rs.generation",
		[]check{model},
	},
	{
		"edition-of-an-old-base", "shard_rebuild.go",
		" && rs.isEditionOf(tb.ruleSet.Load())", "",
		[]check{{name: "behaviour", dir: ".", tests: "^TestQuotaIsNotRenewedTwice", defaultBuild: true, verdict: "a second call on one date"}},
	},
	{
		"rate-not-copied", "shard_rebuild.go",
		"rate := cmp.Or(s.rate, &m.bucket)", "rate := cmp.Or(&m.bucket, s.rate)",
		[]check{model},
	},
	{
		"refund-takes-own-rate", "decide.go",
		"m.namesRate() && next.rate == nil", "m.namesRate()",
		[]check{model, conformance("Plans")},
	},
	{
		"plan-ignores-parent", "ruleset.go",
		"slices.Clone(rs.planIn(parent).meters)", "slices.Clone(rs.meters)",
		[]check{behaviour("PlanGivesOnlyWhatDiffers")},
	},
	{
		"plan-misses-new-parent", "setrules.go",
		"l.plan.isParent.Load() &&", "false &&",
		[]check{behaviour("PlanGivesOnlyWhatDiffers")},
	},
	{
		"plans-cut-usage", "setrules.go",
		" || m.planned || from.planned", "",
		[]check{behaviour("LoweredBucketIsNotCut")},
	},
	{
		"denial-keeps-slow-rate", "decide.go",
		"want != peek && !tx.speedUp(needed)", "false",
		[]check{model, behaviour("UpgradedKeyWaits")},
	},
	{
		"rate-falls-before-turn", "gcra.go",
		"(!pending || ", "(true || ",
		[]check{model, behaviour("ReservationUnderASmallerPlanWaits")},
	},
	{
		"rate-rises-before-turn", "gcra.go",
		"booked = max(min(booked, from.when(tat)), t)", "booked = t",
		[]check{model, behaviour("FasterRateBeginsAtTheLastTurn")},
	},
	{
		"calendar-never-resets", "setrules.go",
		"count == 0 || !m.keepsCountsOf(from)", "count == 0",
		[]check{model, behaviour("CalendarRulesFollowTheWallClock")},
	},
	{
		"calendar-always-resets", "window.go",
		"counted.start == w.start || ", "",
		[]check{model},
	},
	{
		"calendar-edge-late", "meter.go",
		"return m.calendar.to - m.base", "return m.calendar.to - m.base + 1",
		[]check{model, conformance("Calendar")},
	},
	{
		"calendar-steps-back", "window.go",
		"case wall < last.end:", "case wall < last.end && wall >= last.start:",
		[]check{behaviour("CalendarRulesFollowTheWallClock")},
	},
	{
		"calendar-swept-early", "shard_rebuild.go",
		"was.hasCalendar && rs.wallLead != was.wallLead", "false",
		[]check{behaviour("StepBackNoticed")},
	},
	{
		"refund-reads-any-rate", "adjust.go",
		" && isCharged(word) && e.countsInRateOf(m)", " && isCharged(word)",
		[]check{model},
	},
	{
		"stacked-refund-reads-any-rate", "adjust.go",
		"!e.countsInRateOf(m) || ", "",
		[]check{model},
	},
	{
		"denial-ignores-label", "kernel.go",
		"!k.countsInRateOf(m) || ", "",
		[]check{interleaving("DenialUnderAFasterPlan/in_its_slot")},
	},
	{
		"denial-trusts-label-of-link", "kernel.go",
		" || slots.IsLink(k.load(&m.check))", "",
		[]check{interleaving("DenialUnderAFasterPlan/moved_away")},
	},
	{
		"link-read-as-debt", "meter.go",
		"word^slots.Refused < slots.PayloadEnd", "(word^slots.Refused < slots.PayloadEnd || word&slots.Refused != 0 && slots.IsLink(word))",
		[]check{interleaving("ChangesOfRate/refused")},
	},
	{
		"label-written-twice", "shard.go",
		"p[1].CompareAndSwap(old, m.check.rateID)", "p[1].CompareAndSwap(p[1].Load(), m.check.rateID)",
		[]check{interleaving("ChangesOfRate/first_rate")},
	},
	{
		"move-ignores-lost-swap", "shard.go",
		"link|c.word&slots.Refused) {", "link|c.word&slots.Refused) && false {",
		[]check{interleaving("ChangesOfRate/two_rates")},
	},
	{
		"moves-not-frozen", "shard_rebuild.go",
		"a.planned.moves.Freeze(p[0].Load())", "",
		[]check{interleaving("ChangesOfRate/moved_key")},
	},
	{
		"only-first-move-frozen", "internal/slots/moves.go",
		"word = atomic.OrUint64((*uint64)(&ms.at(word)[0]), Frozen)", "atomic.OrUint64((*uint64)(&ms.at(word)[0]), Frozen)\nbreak",
		[]check{interleaving("ChangesOfRate/two_moves")},
	},
	{
		"move-returned-with-old-label", "internal/slots/moves.go",
		"Word(moved[1].Load())}", "p[1]}\n_ = moved",
		[]check{planParking},
	},
	{
		"shortened-before-swap", "shard.go",
		"p, link := a.planned.moves.Add(word, m.check.rateID)", "p, link := a.planned.moves.Add(word, m.check.rateID)\nif c.moved != nil {\na.Pair(at + m.column).Shorten(link)\n}",
		[]check{interleaving("ChangesOfRate/three_callers")},
	},
	{
		"shorten-thaws", "internal/slots/moves.go",
		"old&^Refused < link", "old&^(Frozen|Refused) < link",
		[]check{interleaving("ChangesOfRate/second_move")},
	},
	{
		"edition-keeps-number", "ruleset.go",
		"w.number = last.number + 1;", "w.number = last.number;",
		[]check{model, conformance("Calendar")},
	},
	{
		"edition-without-not-before", "ruleset.go",
		"rs.directory.RaiseNotBefore(next.begins - rs.base)", "",
		[]check{earlierTicks},
	},
	{
		"open-keeps-old-edition", "decide.go",
		"rs.latest() != rs {", "false {",
		[]check{edgeParking},
	},
}
