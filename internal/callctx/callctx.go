// Package callctx holds what weir's packages need of the context of a call to a backend.
package callctx

import (
	"context"
	"time"
)

// Timeout bounds a call that goes on after its caller has gone, such as a refund.
const Timeout = time.Second

// Detach returns a context with the values of ctx that ends after timeout, and not with ctx.
func Detach(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), timeout)
}

// Ended is like ctx.Err, but also compares the deadline with the clock. A socket with the
// same deadline can time out just before the context does.
func Ended(ctx context.Context) error {
	if deadline, ok := ctx.Deadline(); ok && ctx.Err() == nil && time.Until(deadline) <= 0 {
		return context.DeadlineExceeded
	}
	return ctx.Err()
}

type pacedKey struct{}

// Paced returns a context that asks TakeContext to pass only if a waiter would not have to
// sleep. It is how a waiting caller is paced through a wrapper that has no WaitContext.
func Paced(ctx context.Context) context.Context { return context.WithValue(ctx, pacedKey{}, true) }

// IsPaced reports whether ctx comes from Paced.
func IsPaced(ctx context.Context) bool { return ctx != nil && ctx.Value(pacedKey{}) != nil }

// Sleep waits for d or for wake, and reports false if ctx ends first. It sleeps on clock, which may be
// nil, if that has an After method.
func Sleep(ctx context.Context, clock interface{ Now() time.Time }, d time.Duration, wake <-chan struct{}) bool {
	after := time.After
	if fake, ok := clock.(interface {
		After(time.Duration) <-chan time.Time
	}); ok {
		after = fake.After
	}
	select {
	case <-after(d):
	case <-wake:
	case <-ctx.Done():
		return false
	}
	return true
}

// An Endless is a context that has the values of the one in it, and never ends. Unlike that
// of [context.WithoutCancel], it needs no allocation of its own.
type Endless struct{ context.Context }

// Deadline reports that there is none.
func (*Endless) Deadline() (time.Time, bool) { return time.Time{}, false }

// Done returns nil.
func (*Endless) Done() <-chan struct{} { return nil }

// Err returns nil.
func (*Endless) Err() error { return nil }
