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
	for range tr.pick(4) {
		if n := len(tr.pending); n > 0 && tr.pick(3) == 0 {
			tr.cancel(n - 1 - tr.pick(min(n, 3)))
		} else {
			tr.reserve(key, tr.cost(), oneOf(tr, weir.Never, weir.Never, weir.Never, tr.model.rules[0].Period, 0, -1))
		}
	}
}

// releaseStep holds units over the edge of a window, or of two, and then releases them.
func (tr *trial) releaseStep() {
	key := tr.key()
	tr.take(key, tr.cost())
	for range 1 + tr.pick(2) {
		tr.advance(toEdge(tr.model.rules[0], tr.model.now))
		tr.take(key, int64(tr.pick(2)))
	}
	tr.settle(key)
	tr.take(key, 0)
}

func (tr *trial) reserve(key string, n int64, maxDelay time.Duration) {
	tr.note("reserve %q %d within %d", key, n, maxDelay)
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
	if p.model != nil && delay > 0 {
		tr.seen["queued"]++
	}
}

func (tr *trial) cancel(i int) {
	p, m := tr.pending[i], *tr.model
	tr.pending = slices.Delete(tr.pending, i, i+1)
	tr.note("cancel %+v", *p.model)
	if len(tr.plans) > 0 {
		m.rules = tr.plans[p.plan].rules
	}
	u := m.key(p.model.key).usage[0]
	before := u.used(m.rules[0], m.now)
	builtOn := m.cancel(p.model)
	switch same := before.Cmp(u.used(m.rules[0], m.now)) == 0; {
	case !same && builtOn:
		tr.seen["cancelled in part"]++
	case !same:
		tr.seen["cancelled"]++
	}
	for i := range p.real {
		p.real[i].Cancel()
		p.real[i].Cancel()
	}
	tr.forgetEmptied()
	if len(m.rules) == 1 { // more rules take long, and the next reservation will tell
		tr.usage(p.model.key)
	}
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
