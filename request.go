package weir

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/weir/weir/internal/callctx"
)

// This file is the one path from a caller to its stores. A request is the calls that belong
// together, one for each claim. Each call goes down through its own wrappers. Once all have
// reached their stores they are decided together, and then each wrapper sees its call's answer.

// A request is calls that are decided together. They are all OpSettle, all OpRenew, or all
// OpTake apart from at most one OpWait. Any other call is alone.
type request struct {
	ctx     context.Context
	calls   []Call
	arrived bool // every call has reached its store, or been answered on the way
	attempt

	// Room that is reused, so that a request allocates nothing.
	group  []*Call
	claims []Claim
	each   []Decision
}

// progress is how far a call has got.
type progress struct {
	request *request
	index   int
	ctx     context.Context

	answered bool    // by an interceptor
	asked    bool    // its store has been
	rescued  bool    // its Fallback has answered
	held     bool    // its store has been charged
	holder   *waiter // keeps its turn in a Limiter's queue
	summedIn *Call   // an earlier call on the same store and key, which stands for both

	// What its store was asked and answered, if it is held.
	charged Claim
	taken   Decision
	// For undoing a charge to a Limiter: the rules that it was made under, and the time of the
	// key's last reservation before it.
	under  []meter
	booked int64
}

// setHeld notes whether c's store has just been charged. Wrappers may yet change the call.
func (c *Call) setHeld(held bool) { c.held, c.charged, c.taken = held, c.Claim, c.Decision }

var requests = sync.Pool{New: func() any { return new(request) }}

func newRequest(ctx context.Context) *request {
	r, _ := requests.Get().(*request)
	r.ctx = ctx
	return r
}

// free makes r ready for another use. It keeps no key, backend or context.
func (r *request) free() {
	clear(r.calls)
	clear(r.claims)
	*r = request{calls: r.calls[:0], group: r.group[:0], claims: r.claims[:0], each: r.each[:0]}
	requests.Put(r)
}

// add adds a copy of c, which must be new.
func (r *request) add(c *Call) {
	c.request, c.index, c.ctx = r, len(r.calls), r.ctx
	r.calls = append(r.calls, *c)
}

// run answers every call. None stays charged if a wrapper panics, or leaves a call with a
// denial or an error, since the caller then has nothing to settle.
func (r *request) run() {
	passed := false
	defer func() {
		if !passed {
			r.undo()
		}
	}()
	r.descend(0)
	for i := range r.calls {
		if c := &r.calls[i]; c.Err != nil || !c.Decision.Allowed {
			return
		}
	}
	passed = true
}

// descend gives the first call from position i on that has not reached its store to its next
// wrapper, whose call of Next leads back here. When there is none, it asks the stores.
func (r *request) descend(i int) {
	for ; i < len(r.calls); i++ {
		c := &r.calls[i]
		if w := wrapperOf(c.Backend); w != nil {
			c.Backend = w.inner
			if w.intercept(c.ctx, c); r.arrived {
				return
			}
			c.answered, c.asked = true, true
		}
	}
	r.arrived = true
	if op := r.calls[0].Op; op == OpTake || op == OpWait {
		r.charge()
		return
	}
	for i := range r.calls {
		if c := &r.calls[i]; !c.asked {
			r.ask(c, c.Op)
		}
	}
}

// ask has the store of c do op, together with the calls not yet asked that can share in that.
// A call that fails turns to its Fallback.
func (r *request) ask(c *Call, op Op) {
	if l, ok := c.Backend.(*Limiter); ok {
		c.asked = true
		l.do(c, op)
		return
	}
	store, _ := c.Backend.(Store)
	if store == nil || !store.Shares(c.Backend) || op != OpTake && op != OpPeek && op != OpSettle && op != OpRenew {
		store = nil
	}
	r.group = append(r.group[:0], c)
	for i := c.index + 1; store != nil && i < len(r.calls); i++ {
		if o := &r.calls[i]; !o.asked && !o.Shadow && !c.Shadow && o.Op == c.Op && store.Shares(o.Backend) {
			r.group = append(r.group, o)
		}
	}
	err := r.send(store, op)
	allowed := err == nil && !slices.ContainsFunc(r.group, func(c *Call) bool { return !c.Decision.Allowed })
	failsAll := !slices.ContainsFunc(r.group, func(c *Call) bool { return c.Err != nil })
	for _, c := range r.group {
		if c.asked = true; failsAll {
			c.Err = err
		}
		c.setHeld(allowed && (op == OpTake || op == OpWait))
	}
	for _, c := range r.group {
		if err != nil && r.rescue(c, op) && op == OpTake && !c.Decision.Allowed {
			op = OpPeek
		}
	}
}

// send does op for the calls of r.group, on a store or else on the one call's plain backend.
func (r *request) send(store Store, op Op) error {
	first := r.group[0]
	ctx, was, timeout := first.ctx, first.Op, Never
	for _, c := range r.group {
		if c.Op = op; c.Timeout > 0 && op != OpWait {
			timeout = min(timeout, c.Timeout)
		}
	}
	defer func() {
		for _, c := range r.group {
			c.Op = was
		}
	}()
	if timeout != Never {
		bounded := callctx.WithTimeout(ctx, timeout)
		defer bounded.Cancel()
		ctx = bounded
	}
	if store != nil {
		return store.Do(ctx, r.group)
	}
	return doPlainly(ctx, first)
}

// rescue has the Fallback of a failed call do op, and reports whether it has.
func (r *request) rescue(c *Call, op Op) bool {
	if c.Fallback == nil || op > OpReserve || op == OpWait || callctx.Ended(r.ctx) != nil || errors.Is(c.Err, errors.ErrUnsupported) {
		return false
	}
	was := c.Op
	c.Backend, c.Op = c.Fallback, op
	if share, ok := c.Fallback.(interface{ ShareOf(int64) int64 }); ok {
		c.Leave = share.ShareOf(c.Leave)
	}
	if c.rescued = doPlainly(r.ctx, c) == nil; c.rescued {
		c.setHeld(op == OpTake && c.Decision.Allowed)
	}
	c.Op = was
	return c.rescued
}

// outcome combines the answers to a request that takes, and copies each claim's to each. A
// denial stands even if another claim has failed.
func (r *request) outcome(each []Decision) (Decision, error) {
	var best joint
	var failure, refused error
	for i := range r.calls {
		c := &r.calls[i]
		d := c.Decision
		if refusal := waitErrorIn(c.Err); refusal != nil {
			if d = refusal.Decision; refused == nil {
				refusal.Decision.Claim, refused = uint8(i), c.Err
			}
		} else if c.Err != nil {
			d, failure = Decision{Allowed: true}, cmp.Or(failure, c.Err)
		}
		best.add(i, &d, each)
	}
	switch {
	case refused != nil:
		return waitErrorIn(refused).Decision, refused
	case failure != nil && best.best.Allowed:
		return Decision{}, failure
	case len(r.calls) == 1:
		return best.best, nil
	}
	return best.decision(), nil
}

// waitErrorIn returns the WaitError that err is or wraps, or nil.
func waitErrorIn(err error) *WaitError {
	if err == nil {
		return nil
	}
	var refusal *WaitError
	errors.As(err, &refusal)
	return refusal
}
