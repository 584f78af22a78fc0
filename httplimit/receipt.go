package httplimit

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/inflight"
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

// Settle replaces the cost of one of a request's claims with its real cost, such as the
// tokens that a language model used. ctx is the request's context, and claim is an index
// as for [Decisions]. It does nothing if the request has no Decisions.
//
// A claim can be settled once, and then costs that much whatever [Config].Refund says.
// The correction is made as by [weir.Limiter.Settle], even if the client has gone.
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
		return fmt.Errorf("httplimit: claim %d is on a concurrency rule, whose units are released when the handler returns; do not settle it", claim)
	}
	return rc.settle(ctx, claim, cost)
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

	mu       sync.Mutex
	settled  claimSet
	refunded bool // every rate claim that was not settled by then
}

func (rc *receipt) settle(ctx context.Context, i int, cost int64) error {
	rc.mu.Lock()
	again, refunded := rc.settled.has(i), rc.refunded
	rc.settled |= 1 << i
	rc.mu.Unlock()
	if again {
		return fmt.Errorf("httplimit: claim %d is settled already; settle it once, with its whole cost", i)
	}
	if !refunded {
		cost -= rc.claims[i].N
	}
	if err := inflight.Settle(ctx, rc.claims[i], &rc.each[i], cost); err != nil {
		return fmt.Errorf("httplimit: settling claim %d: %w", i, err)
	}
	return nil
}

// refund gives back the rate claims that the handler has not settled, if Config.Refund
// returns true for status. It is called once.
func (rc *receipt) refund(status int) {
	if rc.handler.Refund == nil || !rc.handler.Refund(status) {
		return
	}
	var charges inflight.Charges
	rc.mu.Lock()
	rc.refunded = true
	for i, c := range rc.claims {
		if !rc.settled.has(i) && !rc.each[i].Concurrent {
			charges = charges.With(c, &rc.each[i])
		}
	}
	rc.mu.Unlock()
	charges.Refund(rc.request.Context(), func(err error) {
		rc.handler.report(rc.request, fmt.Errorf("httplimit: refunding: %w", err))
	})
}

// A claimSet has a bit for each of a request's claims.
type claimSet uint64

func (s claimSet) has(i int) bool { return s>>i&1 != 0 }
