package weir

import (
	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/pairing"
)

// This file says what becomes of usage when rules change, a snapshot is restored or a key
// is moved. matchRules says which rule takes over from which, and meter.carry how much.

// pairRules is [pairing.Pair].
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
	return m.kind == kindBucket && m.rule.hasRate() && !m.planned && !from.planned && (m.capacity < from.capacity || m.rule.isSlowerThan(from.rule))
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
