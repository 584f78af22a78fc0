package refmodel

import (
	"math/big"
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
)

// maxPlans is more than the rates that a slot has room for.
const maxPlans = 5

// planStep now and then makes a plan, and often hands the next call to another.
func (tr *trial) planStep() {
	switch op := tr.pick(20); {
	case op == 0 && len(tr.plans) < maxPlans:
		if len(tr.plans) == 0 {
			tr.plans = []plan{{tr.model.rules, tr.limiters}}
			tr.model.planned = true
			tr.seen["first plan"]++
		}
		rules := tr.pairedRules()
		tr.note("plan %d has %v", len(tr.plans), rules)
		tr.plans = append(tr.plans, plan{rules, tr.withRules(tr.limiters, rules)})
	case op == 1 && len(tr.plans) > 0:
		// One plan spends all that it can, and another settles the call.
		key := tr.key()
		tr.take(key, tr.model.peek(key, 0).Remaining)
		tr.changePlan()
		tr.settle(key)
		tr.take(key, 0)
	case op > 12 && len(tr.plans) > 0:
		tr.changePlan()
	}
}

func (tr *trial) changePlan() {
	tr.on = tr.pick(len(tr.plans))
	tr.note("under plan %d", tr.on)
	tr.model.rules, tr.limiters = tr.plans[tr.on].rules, tr.plans[tr.on].limiters
}

// pairedRules returns the caller's rules with other numbers.
func (tr *trial) pairedRules() []weir.Rule {
	rules := slices.Clone(tr.model.rules)
	for i, r := range rules {
		if isBucket(r) && tr.pick(3) == 0 {
			r.Period = tr.period()
		}
		rules[i] = tr.resized(r)
	}
	return rules
}

// withRules makes a plan of each parent, and leaves it to inherit the rules' names.
func (tr *trial) withRules(parents [2]*weir.Limiter, rules []weir.Rule) (pair [2]*weir.Limiter) {
	var unnamed []weir.Rule
	for _, r := range rules {
		unnamed = append(unnamed, r.Named(""))
	}
	for i, parent := range parents {
		var err error
		pair[i], err = parent.WithRules(unnamed...)
		require.NoError(tr.t, err, tr.history)
	}
	return pair
}

// setNumbers is SetRules once there are plans, which leaves all usage as it is.
func (tr *trial) setNumbers() {
	rules, inOrder := tr.pairedRules(), true
	tr.note("numbers %v", rules)
	for j, i := range matches(tr.model.rules, rules) {
		inOrder = inOrder && i == j
	}
	accepted := inOrder || tr.on > 0
	for _, l := range tr.limiters {
		require.Equal(tr.t, accepted, l.SetRules(rules...) == nil, tr.history)
	}
	if accepted {
		tr.model.rules, tr.plans[tr.on].rules = rules, rules
		tr.seen["new numbers"]++
	}
}

// countPlanEvents counts the states of key that only another plan can have left.
func (tr *trial) countPlanEvents(key string) {
	for i, r := range tr.model.rules {
		u := tr.model.key(key).usage[i]
		used := u.used(r, tr.model.now)
		if isBucket(r) && used.Sign() > 0 && u.rate.Cmp(big.NewRat(r.Limit, int64(r.Period))) != 0 {
			tr.seen["other rate"]++
		}
		if used.Cmp(rat(4*r.Capacity())) > 0 {
			tr.seen["far above the limit"]++
		}
	}
}
