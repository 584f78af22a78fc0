package httplimit

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/admit"
)

// Decisions returns the Decision on each claim of the request whose context is ctx, in the
// order of the claims. It needs [Config].Receipts; of stacked middlewares, the innermost
// with that setting answers. A request that was exempt, or failed open, has none.
func Decisions(ctx context.Context) []weir.Decision {
	if rc, ok := ctx.Value(receiptKey{}).(*receipt); ok && len(rc.each) > 0 {
		return slices.Clone(rc.each)
	}
	return nil
}

// Claims returns the claims that [Decisions] are about. It is nil only if ctx has no receipt.
func Claims(ctx context.Context) []weir.Claim {
	if rc, ok := ctx.Value(receiptKey{}).(*receipt); ok {
		return append([]weir.Claim{}, rc.claims...)
	}
	return nil
}

// Settle replaces the cost of one of a request's claims with its real cost, such as the
// tokens that a language model used. ctx is the request's context, and claim is an index
// as for [Decisions]. It does nothing if the request has no Decisions.
//
// A claim can be settled once, and then costs that much whatever [Config].Refund says.
// The correction is made as by [weir.Limiter.Settle], even if the client has gone.
//
// The quota's headers show what the estimate left.
func Settle(ctx context.Context, claim int, cost int64) error {
	rc, ok := ctx.Value(receiptKey{}).(*receipt)
	switch {
	case !ok:
		return errors.New("httplimit: the context has no receipt; set Config.Receipts, and pass the request's context")
	case cost < 0:
		return fmt.Errorf("httplimit: the cost is %d; give all that the claim should cost, not the difference", cost)
	case len(rc.claims) == 0:
		return nil
	case claim < 0 || claim >= len(rc.claims):
		return fmt.Errorf("httplimit: there is no claim %d; give an index from 0 to %d", claim, len(rc.claims)-1)
	case rc.each[claim].Concurrent:
		return fmt.Errorf("httplimit: claim %d is on a concurrency rule, whose units are released when the request ends; do not settle it", claim)
	}
	return rc.settle(claim, cost)
}

type receiptKey struct{}

// A receipt is what an allowed request was charged, for as long as that may change.
type receipt struct {
	handler *handler
	request *http.Request
	claims  []weir.Claim
	each    []weir.Decision
	// Room for those two, which spares most requests the allocations.
	oneClaim    [1]weir.Claim
	oneDecision [1]weir.Decision

	ticket  *weir.Ticket // nil if the receipt is only for the headers
	holders atomic.Int32 // of the request's place: the handler, and a hijacked connection

	mu       sync.Mutex // guards the rest, and is held while the ticket is corrected
	settled  uint64     // a bit for each claim
	refunded bool       // every rate claim that was not settled by then
}

// open fills in a receipt, whose one holder is the handler.
func (rc *receipt) open(h *handler, r *http.Request, claims []weir.Claim, each []weir.Decision) {
	rc.handler, rc.request = h, r
	rc.claims, rc.each = append(rc.oneClaim[:0], claims...), append(rc.oneDecision[:0], each...)
	rc.holders.Store(1)
	if len(claims) > 0 && (h.Refund != nil || h.Receipts || admit.HasPlace(each)) {
		rc.ticket = admit.Hold(r.Context(), claims, each)
	}
}

// leave is called once by each holder. The last releases the request's place.
func (rc *receipt) leave() {
	if rc.holders.Add(-1) == 0 {
		rc.handler.report(rc.request, admit.Release(rc.ticket))
	}
}

func (rc *receipt) settle(i int, cost int64) (err error) {
	rc.mu.Lock()
	defer rc.mu.Unlock()
	if rc.settled&(1<<i) != 0 {
		return fmt.Errorf("httplimit: claim %d is settled already; settle it once, with its whole cost", i)
	}
	rc.settled |= 1 << i
	if rc.refunded {
		// The ticket is done with the claim, which now stands as if it had been free.
		free := weir.Claim{Backend: rc.claims[i].Backend, Key: rc.claims[i].Key}
		err = admit.Hold(rc.request.Context(), []weir.Claim{free}, rc.each[i:i+1]).Settle(0, cost)
	} else {
		err = rc.ticket.Settle(i, cost)
	}
	if err != nil {
		return fmt.Errorf("httplimit: settling claim %d: %w", i, err)
	}
	return nil
}

// refund gives back the rate claims that the handler has not settled.
func (rc *receipt) refund() error {
	rc.mu.Lock()
	defer rc.mu.Unlock()
	rc.refunded = true
	if err := rc.ticket.Refund(); err != nil {
		return fmt.Errorf("refunding: %w", err)
	}
	return nil
}
