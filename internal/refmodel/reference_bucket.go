package refmodel

import (
	"math/big"

	"github.com/weir/weir"
)

// A bucket is one key's usage of a token or leaky bucket: the time at which it will be
// unused again, and the units that it gains in a nanosecond until then. The zero value
// is unused.
type bucket struct{ emptyAt, rate *big.Rat }

func rateOf(r weir.Rule) *big.Rat { return big.NewRat(r.Limit, int64(r.Period)) }

// level returns the units in use at time t.
func (b bucket) level(t int64) *big.Rat {
	if b.rate == nil {
		return rat(0)
	}
	return mul(most(sub(b.emptyAt, rat(t)), rat(0)), b.rate)
}

// steps returns into how many steps a unit is divided, so that a rate gains a whole number
// of them in a nanosecond. Whatever falls between two is rounded against the caller.
func steps(rate *big.Rat) *big.Rat { return new(big.Rat).SetInt(rate.Denom()) }

func upToStep(units, rate *big.Rat) *big.Rat { return quo(ceil(mul(units, steps(rate))), steps(rate)) }

// bucketWith returns the bucket that has a level at time t.
func bucketWith(level, rate *big.Rat, t int64) bucket {
	return bucket{add(rat(t), quo(upToStep(level, rate), rate)), rate}
}

// backlog returns the most that reservations can add to a bucket of that rate.
func backlog(rate *big.Rat) *big.Rat { return quo(rat(1<<58), steps(rate)) }

// ceiling returns the highest level of a bucket of that rate: the backlog, and ten years'
// refill or as many steps as the rest of a word holds.
func ceiling(rate *big.Rat) *big.Rat {
	word := quo(rat(32e17), steps(rate))
	return add(backlog(rate), least(mul(rat(int64(10*366*day)), rate), word))
}

// at returns b at another rate. The old one holds until the last turn, and the units that
// are then in use keep their number.
func (b bucket) at(rate *big.Rat, now, lastTurn int64) bucket {
	if b.level(now).Sign() == 0 {
		return bucket{rat(now), rate}
	}
	from := min(lastTurn, RoundUp(b.emptyAt))
	return bucketWith(b.level(from), rate, from)
}

// movedTo returns b at another rate if that can count its units and n more, and otherwise b.
func (b bucket) movedTo(rate *big.Rat, now, lastTurn, n int64) bucket {
	if moved := b.at(rate, now, lastTurn); !less(ceiling(rate), add(moved.level(now), least(rat(n), ceiling(rate)))) {
		return moved
	}
	return b
}

// spedUp returns b as any call under r leaves it, even one that is denied. An unused
// bucket has no rate of its own.
func (b bucket) spedUp(r weir.Rule, now, lastTurn int64) bucket {
	if b.level(now).Sign() == 0 || less(b.rate, rateOf(r)) {
		return b.movedTo(rateOf(r), now, lastTurn, 0)
	}
	return b
}

// charged returns b with n more units of r, which count from their turn. It takes on a slower
// rate only if no turn is pending. Otherwise the units count as the time that r needs for them.
func (b bucket) charged(r weir.Rule, now, lastTurn, turn, n int64) bucket {
	if lastTurn == now && turn == now || b.level(now).Sign() == 0 || less(b.rate, rateOf(r)) {
		b = b.movedTo(rateOf(r), now, lastTurn, n)
	}
	lasts := quo(rat(n), b.rate)
	if max(lastTurn, turn) > now && less(rateOf(r), b.rate) {
		lasts = ceil(quo(rat(n), rateOf(r)))
	}
	if RoundUp(b.emptyAt) < turn { // a turn that is only rounded up leaves no gap
		b.emptyAt = rat(turn)
	}
	return bucket{add(b.emptyAt, lasts), b.rate}
}

// cut returns b with no more than so many units in use at time t.
func (b bucket) cut(units *big.Rat, t int64) bucket {
	if less(units, b.level(t)) {
		return bucketWith(units, b.rate, t)
	}
	return b
}

// lowered returns b with so many units fewer, if that is positive, but not fewer than none.
func (b bucket) lowered(units *big.Rat, now int64) bucket {
	if units.Sign() <= 0 || b.level(now).Sign() == 0 {
		return b
	}
	return bucketWith(most(sub(b.level(now), units), rat(0)), b.rate, now)
}

// refunded returns b with up to n units back, of a charge under r that left a level. It gets
// no more than that level, less what refills in the time elapsed at the faster of the rates.
func (b bucket) refunded(r weir.Rule, now, n int64, left *big.Rat, elapsed int64) bucket {
	if b.level(now).Sign() == 0 {
		return b
	}
	refilled := mul(rat(elapsed), most(rateOf(r), b.rate))
	return b.lowered(least(rat(n), sub(left, refilled)), now)
}
