package refmodel

import (
	"math"
	"slices"

	"github.com/weir/weir"
)

func isBucket(r weir.Rule) bool { return r.Burst > 0 }

func isConcurrency(r weir.Rule) bool { return r.Algorithm == weir.AlgorithmConcurrency }

func hasName(rules []weir.Rule, name string) bool {
	return slices.ContainsFunc(rules, func(r weir.Rule) bool { return r.Name == name })
}

// sameShape reports whether a plan could have b where its parent has a.
func sameShape(a, b weir.Rule) bool {
	return a.Algorithm == b.Algorithm && (isBucket(a) || a.Period == b.Period && a.Zone == b.Zone)
}

// unrelated is the distance between two rules that cannot pair.
const unrelated = math.MaxFloat64

// distance orders the reasons for which two rules pair, with the strongest lowest.
func distance(a, b weir.Rule) float64 {
	switch {
	case isConcurrency(a) != isConcurrency(b):
		return unrelated
	case a.Name != "" && a.Name == b.Name:
		return -4
	case a.Named("") == b.Named(""):
		return -3
	case a.Period == b.Period && sameShape(a, b):
		return -2
	case a.Period == b.Period && a.Algorithm == b.Algorithm:
		return -1
	case a.Period == b.Period || isBucket(a) && isBucket(b) || isConcurrency(a):
		return float64(max(a.Period, b.Period)) / float64(min(a.Period, b.Period))
	}
	return unrelated
}

// pair returns, for each rule of to, the rule of from whose usage it has, or -1. It takes
// the closest two that are left, again and again. Of equals it prefers two in the same
// position, and then the first.
func pair(from, to []weir.Rule, distance func(a, b weir.Rule) float64) []int {
	paired := slices.Repeat([]int{-1}, len(to))
	for {
		least, bestFrom, bestTo := unrelated, 0, 0
		for j := range to {
			for i := range from {
				d := distance(from[i], to[j])
				closer := d < least || d == least && i == j && bestFrom != bestTo
				if closer && paired[j] < 0 && !slices.Contains(paired, i) {
					least, bestFrom, bestTo = d, i, j
				}
			}
		}
		if least == unrelated {
			return paired
		}
		paired[bestTo] = bestFrom
	}
}

// A refPlan is a limiter and its numbers. One with no parent gives every rule.
type refPlan struct {
	parent *refPlan
	given  []weir.Rule // in the parent's order, and zero where it gives none
}

func (p *refPlan) rules() []weir.Rule {
	if p.parent == nil {
		return slices.Clone(p.given)
	}
	rules := p.parent.rules()
	for i, r := range p.given {
		if r.Name == "" || hasName(rules, r.Name) {
			r.Name = rules[i].Name
		}
		if r.Limit > 0 {
			rules[i] = r
		}
	}
	return rules
}

// follow puts p's rules where a change to its ancestor has put their pairs. A rule that has
// no pair goes.
func (p *refPlan) follow(paired []int) {
	given := make([]weir.Rule, len(paired))
	for j, i := range paired {
		if i >= 0 {
			given[j] = p.given[i]
		}
	}
	p.given = given
}

// place returns a plan's rules in the order of its parent's, or nil if they are refused.
func place(parent, rules []weir.Rule) []weir.Rule {
	if goesByPosition(parent, rules) {
		return rules
	}
	given := make([]weir.Rule, len(parent))
	for j, i := range pair(parent, rules, planDistance) {
		if i < 0 || !sameShape(parent[i], rules[j]) {
			return nil
		}
		given[i] = rules[j]
	}
	return given
}

func planDistance(a, b weir.Rule) float64 {
	if sameShape(a, b) || a.Name != "" && a.Name == b.Name {
		return distance(a, b)
	}
	return unrelated
}

// goesByPosition reports whether rules are an unnamed one of the same shape for each of
// the parent's, other than with the parent's periods in another order.
func goesByPosition(parent, rules []weir.Rule) bool {
	if !slices.EqualFunc(parent, rules, func(a, b weir.Rule) bool { return b.Name == "" && sameShape(a, b) }) {
		return false
	}
	ours, theirs := periods(rules), periods(parent)
	if slices.Equal(ours, theirs) {
		return true
	}
	slices.Sort(ours)
	slices.Sort(theirs)
	return !slices.Equal(ours, theirs)
}

func periods(rules []weir.Rule) (all []int64) {
	for _, r := range rules {
		all = append(all, int64(r.Period))
	}
	return all
}
