package envoy

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/policy"
)

// This file describes the policy that has a Config's counters.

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
const maxCounters = 400

func (c *Config) validate() error {
	counters := c.counters()
	if len(counters) > maxCounters {
		return fmt.Errorf("there are %d different pairs of a list of keys and a unit or algorithm; use at most %d, and tell descriptors apart by their values", len(counters), maxCounters)
	}
	return describePolicy(policy.Store{}, counters, nil).Validate()
}

// describePolicy returns the policy that has the nodes' counters and the spare ones.
func describePolicy(store policy.Store, counters, spare map[string]weir.Rule) policy.Config {
	all := map[string]weir.Rule{}
	maps.Copy(all, spare)
	maps.Copy(all, counters)
	if len(all) == 0 { // a policy needs a limit
		all["(unused)"] = weir.FixedWindow(0, time.Second)
	}
	c := policy.Config{Store: store}
	for _, name := range slices.Sorted(maps.Keys(all)) {
		// No request is matched by the policy. Without a match, it would expect each to have every limit.
		c.Limits = append(c.Limits, policy.Limit{Name: name, Match: map[string][]string{"counter": {name}}, Rules: []weir.Rule{all[name].Named(name)}})
	}
	return c
}

// CheckStore returns the error that Open would for the store itself.
func CheckStore(store policy.Store) error {
	return describePolicy(store, nil, nil).Validate()
}
