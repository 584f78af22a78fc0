package httplimit

import (
	"net/http"

	"github.com/weir/weir"
)

// deny answers a request whose claims got the denial d.
func (h *handler) deny(w http.ResponseWriter, r *http.Request, claims []weir.Claim, d weir.Decision) {
	if c := claims[min(int(d.Claim), len(claims)-1)]; h.hides(c) {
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
