package fleet

import (
	"math"
	"slices"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/pairing"
	"github.com/weir/weir/internal/replay"
)

// This file merges the charges of one key, and works out how much of them still counts. It is
// pure arithmetic, and its times are Unix nanoseconds.

const (
	// usualSpans is how many spans a tally keeps apart, unless its windows need more. With
	// several, a Reset in their midst can forgive those before it.
	usualSpans = 7
	// spansPerLog is into how many parts a sliding log's period is divided.
	spansPerLog = 16
)

// A tally is the charges that the backend has yet to be told of. The zero value has none.
type tally struct {
	rules  []weir.Rule // the latest that it was charged under
	spans  []span
	levels []level // by rule, if any is a bucket
	at     int64   // of the levels
	lapses int64   // by when none of it counts
}

// A span is units that were charged between two times. They count as of the last.
type span struct{ first, last, units int64 }

// A level is the units in use in this node's share of a bucket, and how many of those are the
// tally's. The others came first, and so refill first.
type level struct{ all, own float64 }

// refill returns the nanoseconds in which one of so many nodes regains a unit of a bucket. As in
// the mirror, one whose limit is 0 regains a unit in each period, or hour if that is less.
func refill(r weir.Rule, nodes int64) float64 {
	if r.Limit == 0 {
		r.Limit, r.Period = 1, min(r.Period, time.Hour)
	}
	return float64(r.Period) / float64(r.Limit) * float64(nodes)
}

// settled returns how many of n units one charge adds to a bucket.
func settled(r weir.Rule, n int64) float64 {
	switch r.Limit {
	case 0:
		return float64(n)
	case weir.Unlimited:
		return 0
	}
	return min(float64(n), 2*float64(r.Burst))
}

// after returns the time d after t, or the end of time.
func after(t int64, d float64) int64 {
	if d >= float64(weir.Never) {
		return math.MaxInt64
	}
	return t + min(int64(math.Ceil(d)), math.MaxInt64-max(t, 0))
}

// lapse returns by when a rule has forgotten a charge that was made at t. It is the same for
// all the times of one window.
func lapse(r weir.Rule, t int64) int64 {
	switch r.Algorithm {
	case weir.AlgorithmCalendar, weir.AlgorithmFixedWindow:
		return windowEnd(r, t)
	case weir.AlgorithmSlidingWindow, weir.AlgorithmConcurrency:
		return windowEnd(r, t) + int64(r.Period)
	case weir.AlgorithmSlidingLog:
		return t + int64(r.Period)
	}
	return after(t, 2*float64(r.Burst)*refill(r, 1))
}

// advance brings the levels up to now, and then puts t under some rules.
func (t *tally) advance(rules []weir.Rule, nodes, now int64) {
	elapsed := float64(max(now-t.at, 0))
	for i := range t.levels {
		l := &t.levels[i]
		l.all = max(l.all-elapsed/refill(t.rules[i], nodes), 0)
		l.own = min(l.own, l.all)
	}
	if t.at = max(t.at, now); slices.Equal(rules, t.rules) {
		return
	}
	was := *t
	if t.rules, t.levels = rules, nil; !slices.ContainsFunc(rules, isBucket) {
		return
	}
	t.levels = make([]level, len(rules))
	if len(t.spans) == 0 {
		return
	}
	for j, i := range pairing.Pair(forPairing(was.rules), forPairing(rules), nil) {
		if i >= 0 && isBucket(was.rules[i]) {
			t.levels[j] = was.levels[i]
		} else if i >= 0 {
			units := float64(was.counted(i, now))
			t.levels[j] = level{units, units}
		}
	}
}

// add charges n units at a time, to which t has been advanced.
func (t *tally) add(n, nodes, now int64) {
	for i, r := range t.rules {
		if !isBucket(r) {
			t.lapses = max(t.lapses, lapse(r, now))
			continue
		}
		l, units := &t.levels[i], settled(r, n)
		l.all, l.own = l.all+units, l.own+units
		t.lapses = max(t.lapses, after(now, l.all*refill(r, nodes)))
	}
	t.spans = append(t.spans, span{now, now, n})
	for len(t.spans) > usualSpans && t.mergeClosest(now) {
	}
}

