package weir

import (
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/weir/weir/internal/typednil"
)

// WithRules returns a plan: the same limiter with other numbers. It shares l's keys,
// blocks, MaxKeys and sweeper, takes a few hundred bytes, and needs no Close.
//
// Its rules pair with l's by position. Each must have the same algorithm and, unless
// it is a bucket, the same period and zone. An unnamed rule takes the name of l's.
//
// Usage belongs to the key, not to the plan. A key that is called under two plans has
// one usage, which each call measures against its own numbers, so a change of plan
// forgives nothing. A window, log or calendar rule keeps its whole count. A bucket
// keeps its units in use, up to twice the capacity of a plan that charges it, and
// refills at the rate of the plan that charged it last.
//
// The first plan rebuilds the table with wider slots, as SetRules would. After that, a
// key changes between two bucket rates freely, but a third costs a rebuild of its
// shard. So give a key that all tenants share a limiter of its own.
func (l *Limiter) WithRules(rules ...Rule) (*Limiter, error) {
	if !l.hasPlans.Load() {
		l.setting.Lock()
		defer l.setting.Unlock()
	}
	own := l.Rules()
	rules = withNamesOf(own, rules)
	if err := checkPairing(own, rules); err != nil {
		return nil, err
	}
	if !l.hasPlans.Load() {
		rs := newRuleSet(own, l.ruleSet.Load(), l.fast, true)
		l.plan.Store(rs.newPlan(own))
		l.install(rs)
		l.hasPlans.Store(true)
	}
	p := &Limiter{table: l.table, family: l.family}
	p.plan.Store(l.ruleSet.Load().newPlan(rules))
	return p, nil
}

// WithRules is [Limiter.WithRules] for any backend that has plans. A backend other
// than a Limiter has them if it has the method
//
//	WithRules(rules ...Rule) (Backend, error)
func WithRules(b Backend, rules ...Rule) (Backend, error) {
	if what := typednil.Describe(reflect.ValueOf(b)); what != "" {
		return nil, fmt.Errorf("weir: the backend is %s; give the limiter to make a plan of", what)
	}
	switch b := b.(type) {
	case *Limiter:
		p, err := b.WithRules(rules...)
		if err != nil {
			return nil, err // and not a nil *Limiter
		}
		return p, nil
	case interface {
		WithRules(...Rule) (Backend, error)
	}:
		return b.WithRules(rules...)
	}
	return nil, fmt.Errorf("weir: a %T has no plans (%w); make a backend for each set of rules", b, errors.ErrUnsupported)
}

func (l *Limiter) isPlan() bool { return &l.plan != l.rootPlan }

// setNumbers is SetRules once there are plans. The caller holds l.setting.
func (l *Limiter) setNumbers(rules []Rule) error {
	own := l.Rules()
	if l.isPlan() {
		rules = withNamesOf(own, rules)
	}
	if err := checkPairing(own, rules); err != nil {
		return err
	}
	for j, i := range matchRules(own, rules) {
		if i != j && !l.isPlan() {
			return fmt.Errorf("weir: rule %d (%.200q) would take over the usage of another position; a limiter that has plans must keep its rules in order", j+1, rules[j].String())
		}
	}
	l.plan.Store(l.ruleSet.Load().newPlan(rules))
	l.queues.notifyAll()
	return nil
}

// withNamesOf returns a copy of rules in which the unnamed have the names of parent's.
func withNamesOf(parent, rules []Rule) []Rule {
	rules = slices.Clone(rules)
	for i := range min(len(parent), len(rules)) {
		if rules[i].Name == "" {
			rules[i].Name = parent[i].Name
		}
	}
	return rules
}

// checkPairing reports the first of rules that is invalid, or cannot share its usage
// with the rule of parent at its position.
func checkPairing(parent, rules []Rule) error {
	if err := validateRules(rules); err != nil {
		return err
	}
	const remedy = "a plan changes only limits, bursts and the periods of buckets"
	for i := range max(len(parent), len(rules)) {
		switch {
		case i >= len(rules):
			return fmt.Errorf("weir: rule %d (%.200q) has no match among the %d given; %s", i+1, parent[i].String(), len(rules), remedy)
		case i >= len(parent):
			return fmt.Errorf("weir: rule %d (%.200q) is one more than the limiter has; %s", i+1, rules[i].String(), remedy)
		case !parent[i].canShareUsage(rules[i]):
			return fmt.Errorf("weir: rule %d (%.200q) does not pair with %.200q; %s", i+1, rules[i].String(), parent[i].String(), remedy)
		}
	}
	return nil
}

// canShareUsage reports whether r and o count in the same way, whatever their numbers.
func (r Rule) canShareUsage(o Rule) bool { return matchRules([]Rule{r}, []Rule{o})[0] == 0 }
