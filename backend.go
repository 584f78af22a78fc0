package weir

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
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

// A joiner is a Backend that can act on claims on several backends in one call, as
// redislimit's can. A type that embeds one has these methods too, but does not join
// itself, so that its own TakeContext is not passed over.
type joiner interface {
	Joins(b Backend) bool
	TakeJointly(ctx context.Context, each []Decision, claims []Claim, charge bool) error
	SettleJointly(ctx context.Context, each []Decision, claims []Claim) error
}

// SettleEach corrects the charges of a call of [TakeEach] or [WaitEach] that passed. It
// settles each[i] on the backend and key of claims[i], whose N is here the correction.
// Redis limiters that share a client are settled in one call. It tries every claim, and
// returns their errors joined.
func SettleEach(ctx context.Context, each []Decision, claims ...Claim) (err error) {
	if err := validateClaims(claims); err != nil {
		return err
	}
	if len(each) < len(claims) {
		return fmt.Errorf("weir: %d decisions for %d claims; give the one that TakeEach set for each claim", len(each), len(claims))
	}
	var done [maxClaims]bool
	for i, c := range claims {
		j, ok := c.Backend.(joiner)
		switch {
		case done[i]:
		case !ok || !j.Joins(c.Backend):
			err = errors.Join(err, c.Backend.SettleContext(ctx, c.Key, each[i], c.N))
		default:
			var joined []Claim
			var taken []Decision
			for k := i; k < len(claims); k++ {
				if !done[k] && j.Joins(claims[k].Backend) {
					done[k], joined, taken = true, append(joined, claims[k]), append(taken, each[k])
				}
			}
			err = errors.Join(err, j.SettleJointly(ctx, taken, joined))
		}
	}
	return err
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

// undoTimeout bounds giving back to a remote backend.
const undoTimeout = time.Second

// giveBack refunds n units, even if ctx has ended. It leaves a failure for the backend
// to report, since the denial that it follows is right all the same.
func giveBack(ctx context.Context, b Backend, key string, taken Decision, n int64) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoTimeout)
	defer cancel()
	_ = b.SettleContext(ctx, key, taken, -n)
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

// askJointly decides in one call the parts that j joins, and charges them if charge is
// set and all pass. If the call fails they count as passed, and are not charged.
func askJointly(ctx context.Context, j joiner, parts []part, claims []Claim, charge bool) error {
	joined := make([]Claim, 0, len(claims))
	var members []int
	for i, c := range claims {
		if p := &parts[i]; p.first == i && !p.asked && j.Joins(c.Backend) {
			p.asked, p.Decision = true, Decision{Allowed: true}
			joined, members = append(joined, Claim{c.Backend, c.Key, p.n}), append(members, i)
		}
	}
	each := make([]Decision, len(joined))
	if err := j.TakeJointly(ctx, each, joined, charge); err != nil {
		return err
	}
	taken := charge && !slices.ContainsFunc(each, func(d Decision) bool { return !d.Allowed })
	for k, i := range members {
		parts[i].Decision, parts[i].taken = each[k], taken
	}
	return nil
}
