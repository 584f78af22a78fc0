package refmodel

import (
	"math/big"
	"slices"
	"time"

	"github.com/weir/weir"
)

// A refReservation is n units of a key, to be used at turn. Before is the turn that the
// key had last promised when it was made.
type refReservation struct {
	key          string
	n            int64
	turn, before int64
}

func rateOf(r weir.Rule) *big.Rat { return big.NewRat(r.Limit, int64(r.Period)) }

func isLeaky(r weir.Rule) bool { return r.Algorithm == weir.AlgorithmLeakyBucket }

func plus(x *big.Rat, n int64) *big.Rat { return new(big.Rat).Add(x, rat(n)) }

// refill returns the units that a rate gives in d nanoseconds.
func refill(rate *big.Rat, d int64) *big.Rat { return new(big.Rat).Mul(rate, rat(d)) }

// backlog returns the most units that a bucket of that rate can count beyond its debt.
func backlog(rate *big.Rat) *big.Rat { return new(big.Rat).SetFrac(big.NewInt(1<<58), rate.Denom()) }

// reserved returns the units of a bucket that refill before the key's last turn.
func (u *refUsage) reserved(r weir.Rule, now, booked int64) int64 {
	if !isBucket(r) || booked <= now {
		return 0
	}
	return ceil(clamp(refill(u.rate, booked-now), u.used(r, now))).Int64()
}

// ceiling returns the most that a bucket keeps: twice its capacity, and what is reserved.
func ceiling(r weir.Rule, reserved int64) *big.Rat {
	return plus(clamp(rat(reserved), backlog(rateOf(r))), 2*r.Capacity())
}

// turnOf returns the time from which the last n units of a bucket's level may be used. A
// leaky bucket waits until all before them have drained, and a token bucket until they fit.
func turnOf(r weir.Rule, level, rate *big.Rat, now, n int64) int64 {
	if !isLeaky(r) {
		n = r.Capacity()
	}
	if rate.Sign() == 0 || level.Cmp(rat(n)) <= 0 {
		return now
	}
	return now + ceil(new(big.Rat).Quo(plus(level, -n), rate)).Int64()
}

// reserve returns nil if the reservation cannot be met.
func (m *reference) reserve(key string, n int64, maxDelay time.Duration) *refReservation {
	k := m.key(key)
	if maxDelay < 0 || n < 0 || k.blockedUntil > m.now || slices.ContainsFunc(m.rules, func(r weir.Rule) bool { return !isBucket(r) || n > r.Capacity() }) {
		return nil
	}
	res, paced := &refReservation{key: key, n: n, turn: m.now}, slices.ContainsFunc(m.rules, isLeaky)
	next, turns := make([]*refUsage, len(m.rules)), make([]int64, len(m.rules))
	for i, r := range m.rules {
		next[i] = k.usage[i].adopted(r, m.now, k.booked, false)
		turns[i] = turnOf(r, plus(next[i].level, n), next[i].rate, m.now, n)
	}
	res.turn = slices.Max(turns)
	for i, r := range m.rules {
		// The units count from the turn, unless a slower token bucket paces what follows.
		u, fromTurn := next[i], turns[i] < res.turn
		for j, o := range m.rules {
			fromTurn = fromTurn && (paced || turns[j] < res.turn || rateOf(o).Cmp(u.rate) >= 0)
		}
		if idle := refill(u.rate, res.turn-m.now); fromTurn && idle.Cmp(u.level) > 0 {
			u.level = idle
		}
		if u.level = plus(u.level, n); plus(u.level, -r.Capacity()).Cmp(backlog(u.rate)) > 0 {
			return nil
		}
	}
	if time.Duration(res.turn-m.now) > maxDelay {
		return nil
	}
	if n > 0 {
		k.usage, m.books = next, m.books || paced || res.turn > m.now
	}
	if n > 0 && res.turn > m.now {
		res.before, k.booked = k.booked, max(k.booked, res.turn)
	}
	return res
}

// cancel gives back what later calls have not built on, and reports whether they had.
func (m *reference) cancel(res *refReservation) (builtOn bool) {
	k := m.key(res.key)
	if res.n == 0 || m.now > res.turn {
		return false
	}
	// A key that has been forgotten since no longer holds the units.
	last, held := max(k.booked, res.turn), k.booked >= res.turn
	for i, r := range m.rules {
		if u := k.usage[i]; isBucket(r) {
			last = max(last, turnOf(r, u.used(r, m.now), u.rate, m.now, res.n))
			held = held || ceil(u.used(r, res.turn)).Int64() >= res.n
		}
	}
	builtOn = last > res.turn
	if !held || builtOn && (len(m.rules) > 1 || isLeaky(m.rules[0])) {
		return builtOn
	}
	for i, r := range m.rules {
		if !isBucket(r) {
			continue
		}
		u, spare := k.usage[i], rat(res.n)
		rate := u.rate
		if u.used(r, m.now).Sign() == 0 {
			rate = rateOf(r)
		}
		if gap := last - res.turn; builtOn {
			if rate.Num().Int64() > 1 { // both turns were rounded up to a nanosecond
				gap++
			}
			spare.Sub(spare, refill(rate, gap))
		}
		if spare.Sign() <= 0 {
			continue
		}
		used := u.used(r, m.now)
		u.level, u.at = clamp(new(big.Rat).Sub(used, spare), used), m.now
		switch {
		case !m.books:
		case builtOn:
			k.booked = last
		case k.booked == last:
			k.booked = min(res.before, last)
		}
	}
	return builtOn
}
