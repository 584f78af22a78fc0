package policy

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/pairing"
)

// This file is the arithmetic of lists of rules. None of it has any state.

func isConcurrency(r weir.Rule) bool { return r.Algorithm == weir.AlgorithmConcurrency }

func isBucket(r weir.Rule) bool {
	return r.Algorithm == weir.AlgorithmTokenBucket || r.Algorithm == weir.AlgorithmLeakyBucket
}

// arrangeRules returns a limit's rules with their names, and the concurrency rule first. It also
// returns how many of those there are.
func arrangeRules(c *Limit, onRedis bool) (rules []weir.Rule, concurrent int, err error) {
	places := slices.DeleteFunc(slices.Clone(c.Rules), func(r weir.Rule) bool { return !isConcurrency(r) })
	rates := slices.DeleteFunc(slices.Clone(c.Rules), isConcurrency)
	switch {
	case len(c.Rules) == 0:
		return nil, 0, errors.New(`there is no rule; add one such as "10/s burst 20"`)
	case len(places) > 1:
		return nil, 0, fmt.Errorf("%.200q and %.200q both limit requests in flight; keep one", places[0], places[1])
	}
	for _, own := range [][]weir.Rule{places, rates} {
		if len(own) == 0 {
			continue
		}
		if err := (weir.Config{Rules: own}).Validate(); err != nil {
			return nil, 0, err
		}
	}
	if onRedis {
		if err := checkUnnamed(rates); err != nil {
			return nil, 0, err
		}
	}
	nameRates(rates, c.Name, onRedis)
	if len(places) > 0 && places[0].Name == "" {
		if places[0].Name = c.Name; onRedis || len(rates) > 0 {
			places[0].Name += "-concurrent"
		}
	}
	if len(c.Share) > 0 {
		if err := makeShareable(places, rates); err != nil {
			return nil, 0, err
		}
	}
	rules = append(places, rates...)
	for i, r := range rules {
		if slices.ContainsFunc(rules[:i], func(o weir.Rule) bool { return o.Name == r.Name }) {
			return nil, 0, fmt.Errorf("rule %.200q has the duplicate name %q; give each rule its own", r, r.Name)
		}
		if err := r.Validate(); err != nil { // the name may have grown too long
			return nil, 0, err
		}
	}
	return rules, len(places), nil
}

// checkUnnamed refuses unnamed rules of one period. Adding the second would rename the first, and Redis
// would then start it afresh.
func checkUnnamed(rules []weir.Rule) error {
	for i, r := range rules {
		if j := slices.IndexFunc(rules[:i], func(o weir.Rule) bool { return o.Name == "" && o.Period == r.Period }); j >= 0 && r.Name == "" {
			return fmt.Errorf("on Redis nothing would tell %.200q from %.200q, which has the same period; give the newer a name, as in peak=%v", rules[j], r, r)
		}
	}
	return nil
}

// nameRates names the unnamed rules after their limit. Headers show those names, and by them
// Redis knows a rule whose numbers have changed. So there a lone rule is named as it would be
// among others. No name depends on the rules' order, unless two have the same period and
// algorithm. Users have stored these names.
func nameRates(rules []weir.Rule, limit string, onRedis bool) {
	given := slices.Clone(rules)
	for i, r := range given {
		if r.Name != "" {
			continue
		}
		name := limit
		if onRedis || len(given) > 1 {
			_, period, _ := strings.Cut(r.String(), "/")
			period, _, _ = strings.Cut(period, " ")
			name += "-" + period
		}
		if slices.ContainsFunc(given, func(o weir.Rule) bool { return o.Name == "" && o.Period == r.Period && o.Algorithm != r.Algorithm }) {
			name += "-" + r.Algorithm.String()
		}
		if slices.ContainsFunc(rules, func(o weir.Rule) bool { return o.Name == name }) {
			name += "-" + strconv.Itoa(i+1)
		}
		rules[i].Name = name
	}
}

// makeShareable checks rules as package fair will, and moves a bucket to the front of the rates.
func makeShareable(places, rates []weir.Rule) error {
	for _, r := range slices.Concat(places, rates) {
		if r.Capacity() == 1 {
			return fmt.Errorf("%.200q holds one unit, which cannot be shared; raise its burst or its limit", r.Named(""))
		}
	}
	i := slices.IndexFunc(rates, isBucket)
	if i < 0 && len(rates) > 0 {
		return errors.New("only a bucket or a concurrency rule can be shared; add one, such as 1000/min, or write key in place of share")
	}
	if i > 0 {
		rates[0], rates[i] = rates[i], rates[0]
	}
	return nil
}

// numbers are what a plan or an override gives: for each of a limit's rules another, with the
// same name, or the zero Rule.
type numbers []weir.Rule

// newNumbers pairs the given rules with a limit's.
func newNumbers(own, given []weir.Rule) (numbers, error) {
	if len(given) > len(own) {
		return nil, fmt.Errorf("there are %d rules, but the limit has %d; give only those whose numbers differ", len(given), len(own))
	}
	for _, r := range given {
		if err := r.Validate(); err != nil {
			return nil, err
		}
	}
	n := make(numbers, len(own))
	mayReplace := func(from, to pairing.Rule) bool {
		return pairing.SameShape(from, to) && (to.Name == "" || to.Name == from.Name)
	}
	for j, i := range pairing.Pair(plain(own...), plain(given...), mayReplace) {
		if i < 0 {
			return nil, fmt.Errorf("%.200q replaces none of %.400q; give one of those with other numbers, and keep its name, "+
				"its algorithm and, unless it is a bucket, its period and zone", given[j], own)
		}
		n[i] = given[j].Named(own[i].Name)
	}
	return n, nil
}

// applyTo returns rules with n's in their place. If keepZero is set, a limit of 0 stays.
func (n numbers) applyTo(rules []weir.Rule, keepZero bool) []weir.Rule {
	rules = slices.Clone(rules)
	for i, r := range n {
		if r != (weir.Rule{}) && (!keepZero || rules[i].Limit != 0) {
			rules[i] = r
		}
	}
	return rules
}

// counterparts returns, for each rule of next, the index of the one in old that it goes on from with
// the same shape, or -1.
func counterparts(old, next []weir.Rule) []int {
	from, to := plain(old...), plain(next...)
	same := pairing.Pair(from, to, nil)
	for j, i := range same {
		if i >= 0 && !pairing.SameShape(from[i], to[j]) {
			same[j] = -1
		}
	}
	return same
}

// haveSameShapes reports whether two lists of rules differ only in their order, names and numbers.
func haveSameShapes(old, next []weir.Rule) bool {
	return len(old) == len(next) && !slices.Contains(counterparts(old, next), -1)
}

// largest returns the rule at index i with the most that it or any plan gives.
func largest(rules []weir.Rule, i int, plans []numbers) weir.Rule {
	most := rules[i]
	for _, n := range plans {
		if n[i] != (weir.Rule{}) && isLarger(n[i], most) {
			most = n[i]
		}
	}
	return most
}

// isLarger reports whether a admits more than b does in a second from rest.
func isLarger(a, b weir.Rule) bool {
	size := func(r weir.Rule) float64 { return float64(r.Capacity()) + float64(r.Limit)/r.Period.Seconds() }
	return size(a) > size(b)
}

func plain(rules ...weir.Rule) []pairing.Rule {
	list := make([]pairing.Rule, len(rules))
	for i, r := range rules {
		list[i] = pairing.Rule{Name: r.Name, Algorithm: r.Algorithm.String(), Limit: r.Limit, Period: r.Period, Burst: r.Burst, Zone: r.Zone}
	}
	return list
}
