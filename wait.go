package weir

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weir/weir/internal/alarm"
)

// These are the reasons, besides its context, why a wait can fail. A [WaitError]
// wraps them.
var (
	// ErrImpossible means that the cost is negative or above a rule's capacity, or that a limit is 0.
	ErrImpossible = errors.New("the cost can never fit")
	// ErrQueueFull means that a leaky bucket would have more than its capacity
	// queued, or that any bucket's queue is too long to count: nine days at the least.
	ErrQueueFull = errors.New("the queue is full")
)

// A WaitError says why a wait failed. Nothing was charged.
type WaitError struct {
	// Decision is the denial that the caller was waiting out.
	Decision Decision
	// Err is [ErrImpossible], [ErrQueueFull] or the context's error. It is
	// [context.DeadlineExceeded] as soon as the deadline cannot be met.
	Err error
}

func (e *WaitError) Error() string {
	rule := "the limit"
	if e.Decision.Rule != "" {
		rule = fmt.Sprintf("rule %q", e.Decision.Rule)
	}
	switch {
	case errors.Is(e.Err, ErrImpossible) && e.Decision.Limit == 0:
		return fmt.Sprintf("weir: waiting on %s: %v, since the limit is 0", rule, e.Err)
	case errors.Is(e.Err, ErrImpossible):
		return fmt.Sprintf("weir: waiting on %s: %v; use a cost from 0 to %d", rule, e.Err, e.Decision.Limit)
	case e.Decision.RetryAfter > 0:
		return fmt.Sprintf("weir: waiting on %s: %v; retry after %v", rule, e.Err, e.Decision.RetryAfter)
	}
	return fmt.Sprintf("weir: waiting on %s: %v", rule, e.Err)
}

// Unwrap returns e.Err.
func (e *WaitError) Unwrap() error { return e.Err }

func waitFailed(d Decision, err error) (Decision, error) {
	d.Allowed = false
	return d, &WaitError{Decision: d, Err: err}
}

// checkWaitable fails if the cost can never fit or the deadline is too soon. Only a
// block can show the latter under a concurrency rule.
func checkWaitable(ctx context.Context, d Decision) error {
	if d.Reason == ReasonImpossible {
		return ErrImpossible
	}
	if d.Concurrent && d.Reason != ReasonBlocked {
		return nil
	}
	if deadline, ok := ctx.Deadline(); ok && d.RetryAfter > time.Until(deadline) {
		return context.DeadlineExceeded
	}
	return nil
}

// Wait sleeps until n units can be charged to key, and charges them.
//
// A bucket serves its callers in order of arrival, and keeps their units from later
// calls. A token bucket releases them as soon as it can. A leaky bucket releases
// them evenly, with a gap of n intervals after a call of n units, and refuses a call
// that would queue more than its capacity; Take does not queue, and may use what
// capacity the waiters leave. Windows are tried again when they have room, and other
// calls may get there first. Waiters respect a block set meanwhile, and are still
// paced when it ends.
//
// A [Concurrency] rule serves its waiters in order of arrival as units are released,
// and lets them wait out their deadlines. Take may get to a released unit first.
//
// The error is a [*WaitError]. Wait fails at once if ctx is done, its deadline
// cannot be met or the cost can never fit. A wait that fails is not charged, and those
// behind it advance, unless a reservation has been made behind it.
//
// A waiter that the scheduler wakes late is charged for its turn, so several may return
// together. The deadline is in real time, even under a supplied [Clock].
func (l *Limiter) Wait(ctx context.Context, key string, n int64) error {
	_, err := l.WaitContext(ctx, key, n)
	return err
}

// WaitContext is [Limiter.Wait] for a [Waiter]: it returns the Decision too,
// which [Limiter.Settle] needs. Under a bucket its time is the waiter's turn, even if
// the caller wakes later.
func (l *Limiter) WaitContext(ctx context.Context, key string, n int64) (Decision, error) {
	if err := ctx.Err(); err != nil {
		return waitFailed(l.Peek(key, n), err)
	}
	tag := l.tag(key)
	if !l.mustQueue(tag, n) {
		if d := l.Take(key, n); d.Allowed {
			return d, nil
		}
	}

	_, d, err := l.queue(ctx, key, tag, n, false)
	if err != nil {
		return waitFailed(d, err)
	}
	return d, nil
}

// mustQueue reports whether a caller that waits for n units has to join its key's queue even
// if they fit now. It does if a leaky bucket has to pace it, or if others have a right to go first.
func (l *Limiter) mustQueue(tag uint64, n int64) bool {
	if n <= 0 {
		return false
	}
	rs := l.arrayOf(tag).rules()
	isPaced, othersAreWaiting := rs.leaky, l.queues.find(tag) != nil
	return (isPaced || othersAreWaiting) && keepsOrder(*rs.metersFor(&l.plan))
}

