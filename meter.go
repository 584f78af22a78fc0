package weir

import (
	"math"
	"time"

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
