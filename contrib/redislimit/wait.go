package redislimit

import (
	"context"
	"math/bits"
	"sync"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/callctx"
	"github.com/weir/weir/internal/replay"
)

const (
	// longestDelay keeps a bucket's timestamp exact in the script's numbers.
	longestDelay = 9 * 366 * 24 * time.Hour
	// pollInterval is how often a waiter asks whether another process has released units.
	pollInterval = 50 * time.Millisecond
)

// A Reservation is what [Limiter.ReserveContext] returns.
type Reservation = weir.Reservation

// ReserveContext is [weir.Limiter.Reserve]. A reservation is never nil without an error. Its
// delay counts from when the server made it, and is at most nine years. Cancelling it also gives
// back what later reservations rest on, once they have all been cancelled.
func (l *Limiter) ReserveContext(ctx context.Context, key string, n int64, maxDelay time.Duration) (*Reservation, error) {
	made := l.request(key, opReserve, n)
	if maxDelay < 0 || made.rules.buckets < len(made.rules.meters) {
		return new(Reservation), nil
	}
	made.maxDelay = min(maxDelay, longestDelay).Microseconds()
	switch err := l.do(ctx, &made); {
	case err != nil:
		return nil, err
	case !made.charged:
		return new(Reservation), nil
	case n == 0:
		return weir.NewReservation(made.delay, nil), nil
	}
	return weir.NewReservation(made.delay, func(ctx context.Context) error {
		cancel := made.cancelling().madeAt(replay.From(ctx))
		return l.do(ctx, &cancel)
	}), nil
}

// cancelling returns the request that cancels a reservation.
func (r request) cancelling() request {
	cancel := r.then(opCancel, 0)
	cancel.details = r.receipt
	return cancel
}

// givingUp is cancelling for a reservation that nobody has used, even if its turn has come.
func (r request) givingUp() request {
	cancel := r.cancelling()
	cancel.isUnused = true
	return cancel
}

// WaitContext is [weir.Limiter.WaitContext]. A waiter reserves its turn in the buckets, so
// those of all processes are served in order and paced. It keeps that turn: a wait that is
// cancelled gives back what [weir.Reservation.Cancel] would.
//
// Under a concurrency rule, one process's waiters are served in order. They are woken by
// its own releases at once, and find those of others within 50 ms.
//
// Those behind a cancelled wait do not move up. The units that their turns rely on come
// back once they have all been cancelled too, in any order. A key remembers 1,024 such
// turns, and any more stay charged until they have refilled.
//
// Once it has slept a waiter calls the server again, to charge any windows and to find a
// block that was set meanwhile. If either stops it, it waits that out and takes a new turn.
func (l *Limiter) WaitContext(ctx context.Context, key string, n int64) (d weir.Decision, err error) {
	var wake <-chan struct{}
	concurrent := l.ruleSet().isConcurrency()
	if s := l.ruleSet(); s.hasLine() && n > 0 && s.canHold(n) {
		stored, _ := l.names(key)
		line, first := l.lines.join(ctx, stored)
		defer l.lines.leave(stored, line, first)
		if wake = line.wake; !first {
			rule := l.Rules()[0]
			d = weir.Decision{Reason: weir.ReasonLimited, Concurrent: true, Rule: rule.Name, Limit: rule.Limit, RetryAfter: duration(retryHint)}
		}
	}
	for ctx.Err() == nil {
		next, err := l.tryTurn(ctx, key, n)
		switch {
		case err != nil && ctx.Err() != nil && next.Reason == weir.ReasonNone:
			return waitFailed(d, ctx.Err())
		case err != nil || next.Allowed:
			return next, err
		case next.Reason == weir.ReasonImpossible:
			return waitFailed(next, weir.ErrImpossible)
		}
		if d = next; concurrent && d.Reason == weir.ReasonLimited {
			callctx.Sleep(ctx, l.clock, min(d.RetryAfter, pollInterval), wake)
		} else if d.RetryAfter > timeLeft(ctx) {
			return waitFailed(d, context.DeadlineExceeded)
		} else {
			l.sleep(ctx, d.RetryAfter)
		}
	}
	return waitFailed(d, ctx.Err())
}

// tryTurn reserves a turn in the buckets, sleeps until then, and charges the other rules.
// A denial with no error is one to wait out before trying again.
func (l *Limiter) tryTurn(ctx context.Context, key string, n int64) (weir.Decision, error) {
	r := l.request(key, opReserve, n)
	if r.rules.buckets == 0 || n == 0 {
		r.op, r.isRevocable = opTake, true
		err := l.do(ctx, &r)
		return r.decision, err
	}
	longest, left := r.rules.longestQueue(n), timeLeft(ctx)
	r.maxDelay = max(min(longest, left), 0).Microseconds()
	if err := l.do(ctx, &r); err != nil || r.delay == 0 {
		return r.decision, err
	}
	d := r.decision
	if d.Level = 0; d.Allowed {
		d.Allowed, d.Reason = false, weir.ReasonLimited
	}
	switch denial := d.RetryAfter; {
	case r.charged:
	case d.Reason != weir.ReasonLimited || r.delay.Microseconds() <= r.maxDelay: // a block or a window
		return d, nil
	case r.delay > longest:
		d.RetryAfter = r.delay - longest
		return waitFailed(d, weir.ErrQueueFull)
	default:
		d.RetryAfter = max(denial, r.delay)
		return waitFailed(d, context.DeadlineExceeded)
	}
	if d.RetryAfter = r.delay; l.sleep(ctx, r.delay) {
		return l.leave(ctx, r)
	}
	if l.undo(ctx, []request{r}); ctx.Err() != nil {
		return waitFailed(d, ctx.Err())
	}
	return l.tryTurn(ctx, key, n)
}

