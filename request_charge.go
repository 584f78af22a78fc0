package weir

import (
	"math"
	"slices"
)

// This file charges every claim of a request or none, once all have reached their stores.

// maxAttempts bounds the work for limiters whose clocks stay on either side of a window's edge.
const maxAttempts = 8

// charge answers a request that takes.
func (r *request) charge() {
	if r.waiting && r.ctx.Err() != nil {
		r.skipRest()
		r.refuse(r.denial, r.ctx.Err())
		return
	}
	if c := &r.calls[0]; len(r.calls) == 1 && !r.waiting && !c.asked && !c.Shadow { // there is nothing to agree with
		r.ask(c, OpTake)
		c.Passed = c.allows()
		return
	}
	if r.chargeFast() {
		return
	}
	r.sum()
	if r.waiting {
		defer r.letGo()
		r.wait()
	}
	passed := r.chargeAll()
	// Charges that lie close to an edge are made again once it has passed, so that a refund
	// can tell their window.
	for attempt := 1; passed && attempt < maxAttempts && r.isInDoubt(); attempt++ {
		r.undo()
		for i := range r.calls {
			r.calls[i].asked = r.calls[i].summedIn != nil
		}
		passed = r.chargeAll()
	}
	if !passed {
		r.undo()
	}
	for i := range r.calls {
		c := &r.calls[i]
		if first := c.summedIn; first != nil {
			c.N, c.Leave = first.N, first.Leave // which are what its Decision answers
			c.Decision, c.Err, c.Skipped, c.rescued = first.Decision, first.Err, first.Skipped, first.rescued
		}
		c.Passed = passed && c.allows()
	}
	if !passed && r.waiting {
		r.retryOrRefuse()
	}
}

// chargeFast reports whether takeAllFast has charged the request.
func (r *request) chargeFast() bool {
	if len(r.calls) < 2 || r.waiting {
		return false
	}
	for i := range r.calls {
		c := &r.calls[i]
		if c.answered {
			return false
		}
		r.claims, r.each = append(r.claims, c.Claim), append(r.each, Decision{})
	}
	if !takeAllFast(new(Decision), r.each, r.claims) {
		return false
	}
	for i := range r.calls {
		c := &r.calls[i]
		c.Decision, c.Passed, c.asked = r.each[i], true, true
		c.setHeld(true)
	}
	return true
}

// sum makes one call stand for all that have its store and key.
func (r *request) sum() {
	for i := range r.calls {
		c := &r.calls[i]
		for j := 0; j < i && !c.asked; j++ {
			switch first := &r.calls[j]; {
			case first.asked || first.Key != c.Key:
			case first.Shadow == c.Shadow && sameBackend(first.Backend, c.Backend):
				first.N, first.Leave, first.Op = addCosts(first.N, c.N), max(first.Leave, c.Leave), max(first.Op, c.Op)
				c.summedIn, c.asked = first, true
			case limiterOf(c.Backend) != nil && sameTable(first.Backend, c.Backend):
				c.Paced = false // the first would leave it no turn
			}
		}
	}
}

// addCosts sums without overflow, and without hiding a negative cost.
func addCosts(a, b int64) int64 {
	if a < 0 || b < 0 {
		return -1
	}
	return a + min(b, math.MaxInt64-a)
}

// hasFailed reports whether c has no answer.
func (c *Call) hasFailed() bool { return c.Err != nil && !c.rescued }

func (c *Call) allows() bool { return !c.hasFailed() && c.Decision.Allowed }

// chargeAll reports whether the request passes. If not, the caller must undo it.
//
// Limiters are checked before any other store is asked, and are charged last. After a denial
// the rest are still asked, to find the longest wait.
func (r *request) chargeAll() bool {
	passed := true
	for i := range r.calls {
		c := &r.calls[i]
		if c.answered && c.Err != nil {
			r.rescue(c, OpTake)
		}
		if c.asked && c.summedIn == nil && !c.Shadow {
			if c.hasFailed() {
				r.skipRest()
				return false
			}
			passed = passed && c.Decision.Allowed
		}
	}
	for i := range r.calls {
		c := &r.calls[i]
		if l, ok := c.Backend.(*Limiter); ok && !c.asked && !c.Shadow && len(r.calls) > 1 {
			l.decideCall(c, check)
			passed = passed && c.Decision.Allowed
		}
	}
	for i := range r.calls {
		c := &r.calls[i]
		if _, local := c.Backend.(*Limiter); local || c.asked || c.Shadow {
			continue
		}
		r.ask(c, takeIf(passed))
		if passed && slices.ContainsFunc(r.group, (*Call).hasFailed) {
			r.skipRest()
			return false
		}
		passed = passed && !slices.ContainsFunc(r.group, func(c *Call) bool { return !c.allows() })
	}
	for i := range r.calls {
		if c := &r.calls[i]; passed && !c.asked && !c.Shadow {
			r.ask(c, OpTake)
			passed = c.Decision.Allowed
		}
	}
	for i := range r.calls {
		if c := &r.calls[i]; !c.asked && c.Shadow {
			c.Paced = false
			r.ask(c, takeIf(passed))
		}
	}
	return passed
}

func takeIf(passed bool) Op {
	if passed {
		return OpTake
	}
	return OpPeek
}

// skipRest answers the calls that have not been asked, in a request that has failed.
func (r *request) skipRest() {
	for i := range r.calls {
		if c := &r.calls[i]; !c.asked {
			c.Decision, c.Skipped, c.asked = Decision{Allowed: true}, true, true
		}
	}
}

// undo gives back what the calls have been charged.
func (r *request) undo() {
	for i := range r.calls {
		c := &r.calls[i]
		switch l, _ := c.charged.Backend.(*Limiter); {
		case !c.held || c.charged.N == 0:
		case c.under != nil:
			l.undoAfter(c.booked, l.tag(c.charged.Key), c.under, allRules, c.charged.N, c.taken.UnixNano)
		default:
			giveBack(c.ctx, c.charged.Backend, c.charged.Key, c.taken, c.charged.N)
		}
		c.held = false
	}
}

// isInDoubt reports whether the calls have all been charged to Limiters, and a refund by their
// combined Decision could not tell which window one of them was charged to.
func (r *request) isInDoubt() (doubt bool) {
	if len(r.calls) == 1 || slices.ContainsFunc(r.calls, func(c Call) bool { return c.under == nil && c.summedIn == nil }) {
		return false
	}
	d := r.combined()
	for i := range r.calls {
		c := &r.calls[i]
		for j := range c.under {
			doubt = doubt || c.N > 0 && c.under[j].isInDoubt(&d)
		}
	}
	return doubt
}

// combined returns the Decision of the request so far, without the calls that have failed or
// cannot hold it back.
func (r *request) combined() Decision {
	var best joint
	for i := range r.calls {
		c := &r.calls[i]
		if c.summedIn != nil {
			c = c.summedIn
		}
		d := c.Decision
		if c.hasFailed() || c.Shadow && !d.Allowed {
			d.Allowed = true
		}
		best.add(i, &d, nil)
	}
	return best.decision()
}
