package weir

import (
	"slices"

	"github.com/weir/weir/internal/slots"
)

// A ruleSet is a list of rules, the place of each in a slot, and the base from which
// their times count. It never changes once shared. Each array points to the rule set
// that its state is written under, so state and rules change together.
type ruleSet struct {
	meters []meter
	base   int64 // Unix nanoseconds
	span   int64 // for how long after base it can be used; 0 until it has a base
	words  int   // state words per key, at least 1
	logs   int   // logs per key

	// maxFastCost is the greatest cost that the fast path handles: maxCost, or 0 if
	// the rules or the clock rule that path out.
	maxFastCost uint64
	checks      [maxFastRules]fastCheck // by rule, unless maxFastCost is 0
	directory   *slots.Directory        // nil if maxFastCost is 0, and until there is a base

	maxCost    int64    // least capacity among the rules
	windows    ruleMask // the rules that are not buckets
	leaky      bool     // some rule is a leaky bucket
	loneBucket bool     // the only rule is a bucket

	// version counts calls of SetRules. A new base keeps it.
	version uint64
}

// A ruleMask has a bit for each rule of a ruleSet.
type ruleMask uint32

const allRules ruleMask = 1<<maxRules - 1

func (s ruleMask) has(i int) bool { return s>>i&1 != 0 }

// maxFastRules is the most rules that the fast path handles.
const maxFastRules = 4

// maxSpan keeps sums of times and periods far from overflow.
const maxSpan = 1 << 60

// newRuleSet returns the rule set for valid rules, which inherit the history of the
// rules of old that they match. It has no base yet; see rebased.
func newRuleSet(rules []Rule, old *ruleSet, fast bool) *ruleSet {
	rs := &ruleSet{version: old.version + 1, maxCost: rules[0].Capacity()}
	for j, i := range matchRules(old.rules(), rules) {
		r := rules[j]
		h := history{id: rs.version*maxRules + uint64(j)}
		if i >= 0 {
			h = old.meters[i].history
			if r.Capacity() < old.meters[i].capacity && 2*r.Capacity() < h.peak {
				h.cuts++
			}
		}
		h.peak = max(h.peak, r.Capacity())
		m := newMeter(r, 0, h)
		switch m.kind {
		case kindLog:
			m.column = rs.logs
			rs.logs++
		case kindSliding:
			m.column = slots.First + rs.words
			rs.words += 2
		default:
			m.column = slots.First + rs.words
			rs.words++
		}
		if m.kind != kindBucket {
			rs.windows |= 1 << j
		}
		rs.leaky = rs.leaky || r.Algorithm == AlgorithmLeakyBucket
		rs.meters = append(rs.meters, m)
		rs.maxCost = min(rs.maxCost, m.capacity)
	}
	rs.words = max(rs.words, 1)
	rs.loneBucket = len(rules) == 1 && rs.windows == 0
	if fast && rs.logs == 0 && len(rules) <= maxFastRules {
		rs.maxFastCost = uint64(rs.maxCost)
	}
	return rs
}

// rebased returns a copy of rs with times counted from base, and with no directory.
func (rs *ruleSet) rebased(base int64) *ruleSet {
	next := *rs
	next.base, next.span, next.meters, next.directory = base, maxSpan, slices.Clone(rs.meters), nil
	for i, m := range rs.meters {
		next.meters[i] = newMeter(m.rule, base, m.history)
		next.meters[i].column = m.column
		if rs.maxFastCost > 0 {
			next.checks[i] = newFastCheck(&next.meters[i])
		}
		next.span = min(next.span, next.meters[i].span())
	}
	return &next
}

// covers reports whether rs has a base whose span has not run out by a Unix time. A
// time before the base is covered, since callers raise it to the base.
func (rs *ruleSet) covers(now int64) bool { return rs.span > 0 && now-rs.base < rs.span }

// isFast reports whether the fast path handles a cost of n.
func (rs *ruleSet) isFast(n int64) bool { return uint64(n-1) < rs.maxFastCost }

func (rs *ruleSet) rules() []Rule {
	rules := make([]Rule, len(rs.meters))
	for i := range rs.meters {
		rules[i] = rs.meters[i].rule
	}
	return rules
}

// index returns the position of the meter that shares its usage with m, or -1.
func (rs *ruleSet) index(m *meter) int {
	for i := range rs.meters {
		if rs.meters[i].history.id == m.history.id {
			return i
		}
	}
	return -1
}
