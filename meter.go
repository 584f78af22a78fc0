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
}

// A meter is a rule prepared for use. Its methods are pure functions that dispatch
// to the arithmetic of a bucket, a window or a log. Times count nanoseconds from
// base, and must be no earlier than notBefore of the state that they go with.
type meter struct {
	kind     meterKind
	column   int // index of its first word in a slot, or of its log among a slot's logs
	capacity int64
	bucket   gcra
	window   window
	base     int64 // Unix nanoseconds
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

func newMeter(r Rule, base int64, h history) meter {
	m := meter{capacity: r.Capacity(), base: base, rule: r, history: h}
	switch r.Algorithm {
	case AlgorithmTokenBucket, AlgorithmLeakyBucket:
		m.kind, m.bucket = kindBucket, newGCRA(r, base)
	case AlgorithmFixedWindow:
		m.kind, m.window = kindFixed, newWindow(r, base)
	case AlgorithmSlidingWindow:
		m.kind, m.window = kindSliding, newWindow(r, base)
	case AlgorithmSlidingLog:
		m.kind = kindLog
	}
	return m
}

// span returns for how long after base the meter can be used.
func (m *meter) span() int64 {
	switch m.kind {
	case kindBucket:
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
		return m.bucket.used(s.word, t)
	case kindLog:
		return s.log.After(m.expired(t))
	default:
		return m.window.used(s.word, s.prev, t)
	}
}

// fitsAt returns the first time at which n units, at most the capacity, pass,
// given that they do not at time t.
func (m *meter) fitsAt(s state, t, n int64) int64 {
	switch m.kind {
	case kindBucket:
		return m.bucket.fitsAt(s.word, n)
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
		return m.bucket.when(s.word)
	case kindLog:
		return m.fitsAt(s, 0, m.capacity)
	default:
		return m.window.idleAt(s.word)
	}
}

// charge adds n > 0 units at time t, stopping at twice the capacity.
func (m *meter) charge(s state, t, n int64) state {
	switch m.kind {
	case kindBucket:
		s.word = m.bucket.charge(s.word, t, n, 0)
	case kindLog:
		if n = min(n, 2*m.capacity-m.used(s, t)); n > 0 {
			s.log = s.log.Add(m.base+t, n, m.expired(t))
		}
	default:
		s.word, s.prev = m.window.charge(s.word, s.prev, t, n)
	}
	return s
}

// refund gives back, at time t, up to n units that were charged within spread
// of a Unix time.
func (m *meter) refund(s state, t, charged, spread, n int64) state {
	switch m.kind {
	case kindBucket:
		s.word = m.bucket.refund(s.word, t, m.bucket.cost(n))
	case kindLog:
		s.log = s.log.Refund(s.log.Nearest(charged, spread), n, m.expired(t))
	default:
		s.word = m.window.refund(s.word, t, charged-m.base-spread, charged-m.base+spread, n)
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
	g, elapsed := &m.bucket, m.base+t-charged
	refilled := max(g.gained(elapsed), arith.MulDivUp(was.bucket.gained(elapsed), g.unit, was.bucket.unit))
	s.word = g.refund(s.word, t, g.cost(n)-refilled)
	return s
}

// carry converts a state of the meter from into a state of m, at a Unix time. It
// keeps the units in use, up to twice m's capacity. Unless capped is set, a bucket
// may keep more, so that a new base preserves the units held for waiters.
func (m *meter) carry(from *meter, s state, now int64, capped bool) state {
	ft := max(now-from.base, from.notBefore(s))
	if from.idleAt(s) <= ft {
		return state{}
	}
	t := from.base + ft - m.base
	switch m.kind {
	case kindBucket:
		ceiling := m.bucket.maxLevel()
		if capped {
			ceiling = 2 * m.bucket.depth
		}
		s.word = m.bucket.carry(&from.bucket, s.word, ft, t, ceiling)
	case kindLog:
		if m.used(s, t) > 2*m.capacity {
			s.log = s.log.Rewrite(m.expired(t), 2*m.capacity)
		}
	default:
		s.word, s.prev = m.window.carry(&from.window, s.word, s.prev, ft, t)
	}
	return s
}

// describe fills in d's fields about this rule, for state s at time t.
func (m *meter) describe(d *Decision, s state, t, lag int64) {
	d.Rule, d.Limit, d.UnixNano = m.rule.Name, m.capacity, m.base+t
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
