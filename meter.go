package weir

import (
	"math"
	"time"

	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/slidinglog"
)

// A state is what one rule knows about one key. The zero state is unused.
type state struct {
	word, prev int64 // payloads; prev is a sliding window's second word
	log        *slidinglog.Log
	// rate is nil, unless word is the timestamp of a bucket that was last charged
	// under a plan with another rate than the meter's. It then refills at this one.
	rate *gcra
}

// A meter is a rule prepared for use. Its methods are pure functions that dispatch
// to the arithmetic of a bucket, a window or a log. Times count nanoseconds from
// base, and must be no earlier than notBefore of the state that they go with.
type meter struct {
	kind     meterKind
	planned  bool  // its state is shared with other plans; see ruleSet.planned
	ratesAt  int32 // of a planned bucket: index of its first among a slot's rates
	column   int   // index of its first word in a slot, or of its log among a slot's logs
	capacity int64
	bucket   gcra
	rateID   uint64 // of a planned bucket: bucket.rateID()
	window   window
	calendar *calendarWindow // of a calendar rule, once it has had a base
	base     int64           // Unix nanoseconds
	rule     Rule
	history  history
}

type meterKind uint8

const (
	kindBucket meterKind = iota
	kindFixed
	kindSliding
	kindLog
)

// A history identifies a rule across calls of SetRules.
type history struct {
	id   uint64 // equal for rules that share their usage
	peak int64  // greatest capacity so far
	cuts int    // changes of rule that may have capped usage at twice the new capacity
}

func newMeter(r Rule, h history, planned bool) meter {
	m := meter{kind: kindBucket, planned: planned, history: h}
	switch r.Algorithm {
	case AlgorithmFixedWindow, AlgorithmCalendar:
		m.kind = kindFixed
	case AlgorithmSlidingWindow, AlgorithmConcurrency:
		m.kind = kindSliding
	case AlgorithmSlidingLog:
		m.kind = kindLog
	}
	m.rebase(r, 0)
	return m
}

// rebase prepares m's arithmetic for r, with times counted from base.
func (m *meter) rebase(r Rule, base int64) {
	if m.base = base; m.kind == kindFixed || m.kind == kindSliding {
		m.window = newWindow(r, base, m.planned)
	}
	m.setNumbers(r)
}

// setNumbers gives m the numbers of r, which differs from its rule only as a plan may.
func (m *meter) setNumbers(r Rule) {
	m.rule, m.capacity, m.window.limit = r, r.Capacity(), r.Limit
	if m.kind == kindBucket {
		m.bucket = newGCRA(r, m.base)
		m.rateID = m.bucket.rateID()
	}
}

// namesRate reports whether m's part of a slot says at which rate it refills.
func (m *meter) namesRate() bool { return m.planned && m.kind == kindBucket }

// bucketOf returns the arithmetic in which a bucket's state is written.
func (m *meter) bucketOf(s state) gcra {
	if s.rate == nil {
		return m.bucket
	}
	return s.rate.rebased(m.base)
}

// rateOf is bucketOf without a copy in the usual case. It may use room for the result.
func (m *meter) rateOf(s state, room *gcra) *gcra {
	if s.rate == nil {
		return &m.bucket
	}
	*room = s.rate.rebased(m.base)
	return room
}

// atOwnRate returns a bucket's state with the same units in use at time t, refilling
// at m's rate from then on.
func (m *meter) atOwnRate(s state, t int64) state {
	if s.rate == nil {
		return s
	}
	from := m.bucketOf(s)
	return state{word: m.bucket.carry(&from, s.word, t, t, m.bucket.maxLevel())}
}

// span returns for how long after base the meter can be used.
func (m *meter) span() int64 {
	if m.calendar != nil {
		return m.calendar.to - m.base
	}
	switch m.kind {
	case kindBucket:
		if m.planned {
			return leastSpan
		}
		return m.bucket.span()
	case kindLog:
		return math.MaxInt64
	default:
		return m.window.span()
	}
}

