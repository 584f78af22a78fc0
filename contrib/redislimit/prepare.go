package redislimit

import (
	"context"
	"time"
)

// prepare applies to requests what is known of their servers, and asks again whatever is due.
// It returns an error if they must not be sent.
func prepare(ctx context.Context, requests []request) error {
	for i := range requests {
		if !requests[i].isReady() {
			return consult(ctx, requests)
		}
	}
	return nil
}

// isReady reports whether r can be sent as it is.
func (r *request) isReady() bool {
	if r.old.isSought() {
		if f := r.from.old.verdicts.latest.Load(); f.answer != perhapsSome || !f.isFresh() {
			return false
		}
	}
	f := r.evictionFinding()
	return f == nil || f.answer.isAccepted && f.isFresh()
}

// consult is the slow path of prepare. It holds back for answers that are about to come, but
// leaves half of the caller's time for the call itself.
func consult(ctx context.Context, requests []request) error {
	var waits []func(context.Context)
	for i := range requests {
		r := &requests[i]
		if f := r.evictionFinding(); f != nil && !f.isFresh() {
			if c := &r.from.conn; f.claim() {
				go func() { _ = c.askEviction() }() // calls read the error from the finding
			}
			if !f.answer.isAccepted {
				waits = append(waits, f.awaitBriefly)
			}
		}
		if f := r.from.old.verdicts.latest.Load(); r.old.isSought() && f.answer != failed {
			if f.claim() {
				go r.from.search(f.answer)
			}
			// The first step ends most searches, and then a new key needs no second script call.
			if f.answer == unasked {
				waits = append(waits, f.awaitBriefly)
			}
		}
	}
	if deadline, ok := ctx.Deadline(); ok && waits != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Until(deadline)/2)
		defer cancel()
	}
	for _, wait := range waits {
		wait(ctx)
	}
	for i := range requests {
		r := &requests[i]
		if f := r.evictionFinding(); f != nil && f.answer.err != nil {
			return f.answer.err
		}
		if r.old.isSought() {
			r.obey(r.from.old.verdicts.latest.Load().answer)
		}
	}
	return nil
}
