package weir

import (
	"math"
	"time"

	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/slidinglog"
	"github.com/weir/weir/internal/slots"
	"github.com/weir/weir/internal/tsc"
)

// This file prepares one rule for use, as a meter. It is all pure: a state, a time and a cost go in,
// and a state or a verdict comes out. The arithmetic itself is in gcra.go and window.go.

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
	// A call that passes reads little but these, so they come first.
	kind    meterKind
	planned bool // its state may be of other numbers: another plan's, or those from before a limit of 0
	column  int  // index of its first word in a slot, or of its log among a slot's logs
	check   fastCheck

	capacity int64
	bucket   gcra
	window   window
	calendar *calendarWindow // of a calendar rule, once it has had a base
	base     int64           // Unix nanoseconds
	rule     Rule
	history  *history // nil for the rule of a snapshot
}

type meterKind uint8

const (
	kindBucket meterKind = iota
	kindFixed
	kindSliding
	kindLog
)

func newMeter(r Rule, h *history, planned bool) meter {
	m := meter{kind: kindBucket, planned: planned || r.Limit == 0, history: h}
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
		m.window = newWindow(r, base)
	}
	m.setNumbers(r)
}

// setNumbers gives m the numbers of r, which differs from its rule only as a plan may.
func (m *meter) setNumbers(r Rule) {
	counted := r.standIn()
	m.rule, m.capacity, m.window.limit = r, r.Capacity(), counted.Limit
	if m.kind == kindBucket {
		m.bucket = newGCRA(counted, m.base)
	}
	m.check = newFastCheck(m)
}

// namesRate reports whether m's part of a slot says at which rate it refills.
func (m *meter) namesRate() bool { return m.planned && m.kind == kindBucket }

