package httplimit

import (
	"net/http"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/admit"
)

// deny answers a request whose claims got the denial d.
func (h *handler) deny(w http.ResponseWriter, r *http.Request, claims []weir.Claim, d weir.Decision) {
	if c := claims[min(int(d.Claim), len(claims)-1)]; hiding(h.Hidden).hides(c) {
		d = admit.Conceal(d)
	} else if !d.Concurrent || h.reporter.showsConcurrency(claims, h.Hidden) {
		h.reporter.write(w.Header(), c.Backend, &d)
	}
	if h.Denied == nil {
		Deny(w, d)
		return
	}
	new(refusal).setDenialHeaders(w.Header(), &d)
	h.Denied(w, r, d)
}
