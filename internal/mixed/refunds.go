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
//   - the Decision has no level for this bucket, and no turn is pending, so that the capacity
//     stands in;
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
			l.excesses = append(l.excesses, spell{e.excess, e.undone.began.at, l.reachOf(e.undone, lastTurn)})
		}
	}
}

// reachOf returns the last time at which a refund's excess can show. That is the last turn
// then pending, unless the excess was the units of a reservation that is cancelled later.
func (l *ledger) reachOf(refund *undoing, lastTurn time.Duration) time.Duration {
	for _, e := range l.entries {
		if e.op == opReserve && e.left() == 0 && e.undone != nil && e.began.before(refund.ended) && refund.began.before(e.undone.ended) {
			lastTurn = max(lastTurn, l.pendingUntil(e.undone.ended))
		}
	}
	return lastTurn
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

	if !l.knowsLevel(e) && !l.isReservedDuring(u) {
		return max(share(float64(capacity)-leastRefill)-share(float64(e.n)-mostRefill-overlap), 0)
	}
	unseen := overlap
	if l.mayHaveSlowed(e) {
		unseen += mostRefill - rate*float64(lastTurn-e.earliest)
	}
	most, least := max(e.decision.Level, e.n), e.n
	if l.wasLowered(e) {
		least = 0
	} else if l.knowsLevel(e) {
		least = max(most-1, e.n) // the level is rounded up
	}
	given, due := share(float64(most)-leastRefill), share(float64(least)-mostRefill-overlap)
	return max(min(unseen, given-due), 0)
}

// isReservedDuring reports whether a reservation's turn was sure to be pending throughout u.
func (l *ledger) isReservedDuring(u *undoing) bool {
	return slices.ContainsFunc(l.entries, func(e *entry) bool {
		held := e.op == opReserve && e.passed && (e.undone == nil || u.ended.before(e.undone.began))
		return held && e.ended.before(u.began) && e.earliest > u.ended.at+l.history.slack()
	})
}

// overlaps reports whether something from began to ended came between e and its refund.
func (e *entry) overlaps(began, ended moment) bool {
	return e.began.before(ended) && began.before(e.undone.ended)
}

// wasLowered reports whether the bucket was lowered between e and its refund.
func (l *ledger) wasLowered(e *entry) bool {
	return slices.ContainsFunc(l.restarts, func(v *version) bool { return e.overlaps(v.began, v.ended) })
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
	if l.wasLowered(e) {
		return true
	}
	highest := l.highestRate(e.earliest, e.undone.ended.at)
	return slices.ContainsFunc(l.entries, func(other *entry) bool {
		charged := other.passed || other.op == opWaitAll // which may charge a claim and give it back
		return other != e && charged && other.lowestRate < highest && e.overlaps(other.began, other.ended)
	})
}

// overlapOf returns how much of the level that e left may have been given back for other
// calls before e's own refund.
func (l *ledger) overlapOf(e *entry) (units float64) {
	lowered := l.wasLowered(e) // then all charges from before share the one level that was kept
	for _, other := range l.entries {
		undone := other.undone != nil && other.undone.units > 0 && e.overlaps(other.undone.began, other.undone.ended)
		switch {
		case other == e:
		case e.ended.before(other.began) && !lowered: // so that the level did not include it
			if undone {
				units += other.excess
			}
		case undone && other.isRefunded():
			units += float64(other.undone.units)
		case undone, other.gaveUp && e.overlaps(other.ended, other.ended):
			return math.Inf(1) // a turn stands for the idle time before it too
		case !other.passed && e.overlaps(other.began, other.ended): // it may have undone a partial charge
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
