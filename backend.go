package weir

import (
	"context"
	"time"
)

// A Backend is a limiter wherever it lives: a [*Limiter], a Redis server, or a
// wrapper round either. Its methods mean what those of Limiter do. An error
// means that there is no answer; a denial is not an error. No backend keeps the
// key string past the call. Package weirtest has a conformance suite.
//
// A Backend may also be a [Peeker] or a [Waiter]. A wrapper should have the
// method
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

// TakeContext is [Limiter.Take] for a [Backend]. It never blocks, so it ignores
// ctx and returns no error.
func (l *Limiter) TakeContext(_ context.Context, key string, n int64) (d Decision, _ error) {
	l.take(key, n, &d)
	return d, nil
}

// PeekContext is [Limiter.Peek] for a [Peeker]. It ignores ctx and returns no
// error.
func (l *Limiter) PeekContext(_ context.Context, key string, n int64) (Decision, error) {
	return l.Peek(key, n), nil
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
