package refmodel

import "github.com/weir/weir"

// An origin tells what has become of the charges that a rule's predecessors had.
type origin struct {
	began int64 // when the rule took its present shape, or 0 if it has always had it
	// carriesFrom is the time of the first charge that is among the units it began with.
	carriesFrom int64
	concurrent  bool // the rule is a concurrency rule
	otherKind   bool // and those that it replaced were not, or the other way round
	// lineage is the same pointer for as long as every reserved unit is sure to be in the
	// rule: until it changes its shape, or may have been cut.
	lineage *weir.Rule
}

func newOrigins(rules []weir.Rule) (origins []origin) {
	for _, r := range rules {
		origins = append(origins, origin{lineage: &r})
	}
	return origins
}

// chargedAt returns when the rule was charged for the call that d allowed, if it was. At
// the very instant of a change, only the kind of rule that d describes can tell.
func (o origin) chargedAt(d weir.Decision) (at int64, charged bool) {
	if o.otherKind && d.UnixNano == o.began && d.Concurrent != o.concurrent {
		return 0, false
	}
	return max(d.UnixNano, o.began), d.UnixNano >= o.carriesFrom
}

// originOf returns the origin of the rule to, which takes the place of rule i, or of none.
func (m *reference) originOf(to weir.Rule, i int) origin {
	o := origin{began: m.now, carriesFrom: m.now, concurrent: isConcurrency(to), lineage: &to}
	o.otherKind = isConcurrency(to) != isConcurrency(m.rules[0])
	if i < 0 {
		return o
	}
	from := m.rules[i]
	switch {
	case isBucket(from) && isLowered(from, to) && !m.planned:
		o = m.origins[i]
		o.lineage = &to
		return o
	case countsAlike(from, to):
		return m.origins[i]
	case !keeps(from, to):
		return o
	case isBucket(from): // which cannot tell whose units it still had
	case isConcurrency(from):
		o.carriesFrom = windowStart(from, m.now) - int64(from.Period)
	case from.Algorithm == weir.AlgorithmSlidingLog:
		o.carriesFrom = m.now - int64(from.Period) + 1
	default:
		o.carriesFrom = windowStart(from, m.now)
	}
	old := m.origins[i]
	if o.carriesFrom <= old.began { // the old rule still counted what it had begun with
		o.carriesFrom = old.carriesFrom
	}
	o.otherKind = old.otherKind && old.began == m.now
	return o
}
