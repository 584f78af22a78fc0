package weir

import (
	"context"
	"errors"
	"fmt"
	"time"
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
	// Try without queueing, unless a bucket has to pace this call or others have a
	// right to go first.
	if rs := l.arrayOf(tag).rules(); n <= 0 || !rs.leaky && l.queues.find(tag) == nil || !keepsOrder(*rs.metersFor(&l.plan)) {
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

// queue joins a key's queue, and returns once its waiter has left or, if it holds, is ready.
// The waiter is nil if it could not join.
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
		if q.head() != w && l.clock.sleeper() != nil {
			w.alarm = never
		}
		alarm := w.alarm
		q.unlocked(func() { l.clock.sleep(ctx, alarm, w.wake) })
		if w.alarm = never; w.place != nil && ctx.Err() != nil {
			q.fail(w, ctx.Err())
		}
	}
	return w, w.d, w.err
}
