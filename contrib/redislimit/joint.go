package redislimit

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"reflect"
	"slices"
	"sync"

	"github.com/weir/weir"
)

// Joins reports whether b is a Limiter on the same client and clock. [weir.TakeAll] and
// [weir.SettleEach] use it to act on several claims in one script call.
func (l *Limiter) Joins(b weir.Backend) bool {
	o, ok := b.(*Limiter)
	return ok && o != nil && (o.hub == l.hub ||
		o.conn.client == l.conn.client && o.conn.client != 0 && o.clock == nil && l.clock == nil && o.singly == l.singly)
}

// TakeJointly is for [weir.TakeAll], which is the function to call. It sets each[i] to the
// decision on claims[i], whose backends l must join. If charge is set and all pass, it
// charges them all, and otherwise none.
func (l *Limiter) TakeJointly(ctx context.Context, each []weir.Decision, claims []weir.Claim, charge bool) error {
	var room [4]request
	requests, err := l.requestsFor(room[:0], each, claims)
	if err != nil {
		return err
	}
	for i := range requests {
		if o, _ := claims[i].Backend.(*Limiter); o.closed.Load() {
			return ErrClosed
		}
		r := &requests[i]
		r.x = r.n
		for _, earlier := range requests[:i] {
			if earlier.key == r.key {
				if r.y = 1; r.n > 0 && earlier.n > 0 && r.rules.sharesUsage(earlier.rules) {
					r.x += min(earlier.n, math.MaxInt64-r.x)
				}
			}
		}
		charge = charge && r.rules.canHold(r.x)
	}
	for i := range requests {
		if r := &requests[i]; !charge {
			r.op, r.n, r.x, r.y = opPeek, r.x, 0, 0
		} else if len(requests) == 1 {
			r.x = 0
		}
	}
	if err := l.together(ctx, requests); err != nil {
		return err
	}
	for i := range requests {
		each[i] = requests[i].decision
	}
	return nil
}

// SettleJointly is for [weir.SettleEach], which is the function to call. It corrects the
// charge that each[i] describes by claims[i].N, on backends that l must join.
func (l *Limiter) SettleJointly(ctx context.Context, each []weir.Decision, claims []weir.Claim) error {
	all, err := l.requestsFor(nil, each, claims)
	requests, via := all[:0], l
	for i, r := range all {
		switch o, _ := claims[i].Backend.(*Limiter); {
		case !each[i].Allowed || r.n == 0:
		case o.closed.Load() || o.dropped.Load():
			err = ErrClosed // the others are still settled
		default:
			requests, via = append(requests, r.settling(each[i])), o
		}
	}
	if len(requests) == 0 {
		return err
	}
	err = cmp.Or(via.together(ctx, requests), err)
	for _, c := range claims {
		// The call has woken only the waiters of the hub that sent it.
		if o, _ := c.Backend.(*Limiter); o.hub != via.hub && c.N < 0 && o.ruleSet().isConcurrency() {
			stored, _ := o.names(c.Key)
			o.lines.wake(stored)
		}
	}
	return err
}

// requestsFor appends a take for each claim.
func (l *Limiter) requestsFor(requests []request, each []weir.Decision, claims []weir.Claim) ([]request, error) {
	if len(claims) == 0 || len(claims) > maxBatch || len(each) < len(claims) {
		return nil, fmt.Errorf("redislimit: %d claims and %d decisions; give from 1 to %d claims, and a decision for each", len(claims), len(each), maxBatch)
	}
	for i, c := range claims {
		o, _ := c.Backend.(*Limiter)
		if !l.Joins(c.Backend) {
			return nil, fmt.Errorf("redislimit: claims[%d] is not on this limiter's client; use weir.TakeAll or weir.SettleEach", i)
		}
		requests = append(requests, o.request(c.Key, opTake, c.N))
	}
	return requests, nil
}

// together sends requests in one script call if their keys can be on one server. Otherwise
// they go side by side. Takes are given back unless all pass.
func (l *Limiter) together(ctx context.Context, requests []request) (err error) {
	joint := !l.queue.unbatched.Load() || !l.singly && shareHashTag(requests)
	if joint {
		err = l.doAll(ctx, requests)
	}
	if !joint || isServerError(err, "CROSSSLOT") {
		apart := make([]request, len(requests))
		for i, r := range requests {
			if apart[i] = r; r.op == opTake {
				apart[i].x, apart[i].y = 0, 0
			}
		}
		err = l.apart(ctx, apart)
		copy(requests, apart)
	}
	if slices.ContainsFunc(requests, func(r request) bool { return r.charged }) &&
		(err != nil || slices.ContainsFunc(requests, func(r request) bool { return !r.decision.Allowed })) {
		l.undo(ctx, requests)
	}
	return err
}

// apart sends each request as a call of its own, all at once, and returns the first error.
func (h *hub) apart(ctx context.Context, requests []request) (err error) {
	var wg sync.WaitGroup
	for i := range requests {
		wg.Go(func() {
			if err := h.exchange(ctx, requests[i:i+1]); err != nil {
				requests[i].err = err
			}
		})
	}
	wg.Wait()
	for i := range requests {
		err = cmp.Or(err, requests[i].err)
	}
	return err
}

// shareHashTag reports whether a Cluster is sure to keep the requests' keys together.
func shareHashTag(requests []request) bool {
	for _, r := range requests {
		if hashed(r.key) != hashed(requests[0].key) {
			return false
		}
	}
	return true
}

// addressOf returns what tells a client from others, or 0 if it is not a pointer.
func addressOf(client reflect.Value) uintptr {
	if client.Kind() != reflect.Pointer {
		return 0
	}
	return client.Pointer()
}
