package mixed

import (
	"cmp"
	"math"
	"slices"
	"time"
)

// A refund gives back the level that its charge left, less what has refilled since. That is
// never more than what of the charge still counts, but for three reasons:
//
//   - the Decision has no level for this bucket, so that the capacity stands in;
//   - a faster rate came and went, so that more has refilled than the key can tell;
//   - units that the level included have been given back since.
//
// This file bounds the excess of each refund to which one of them applies. Any other
// refund is allowed none.

func (l *ledger) findExcesses() {
	refunded := slices.DeleteFunc(slices.Clone(l.entries), func(e *entry) bool { return !e.isRefunded() })
	slices.SortFunc(refunded, func(a, b *entry) int { return cmp.Compare(a.undone.began.order, b.undone.began.order) })
	for _, e := range refunded {
		lastTurn := l.pendingUntil(e.undone.ended)
		if e.excess = l.excessOf(e, lastTurn); e.excess > 0 {
			l.excesses = append(l.excesses, spell{e.excess, e.undone.began.at, lastTurn})
		}
	}
}

// excessOf returns by how much e's refund may have been too large, given the last turn that
// was pending then.
func (l *ledger) excessOf(e *entry, lastTurn time.Duration) float64 {
	u := e.undone
	rate, _, capacity := l.numbersDuring(e.limiter, u.began, u.ended)
	leastRefill := rate * float64(max(u.began.at-e.latest, 0))
	mostRefill := l.refill(e.earliest, lastTurn)
	overlap := l.overlapOf(e)
	share := func(level float64) float64 { return min(max(level, 0), float64(u.units)) }

	if !l.knowsLevel(e) {
		return max(share(float64(capacity)-leastRefill)-share(float64(e.n)-mostRefill-overlap), 0)
	}
	unseen := overlap
	if l.mayHaveSlowed(e) {
		unseen += mostRefill - rate*float64(lastTurn-e.earliest)
	}
	level := e.decision.Level // which is rounded up
	given, due := share(float64(level)-leastRefill), share(float64(max(level-1, e.n))-mostRefill-overlap)
	return max(min(unseen, given-due), 0)
}

// knowsLevel reports whether e's Decision was sure to be taken for this bucket's at its refund.
func (l *ledger) knowsLevel(e *entry) bool {
	d := e.decision
	if d.Level == 0 || d.Rule != l.rule.Name {
		return false
	}
	for _, v := range l.history.versionsDuring(e.limiter, e.undone.began, e.undone.ended) {
		if r, i := v.rule(d.Rule); i != int(d.RuleIndex) || len(v.rules) > 1 && r.Burst != d.Limit {
			return false
		}
	}
	return true
}

// mayHaveSlowed reports whether the key's rate can have fallen between e and its refund.
func (l *ledger) mayHaveSlowed(e *entry) bool {
	between := func(began, ended moment) bool { return e.began.before(ended) && began.before(e.undone.ended) }
	if slices.ContainsFunc(l.restarts, func(v *version) bool { return between(v.began, v.ended) }) {
		return true
	}
	highest := l.highestRate(e.earliest, e.undone.ended.at)
	return slices.ContainsFunc(l.entries, func(other *entry) bool {
		charged := other.passed || other.op == opWaitAll // which may charge a claim and give it back
		return other != e && charged && other.lowestRate < highest && between(other.began, other.ended)
	})
}

// overlapOf returns how much of the level that e left may have been given back for other
// calls before e's own refund.
func (l *ledger) overlapOf(e *entry) (units float64) {
	between := func(began, ended moment) bool { return e.began.before(ended) && began.before(e.undone.ended) }
	for _, other := range l.entries {
		undone := other.undone != nil && other.undone.units > 0 && between(other.undone.began, other.undone.ended)
		switch {
		case other == e:
		case e.ended.before(other.began): // so that the level did not include it
			if undone {
				units += other.excess
			}
		case undone && other.isRefunded():
			units += float64(other.undone.units)
		case undone, other.gaveUp && between(other.ended, other.ended):
			return math.Inf(1) // a turn stands for the idle time before it too
		case !other.passed && between(other.began, other.ended): // it may have undone a partial charge
			units += float64(other.n)
		}
	}
	return units
}

// excess returns the units by which refunds may have added to what left between two times.
func (l *ledger) excess(from, to time.Duration) (units float64) {
	for _, s := range l.excesses {
		if s.from <= to+l.history.slack() && s.to >= from-l.history.slack() {
			units += s.amount
		}
	}
	return units
}
