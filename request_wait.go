package weir

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"
)

// This file is what one attempt of WaitAll does besides charging.

// placePatience is how long a request that has waited for a concurrency rule keeps its units
// while leaky buckets pace it. Were it to give them back at once, each waiter behind it would
// get them in turn, and do the same.
const placePatience = 100 * time.Millisecond

// wait has the call that is to join a queue, if there is one, wait there and be charged.
func (r *request) wait() {
	i := slices.IndexFunc(r.calls, func(c Call) bool { return c.Op == OpWait && !c.asked && !c.Shadow })
	if i < 0 || r.calls[i].Leave != 0 { // a queue would not heed it
		return
	}
	c := &r.calls[i]
	if c.pacer() != nil {
		r.awaitPace(c.ctx)
	} else if r.ask(c, OpWait); c.allows() && c.Decision.Concurrent && len(r.calls) > 1 {
		brief, cancel := context.WithTimeout(r.ctx, placePatience)
		defer cancel()
		if late := r.awaitPace(brief); late != nil && r.ctx.Err() == nil {
			late.Err = nil // it is denied, and is waited for without the units
		}
	}
	for i := range r.calls {
		if c := &r.calls[i]; r.patient && errors.Is(c.Err, ErrQueueFull) {
			c.Err = nil
		}
	}
}

// awaitPace waits for the calls that leaky buckets on Limiters have to pace, and charges the last.
// It returns the one whose wait has failed, if any.
//
// Turns in two buckets seldom come at one instant, so the request holds its place at the head
// of all the queues but the last. Every request goes through them in one order, so none waits
// for another that waits for it. The slowest come first, which lose least by being held.
func (r *request) awaitPace(ctx context.Context) (failed *Call) {
	var paced []*Call
	for i := range r.calls {
		if r.calls[i].pacer() != nil {
			paced = append(paced, &r.calls[i])
		}
	}
	slices.SortFunc(paced, func(a, b *Call) int {
		x, y := a.pacer(), b.pacer()
		return cmp.Or(cmp.Compare(x.pace, y.pace), cmp.Compare(x.salt, y.salt), cmp.Compare(a.Key, b.Key))
	})
	for i, c := range paced {
		l, _ := c.Backend.(*Limiter)
		holds := i < len(paced)-1
		w, d, err := l.queue(ctx, c.Key, l.tag(c.Key), c.N, holds)
		switch {
		case err != nil:
			c.Decision, c.Err = waitFailed(d, err)
			c.asked = true
			return c
		case holds:
			c.holder = w
		default:
			c.Decision, c.asked = d, true
			l.noteWaited(c)
		}
	}
	return nil
}

// pacer returns the Limiter that c has reached, if a leaky bucket there has to pace it.
func (c *Call) pacer() *Limiter {
	if l, ok := c.Backend.(*Limiter); ok && c.Paced && !c.asked && !c.Shadow && c.N > 0 && c.Leave == 0 && l.ruleSet.Load().leaky {
		return l
	}
	return nil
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
	err := checkWaitable(r.ctx, d)
	for i := 0; i < len(r.calls) && err == nil; i++ {
		if r.calls[i].missesDeadline() {
			err = context.DeadlineExceeded
		}
	}
	if err != nil {
		r.refuse(d, err)
		return
	}
	for i := range r.calls {
		r.calls[i].Retry = true
	}
}

// missesDeadline reports whether c has been denied for longer than its own Deadline allows. Nobody
// knows when the units of a concurrency rule will come free, so any time that is left may do for those.
func (c *Call) missesDeadline() bool {
	d := &c.Decision
	if c.Deadline.IsZero() || c.Shadow || c.hasFailed() || d.Allowed {
		return false
	}
	left := time.Until(c.Deadline)
	return left <= 0 || d.RetryAfter > left && (!d.Concurrent || d.Reason == ReasonBlocked)
}

// refuse ends a wait, whose last denial is d.
func (r *request) refuse(d Decision, why error) {
	c := &r.calls[d.Claim]
	c.Decision, c.Err = waitFailed(d, why)
}
