package weir

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/slots"
)

// This file prepares a limiter's whole list of rules for use, as a ruleSet, and each caller's
// numbers for them, as a plan.

// A ruleSet is a list of rules, the place of each in a slot, and the base from which
// their times count. It never changes once shared. Each array points to the rule set
// that its state is written under, so state and rules change together.
type ruleSet struct {
	// plan has the numbers of the limiter that New returned.
	plan
	base      int64            // Unix nanoseconds
	span      int64            // for how long after base it can be used; 0 until it has a base
	directory *slots.Directory // nil unless the clock is fast, and the set has a base and no log
	words     int              // state words per key, at least 1
	logs      int              // logs per key

	// lone repeats the check of a loneBucket, which spares Allow a load.
	lone fastCheck

	windows    ruleMask // the rules that are not buckets
	leaky      bool     // some rule is a leaky bucket
	concurrent bool     // the only rule is a concurrency rule
	loneBucket bool     // the only rule is a bucket with a rate, and the set is not planned
	flagsOnly  bool     // every rule is a log, so the first state word holds only flags

	// hasCalendar says that some rule is a calendar rule. Its edges are right for as
	// long as clock.wallLead equals wallLead.
	hasCalendar bool
	wallLead    int64
	// editions leads to the latest of a set that has a base and a calendar rule, and is otherwise
	// nil. The base is good for baseSpan, and this edition from the Unix time begins.
	editions         *atomic.Pointer[ruleSet]
	baseSpan, begins int64

	// planned is set, for good, once the limiter has plans. A bucket's state then names
	// its rate, and a caller's numbers come from its plan.
	planned bool

	// madeAt is the Unix time at which the rules were set. No base is earlier.
	madeAt int64
	// version counts changes of the rules.
	version uint64
}

// A generation tells a rule set from every other of its table, and is higher for a newer one:
//
//	| version: 32 bits | base: 24 bits | edition: 8 bits |
const (
	versionShift = 32
	lastEdition  = 1<<8 - 1
)

// A ruleMask has a bit for each rule of a ruleSet.
type ruleMask uint32

const allRules ruleMask = 1<<maxRules - 1

func (s ruleMask) has(i int) bool { return s>>i&1 != 0 }

// maxSpan keeps sums of times and periods far from overflow.
const maxSpan = 1 << 60

// newRuleSet returns the rule set for valid rules that replace those of old at a Unix
// time. It has no base yet; see rebased.
func newRuleSet(rules []Rule, old *ruleSet, now int64, planned bool) *ruleSet {
	rs := &ruleSet{planned: planned, madeAt: now, begins: minTime, version: old.version + 1}
	rs.generation = rs.version << versionShift
	rs.concurrent = rules[0].Algorithm == AlgorithmConcurrency
	for j, i := range matchRules(old.rules(), rules) {
		r, id := rules[j], rs.version*maxRules+uint64(j)
		h := &history{id: id, shapeID: id, since: now, carriedFrom: now, replacedOtherKind: rs.concurrent != old.concurrent}
		m := newMeter(r, h, planned)
		if rs.place(&m); i >= 0 {
			m.inherit(&old.meters[i], now)
		}
		rs.hasCalendar = rs.hasCalendar || r.Algorithm == AlgorithmCalendar
		if m.kind != kindBucket {
			rs.windows |= 1 << j
		}
		rs.leaky = rs.leaky || r.Algorithm == AlgorithmLeakyBucket
		rs.meters = append(rs.meters, m)
	}
	if rs.setMaxCost(); rs.words == 0 {
		rs.words, rs.flagsOnly = 1, true
	}
	rs.loneBucket = len(rules) == 1 && rs.windows == 0 && !planned && rules[0].hasRate()
	return rs
}

// place gives m the next columns of a slot.
func (rs *ruleSet) place(m *meter) {
	words := 1
	switch {
	case m.kind == kindLog:
		m.column = rs.logs
		rs.logs++
		return
	case m.kind == kindSliding || m.namesRate():
		words = 2
	}
	m.column = slots.First + rs.words
	rs.words += words
}

