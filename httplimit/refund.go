package httplimit

import (
	"context"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"time"

	"github.com/weir/weir"
)

// refundTimeout bounds a refund to a remote backend, which runs even if the
// client has disconnected.
const refundTimeout = time.Second

// A charge is what was taken from one key of one backend.
type charge struct {
	weir.Claim
	taken weir.Decision
}

// chargesOf returns what the claims were charged, summing those on the same
// backend and key as weir.TakeEach does. It leaves out claims that were allowed
// without a charge: free ones, and denials that shadow mode let through.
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

// canCompare reports whether == with b is sure not to panic.
func canCompare(b weir.Backend) bool {
	return reflect.TypeOf(b).Kind() == reflect.Pointer || reflect.ValueOf(b).Comparable()
}

// A refund holds one request's charges until its status is known.
type refund struct {
	handler *handler
	request *http.Request
	charges []charge
}

// settle refunds the charges if Config.Refund returns true for status.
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
