package callctx

import (
	"context"
	"sync/atomic"
	"time"
)

// A Bounded is a context with a timeout, like that of [context.WithTimeout]. It sets no timer
// until Done is called, so a callee that has a cheaper one can use [Split] instead.
type Bounded struct {
	context.Context
	deadline time.Time
	armed    atomic.Pointer[armed]
}

type armed struct {
	context.Context
	cancel context.CancelFunc
}

// ended stands in for the timer of a Bounded that was cancelled before it needed one.
var ended = func() *armed {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return &armed{ctx, cancel}
}()

// WithTimeout returns a context that ends after timeout, or with parent. Call Cancel when done.
func WithTimeout(parent context.Context, timeout time.Duration) *Bounded {
	b := &Bounded{Context: parent, deadline: time.Now().Add(timeout)}
	if earlier, ok := parent.Deadline(); ok && earlier.Before(b.deadline) {
		b.deadline = earlier
	}
	return b
}

// Split returns a context and a timeout, such that ctx ends with the first or after the second.
// If it reports false, the context will do by itself.
func Split(ctx context.Context) (_ context.Context, timeout time.Duration, ok bool) {
	if b, ok := ctx.(*Bounded); ok && b.armed.Load() == nil {
		return b.Context, time.Until(b.deadline), true
	}
	return ctx, 0, false
}

// Deadline is that of [context.Context].
func (b *Bounded) Deadline() (time.Time, bool) { return b.deadline, true }

// Done is that of [context.Context].
func (b *Bounded) Done() <-chan struct{} { return b.arm().Done() }

// Err is that of [context.Context].
func (b *Bounded) Err() error {
	if b.armed.Load() == nil && b.Context.Err() == nil && time.Until(b.deadline) > 0 {
		return nil
	}
	return b.arm().Err()
}

// Value is that of [context.Context]. It lets a context that is made from b find b's timer.
func (b *Bounded) Value(key any) any {
	if a := b.armed.Load(); a != nil && a != ended {
		return a.Value(key)
	}
	return b.Context.Value(key)
}

// Cancel ends b.
func (b *Bounded) Cancel() {
	if !b.armed.CompareAndSwap(nil, ended) {
		b.armed.Load().cancel()
	}
}

func (b *Bounded) arm() *armed {
	if b.armed.Load() == nil {
		ctx, cancel := context.WithDeadline(b.Context, b.deadline)
		if !b.armed.CompareAndSwap(nil, &armed{ctx, cancel}) {
			cancel()
		}
	}
	return b.armed.Load()
}
