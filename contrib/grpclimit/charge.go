package grpclimit

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/claimlimit"
	"github.com/weir/weir/internal/inflight"
	"github.com/weir/weir/internal/typednil"
)

// A decider is like [weir.TakeEach].
type decider func(context.Context, []weir.Decision, ...weir.Claim) (weir.Decision, error)

// ratesOnly returns a decider that passes over the claims on concurrency rules. A stream
// holds its place from its opening, and a message that needed another could wait for
// its own stream to end. The decider leaves each as it is, so nothing is held.
func ratesOnly(decide func(context.Context, ...weir.Claim) (weir.Decision, error)) decider {
	concurrent := func(c weir.Claim) bool { return inflight.IsConcurrency(c.Backend.Rules()) }
	return func(ctx context.Context, _ []weir.Decision, claims ...weir.Claim) (weir.Decision, error) {
		if slices.ContainsFunc(claims, concurrent) {
			claims = slices.DeleteFunc(slices.Clone(claims), concurrent)
		}
		return decide(ctx, claims...)
	}
}

// charge returns no refusal if call may go on, and then the units to release at its end.
func (c *Config) charge(ctx context.Context, call Call, decide decider) (inflight.Charges, *refusal) {
	claims, err := c.claims(ctx, call)
	if err != nil {
		if s, ok := status.FromError(err); ok && s.Code() != codes.OK {
			return nil, &refusal{err: err}
		}
		c.report(ctx, call, err)
		return nil, &refusal{err: status.Error(codes.Internal, "the rate limit for this call could not be determined")}
	}
	each := make([]weir.Decision, len(claims))
	switch d, err := decide(ctx, each, claims...); {
	case err != nil:
		return nil, c.undecided(ctx, call, err)
	case !d.Allowed:
		return nil, denied(d)
	}
	return inflight.Held(claims, each), nil
}

func (c *Config) release(ctx context.Context, call Call, held inflight.Charges) {
	if err := held.Release(ctx); err != nil {
		c.report(ctx, call, fmt.Errorf("grpclimit: releasing: %w", err))
	}
}

// undecided returns the refusal of a call whose claims ended in err, or nil to fail open.
func (c *Config) undecided(ctx context.Context, call Call, err error) *refusal {
	// A client must not be able to fail open by ending its own call.
	if err := ended(ctx); err != nil {
		return &refusal{err: status.FromContextError(err).Err()}
	}
	if wait := (*weir.WaitError)(nil); errors.As(err, &wait) {
		return denied(wait.Decision)
	}
	c.report(ctx, call, err)
	if c.FailOpen {
		return nil
	}
	return &refusal{err: status.Error(codes.Unavailable, "the rate limiter is unavailable; try again later")}
}

// claims returns what call costs. It checks them itself, as an error from
// TakeAll would be taken for an outage and might fail open.
func (c *Config) claims(ctx context.Context, call Call) ([]weir.Claim, error) {
	if c.Claims == nil {
		key, err := c.Key.orPeer()(ctx, call)
		if err != nil {
			return nil, err
		}
		claim := weir.Claim{Backend: c.Backend, Key: key, N: 1}
		if c.Cost != nil {
			claim.N = c.Cost(ctx, call)
		}
		return []weir.Claim{claim}, nil
	}
	claims, err := c.Claims(ctx, call)
	if err != nil {
		return nil, err
	}
	if len(claims) > claimlimit.Max {
		return nil, fmt.Errorf("grpclimit: Claims returned %d claims; return at most %d", len(claims), claimlimit.Max)
	}
	for i, claim := range claims {
		switch b := claim.Backend; {
		case b == nil:
			return nil, fmt.Errorf("grpclimit: claim %d has a nil Backend; give it one, or leave the claim out", i)
		case typednil.Is(reflect.ValueOf(b)):
			return nil, fmt.Errorf("grpclimit: claim %d has a nil Backend (%T); give it one, or leave the claim out", i, b)
		}
	}
	return claims, nil
}

func (c *Config) report(ctx context.Context, call Call, err error) {
	if c.OnError != nil {
		c.OnError(ctx, call, err)
	}
}

// ended is like ctx.Err, but also compares the deadline with the clock. A socket
// with the same deadline can time out just before the context does.
func ended(ctx context.Context) error {
	if deadline, ok := ctx.Deadline(); ok && ctx.Err() == nil && time.Until(deadline) <= 0 {
		return context.DeadlineExceeded
	}
	return ctx.Err()
}
