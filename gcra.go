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
