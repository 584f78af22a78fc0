package weir

import (
	"encoding/binary"
	"math"
	"math/bits"

	"github.com/cespare/xxhash/v2"

	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/slots"
)

// gcra is the arithmetic of token and leaky buckets: the generic cell rate
// algorithm. Its whole state is one timestamp, tat, at which the bucket will be
// unused again. The distance from now to tat is the bucket's level.
//
// Timestamps count ticks, not nanoseconds. A unit is a whole number of ticks and the
// clock is scaled to match, so no rate is ever rounded: time t, in nanoseconds from
// the base, is tick firstTick + ⌊(t×num + phase) / den⌋. For most rates den is 1 and
// nothing is lost at all. For the rest, rounding down loses less than a tick, which
// is less than a nanosecond, and the loss does not accumulate.
type gcra struct {
	unit  int64 // ticks per unit
	depth int64 // ticks per burst
	// ceiling is the highest level that the timestamp can show. It is what refills in ten
	// years, or twice maxDepth if that is less, and maxBacklog more.
	ceiling int64

	num, den int64 // ticks per nanosecond, at least 1
	phase    int64 // keeps ticks aligned to the Unix epoch, whatever the base
}

const (
	// firstTick is the tick at the base. It is above the payloads of a slot that was
	// never charged, so those read as timestamps in the past.
	firstTick = slots.Touched + 1
	// maxDepth holds five years at the top rate with one tick per unit.
	maxDepth = 1_600_000_000_000_000_000
	// maxTickRate, in ticks per nanosecond, keeps a base good for over a day.
	maxTickRate = 1 << 12
	// maxBacklog is how far reservations may raise the level beyond the burst: 19 hours
	// at the top tick rate, and nine years at the lowest.
	maxBacklog = 1 << 58
	// leastSpan is the span that every bucket has: about a day and a half.
	leastSpan = (slots.PayloadEnd - 1 - firstTick - 2*maxDepth - maxBacklog) / maxTickRate
)

// newGCRA returns the arithmetic of a valid bucket rule, for times counted from
// base, in Unix nanoseconds.
func newGCRA(r Rule, base int64) gcra {
	common := arith.GCD(r.Limit, int64(r.Period))
	units, nanos := r.Limit/common, int64(r.Period)/common
	finest, _ := arith.MulDiv(maxTickRate, nanos, units)
	g := gcra{unit: min(nanos, finest, maxDepth/r.Burst, (1<<62)/units)}
	g.depth = g.unit * r.Burst
	common = arith.GCD(g.unit, nanos)
	g.num, g.den = g.unit/common*units, nanos/common
	g.ceiling = min(g.gained(2*int64(maxPeriod)), 2*maxDepth) + maxBacklog
	return g.rebased(base)
}

// rebased returns g for times counted from another base.
func (g gcra) rebased(base int64) gcra {
	if g.den != 1 {
		_, g.phase = arith.MulDiv(arith.FloorMod(base, g.den), g.num, g.den)
	}
	return g
}

// sameRate reports whether a timestamp means the same to g and o, on one base.
func (g *gcra) sameRate(o *gcra) bool { return g.unit == o.unit && g.num == o.num && g.den == o.den }

// rate returns g's rate as a fraction in lowest terms.
func (g *gcra) rate() (units, nanos int64) {
	common := arith.GCD(g.num, g.unit)
	return g.num / common, g.den * (g.unit / common)
}

// isSlowerThan reports whether g has a lower rate than o.
func (g *gcra) isSlowerThan(o *gcra) bool {
	if g.den == 1 && o.den == 1 {
		return arith.ProductLess(uint64(g.num), uint64(o.unit), uint64(o.num), uint64(g.unit))
	}
	units, nanos := g.rate()
	otherUnits, otherNanos := o.rate()
	return arith.ProductLess(uint64(units), uint64(otherNanos), uint64(otherUnits), uint64(nanos))
}

