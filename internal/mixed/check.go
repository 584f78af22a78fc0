package mixed

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/weir/weir"
)

// A violation is a way in which a history breaks the invariant.
type violation struct {
	kind    string
	details string
	calls   []*call // those whose units left too close together
}

// rounding covers the error of the checker's own arithmetic, in units.
const rounding = 1e-9

// check returns the first violation in h, or nil. It adds what happened to seen.
func (h *history) check(seen census) *violation {
	if h.failure != nil {
		return &violation{kind: "a call failed", details: h.failure.Error()}
	}
	seen.addHistory(h)
	byKey := map[string][]*call{}
	for _, c := range h.calls {
		if c.limiter != quota {
			byKey[c.key] = append(byKey[c.key], c)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(byKey)) {
		for _, rule := range h.rules {
			if !isBucket(rule) {
				continue
			}
			l := newLedger(h, byKey[key], rule)
			seen.addLedger(l)
			if v := cmp.Or(l.checkSpans(seen), l.checkPace(seen)); v != nil {
				return v
			}
		}
	}
	return nil
}

// departures returns the entries whose units left, by the latest time at which they did.
func (l *ledger) departures() []*entry {
	left := slices.DeleteFunc(slices.Clone(l.entries), func(e *entry) bool { return e.left() == 0 || e.count < 0 })
	slices.SortStableFunc(left, func(a, b *entry) int { return cmp.Compare(a.latest, b.latest) })
	return left
}

// checkSpans checks every span from one departure to another. It counts the units that are
// sure to have left within it.
func (l *ledger) checkSpans(seen census) *violation {
	departures := l.departures()
	for _, first := range slices.Backward(departures) {
		var (
			within       []*call
			units, burst int64
			rate         float64
		)
		for _, e := range departures {
			if e.earliest < first.earliest || e.count != first.count {
				continue
			}
			within = append(within, e.call)
			units, burst, rate = units+e.left(), max(burst, e.burst), max(rate, e.lowestRate)
			from, to := first.earliest, e.latest
			if float64(units-burst) < rate*float64(to-from)-0.5 {
				continue // it is well within what the callers' own rates allow
			}
			refill, excess := l.refill(from, to), l.excess(from, to)
			room := float64(burst-units) + refill + excess
			if room < -rounding {
				return &violation{"too many units left", fmt.Sprintf(
					"%d from %v to %v, where bucket %s of key %q allows a burst of %d, a refill of %.6g and %.6g for refunds",
					units, from, to, l.rule.Name, l.key, burst, refill, excess), within}
			}
			seen.addIf(room < 0.5 && units > burst, fullSpan)
		}
	}
	return nil
}

// checkPace checks that, under a leaky bucket, whoever waited or reserved is followed by a
// gap in which its units can drain.
func (l *ledger) checkPace(seen census) *violation {
	if l.rule.Algorithm != weir.AlgorithmLeakyBucket {
		return nil
	}
	paced := slices.DeleteFunc(l.departures(), func(e *entry) bool { return !e.op.queues() })
	for i, a := range paced {
		for _, b := range paced[i+1:] {
			if a.count != b.count || float64(a.left()) < a.lowestRate*float64(b.earliest-a.latest)-0.5 {
				continue
			}
			room := max(l.roomBetween(a, b), l.roomBetween(b, a))
			if room < -rounding {
				return &violation{"a leaky bucket did not pace", fmt.Sprintf(
					"bucket %s of key %q let %d leave at %v and %d at %v", l.rule.Name, l.key, a.left(), a.latest, b.left(), b.latest,
				), []*call{a.call, b.call}}
			}
			seen.addIf(room < 0.5, pacedClosely)
		}
	}
	return nil
}

// roomBetween returns how much more than first's units can have drained before second left.
// It is negative if they cannot have left in that order.
func (l *ledger) roomBetween(first, second *entry) float64 {
	from, to := first.earliest, second.latest
	if to < from-l.history.slack() {
		return -float64(first.left())
	}
	to = max(to, from)
	return l.refill(from, to) + l.excess(from, to) - float64(first.left())
}
