package weir

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// A Claim is a cost of N units on one key of one backend.
type Claim struct {
	Backend Backend
	Key     string
	N       int64
	// Leave makes the claim pass only if every rule would have this much left. That gives
	// priorities: work that can wait leaves part of a bucket for work that cannot, and still
	// gets the whole rate when it is alone. A claim with Leave joins no queue when it waits.
	Leave int64
}

const maxClaims = 64

// ErrInvalidClaims is wrapped by the error for claims that no backend was asked about, since
// they are too many or one is malformed. It is a mistake in the program, not an outage.
var ErrInvalidClaims = errors.New("weir: invalid claims")

// TakeAll charges every claim or none, such as a user's limit and the ceilings above
// it. Claims on the same backend and key are summed. It takes at most 64, and passes
// when there are none. On an error nothing stays charged, as far as the backends can
// still be reached.
//
// What matters is the store beneath a claim's wrappers. Claims on a [*Limiter] are checked
// before any is charged; with only those, TakeAll is lock-free. Redis limiters that share a
// client are charged in one call. Other backends are charged in order and refunded by
// Settle, so put the one that is most likely to refuse first.
//
// The Decision will settle any of the claims if all are on Limiters whose
// clocks agree. To hold a charge on any backends, use [Acquire].
func TakeAll(ctx context.Context, claims ...Claim) (Decision, error) {
	return TakeEach(ctx, nil, claims...)
}

// TakeEach is like [TakeAll], but also sets each[i] to the decision on claims[i],
// for every i that each has room for. If the call is denied, those say how each
// claim would have fared alone, and none of them is to be settled.
func TakeEach(ctx context.Context, each []Decision, claims ...Claim) (d Decision, err error) {
	alone := len(claims) == 1 && claims[0].Leave == 0
	if len(claims) == 1 && !alone && takeLeaving(&claims[0], &d) {
		if len(each) > 0 {
			each[0] = d
		}
		return d, nil
	}
	if len(claims) > 0 && !alone && takeAllFast(&d, each, claims) {
		return d, nil
	}
	if err := validateClaims(claims); err != nil {
		clear(each[:min(len(each), len(claims))]) // which may have passes that were never charged
		return Decision{}, err
	}
	if alone {
		if d, err = claims[0].Backend.TakeContext(ctx, claims[0].Key, claims[0].N); len(each) > 0 {
			each[0] = d
		}
		return d, err
	}
	return takeClaims(ctx, each, claims, new(attempt))
}

// takeClaims makes one request for valid claims.
func takeClaims(ctx context.Context, each []Decision, claims []Claim, try *attempt) (Decision, error) {
	if len(claims) == 0 {
		return Decision{Allowed: true}, nil
	}
	r := newRequest(ctx)
	r.attempt = *try
	for _, c := range claims {
		r.add(&Call{Op: OpTake, Claim: c, Paced: try.waiting})
	}
	if try.queues {
		r.calls[try.denial.Claim].Op = OpWait
	}
	r.run()
	d, err := r.outcome(each)
	try.invited = r.calls[d.Claim].Queues
	r.free()
	return d, err
}

func validateClaims(claims []Claim) error {
	if len(claims) > maxClaims {
		return fmt.Errorf("%w: %d claims; one call takes at most %d", ErrInvalidClaims, len(claims), maxClaims)
	}
	for i, c := range claims {
		if l, local := c.Backend.(*Limiter); c.Backend == nil || local && l == nil {
			return fmt.Errorf("%w: claims[%d] has a nil Backend; give it one, or leave the claim out", ErrInvalidClaims, i)
		}
		if c.Leave < 0 {
			return fmt.Errorf("%w: claims[%d] has a Leave of %d; use 0 or more", ErrInvalidClaims, i, c.Leave)
		}
	}
	return nil
}

func validateCorrections(each []Decision, claims []Claim) error {
	if len(each) < len(claims) {
		return fmt.Errorf("weir: %d decisions for %d claims; give the one that TakeEach set for each claim", len(each), len(claims))
	}
	return validateClaims(claims)
}

// SettleEach corrects the charges of a call of [TakeEach] or [WaitEach] that passed. It
// settles each[i] on the backend and key of claims[i], whose N is here the correction.
// Redis limiters that share a client are settled in one call. It tries every claim, and
// returns their errors joined.
func SettleEach(ctx context.Context, each []Decision, claims ...Claim) error {
	if err := validateCorrections(each, claims); err != nil {
		return err
	}
	r := newRequest(ctx)
	for i, c := range claims {
		r.addCorrection(c, &each[i], 0)
	}
	return r.settle()
}

// addCorrection adds an OpSettle by c.N, unless that would do nothing. Refunds of one charge
// are summed, so that together they give back no more than still counts of it.
func (r *request) addCorrection(c Claim, taken *Decision, timeout time.Duration) {
	if !taken.Allowed || c.N == 0 {
		return
	}
	for i := range r.calls {
		o := &r.calls[i]
		if c.N < 0 && o.N < 0 && o.N+c.N < 0 && o.Key == c.Key && o.Decision.UnixNano == taken.UnixNano && sameBackend(o.Backend, c.Backend) {
			o.N += c.N
			return
		}
	}
	r.add(&Call{Op: OpSettle, Claim: c, Decision: *taken, Timeout: timeout})
}

// settle runs and frees a request of corrections, and returns their errors joined.
func (r *request) settle() (err error) {
	if len(r.calls) > 0 {
		r.run()
	}
	for i := range r.calls {
		if failure := r.calls[i].Err; err == nil {
			err = failure
		} else if failure != nil && !errors.Is(err, failure) { // calls on one store fail together
			err = errors.Join(err, failure)
		}
	}
	r.free()
	return err
}

// A joint combines the decisions on several claims into one.
type joint struct {
	best        Decision
	first, last int64 // Unix times
}

func (j *joint) add(i int, d *Decision, each []Decision) {
	d.Claim = uint8(i)
	if i < len(each) {
		each[i] = *d
	}
	if i == 0 {
		j.best, j.first, j.last = *d, d.UnixNano, d.UnixNano
		return
	}
	if d.outranks(&j.best) {
		j.best = *d
	}
	j.first, j.last = min(j.first, d.UnixNano), max(j.last, d.UnixNano)
}

func (j *joint) decision() Decision {
	if j.best.Level = 0; j.best.Allowed {
		j.best.cover(j.first, j.last)
	}
	return j.best
}
