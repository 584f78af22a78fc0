package weir

import "github.com/weir/weir/internal/arith"

// This file is what a meter adds to a bucket's arithmetic: rates that differ from plan to
// plan, and units that leave later than they are charged.
//
// Three rules keep what leaves in any span within the highest rate and burst in force:
//
//  1. Units leave no sooner than they fit, and count from the time at which they leave.
//  2. While a turn is pending, a key's rate never falls, and rises only from the last turn on.
//  3. A refund gives back only what would still count at the last turn.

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
	if s.rate.den == 1 { // which is the same on any base
		return s.rate
	}
	*room = s.rate.rebased(m.base)
	return room
}

// level returns the ticks of s that are in use at time t.
func (m *meter) level(s state, t int64) int64 { return m.rateOf(s, new(gcra)).level(s.word, t) }

// atOwnRate returns s refilling at m's rate from time t on, or from the last turn if that
// is later. If that rate could not count the units and n more, it returns s as it is.
func (m *meter) atOwnRate(s state, t, booked, n int64) state {
	if s.rate == nil {
		return s
	}
	from, g := m.rateOf(s, new(gcra)), &m.bucket
	if level := g.convert(from, s.word, t, booked, never); level <= g.ceiling-g.cost(n) {
		return state{word: g.ticks(t) + level}
	}
	return s
}

// spedUp is atOwnRate if s is in use and refills more slowly than m does. Otherwise it
// returns s.
func (m *meter) spedUp(s state, t, booked int64) state {
	if s.rate == nil || m.idleAt(s) <= t || !s.rate.isSlowerThan(&m.bucket) {
		return s
	}
	return m.atOwnRate(s, t, booked, 0)
}

// chargeBucket is charge for a bucket, which takes on m's rate unless a turn is pending at
// a faster one. The units then count for as long as they would take to refill at m's. A limit
// of 0 has no rate to take on.
func (m *meter) chargeBucket(s state, c spend) state {
	t := min(c.t, c.turn)
	pending := max(c.booked, c.turn) > t
	if s.rate != nil && (m.idleAt(s) <= t || m.capacity != 0 && (!pending || s.rate.isSlowerThan(&m.bucket))) {
		s = m.atOwnRate(s, t, c.booked, c.n)
	}
	g := m.rateOf(s, new(gcra))
	cost := g.cost(c.n)
	if s.rate != nil && pending && m.capacity != 0 {
		cost = max(cost, min(g.gained(arith.MulDivUp(c.n, int64(m.rule.Period), m.rule.Limit)), g.ceiling))
	}
	// A turn is rounded up to a nanosecond. If units counted from that, a queue would drift.
	if !c.queued || g.when(s.word) < c.turn {
		s.word = max(s.word, g.ticks(c.turn))
	}
	s.word = g.raise(s.word, t, cost)
	return s
}

// plus returns s at time t with n more units after those that it has held. It is for
// looking ahead, and changes no rate.
func (m *meter) plus(s state, t, n int64) state {
	if m.refillsAtOnce() {
		return s
	}
	g := m.rateOf(s, new(gcra))
	s.word = g.raise(s.word, t, g.cost(n))
	return s
}

// asOf returns s, or if that is idle by time t, the state that has only just become so.
func (m *meter) asOf(s state, t int64) state {
	if m.idleAt(s) <= t {
		return state{word: m.bucket.ticks(t)}
	}
	return s
}

// turn returns the first time at which a caller that waits for n units may leave: when they
// fit a token bucket, and when a leaky bucket has drained.
func (m *meter) turn(s state, n int64) int64 {
	if m.rule.Algorithm == AlgorithmLeakyBucket {
		return m.idleAt(s)
	}
	return m.fitsAt(s, 0, n)
}

