// Package replay is what a guard and a remote store tell each other about corrections that
// arrive late. It travels in contexts and errors, so it passes through any wrapper that hands
// those on, and a store that knows nothing of it still gets a call that makes sense.
package replay

import (
	"context"
	"errors"
)

// Late describes a Settle, Block or Reset that is sent some time after it was made. Times are
// Unix nanoseconds by the store's clock.
type Late struct {
	// At is when it was made.
	At int64
	// Until is when a block ends.
	Until int64
	// Charges stand in for the amount of a Settle that charges. A rule that is not a bucket
	// takes those that it would still count.
	Charges []Charge
	// Levels has, for each rule that is a bucket, how many of those units were still in use
	// at LevelsAt.
	Levels   []int64
	LevelsAt int64
}

// A Charge is units that were admitted at one time.
type Charge struct{ At, Units int64 }

type lateKey struct{}

// With returns a context for the call that late describes.
func With(ctx context.Context, late *Late) context.Context {
	return context.WithValue(ctx, lateKey{}, late)
}

// From returns what was given to With, or nil.
func From(ctx context.Context) *Late {
	late, _ := ctx.Value(lateKey{}).(*Late)
	return late
}

type previewKey struct{}

// Preview returns a context for a Settle that its caller will make again once the store is back.
// Until then only a guard's mirror is to follow it.
func Preview(ctx context.Context) context.Context { return context.WithValue(ctx, previewKey{}, true) }

// IsPreview reports whether ctx is from Preview.
func IsPreview(ctx context.Context) bool { return ctx.Value(previewKey{}) != nil }

// Pending is the error of a correction that the store's client has kept, and will make once.
type Pending struct {
	Err error
	// Await makes the correction, if that has yet to be done, and returns how it ended. The
	// error is another Pending if it is still kept.
	Await func(context.Context) error
}

func (p *Pending) Error() string { return p.Err.Error() + "; it will be sent again" }

func (p *Pending) Unwrap() error { return p.Err }

// ErrTooLate is wrapped by the error of a late correction that the store has turned down.
var ErrTooLate = errors.New("it came too late")
