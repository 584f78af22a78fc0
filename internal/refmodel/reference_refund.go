package refmodel

import (
	"math/big"

	"github.com/weir/weir"
)

// refund gives rule i of k up to n units of the charge that d allowed.
func (m *reference) refund(k *refKey, i int, d weir.Decision, n int64) {
	r, u := m.rules[i], &k.usage[i]
	taken, charged := m.origins[i].chargedAt(d)
	if !charged {
		return
	}
	if !isBucket(r) {
		u.counts.refund(r, taken, n)
		return
	}
	left, elapsed := rat(r.Capacity()), max(m.lastTurn(k)-taken, 0)
	if m.tellsLevel(d, i) {
		left = levelLeft(r, d, n, elapsed)
	}
	if k.booked > m.now { // no turn may rest on a level that other refunds have lowered
		left = least(left, rat(n))
	}
	if !m.planned { // more can only be from before the bucket was cut
		left = least(left, rat(2*r.Capacity()))
	}
	u.bucket = u.bucket.refunded(r, m.now, n, left, elapsed)
}

// tellsLevel reports whether d has the level that its charge left in rule i.
func (m *reference) tellsLevel(d weir.Decision, i int) bool {
	r := m.rules[i]
	return d.Level > 0 && int(d.RuleIndex) == i && d.Rule == r.Name && (len(m.rules) == 1 || d.Limit == r.Capacity())
}

// levelLeft returns the level that d's charge, of at least n units, left in a bucket.
// Level has it rounded up. ResetAfter has it exactly, if the charge was at r's rate.
func levelLeft(r weir.Rule, d weir.Decision, n, elapsed int64) *big.Rat {
	rate, life := rateOf(r), int64(d.ResetAfter)
	whole, exact := least(rat(d.Level), ceiling(rate)), mul(rat(life), rate)
	if less(sub(whole, rat(1)), exact) && !less(add(whole, rate), exact) {
		return least(exact, whole)
	}
	left := most(sub(whole, rat(1)), least(rat(n), whole))
	if !less(exact, whole) || life == 0 {
		return left
	}
	// The charge was at a faster rate, which may have held since. So what that refills
	// beyond r's rate is gone too.
	elapsed = min(elapsed, life)
	gone := upToStep(mul(left, big.NewRat(elapsed, life)), rate)
	return least(left, add(sub(left, gone), mul(rat(elapsed), rate)))
}
