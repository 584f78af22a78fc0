package httplimit

import (
	"fmt"
	"net/http"

	"github.com/weir/weir/internal/inflight"
)

// A refund holds one request's charges until its status is known.
type refund struct {
	handler *handler
	request *http.Request
	charges inflight.Charges
}

// settle refunds the charges if Config.Refund returns true for status.
func (f *refund) settle(status int) {
	if f.handler.Refund(status) {
		f.charges.Refund(f.request.Context(), func(err error) {
			f.handler.report(f.request, fmt.Errorf("httplimit: refunding: %w", err))
		})
	}
}
