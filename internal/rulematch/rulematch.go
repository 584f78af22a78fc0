// Package rulematch decides which old rule each new rule replaces when a
// limiter's rules change, so that every backend pairs them the same way. It
// does not know whether usage can be carried from one rule of a pair to the
// other; the caller decides that.
package rulematch

import "slices"

// Rule is satisfied by weir.Rule, which cannot be named here because package
// weir imports this one.
type Rule[R comparable] interface {
	comparable
	// Named returns a copy of the rule with the given name.
	Named(name string) R
}

// Pair returns, for each rule of to, the index of the rule of from that it
// replaces, or -1. Rules with the same name are paired first, then rules that
// are identical apart from their names, then rules at the same position. No
// rule of from is paired twice.
func Pair[R Rule[R]](from, to []R, name func(R) string) []int {
	match := slices.Repeat([]int{-1}, len(to))
	for _, same := range []func(i, j int) bool{
		func(i, j int) bool { return name(to[j]) != "" && name(from[i]) == name(to[j]) },
		func(i, j int) bool { return from[i].Named("") == to[j].Named("") },
		func(i, j int) bool { return i == j },
	} {
		for j := range to {
			for i := range from {
				if match[j] < 0 && !slices.Contains(match, i) && same(i, j) {
					match[j] = i
				}
			}
		}
	}
	return match
}
