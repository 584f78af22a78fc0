package redislimit

import (
	"math"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/arith"
)

// A reading is the numbers that the script reports for one rule. Their meaning
// depends on the kind of rule:
//
//	bucket:   the time until it is unused is a + b/rate microseconds
//	window:   it holds a units, and the one before it b
//	calendar: it holds a units, and ends in b microseconds
//	log:      it holds a units; the cost fits in b microseconds, and it is unused in c
//
// A bucket regains rate units every span microseconds. That is the key's stored
// rate, which may be another plan's.
type reading struct{ a, b, c, span, rate int64 }

// retryHint is the longest RetryAfter of a concurrency rule, in microseconds.
const retryHint = 1e6

func (m *meter) read(in *reader) reading {
	r := reading{in.number(), in.number(), in.number(), m.span, m.rate}
	if isBucket(m.rule) && r.c != 0 {
		r.span, r.rate = r.c, max(in.number(), 1)
	}
	return r
}

// measure returns the units in use at time t, rounded up, and the microseconds
// until the usage falls to zero.
func (m *meter) measure(r reading, t int64) (used, reset int64) {
	switch m.rule.Algorithm {
	case weir.AlgorithmTokenBucket, weir.AlgorithmLeakyBucket:
		if refillsAtOnce(m.rule) {
			return 0, 0
		}
		used, _ = mulAddDiv(r.a, r.rate, r.b+r.span-1, r.span)
		return used, r.a + min(r.b, 1)
	case weir.AlgorithmSlidingLog:
		return r.a, r.c
	case weir.AlgorithmCalendar:
		return r.a, r.b
	case weir.AlgorithmConcurrency:
		return r.a + r.b, (1+min(r.a, 1))*m.span - t%m.span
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
	room := m.rule.Capacity() - n
	switch m.rule.Algorithm {
	case weir.AlgorithmTokenBucket, weir.AlgorithmLeakyBucket:
		whole, part := mulAddDiv(room, r.span, 0, r.rate)
		if r.b > part {
			whole--
		}
		return r.a - whole
	case weir.AlgorithmSlidingLog, weir.AlgorithmCalendar:
		return r.b
	}
	left, weighing := m.span-t%m.span, r.b
	if m.rule.Algorithm == weir.AlgorithmFixedWindow {
		return left
	}
	if r.a <= room {
		room -= r.a
	} else {
		left, weighing = left+m.span, r.a
	}
	if m.rule.Algorithm == weir.AlgorithmConcurrency {
		return min(left, retryHint)
	}
	early, _ := mulAddDiv(room, m.span, 0, max(weighing, 1))
	return left - early
}

// A level is what a bucket's charge left in use: some units, and what refills in some
// microseconds. If life is not 0, they were to last only that many, at a faster rate.
type level struct{ units, time, life int64 }

// levelLeft returns the level of a charge of which n units are being refunded. The Decision's
// Level has it rounded up, and its ResetAfter gives the fraction, unless the charge was made at
// another rate.
func (m *meter) levelLeft(taken weir.Decision, n int64) level {
	whole, life := min(taken.Level, maxOperand), min(max(taken.ResetAfter.Microseconds(), 0), maxOperand)
	exceeds := func(us, units int64) bool { // whether more than that refills in that time
		return arith.ProductLess(uint64(units), uint64(m.span), uint64(us), uint64(m.rate))
	}
	guess := max(whole-1, min(n, whole))
	switch {
	case !exceeds(life, whole-1):
		return level{units: guess, life: life}
	case exceeds(life-1, whole):
		return level{units: guess}
	case exceeds(life, whole):
		return level{units: whole}
	}
	return level{time: life}
}

// decodeDecision reads r's answer, after its status byte, at time now. The Decision
// describes the rule with the longest wait or, if every rule allows the cost, the one
// with the least remaining. Place is the request's position in its batch.
func (r *request) decodeDecision(in *reader, now, place int64) {
	// t is later than now only if the clock has stepped back.
	t, blockEnd, n := in.number(), in.number(), r.needed()
	if r.time = t; r.op == opReserve && r.rules.canHold(n) {
		if r.turn, r.receipt = in.number(), in.counted(2); r.turn > t {
			r.delay, r.levels = duration(r.turn-now), make([]int64, len(r.rules.meters))
		}
	}
	var booked int64
	switch {
	case r.op == opUsage:
		booked = in.number()
	case r.charged:
		n = 0
	}
	for i := range r.rules.meters {
		m := &r.rules.meters[i]
		state := m.read(in)
		used, reset := m.measure(state, t)
		d := weir.Decision{RuleIndex: uint8(i), Rule: m.rule.Name, Limit: m.rule.Capacity(), UnixNano: now * 1000}
		d.Concurrent = m.rule.Algorithm == weir.AlgorithmConcurrency
		d.Remaining = max(d.Limit-used, 0)
		if used > 0 {
			d.ResetAfter = duration(reset + t - now)
		}
		switch {
		case n < 0 || n > d.Limit || d.Limit == 0:
			d.Reason, d.RetryAfter = weir.ReasonImpossible, weir.Never
		case r.op <= opPeek && r.flags&paced != 0 && !r.charged && m.rule.Algorithm == weir.AlgorithmLeakyBucket && used > 0:
			d.Reason, d.RetryAfter = weir.ReasonLimited, d.ResetAfter
		case n > d.Remaining && d.Limit != weir.Unlimited && (r.flags != waitersPart || !isBucket(m.rule)):
			d.Reason, d.RetryAfter = weir.ReasonLimited, duration(m.wait(state, t, n)+t-now)
		default:
			d.Allowed, d.UnixNano = true, t*1000 // Settle uses this time to find the charge
		}
		if isBucket(m.rule) && r.charged && r.n > 0 {
			d.Level = d.Limit - d.Remaining
			if r.levels != nil {
				state.a = max(state.a-(r.turn-t), 0)
				r.levels[i], _ = m.measure(state, r.turn)
			}
		}
		if best := &r.decision; i == 0 || d.RetryAfter > best.RetryAfter || d.Allowed && best.Allowed && d.Remaining < best.Remaining {
			*best = d
		}
		if r.usage != nil {
			if isBucket(m.rule) && booked > t {
				reserved, _ := mulAddDiv(booked-t, state.rate, state.span-1, state.span)
				used = max(used-reserved, 0)
			}
			d.Debt = max(used-d.Limit, 0)
			if r.op == opUsage {
				r.usage[i] = withBlock(d, blockEnd, now)
				continue
			}
			// This is for a Call's WantUsage. The digits below a microsecond order a batch's answers.
			d.Allowed, d.Reason, d.RetryAfter, d.Level = true, weir.ReasonNone, 0, 0
			r.usage[i] = withBlock(d, blockEnd, now)
			r.usage[i].UnixNano = now*1000 + min(place, 999)
		}
	}
	r.decision = withBlock(r.decision, blockEnd, now)
}

// withBlock returns d for a key that is blocked until end, which may have passed.
func withBlock(d weir.Decision, end, now int64) weir.Decision {
	if end > now && d.Reason != weir.ReasonImpossible {
		d.Allowed, d.Reason, d.UnixNano = false, weir.ReasonBlocked, now*1000
		d.RetryAfter = max(d.RetryAfter, duration(end-now))
	}
	return d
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
