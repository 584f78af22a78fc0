package grpclimit

import (
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/callctx"
)

// An interceptor charges calls as its Config says.
type interceptor struct {
	Config
	peers admit.Peers
}

// begin charges a unary call, or the opening of a stream. It returns no refusal if that may
// go on, and then the ticket to release at its end, if it needs one.
func (c *interceptor) begin(ctx context.Context, call Call) (*weir.Ticket, *refusal) {
	claims, r := c.claims(ctx, call)
	if r != nil {
		return nil, r
	}
	each, r := c.charge(ctx, call, claims, 0)
	if !admit.HasPlace(each) {
		return nil, r
	}
	return admit.Hold(ctx, claims, each), nil
}

func (c *interceptor) release(ctx context.Context, call Call, ticket *weir.Ticket) {
	c.report(ctx, call, admit.Release(ticket))
}

// chargeMessage passes over the claims on concurrency rules. A stream holds its place from
// its opening, and a message that needed another could wait for its own stream to end.
func (c *interceptor) chargeMessage(ctx context.Context, call Call) *refusal {
	claims, r := c.claims(ctx, call)
	if r != nil {
		return r
	}
	if slices.ContainsFunc(claims, admit.IsConcurrency) {
		claims = slices.DeleteFunc(slices.Clone(claims), admit.IsConcurrency)
	}
	var maxWait time.Duration
	if c.Messages == MessagesWait {
		maxWait = weir.Never
	}
	_, r = c.charge(ctx, call, claims, maxWait)
	return r
}

// charge returns no refusal if call may go on, and the decision on each claim if it was charged.
func (c *interceptor) charge(ctx context.Context, call Call, claims []weir.Claim, maxWait time.Duration) ([]weir.Decision, *refusal) {
	gate := admit.Gate{MaxWait: maxWait, FailOpen: c.FailOpen, Ban: c.Ban, Peers: &c.peers}
	each := make([]weir.Decision, len(claims))
	var denial weir.Decision
	verdict, err := gate.Admit(ctx, caller{ctx}, claims, each, &denial)
	if verdict == admit.Ended || verdict == admit.Denied && maxWait > 0 && callctx.Ended(ctx) != nil {
		return nil, &refusal{err: status.FromContextError(callctx.Ended(ctx)).Err()}
	}
	c.report(ctx, call, err)
	switch verdict {
	case admit.Allowed:
		return each, nil
	case admit.FailedOpen:
		return nil, nil
	case admit.Denied:
		return nil, denied(denial)
	case admit.Invalid:
		return nil, undetermined()
	}
	return nil, &refusal{err: status.Error(codes.Unavailable, "the rate limiter is unavailable; try again later")}
}

// claims returns what call costs, or its refusal if Key or Claims fails.
func (c *interceptor) claims(ctx context.Context, call Call) ([]weir.Claim, *refusal) {
	find := c.Claims
	if find == nil {
		find = c.loneClaim
	}
	claims, err := find(ctx, call)
	if err == nil {
		return claims, nil
	}
	if s, ok := status.FromError(err); ok && s.Code() != codes.OK {
		return nil, &refusal{err: err}
	}
	c.report(ctx, call, fmt.Errorf("finding the claims: %w", err))
	return nil, undetermined()
}

// loneClaim returns the claim that Backend, Key and Cost describe.
func (c *interceptor) loneClaim(ctx context.Context, call Call) ([]weir.Claim, error) {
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

// report tells OnError of err, unless that is nil.
func (c *interceptor) report(ctx context.Context, call Call, err error) {
	if err != nil && c.OnError != nil {
		c.OnError(ctx, call, fmt.Errorf("grpclimit: %w", err))
	}
}
