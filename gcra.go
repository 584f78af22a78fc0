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
	// maxBacklog is how far waiters and reservations may raise the level beyond a full debt: 19 hours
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

// rateID returns a payload, never 0, that tells apart the rates of which sameRate does not
// hold. Usual rates fit in it whole. The rest get a hash of 57 bits, so the chance that
// two of those on one key are confused is about 2^-57.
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
	span, _ := arith.MulDiv(slots.PayloadEnd-1-firstTick-g.maxLevel(), g.den, g.num)
	return span
}

// maxLevel is the highest level that a bucket may ever have.
func (g *gcra) maxLevel() int64 { return 2*g.depth + maxBacklog }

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
func (g *gcra) gained(d int64) int64 { return arith.MulDivUp(max(d, 0), g.num, g.den) }

// level returns the ticks in use at time t.
func (g *gcra) level(tat, t int64) int64 { return max(tat-g.ticks(t), 0) }

// used returns the units in use at time t, rounded up.
func (g *gcra) used(tat, t int64) int64 { return (g.level(tat, t) + g.unit - 1) / g.unit }

// drainsAt returns the first time at which no more than n units are in use.
func (g *gcra) drainsAt(tat, n int64) int64 { return g.when(tat - n*g.unit) }

// ceiling returns the level of a debt of one burst. It includes held units, which are
// charged in advance for waiters and reservations, and are not debt.
func (g *gcra) ceiling(held int64) int64 { return min(2*g.depth+g.cost(held), g.maxLevel()) }

// charge adds n units at time t, stopping at the ceiling.
func (g *gcra) charge(tat, t, n, held int64) int64 {
	level := g.level(tat, t)
	return g.ticks(t) + max(level, min(level+g.cost(n), g.ceiling(held)))
}

// refund takes ticks off the level at time t, stopping at unused.
func (g *gcra) refund(tat, t, ticks int64) int64 {
	return tat - min(max(ticks, 0), g.level(tat, t))
}

// cost returns n units in ticks, or maxLevel if that is less.
func (g *gcra) cost(n int64) int64 {
	if arith.ProductLess(uint64(g.maxLevel()), 1, uint64(n), uint64(g.unit)) {
		return g.maxLevel()
	}
	return n * g.unit
}

// carry converts a timestamp of from into one of g with as many units in use, but at
// a level of at most ceiling ticks. The times ft and t are the same instant, counted
// from the bases of from and of g.
func (g *gcra) carry(from *gcra, tat, ft, t, ceiling int64) int64 {
	return g.ticks(t) + min(arith.MulDivUp(from.level(tat, ft), g.unit, from.unit), ceiling)
}

// longAgo stands for any time before the base.
const longAgo = math.MinInt64 / 8
