package weir

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/pairing"
)

// This file changes rules under live traffic: for every key by SetRules, and for some callers by a
// plan. It ends with what becomes of a key's usage.

// SetRules replaces the rules, under live traffic. Calls begun after it returns
// see the new ones. Invalid rules are an error and change nothing, and passing the
// current rules does nothing. It rebuilds one shard at a time.
//
// A new rule keeps the usage of the old one that it pairs with. Rules pair by name, then
// as identical rules, then by period, and buckets then by the nearest period. Limits do not
// matter, and position only breaks ties. A concurrency rule pairs only with another.
//
// The whole usage is kept, with two exceptions. A window whose period shrinks starts unused.
// A bucket that is made smaller or slower keeps twice its new capacity, unless there are
// plans. If the algorithm, zone or period changes, the units in use count as just charged.
// Blocks are kept, and so are the turns of reservations.
//
// Once there are plans, they follow what is added, dropped or reordered here, and a rule that
// stays may change only as a plan may, except by [Limiter.Reshape]. On a plan, SetRules takes
// what [Limiter.WithRules] does, and a call that overlaps it may still use the old numbers.
func (l *Limiter) SetRules(rules ...Rule) error { return l.setRules(rules, checkShapes) }

// Reshape is [Limiter.SetRules], except that a rule may change its algorithm, zone, hold or
// window even if there are plans. They then lose their own numbers for that rule, for good,
// and have l's. On a plan it is an error.
func (l *Limiter) Reshape(rules ...Rule) error {
	if l.isPlan() {
		return errors.New("weir: a plan has its parent's shapes; call Reshape on the limiter that New or Restore returned")
	}
	return l.setRules(rules, nil)
}

// setRules implements SetRules and Reshape. If there are plans, a check that is not nil may
// refuse the change.
func (l *Limiter) setRules(rules []Rule, check func(old, rules []Rule) error) error {
	if err := validateRules(rules); err != nil {
		return err
	}
	l.setting.Lock()
	defer l.setting.Unlock()
	if l.isPlan() {
		return l.setNumbers(rules)
	}
	own := l.Rules()
	if slices.Equal(rules, own) {
		return nil
	}
	if check != nil && l.hasPlans.Load() {
		if err := check(own, rules); err != nil {
			return err
		}
	}
	l.install(l.nextRuleSet(rules, l.hasPlans.Load()))
	l.sweeper.watchWall(l.table)
	return nil
}

// nextRuleSet returns the rule set that is to replace the table's. The caller holds l.setting.
func (l *Limiter) nextRuleSet(rules []Rule, planned bool) *ruleSet {
	return newRuleSet(rules, l.ruleSet.Load().latest(), l.clock.precise().now, planned)
}

// install makes rs the table's rule set, and rebuilds every shard under it. The caller
// holds l.setting.
func (l *Limiter) install(rs *ruleSet) {
	l.allowFor(rs.rules())
	l.ruleSet.Store(rs)
	var unused *array
	for i := range l.shards {
		unused = l.changeRules(&l.shards[i], rs, unused)
	}
	l.queues.reviewAll()
	l.followHold()
}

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
// that is denied, and a slower one with the first charge. A key that all tenants share would
// change rate with every call, so give it a limiter of its own.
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

// The rest says what becomes of usage when rules change, a snapshot is restored or a key is moved.
// matchRules says which rule takes over from which, and meter.carry how much.

// pairRules returns, for each rule of to, the index of the rule of from that it pairs with, or -1.
// If may is not nil, only the pairs that it accepts are made.
func pairRules(from, to []Rule, may func(from, to pairing.Rule) bool) []int {
	plain := func(rules []Rule) (list []pairing.Rule) {
		for _, r := range rules {
			list = append(list, r.plain())
		}
		return list
	}
	return pairing.Pair(plain(from), plain(to), may)
}

// matchRules returns, for each rule of to, the index of the rule of from whose usage it
// takes over, or -1.
func matchRules(from, to []Rule) []int {
	match := pairRules(from, to, nil)
	for j, i := range match {
		if i >= 0 && !pairing.Keeps(from[i].plain(), to[j].plain()) {
			match[j] = -1
		}
	}
	return match
}

// sameShape reports whether r and o differ only as a plan may differ from its parent.
func (r Rule) sameShape(o Rule) bool { return pairing.SameShape(r.plain(), o.plain()) }

// countsLike reports whether m can go on from the state of from, rather than from its
// units in use.
func (m *meter) countsLike(from *meter) bool {
	return m.kind == kindBucket && from.kind == kindBucket || m.rule.sameShape(from.rule)
}

// lowers reports whether m is a bucket that holds less than from or refills more slowly, and
// so keeps only twice its capacity. With plans none does, as the units may be a larger plan's.
func (m *meter) lowers(from *meter) bool {
	if m.kind != kindBucket || !m.rule.hasRate() || m.planned || from.planned {
		return false
	}
	return m.capacity < from.capacity || m.rule.isSlowerThan(from.rule)
}

// carry converts a state of the meter from into a state of m, at the Unix time now. The
// key's last turn is at the Unix time booked.
func (m *meter) carry(from *meter, s state, now, booked int64) state {
	if m.keepsNothing() {
		return state{}
	}
	if !m.countsLike(from) {
		return m.recharge(from, s, now)
	}
	if m.calendar != nil {
		return m.carryCalendar(from, s)
	}
	ft := max(now-from.base, from.notBefore(s))
	if from.idleAt(s) <= ft {
		return state{}
	}
	switch t := from.base + ft - m.base; m.kind {
	case kindBucket:
		return m.carryBucket(from, s, ft, t, max(booked, now)-from.base)
	case kindFixed, kindSliding:
		s.word, s.prev = m.window.rebase(&from.window, s.word, s.prev, ft, t)
	}
	return s
}

