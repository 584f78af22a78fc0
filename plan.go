package weir

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weir/weir/internal/pairing"
)

// WithRules returns a plan: the same limiter with other numbers. It shares l's keys,
// blocks, MaxKeys and sweeper, takes a few hundred bytes, and needs no Close.
//
// Give the rules whose numbers differ, in any order. The plan has l's for the rest, and
// follows later changes to them. The rules pair with l's as for [Limiter.SetRules], but each
// must keep its algorithm and, unless it is a bucket, its period and zone. If all are given,
// unnamed, they pair by position where that is valid, unless they have l's periods in
// another order. An unnamed rule takes the name of l's.
//
// Usage belongs to the key, not to the plan. A key that is called under two plans has
// one usage, which each call measures against its own numbers, so a change of plan
// forgives nothing. A bucket takes on a faster rate with the first call under it, even if
// that is denied, and a slower one with the first charge.
//
// The first plan rebuilds the table, as SetRules would, with a word for each bucket's rate.
func (l *Limiter) WithRules(rules ...Rule) (*Limiter, error) {
	if !l.hasPlans.Load() {
		l.setting.Lock()
		defer l.setting.Unlock()
	}
	given, err := pairPlan(l.meters(), rules)
	if err != nil {
		return nil, err
	}
	if !l.hasPlans.Load() {
		rs := l.nextRuleSet(l.Rules(), true)
		l.plan.Store(rs.newPlan(nil, nil))
		l.plain.Store(nil)
		l.install(rs)
		l.hasPlans.Store(true)
	}
	l.plan.isParent.Store(true)
	l.allowFor(rules)
	p := &Limiter{table: l.table, family: l.family, plan: planHolder{parent: &l.plan}}
	p.plan.Store(l.ruleSet.Load().newPlan(&l.plan, given))
	return p, nil
}

// WithRules is [Limiter.WithRules] for any backend that has plans. A backend other
// than a Limiter has them if it has the method
//
//	WithRules(rules ...Rule) (Backend, error)
func WithRules(b Backend, rules ...Rule) (Backend, error) {
	if b == nil || b == (*Limiter)(nil) {
		return nil, errors.New("weir: the backend is nil; give the limiter to make a plan of")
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

func (l *Limiter) isPlan() bool { return l.plan.parent != nil }

// setNumbers is SetRules on a plan. The caller holds l.setting.
func (l *Limiter) setNumbers(rules []Rule) error {
	was := l.meters()
	given, err := pairPlan(was, rules)
	if err != nil {
		return err
	}
	l.allowFor(rules)
	rs := l.ruleSet.Load()
	l.plan.Store(rs.newPlan(l.plan.parent, given))
	if l.plan.isParent.Load() && !slices.Equal(l.Rules(), rulesOf(was)) {
		l.install(l.nextRuleSet(rs.rules(), true)) // a new generation makes l's plans look again
	} else {
		l.queues.reviewAll()
	}
	return nil
}

const planRemedy = "a plan changes only limits, bursts and the periods of buckets"

// pairPlan returns which of the parent's meters each of a plan's rules gives numbers for.
func pairPlan(meters []meter, rules []Rule) ([]givenRule, error) {
	if err := validateRules(rules); err != nil {
		return nil, err
	}
	parent, given := rulesOf(meters), make([]givenRule, len(rules))
	match := pairRules(parent, rules, func(from, to pairing.Rule) bool {
		return pairing.SameShape(from, to) || to.Name != "" && to.Name == from.Name
	})
	inOrder := pairsByPosition(parent, rules)
	for j, r := range rules {
		i := match[j]
		if inOrder {
			i = j
		}
		if i < 0 {
			return nil, fmt.Errorf("weir: rule %d (%.200q) pairs with none that is left of %.200q; %s", j+1, r.String(), parent, planRemedy)
		}
		if !r.sameShape(parent[i]) {
			return nil, fmt.Errorf("weir: rule %d (%.200q) does not pair with %.200q; %s", j+1, r.String(), parent[i].String(), planRemedy)
		}
		given[j] = givenRule{meters[i].history.shapeID, r.Name, r.Limit, r.Burst, r.Period}
	}
	return given, nil
}

// pairsByPosition reports whether a plan's rules are all of parent's, unnamed and in order.
func pairsByPosition(parent, rules []Rule) bool {
	if !slices.EqualFunc(parent, rules, func(p, r Rule) bool { return r.Name == "" && r.sameShape(p) }) {
		return false
	}
	periods := func(rules []Rule) (list []time.Duration) {
		for _, r := range rules {
			list = append(list, r.Period)
		}
		return list
	}
	a, b := periods(parent), periods(rules)
	if slices.Equal(a, b) {
		return true
	}
	slices.Sort(a)
	slices.Sort(b)
	return !slices.Equal(a, b)
}

// checkShapes reports the first of rules that pairs with an old one of another shape, which
// the plans of that one could not follow.
func checkShapes(old, rules []Rule) error {
	for j, i := range pairRules(old, rules, nil) {
		if i >= 0 && !rules[j].sameShape(old[i]) {
			return fmt.Errorf("weir: rule %d (%.200q) does not pair with %.200q, which it would replace; %s, and so does a limiter that has plans",
				j+1, rules[j].String(), old[i].String(), planRemedy)
		}
	}
	return nil
}
