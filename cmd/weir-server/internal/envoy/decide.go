package envoy

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/weir/weir"
)

// The most that a call may have.
const (
	MaxDescriptors = 64
	MaxEntries     = 16   // in a descriptor
	maxText        = 8192 // bytes in the domain, a key or a value
)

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

// ShouldRateLimit charges all of a call's descriptors or none, apart from refunds and debts.
func (s *Service) ShouldRateLimit(ctx context.Context, call *rls.RateLimitRequest) (*rls.RateLimitResponse, error) {
	if err := checkSizes(call); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	hits, r := make([]hit, 0, fewHits), s.current.Load()
	for i, d := range call.GetDescriptors() {
		hits = append(hits, hit{})
		if code, err := s.find(&hits[i], r, call, d); err != nil {
			return nil, status.Errorf(code, "descriptors[%d]: %v", i, err)
		}
	}
	dropReplaced(hits)
	if i := slices.IndexFunc(hits, func(h hit) bool { return h.counts() && h.isRefund && h.rule.Algorithm == weir.AlgorithmSlidingLog }); i >= 0 {
		return nil, status.Errorf(codes.InvalidArgument, "descriptors[%d]: a sliding log cannot tell which call is refunded; use a sliding window", i)
	}
	// Envoy gives up after 20 ms, which is sooner than a guard does. A call that ended with it would
	// never show the guard that Redis has stalled.
	answer, err := decide(context.WithoutCancel(ctx), hits)
	if err != nil {
		return nil, status.Error(codes.Unavailable, err.Error())
	}
	return answer, nil
}

func checkSizes(call *rls.RateLimitRequest) error {
	if n := len(call.GetDomain()); n == 0 || n > maxText {
		return fmt.Errorf("the domain has %d bytes; give one of 1 to %d", n, maxText)
	}
	if n := len(call.GetDescriptors()); n == 0 || n > MaxDescriptors {
		return fmt.Errorf("there are %d descriptors; give 1 to %d", n, MaxDescriptors)
	}
	for i, d := range call.GetDescriptors() {
		if n := len(d.GetEntries()); n > MaxEntries {
			return fmt.Errorf("descriptors[%d] has %d entries; give at most %d", i, n, MaxEntries)
		}
		for _, entry := range d.GetEntries() {
			if key, value := len(entry.GetKey()), len(entry.GetValue()); key == 0 || max(key, value) > maxText {
				return fmt.Errorf("descriptors[%d] has a key of %d bytes with a value of %d; give a key, and at most %d bytes in each", i, key, value, maxText)
			}
		}
	}
	return nil
}

// find fills in the hit of one of a call's descriptors. The code is that of the error.
func (s *Service) find(h *hit, r *rules, call *rls.RateLimitRequest, d *common.RateLimitDescriptor) (codes.Code, error) {
	h.cost, h.isReport, h.isRefund = int64(max(call.GetHitsAddend(), 1)), d.GetHitsAddend() != nil, d.GetIsNegativeHits()
	if h.isReport {
		h.cost = int64(min(d.GetHitsAddend().GetValue(), math.MaxInt64))
	}
	root := r.domains[call.GetDomain()]
	if d.GetLimit() == nil {
		if root != nil {
			h.limit, h.key = root.match(call.GetDomain(), d.GetEntries())
		}
		return codes.OK, nil
	}
	t, err := overrideTerms(call.GetDomain(), d)
	if err != nil || root == nil {
		return codes.InvalidArgument, err
	}
	h.key = keyOf(call.GetDomain(), d.GetEntries())
	if h.limit, err = s.override(r, t); errors.Is(err, errManyPeriods) {
		return codes.InvalidArgument, err
	}
	return codes.Unavailable, err
}

// dropReplaced takes their limits from the hits that another one replaces.
func dropReplaced(hits []hit) {
	var names []string
	for _, h := range hits {
		if h.limit != nil {
			names = append(names, h.replaces...)
		}
	}
	for i := range hits {
		if h := &hits[i]; h.limit != nil && slices.Contains(names, h.rule.Name) {
			h.limit = nil
		}
	}
}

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
			if h.describe(&statuses[i], &each[0]); h.isReport && each[0].Reason != weir.ReasonNone {
				err = errors.Join(err, h.runIntoDebt(ctx))
			}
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

// runIntoDebt charges as much of a hit's cost as the room for debt holds.
func (h *hit) runIntoDebt(ctx context.Context) error {
	for n := min(h.cost, withRoomForDebt(h.rule).Capacity()); n > 0; {
		d, err := h.meter.quiet.TakeContext(ctx, h.key, n)
		if err != nil || d.Allowed || d.Remaining >= n {
			return err
		}
		n = d.Remaining
	}
	return nil
}

// refund gives a hit's cost back as if it had just been charged, and returns where its key then stands.
func (h *hit) refund(ctx context.Context) (weir.Decision, error) {
	d, err := h.meter.quiet.TakeContext(ctx, h.key, 0)
	if d.Level = 0; err == nil {
		err = h.meter.wide.SettleContext(ctx, h.key, d, -h.cost)
	}
	if err == nil {
		d, err = h.meter.quiet.TakeContext(ctx, h.key, 0)
	}
	d.Allowed = true // even if a fallback denies everything
	return d, err
}
