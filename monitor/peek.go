package monitor

import (
	"context"
	"time"

	"github.com/weir/weir"
)

// undoTimeout bounds the refund in peek, which runs even if the caller's context
// has ended.
const undoTimeout = time.Second

// peek decides without charging, on any backend. It relies on two guarantees of
// every weir.Backend: a cost of 0 writes nothing, and a denial charges nothing.
func peek(ctx context.Context, b weir.Backend, key string, n int64) (weir.Decision, error) {
	if peeker, ok := b.(weir.Peeker); ok {
		return peeker.PeekContext(ctx, key, n)
	}
	d, err := b.TakeContext(ctx, key, 0)
	if err != nil || n == 0 || d.Allowed && n > 0 && n <= d.Remaining {
		return d, err
	}
	if d, err = b.TakeContext(ctx, key, n); err != nil || !d.Allowed || isShadowAllowed(&d) {
		return d, err
	}
	// Units became available between the two calls, so the second was charged.
	// Refund it.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoTimeout)
	defer cancel()
	err = b.SettleContext(ctx, key, d, -n)
	d.Remaining = min(d.Remaining+n, d.Limit)
	return d, err
}
