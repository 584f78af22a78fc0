package weir

import (
	"cmp"
	"errors"
	"slices"
)

// This file is what one attempt of WaitAll does besides charging.

// wait has the call that is to join a queue, if there is one, wait there and be charged.
//
// Turns in two leaky buckets seldom come at one instant. So a request with several on Limiters
// waits in each queue, and holds its place at the head of all but the last. Every request goes
// through them in one order, so none waits for another that waits for it. The slowest come
// first, which lose least by being held.
func (r *request) wait() {
	i := slices.IndexFunc(r.calls, func(c Call) bool { return c.Op == OpWait && !c.asked && !c.Shadow })
	if i < 0 || r.calls[i].Leave != 0 { // a queue would not heed it
		return
	}
	queued := []*Call{&r.calls[i]}
	if queued[0].pacer() != nil {
		for j := range r.calls {
			if j != i && r.calls[j].pacer() != nil {
				queued = append(queued, &r.calls[j])
			}
		}
		slices.SortFunc(queued, func(a, b *Call) int {
			x, y := a.pacer(), b.pacer()
			return cmp.Or(cmp.Compare(x.pace, y.pace), cmp.Compare(x.salt, y.salt), cmp.Compare(a.Key, b.Key))
		})
	}
	for k, c := range queued {
		if k == len(queued)-1 {
			c.Op = OpWait
			r.ask(c, OpWait)
		} else {
			c.Op = OpTake
			c.hold()
		}
		if r.patient && errors.Is(c.Err, ErrQueueFull) {
			c.Err = nil
		}
		if c.asked && !c.allows() {
			return
		}
	}
}

// pacer returns the Limiter that c has reached, if a leaky bucket there has to pace it.
func (c *Call) pacer() *Limiter {
	if l, ok := c.Backend.(*Limiter); ok && c.Paced && !c.asked && !c.Shadow && c.N > 0 && c.Leave == 0 && l.ruleSet.Load().leaky {
		return l
	}
	return nil
}

// hold waits until c is at the head of its Limiter's queue and its turn has come.
func (c *Call) hold() {
	l, _ := c.Backend.(*Limiter)
	w, d, err := l.queue(c.ctx, c.Key, l.tag(c.Key), c.N, true)
	if c.holder = w; err != nil {
		c.Decision, c.Err = waitFailed(d, err)
		c.asked = true
	}
}

func (r *request) letGo() {
	for i := range r.calls {
		if w := r.calls[i].holder; w != nil {
			w.letGo()
		}
	}
}

// retryOrRefuse tells the wrappers of a waiting request that has not passed whether that is final.
func (r *request) retryOrRefuse() {
	d := r.combined()
	if d.Allowed { // so it has failed
		return
	}
	if err := checkWaitable(r.ctx, d); err != nil {
		r.refuse(d, err)
		return
	}
	for i := range r.calls {
		r.calls[i].Retry = true
	}
}

// refuse ends a wait, whose last denial is d.
func (r *request) refuse(d Decision, why error) {
	c := &r.calls[d.Claim]
	c.Decision, c.Err = waitFailed(d, why)
}
