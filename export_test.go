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
