package fleet

import (
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

// A fallback answers a Guard's calls while its backend is unavailable.
type fallback struct {
	backend weir.Backend
	mode    Fallback
	retry   time.Duration // the longest RetryAfter of a denial by a rule

	// These are used only by FallbackLocal.
	local  *localLimiter
	isPlan bool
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

// decide answers a take, or a peek if charge is false.
func (s *fallback) decide(key string, n int64, charge bool) (weir.Decision, error) {
	rules := s.backend.Rules()
	d := decisionOnUnusedKey(rules, n)
	switch {
	case !d.Allowed:
	case s.mode == FallbackDeny:
		d.Allowed, d.Reason = false, weir.ReasonLimited
		d.Remaining, d.RetryAfter, d.ResetAfter = 0, s.retry, s.retry
	case s.mode == FallbackLocal:
		share, err := s.currentShare(rules)
		if err != nil {
			return weir.Decision{}, err
		}
		// A cost above this node's share is reported as limited rather than
		// impossible, since the backend can allow it once it is back.
		if d = share.decide(key, n, charge); d.Reason == weir.ReasonLimited || d.Reason == weir.ReasonImpossible {
			d.Reason, d.RetryAfter = weir.ReasonLimited, min(d.RetryAfter, s.retry)
		}
	case charge:
		d.Remaining -= n
	}
	d.Fallback = true
	return d, nil
}

// settle corrects a call that decide allowed.
func (s *fallback) settle(key string, taken weir.Decision, delta int64) error {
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
