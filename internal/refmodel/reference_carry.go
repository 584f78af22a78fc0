package refmodel

import "github.com/weir/weir"

// keeps reports whether to takes over any usage of the rule that it pairs with.
func keeps(from, to weir.Rule) bool {
	return to.Period >= from.Period || isBucket(from) && isBucket(to) || isConcurrency(to)
}

// countsAlike reports whether usage under from means the same under to.
func countsAlike(from, to weir.Rule) bool {
	return sameShape(from, to) || isBucket(from) && isBucket(to)
}

// isLowered reports whether to is a bucket that holds less than from, or has a lower rate.
func isLowered(from, to weir.Rule) bool {
	return isBucket(to) && (to.Capacity() < from.Capacity() || less(rateOf(to), rateOf(from)))
}

// setRules gives the limiter other rules.
func (m *reference) setRules(rules []weir.Rule) {
	origins := make([]origin, len(rules))
	for j, i := range pair(m.rules, rules, distance) {
		origins[j] = m.originOf(rules[j], i)
	}
	m.carryAll(rules, !m.planned, m.planned)
	m.rules, m.origins = rules, origins
}

// moveTo moves every key to a new limiter with other rules. Reservations stay behind.
// Planned says that the new limiter has plans.
func (m *reference) moveTo(rules []weir.Rule, planned bool) {
	for _, k := range m.keys {
		k.booked = 0
	}
	m.carryAll(rules, !m.planned && !planned, false)
	m.rules, m.origins, m.planned = rules, newOrigins(rules), planned
}

// carryAll makes every key's usage that of other rules. It may cut the buckets that they
// lower, and may leave each bucket at its rate until a call changes it.
func (m *reference) carryAll(rules []weir.Rule, mayCut, keepRates bool) {
	paired := pair(m.rules, rules, distance)
	for _, k := range m.keys {
		next := newUsage(rules)
		for j, i := range paired {
			if i < 0 || !keeps(m.rules[i], rules[j]) {
				continue
			}
			u, from, to := k.usage[i], m.rules[i], rules[j]
			used, cuts := RoundUp(u.used(from, m.now)), mayCut && isLowered(from, to)
			switch {
			case used == 0:
			case !countsAlike(from, to) && cuts:
				next[j].recharge(to, m.now, min(used, 2*to.Capacity()))
			case !countsAlike(from, to):
				next[j].recharge(to, m.now, used)
			case cuts:
				next[j].bucket = u.bucket.carried(to, m.now, m.lastTurn(k)).cut(rat(2*to.Capacity()), m.lastTurn(k))
			case isBucket(to) && !keepRates && u.bucket.rate.Cmp(rateOf(to)) != 0:
				next[j].bucket = u.bucket.carried(to, m.now, m.lastTurn(k))
			default:
				next[j] = u
			}
		}
		k.usage = next
	}
}

// recharge gives an unused rule n units, as if they had just been charged.
func (u *refUsage) recharge(r weir.Rule, now, n int64) {
	if isBucket(r) {
		u.bucket = bucketWith(least(rat(n), ceiling(rateOf(r))), rateOf(r), now)
	} else {
		u.counts.charge(r, now, n)
	}
}

// carried returns b at r's rate. If that is slower, the time until the last turn stands for
// fewer units than are reserved, but those still count, up to the capacity.
func (b bucket) carried(r weir.Rule, now, lastTurn int64) bucket {
	rate := rateOf(r)
	level := most(b.at(rate, now, lastTurn).level(now), least(b.level(now), rat(r.Capacity())))
	return bucketWith(least(level, ceiling(rate)), rate, now)
}
