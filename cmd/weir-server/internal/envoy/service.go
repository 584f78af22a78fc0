// Package envoy is Envoy's rate limit service, version 3, under rules in envoyproxy/ratelimit's YAML.
// It matches descriptors, and leaves the counting to a policy.
//
// That policy has one limit, a counter, for each list of keys and shape of rule. A node's rule is a plan
// of its counter, so that a count stays when its limit changes, or a call overrides it.
package envoy

import (
	"cmp"
	"errors"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"

	"github.com/weir/weir"
	"github.com/weir/weir/monitor"
	"github.com/weir/weir/policy"
)

// A Service answers ShouldRateLimit. It is safe for concurrent use.
type Service struct {
	rls.UnimplementedRateLimitServiceServer
	current atomic.Pointer[rules]
	policy  *policy.Policy
	store   policy.Store

	mu sync.Mutex // guards the rest, and is held while the policy changes or a meter is made
	// spare has the counters that overrides have used, with their rules for when no node has them.
	spare   map[string]weir.Rule
	shadows shadowMonitors
}

// rules is a Config that is in force.
type rules struct {
	*Config
	counters map[string]weir.Rule // those of its nodes

	mu        sync.RWMutex
	overrides map[terms]*limit // the recent ones
}

// Open returns a Service that keeps its counts in a store, apart from those of any policy there.
func Open(c *Config, store policy.Store, o policy.Options) (_ *Service, err error) {
	if store.Dir != "" {
		store.Dir = filepath.Join(store.Dir, "envoy")
	} else if store.Redis != "" {
		store.Prefix = cmp.Or(store.Prefix, "weir") + ":(envoy)"
	}
	s := &Service{store: store, spare: map[string]weir.Rule{}}
	if s.policy, err = policy.Open(describePolicy(store, c.counters(), s.spare), o); err != nil {
		return nil, err
	}
	if err := s.Reload(c); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// Close saves the counts, as [policy.Policy.Close] does.
func (s *Service) Close() error { return s.policy.Close() }

// Monitors returns one for each counter, and one more if it has nodes in shadow mode.
func (s *Service) Monitors() []*monitor.Monitor {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.AppendSeq(s.policy.Monitors(), maps.Values(s.shadows))
}

// Reload puts c in force, under live traffic. If it returns an error, nothing has changed.
func (s *Service) Reload(c *Config) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	next := &rules{Config: c, counters: c.counters(), overrides: map[terms]*limit{}}
	// Until every meter has been made, the old counters stay as well.
	old, both := cmp.Or(s.current.Load(), next), maps.Clone(next.counters)
	maps.Copy(both, old.counters)
	if err := s.setCounters(both); err != nil {
		return err
	}
	shadows, err := s.setMeters(c.limits)
	if err != nil {
		return errors.Join(err, s.setCounters(old.counters))
	}
	s.current.Store(next)
	s.shadows = shadows
	return s.setCounters(next.counters)
}

// setCounters gives the policy these counters and the spare ones. The caller holds s.mu.
func (s *Service) setCounters(counters map[string]weir.Rule) error {
	return s.policy.Reload(describePolicy(s.store, counters, s.spare))
}
