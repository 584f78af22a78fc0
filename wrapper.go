package weir

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/weir/weir/internal/callctx"
)

// An Interceptor is given every operation on a [Wrapper]. It may change the call, hand it on
// with [Call.Next], and then look at or change its answer. If it does not hand the call on,
// it must set the answer itself. It is called concurrently.
type Interceptor func(ctx context.Context, c *Call)

// A Wrapper is a [Backend] that passes every operation on another through an [Interceptor].
// It can do all that the other can, and its claims are decided together with others on the
// same store. Make one with [Wrap].
type Wrapper struct {
	inner     Backend
	intercept Interceptor
	self      Backend // the Wrapper, or the type that has adopted it
	// byPointer says that self is a pointer, so that comparing it cannot panic.
	byPointer bool

	observer Observer // nil unless inner is a Limiter
}

// An Observer stands in for an [Interceptor] that only counts; see [Wrapper.Observe]. Its
// methods are called concurrently.
type Observer interface {
	// Passed is told of a claim that has been charged, by the rule that its Decision describes.
	Passed(rule string, index uint8)
	// Refunded is told of a settlement that gave units back.
	Refunded()
}

// Observe lets the usual joint calls that pass, and settlements, go straight to a [Limiter] that
// w wraps, which is several times faster. Each call is then seen by either o or the interceptor,
// never both. Call it before w is used.
func (w *Wrapper) Observe(o Observer) {
	if l, ok := w.inner.(*Limiter); ok && l != nil {
		w.observer = o
	}
}

// observed returns the Limiter in w if w has an Observer, and otherwise nil. w may be nil.
func (w *Wrapper) observed() *Limiter {
	if w == nil || w.observer == nil {
		return nil
	}
	l, _ := w.inner.(*Limiter)
	return l
}

// settleDirectly is SettleContext without a request, and reports whether it could be done so.
// A Decision that the limiter may not have made, as in shadow mode, is for the interceptor.
func (w *Wrapper) settleDirectly(key string, taken *Decision, delta int64) bool {
	if w.observer == nil || !taken.Allowed || taken.Reason != ReasonNone || taken.Limit == 0 || delta == 0 {
		return false
	}
	if w.observed().settle(key, taken, delta); delta < 0 {
		w.observer.Refunded()
	}
	return true
}

// Wrap returns a Wrapper of inner. Neither argument may be nil.
func Wrap(inner Backend, intercept Interceptor) *Wrapper {
	w := &Wrapper{inner: inner, intercept: intercept}
	w.self, w.byPointer = w, true
	return w
}

// Adopt says that outer, which embeds w, does all its work in w's interceptor, so that
// [TakeAll] and the like may go straight there. Without it they call outer's own methods,
// one claim at a time. Call it before w is used.
func (w *Wrapper) Adopt(outer Backend) {
	w.self, w.byPointer = outer, reflect.ValueOf(outer).Kind() == reflect.Pointer
}

func (w *Wrapper) wrapper() *Wrapper { return w }

// wrapperOf returns the Wrapper that b is or has adopted, or nil.
func wrapperOf(b Backend) *Wrapper {
	if embeds, ok := b.(interface{ wrapper() *Wrapper }); ok {
		if w := embeds.wrapper(); w.byPointer && b == w.self || !w.byPointer && sameBackend(b, w.self) {
			return w
		}
	}
	return nil
}

// do passes one call through w, and leaves its answer in it.
func (w *Wrapper) do(ctx context.Context, c *Call) *Call {
	r := newRequest(ctx)
	c.Backend = w.self
	r.add(c)
	r.run()
	answer := &r.calls[0]
	c.Decision, c.Usage, c.Reservation, c.Err = answer.Decision, answer.Usage, answer.Reservation, answer.Err
	r.free()
	return c
}

// TakeContext is [Limiter.Take].
func (w *Wrapper) TakeContext(ctx context.Context, key string, n int64) (Decision, error) {
	return w.do(ctx, &Call{Op: OpTake, Claim: Claim{Key: key, N: n}, Paced: callctx.IsPaced(ctx)}).answer()
}

// PeekContext is [Limiter.Peek].
func (w *Wrapper) PeekContext(ctx context.Context, key string, n int64) (Decision, error) {
	return w.do(ctx, &Call{Op: OpPeek, Claim: Claim{Key: key, N: n}}).answer()
}

func (c *Call) answer() (Decision, error) {
	if c.Err != nil {
		return Decision{}, c.Err
	}
	return c.Decision, nil
}

// UsageContext is [Limiter.Usage].
func (w *Wrapper) UsageContext(ctx context.Context, key string) ([]Decision, error) {
	c := w.do(ctx, &Call{Op: OpUsage, Claim: Claim{Key: key}})
	return c.Usage, c.Err
}

// WaitContext is [Limiter.WaitContext].
func (w *Wrapper) WaitContext(ctx context.Context, key string, n int64) (Decision, error) {
	return WaitAll(ctx, Claim{Backend: w.self, Key: key, N: n})
}

// ReserveContext is [Limiter.Reserve]. The reservation is never nil without an error.
func (w *Wrapper) ReserveContext(ctx context.Context, key string, n int64, maxDelay time.Duration) (*Reservation, error) {
	c := w.do(ctx, &Call{Op: OpReserve, Claim: Claim{Key: key, N: n}, Duration: maxDelay})
	if c.Reservation == nil && c.Err == nil {
		return new(Reservation), nil
	}
	return c.Reservation, c.Err
}

// SettleContext is [Limiter.Settle].
func (w *Wrapper) SettleContext(ctx context.Context, key string, taken Decision, delta int64) error {
	if w.settleDirectly(key, &taken, delta) {
		return nil
	}
	return SettleEach(ctx, []Decision{taken}, Claim{Backend: w.self, Key: key, N: delta})
}

// BlockContext is [Limiter.Block].
func (w *Wrapper) BlockContext(ctx context.Context, key string, d time.Duration) error {
	return w.do(ctx, &Call{Op: OpBlock, Claim: Claim{Key: key}, Duration: d}).Err
}

// ResetContext is [Limiter.Reset].
func (w *Wrapper) ResetContext(ctx context.Context, key string) error {
	return w.do(ctx, &Call{Op: OpReset, Claim: Claim{Key: key}}).Err
}

// Rules returns those of the backend that w wraps.
func (w *Wrapper) Rules() []Rule { return w.inner.Rules() }

// SetRules is [Limiter.SetRules] on the backend that w wraps.
func (w *Wrapper) SetRules(rules ...Rule) error {
	if b, ok := w.inner.(interface{ SetRules(...Rule) error }); ok {
		return b.SetRules(rules...)
	}
	return unsupported(w.inner, "SetRules")
}

// WithRules returns a *Wrapper, with the same interceptor, of a plan made by [WithRules].
func (w *Wrapper) WithRules(rules ...Rule) (Backend, error) {
	plan, err := WithRules(w.inner, rules...)
	if err != nil {
		return nil, err
	}
	return Wrap(plan, w.intercept), nil
}

// Unwrap returns the backend that w wraps.
func (w *Wrapper) Unwrap() Backend { return w.inner }

func unsupported(b Backend, method string) error {
	return fmt.Errorf("weir: a %T has no %s (%w); give it one, or build it with Wrap", b, method, errors.ErrUnsupported)
}
