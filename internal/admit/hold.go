package admit

import (
	"context"
	"fmt"

	"github.com/weir/weir"
)

// HasPlace reports whether an allowed request with these decisions is under a concurrency
// rule, and so needs a ticket to renew and release its place.
func HasPlace(each []weir.Decision) bool {
	for i := range each {
		if each[i].Concurrent {
			return true
		}
	}
	return false
}

// Hold returns the ticket of an allowed request.
func Hold(ctx context.Context, claims []weir.Claim, each []weir.Decision) *weir.Ticket {
	return weir.Hold(ctx, weir.Decision{Allowed: true}, each, claims...)
}

// Release frees the place of a request, whose ticket is nil if it needed none.
func Release(t *weir.Ticket) error {
	if t == nil {
		return nil
	}
	if err := t.Release(); err != nil {
		return fmt.Errorf("releasing: %w", err)
	}
	return nil
}

// IsMissing reports whether b is nil, or the nil Limiter of a weir.New that failed.
func IsMissing(b weir.Backend) bool { return b == nil || b == (*weir.Limiter)(nil) }

// IsConcurrency reports whether a claim is on a concurrency rule, which always stands alone.
func IsConcurrency(c weir.Claim) bool {
	if IsMissing(c.Backend) {
		return false
	}
	rules := c.Backend.Rules()
	return len(rules) == 1 && rules[0].Algorithm == weir.AlgorithmConcurrency
}
