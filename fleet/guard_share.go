package fleet

import (
	"math"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/arith"
)

// A nodeShare computes one node's share of a rule that is divided among nodes.
// node counts from 1, and is 0 if the node has no number.
type nodeShare struct{ node, nodes int64 }

// ofUnits returns this node's share of a limit, which is never zero.
func (s nodeShare) ofUnits(total int64) int64 { return max(s.part(total), 1) }

func (s nodeShare) part(total int64) int64 {
	units := total / s.nodes
	if s.node > 0 && s.node <= total%s.nodes {
		units++
	}
	return units
}

// ofUsage returns the usage that leaves this node its part of what is left, or of the debt, when a
// rule of some capacity has so much in use. Own is the capacity of the node's share.
// Under an unlimited rule it is this node's part of the usage.
func (s nodeShare) ofUsage(used, capacity, own int64) int64 {
	switch {
	case used <= 0:
		return 0
	case capacity == weir.Unlimited:
		return (used-1)/s.nodes + 1
	case used <= capacity:
		return max(own-s.part(capacity-used), 0)
	}
	return addUnits(own, (used-capacity-1)/s.nodes+1)
}

func (s nodeShare) ofRules(rules []weir.Rule) []weir.Rule {
	shares := make([]weir.Rule, len(rules))
	for i, r := range rules {
		shares[i] = s.ofRule(r)
	}
	return shares
}

// ofRule returns this node's share of r. The result is valid if r is.
func (s nodeShare) ofRule(r weir.Rule) weir.Rule {
	valid := func(r weir.Rule) bool { return weir.Config{Rules: []weir.Rule{r}}.Validate() == nil }
	if !valid(r) || !hasRate(r) {
		return r
	}
	if isBucket(r) {
		r.Burst = s.ofUnits(r.Burst)
		// A bucket's period only expresses its rate, so lengthening the period
		// divides the rate exactly, where dividing the limit would round.
		common := arith.GCD(s.nodes, r.Limit)
		if stretch := time.Duration(s.nodes / common); r.Period <= math.MaxInt64/stretch {
			exact := r
			exact.Limit, exact.Period = r.Limit/common, r.Period*stretch
			if valid(exact) {
				return exact
			}
		}
	}
	// If the share's rate is too low to be a valid rule, double it until it is
	// valid, up to the whole limit.
	whole := r.Limit
	for r.Limit = s.ofUnits(whole); r.Limit < whole && !valid(r); {
		r.Limit += min(r.Limit, whole-r.Limit)
	}
	return r
}
