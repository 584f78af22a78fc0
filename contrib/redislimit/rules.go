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

// A ruleID identifies a rule's record within a stored key. It is the same for
// every key.
type ruleID [7]byte

// A meter is a rule converted to the numbers that the script works with.
type meter struct {
	rule weir.Rule
	kind byte
	// For a window, span is its length in microseconds. A bucket regains rate
	// units every span microseconds, and takes depth + depthPart/rate
	// microseconds to regain its whole burst.
	span, rate, depth, depthPart int64

	id     ruleID
	family [6]byte // shared by rules that match by name; zero if unnamed

	since        time.Time // when this Limiter began to apply the rule
	predecessors []ruleID  // the rules whose usage it inherited, latest first
	restored     bool      // the rule was replaced earlier, and has been brought back
}

// newMeter converts a rule that weir accepts. It fails if the script cannot
// represent the rule exactly.
func newMeter(r weir.Rule) (meter, error) {
	m := meter{rule: r}
	switch r.Algorithm {
	case weir.AlgorithmTokenBucket, weir.AlgorithmLeakyBucket:
		m.kind = kindBucket
	case weir.AlgorithmFixedWindow:
		m.kind = kindFixed
	case weir.AlgorithmSlidingWindow:
		m.kind = kindSliding
	case weir.AlgorithmSlidingLog:
		m.kind = kindLog
	default:
		return m, fmt.Errorf("algorithm is %v, which this backend does not support; use token, leaky, fixed, sliding or log", r.Algorithm)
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

// inherit records that m replaces old, so that the script carries old's usage
// over to m. It does nothing if their algorithms or window lengths differ.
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

// A ruleSet is the rules in force. It is immutable.
type ruleSet struct {
	meters  []meter
	maxCost int64 // the greatest cost that every rule can hold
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
