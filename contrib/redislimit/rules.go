package redislimit

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/calendar"
	"github.com/weir/weir/internal/rulematch"
)

const (
	// maxOperand bounds the numbers given to the script. Lua's numbers are
	// float64s, which hold the sum of two such numbers exactly.
	maxOperand = 1 << 52
	maxBurst   = 1_000_000_000_000_000
	// maxPredecessors is how many earlier versions of a rule are remembered. An
	// idle key keeps its usage through that many changes of an unnamed rule.
	maxPredecessors = 32
)

// The kinds of stored record. The numbers are part of the stored layout.
const (
	kindBucket  = 1
	kindFixed   = 2
	kindSliding = 3
	kindLog     = 4
)

// The script's kinds of arithmetic. Calendar and concurrency rules are stored as
// windows, since earlier releases take any other kind for another program's data.
const (
	meterBucket = 1 + iota
	meterWindow
	meterLog
	meterCalendar
	meterConcurrency
)

// A ruleID identifies a rule's record within a stored key. It is the same for
// every key.
type ruleID [7]byte

// A meter is a rule converted to the numbers that the script works with.
type meter struct {
	rule             weir.Rule
	kind, arithmetic byte
	zone             *time.Location // of a calendar rule
	// For a window, span is its length in microseconds. A bucket regains rate
	// units every span microseconds, and takes depth + depthPart/rate
	// microseconds to regain its whole burst.
	span, rate, depth, depthPart int64

	id     ruleID
	family [6]byte // shared by rules that match by name; zero if unnamed
	// storedName is the name from which id and family come. Under plans it is the parent's.
	storedName string

	since        time.Time // when this Limiter began to apply the rule
	predecessors []ruleID  // the rules whose usage it inherited, latest first
	restored     bool      // the rule was replaced earlier, and has been brought back
}

// newMeter converts a rule that weir accepts. It fails if the script cannot
// represent the rule exactly.
func newMeter(r weir.Rule) (meter, error) {
	m := meter{rule: r, storedName: r.Name}
	switch r.Algorithm {
	case weir.AlgorithmTokenBucket, weir.AlgorithmLeakyBucket:
		m.kind, m.arithmetic = kindBucket, meterBucket
	case weir.AlgorithmFixedWindow:
		m.kind, m.arithmetic = kindFixed, meterWindow
	case weir.AlgorithmSlidingWindow:
		m.kind, m.arithmetic = kindSliding, meterWindow
	case weir.AlgorithmSlidingLog:
		m.kind, m.arithmetic = kindLog, meterLog
	case weir.AlgorithmConcurrency:
		m.kind, m.arithmetic = kindSliding, meterConcurrency
	case weir.AlgorithmCalendar:
		var err error
		m.kind, m.arithmetic = kindFixed, meterCalendar
		m.zone, err = calendar.Load(r.Zone)
		return m, err
	default:
		return m, fmt.Errorf("algorithm is %v, which this backend does not support; upgrade redislimit", r.Algorithm)
	}
	if m.kind != kindBucket {
		if r.Period%time.Microsecond != 0 {
			return m, fmt.Errorf("period is %v; a window must last whole microseconds", r.Period)
		}
		m.span = r.Period.Microseconds()
		return m, nil
	}
	if r.Burst > maxBurst {
		return m, fmt.Errorf("burst is %d; it must be at most 10^15", r.Burst)
	}
	// Keep the rate's fraction at nanosecond resolution if the numbers fit, so
	// that usage is rounded as in weir when the rate changes. Otherwise reduce it
	// further.
	common := arith.GCD(r.Limit, int64(r.Period))
	units, span, scale := r.Limit/common, int64(r.Period)/common, int64(1000)
	if span > maxOperand || units > maxOperand/scale {
		common = arith.GCD(span, scale)
		span, scale = span/common, scale/common
	}
	if span > maxOperand || units > maxOperand/scale {
		return m, fmt.Errorf("rate is %d per %v, a fraction too fine for the server's numbers; round the limit or the period", r.Limit, r.Period)
	}
	m.span, m.rate = span, units*scale
	m.depth, m.depthPart = mulAddDiv(r.Burst, m.span, 0, m.rate)
	return m, nil
}

