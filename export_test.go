package weir

// TakeAllFast is TakeEach's fast path, and reports whether that took the call.
func TakeAllFast(d *Decision, each []Decision, claims []Claim) bool {
	return takeAllFast(d, each, claims)
}

// Base returns the Unix time from which l's newest state counts.
func (l *Limiter) Base() int64 { return l.ruleSet.Load().base }

// Rebuild has SetRules rebuild every shard, with the same rules but for the
// first one's name.
func (l *Limiter) Rebuild() error {
	rules := l.Rules()
	if rules[0].Name == "renamed" {
		rules[0].Name = ""
	} else {
		rules[0].Name = "renamed"
	}
	return l.SetRules(rules...)
}

// SlotStats is Stats with only the slots' own memory in Bytes.
func (l *Limiter) SlotStats() Stats {
	st := l.Stats()
	st.Bytes = 0
	for i := range l.shards {
		st.Bytes += l.shards[i].current.Load().Bytes()
	}
	return st
}

// BaseEnd returns the first Unix time at which l needs a new base.
func (l *Limiter) BaseEnd() int64 { return l.Base() + l.ruleSet.Load().span }

// TicksDivide reports whether a nanosecond is a whole number of a bucket's ticks.
func TicksDivide(r Rule) bool { return newGCRA(r, 0).den == 1 }

// IsCalibrated reports whether l's clock has measured the TSC's rate.
func (l *Limiter) IsCalibrated() bool { return l.clock.tsc.Calibration.Load() != nil }

// CanCalibrate reports whether this machine has a TSC, and is quick enough to measure it.
func CanCalibrate() bool { return newStressClock().hasCounter }

// Queues returns how many keys have a queue of waiters, by the maps and by their counts.
func (l *Limiter) Queues() (held, counted int) {
	sets := l.queues.existing()
	for i := range sets {
		for range sets[i].byTag.Range {
			held++
		}
		counted += int(sets[i].count.Load())
	}
	return held, counted
}
