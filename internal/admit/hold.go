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

// Acquire is [Gate.Admit] for a request that came by no connection, and wants a ticket in any case.
// That is never nil. An error beside a denial with a Reason is that of a ban that was not stored.
func (g *Gate) Acquire(ctx context.Context, claims []weir.Claim) (*weir.Ticket, error) {
	if g.LongestWait(claims) == 0 {
		t, err := weir.Acquire(ctx, claims...)
		if err == nil && !t.Allowed && g.Ban != nil {
			err = g.ban(ctx, peer{}, claims, t.Decisions(), &t.Decision)
		}
		return t, err
	}
	each := make([]weir.Decision, len(claims))
	var d weir.Decision
	verdict, err := g.Admit(ctx, nil, claims, each, &d)
	if verdict != Allowed && verdict != Denied {
		d = weir.Decision{}
	}
	return weir.Hold(ctx, d, each, claims...), err
}

// IsOutdated reports whether the backend of some claim, or the one in its Wrapper, says that its rules
// were replaced after the claim was made. A pass may then rest on the wrong numbers, so the caller
// must cancel the charge and make its claims again.
func IsOutdated(claims []weir.Claim) bool {
	for i := range claims {
		backend := claims[i].Backend
		if w, ok := backend.(*weir.Wrapper); ok {
			backend = w.Unwrap()
		}
		if b, ok := backend.(interface{ IsOutdated() bool }); ok && b.IsOutdated() {
			return true
		}
	}
	return false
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