// identify sets m.id and m.family. duplicates is the number of identical rules
// earlier in the set, so that each copy gets its own id. The hashed strings are
// part of the stored layout, and must not change.
func (m *meter) identify(duplicates int) {
	r := m.rule
	if r.Name = m.storedName; m.zone != nil {
		r.Name = m.zone.String() + " " + r.Name
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %d %d %d %d %s", r.Algorithm, r.Limit, r.Period, r.Burst, duplicates, r.Name))
	copy(m.id[:], sum[:])
	if m.storedName != "" {
		sum = sha256.Sum256(fmt.Appendf(nil, "%d %d %s", r.Algorithm, windowOf(r), r.Name))
		copy(m.family[:], sum[:])
	}
}

// windowOf returns the period of a window, and 0 for a bucket.
func windowOf(r weir.Rule) time.Duration {
	if r.Burst > 0 {
		return 0
	}
	return r.Period
}

// inherit records that m replaces old, so that the script carries old's usage
// over to m. It does nothing if their algorithms or window lengths differ.
func (m *meter) inherit(old *meter) {
	switch {
	case m.id == old.id:
		m.since, m.predecessors, m.restored = old.since, old.predecessors, old.restored
	case m.rule.Algorithm == old.rule.Algorithm && windowOf(m.rule) == windowOf(old.rule) && m.zone.String() == old.zone.String():
		m.restored = slices.Contains(old.predecessors, m.id)
		m.predecessors = slices.DeleteFunc(append([]ruleID{old.id}, old.predecessors...), func(id ruleID) bool { return id == m.id })
		m.predecessors = m.predecessors[:min(len(m.predecessors), maxPredecessors)]
	}
}

// A ruleSet is the rules in force. It is immutable.
type ruleSet struct {
	meters  []meter
	maxCost int64 // the greatest cost that every rule can hold
	buckets int   // how many of the rules are buckets
}

func (s *ruleSet) add(m meter) {
	s.meters, s.maxCost = append(s.meters, m), min(s.maxCost, m.rule.Capacity())
	if m.kind == kindBucket {
		s.buckets++
	}
}

func (s *ruleSet) isConcurrency() bool { return s.meters[0].arithmetic == meterConcurrency }

func (s *ruleSet) canHold(n int64) bool { return n >= 0 && n <= s.maxCost }

// sharesUsage reports whether s and o count in some same record of a key.
func (s *ruleSet) sharesUsage(o *ruleSet) bool {
	for i := range s.meters {
		for j := range o.meters {
			if a, b := &s.meters[i], &o.meters[j]; a.id == b.id || a.storedName != "" && a.family == b.family {
				return true
			}
		}
	}
	return false
}

// withNumbers returns the set for valid rules that pair with those of s, and share
// their usage.
func (s *ruleSet) withNumbers(rules []weir.Rule) *ruleSet {
	next := &ruleSet{meters: make([]meter, 0, len(rules)), maxCost: maxOperand}
	for i, r := range rules {
		m, _ := newMeter(r)
		parent := &s.meters[i]
		m.storedName, m.since = parent.storedName, parent.since
		if m.identify(0); m.storedName == "" { // nothing else would relate the two
			m.id = parent.id
		}
		if m.id == parent.id {
			m.inherit(parent)
		}
		next.add(m)
	}
	return next
}

// rules returns a copy of the set's rules.
func (s *ruleSet) rules() []weir.Rule {
	rules := make([]weir.Rule, len(s.meters))
	for i := range s.meters {
		rules[i] = s.meters[i].rule
	}
	return rules
}

// next returns the set that replaces s at time now. The rules must be valid.
func (s *ruleSet) next(rules []weir.Rule, now time.Time) *ruleSet {
	next := &ruleSet{meters: make([]meter, 0, len(rules)), maxCost: maxOperand}
	seen := map[weir.Rule]int{}
	for _, r := range rules {
		m, _ := newMeter(r)
		m.identify(seen[r])
		m.since = now
		seen[r]++
		next.add(m)
	}
	for j, i := range rulematch.Pair(s.rules(), rules, func(r weir.Rule) string { return r.Name }) {
		if i >= 0 {
			next.meters[j].inherit(&s.meters[i])
		}
	}
	return next
}