// rateID returns a payload, never 0, that tells apart the rates of which sameRate does not
// hold. Usual rates fit in it whole. The rest get a hash of 57 bits, so the chance that
// two of those in one table are confused is about 2^-57.
func (g *gcra) rateID() uint64 {
	width := bits.Len64(uint64(g.num)) // at most 13 if den is 1
	if g.den == 1 && bits.Len64(uint64(g.unit))+width <= 57 {
		return uint64(g.unit<<width|g.num)<<4 | uint64(width)
	}
	var numbers [24]byte
	for i, n := range []int64{g.unit, g.num, g.den} {
		binary.LittleEndian.PutUint64(numbers[8*i:], uint64(n))
	}
	return xxhash.Sum64(numbers[:])>>7<<4 | 15
}

// span returns for how long after the base every timestamp fits a payload.
func (g *gcra) span() int64 {
	span, _ := arith.MulDiv(slots.PayloadEnd-1-firstTick-g.ceiling, g.den, g.num)
	return span
}

// ticks returns the tick at time t. To avoid overflow, t must be within the span or
// earlier than some stored timestamp.
func (g *gcra) ticks(t int64) int64 {
	if g.den == 1 {
		return firstTick + t*g.num
	}
	return firstTick + arith.Scale(t, g.num, g.phase, g.den)
}

// when returns the first time at which ticks reaches tick, or longAgo if it had
// already done so at the base.
func (g *gcra) when(tick int64) int64 {
	if tick <= firstTick {
		return longAgo
	}
	return arith.Scale(tick-firstTick, g.den, g.num-1-g.phase, g.num)
}

// gained returns an upper bound on the ticks that pass in d nanoseconds.
func (g *gcra) gained(d int64) int64 {
	if g.den == 1 && uint64(d) < math.MaxInt64/maxTickRate {
		return d * g.num
	}
	return arith.MulDivUp(max(d, 0), g.num, g.den)
}

// level returns the ticks in use at time t.
func (g *gcra) level(tat, t int64) int64 { return max(tat-g.ticks(t), 0) }

// used returns the units in use at time t, rounded up.
func (g *gcra) used(tat, t int64) int64 { return (g.level(tat, t) + g.unit - 1) / g.unit }

// drainsAt returns the first time at which no more than n units are in use.
func (g *gcra) drainsAt(tat, n int64) int64 { return g.when(tat - g.cost(n)) }

// cost returns n units in ticks, or the ceiling if that is less.
func (g *gcra) cost(n int64) int64 {
	if arith.ProductLess(uint64(g.ceiling), 1, uint64(n), uint64(g.unit)) {
		return g.ceiling
	}
	return n * g.unit
}

// raise adds ticks to a timestamp, stopping where its level at time t is the ceiling.
func (g *gcra) raise(tat, t, ticks int64) int64 {
	return max(tat, min(tat+ticks, g.ticks(t)+g.ceiling))
}

// refund takes ticks off the level at time t, stopping at unused.
func (g *gcra) refund(tat, t, ticks int64) int64 {
	return tat - min(max(ticks, 0), g.level(tat, t))
}

// convert returns the level at time t, in g's ticks, of a bucket that has counted in from
// and now takes on g's rate. Times count from the base of from. The result may be above
// g's ceiling.
//
// Turns are times, which no change of rate moves. So the old rate holds until the last
// turn, booked, and only the units still in use then are converted, up to most ticks.
func (g *gcra) convert(from *gcra, tat, t, booked, most int64) int64 {
	booked = max(min(booked, from.when(tat)), t)
	units := arith.MulDivUp(from.level(tat, booked), g.unit, from.unit)
	return min(g.gained(booked-t), g.ceiling+1) + min(units, most, g.ceiling+1)
}

// longAgo stands for any time before the base.
const longAgo = math.MinInt64 / 8

// The rest is what a meter, a rule prepared for use, adds to that arithmetic: rates that differ
// from plan to plan, and units that leave later than they are charged. A turn is the time at
// which such units leave, and it is pending until then.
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
	if s.rate != nil { // the key was last charged at another rate
		isIdle := m.idleAt(s) <= t
		mayChange := m.capacity != 0 && (!pending || s.rate.isSlowerThan(&m.bucket))
		if isIdle || mayChange {
			s = m.atOwnRate(s, t, c.booked, c.n)
		}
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
	isTooFarFor := func(g gcra) bool { return g.gained(c.turn-c.t) > g.ceiling }
	if isInUse := m.idleAt(s) > c.t; isTooFarFor(m.bucket) || isInUse && isTooFarFor(m.bucketOf(s)) {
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