// expired returns the Unix time of the last log entry that no longer counts at t.
func (m *meter) expired(t int64) int64 { return m.base + t - int64(m.rule.Period) }

// notBefore returns a time that the writer of s is known to have reached.
func (m *meter) notBefore(s state) int64 {
	switch {
	case m.kind == kindFixed || m.kind == kindSliding:
		return m.window.notBefore(s.word, s.prev)
	case s.log != nil:
		return s.log.Newest() - m.base
	}
	return longAgo
}

// used returns the units in use at time t, rounded up.
func (m *meter) used(s state, t int64) int64 {
	switch m.kind {
	case kindBucket:
		return m.rateOf(s, new(gcra)).used(s.word, t)
	case kindLog:
		return s.log.After(m.expired(t))
	default:
		return m.window.used(s.word, s.prev, t)
	}
}

// share returns the part of the capacity that is in use at time t. For a bucket that
// is the capacity of a plan that has charged it; a window does not record its plan.
func (m *meter) share(s state, t int64) float32 {
	capacity := m.capacity
	if s.rate != nil {
		capacity = s.rate.depth / s.rate.unit
	}
	return float32(m.used(s, t)) / float32(capacity)
}

// fitsAt returns the first time at which n units, at most the capacity, pass,
// given that they do not at time t.
func (m *meter) fitsAt(s state, t, n int64) int64 {
	switch m.kind {
	case kindBucket:
		return m.rateOf(s, new(gcra)).drainsAt(s.word, m.capacity-n)
	case kindLog:
		if at, ok := s.log.LastOver(m.capacity - n); ok {
			return at + int64(m.rule.Period) - m.base
		}
		return longAgo
	default:
		return m.window.fitsAt(s.word, s.prev, t, n)
	}
}

// idleAt returns the first time at which s equals a new key's state.
func (m *meter) idleAt(s state) int64 {
	switch m.kind {
	case kindBucket:
		return m.rateOf(s, new(gcra)).when(s.word)
	case kindLog:
		return m.fitsAt(s, 0, m.capacity)
	default:
		return m.window.idleAt(s.word, s.prev)
	}
}

// leastBusyWord returns the least payload of a bucket that is not idle at time t.
func (m *meter) leastBusyWord(t int64) uint64 { return uint64(m.bucket.ticks(t)) + 1 }

// adopt returns the timestamp, at m's rate, to which a bucket's charge at time t is
// added. Under plans it keeps no more than twice the capacity and the held units, or a
// larger plan's units could take ages to refill.
func (m *meter) adopt(s state, t, held int64) int64 {
	tat := m.atOwnRate(s, t).word
	if m.planned {
		tat = min(tat, m.bucket.ticks(t)+m.bucket.ceiling(held))
	}
	return tat
}

// reserved returns how many of a bucket's units, at the Unix time now, are for
// reservations of which the last is at booked.
func (m *meter) reserved(s state, now, booked int64) int64 {
	if m.kind != kindBucket || booked <= now || m.idleAt(s) <= now-m.base { // ticks could overflow then
		return 0
	}
	g := m.bucketOf(s)
	return (min(g.gained(booked-now), g.level(s.word, now-m.base)) + g.unit - 1) / g.unit
}

// charge adds n > 0 units at time t, stopping at twice the capacity. A bucket may also
// hold units that are charged in advance, for waiters and reservations. It takes on
// m's rate.
func (m *meter) charge(s state, t, n, held int64) state {
	switch m.kind {
	case kindBucket:
		s = state{word: m.bucket.charge(m.adopt(s, t, held), t, n, held)}
	case kindLog:
		if n = min(n, 2*m.capacity-m.used(s, t)); n > 0 {
			s.log = s.log.Add(m.base+t, n, m.expired(t))
		}
	default:
		s.word, s.prev = m.window.charge(s.word, s.prev, t, n)
	}
	return s
}

