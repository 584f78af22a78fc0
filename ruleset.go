package weir

import (
	"slices"

	"github.com/weir/weir/internal/slots"
)

// A ruleSet is a list of rules, the place of each in a slot, and the base from which
// their times count. It never changes once shared. Each array points to the rule set
// that its state is written under, so state and rules change together.
type ruleSet struct {
	meters []meter
	base   int64 // Unix nanoseconds
	span   int64 // for how long after base it can be used; 0 until it has a base
	words  int   // state words per key, at least 1
	logs   int   // logs per key
	rates  int   // rates per key; see ratesPerBucket
	// booked is the column of a slot's booked word, or 0; see table.hasReservations.
	booked int

	fast bool // the rules and the clock suit the fast path
	// maxFastCost is the greatest cost that takeFast handles: maxCost, or 0 unless the
	// set is fast and not planned.
	maxFastCost uint64
	checks      [maxFastRules]fastCheck // by rule, unless maxFastCost is 0
	directory   *slots.Directory        // nil unless the set is fast and has a base

	maxCost    int64    // least capacity among the rules
	windows    ruleMask // the rules that are not buckets
	leaky      bool     // some rule is a leaky bucket
	concurrent bool     // the only rule is a concurrency rule
	loneBucket bool     // the only rule is a bucket, and the set is not planned
	loneLog    bool     // the only rule is a log, the set is not planned, and the clock suits the fast path
	flagsOnly  bool     // the first state word belongs to no rule, and holds only flags

	// hasCalendar says that some rule is a calendar rule. Its edges are right for as
	// long as clock.wallLead equals wallLead.
	hasCalendar bool
	wallLead    int64

	// planned is set, for good, once the limiter has plans. A bucket's state then names
	// its rate, and a caller's numbers come from its plan.
	planned bool

	// madeAt is the Unix time at which the rules were set. No base is earlier.
	madeAt int64
	// version counts changes of the rules. The high half of generation is the version,
	// and the low half counts its bases.
	version, generation uint64
}

// A planned bucket has three words: its timestamp, and the rateID of each of two
// rates, which the array also holds in full. A slot's rates are written once, before
// their IDs, and rateBit in the timestamp's word says which one it is counted in. So
// one compare-and-swap changes both the level and the rate, and equal words mean equal
// state. A key that needs a third rate gets a rebuild, which keeps only the one in use.
const (
	ratesPerBucket = 2
	rateShift      = 62
	rateBit        = 1 << rateShift // where the first state word has slots.Refused
)

// A ruleMask has a bit for each rule of a ruleSet.
type ruleMask uint32

const allRules ruleMask = 1<<maxRules - 1

func (s ruleMask) has(i int) bool { return s>>i&1 != 0 }

// maxFastRules is the most rules that the fast path handles.
const maxFastRules = 4

// maxSpan keeps sums of times and periods far from overflow.
const maxSpan = 1 << 60

// newRuleSet returns the rule set for valid rules that replace those of old at a Unix
// time. It has no base yet; see rebased.
func newRuleSet(rules []Rule, old *ruleSet, now int64, fast, planned bool) *ruleSet {
	rs := &ruleSet{planned: planned, madeAt: now, version: old.version + 1, maxCost: rules[0].Capacity()}
	rs.generation = rs.version << 32
	rs.concurrent = rules[0].Algorithm == AlgorithmConcurrency
	for j, i := range matchRules(old.rules(), rules) {
		r := rules[j]
		h := &history{id: rs.version*maxRules + uint64(j), since: now, carriedFrom: now, replacedOtherKind: rs.concurrent != old.concurrent}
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
		rs.maxCost = min(rs.maxCost, m.capacity)
	}
	if rs.words == 0 {
		rs.words, rs.flagsOnly = 1, true
	}
	rs.loneBucket = len(rules) == 1 && rs.windows == 0 && !planned
	rs.loneLog = len(rules) == 1 && rs.logs == 1 && !planned && fast
	if rs.fast = fast && rs.logs == 0 && len(rules) <= maxFastRules; rs.fast && !planned {
		rs.maxFastCost = uint64(rs.maxCost)
	}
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
	case m.kind == kindSliding:
		words = 2
	case m.namesRate():
		if rs.words == 0 { // the first state word has no room for rateBit
			rs.words, rs.flagsOnly = 1, true
		}
		words, m.ratesAt = 1+ratesPerBucket, int32(rs.rates)
		rs.rates += ratesPerBucket
	}
	m.column = slots.First + rs.words
	rs.words += words
}

// rebased returns a copy of rs with times counted from base, and with no directory.
func (rs *ruleSet) rebased(base, wallLead int64) *ruleSet {
	next := *rs
	next.base, next.span, next.meters, next.directory = base, maxSpan, slices.Clone(rs.meters), nil
	next.generation, next.wallLead = rs.generation+1, wallLead
	for i := range next.meters {
		m := &next.meters[i]
		if m.rebase(m.rule, base); m.rule.Algorithm == AlgorithmCalendar {
			m.useCalendar(nextCalendarWindow(m.rule, m.calendar, base, wallLead))
		}
		if rs.maxFastCost > 0 {
			next.checks[i] = newFastCheck(m)
		}
		next.span = min(next.span, m.span())
	}
	return &next
}

// addBookedWord widens the slots of a rule set that is not yet shared.
func (rs *ruleSet) addBookedWord() {
	if rs.booked == 0 {
		rs.booked = slots.First + rs.words
		rs.words++
	}
}

// covers reports whether rs has a base whose span has not run out by a Unix time. A
// time before the base is covered, since callers raise it to the base.
func (rs *ruleSet) covers(now int64) bool { return rs.span > 0 && now-rs.base < rs.span }

// needsTurns reports whether some rule does; see Rule.needsTurns.
func (rs *ruleSet) needsTurns() bool { return rs.leaky || rs.concurrent }

// hasBuckets reports whether some rule is a bucket.
func (rs *ruleSet) hasBuckets() bool { return rs.windows != 1<<len(rs.meters)-1 }

// isFast reports whether the fast path handles a cost of n.
func (rs *ruleSet) isFast(n int64) bool { return uint64(n-1) < rs.maxFastCost }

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