// rebased returns a copy of rs with times counted from base, and with no directory.
func (rs *ruleSet) rebased(base, wallLead int64) *ruleSet {
	next := *rs
	next.base, next.begins, next.meters, next.directory = base, base, slices.Clone(rs.meters), nil
	next.span, next.baseSpan, next.generation, next.wallLead = maxSpan, maxSpan, (rs.generation|lastEdition)+1, wallLead
	for i := range next.meters {
		m := &next.meters[i]
		if m.rebase(m.rule, base); m.rule.Algorithm == AlgorithmCalendar {
			m.useCalendar(nextCalendarWindow(m.rule, m.calendar, base, wallLead))
		} else {
			next.baseSpan = min(next.baseSpan, m.span())
		}
		next.span = min(next.span, m.span())
	}
	if next.lone = next.meters[0].check; next.hasCalendar {
		next.editions = new(atomic.Pointer[ruleSet])
		next.editions.Store(&next)
	}
	return &next
}

// covers reports whether rs has a base whose span has not run out by a Unix time. A
// time before the base is covered, since callers raise it to the base.
func (rs *ruleSet) covers(now int64) bool { return rs.span > 0 && now-rs.base < rs.span }

// needsTurns reports whether a waiter may have to sleep even though its cost fits.
func (rs *ruleSet) needsTurns() bool { return rs.leaky || rs.concurrent }

// hasBuckets reports whether some rule is a bucket.
func (rs *ruleSet) hasBuckets() bool { return rs.windows != 1<<len(rs.meters)-1 }

// namesRates reports whether some bucket's state says at which rate it refills, as under plans.
func (rs *ruleSet) namesRates() bool {
	for i := range rs.meters {
		if rs.meters[i].namesRate() {
			return true
		}
	}
	return false
}

// isLoneCost reports whether rs is a loneBucket that can hold a cost of n, which is not 0.
func (rs *ruleSet) isLoneCost(n int64) bool { return rs.loneBucket && rs.isFastCost(n) }

func (rs *ruleSet) rules() []Rule { return rulesOf(rs.meters) }

func rulesOf(meters []meter) []Rule {
	rules := make([]Rule, len(meters))
	for i := range meters {
		rules[i] = meters[i].rule
	}
	return rules
}

// index returns the position of the meter that shares its usage with m, or -1.
func (rs *ruleSet) index(m *meter) int {
	for i := range rs.meters {
		if rs.meters[i].history.id == m.history.id {
			return i
		}
	}
	return -1
}

// A calendar's edge ends a rule set's span. If the table took a new base there, every shard
// would have to be rebuilt by the next call to reach it. So the rule set gets a new edition
// instead, which has the same base, columns and directory, and a higher number for the new
// window. Words of the old window then read as unused, as they do under any fixed window.
//
// An array keeps the edition that it was built with, and is read under the latest. A caller
// with an earlier one is safe: its time is before the edge, and a word of a later window sends
// it to look again.

// latest returns the last edition of rs so far.
func (rs *ruleSet) latest() *ruleSet {
	if rs.editions == nil {
		return rs
	}
	return rs.editions.Load()
}

// isEditionOf reports whether state means the same under rs and other.
func (rs *ruleSet) isEditionOf(other *ruleSet) bool {
	return rs == other || rs.editions != nil && rs.editions == other.editions
}

