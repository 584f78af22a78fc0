package weir

import (
	"slices"

	"github.com/weir/weir/internal/slots"
)

// A layout is a set of rules, the place of each in a slot, and the base from
// which their times count. It never changes. Each array names the layout that
// its state is written in, so state and rules change together.
type layout struct {
	meters []meter
	base   int64 // Unix nanoseconds
	span   int64 // after which a new base is needed; 0 until first use
	words  int   // state words per key, at least 1
	logs   int   // logs per key

	// quickMost is the greatest cost that quick.go may take on: most, or 0 if
	// the rules do not suit it.
	quickMost uint64
	gates     [quickRules]gate // by rule, unless quickMost is 0
	shortcuts *slots.Directory // nil if quickMost is 0, and until first use

	most       int64   // least capacity among the rules
	windows    ruleSet // the rules that are not buckets
	leaky      bool    // some rule is a leaky bucket
	loneBucket bool    // the only rule is a bucket

	// version counts calls of SetRules. A new base keeps it.
	version uint64
}

// A ruleSet has a bit for each rule of a layout.
type ruleSet uint32

const allRules ruleSet = 1<<maxRules - 1

func (s ruleSet) has(i int) bool { return s>>i&1 != 0 }

// quickRules is the most rules that the hot path takes.
const quickRules = 4

// maxSpan keeps sums of times and periods far from overflow.
const maxSpan = 1 << 60

// newLayout returns a layout for valid rules, which take over the history of
// the rules of old that they match. It has no base yet.
func newLayout(rules []Rule, old *layout, quick bool) *layout {
	y := &layout{version: old.version + 1, most: rules[0].Capacity()}
	for j, i := range matchRules(old.rules(), rules) {
		r := rules[j]
		h := history{id: y.version*maxRules + uint64(j)}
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
			m.column = y.logs
			y.logs++
		case kindSliding:
			m.column = slots.First + y.words
			y.words += 2
		default:
			m.column = slots.First + y.words
			y.words++
		}
		if m.kind != kindBucket {
			y.windows |= 1 << j
		}
		y.leaky = y.leaky || r.Algorithm == AlgorithmLeakyBucket
		y.meters = append(y.meters, m)
		y.most = min(y.most, m.capacity)
	}
	y.words = max(y.words, 1)
	y.loneBucket = len(rules) == 1 && y.windows == 0
	if quick && y.logs == 0 && len(rules) <= quickRules {
		y.quickMost = uint64(y.most)
	}
	return y
}

// rebased returns y with times counted from base, and as yet no shortcuts.
func (y *layout) rebased(base int64) *layout {
	next := *y
	next.base, next.span, next.meters, next.shortcuts = base, maxSpan, slices.Clone(y.meters), nil
	for i, m := range y.meters {
		next.meters[i] = newMeter(m.rule, base, m.history)
		next.meters[i].column = m.column
		if y.quickMost > 0 {
			next.gates[i] = newGate(&next.meters[i])
		}
		next.span = min(next.span, next.meters[i].span())
	}
	return &next
}

// covers reports whether y can be used at a Unix time, or at its base if that
// is later.
func (y *layout) covers(now int64) bool { return y.span > 0 && now-y.base < y.span }

// isQuick reports whether the hot path may take on a cost.
func (y *layout) isQuick(n int64) bool { return uint64(n-1) < y.quickMost }

func (y *layout) rules() []Rule {
	rules := make([]Rule, len(y.meters))
	for i := range y.meters {
		rules[i] = y.meters[i].rule
	}
	return rules
}

// index returns the position of the meter that shares its usage with m, or -1.
func (y *layout) index(m *meter) int {
	for i := range y.meters {
		if y.meters[i].history.id == m.history.id {
			return i
		}
	}
	return -1
}