// queue joins a key's queue, and returns once the caller has been charged or has failed. If holds
// is set it returns at the caller's turn instead, uncharged, and the waiter stays at the head
// until it lets go. The waiter is nil if it could not join.
func (l *Limiter) queue(ctx context.Context, key string, tag uint64, n int64, holds bool) (*waiter, Decision, error) {
	q := l.queues.lock(tag)
	defer q.unlock()
	if err := ctx.Err(); err != nil { // it may have ended while the lock was taken
		return nil, l.Peek(key, n), err
	}
	q.serve(nil)
	d, err := q.checkRoom(n, q.forecast(l, n))
	if err == nil && !d.Allowed {
		err = checkWaitable(ctx, d)
	}
	if err != nil {
		return nil, d, err
	}
	w := q.add(ctx, l, n, d)
	w.holds = holds
	for q.serve(w); w.place != nil && !w.ready; q.serve(w) {
		// A waiter that is not the head is woken when it becomes the head. It sets an
		// alarm all the same, so that a fake clock can count it as asleep, unless that
		// might advance the clock.
		if q.head() != w && alarm.SleepsOn(l.clock.supplied) {
			w.alarm = never
		}
		wakeAt := w.alarm
		q.unlocked(func() { l.clock.sleep(ctx, wakeAt, w.wake) })
		if w.alarm = never; w.place != nil && ctx.Err() != nil {
			q.fail(w, ctx.Err())
		}
	}
	return w, w.d, w.err
}

// WaitAll sleeps until [TakeAll] would pass, and charges the claims. It fails
// as [Limiter.Wait] does, with a [*WaitError], or with a backend's error.
//
// A claim on a [Waiter] joins its queue if it stands alone, or has to wait for a leaky bucket
// or a [Concurrency] rule. Otherwise the claims are tried again after
// each RetryAfter, so callers are served in no particular order. No claim stays charged while
// another is waited for, except that the units of a concurrency rule are kept for up to 100 ms
// while a leaky bucket paces the call.
func WaitAll(ctx context.Context, claims ...Claim) (Decision, error) {
	return WaitEach(ctx, nil, claims...)
}

// WaitEach is like [WaitAll], but also sets each as [TakeEach] does.
func WaitEach(ctx context.Context, each []Decision, claims ...Claim) (d Decision, err error) {
	if err := validateClaims(claims); err != nil {
		return Decision{}, err
	}
	if isLoneAndBare := len(claims) == 1 && claims[0].Leave == 0 && wrapperOf(claims[0].Backend) == nil; isLoneAndBare {
		if waiter, ok := claims[0].Backend.(Waiter); ok {
			if d, err = waiter.WaitContext(ctx, claims[0].Key, claims[0].N); len(each) > 0 {
				each[0] = d
			}
			return d, err
		}
	}
	for try := (attempt{waiting: true}); ; try.denial = d {
		if d, err = takeClaims(ctx, each, claims, &try); err != nil || d.Allowed {
			return d, err
		}
		if err := checkWaitable(ctx, d); err != nil { // a wrapper's own denial
			return waitFailed(d, err)
		}
		c, last := claims[d.Claim], claims[try.denial.Claim]
		wantsQueue := try.invited && c.Leave == 0 || c.shouldQueue(d, len(claims) == 1)
		// Two claims may reach one count by different backends. If each queued straight after
		// the other, they could take turns without end.
		hasJustQueued := try.queues && (c.Key == last.Key || try.invited) && sameTable(c.Backend, last.Backend)
		if wantsQueue && !hasJustQueued {
			try.queues, try.patient = true, try.patient || try.queues
			continue
		}
		try.queues, try.patient = false, true
		sleepUntilRetry(ctx, c.Backend, d)
	}
}

// An attempt is how far a wait has got. It is zero for a request that does not wait.
type attempt struct {
	waiting bool     // the caller will try again if it is denied
	denial  Decision // the one that it has been waiting out
	queues  bool     // the claim that got that denial first waits in its backend's queue
	invited bool     // a wrapper of the claim that was last denied has set Queues
	patient bool     // it has waited already, so a full queue only makes it wait longer
}

// shouldQueue reports whether a claim that got the denial d is to join its backend's queue.
func (c Claim) shouldQueue(d Decision, alone bool) bool {
	if _, hasQueue := c.Backend.(Waiter); !hasQueue || c.Leave != 0 || d.Fallback {
		return false
	}
	// Beside other claims, a queue is worth joining only for a rule that gives out turns.
	return alone || d.Reason != ReasonFull && slices.ContainsFunc(c.Backend.Rules(), Rule.needsTurns)
}

// The rest is what one attempt of WaitAll does besides charging.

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
	canQueue := c.Paced && !c.asked && !c.Shadow && c.N > 0 && c.Leave == 0
	if l, ok := c.Backend.(*Limiter); ok && canQueue && l.ruleSet.Load().leaky {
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
	left, isWaitKnown := time.Until(c.Deadline), !d.Concurrent || d.Reason == ReasonBlocked
	return left <= 0 || isWaitKnown && d.RetryAfter > left
}

// refuse ends a wait, whose last denial is d.
func (r *request) refuse(d Decision, why error) {
	c := &r.calls[d.Claim]
	c.Decision, c.Err = waitFailed(d, why)
}
