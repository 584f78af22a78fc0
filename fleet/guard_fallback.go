package fleet

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

// A fallback is the [weir.Backend] that answers a Guard's calls while its own is unavailable.
type fallback struct {
	backend weir.Backend
	mode    Fallback
	retry   time.Duration // the longest RetryAfter of a denial by a rule
	isPlan  bool

	// These are used only by FallbackLocal.
	local  *localLimiter
	recent atomic.Pointer[localShare] // the one that currentShare last returned
}

func newFallback(backend weir.Backend, c GuardConfig) (*fallback, error) {
	s := &fallback{backend: backend, mode: c.Fallback, retry: c.ProbeInterval}
	err := weir.Config{Rules: backend.Rules(), MaxKeys: c.MaxKeys}.Validate()
	if err == nil && c.Fallback == FallbackLocal {
		s.local, err = newLocalLimiter(backend, nodeShare{int64(c.Node), int64(c.Nodes)}, c.MaxKeys)
	}
	if err != nil {
		return nil, fmt.Errorf("fleet: making the fallback: %w", err)
	}
	return s, nil
}

// forPlan returns the fallback for a plan of s's backend.
func (s *fallback) forPlan(backend weir.Backend) (*fallback, error) {
	plan := &fallback{backend: backend, mode: s.mode, retry: s.retry, local: s.local, isPlan: true}
	if s.local == nil {
		return plan, nil
	}
	// Make the local plan now, so that an outage brings no error that this call could give.
	if _, err := plan.currentShare(backend.Rules()); err != nil {
		return nil, err
	}
	return plan, nil
}

func (s *fallback) Rules() []weir.Rule { return s.backend.Rules() }

func (s *fallback) TakeContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	return s.decide(ctx, key, n, true)
}

func (s *fallback) PeekContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	return s.decide(ctx, key, n, false)
}

// decide answers a take, or a peek if charge is false.
func (s *fallback) decide(ctx context.Context, key string, n int64, charge bool) (weir.Decision, error) {
	rules := s.backend.Rules()
	d := decisionOnUnusedKey(rules, n)
	switch {
	case !d.Allowed:
	case s.mode == FallbackDeny:
		s.deny(&d)
	case s.mode == FallbackLocal:
		share, err := s.currentShare(rules)
		if err != nil {
			return weir.Decision{}, err
		}
		// A cost above this node's share is reported as limited rather than
		// impossible, since the backend can allow it once it is back.
		if d = share.decide(ctx, key, n, charge); d.Reason == weir.ReasonLimited || d.Reason == weir.ReasonImpossible {
			d.Reason, d.RetryAfter = weir.ReasonLimited, min(d.RetryAfter, s.retry)
		}
	case charge:
		d.Remaining -= n
	}
	d.Fallback = true
	return d, nil
}

// deny makes d the answer of FallbackDeny.
func (s *fallback) deny(d *weir.Decision) {
	d.Allowed, d.Reason = false, weir.ReasonLimited
	d.Remaining, d.RetryAfter, d.ResetAfter = 0, s.retry, s.retry
}

func (s *fallback) UsageContext(_ context.Context, key string) ([]weir.Decision, error) {
	rules := s.backend.Rules()
	var usage []weir.Decision
	if s.local != nil {
		share, err := s.currentShare(rules)
		if err != nil {
			return nil, err
		}
		usage = share.limiter.Usage(key)
		for i := range usage {
			share.rename(&usage[i])
			usage[i].Fallback = true
		}
		return usage, nil
	}
	for i := range rules {
		d := decisionOnUnusedKey(rules[i:i+1], 0)
		if d.RuleIndex, d.Fallback = uint8(i), true; s.mode == FallbackDeny {
			s.deny(&d)
		}
		usage = append(usage, d)
	}
	return usage, nil
}

func (s *fallback) ReserveContext(ctx context.Context, key string, n int64, maxDelay time.Duration) (*weir.Reservation, error) {
	rules := s.backend.Rules()
	if s.local != nil {
		share, err := s.currentShare(rules)
		if err != nil {
			return nil, err
		}
		return share.limiter.ReserveContext(ctx, key, n, maxDelay)
	}
	onlyBuckets := !slices.ContainsFunc(rules, func(r weir.Rule) bool { return r.Burst == 0 })
	if s.mode == FallbackAllow && onlyBuckets && maxDelay >= 0 && decisionOnUnusedKey(rules, n).Allowed {
		return weir.NewReservation(0, nil), nil
	}
	return new(weir.Reservation), nil
}

func (s *fallback) BlockContext(_ context.Context, key string, d time.Duration) error {
	if s.local == nil {
		return nil
	}
	return s.local.limiter().Block(key, d)
}

func (s *fallback) ResetContext(_ context.Context, key string) error {
	if s.local != nil {
		s.local.limiter().Reset(key)
	}
	return nil
}

func (s *fallback) SettleContext(_ context.Context, key string, taken weir.Decision, delta int64) error {
	if s.local == nil {
		return nil
	}
	share, err := s.currentShare(s.backend.Rules())
	if err == nil {
		share.settle(key, taken, delta)
	}
	return err
}

// currentShare returns this node's share of the backend's rules. seen are those rules, as
// the caller has just read them.
func (s *fallback) currentShare(seen []weir.Rule) (share *localShare, err error) {
	share, root := s.recent.Load(), s.local.current.Load()
	if share != nil && (share == root || share.parent == root) && slices.Equal(seen, share.rules) {
		return share, nil
	}
	if s.isPlan {
		share, err = s.local.followPlan(s.backend)
	} else {
		share, err = s.local.follow()
	}
	s.recent.Store(share)
	return share, err
}

// decisionOnUnusedKey returns what a peek would for a key with no usage. The
// Decision describes the first rule that cannot hold n, or else the rule with the
// smallest capacity.
func decisionOnUnusedKey(rules []weir.Rule, n int64) weir.Decision {
	d := weir.Decision{Allowed: true, UnixNano: time.Now().UnixNano()}
	for i, r := range rules {
		if i == 0 || r.Capacity() < d.Limit {
			d.RuleIndex, d.Rule, d.Limit, d.Remaining = uint8(i), r.Name, r.Capacity(), r.Capacity()
			d.Concurrent = r.Algorithm == weir.AlgorithmConcurrency
		}
		if n < 0 || n > d.Limit {
			d.Allowed, d.Reason, d.RetryAfter = false, weir.ReasonImpossible, weir.Never
			break
		}
	}
	return d
}
