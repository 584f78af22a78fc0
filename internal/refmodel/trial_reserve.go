package refmodel

import (
	"slices"
	"time"

	"github.com/weir/weir"
)

// A pending is one reservation in the model and on both paths, and the plan that made it.
type pending struct {
	model *refReservation
	real  [2]weir.Reservation
	plan  int
}

// reserveStep makes or cancels a few reservations on one key.
func (tr *trial) reserveStep() {
	key := tr.key()
	if most := tr.model.rules[0].Capacity(); tr.pick(20) == 0 {
		// The last of these builds on only some of the units before it.
		for _, n := range []int64{most, most, 1} {
			tr.reserve(key, n, weir.Never)
		}
		if n := len(tr.pending); n > 1 {
			tr.cancel(n - 2)
		}
	}
	if tr.pick(12) == 0 {
		tr.lateCancelStep(key)
	}
	for range tr.pick(4) {
		if n := len(tr.pending); n > 0 && tr.pick(3) == 0 {
			tr.cancel(n - 1 - tr.pick(min(n, 3)))
		} else {
			tr.reserve(key, tr.cost(), oneOf(tr, weir.Never, weir.Never, weir.Never, tr.model.rules[0].Period, 0, -1))
		}
	}
}

// lateCancelStep lets the rules, the plan or the usage change before it cancels a reservation.
func (tr *trial) lateCancelStep(key string) {
	tr.take(key, tr.model.peek(key, 0).Remaining)
	tr.reserve(key, tr.cost(), weir.Never)
	if tr.usePlan(tr.pick(len(tr.plans))); tr.on == 0 && tr.pick(2) == 0 {
		tr.setRules()
	}
	tr.take(key, 1)
	tr.settle(key)
	if n := len(tr.pending); n > 0 {
		tr.cancel(n - 1)
	}
}

func (tr *trial) reserve(key string, n int64, maxDelay time.Duration) {
	tr.note("reserve %q %d within %d", key, n, maxDelay)
	before := slices.Clone(tr.model.key(key).usage)
	p, delay := &pending{model: tr.model.reserve(key, n, maxDelay), plan: tr.on}, weir.Never
	if p.model != nil {
		delay = time.Duration(p.model.turn - tr.model.now)
		tr.pending = append(tr.pending, p)
	}
	for i, l := range tr.limiters {
		p.real[i] = l.Reserve(key, n, maxDelay)
		if r := &p.real[i]; r.Delay() != delay || r.OK() != (p.model != nil) {
			tr.t.Fatalf("limiter %d: got a delay of %d, want %d\nafter %q", i, r.Delay(), delay, tr.history)
		}
	}
	tr.count("queued", p.model != nil && delay > 0)
	tr.countRateEvents(key, before, p.model != nil && n > 0)
}

func (tr *trial) cancel(i int) {
	p := tr.pending[i]
	tr.pending = slices.Delete(tr.pending, i, i+1)
	tr.note("cancel %d of %q for %d", p.model.n, p.model.key, p.model.turn-tr.model.now)
	m := tr.model.under(tr.plans[p.plan].rules())
	k := m.key(p.model.key)
	before := k.usage[0].used(m.rules[0], m.now)
	isLast := m.cancel(p.model)
	c, held := p.model.charges[m.origins[0].lineage]
	tr.count("cancelled under other rules", isLast && !held)
	tr.count("cancelled at another rate", isLast && held && before.Sign() > 0 && k.usage[0].bucket.rate.Cmp(c.to.rate) != 0)
	back := sub(before, k.usage[0].used(m.rules[0], m.now))
	tr.count("cancelled", isLast && back.Sign() > 0)
	tr.count("cancelled with its gap", less(rat(p.model.n), back))
	tr.count("cancelled in part", !isLast && back.Sign() > 0)
	tr.count("cancelled in part under several rules", !isLast && back.Sign() > 0 && len(m.rules) > 1)
	for i := range p.real {
		p.real[i].Cancel()
		p.real[i].Cancel()
	}
	tr.forgetEmptied()
	tr.usage(p.model.key)
}

// forgetEmptied resets each key whose buckets are empty before its last turn, as refunds
// and new rules can leave one. Any rebuild may drop such a key, and the turn with it.
func (tr *trial) forgetEmptied() {
	for key, k := range tr.model.keys {
		if k.booked >= tr.model.now && !tr.model.inUse(k) {
			tr.reset(key)
		}
	}
}