// mergeClosest merges the two neighbours that make the shortest span, among those that the rules
// cannot tell apart. It reports whether there were any.
func (t *tally) mergeClosest(now int64) bool {
	best, shortest := -1, int64(math.MaxInt64)
	for i := len(t.spans) - 2; i >= 0; i-- {
		first, last := t.spans[i].first, t.spans[i+1].last
		if first <= t.spans[i+1].first && last-first < shortest && t.countsAsOne(first, last, now) {
			best, shortest = i, last-first
		}
	}
	if best < 0 && len(t.spans) > 2*spansPerLog*len(t.rules) { // only a clock that steps back leads here
		best = 0
	}
	if best >= 0 {
		a, b := t.spans[best], t.spans[best+1]
		t.spans = slices.Replace(t.spans, best, best+2, span{min(a.first, b.first), max(a.last, b.last), addUnits(a.units, b.units)})
	}
	return best >= 0
}

// countsAsOne reports whether charges made at first may count as made at last.
func (t *tally) countsAsOne(first, last, now int64) bool {
	for _, r := range t.rules {
		if isBucket(r) {
			continue
		}
		var slack int64
		if r.Algorithm == weir.AlgorithmSlidingLog {
			slack = int64(r.Period / spansPerLog)
		}
		if end := lapse(r, last); end > now && end-lapse(r, first) > slack {
			return false
		}
	}
	return true
}

// refund takes up to n units of a charge out of t, which has been advanced, and returns how many
// it has found. A Decision from Leases is later than its charge, but in the same windows.
func (t *tally) refund(taken *weir.Decision, n, nodes int64) (found int64) {
	for i := len(t.spans) - 1; i >= 0 && found < n; i-- {
		s := &t.spans[i]
		if s.first > taken.UnixNano || !t.countsAsOne(s.last, taken.UnixNano, t.at) {
			continue
		}
		units := min(n-found, s.units)
		if found, s.units = found+units, s.units-units; s.units == 0 {
			t.spans = slices.Delete(t.spans, i, i+1)
		}
	}
	for i, r := range t.rules {
		if !isBucket(r) {
			continue
		}
		left := settled(r, found)
		if hasRate(r) {
			left = float64(r.Burst) / float64(nodes)
		}
		if taken.Level > 0 && int(taken.RuleIndex) == i {
			left = float64(taken.Level)
		}
		l, units := &t.levels[i], min(float64(found), max(left-float64(t.at-taken.UnixNano)/refill(r, nodes), 0))
		l.all, l.own = max(l.all-units, 0), max(l.own-units, 0)
	}
	return found
}

// units returns all that t has been charged.
func (t *tally) units() (sum int64) {
	for _, s := range t.spans {
		sum = addUnits(sum, s.units)
	}
	return sum
}

// counted returns the units that rule i still counts.
func (t *tally) counted(i int, now int64) (sum int64) {
	if isBucket(t.rules[i]) {
		const roundingError = 1e-6
		return min(int64(math.Ceil(min(t.levels[i].own, float64(weir.Never))-roundingError)), t.units())
	}
	for _, s := range t.spans {
		if lapse(t.rules[i], s.last) > now {
			sum = addUnits(sum, s.units)
		}
	}
	return sum
}

// describe returns t, which has been advanced to now, as a late Settle. The amount is for a
// backend that cannot charge each rule its own, and is the most that any rule still counts.
func (t *tally) describe(now int64) (late *replay.Late, amount int64) {
	late = &replay.Late{LevelsAt: now}
	for _, s := range t.spans {
		late.At, late.Charges = max(late.At, s.last), append(late.Charges, replay.Charge{At: s.last, Units: s.units})
	}
	for i := range t.rules {
		late.Levels = append(late.Levels, t.counted(i, now))
	}
	return late, slices.Max(late.Levels)
}

// addUnits sums without overflow.
func addUnits(a, b int64) int64 { return a + min(b, math.MaxInt64-a) }