// canBook reports whether the timestamp has room for a reservation.
func (m *meter) canBook(s state, c spend) bool {
	if m.refillsAtOnce() {
		return true
	}
	if g := m.bucketOf(s); m.idleAt(s) > c.t && g.gained(c.turn-c.t) > g.ceiling || m.bucket.gained(c.turn-c.t) > m.bucket.ceiling {
		return false
	}
	s = m.chargeBucket(s, c)
	g, most := m.bucketOf(s), int64(maxBacklog)
	if s.rate == nil {
		most += g.depth
	}
	return g.level(s.word, c.t) <= most
}

// reserved returns how many of a bucket's units, at time t, refill before the last turn.
func (m *meter) reserved(s state, t, booked int64) int64 {
	if m.kind != kindBucket || booked <= t {
		return 0
	}
	g := m.bucketOf(s)
	return (min(g.gained(booked-t), g.level(s.word, t)) + g.unit - 1) / g.unit
}

// A credit is a refund of up to n units to a bucket.
type credit struct {
	n    int64
	rate *gcra // under which they were charged
	left int64 // the level that their charge left, in that rate's ticks
	// elapsed is the time from when they left until now, or until the last turn if that is later.
	elapsed int64
}

// credit returns the refund of a whole charge of n units under m, whose level is not known.
// It was at least those units.
func (m *meter) credit(n, elapsed int64) credit {
	if m.refillsAtOnce() { // which was not charged
		n = 0
	}
	return credit{n: n, rate: &m.bucket, left: m.bucket.cost(n), elapsed: elapsed}
}

// refundBucket gives back at time t what of c still counts: the level that its charge left,
// less what has refilled since. More would be units that other calls have spent.
func (m *meter) refundBucket(s state, t int64, c credit) state {
	g := m.rateOf(s, new(gcra))
	// The faster of the two rates is taken to have applied throughout.
	var lasting int64
	switch {
	case g.sameRate(c.rate):
		lasting = c.left - g.gained(c.elapsed)
	case c.rate.isSlowerThan(g):
		lasting, _ = arith.MulDiv(c.left, g.unit, c.rate.unit)
		lasting -= g.gained(c.elapsed)
	default:
		lasting, _ = arith.MulDiv(max(c.left-c.rate.gained(c.elapsed), 0), g.unit, c.rate.unit)
	}
	s.word = g.refund(s.word, t, min(g.cost(c.n), lasting))
	return s
}

// withdraw takes a reservation out of s at time t, when no later one rests on it. It had
// added that many ticks at the rate then, and its turn came wait after the one before.
func (m *meter) withdraw(s state, t int64, then *gcra, ticks, wait int64) state {
	g := m.rateOf(s, new(gcra))
	back, _ := arith.MulDiv(ticks, g.unit, then.unit)
	// If the rate has risen, it has done so from this turn on. It now does from the one before.
	if faster := g.gained(wait); !g.sameRate(then) && faster <= g.ceiling {
		back = min(back, g.ceiling) + max(faster-arith.MulDivUp(then.gained(wait), g.unit, then.unit), 0)
	}
	s.word = g.refund(s.word, t, back)
	return s
}

// levelLeft returns, in m's ticks, the level that was left by the charge that d describes,
// of which n units are being refunded that long afterwards. Level has it in whole units,
// and ResetAfter gives the fraction, unless the charge was made at another rate.
func (m *meter) levelLeft(d *Decision, n, elapsed int64) int64 {
	g, life := &m.bucket, int64(d.ResetAfter)
	whole, exact := g.cost(d.Level), g.gained(life)
	if exact > whole-g.unit && exact <= whole+g.gained(1) {
		return min(exact, whole)
	}
	left := max(whole-g.unit, min(g.cost(n), whole))
	if life > 0 && exact < whole && elapsed > 0 { // that rate was faster, and may have held until now
		lasting, _ := arith.MulDiv(left, max(life-elapsed, 0), life)
		left = min(left, lasting+g.gained(min(elapsed, life)))
	}
	return left
}
