package redislimit

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/rulematch"
)

const (
	// maxOperand bounds the script's operands, so that a sum of two fits a double.
	maxOperand = 1 << 52
	maxBurst   = 1_000_000_000_000_000
	// maxPredecessors is how many changes of an unnamed rule an idle key's usage survives.
	maxPredecessors = 32
)

// The kinds of stored record.
const (
	kindBucket = 1 + iota
	kindFixed
	kindSliding
	kindLog
)

// A ruleID names a rule's record in every key.
type ruleID [7]byte

// A meter is a rule in the script's terms.
type meter struct {
	rule weir.Rule
	kind byte
	// A window lasts span microseconds. A bucket regains rate units in span
	// microseconds, and its burst in depth + depthPart/rate.
	span, rate, depth, depthPart int64

	id     ruleID
	family [6]byte // shared by rules that match by name; zero if unnamed

	since        time.Time // when the rule came into force here
	predecessors []ruleID  // the rules it took over from, latest first
	restored     bool      // it is one of its own predecessors
}

// newMeter takes a rule that weir accepts.
func newMeter(r weir.Rule) (meter, error) {
	m := meter{rule: r}
	if r.Burst == 0 {
		if r.Period%time.Microsecond != 0 {
			return m, fmt.Errorf("period is %v; a window must last whole microseconds", r.Period)
		}
		m.kind, m.span = kindFixed+byte(r.Algorithm-weir.AlgorithmFixedWindow), r.Period.Microseconds()
		return m, nil
	}
	if r.Burst > maxBurst {
		return m, fmt.Errorf("burst is %d; it must be at most 10^15", r.Burst)
	}
	// Steps of a nanosecond, where they fit, round a change of rate as weir does.
	common := arith.GCD(r.Limit, int64(r.Period))
	units, span, scale := r.Limit/common, int64(r.Period)/common, int64(1000)
	if span > maxOperand || units > maxOperand/scale {
		common = arith.GCD(span, scale)
		span, scale = span/common, scale/common
	}
	if span > maxOperand || units > maxOperand/scale {
		return m, fmt.Errorf("rate is %d per %v, a fraction too fine for the server's numbers; round the limit or the period", r.Limit, r.Period)
	}
	m.kind, m.span, m.rate = kindBucket, span, units*scale
	m.depth, m.depthPart = mulAddDiv(r.Burst, m.span, 0, m.rate)
	return m, nil
}

// identify sets the stored identifiers of a rule that has so many identical
// ones before it. The texts that are digested are part of the stored layout.
func (m *meter) identify(duplicates int) {
	r := m.rule
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %d %d %d %d %s", r.Algorithm, r.Limit, r.Period, r.Burst, duplicates, r.Name))
	copy(m.id[:], sum[:])
	if r.Name != "" {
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

// inherit makes m take over the usage of old, if it can.
func (m *meter) inherit(old *meter) {
	switch {
	case m.id == old.id:
		*m = *old
	case m.rule.Algorithm == old.rule.Algorithm && windowOf(m.rule) == windowOf(old.rule):
		m.restored = slices.Contains(old.predecessors, m.id)
		m.predecessors = slices.DeleteFunc(append([]ruleID{old.id}, old.predecessors...), func(id ruleID) bool { return id == m.id })
		m.predecessors = m.predecessors[:min(len(m.predecessors), maxPredecessors)]
	}
}

// A ruleSet is the rules in force. It never changes.
type ruleSet struct {
	meters  []meter
	maxCost int64 // the greatest possible cost
}

// rules returns a copy of the set's rules.
func (s *ruleSet) rules() []weir.Rule {
	rules := make([]weir.Rule, len(s.meters))
	for i := range s.meters {
		rules[i] = s.meters[i].rule
	}
	return rules
}

// next returns the set that follows s at time now. The rules must be valid.
func (s *ruleSet) next(rules []weir.Rule, now time.Time) *ruleSet {
	next := &ruleSet{meters: make([]meter, len(rules)), maxCost: maxOperand}
	seen := map[weir.Rule]int{}
	for j, r := range rules {
		m, _ := newMeter(r)
		m.identify(seen[r])
		m.since = now
		seen[r]++
		next.meters[j], next.maxCost = m, min(next.maxCost, r.Capacity())
	}
	for j, i := range rulematch.Pair(s.rules(), rules, func(r weir.Rule) string { return r.Name }) {
		if i >= 0 {
			next.meters[j].inherit(&s.meters[i])
		}
	}
	return next
}
