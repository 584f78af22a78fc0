package fleet

import (
	"fmt"
	"slices"
	"sync"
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
	local        *weir.Limiter
	share        nodeShare
	rulesMu      sync.Mutex                  // held to change local's rules
	backendRules atomic.Pointer[[]weir.Rule] // the rules that local has a share of; stored after local is updated
}

func newFallback(backend weir.Backend, c GuardConfig) (*fallback, error) {
	s := &fallback{backend: backend, mode: c.Fallback, retry: c.ProbeInterval, share: nodeShare{int64(c.Node), int64(c.Nodes)}}
	rules := backend.Rules()
	config := weir.Config{Rules: s.share.ofRules(rules), MaxKeys: c.MaxKeys}
	err := config.Validate()
	if err == nil && c.Fallback == FallbackLocal {
		s.local, err = weir.New(config)
	}
	if err != nil {
		return nil, fmt.Errorf("fleet: making the fallback: %w", err)
	}
	s.backendRules.Store(&rules)
	return s, nil
}

// forPlan returns the fallback for a plan of s's backend.
func (s *fallback) forPlan(backend weir.Backend) (*fallback, error) {
	plan := &fallback{backend: backend, mode: s.mode, retry: s.retry, share: s.share}
	if s.local == nil {
		return plan, nil
	}
	// The local limiter may still have rules that the plan's do not pair with.
	err := s.syncRules(s.backend.Rules())
	if err != nil {
		return nil, err
	}
	rules := backend.Rules()
	if plan.local, err = s.local.WithRules(s.share.ofRules(rules)...); err != nil {
		return nil, fmt.Errorf("fleet: making the plan's fallback: %w", err)
	}
	plan.backendRules.Store(&rules)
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
		if err := s.syncRules(rules); err != nil {
			return weir.Decision{}, err
		}
		d = s.decideLocally(key, n, charge)
	case charge:
		d.Remaining -= n
	}
	d.Fallback = true
	return d, nil
}

func (s *fallback) decideLocally(key string, n int64, charge bool) (d weir.Decision) {
	if charge {
		d = s.local.Take(key, n)
	} else {
		d = s.local.Peek(key, n)
	}
	// A cost above this node's share is reported as limited rather than
	// impossible, since the backend can allow it once it is back.
	if d.Reason == weir.ReasonLimited || d.Reason == weir.ReasonImpossible {
		d.Reason, d.RetryAfter = weir.ReasonLimited, min(d.RetryAfter, s.retry)
	}
	return d
}

// syncRules updates the local limiter's share if seen, the rules just read from
// the backend, differ from those that the share was computed from.
func (s *fallback) syncRules(seen []weir.Rule) error {
	if slices.Equal(seen, *s.backendRules.Load()) {
		return nil
	}
	s.rulesMu.Lock()
	defer s.rulesMu.Unlock()
	rules := s.backend.Rules() // read again: another caller may have applied newer rules than seen
	if slices.Equal(rules, *s.backendRules.Load()) {
		return nil
	}
	if err := s.local.SetRules(s.share.ofRules(rules)...); err != nil {
		return fmt.Errorf("fleet: the fallback cannot follow the backend's rules: %w", err)
	}
	s.backendRules.Store(&rules)
	return nil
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
