package envoy

import (
	"errors"
	"fmt"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
)

// This file finds the limit of a descriptor that brings its own.

const (
	// maxSpare bounds the periods that overrides have and no node has for their keys.
	maxSpare = 32
	// maxOverrides bounds the meters that are kept for them. The others are made again.
	maxOverrides = 4096
)

// errNoMeter is wrapped by the errors that are the store's fault, and not the call's.
var errNoMeter = errors.New("its limit cannot be counted")

// overrideTerms returns those of a descriptor's override, with the counter that a node of the same keys would have.
func overrideTerms(domain string, d *common.RateLimitDescriptor) (t terms, err error) {
	override, multiplier := d.GetLimit(), uint32(1)
	if given := override.GetUnitMultiplier(); given != nil {
		multiplier = given.GetValue()
	}
	length := unitLength(override.GetUnit().String())
	if length == 0 {
		return t, errors.New("its limit has no unit; give SECOND, MINUTE, HOUR, DAY, MONTH or YEAR")
	}
	if t.rule, err = fixedWindow(override.GetRequestsPerUnit(), length, multiplier); err != nil {
		return t, err
	}
	keys := make([]string, 0, MaxEntries)
	for _, entry := range d.GetEntries() {
		keys = append(keys, entry.GetKey())
	}
	t.counter = counterName(domain, keys, t.rule)
	return t, checkRule(t.rule)
}

// override returns the limit of an override's terms. It shares the counts of nodes that have the same keys and period.
func (s *Service) override(r *rules, asked terms) (*limit, error) {
	r.mu.RLock()
	l := r.overrides[asked]
	r.mu.RUnlock()
	if l != nil {
		return l, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	r, l = s.current.Load(), &limit{terms: asked}
	var err error
	if _, ok := r.counters[l.counter]; !ok {
		if l.counter, err = s.spareCounter(r, asked); err != nil {
			return nil, err
		}
	}
	if l.meter, err = s.newMeter(l.terms, nil); err != nil {
		return nil, fmt.Errorf("%w: %w", errNoMeter, err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.overrides) == maxOverrides {
		clear(r.overrides)
	}
	r.overrides[asked] = l
	return l, nil
}

// spareCounter returns the name of the one for some terms, which it adds to the policy if it is new. The caller holds s.mu.
func (s *Service) spareCounter(r *rules, t terms) (string, error) {
	name, rule := spareFor(t.rule)
	if _, ok := s.spare[name]; ok {
		return name, nil
	}
	if len(s.spare) == maxSpare {
		return "", fmt.Errorf("overrides have had %d different periods, which is the most; use one of those, or give a node these keys and this period", maxSpare)
	}
	s.spare[name] = rule
	if err := s.setCounters(r.counters); err != nil {
		delete(s.spare, name)
		return "", fmt.Errorf("%w: %w", errNoMeter, err)
	}
	return name, nil
}