// reopened returns s at time t, and true, if s is a closed window that must advance
// before it can be refunded.
func (m *meter) reopened(s state, t int64) (state, bool) {
	if !m.window.concurrent || s.word&closedBit == 0 {
		return s, false
	}
	s.word, s.prev = m.window.advance(s.word, s.prev, m.window.at(t))
	return s, true
}

// refund gives back, at time t, up to n units that were charged within spread
// of a Unix time.
func (m *meter) refund(s state, t, charged, spread, n int64) state {
	switch m.kind {
	case kindBucket:
		g := m.bucketOf(s)
		s.word = g.refund(s.word, t, g.cost(n))
	case kindLog:
		s.log = s.log.Refund(s.log.Nearest(charged, spread), n, m.expired(t))
	default:
		s.word, s.prev = m.window.refund(s.word, s.prev, t, charged-m.base-spread, charged-m.base+spread, n)
	}
	return s
}

// undo reverses a charge of n units made at Unix time charged under the meter was.
// Unlike a refund, it must never create capacity. A bucket may since have refilled
// and been spent by others, so it gets back only what cannot have refilled.
func (m *meter) undo(s state, t, charged, n int64, was *meter) state {
	if m.history.cuts != was.history.cuts {
		return s // SetRules may have dropped the charge already
	}
	if m.kind != kindBucket {
		return m.refund(s, t, charged, 0, n)
	}
	g, elapsed := m.bucketOf(s), m.base+t-charged
	refilled := max(g.gained(elapsed), arith.MulDivUp(was.bucket.gained(elapsed), g.unit, was.bucket.unit))
	s.word = g.refund(s.word, t, g.cost(n)-refilled)
	return s
}

// carry converts a state of the meter from into a state of m, at a Unix time. If
// capped is set, it keeps the units in use up to twice m's capacity, and a bucket
// takes on m's rate. Otherwise the two have the same numbers, and it keeps everything.
func (m *meter) carry(from *meter, s state, now int64, capped bool) state {
	if m.calendar != nil {
		return m.carryCalendar(from, s, capped)
	}
	ft := max(now-from.base, from.notBefore(s))
	if from.idleAt(s) <= ft {
		return state{}
	}
	t := from.base + ft - m.base
	switch m.kind {
	case kindBucket:
		if capped {
			return m.carryBucket(from, s, now, 0)
		}
		old, g := from.bucketOf(s), m.bucketOf(s)
		s.word = g.ticks(t) + old.level(s.word, ft)
	case kindLog:
		if capped && m.used(s, t) > 2*m.capacity {
			s.log = s.log.Rewrite(m.expired(t), 2*m.capacity)
		}
	default:
		s.word, s.prev = m.window.carry(&from.window, s.word, s.prev, ft, t, capped)
	}
	return s
}

// carryBucket is a bucket's capped carry. Held units are kept besides the cap.
func (m *meter) carryBucket(from *meter, s state, now, held int64) state {
	old := from.bucketOf(s)
	return state{word: m.bucket.carry(&old, s.word, now-from.base, now-m.base, m.bucket.ceiling(held))}
}

// describe fills in d's fields about this rule, for state s at time t.
func (m *meter) describe(d *Decision, s state, t, lag int64) {
	d.Rule, d.Limit, d.UnixNano, d.Concurrent = m.rule.Name, m.capacity, m.base+t, m.window.concurrent
	used := m.used(s, t)
	d.Remaining, d.ResetAfter = max(m.capacity-used, 0), 0
	if used > 0 {
		d.ResetAfter = until(m.idleAt(s), t, lag)
	}
}

// until returns the wait from t to the later time at, for a clock that is lag behind
// t. The result is at most Never.
func until(at, t, lag int64) time.Duration {
	return time.Duration(min(uint64(at-t)+uint64(lag), uint64(Never)))
}
