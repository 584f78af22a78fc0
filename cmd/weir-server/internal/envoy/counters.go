package envoy

import (
	"fmt"
	"maps"
	"math"
	"slices"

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
const maxCounters = 480

func (c *Config) validate() error {
	counters := c.counters()
	if len(counters) > maxCounters {
		return fmt.Errorf("there are %d different pairs of a list of keys and a unit or algorithm; use at most %d, and tell descriptors apart by their values", len(counters), maxCounters)
	}
	return describePolicy(policy.Store{}, counters, map[string]weir.Rule{}).Validate()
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
