package monitor

import (
	"iter"
	"slices"
	"time"

	"github.com/weir/weir"
)

// A Snapshot is a [Monitor]'s figures. Counts are totals since [New], and never
// fall; those of Top are recent.
//
// Keys go by their [Monitor.KeyName]. Those and rules are printable UTF-8, cut to 128 bytes
// and an ellipsis. Other bytes, and backslashes, are escaped as in a Go string.
type Snapshot struct {
	Name   string `json:"name"`
	Shadow bool   `json:"shadow"`
	// Rules has every rule that is or has been in force, oldest first. Those
	// after the 64th share one entry, "(other)".
	Rules []RuleCounts `json:"rules"`
	// Errors counts the calls of any kind that the backend failed.
	Errors int64 `json:"errors"`
	// Refunds counts the settlements that gave units back.
	Refunds int64 `json:"refunds"`
	// Top is nil if [Config].TopKeys is negative.
	Top *Top `json:"top,omitempty"`
	// Table comes from the first backend in the Unwrap chain with the method
	// Stats() weir.Stats, Outage from the first [OutageReporter], and Journal
	// from the first [JournalReporter]. Each is nil if there is none.
	Table   *Table   `json:"table,omitempty"`
	Outage  *Outage  `json:"outage,omitempty"`
	Journal *Journal `json:"journal,omitempty"`
}

// RuleCounts counts the calls whose Decision described one rule.
type RuleCounts struct {
	// Rule is the rule's name or, if it has none, its position: "#0". No two in
	// a Snapshot are the same.
	Rule string `json:"rule"`
	// Text is the rule as text, with the numbers of the backend given to [New]. It
	// is empty if the rule is no longer in force, or only a plan has its name.
	Text    string  `json:"text,omitempty"`
	Allowed int64   `json:"allowed"`
	Denied  Denials `json:"denied"`
	// Shadowed calls would have been denied but for shadow mode.
	Shadowed Denials `json:"shadowed"`
}

// Denials counts calls by their [weir.Reason].
type Denials struct {
	Limited    int64 `json:"limited"`
	Blocked    int64 `json:"blocked"`
	Full       int64 `json:"full"`
	Impossible int64 `json:"impossible"`
}

// Total returns the sum over all reasons.
func (d Denials) Total() int64 { return d.Limited + d.Blocked + d.Full + d.Impossible }

// All yields each reason and its count, zeros included.
func (d Denials) All() iter.Seq2[weir.Reason, int64] {
	return func(yield func(weir.Reason, int64) bool) {
		_ = yield(weir.ReasonLimited, d.Limited) && yield(weir.ReasonBlocked, d.Blocked) &&
			yield(weir.ReasonFull, d.Full) && yield(weir.ReasonImpossible, d.Impossible)
	}
}

func (d *Denials) add(t counters, first int) {
	d.Limited += t.sum(first)
	d.Blocked += t.sum(first + 1)
	d.Full += t.sum(first + 2)
	d.Impossible += t.sum(first + 3)
}

// Top lists the keys that were most often denied or shadowed recently.
type Top struct {
	// Since is the start of the period covered, and Denials the total for all
	// keys in that period.
	Since   time.Time `json:"since"`
	Denials int64     `json:"denials"`
	// Slack is the most by which a key's count can be too low; no count is too
	// high. It is 0 while at most 128 keys are denied, and at most Denials/129
	// otherwise, plus 1 for each denial whose key was not recorded because its
	// caller would have had to wait for a lock.
	Slack int64 `json:"slack"`
	// Keys has the most denied first.
	Keys []KeyCount `json:"keys"`
}

// A KeyCount says that a key was denied at least so many times.
type KeyCount struct {
	Key     string `json:"key"`
	Denials int64  `json:"denials"`
}

