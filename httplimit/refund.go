package httplimit

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/weir/weir"
)

// refundTimeout bounds giving back to a remote backend, which goes on even if
// the client has gone.
const refundTimeout = time.Second

// A charge is what was taken from one key of one backend.
type charge struct {
	weir.Claim
	taken weir.Decision
}

// chargesOf sums duplicate claims, as they were when taken. It leaves out those
// that passed uncharged: free ones, and denials that shadow mode let through.
func chargesOf(claims []weir.Claim, each []weir.Decision) []charge {
	charges := make([]charge, 0, len(claims))
	for i, c := range claims {
		if c.N <= 0 || each[i].Reason != weir.ReasonNone {
			continue
		}
		same := func(o charge) bool { return o.Key == c.Key && canCompare(c.Backend) && o.Backend == c.Backend }
		if j := slices.IndexFunc(charges, same); j >= 0 {
			charges[j].N += c.N
		} else {
			charges = append(charges, charge{c, each[i]})
		}
	}
	return charges
}

// A refund is what one request may be given back.
type refund struct {
	handler *handler
	request *http.Request
	charges []charge
}

// settle gives the charges back if the status earns it.
func (f *refund) settle(status int) {
	if !f.handler.Refund(status) {
		return
	}
	for i := range f.charges {
		if err := f.charges[i].giveBack(f.request.Context()); err != nil {
			f.handler.report(f.request, fmt.Errorf("httplimit: refunding: %w", err))
		}
	}
}

func (c *charge) giveBack(ctx context.Context) error {
	if _, local := c.Backend.(*weir.Limiter); !local {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), refundTimeout)
		defer cancel()
	}
	return c.Backend.SettleContext(ctx, c.Key, c.taken, -c.N)
}
