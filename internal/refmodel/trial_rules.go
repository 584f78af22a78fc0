package refmodel

import (
	"fmt"
	"slices"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
)

func (tr *trial) period() time.Duration {
	return oneOf(tr, time.Microsecond, time.Second, time.Second, 13*time.Second, time.Minute, day)
}

// resized returns r with a new limit and burst.
func (tr *trial) resized(r weir.Rule) weir.Rule {
	r.Limit, r.Burst = oneOf[int64](tr, 1, 2, 3, 5, 7, 10, 60, 4093), 0
	if r.Period >= time.Second && tr.pick(5) == 0 {
		r.Limit = oneOf[int64](tr, 600_000_000, 1e9, 1e10)
	}
	if r.Algorithm <= weir.AlgorithmLeakyBucket {
		// The model's rounding is that of ticks which divide a nanosecond, as they do up to a day.
		r.Burst, r.Period = oneOf(tr, 1, 2, 5, r.Limit, 3*r.Limit), min(r.Period, day)
	}
	return r
}

// renumbered returns r with other numbers, as a plan may have.
func (tr *trial) renumbered(r weir.Rule) weir.Rule {
	if isBucket(r) && tr.pick(3) == 0 {
		r.Period = tr.period()
	}
	return tr.resized(r)
}

// rule returns an unnamed rule of a kind, which has that period unless it is a calendar's.
func (tr *trial) rule(kind trialKind, period time.Duration) weir.Rule {
	r := weir.Rule{Algorithm: weir.Algorithm(tr.pick(6)), Period: period}
	switch {
	case kind == concurrency:
		r.Algorithm = weir.AlgorithmConcurrency
	case kind == onlyBuckets:
		r.Algorithm = oneOf(tr, weir.AlgorithmTokenBucket, weir.AlgorithmTokenBucket, weir.AlgorithmLeakyBucket)
	case r.Algorithm == weir.AlgorithmCalendar:
		r = weir.Calendar(1, oneOf(tr, weir.Day, weir.Day, weir.Week, weir.Month), zones()[oneOf(tr, zoneNames...)])
	}
	return tr.resized(r)
}

// name returns none, or one that is not among rules.
func (tr *trial) name(rules []weir.Rule) string {
	name := fmt.Sprint("r", tr.pick(6))
	if tr.pick(3) == 0 || hasName(rules, name) {
		return ""
	}
	return name
}

func (tr *trial) rules() (rules []weir.Rule) {
	kind, n := oneOf(tr, tr.kind, tr.kind, tr.kind, tr.kind, anyRules), 1
	if kind != concurrency {
		n = oneOf(tr, 1, 1, 1, 1, 2, 2, 3, 4, 8)
	}
	for range n {
		rules = append(rules, tr.rule(kind, tr.period()).Named(tr.name(rules)))
	}
	return rules
}

// changedRules mostly keeps enough of the rules for them to pair.
func (tr *trial) changedRules() []weir.Rule {
	if tr.pick(8) == 0 {
		return tr.rules()
	}
	rules, kind := slices.Clone(tr.model.rules), tr.kind
	if kind == concurrency && !isConcurrency(rules[0]) {
		kind = anyRules
	}
	for i, r := range rules {
		switch op := tr.pick(10); {
		case op < 4:
			rules[i] = tr.renumbered(r)
		case op < 6:
			rules[i] = tr.rule(kind, oneOf(tr, r.Period, tr.period())).Named(r.Name)
		case op < 7:
			rules[i].Name = tr.name(rules)
		}
	}
	switch op, at := tr.pick(6), tr.pick(len(rules)); {
	case op == 0 && len(rules) > 1:
		rules = slices.Delete(rules, at, at+1)
	case op == 1 && len(rules) < 8 && kind != concurrency:
		rules = slices.Insert(rules, at, tr.rule(kind, tr.period()).Named(tr.name(rules)))
	case op < 4:
		slices.Reverse(rules)
	}
	return rules
}

// setRules changes the rules of the limiters that New returned, which must be the caller's.
func (tr *trial) setRules() {
	old, rules, planned := tr.model.rules, tr.changedRules(), tr.model.planned
	tr.note("rules %v", rules)
	paired, accepted := pair(old, rules, distance), true
	for j, i := range paired {
		accepted = accepted && (!planned || i < 0 || sameShape(old[i], rules[j]))
	}
	for _, l := range tr.limiters {
		err := l.SetRules(rules...)
		require.Equal(tr.t, accepted, err == nil, "%v after %q", err, tr.history)
	}
	if tr.count("parent refused", !accepted); !accepted || slices.Equal(old, rules) {
		return
	}
	tr.countChanges(rules, planned)
	tr.model.setRules(rules)
	tr.plans[0].given = rules
	for _, p := range tr.plans[1:] {
		p.follow(paired)
	}
	tr.checkPlans()
	tr.count("parent added a rule", planned && len(rules) > len(old))
	tr.count("parent dropped a rule", planned && len(rules) < len(old))
	tr.count("parent reordered", planned && !slices.Contains(paired, -1) && !slices.IsSorted(paired))
}

// move takes every key to other limiters, and the trial goes on there.
func (tr *trial) move() {
	rules, from, planned := tr.changedRules(), tr.limiters, tr.mayPlan && tr.pick(2) == 0
	tr.note("move to %v", rules)
	tr.countChanges(rules, planned || tr.model.planned)
	tr.model.moveTo(rules, planned)
	if tr.useNewLimiters(rules); planned {
		tr.withRules(rules)
	}
	for i, l := range from {
		for key := range tr.model.keys {
			l.Move(key, tr.limiters[i])
		}
		require.Zero(tr.t, l.Len(), tr.history)
	}
}

// countChanges counts what a change to these rules is about to do to usage.
func (tr *trial) countChanges(rules []weir.Rule, planned bool) {
	m := tr.model
	for j, i := range pair(m.rules, rules, distance) {
		for _, k := range m.keys {
			if i < 0 || k.usage[i].used(m.rules[i], m.now).Sign() == 0 {
				continue
			}
			from, to := m.rules[i], rules[j]
			buckets := isBucket(from) && isBucket(to)
			deep := less(rat(2*to.Capacity()), k.usage[i].used(from, m.lastTurn(k)))
			tr.count("paired across positions", i != j)
			tr.count("buckets paired across periods", buckets && distance(from, to) > 1)
			tr.count("renamed", from.Name != to.Name)
			tr.count("token and leaky exchanged", buckets && from.Algorithm != to.Algorithm)
			tr.count("shape changed", !countsAlike(from, to) && keeps(from, to))
			tr.count("hold changed", isConcurrency(to) && from.Period != to.Period)
			tr.count("period shrank", !keeps(from, to))
			tr.count("bucket cut", buckets && deep && isLowered(from, to) && !planned)
			tr.count("deep bucket not cut", buckets && deep && (planned || !isLowered(from, to)))
			tr.count("whole count kept", !isBucket(to) && deep && sameShape(from, to))
			tr.count("rules changed before a turn", buckets && k.booked > m.now && rateOf(from).Cmp(rateOf(to)) != 0)
		}
	}
}
