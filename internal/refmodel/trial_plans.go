package refmodel

import (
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
		tr.withRules(tr.planRules())
	case op == 1 && len(tr.plans) > 1:
		// One plan spends all that it can, and another settles the call.
		key := tr.key()
		tr.take(key, tr.model.peek(key, 0).Remaining)
		tr.usePlan(tr.pick(len(tr.plans)))
		tr.settle(key)
		tr.take(key, 0)
	case op == 2 && len(tr.plans) > 1 && tr.pick(2) == 0:
		tr.usePlan(0)
		tr.setRules()
	case op == 3 && len(tr.plans) > 1:
		// The fast path denies a key that has been denied before, and must still speed it up.
		key := tr.key()
		tr.take(key, tr.model.peek(key, 0).Remaining)
		tr.allow(key)
		tr.usePlan(tr.pick(len(tr.plans)))
		tr.allow(key)
		tr.usage(key)
	case op > 12 && len(tr.plans) > 1:
		tr.usePlan(tr.pick(len(tr.plans)))
	}
}

func (tr *trial) usePlan(i int) {
	tr.note("under plan %d", i)
	tr.on, tr.model.rules, tr.limiters = i, tr.plans[i].rules(), tr.plans[i].limiters
}

// planRules returns some of the caller's rules with other numbers, and now and then one
// that may be like none of them.
func (tr *trial) planRules() (rules []weir.Rule) {
	all, unnamed := tr.pick(2) == 0, tr.pick(2) == 0
	for _, r := range tr.model.rules {
		if tr.pick(20) == 0 && !isConcurrency(r) {
			r = tr.rule(anyRules, r.Period).Named(r.Name)
		}
		if unnamed {
			r.Name = ""
		}
		rules = append(rules, tr.renumbered(r))
	}
	if tr.pick(2) == 0 {
		slices.Reverse(rules)
	}
	if !all {
		rules = rules[tr.pick(len(rules)):]
	}
	return rules
}

// withRules makes a plan of the caller's limiters, unless the rules are to be refused.
func (tr *trial) withRules(rules []weir.Rule) {
	tr.note("plan %d has %v", len(tr.plans), rules)
	parent := tr.plans[tr.on]
	p := plan{refPlan: &refPlan{parent.refPlan, place(parent.rules(), rules)}}
	for i, l := range parent.limiters {
		var err error
		p.limiters[i], err = l.WithRules(rules...)
		require.Equal(tr.t, p.given != nil, err == nil, "%v after %q", err, tr.history)
	}
	if tr.count("plan refused", p.given == nil); p.given == nil {
		return
	}
	tr.plans, tr.model.planned = append(tr.plans, p), true
	tr.checkPlans()
	tr.count("partial plan", len(rules) < len(p.given))
	tr.count("plan in another order", len(rules) == len(p.given) && !slices.Equal(rules, p.given))
	tr.count("plan of a plan", tr.on > 0)
}

// setPlanRules is SetRules on the caller's plan, which leaves all usage as it is.
func (tr *trial) setPlanRules() {
	rules := tr.planRules()
	tr.note("plan's rules %v", rules)
	given := place(tr.model.rules, rules)
	for _, l := range tr.limiters {
		err := l.SetRules(rules...)
		require.Equal(tr.t, given != nil, err == nil, "%v after %q", err, tr.history)
	}
	if given != nil {
		tr.plans[tr.on].given = given
		tr.model.rules = tr.plans[tr.on].rules()
		tr.seen["plan's rules set"]++
	}
	tr.checkPlans()
}

func (tr *trial) checkPlans() {
	for i, p := range tr.plans {
		for _, l := range p.limiters {
			require.Equal(tr.t, p.rules(), l.Rules(), "plan %d after %q", i, tr.history)
		}
	}
}

// countRateEvents counts what a call did to those of key's buckets that had another rate.
func (tr *trial) countRateEvents(key string, before []refUsage, charged bool) {
	m, k := tr.model, tr.model.key(key)
	for i, r := range m.rules {
		if old := before[i].bucket; old.level(m.now).Sign() > 0 {
			moved, slower := k.usage[i].bucket.rate.Cmp(old.rate), less(rateOf(r), old.rate)
			tr.count("sped up by a denial", moved > 0 && !charged)
			tr.count("sped up before a turn", moved > 0 && !charged && k.booked > m.now)
			tr.count("slowed", moved < 0)
			tr.count("not slowed by a denial", slower && !charged)
			tr.count("not slowed before a turn", slower && charged && moved == 0 && k.booked > m.now)
		}
	}
}