// Table is [weir.Stats], with names for JSON.
type Table struct {
	Keys        int   `json:"keys"`
	Bytes       int64 `json:"bytes"`
	Swept       int64 `json:"swept"`
	Evicted     int64 `json:"evicted"`
	RefusedFull int64 `json:"refused_full"`

	EvictedThrottled int64 `json:"evicted_throttled"`
	TSC              bool  `json:"tsc,omitempty"`
}

// An OutageReporter is a backend that answers in place of another while that
// one is down. A Monitor finds it anywhere in the Unwrap chain.
type OutageReporter interface {
	// Outage returns the fields of [Outage]. It must not block.
	Outage() (active bool, outages, fallbacks int64)
}

// Outage is the state of an [OutageReporter].
type Outage struct {
	Active    bool  `json:"active"`    // the backend is taken to be down now
	Outages   int64 `json:"outages"`   // times that it went down
	Fallbacks int64 `json:"fallbacks"` // calls answered without it
}

// A JournalReporter is a backend that keeps what it could not send to another,
// and sends it later. A Monitor finds it anywhere in the Unwrap chain.
type JournalReporter interface {
	// Journal returns the fields of [Journal]. It must not wait for the other backend.
	Journal() (keys, bytes, dropped int64)
}

// Journal is the state of a [JournalReporter].
type Journal struct {
	Keys    int64 `json:"keys"`    // keys with something yet to send
	Bytes   int64 `json:"bytes"`   // the memory that they take
	Dropped int64 `json:"dropped"` // entries that were given up
}

// Snapshot returns the current figures. It does not block calls, so under traffic
// they are not all from the same instant.
func (m *Monitor) Snapshot() Snapshot {
	s := Snapshot{
		Name:    m.Name(),
		Shadow:  m.Shadow(),
		Rules:   m.ruleCounts(),
		Errors:  m.events.sum(countErrors),
		Refunds: m.events.sum(countRefunds),
	}
	if m.top != nil {
		s.Top = m.top.list(m.config.TopKeys)
	}
	if b, ok := unwrapTo[interface{ Stats() weir.Stats }](m.root); ok {
		s.Table = new(Table)
		*s.Table = Table(b.Stats())
	}
	if b, ok := unwrapTo[OutageReporter](m.root); ok {
		s.Outage = new(Outage)
		s.Outage.Active, s.Outage.Outages, s.Outage.Fallbacks = b.Outage()
	}
	if b, ok := unwrapTo[JournalReporter](m.root); ok {
		s.Journal = new(Journal)
		s.Journal.Keys, s.Journal.Bytes, s.Journal.Dropped = b.Journal()
	}
	return s
}

func (m *Monitor) ruleCounts() []RuleCounts {
	// find creates a series for each rule in force, so that a rule is listed even
	// before its first call.
	texts := map[string]string{}
	for i, r := range m.root.Rules() {
		texts[m.rules.find(r.Name, uint8(i)).label] = display(r.Named("").String())
	}
	delete(texts, otherLabel)

	list := []RuleCounts{}
	for i := range m.rules.all {
		s := m.rules.all[i].Load()
		if s == nil {
			break
		}
		// Series can share a label, as a rule may be named "#0". An exporter
		// must not get it twice.
		at := slices.IndexFunc(list, func(c RuleCounts) bool { return c.Rule == s.label })
		if at < 0 {
			at, list = len(list), append(list, RuleCounts{Rule: s.label, Text: texts[s.label]})
		}
		list[at].Allowed += s.sum(countAllowed)
		list[at].Denied.add(s.counters, countDenied)
		list[at].Shadowed.add(s.counters, countShadowed)
	}
	return list
}

// maxChain bounds the search of an Unwrap chain, in case the chain is a cycle.
const maxChain = 64

// unwrapTo returns the first T in b's Unwrap chain.
func unwrapTo[T any](b weir.Backend) (found T, ok bool) {
	for range maxChain {
		if found, ok = b.(T); ok {
			break
		}
		wrapper, wraps := b.(interface{ Unwrap() weir.Backend })
		if !wraps {
			break
		}
		b = wrapper.Unwrap()
	}
	return found, ok
}
