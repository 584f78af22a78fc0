package monitor

import (
	"strconv"
	"sync/atomic"

	"github.com/weir/weir"
)

// The counters of a rule's tally. Denied and shadowed calls have one for each
// reason, in the order of weir.Reason.
const (
	reasons       = int(weir.ReasonImpossible)
	countAllowed  = 0
	countDenied   = 1
	countShadowed = countDenied + reasons
)

// The counters of a Monitor's events.
const (
	countErrors = iota
	countRefunds
)

// counterOf takes a denial of no known reason for a limited one.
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

// A series is the counts of one rule, known by its name or else its position.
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

// A seriesTable holds the series of the first maxSeries rules that it meets, and one
// for all the rest. Nothing leaves it, so that no count ever falls.
type seriesTable struct {
	// recent holds, by position, the series last found there. It is only a hint.
	recent [16]atomic.Pointer[series]
	// all fills from the front, and each entry is set once.
	all [maxSeries + 1]atomic.Pointer[series]
}

// cached is the part of find that is small enough to inline. It may return nil.
func (l *seriesTable) cached(name string, index uint8) *series {
	if s := l.recent[index%16].Load(); s != nil && s.is(name, index) {
		return s
	}
	return nil
}

func (l *seriesTable) find(name string, index uint8) *series {
	if s := l.cached(name, index); s != nil {
		return s
	}
	for i := range maxSeries {
		if l.all[i].Load() == nil {
			l.all[i].CompareAndSwap(nil, &series{name, index, ruleLabel(name, index), newCounters()})
		}
		if s := l.all[i].Load(); s.is(name, index) {
			l.recent[index%16].Store(s)
			return s
		}
	}
	other := &l.all[maxSeries]
	if other.Load() == nil {
		other.CompareAndSwap(nil, &series{label: otherLabel, counters: newCounters()})
	}
	return other.Load()
}

func ruleLabel(name string, index uint8) string {
	if name == "" {
		return "#" + strconv.Itoa(int(index))
	}
	return display(name)
}