// sleep waits for d. It reports false if ctx ends first, or one of l's limits becomes 0.
func (l *Limiter) sleep(ctx context.Context, d time.Duration) bool {
	shut := make(chan struct{})
	l.sleepers.Store(shut, l)
	woke := l.ruleSet().canHold(0) && callctx.Sleep(ctx, l.clock, d, shut)
	_, undisturbed := l.sleepers.LoadAndDelete(shut)
	return woke && undisturbed
}

// wakeShutOut wakes the sleepers that have a limit of 0. The caller holds f.setting.
func (f *family) wakeShutOut() {
	for key, value := range f.sleepers.Range {
		if l, _ := value.(*Limiter); !l.refresh().canHold(0) {
			shut, _ := key.(chan struct{})
			f.sleepers.Delete(shut)
			close(shut)
		}
	}
}

// leave ends the wait of a reservation whose turn has come. It charges the rules that are not
// buckets, and finds a block that was set meanwhile. If either stops it, the turn is given up.
func (l *Limiter) leave(ctx context.Context, made request) (weir.Decision, error) {
	rest := made.then(opTake, made.n)
	if rest.flags = waitersPart; rest.rules.buckets == len(rest.rules.meters) {
		rest.n = 0
	}
	err := l.do(ctx, &rest)
	d := rest.decision
	if err != nil || !d.Allowed {
		l.undo(ctx, []request{made})
		return d, err
	}
	// The bucket's present level includes the waiters behind, whom a refund must not reach.
	if d.Level = 0; rest.rules == made.rules && isBucket(made.rules.meters[d.RuleIndex].rule) {
		d.Level = min(made.levels[d.RuleIndex], d.Limit)
	}
	// Its units have been refilling since its turn, however late it woke. Spread lets a
	// refund find what the other rules were charged just now.
	late := max(d.UnixNano-made.turn*1000, 0)
	if d.UnixNano -= late; rest.n > 0 {
		d.Spread = uint8(min(bits.Len64(uint64(late)), maxSpread))
	}
	return d, nil
}

// longestQueue returns the longest delay at which a waiter for n units leaves no leaky
// bucket with more than its capacity queued.
func (s *ruleSet) longestQueue(n int64) time.Duration {
	longest := longestDelay
	for i := range s.meters {
		if r := s.meters[i].rule; r.Algorithm == weir.AlgorithmLeakyBucket && hasRate(r) && s.canHold(n) {
			longest = min(longest, time.Duration(arith.MulDivUp(r.Burst-n+1, int64(r.Period), r.Limit))+time.Microsecond)
		}
	}
	return longest
}

func timeLeft(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return time.Until(deadline)
	}
	return weir.Never
}

func waitFailed(d weir.Decision, err error) (weir.Decision, error) {
	return d, &weir.WaitError{Decision: d, Err: err}
}

// lines holds this process's waiters for the units of concurrency rules, by stored key.
type lines struct {
	mu    sync.Mutex
	byKey map[string]*line
}

// A line is one key's waiters. Only the first asks the server.
type line struct {
	first   chan struct{} // full while some waiter is first; its senders queue in order
	wake    chan struct{} // buffered; tells the first to ask again
	waiters int           // guarded by lines.mu
}

// join returns key's line, once the caller is first in it or ctx has ended.
func (ls *lines) join(ctx context.Context, key string) (_ *line, first bool) {
	ls.mu.Lock()
	ln := ls.byKey[key]
	if ln == nil {
		if ls.byKey == nil {
			ls.byKey = map[string]*line{}
		}
		ln = &line{first: make(chan struct{}, 1), wake: make(chan struct{}, 1)}
		ls.byKey[key] = ln
	}
	ln.waiters++
	ls.mu.Unlock()
	select {
	case ln.first <- struct{}{}:
		return ln, true
	case <-ctx.Done():
		return ln, false
	}
}

func (ls *lines) leave(key string, ln *line, first bool) {
	if first {
		<-ln.first
	}
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ln.waiters--; ln.waiters == 0 {
		delete(ls.byKey, key)
	}
}

// has reports whether anyone is waiting for key.
func (ls *lines) has(key string) bool {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	return ls.byKey[key] != nil
}

func (ls *lines) wake(key string) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ln := ls.byKey[key]; ln != nil {
		select {
		case ln.wake <- struct{}{}:
		default:
		}
	}
}
