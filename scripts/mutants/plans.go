package main

var (
	model = check{
		name: "model", dir: "internal/refmodel", tests: "^TestAgreesWithReferenceModel", defaultBuild: true,
		verdict: `limiter \d:|Not equal`,
	}
	planParking = check{name: "parking", dir: ".", tests: "^TestParkedPlan", verdict: parking.verdict}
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
		"plan-reads-any-rate", "decide_fast.go",
		"if e.countsInRateOf(m, w.old) {", "if true {",
		[]check{model, planParking},
	},
	{
		"allow-reads-any-rate", "limiter.go",
		" && e.rateID(column, old) == p.rateID", "",
		[]check{model},
	},
	{
		"plan-ignores-rate-bit", "decide_fast.go",
		"column + 1 + int(word&rateBit>>rateShift)", "column + 1",
		[]check{interleaving("Plans/there_and_back")},
	},
	{
		"plan-ignores-lost-swap", "decide_fast.go",
		"!e.slot.Word(meters[i].column).CompareAndSwap(words[i].old, words[i].next) {",
		"!e.slot.Word(meters[i].column).CompareAndSwap(words[i].old, words[i].next) && false {",
		append(stress("PlansShareOneUsage"), planParking, interleaving("Plans/two_plans")),
	},
	{
		"plan-no-undo", "decide_fast.go",
		"tb.undo(e.tag(), meters, 1<<i-1, n, e.rules.base+e.t)", "",
		[]check{planParking, interleaving("StackedPlans")},
	},
	{
		"plan-on-old-base", "decide_fast.go",
		"e.rules.generation != p.generation", "!e.rules.planned",
		[]check{model},
	},
	{
		"plan-on-narrow-slots", "decide_fast.go",
		"e.rules.generation != p.generation", "e.rules.planned && e.rules.generation != p.generation",
		append(stress("FirstPlan"), interleaving("Plans/first_plan")),
	},
	{
		"plan-time-before-state", "decide_fast.go",
		"d != nil && len(meters) == 1 && m.kind == kindBucket", "false",
		[]check{interleaving("Plans/moving_clock")},
	},
	{
		"generations-meet", "ruleset.go",
		"rs.generation = rs.version << 32", "rs.generation = old.generation + 1",
		[]check{behaviour("NewBaseDuringTheFirstPlan")},
	},
	{
		"rate-overwritten", "shard.go",
		"rate.CompareAndSwap(nil, &m.bucket)", "rate.Store(&m.bucket)",
		[]check{interleaving("ThirdRate")},
	},
	{
		"rate-not-copied", "shard_rebuild.go",
		"rate := cmp.Or(s.rate, &m.bucket)", "rate := cmp.Or(&m.bucket, s.rate)",
		append(stress("PlansShareOneUsage"), model, planParking, interleaving("ThirdRate")),
	},
	{
		"refund-takes-own-rate", "decide.go",
		"m.namesRate() && next.rate == nil", "m.namesRate()",
		[]check{model, conformance("Plans")},
	},
	{
		"plan-ignores-parent", "ruleset_plan.go",
		"slices.Clone(rs.planIn(parent).meters)", "slices.Clone(rs.meters)",
		[]check{behaviour("PlanGivesOnlyWhatDiffers")},
	},
	{
		"plan-misses-new-parent", "plan.go",
		"l.plan.isParent.Load() &&", "false &&",
		[]check{behaviour("PlanGivesOnlyWhatDiffers")},
	},
	{
		"plans-cut-usage", "meter_carry.go",
		" && !m.planned && !from.planned", "",
		[]check{behaviour("LoweredBucketIsNotCut")},
	},
	{
		"denial-keeps-slow-rate", "decide.go",
		"want != peek && !tx.speedUp(needed)", "false",
		[]check{model, behaviour("UpgradedKeyWaits")},
	},
	{
		"rate-falls-before-turn", "meter_bucket.go",
		"(!pending || ", "(true || ",
		[]check{model, behaviour("ReservationUnderASmallerPlanWaits")},
	},
	{
		"rate-rises-before-turn", "gcra.go",
		"booked = max(min(booked, from.when(tat)), t)", "booked = t",
		[]check{model, behaviour("FasterRateBeginsAtTheLastTurn")},
	},
	{
		"calendar-never-resets", "meter_carry.go",
		"count == 0 || !m.keepsCountsOf(from)", "count == 0",
		[]check{model, conformance("Calendar"), behaviour("CalendarRulesFollowTheWallClock")},
	},
	{
		"calendar-always-resets", "calendar.go",
		"counted.start == w.start || ", "",
		append(stress("CalendarEdge"), model, conformance("Calendar")),
	},
	{
		"calendar-edge-late", "meter.go",
		"return m.calendar.to - m.base", "return m.calendar.to - m.base + 1",
		[]check{model, conformance("Calendar")},
	},
	{
		"calendar-steps-back", "calendar.go",
		"case wall < last.end:", "case wall < last.end && wall >= last.start:",
		[]check{behaviour("CalendarRulesFollowTheWallClock")},
	},
	{
		"calendar-swept-early", "shard_rebuild.go",
		"old.hasCalendar && rs.wallLead != old.wallLead", "false",
		[]check{behaviour("StepBackNoticed")},
	},
	{
		"calendar-wakes-nobody", "shard_drop.go",
		"tb.waiters.notifyAll()", "",
		[]check{behaviour("WaitEndsAfterASuspend")},
	},
}
