package envoy

import (
	"errors"
	"fmt"
	"math"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"

	"github.com/weir/weir"
)

// This file finds the limit of a descriptor that brings its own.

const (
	// maxSpare bounds the counters that are kept for overrides.
	maxSpare = 200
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
	err := s.keepCounter(r, asked)
	if err != nil {
		return nil, err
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

// keepCounter makes an override's counter a spare one, so that the policy has it whatever nodes come and go. The caller holds s.mu.
func (s *Service) keepCounter(r *rules, t terms) error {
	_, isSpare := s.spare[t.counter]
	_, hasNode := r.counters[t.counter]
	switch isFull := len(s.spare) == maxSpare; {
	case isSpare || isFull && hasNode:
		return nil
	case isFull:
		return fmt.Errorf("overrides have had %d different pairs of a list of keys and a period, which is the most; give a node these keys and this period", maxSpare)
	}
	s.spare[t.counter] = weir.FixedWindow(math.MaxUint32, t.rule.Period)
	if err := s.setCounters(r.counters); err != nil {
		delete(s.spare, t.counter)
		return fmt.Errorf("%w: %w", errNoMeter, err)
	}
	return nil
}
