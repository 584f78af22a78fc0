package weir

import "slices"

// A calendar's edge ends a rule set's span. If the table took a new base there, every shard
// would have to be rebuilt by the next call to reach it. So the rule set gets a new edition
// instead, which has the same base, columns and directory, and a higher number for the new
// window. Words of the old window then read as unused, as they do under any fixed window.
//
// An array keeps the edition that it was built with, and is read under the latest. A caller
// with an earlier one is safe: its time is before the edge, and a word of a later window sends
// it to look again.

// latest returns the last edition of rs so far.
func (rs *ruleSet) latest() *ruleSet {
	if rs.editions == nil {
		return rs
	}
	return rs.editions.Load()
}

// isEditionOf reports whether state means the same under rs and other.
func (rs *ruleSet) isEditionOf(other *ruleSet) bool {
	return rs == other || rs.editions != nil && rs.editions == other.editions
}

// nextEdition returns the edition of rs for a Unix time beyond its span. It returns nil if that
// time needs a new base.
func (rs *ruleSet) nextEdition(now int64) *ruleSet {
	if rs.editions == nil || now-rs.base >= rs.baseSpan || rs.generation&lastEdition == lastEdition {
		return nil
	}
	next := *rs
	next.begins, next.span, next.generation, next.meters = now, rs.baseSpan, rs.generation+1, slices.Clone(rs.meters)
	for i := range next.meters {
		m := &next.meters[i]
		if last := m.calendar; last != nil && now >= last.to {
			w := nextCalendarWindow(m.rule, last, now, rs.wallLead)
			if w.number = last.number + 1; w.start <= last.start || w.returned == last.dates() {
				return nil
			}
			m.useCalendar(w)
		}
		next.span = min(next.span, m.span())
	}
	return &next
}

// publishEdition makes next the latest edition, unless rs no longer is.
func (rs *ruleSet) publishEdition(next *ruleSet) {
	if rs.directory != nil {
		rs.directory.RaiseNotBefore(next.begins - rs.base)
	}
	rs.editions.CompareAndSwap(rs, next)
}

// isAging reports whether half of the time or of the editions that rs's base is good for has
// gone by a Unix time.
func (rs *ruleSet) isAging(now int64) bool {
	return rs.span > 0 && now-rs.base > rs.baseSpan/2 || rs.generation&lastEdition > lastEdition/2
}
