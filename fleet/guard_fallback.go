package fleet

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

// A fallback decides in place of a backend.
type fallback struct {
	backend weir.Backend
	mode    Fallback
	retry   time.Duration // the longest wait that a rule's denial asks for

	// For FallbackLocal alone.
	local        *weir.Limiter
	share        nodeShare
	rulesMu      sync.Mutex                  // held to change local's rules
	backendRules atomic.Pointer[[]weir.Rule] // what they are a share of; stored after them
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
	// A cost above the share is not impossible: the backend can hold it.
	if d.Reason == weir.ReasonLimited || d.Reason == weir.ReasonImpossible {
		d.Reason, d.RetryAfter = weir.ReasonLimited, min(d.RetryAfter, s.retry)
	}
	return d
}

// syncRules gives the local limiter its share of the backend's rules, if the
// rules just seen there are new.
func (s *fallback) syncRules(seen []weir.Rule) error {
	if slices.Equal(seen, *s.backendRules.Load()) {
		return nil
	}
	s.rulesMu.Lock()
	defer s.rulesMu.Unlock()
	rules := s.backend.Rules() // those seen may be older than another caller's
	if slices.Equal(rules, *s.backendRules.Load()) {
		return nil
	}
	if err := s.local.SetRules(s.share.ofRules(rules)...); err != nil {
		return fmt.Errorf("fleet: the fallback cannot follow the backend's rules: %w", err)
	}
	s.backendRules.Store(&rules)
	return nil
}

// decisionOnUnusedKey is a peek at a key with nothing in use. It describes the
// first rule that cannot hold n, or else the smallest.
func decisionOnUnusedKey(rules []weir.Rule, n int64) weir.Decision {
	d := weir.Decision{Allowed: true, UnixNano: time.Now().UnixNano()}
	for i, r := range rules {
		if i == 0 || r.Capacity() < d.Limit {
			d.RuleIndex, d.Rule, d.Limit, d.Remaining = uint8(i), r.Name, r.Capacity(), r.Capacity()
		}
		if n < 0 || n > d.Limit {
			d.Allowed, d.Reason, d.RetryAfter = false, weir.ReasonImpossible, weir.Never
			break
		}
	}
	return d
}
