package weir

import (
	"context"
	"reflect"
	"time"

	"github.com/weir/weir/internal/callctx"
)

// A Backend is a limiter wherever it lives: a [*Limiter], a Redis server, or a
// wrapper round either. Its methods mean what those of Limiter do. An error
// means that there is no answer; a denial is not an error. No backend keeps the
// key string past the call. Package weirtest has a conformance suite.
//
// A Backend may also be a [Peeker], a [Waiter] or a [Store]. To write a wrapper that loses
// nothing of the backend in it, use [Wrap]. Any other should hand on the context that it is
// given, and have the method
//
//	Unwrap() Backend
//
// by which [WaitAll] finds the clock to sleep on.
type Backend interface {
	TakeContext(ctx context.Context, key string, n int64) (Decision, error)
	SettleContext(ctx context.Context, key string, taken Decision, delta int64) error
	BlockContext(ctx context.Context, key string, d time.Duration) error
	ResetContext(ctx context.Context, key string) error
	Rules() []Rule
}

// A Peeker is a [Backend] that can decide without charging, as [Limiter.Peek]
// does. [TakeAll] then has no charge to undo once another claim is denied.
type Peeker interface {
	PeekContext(ctx context.Context, key string, n int64) (Decision, error)
}

// A Waiter is a [Backend] that queues its callers, as [Limiter.Wait] does.
// [WaitAll] hands it a claim that stands alone.
type Waiter interface {
	WaitContext(ctx context.Context, key string, n int64) (Decision, error)
}

// TakeContext is [Limiter.Take] for a [Backend]. It never blocks and returns no error.
func (l *Limiter) TakeContext(ctx context.Context, key string, n int64) (d Decision, _ error) {
	if l.ruleSet.Load().needsTurns() && callctx.IsPaced(ctx) {
		tx := l.txn(key)
		tx.paced = true
		return tx.decide(n, take), nil
	}
	l.decideKey(key, n, take, &d)
	return d, nil
}

// PeekContext is [Limiter.Peek] for a [Peeker]. It ignores ctx and returns no
// error.
func (l *Limiter) PeekContext(_ context.Context, key string, n int64) (Decision, error) {
	return l.Peek(key, n), nil
}

// UsageContext is [Limiter.Usage], as other backends have it. It ignores ctx and returns no error.
func (l *Limiter) UsageContext(_ context.Context, key string) ([]Decision, error) {
	return l.Usage(key), nil
}

// ReserveContext is [Limiter.Reserve], as other backends have it. It ignores ctx and returns
// no error.
func (l *Limiter) ReserveContext(_ context.Context, key string, n int64, maxDelay time.Duration) (*Reservation, error) {
	r := l.Reserve(key, n, maxDelay)
	return &r, nil
}

// SettleContext is [Limiter.Settle] for a [Backend]. It ignores ctx and returns
// no error.
func (l *Limiter) SettleContext(_ context.Context, key string, taken Decision, delta int64) error {
	l.Settle(key, taken, delta)
	return nil
}

// BlockContext is [Limiter.Block] for a [Backend]. It ignores ctx.
func (l *Limiter) BlockContext(_ context.Context, key string, d time.Duration) error {
	return l.Block(key, d)
}

// ResetContext is [Limiter.Reset] for a [Backend]. It ignores ctx and returns
// no error.
func (l *Limiter) ResetContext(_ context.Context, key string) error {
	l.Reset(key)
	return nil
}

// sameBackend is ==, without the panic for values that cannot be compared.
func sameBackend(a, b Backend) bool {
	if reflect.TypeOf(a).Kind() != reflect.Pointer && !reflect.ValueOf(a).Comparable() {
		return false
	}
	return a == b
}

// limiterOf returns the Limiter that b is or wraps, or nil.
func limiterOf(b Backend) *Limiter {
	for {
		switch wrapper := b.(type) {
		case *Limiter:
			return wrapper
		case interface{ Unwrap() Backend }:
			b = wrapper.Unwrap()
		default:
			return nil
		}
	}
}

// sameTable reports whether two backends may keep their keys in one place.
func sameTable(a, b Backend) bool {
	la, lb := limiterOf(a), limiterOf(b)
	return la == nil && lb == nil || la != nil && lb != nil && la.table == lb.table
}

// sleepUntilRetry waits for a denial's RetryAfter, or until ctx is done. It sleeps
// on the clock of the Limiter that b is or wraps, and otherwise in real time.
func sleepUntilRetry(ctx context.Context, b Backend, d Decision) {
	if l := limiterOf(b); l != nil {
		// RetryAfter counts from the clock's own reading, step back included.
		r := l.clock.precise()
		if d.UnixNano == 0 { // a wrapper's own denial
			d.UnixNano = r.raw()
		}
		l.clock.sleep(ctx, min(d.UnixNano, r.raw())+min(int64(max(d.RetryAfter, 1)), maxTime-r.now), nil)
		return
	}
	timer := time.NewTimer(max(d.RetryAfter, time.Microsecond))
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-ctx.Done():
	}
}
