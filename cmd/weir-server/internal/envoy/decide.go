package envoy

import (
	"context"
	"errors"
	"math"
	"slices"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/weir/weir"
)

// This file charges and refunds the hits of a call, and makes its answer.

// fewHits is how many descriptors a call can have without an allocation for them.
const fewHits = 4

// A hit is what one descriptor asks for.
type hit struct {
	*limit // nil if none applies
	key    string
	cost   int64
	// isReport says that the descriptor has its own cost, which may have been spent already.
	isReport, isRefund bool
}

func (h *hit) counts() bool { return h.limit != nil && h.meter != nil }

// A hitStatus is a status with room for its duration, so that a call's statuses take one allocation.
type hitStatus struct {
	rls.RateLimitResponse_DescriptorStatus
	reset durationpb.Duration
}

// decide makes the refunds, and then charges the other hits together.
func decide(ctx context.Context, hits []hit) (*rls.RateLimitResponse, error) {
	answer := &rls.RateLimitResponse{OverallCode: rls.RateLimitResponse_OK, Statuses: make([]*rls.RateLimitResponse_DescriptorStatus, len(hits))}
	statuses, claims := make([]hitStatus, len(hits)), make([]weir.Claim, 0, fewHits)
	for i := range hits {
		h, own := &hits[i], &statuses[i]
		switch own.Code, answer.Statuses[i] = rls.RateLimitResponse_OK, &own.RateLimitResponse_DescriptorStatus; {
		case h.limit == nil:
		case h.isUnlimited():
			own.LimitRemaining = math.MaxUint32
		case h.isRefund:
			d, err := h.refund(ctx)
			if err != nil {
				return nil, err
			}
			h.describe(own, &d)
		default:
			claims = append(claims, h.claim())
		}
	}
	each := slices.Grow(make([]weir.Decision, 0, fewHits), len(claims))[:len(claims)]
	overall, err := weir.TakeEach(ctx, each, claims...)
	if err != nil {
		return nil, err
	}
	if !overall.Allowed {
		answer.OverallCode = rls.RateLimitResponse_OVER_LIMIT
	}
	for i := range hits {
		if h := &hits[i]; h.counts() && !h.isRefund {
			if h.isReport && each[0].Reason != weir.ReasonNone {
				err = errors.Join(err, h.runIntoDebt(ctx, &each[0]))
			}
			h.describe(&statuses[i], &each[0])
			each = each[1:]
		}
	}
	return answer, err
}

// claim returns that of a hit. A cost of 0 passes while the room for debt is untouched.
func (h *hit) claim() weir.Claim {
	if h.cost == 0 {
		return weir.Claim{Backend: h.meter.wide, Key: h.key, Leave: max(h.rule.Capacity(), 1)}
	}
	return weir.Claim{Backend: h.meter.own, Key: h.key, N: h.cost}
}

// describe sets the status of a hit that got the decision d.
func (h *hit) describe(own *hitStatus, d *weir.Decision) {
	own.CurrentLimit, own.DurationUntilReset, own.reset.Seconds = h.meter.shown, &own.reset, secondsToReset(h.rule, d)
	switch {
	case !d.Allowed:
		own.Code = rls.RateLimitResponse_OVER_LIMIT
	case d.Reason != weir.ReasonNone: // it is over, in shadow mode
	case h.cost == 0 || h.isRefund: // so half of d's limit is the room for debt
		own.LimitRemaining = clamp(d.Remaining - (d.Limit+1)/2)
	default:
		own.LimitRemaining = clamp(d.Remaining)
	}
}

// runIntoDebt charges as much of a hit's cost as the room for debt holds, and updates the ResetAfter of its denial.
func (h *hit) runIntoDebt(ctx context.Context, denial *weir.Decision) error {
	for n := min(h.cost, withRoomForDebt(h.rule).Capacity()); n > 0; {
		d, err := h.meter.quiet.TakeContext(ctx, h.key, n)
		if denial.ResetAfter = d.ResetAfter; err != nil || d.Allowed || d.Remaining >= n {
			return err
		}
		n = d.Remaining
	}
	return nil
}

// refund gives a hit's cost back as if it had just been charged, and returns where its key then stands.
func (h *hit) refund(ctx context.Context) (weir.Decision, error) {
	d, err := h.meter.quiet.TakeContext(ctx, h.key, 0)
	// A bucket gives back no more than the Level. Without one its capacity would stand in, which may have been lowered.
	if d.Level = h.cost; err == nil {
		err = h.meter.wide.SettleContext(ctx, h.key, d, -h.cost)
	}
	if err == nil {
		d, err = h.meter.quiet.TakeContext(ctx, h.key, 0)
	}
	d.Allowed = true // even if a fallback denies everything
	return d, err
}
