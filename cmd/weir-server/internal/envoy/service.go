// Package envoy is Envoy's rate limit service, version 3, under rules in envoyproxy/ratelimit's YAML.
// It matches descriptors, and leaves the counting to a policy.
//
// That policy has one limit, a counter, for each list of keys and shape of rule. A node's rule is a plan
// of its counter, so that a count stays when its limit changes, or a call overrides it.
package envoy

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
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
	// spare has the counters for overrides that no node's counter suits, with their rules.
	spare map[string]weir.Rule
	// shadows has the monitors of nodes in shadow mode, by the monitor of their counter.
	shadows map[*monitor.Monitor]*monitor.Monitor
}

// rules is a Config that is in force.
type rules struct {
	*Config
	counters map[string]weir.Rule // those of its nodes

	mu        sync.RWMutex
	overrides map[terms]*limit // the recent ones
}

// terms are what makes one meter differ from another.
type terms struct {
	counter string
	rule    weir.Rule
	shadow  bool
}

// A meter charges a counter by one rule.
type meter struct {
	own weir.Backend
	// wide has room for debt, and quiet is the same without the monitor.
	wide, quiet weir.Backend
	shown       *rls.RateLimitResponse_RateLimit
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

// Reload puts c in force, under live traffic.
func (s *Service) Reload(c *Config) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	next := &rules{Config: c, counters: c.counters(), overrides: map[terms]*limit{}}
	// Until every meter has been made, the old counters stay as well.
	both := next.counters
	if old := s.current.Load(); old != nil {
		both = maps.Clone(next.counters)
		maps.Copy(both, old.counters)
	}
	if err := s.policy.Reload(describePolicy(s.store, both, s.spare)); err != nil {
		return err
	}
	meters, shadows := map[terms]*meter{}, map[*monitor.Monitor]*monitor.Monitor{}
	for _, l := range c.limits {
		if meters[l.terms] == nil {
			if meters[l.terms], err = s.newMeter(l.terms, shadows); err != nil {
				return err
			}
		}
		l.meter = meters[l.terms]
	}
	s.current.Store(next)
	s.shadows = shadows
	return s.policy.Reload(describePolicy(s.store, next.counters, s.spare))
}

// newMeter returns the meter of some terms. It adds any monitor for shadow mode to shadows. The caller holds s.mu.
func (s *Service) newMeter(t terms, shadows map[*monitor.Monitor]*monitor.Monitor) (_ *meter, err error) {
	watcher := s.monitorOf(t.counter)
	if counter := watcher; t.shadow {
		if watcher = cmp.Or(shadows[counter], s.shadows[counter]); watcher == nil {
			watcher, err = monitor.New(counter.Unwrap(), monitor.Config{Name: t.counter + " (shadow)", Shadow: true, TopKeys: -1})
		}
		if shadows[counter] = watcher; err != nil {
			return nil, err
		}
	}
	m := &meter{shown: describe(t.rule)}
	if m.own, err = watcher.WithRules(t.rule); err != nil {
		return nil, fmt.Errorf("rule %q: %w", t.rule, err)
	}
	if m.quiet, err = weir.WithRules(watcher.Unwrap(), withRoomForDebt(t.rule)); err != nil {
		return nil, fmt.Errorf("rule %q: %w", t.rule, err)
	}
	m.wide = watcher.WithBackend(m.quiet)
	return m, nil
}

func (s *Service) monitorOf(counter string) *monitor.Monitor {
	all := s.policy.Monitors()
	return all[slices.IndexFunc(all, func(m *monitor.Monitor) bool { return m.Name() == counter })]
}

// counters returns the rule of each counter that c needs. That is its largest plan's, by which a full table evicts.
func (c *Config) counters() map[string]weir.Rule {
	counters := map[string]weir.Rule{}
	for _, l := range c.limits {
		if r, ok := counters[l.counter]; !ok || r.Capacity() < l.rule.Capacity() {
			counters[l.counter] = l.rule
		}
	}
	return counters
}

// maxCounters leaves a policy room for the old ones beside them in a reload, and for the spare ones.
const maxCounters = 480

func (c *Config) validate() error {
	counters := c.counters()
	if len(counters) > maxCounters {
		return fmt.Errorf("there are %d different pairs of a list of keys and a unit or algorithm; use at most %d", len(counters), maxCounters)
	}
	return describePolicy(policy.Store{}, counters, map[string]weir.Rule{}).Validate()
}

// HasQuota reports whether some rule has a period of a day or more.
func (c *Config) HasQuota() bool {
	return slices.ContainsFunc(c.limits, func(l *limit) bool { return l.rule.Period >= day })
}

// describePolicy returns the policy that has the counters. If there is none it adds a spare one, since a policy needs a limit.
func describePolicy(store policy.Store, counters, spare map[string]weir.Rule) policy.Config {
	if len(counters)+len(spare) == 0 {
		name, rule := spareFor(weir.FixedWindow(0, units[len(units)-1].length))
		spare[name] = rule
	}
	c := policy.Config{Store: store}
	for _, all := range []map[string]weir.Rule{counters, spare} {
		for _, name := range slices.Sorted(maps.Keys(all)) {
			// No request is matched by the policy. Without a match, it would expect each to have every limit.
			c.Limits = append(c.Limits, policy.Limit{Name: name, Match: map[string][]string{"counter": {name}}, Rules: []weir.Rule{all[name].Named(name)}})
		}
	}
	return c
}

// spareFor returns the name and rule of the spare counter for an override.
func spareFor(override weir.Rule) (string, weir.Rule) {
	override.Limit = math.MaxUint32
	return "(overrides) " + shapeOf(override), override
}

// CheckStore returns the error that Open would for the store itself.
func CheckStore(store policy.Store) error {
	return describePolicy(store, nil, map[string]weir.Rule{}).Validate()
}
