package refmodel

import (
	"math"
	"math/big"

	"github.com/weir/weir"
)

// lateRefundStep lets an edge or two pass, or the rules change, between a charge and its
// correction, with other charges and perhaps a reservation in between.
func (tr *trial) lateRefundStep() {
	key := tr.key()
	taken := tr.take(key, max(tr.cost(), 1))
	for range 1 + tr.pick(2) {
		r := oneOf(tr, tr.model.rules...)
		tr.advance(oneOf(tr, toEdge(r, tr.model.now), r.Period/100, 0))
		if tr.on == 0 && tr.pick(3) == 0 {
			tr.setRules()
			tr.advance(oneOf(tr, 0, 1, r.Period/100))
		}
		tr.take(key, tr.cost())
	}
	if tr.kind == onlyBuckets && tr.pick(2) == 0 {
		tr.reserve(key, tr.cost(), weir.Never)
	}
	tr.settleCall(key, taken)
	tr.usage(key)
}

// settle corrects one of key's last calls.
func (tr *trial) settle(key string) {
	if past := tr.taken[key]; len(past) > 0 {
		tr.settleCall(key, past[len(past)-1-tr.pick(min(len(past), 6))])
	}
}

func (tr *trial) settleCall(key string, taken weir.Decision) {
	if tr.pick(5) == 0 { // as a program keeps it that stores only the least
		taken = weir.Decision{Allowed: taken.Allowed, UnixNano: taken.UnixNano}
	}
	delta := oneOf(tr, -1, -1, -1, -tr.cost(), -tr.cost(), tr.cost(), math.MaxInt64, -1<<62)
	tr.note("settle %q by %d for %+v", key, delta, taken)
	m := tr.model
	r, u := m.rules[0], &m.key(key).usage[0]
	before := u.used(r, m.now)
	m.settle(key, taken, delta)
	for _, l := range tr.limiters {
		l.Settle(key, taken, delta)
	}
	tr.count("count at its ceiling", !isBucket(r) && u.counts[entryOf(r, m.now)] == countCeiling(r))
	if taken.Allowed && delta < 0 && before.Sign() > 0 {
		tr.countRefundEvents(key, taken, -delta, sub(before, u.used(r, m.now)))
	}
	tr.forgetEmptied()
}

// countRefundEvents counts what became of a refund of n units, of which the first rule
// gave so many back.
func (tr *trial) countRefundEvents(key string, taken weir.Decision, n int64, back *big.Rat) {
	m, k := tr.model, tr.model.key(key)
	r, gave := m.rules[0], back.Sign() > 0
	at, charged := m.origins[0].chargedAt(taken)
	tr.count("refund from before the rule", !charged)
	tr.count("refunded to carried units", gave && at != taken.UnixNano)

	bounded := isBucket(r) && gave && less(back, rat(n)) && k.usage[0].used(r, m.now).Sign() > 0
	tr.count("refund bounded by its level", bounded && taken.Level > 0 && taken.RuleIndex == 0)
	tr.count("refund bounded by the capacity", bounded && taken.Level == 0)
	tr.count("refund before a turn", isBucket(r) && gave && k.booked > m.now)
	tr.count("refund withheld for a turn", isBucket(r) && charged && !gave && at == m.now && k.booked > m.now)

	age := windowOf(r, m.now) - windowOf(r, taken.UnixNano)
	tr.count("refunded across an edge", r.Algorithm == weir.AlgorithmSlidingWindow && age == 1 && gave)
	tr.count("released across an edge", isConcurrency(r) && age == 1 && gave)
	tr.count("released too late", isConcurrency(r) && age > 1)
}
