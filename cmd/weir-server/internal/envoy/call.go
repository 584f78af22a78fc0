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

	"github.com/weir/weir"
)

// This file checks a call, and turns its descriptors into hits.

// The most that a call may have.
const (
	MaxDescriptors = 64
	MaxEntries     = 16 // in a descriptor
	// maxText is the bytes in the domain, a key or a value. It is above Envoy's default for all of a
	// request's headers: Envoy lets a request pass if its call fails, so a client must not be able to cause that.
	maxText = 64 << 10
)

// ShouldRateLimit charges all of a call's descriptors or none, apart from refunds and debts.
func (s *Service) ShouldRateLimit(ctx context.Context, call *rls.RateLimitRequest) (*rls.RateLimitResponse, error) {
	if err := checkSizes(call); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	hits, r := make([]hit, 0, fewHits), s.current.Load()
	for i, d := range call.GetDescriptors() {
		hits = append(hits, hit{})
		if err := s.find(&hits[i], r, call, d); errors.Is(err, errNoMeter) {
			return nil, status.Errorf(codes.Unavailable, "descriptors[%d]: %v", i, err)
		} else if err != nil {
			return nil, status.Errorf(codes.InvalidArgument, "descriptors[%d]: %v", i, err)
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

// find fills in the hit of one of a call's descriptors.
func (s *Service) find(h *hit, r *rules, call *rls.RateLimitRequest, d *common.RateLimitDescriptor) error {
	h.cost, h.isReport, h.isRefund = int64(max(call.GetHitsAddend(), 1)), d.GetHitsAddend() != nil, d.GetIsNegativeHits()
	if h.isReport {
		h.cost = int64(min(d.GetHitsAddend().GetValue(), math.MaxInt64))
	}
	root := r.domains[call.GetDomain()]
	if d.GetLimit() == nil {
		if root != nil {
			h.limit, h.key = root.match(call.GetDomain(), d.GetEntries())
		}
		return nil
	}
	t, err := overrideTerms(call.GetDomain(), d)
	if err != nil || root == nil {
		return err
	}
	h.key = keyOf(call.GetDomain(), d.GetEntries())
	h.limit, err = s.override(r, t)
	return err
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