// span returns for how long after base the meter can be used.
func (m *meter) span() int64 {
	if m.calendar != nil {
		return m.calendar.to - m.base
	}
	switch m.kind {
	case kindBucket:
		if m.planned { // a key may count in any rate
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
// is the capacity of some plan with its rate; a window does not record its plan.
func (m *meter) share(s state, t int64) float32 {
	capacity := max(m.capacity, 1)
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

// charge returns s with the units of c added, stopping at the most that it can count.
func (m *meter) charge(s state, c spend) state {
	switch m.kind {
	case kindBucket:
		return m.chargeBucket(s, c)
	case kindLog:
		if n := min(c.n, maxCount(m.rule.Period)-m.used(s, c.t)); n > 0 {
			s.log = s.log.Add(m.base+c.t, n, m.expired(c.t))
		}
	default:
		s.word, s.prev = m.window.charge(s.word, s.prev, c.t, c.n, maxCount(m.rule.Period))
	}
	return s
}

// A spend is a charge of n > 0 units that is made at time t.
type spend struct {
	n, t int64
	// turn is when the units leave, which is t unless they have waited or will. Only a
	// bucket can be charged for another time than t.
	turn   int64
	queued bool  // they are a waiter's, or those of a reservation that has a delay
	booked int64 // the last turn that the key has promised, which may have passed
}

// reopened returns s at time t, and true, if s is a closed window that must advance
// before it can be refunded.
func (m *meter) reopened(s state, t int64) (state, bool) {
	if m.kind != kindSliding || s.word&closedBit == 0 {
		return s, false
	}
	s.word, s.prev = m.window.advance(s.word, s.prev, m.window.at(t))
	return s, true
}

// refund gives back, at time t, up to n units that a window or log was charged within
// spread of a Unix time.
func (m *meter) refund(s state, t, charged, spread, n int64) state {
	if m.kind == kindLog {
		s.log = s.log.Refund(s.log.Nearest(charged, spread), n, m.expired(t))
	} else {
		s.word, s.prev = m.window.refund(s.word, s.prev, t, charged-m.base-spread, charged-m.base+spread, n)
	}
	return s
}

// settled returns s at time t, corrected by delta units for the charge that taken describes. It
// is the state of the rule at a position among so many, and booked is the key's last turn, or t.
func (m *meter) settled(s state, taken *Decision, position, rules int, delta, t, booked int64) state {
	switch {
	case m.refillsAtOnce():
		return s
	case m.kind == kindBucket && taken.Limit == Unlimited && (delta < 0 || m.capacity == 0):
		return s // no bucket was charged, so there is nothing to give back, nor a capacity to go by
	case m.kind == kindBucket && m.capacity == 0:
		return m.settledShut(s, taken, delta, t, booked)
	case delta > 0:
		if m.kind == kindBucket {
			delta = min(delta, 2*m.capacity)
		}
		return m.charge(s, spend{n: delta, t: t, turn: t, booked: booked})
	}
	charged, spread, ok := m.find(taken)
	switch {
	case !ok:
		return s
	case m.kind != kindBucket:
		return m.refund(s, t, charged, spread, -delta)
	}
	c := credit{n: -delta, rate: &m.bucket, left: m.bucket.depth, elapsed: m.base + booked - charged}
	if m.isDescribedBy(taken, position, rules) {
		c.left = m.levelLeft(taken, c.n, c.elapsed)
	}
	if booked > t { // turns must not rest on a level that may be a guess, or out of date
		c.left = min(c.left, m.bucket.cost(c.n))
	}
	if !m.planned { // more can only be from before the bucket was lowered
		c.left = min(c.left, 2*m.bucket.depth)
	}
	return m.refundBucket(s, t, c)
}

// isDescribedBy reports whether d has the Level of m, the bucket at a position among so many rules.
// Among several, the position alone may be from before SetRules reordered them.
func (m *meter) isDescribedBy(d *Decision, position, rules int) bool {
	return d.Level > 0 && int(d.RuleIndex) == position && d.Rule == m.rule.Name && (rules == 1 || d.Limit == m.capacity)
}

// isInDoubt reports whether a refund by d could not tell which of m's windows was charged.
func (m *meter) isInDoubt(d *Decision) bool {
	t := d.UnixNano - m.base
	return (m.kind == kindFixed || m.kind == kindSliding) && m.window.straddles(t-d.tolerance(), t+d.tolerance())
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

// What follows is about rules whose limit is 0 or Unlimited. The arithmetic never sees those numbers,
// but the ones that standIn gives. The kernel passes only costs that both the rule and its stand-in
// hold, and the general path decides the rest by the rule's own capacity.
//
// Windows and logs count in the same words under any limit. Buckets differ:
//
//   - One of 0 has no rate. So its keys name theirs, as they do under plans, and go on refilling at it.
//   - An unlimited one looks unused to its callers, and they do not write to it. So a key keeps the
//     level that it has from other plans.

// standIn returns the valid rule whose arithmetic a meter for r uses. For most rules that is r.
func (r Rule) standIn() Rule {
	switch {
	case r.hasRate():
	case r.Algorithm.isBucket():
		// This rate is only for units that have no other. A slower one could count too few of them.
		r.Limit, r.Period, r.Burst = 1, min(r.Period, time.Hour), 1
	case r.Limit == Unlimited:
		r.Limit = maxCount(r.Period)
	}
	return r
}

// canHold reports whether some wait could let a cost of n pass.
func (m *meter) canHold(n int64) bool { return n >= 0 && n <= m.capacity && m.capacity != 0 }

// canHoldAll reports whether every meter can hold a cost of n.
func canHoldAll(meters []meter, n int64) bool {
	for i := range meters {
		if !meters[i].canHold(n) {
			return false
		}
	}
	return true
}

// maxFastCost returns the greatest cost that the kernel may try.
func (m *meter) maxFastCost() int64 {
	if m.kind == kindBucket && !m.rule.hasRate() {
		return 0
	}
	return m.capacity - m.check.beyond
}

// refillsAtOnce reports whether m is an unlimited bucket.
func (m *meter) refillsAtOnce() bool { return m.capacity == Unlimited && m.kind == kindBucket }

// keepsNothing reports whether m is an unlimited bucket, and there is no plan to keep usage for.
func (m *meter) keepsNothing() bool { return m.refillsAtOnce() && !m.planned }

// keepsOrder reports whether a caller with these meters has to queue behind its key's waiters.
func keepsOrder(meters []meter) bool {
	for i := range meters {
		if m := &meters[i]; (m.kind == kindBucket || m.window.concurrent) && m.capacity != Unlimited {
			return true
		}
	}
	return false
}

// settledShut is meter.settled for a bucket whose limit has become 0 since the charge.
func (m *meter) settledShut(s state, taken *Decision, delta, t, booked int64) state {
	if delta > 0 {
		if taken.Limit > 0 { // which is the only capacity that is known
			delta = min(delta, addCosts(taken.Limit, taken.Limit))
		}
		return m.charge(s, spend{n: delta, t: t, turn: t, booked: booked})
	}
	charged, _, ok := m.find(taken)
	if !ok {
		return s
	}
	g := m.bucketOf(s)
	return m.refundBucket(s, t, credit{n: -delta, rate: &g, left: g.cost(-delta), elapsed: m.base + booked - charged})
}

// A fastCheck is the test that buckets and windows have in common, in a form small
// enough to inline. Both kinds of state word count up from a mark that depends on
// the time: the current tick for a bucket, and for a window its number with a count
// of 0. A cost passes if it leaves the word at most depth above that mark.
//
// When the fast check accepts a cost, and agrees, it is right. It can reject one wrongly, so
// meter.step confirms each rejection, unless it is a fixed window's or refusesAgain shows that
// it is beyond doubt.
type fastCheck struct {
	// column is that of the rule's word. A log has none, and gets 0, the tag's.
	column int
	// The mark is t×num + phase. For a window that is not a calendar's, it is instead t + phase
	// divided by the period, rounded down, times oneWindow.
	num, phase uint64
	oneWindow  uint64 // window number 1 as a word, or 0

	// unit is what one unit adds to a word, and depth the highest level that passes.
	unit, depth uint64
	// beyond is the part of an unlimited window's or log's capacity that it cannot count, and is otherwise 0.
	beyond int64

	also         condition
	secondColumn int    // of the word that the condition is about; column, if there is none
	rateID       uint64 // of a planned bucket, gcra.rateID; otherwise 0

	perTime arith.Divisor // divides by a window's period, or by a bucket's num
	perUnit arith.Divisor // divides by unit
	// surelyRefused is the level above which a bucket refuses even if the true time is
	// tsc.MaxLag later than the reading.
	surelyRefused uint64
}

// A condition is what a pass needs besides a level within the depth.
type condition uint8

const (
	nothingMore condition = iota
	sameRate              // the word is labelled with the rateID
	roomForPrev           // there is room for the previous window's count at its full weight
	exactAlways           // the level means nothing: the rule is a log, has no rate, or its ticks need 128 bits
)

// newFastCheck returns that of m.
func newFastCheck(m *meter) fastCheck {
	fc := fastCheck{column: m.column, secondColumn: m.column, unit: 1, surelyRefused: math.MaxUint64}
	if m.kind != kindBucket {
		fc.beyond = m.capacity - m.window.limit
	}
	switch b, w := &m.bucket, &m.window; m.kind {
	case kindLog:
		fc.column, fc.secondColumn, fc.also = 0, 0, exactAlways
	case kindBucket:
		if fc.unit = uint64(b.unit); m.planned {
			fc.also, fc.secondColumn, fc.rateID = sameRate, m.column+1, b.rateID()
		}
		if b.den != 1 || !m.rule.hasRate() {
			fc.also = exactAlways
			break
		}
		fc.num, fc.phase, fc.perTime = uint64(b.num), firstTick, arith.NewDivisor(b.num)
		fc.depth, fc.surelyRefused = uint64(b.depth), uint64(b.depth+b.gained(tsc.MaxLag))
	default:
		fc.unit, fc.depth = uint64(w.pack(0, 1)), uint64(w.pack(0, w.limit)|closedBit|hasPrevBit)
		if m.calendar != nil { // which is good for one window alone
			fc.phase = uint64(w.pack(m.calendar.number, 0))
			break
		}
		fc.phase, fc.perTime, fc.oneWindow = uint64(w.offset), arith.NewDivisor(w.period), uint64(w.pack(1, 0))
		if w.sliding {
			fc.also, fc.secondColumn = roomForPrev, m.column+1
		}
	}
	fc.perUnit = arith.NewDivisor(int64(fc.unit))
	return fc
}

// ticks returns a bucket's mark at time t.
func (fc *fastCheck) ticks(t int64) uint64 { return uint64(t)*fc.num + fc.phase }

// mark returns the word from which a bucket's or window's level counts at time t.
func (fc *fastCheck) mark(t int64) uint64 {
	if fc.oneWindow != 0 {
		return fc.perTime.Into(uint64(t)+fc.phase) * fc.oneWindow
	}
	return fc.ticks(t)
}

// level returns how far above the mark a state word is with n units added. For a
// frozen or cleared word, the result is always more than depth.
func (fc *fastCheck) level(word, mark uint64, n int64) uint64 {
	return max(word&^slots.Refused, mark) - mark + uint64(n)*fc.unit
}

// agrees reports whether fc's condition holds for a word, the second word and a level.
func (fc *fastCheck) agrees(word, second, mark, level uint64) bool {
	if fc.also == sameRate {
		return second == fc.rateID
	}
	return fc.also == roomForPrev && word&^slots.Refused >= mark && word&closedBit == 0 &&
		level+word&hasPrevBit*(second&(fc.oneWindow-1)) <= fc.depth
}

// untilDrained returns how long a bucket takes to lose a level.
func (fc *fastCheck) untilDrained(level uint64) time.Duration {
	return time.Duration(fc.perTime.Into(level + fc.num - 1))
}

// refusesAgain reports whether a bucket can deny a call at this level with no
// further work: the level is beyond any clock error, and the word already has its
// Refused bit and is neither frozen nor cleared.
func (fc *fastCheck) refusesAgain(word, level uint64) bool {
	return level > fc.surelyRefused && word^slots.Refused < slots.PayloadEnd
}

// A verdict is the outcome of meter.step.
type verdict uint8

const (
	unsure verdict = iota // ask the general path
	pass
	refuse // even if the true time is tsc.MaxLag later
)

// step is the exact test behind a fastCheck, for a cost n from 0 to the capacity. On
// a pass it returns the word with n units charged.
func (m *meter) step(old, prev uint64, t, n int64) (uint64, verdict) {
	if old&^slots.Refused >= slots.PayloadEnd { // frozen or cleared
		return 0, unsure
	}
	word := int64(old &^ slots.Refused)
	if g := &m.bucket; m.kind == kindBucket {
		now := g.ticks(t)
		if next := max(word, now) + n*g.unit; next-now <= g.depth {
			return uint64(next) | old&slots.Refused, pass
		}
		if g.drainsAt(word, m.capacity-n)-t > tsc.MaxLag {
			return 0, refuse
		}
		return 0, unsure
	}
	w := &m.window
	left := w.start(w.number(word)+1) - t
	if left <= 0 && !w.sliding {
		return uint64(w.pack(w.at(t), n)) | old&slots.Refused, pass
	}
	if uint64(left-1) >= uint64(w.period) || word&closedBit != 0 { // the word is not for the current window
		return 0, unsure
	}
	room := w.limit - w.count(word) - n
	var previous int64
	if word&hasPrevBit != 0 {
		if w.number(int64(prev)) != w.number(word)-1 { // prev belongs to a later window, or is frozen
			return 0, unsure
		}
		previous = w.count(int64(prev))
	}
	switch {
	case room >= 0 && w.fits(previous, left, room):
		return old + uint64(w.pack(0, n)), pass
	case left-m.check.beyond > tsc.MaxLag && (room < 0 || !w.fits(previous, left-tsc.MaxLag, room)): // never if unlimited
		return 0, refuse
	}
	return 0, unsure
}
