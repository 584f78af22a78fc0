package monitor

import (
	"strconv"
	"sync/atomic"

	"github.com/weir/weir"
)

// Indexes into a series's counters. Denied and shadowed calls have one counter
// for each reason, in the order of weir.Reason.
const (
	reasons       = int(weir.ReasonImpossible)
	countAllowed  = 0
	countDenied   = 1
	countShadowed = countDenied + reasons
)

// Indexes into Monitor.events.
const (
	countErrors = iota
	countRefunds
)

// counterOf returns the index of the counter for d. A denial with an unknown
// reason counts as ReasonLimited.
func counterOf(d *weir.Decision) int {
	reason := 0
	if d.Reason > weir.ReasonNone && d.Reason <= weir.ReasonImpossible {
		reason = int(d.Reason - weir.ReasonLimited)
	}
	switch {
	case !d.Allowed:
		return countDenied + reason
	case d.Reason != weir.ReasonNone:
		return countShadowed + reason
	}
	return countAllowed
}

const (
	maxSeries  = 64
	otherLabel = "(other)"
)

// A series holds the counts for one rule, which is identified by its name or, if
// it has none, by its position.
type series struct {
	name  string
	index uint8
	label string
	counters
}

func (s *series) is(name string, index uint8) bool {
	if name == "" {
		return s.name == "" && s.index == index
	}
	return s.name == name
}

// A seriesTable holds a series for each of the first maxSeries rules that it
// sees, and one shared by all later rules. Series are never removed, so counts
// never decrease.
type seriesTable struct {
	// all fills from the front, and each entry is set once.
	all [maxSeries + 1]atomic.Pointer[series]
}

func (l *seriesTable) find(name string, index uint8) *series {
	for i := range maxSeries {
		if l.all[i].Load() == nil {
			l.all[i].CompareAndSwap(nil, &series{name, index, ruleLabel(name, index), newCounters()})
		}
		if s := l.all[i].Load(); s.is(name, index) {
			return s
		}
	}
	other := &l.all[maxSeries]
	if other.Load() == nil {
		other.CompareAndSwap(nil, &series{label: otherLabel, counters: newCounters()})
	}
	return other.Load()
}

// A recentSeries caches, for each rule position, the series last found for it. That spares
// a plan a search through the names of all the others. An entry may be stale, so find checks it.
type recentSeries [16]atomic.Pointer[series]

func (r *recentSeries) find(table *seriesTable, name string, index uint8) *series {
	entry := &r[index%16]
	s := entry.Load()
	if s == nil || !s.is(name, index) {
		if s = table.find(name, index); s.label != otherLabel {
			entry.Store(s)
		}
	}
	return s
}

func ruleLabel(name string, index uint8) string {
	if name == "" {
		return "#" + strconv.Itoa(int(index))
	}
	return display(name)
}
