package weir

// TakeQuickly is TakeEach's hot path, and reports whether that took the call.
func TakeQuickly(d *Decision, each []Decision, claims []Claim) bool {
	return takeQuickly(d, each, claims)
}

// Base returns the Unix time from which l's newest state counts.
func (l *Limiter) Base() int64 { return l.layout.Load().base }

// UsesCounter reports whether l's clock may read the time-stamp counter.
func (l *Limiter) UsesCounter() bool { return l.clock.slack != 0 }

// Relayout has SetRules rebuild every shard, with the same rules but for the
// first one's name.
func (l *Limiter) Relayout() error {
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
