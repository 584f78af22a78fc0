package weir

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/weir/weir/internal/callctx"
)

// This file is how to extend weir: a Backend keeps counts anywhere, and a Wrapper stands before one
// and sees each Call.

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

// An Op says what a [Call] does.
type Op uint8

// The operations. Each is that of the [Limiter] method of the same name, apart from OpRenew.
const (
	OpTake Op = iota
	OpPeek
	OpUsage
	// OpWait joins the store's queue. A wait begins with an OpTake, and needs this only if
	// that is denied.
	OpWait
	OpReserve
	OpSettle
	// OpRenew makes N units of a concurrency rule, which Decision describes, count as just
	// taken. It sets the Decision's time to match.
	OpRenew
	OpBlock
	OpReset
)

// String returns one lower-case word, fit for a log field or a metric label.
func (op Op) String() string {
	if op > OpReset {
		return fmt.Sprintf("Op(%d)", uint8(op))
	}
	return [...]string{"take", "peek", "usage", "wait", "reserve", "settle", "renew", "block", "reset"}[op]
}

// A Call is one operation on one key, on its way to a store and back. Everything that can be
// done with a [Wrapper] reaches its [Interceptor] as a Call, which must not be kept afterwards.
type Call struct {
	Op Op
	// Claim has the key, and the cost or the correction. Its Backend is the one that Next
	// goes to. Backends further in may change all of these.
	Claim
	// Duration is the length of an OpBlock, and the longest delay of an OpReserve.
	Duration time.Duration
	// Paced is set on an OpTake whose caller is waiting. It passes only if a waiter would not
	// have to sleep: every leaky bucket has drained, and nobody is waiting for a concurrency rule.
	Paced bool

	// An interceptor may set these five before it calls Next.

	// Shadow keeps the call from waiting, and its denial or failure from holding back the
	// other claims of its request. The interceptor must then turn either into a pass.
	Shadow bool
	// Deadline, if set, fails a request that waits as soon as this call is denied beyond it,
	// however long the request would wait for its other claims.
	Deadline time.Time
	// Timeout, if positive, bounds the time that a remote store may take, unless the call waits.
	Timeout time.Duration
	// Fallback, if set, answers an OpTake, OpPeek, OpUsage or OpReserve that the store fails.
	// Err is then still the store's error, and the interceptor accepts the answer by clearing it.
	// A take that the store turns out to have charged all the same is given back. A fallback that
	// has only a share of the store's rules scales Leave by the method ShareOf(units int64) int64.
	Fallback Backend
	// WantUsage asks a [Store] to set Usage too: each rule as the call leaves it, as a Peek of
	// no units would describe it. Of two such answers, the later has the greater UnixNano.
	WantUsage bool

	// Decision is the answer. For OpSettle and OpRenew it is given, and is that of the charge.
	Decision    Decision
	Usage       []Decision   // the answer to OpUsage and WantUsage
	Reservation *Reservation // the answer to OpReserve
	Err         error
	// Passed says that an OpTake or OpWait has been charged. An allowed one has not if
	// another claim of its request was denied or failed.
	Passed bool
	// Retry says that the request has not passed, and that its caller will wait and try again.
	Retry bool
	// Skipped says that the store was not asked, since the request had failed already.
	Skipped bool
	// Queues may be set by an interceptor on a denied OpTake. A caller that waits then comes back
	// with an OpWait, even if its request has other claims.
	Queues bool

	progress
}

// Next hands c on to c.Backend, and returns once it has its answer. If the request has other
// claims, those pass through their own wrappers meanwhile, so that all can be decided
// together. So hold no lock across Next. Only the first call of Next does anything.
func (c *Call) Next(ctx context.Context) {
	if r := c.request; r != nil && !r.arrived {
		c.ctx = ctx
		r.descend(c.index)
	}
}

// A Store is a [Backend] that can do the calls on several keys at once, as Redis can.
type Store interface {
	Backend
	// Shares reports whether calls on b can go in one Do with the store's own. It is false
	// for a type that only embeds a Store, whose own methods must not be passed over.
	Shares(b Backend) bool
	// Do answers calls on backends that it shares with. They all have one Op: OpTake,
	// OpPeek, OpSettle or OpRenew. It charges every OpTake or none, and heeds Leave and
	// Paced. It sets each call's Decision, or returns an error. If only some corrections have
	// failed, it also sets the Err of those.
	Do(ctx context.Context, calls []*Call) error
}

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
