// Package pairing decides which rule has which usage. It is used wherever one list of
// rules meets another: when rules change, when a plan is made, when a snapshot is
// restored or a key moved, and when a key on Redis was written under other rules.
package pairing

import (
	"cmp"
	"math/big"
	"slices"

	"github.com/weir/weir/internal/ruletext"
)

// A Rule has the fields of a weir.Rule, with the algorithm as in rule text.
type Rule = ruletext.Rule

// Pair returns, for each rule of to, the index of the rule of from whose usage it has, or
// -1. No rule is paired twice. Among those still unpaired it takes, in turn:
//
//  1. those with the same name;
//  2. identical ones, whatever their names;
//  3. those with the same period, the same algorithm and zone first;
//  4. buckets, by the nearest ratio of periods, and concurrency rules, whatever their hold.
//
// Position only breaks ties. A concurrency rule pairs with no other kind. Unless may is nil,
// rules pair only if it accepts them.
func Pair(from, to []Rule, may func(from, to Rule) bool) []int {
	var candidates []candidate
	for j, t := range to {
		for i, f := range from {
			if l := likenessOf(f, t); l != unrelated && (may == nil || may(f, t)) {
				candidates = append(candidates, candidate{i, j, l, periodRatio(f, t, l)})
			}
		}
	}
	slices.SortStableFunc(candidates, func(a, b candidate) int {
		return cmp.Or(cmp.Compare(a.likeness, b.likeness), a.ratio.Cmp(b.ratio), cmp.Compare(a.moves(), b.moves()))
	})
	match := slices.Repeat([]int{-1}, len(to))
	for _, c := range candidates {
		if match[c.to] < 0 && !slices.Contains(match, c.from) {
			match[c.to] = c.from
		}
	}
	return match
}

// A candidate is two rules that could pair, by their positions.
type candidate struct {
	from, to int
	likeness likeness
	ratio    *big.Rat
}

// moves is 0 if the two rules have the same position, and otherwise 1.
func (c candidate) moves() int {
	if c.from == c.to {
		return 0
	}
	return 1
}

// A likeness is the reason for which two rules could pair, the strongest first.
type likeness int

const (
	sameName likeness = iota
	identical
	samePeriodAlgorithmAndZone
	samePeriodAndAlgorithm
	samePeriod
	otherPeriod
	unrelated
)

func likenessOf(a, b Rule) likeness {
	switch {
	case isConcurrency(a) != isConcurrency(b):
		return unrelated
	case a.Name != "" && a.Name == b.Name:
		return sameName
	case a.Period != b.Period && (isBucket(a) && isBucket(b) || isConcurrency(a)):
		return otherPeriod
	case a.Period != b.Period:
		return unrelated
	case a.Algorithm != b.Algorithm:
		return samePeriod
	case zoneOf(a) != zoneOf(b):
		return samePeriodAndAlgorithm
	case a.Limit != b.Limit || a.Burst != b.Burst:
		return samePeriodAlgorithmAndZone
	}
	return identical
}

// periodRatio returns the longer period over the shorter, for rules that pair by that
// alone. For any others it returns 1.
func periodRatio(a, b Rule, l likeness) *big.Rat {
	if l != otherPeriod {
		return big.NewRat(1, 1)
	}
	return big.NewRat(int64(max(a.Period, b.Period)), max(int64(min(a.Period, b.Period)), 1))
}

// SameShape reports whether two rules differ only as a plan may differ from its parent:
// in their names, limits and bursts, and in the periods of buckets.
func SameShape(a, b Rule) bool {
	return a.Algorithm == b.Algorithm && (isBucket(a) || a.Period == b.Period && zoneOf(a) == zoneOf(b))
}

// Keeps reports whether to takes over any usage from the rule that it is paired with.
// A window whose period shrinks does not, since most of its count may be from before
// the shorter one began.
func Keeps(from, to Rule) bool {
	return to.Period >= from.Period || isBucket(from) && isBucket(to) || isConcurrency(to)
}

func isBucket(r Rule) bool { return r.Algorithm == ruletext.Token || r.Algorithm == ruletext.Leaky }

func isConcurrency(r Rule) bool { return r.Algorithm == ruletext.Concurrent }

func zoneOf(r Rule) string { return cmp.Or(r.Zone, "UTC") }
