package redislimit

import (
	"math"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/arith"
)

// A reading is the three numbers that the script reports for one rule. Their
// meaning depends on the kind of rule:
//
//	bucket: the time until it is unused is a + b/rate microseconds
//	window: it holds a units, and the one before it b
//	log:    it holds a units; the cost fits in b microseconds, and it is unused in c
type reading struct{ a, b, c int64 }

// measure returns the units in use at time t, rounded up, and the microseconds
// until the usage falls to zero.
func (m *meter) measure(r reading, t int64) (used, reset int64) {
	switch m.kind {
	case kindBucket:
		used, _ = mulAddDiv(r.a, m.rate, r.b+m.span-1, m.span)
		return used, r.a + min(r.b, 1)
	case kindLog:
		return r.a, r.c
	}
	weight, _ := mulAddDiv(r.b, m.span-t%m.span, m.span-1, m.span)
	if r.a+weight == 0 {
		return 0, 0
	}
	return r.a + weight, m.wait(r, t, m.rule.Limit)
}

// wait returns the microseconds from t until a cost of n will be allowed. The
// cost must be one that is denied at t.
func (m *meter) wait(r reading, t, n int64) int64 {
	room, left := m.rule.Capacity()-n, m.span-t%m.span
	switch m.kind {
	case kindBucket:
		whole, part := mulAddDiv(room, m.span, 0, m.rate)
		if r.b > part {
			whole--
		}
		return r.a - whole
	case kindLog:
		return r.b
	case kindFixed:
		return left
	}
	weighing := r.b
	if r.a <= room {
		room -= r.a
	} else if weighing = min(r.a, m.rule.Limit); weighing > room {
		left += m.span
	} else {
		return left
	}
	early, _ := mulAddDiv(room, m.span, 0, weighing)
	return left - early
}

// decodeDecision reads one call's answer, after its status byte, and builds the
// Decision for a cost of n at time now. The Decision describes the rule with the
// longest wait or, if every rule allows the cost, the one with the least
// remaining.
func (s *ruleSet) decodeDecision(in *reader, now, n int64, charged bool) (best weir.Decision) {
	// t is later than now only if the clock has stepped back.
	t, blockEnd := in.number(), in.number()
	if charged {
		n = 0
	}
	for i := range s.meters {
		m, r := &s.meters[i], reading{in.number(), in.number(), in.number()}
		used, reset := m.measure(r, t)
		d := weir.Decision{RuleIndex: uint8(i), Rule: m.rule.Name, Limit: m.rule.Capacity()}
		d.Remaining = max(d.Limit-used, 0)
		if used > 0 {
			d.ResetAfter = duration(reset + t - now)
		}
		switch {
		case n < 0 || n > d.Limit:
			d.Reason, d.RetryAfter = weir.ReasonImpossible, weir.Never
		case n > d.Remaining:
			d.Reason, d.RetryAfter = weir.ReasonLimited, duration(m.wait(r, t, n)+t-now)
		default:
			d.Allowed = true
		}
		if i == 0 || d.RetryAfter > best.RetryAfter || d.Allowed && best.Allowed && d.Remaining < best.Remaining {
			best = d
		}
	}
	if blockEnd > now && best.Reason != weir.ReasonImpossible {
		best.Allowed, best.Reason = false, weir.ReasonBlocked
		best.RetryAfter = max(best.RetryAfter, duration(blockEnd-now))
	}
	if best.UnixNano = now * 1000; best.Allowed {
		best.UnixNano = t * 1000 // Settle uses this time to find the charge
	}
	return best
}

// duration converts microseconds to a Duration of at most weir.Never.
func duration(us int64) time.Duration {
	return time.Duration(min(us, int64(weir.Never/time.Microsecond))) * time.Microsecond
}

// mulAddDiv returns the quotient and remainder of (a×b + x) / c. The quotient is
// capped at half of MaxInt64 so that callers can add to it without overflow.
// Only damaged state reaches the cap.
func mulAddDiv(a, b, x, c int64) (quotient, remainder int64) {
	quotient, remainder = arith.MulAddDiv(a, b, x, c)
	return min(quotient, math.MaxInt64/2), remainder
}
