package weir

import "time"

// This file is about rules whose limit is 0 or Unlimited. The arithmetic never sees those numbers,
// but the ones that standIn gives. The kernel passes only costs that both the rule and its stand-in
// hold, and the general path decides the rest by the rule's own capacity.
//
// Windows and logs count in the same words under any limit. Buckets differ:
//
//   - One of 0 has no rate. So its keys name theirs, as they do under plans, and go on refilling at it.
//   - An unlimited one looks unused to its callers, and they do not write to it. So a key keeps the
//     level that it has from other plans.

// standIn returns the valid rule whose arithmetic a meter for r uses. For most rules that is r.
func (r Rule) standIn() Rule {
	switch {
	case r.hasRate():
	case r.Algorithm.isBucket():
		// This rate is only for units that have no other. A slower one could count too few of them.
		r.Limit, r.Period, r.Burst = 1, min(r.Period, time.Hour), 1
	case r.Limit == Unlimited:
		r.Limit = maxCount(r.Period)
	}
	return r
}

// canHold reports whether some wait could let a cost of n pass.
func (m *meter) canHold(n int64) bool { return n >= 0 && n <= m.capacity && m.capacity != 0 }

// canHoldAll reports whether every meter can hold a cost of n.
func canHoldAll(meters []meter, n int64) bool {
	for i := range meters {
		if !meters[i].canHold(n) {
			return false
		}
	}
	return true
}

// maxFastCost returns the greatest cost that the kernel may try.
func (m *meter) maxFastCost() int64 {
	if m.kind == kindBucket && !m.rule.hasRate() {
		return 0
	}
	return m.capacity - m.check.beyond
}

// refillsAtOnce reports whether m is an unlimited bucket.
func (m *meter) refillsAtOnce() bool { return m.capacity == Unlimited && m.kind == kindBucket }

// keepsNothing reports whether m is an unlimited bucket, and there is no plan to keep usage for.
func (m *meter) keepsNothing() bool { return m.refillsAtOnce() && !m.planned }

// keepsOrder reports whether a caller with these meters has to queue behind its key's waiters.
func keepsOrder(meters []meter) bool {
	for i := range meters {
		if m := &meters[i]; (m.kind == kindBucket || m.window.concurrent) && m.capacity != Unlimited {
			return true
		}
	}
	return false
}

// settledShut is meter.settled for a bucket whose limit has become 0 since the charge.
func (m *meter) settledShut(s state, taken *Decision, delta, t, booked int64) state {
	if delta > 0 {
		if taken.Limit > 0 { // which is the only capacity that is known
			delta = min(delta, addCosts(taken.Limit, taken.Limit))
		}
		return m.charge(s, spend{n: delta, t: t, turn: t, booked: booked})
	}
	charged, _, ok := m.find(taken)
	if !ok {
		return s
	}
	g := m.bucketOf(s)
	return m.refundBucket(s, t, credit{n: -delta, rate: &g, left: g.cost(-delta), elapsed: m.base + booked - charged})
}
