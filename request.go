package weir

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/internal/callctx"
	"github.com/weir/weir/internal/replay"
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
	asked    bool    // it has an answer from its store, or needs none
	rescued  bool    // its Fallback has answered
	held     bool    // its store has been charged
	holder   *waiter // keeps its turn in a Limiter's queue
	summedIn *Call   // an earlier call on the same store and key, which stands for both

	// If its store has been charged, these are what that store was asked, and its answer.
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
	isStoresOp := op == OpTake || op == OpPeek || op == OpSettle || op == OpRenew
	if store == nil || !isStoresOp || !store.Shares(c.Backend) {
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
	isFallbacksOp := op == OpTake || op == OpPeek || op == OpUsage || op == OpReserve
	if c.Fallback == nil || !isFallbacksOp || callctx.Ended(r.ctx) != nil || errors.Is(c.Err, errors.ErrUnsupported) {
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

// What follows charges every claim of a request or none, once all have reached their stores.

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

// chargeFast charges the request at once if its calls have all reached Limiters, and clearly
// pass. It reports whether it has.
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

// The rest does one call on a store that takes them one at a time: a Limiter, or any other
// Backend. For the latter it holds all that stands in for a missing method.

// do answers c as if its Op were op.
func (l *Limiter) do(c *Call, op Op) {
	switch op {
	case OpTake:
		needsTurn := c.Paced && l.ruleSet.Load().needsTurns()
		if len(c.request.calls) == 1 && c.Leave == 0 && !needsTurn {
			c.Decision = l.Take(c.Key, c.N)
			c.setHeld(c.Decision.Allowed)
		} else {
			l.decideCall(c, take)
		}
	case OpPeek:
		l.decideCall(c, peek)
	case OpRenew:
		c.Err = l.renew(c.Key, &c.Decision, c.N)
	case OpWait:
		if c.Decision, c.Err = l.WaitContext(c.ctx, c.Key, c.N); c.Err == nil {
			l.noteWaited(c)
		}
	default:
		c.Err = doPlainly(c.ctx, c)
	}
}

// noteWaited records that c has been charged at the end of a wait.
func (l *Limiter) noteWaited(c *Call) {
	c.under, c.booked = l.meters(), minTime
	c.setHeld(true)
}

// decideCall decides c on the general path.
func (l *Limiter) decideCall(c *Call, want intent) {
	tx := l.txn(c.Key)
	tx.leave, tx.paced, tx.holder = c.Leave, c.Paced, c.holder
	if c.Decision = tx.decide(c.N, want); want == take {
		c.under, c.booked = tx.meters, tx.bookedUntil()
		c.setHeld(c.Decision.Allowed)
	}
}

// doPlainly answers c by the methods of its Backend.
func doPlainly(ctx context.Context, c *Call) (err error) {
	switch b := c.Backend; c.Op {
	case OpTake:
		c.Decision, err = takePlainly(ctx, c)
	case OpPeek:
		c.Decision, err = peekPlainly(ctx, b, c.Key, addCosts(c.N, c.Leave))
	case OpWait:
		if waiter, ok := b.(Waiter); ok {
			c.Decision, err = waiter.WaitContext(ctx, c.Key, c.N)
		} else {
			c.Decision, err = takePlainly(ctx, c)
		}
	case OpUsage:
		reader, ok := b.(interface {
			UsageContext(context.Context, string) ([]Decision, error)
		})
		if !ok {
			return unsupported(b, "UsageContext")
		}
		c.Usage, err = reader.UsageContext(ctx, c.Key)
	case OpReserve:
		reserver, ok := b.(interface {
			ReserveContext(context.Context, string, int64, time.Duration) (*Reservation, error)
		})
		if !ok {
			return unsupported(b, "ReserveContext")
		}
		c.Reservation, err = reserver.ReserveContext(ctx, c.Key, c.N, c.Duration)
	case OpSettle:
		err = b.SettleContext(ctx, c.Key, c.Decision, c.N)
	case OpRenew:
		err = renewPlainly(ctx, c)
	case OpBlock:
		err = b.BlockContext(ctx, c.Key, c.Duration)
	case OpReset:
		err = b.ResetContext(ctx, c.Key)
	}
	return err
}

// takePlainly is TakeContext with c's Paced and Leave.
func takePlainly(ctx context.Context, c *Call) (Decision, error) {
	b := c.Backend
	if c.Paced && c.N > 0 {
		// Only a Waiter's own queue is sure to pace the call.
		waiter, hasQueue := b.(Waiter)
		needsQueue := hasQueue && c.Leave == 0 && c.request.waiting && slices.ContainsFunc(b.Rules(), Rule.needsTurns)
		switch {
		case !needsQueue:
		case !c.request.hasQueued():
			// Deny the call, which sends its caller to that queue. A fallback's denial would not.
			d, err := peekPlainly(ctx, b, c.Key, 0)
			if d.Allowed {
				d.Allowed, d.Reason, d.Fallback = false, ReasonLimited, false
			}
			return d, err
		case c.Timeout == 0 && b.Rules()[0].Algorithm != AlgorithmConcurrency:
			return waiter.WaitContext(ctx, c.Key, c.N)
		}
		ctx = callctx.Paced(ctx)
	}
	if c.Leave == 0 {
		return b.TakeContext(ctx, c.Key, c.N)
	}
	if d, err := peekPlainly(ctx, b, c.Key, addCosts(c.N, c.Leave)); err != nil || !d.Allowed || d.Reason != ReasonNone {
		return d, err // with a Reason, it is a denial that shadow mode lets through
	}
	d, err := b.TakeContext(ctx, c.Key, c.N)
	isCharged := err == nil && d.Allowed && d.Reason == ReasonNone
	if isCharged && d.Remaining < c.Leave && d.Limit != Unlimited {
		giveBack(ctx, b, c.Key, d, c.N) // another call has come between the peek and the take
		d.Allowed, d.Reason, d.Level, d.RetryAfter = false, ReasonLimited, 0, min(d.ResetAfter, retryHint)
	}
	return d, err
}

// hasQueued reports whether one of the request's calls has waited in a queue.
func (r *request) hasQueued() bool {
	return slices.ContainsFunc(r.calls, func(c Call) bool { return c.Op == OpWait })
}

// peekPlainly decides without charging. Without a Peeker it relies on two things: a cost of 0
// writes nothing, and a denial charges nothing. It then cannot predict a full table.
func peekPlainly(ctx context.Context, b Backend, key string, n int64) (Decision, error) {
	if peeker, ok := b.(Peeker); ok {
		return peeker.PeekContext(ctx, key, n)
	}
	d, err := b.TakeContext(ctx, key, 0)
	if err != nil || n == 0 || d.Allowed && n > 0 && n <= d.Remaining {
		return d, err
	}
	if d, err = b.TakeContext(ctx, key, n); err == nil && d.Allowed && d.Reason == ReasonNone {
		giveBack(ctx, b, key, d, n) // units came free between the two calls
		d.Remaining, d.Level = d.Remaining+min(n, d.Limit-d.Remaining), 0
	}
	return d, err
}

// renewPlainly takes c's units again by a Settle, and then releases the old ones. If the
// window changes in between, the new ones are taken for older than they are, and lapse unreleased.
func renewPlainly(ctx context.Context, c *Call) error {
	now, err := c.Backend.TakeContext(ctx, c.Key, 0)
	if err == nil {
		err = c.Backend.SettleContext(ctx, c.Key, c.Decision, c.N)
	}
	if err != nil && !errors.As(err, new(*replay.Pending)) { // which will yet be charged
		return err
	}
	old := c.Decision
	c.Decision.UnixNano = now.UnixNano
	return c.Backend.SettleContext(ctx, c.Key, old, -c.N)
}

// giveBack refunds n units, even if ctx has ended. It leaves a failure for the backend
// to report, since the denial that it follows is right all the same.
func giveBack(ctx context.Context, b Backend, key string, taken Decision, n int64) {
	ctx, cancel := callctx.Detach(ctx, callctx.Timeout)
	defer cancel()
	_ = b.SettleContext(ctx, key, taken, -n)
}