// nextEdition returns the edition of rs for a Unix time beyond its span. It returns nil if that
// time needs a new base.
func (rs *ruleSet) nextEdition(now int64) *ruleSet {
	if rs.editions == nil || now-rs.base >= rs.baseSpan || rs.generation&lastEdition == lastEdition {
		return nil
	}
	next := *rs
	next.begins, next.span, next.generation, next.meters = now, rs.baseSpan, rs.generation+1, slices.Clone(rs.meters)
	for i := range next.meters {
		m := &next.meters[i]
		if last := m.calendar; last != nil && now >= last.to {
			w := nextCalendarWindow(m.rule, last, now, rs.wallLead)
			if w.number = last.number + 1; w.start <= last.start || w.returned == last.dates() {
				return nil
			}
			m.useCalendar(w)
		}
		next.span = min(next.span, m.span())
	}
	return &next
}

// publishEdition makes next the latest edition, unless rs no longer is.
func (rs *ruleSet) publishEdition(next *ruleSet) {
	if rs.directory != nil {
		rs.directory.RaiseNotBefore(next.begins - rs.base)
	}
	rs.editions.CompareAndSwap(rs, next)
}

// isAging reports whether half of the time or of the editions that rs's base is good for has
// gone by a Unix time.
func (rs *ruleSet) isAging(now int64) bool {
	return rs.span > 0 && now-rs.base > rs.baseSpan/2 || rs.generation&lastEdition > lastEdition/2
}

// A plan is one caller's numbers for the rules of a ruleSet. It never changes.
// Its holder replaces it when the rule set gets a new generation.
type plan struct {
	generation uint64 // of the ruleSet that the meters were made for
	meters     []meter
	maxCost    int64 // the greatest that the kernel may try
	given      []givenRule
}

// A planHolder is where a Limiter keeps its plan.
type planHolder struct {
	// The plan is nil while the table has none.
	atomic.Pointer[plan]
	// parent has the numbers of the rules that are not given. It is nil for the limiter
	// that New returned, whose numbers are the rule set's.
	parent *planHolder
	// isParent is set before another holder gets this one as its parent.
	isParent atomic.Bool
}

// A givenRule is a plan's numbers for one of its parent's rules. The shapeID finds that rule
// through later changes, for as long as it keeps its algorithm, zone and window.
type givenRule struct {
	shapeID      uint64
	name         string // or "" for the parent's
	limit, burst int64
	period       time.Duration
}

// newPlan returns the plan that has the given numbers, and those of parent for the rest.
func (rs *ruleSet) newPlan(parent *planHolder, given []givenRule) *plan {
	p := &plan{generation: rs.generation, meters: rs.meters, given: given}
	if parent != nil {
		p.meters = slices.Clone(rs.planIn(parent).meters)
	}
	for i := range p.meters {
		m := &p.meters[i]
		for _, g := range given {
			if r := m.rule; g.shapeID == m.history.shapeID {
				// The parent may since have given the name to another rule.
				if g.name != "" && !slices.ContainsFunc(p.meters, func(o meter) bool { return o.rule.Name == g.name }) {
					r.Name = g.name
				}
				r.Limit, r.Burst, r.Period = g.limit, g.burst, g.period
				m.setNumbers(r)
			}
		}
	}
	p.setMaxCost()
	return p
}

// isFastCost reports whether the kernel may try a cost of n: it is from 1 to maxCost.
func (p *plan) isFastCost(n int64) bool { return uint64(n-1) < uint64(p.maxCost) }

func (p *plan) setMaxCost() {
	p.maxCost = never
	for i := range p.meters {
		p.maxCost = min(p.maxCost, p.meters[i].maxFastCost())
	}
}

// planIn returns the plan that holder has, made for rs.
func (rs *ruleSet) planIn(holder *planHolder) *plan {
	p := holder.Load()
	if p.generation == rs.generation {
		return p
	}
	next := rs.newPlan(holder.parent, p.given)
	if next.generation > p.generation {
		holder.CompareAndSwap(p, next)
	}
	return next
}

// metersFor returns the meters of the caller whose plan is in holder, which may be nil.
func (rs *ruleSet) metersFor(holder *planHolder) *[]meter {
	if !rs.planned || holder == nil {
		return &rs.meters
	}
	return &rs.planIn(holder).meters
}