// recharge is carry between rules that count differently. The units in use count as just charged.
func (m *meter) recharge(from *meter, s state, now int64) state {
	n, t := m.unitsFrom(from, s, now), now-m.base
	if n == 0 {
		return state{}
	}
	if m.kind == kindLog && from.history != nil { // a refund finds the entry by its exact time
		t = m.history.since - m.base
	}
	return m.charge(state{}, spend{n: n, t: t, turn: t, booked: t})
}

// unitsFrom returns the whole units that m keeps of a state of from, at a Unix time.
func (m *meter) unitsFrom(from *meter, s state, now int64) (n int64) {
	switch ft := max(now-from.base, from.notBefore(s)); {
	case from.calendar != nil && now < from.calendar.to:
		n = from.calendarCount(s.word)
	case from.calendar == nil && from.idleAt(s) > ft:
		n = from.used(s, ft)
	}
	if m.lowers(from) {
		return min(n, 2*m.capacity)
	}
	return n
}

// carryBucket is carry between buckets. The times ft and t are the same instant, counted
// from the two bases, and booked counts from that of from.
func (m *meter) carryBucket(from *meter, s state, ft, t, booked int64) state {
	old, g, most := from.bucketOf(s), &m.bucket, m.bucket.ceiling
	if m.lowers(from) {
		most = 2 * g.depth
	} else if old.sameRate(g) {
		return state{word: g.ticks(t) + old.level(s.word, ft)}
	} else if m.planned { // a key keeps its rate until a call changes it
		if s.rate == nil {
			s.rate = &from.bucket
		}
		kept := m.bucketOf(s)
		return state{word: kept.ticks(t) + old.level(s.word, ft), rate: s.rate}
	}
	// At a slower rate, the time until the last turn stands for fewer units than are reserved.
	level := max(g.convert(&old, s.word, ft, booked, most), g.convert(&old, s.word, ft, ft, g.depth))
	return state{word: g.ticks(t) + min(level, g.ceiling)}
}

// carryCalendar is carry between calendar rules.
func (m *meter) carryCalendar(from *meter, s state) state {
	count := from.calendarCount(s.word)
	if count == 0 || !m.keepsCountsOf(from) {
		return state{}
	}
	return state{word: m.window.pack(m.calendar.number, count)}
}

// A history follows a rule's usage through calls of SetRules, so that what was charged under
// earlier rules can be found. It never changes once its meter is shared.
type history struct {
	id uint64 // equal for rules that share their usage
	// shapeID is equal for those that also have had one shape all along, so that a plan's numbers fit.
	shapeID uint64
	// setbacks counts the changes of shape, and those that lowered a bucket. Cuts counts the
	// ones among them that may have dropped a charge, or moved it to another time.
	setbacks, cuts int
	peak           int64 // the greatest capacity among the rules that have been replaced
	// since is the Unix time at which the rule began to count as it does now. What was
	// charged from carriedFrom until then was charged again at that time. The rule holds
	// nothing from before that.
	since, carriedFrom int64
	// replacedOtherKind says that at since a concurrency rule took the place of other rules,
	// or the reverse.
	replacedOtherKind bool
}

// inherit makes m go on from old, which it replaces at a Unix time.
func (m *meter) inherit(old *meter, now int64) {
	fresh := m.history.shapeID
	if *m.history = *old.history; !m.rule.sameShape(old.rule) {
		m.history.shapeID = fresh
	}
	switch m.history.peak = max(old.history.peak, old.capacity); {
	case !m.countsLike(old):
		if from := old.countsFrom(now); from > old.history.since {
			m.history.carriedFrom = from
		}
		if now > old.history.since {
			m.history.since, m.history.replacedOtherKind = now, false
		}
		m.history.setbacks++
		m.history.cuts++
	case m.lowers(old):
		if m.history.setbacks++; 2*m.capacity < m.history.peak {
			m.history.cuts++
		}
	default:
		m.calendar = old.calendar
	}
}

// countsFrom returns the Unix time from which on charges still count in full at now.
func (m *meter) countsFrom(now int64) int64 {
	switch period := int64(m.rule.Period); {
	case m.kind == kindBucket:
		return now
	case m.kind == kindLog:
		return now - period + 1
	case m.calendar != nil && now < m.calendar.to:
		return m.calendar.from
	case m.rule.Algorithm == AlgorithmCalendar:
		return now
	case m.window.concurrent:
		return now - arith.FloorMod(now, period) - period
	default:
		return now - arith.FloorMod(now, period)
	}
}

// undoCarried returns s at time t without n units that were charged, at a Unix time, to a meter
// of another shape. It returns s itself unless they are certain to have been carried over whole.
// The charge may have raced with the change, so it must be one that the old meter would still count.
func (m *meter) undoCarried(was *meter, s state, t, charged, n int64) state {
	at, _, ok := m.find(&Decision{UnixNano: charged, Concurrent: m.window.concurrent})
	if !ok || m.kind == kindBucket || charged < was.countsFrom(m.base+t) {
		return s
	}
	return m.refund(s, t, at, 0, n)
}

// find returns the Unix time, give or take spread, under which m holds the charge that d
// describes. It reports false if m does not hold it.
func (m *meter) find(d *Decision) (charged, spread int64, ok bool) {
	switch h, charged := m.history, min(max(d.UnixNano, minTime), maxTime); {
	case charged == h.since && h.replacedOtherKind && d.Concurrent != m.window.concurrent:
		return 0, 0, false
	case charged >= h.since:
		return charged, d.tolerance(), true
	default:
		return h.since, 0, charged >= h.carriedFrom
	}
}
