package httplimit

import (
	"fmt"
	"net/http"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/inflight"
)

// deny answers a denied request. d is the decision on all the claims, and each on each.
func (h *handler) deny(w http.ResponseWriter, r *http.Request, claims []weir.Claim, each []weir.Decision, d weir.Decision) {
	denier := min(int(d.Claim), len(claims)-1)
	// A client that gave up waiting was not refused.
	if h.Ban != nil && (h.MaxWait == 0 || r.Context().Err() == nil) {
		each[denier] = d
		h.ban(r, claims, each, &d)
	}
	if c := claims[denier]; h.hides(c) {
		d = weir.Decision{Reason: d.Reason, Claim: d.Claim, RetryAfter: d.RetryAfter, UnixNano: d.UnixNano}
	} else if !d.Concurrent || h.showsConcurrency(claims) {
		h.reporter.write(w.Header(), c.Backend, &d)
	}
	if h.Denied == nil {
		Deny(w, d)
		return
	}
	new(refusal).setDenialHeaders(w.Header(), &d)
	h.Denied(w, r, d)
}

// ban blocks the key of each claim that exceeded a rule, and lengthens d's wait to match.
// It spares a key that is banned already, and a claim that would only have waited, but for
// another claim or the request's deadline.
func (h *handler) ban(r *http.Request, claims []weir.Claim, each []weir.Decision, d *weir.Decision) {
	deadline, limited := r.Context().Deadline()
	for i, c := range claims {
		if own := &each[i]; own.Allowed || own.Reason != weir.ReasonLimited || own.Fallback || h.hides(c) {
			continue
		}
		wait := each[i].RetryAfter
		if wait < h.MaxWait && (i != int(d.Claim) || limited && wait >= time.Until(deadline)) || isBanned(c.Key, claims, each) {
			continue
		}
		length := min(h.Ban(c), weir.Never)
		if length <= 0 {
			continue
		}
		if err := inflight.Block(r.Context(), c, length); err != nil {
			h.report(r, fmt.Errorf("httplimit: banning: %w", err))
			continue
		}
		d.Remaining, d.RetryAfter = 0, max(d.RetryAfter, length)
	}
}

// isBanned reports whether one of the claims on key was denied by a block.
func isBanned(key string, claims []weir.Claim, each []weir.Decision) bool {
	for i := range claims {
		if !each[i].Allowed && each[i].Reason == weir.ReasonBlocked && claims[i].Key == key {
			return true
		}
	}
	return false
}
