package refmodel

import (
	"slices"
	"time"

	"github.com/weir/weir"
)

// A refReservation is n units of a key, to be used at turn.
type refReservation struct {
	key     string
	n, turn int64
	before  int64 // the turn that the key had last promised when this one was made
	delayed bool
	charges map[*weir.Rule]reservedCharge // by each rule's lineage
}

// A reservedCharge is what a reservation did to one bucket.
type reservedCharge struct {
	rule     weir.Rule
	from, to bucket
}

// turnIn returns when one bucket lets n more units go: a token bucket once they fit, and
// a leaky one once all before them have drained.
func turnIn(u refUsage, r weir.Rule, now, n int64) int64 {
	if r.Algorithm == weir.AlgorithmLeakyBucket {
		n = r.Capacity()
	}
	return now + int64(u.wait(r, now, n))
}

// reserve returns nil if the reservation cannot be met.
func (m *reference) reserve(key string, n int64, maxDelay time.Duration) *refReservation {
	if maxDelay < 0 || slices.ContainsFunc(m.rules, func(r weir.Rule) bool { return !isBucket(r) }) {
		return nil
	}
	if d := m.check(key, n); !d.Allowed && d.Reason != weir.ReasonLimited {
		return nil
	}
	k := m.key(key)
	res := &refReservation{key: key, n: n, turn: m.now, before: k.booked, charges: map[*weir.Rule]reservedCharge{}}
	for i, r := range m.rules {
		res.turn = max(res.turn, turnIn(k.usage[i], r, m.now, n))
	}
	if time.Duration(res.turn-m.now) > maxDelay {
		return nil
	}
	next := slices.Clone(k.usage)
	for i, r := range m.rules {
		from := k.usage[i].bucket
		to := from.charged(r, m.now, m.lastTurn(k), res.turn, n)
		if !canBook(to, r, m.now, res.turn) {
			return nil
		}
		next[i].bucket, res.charges[m.origins[i].lineage] = to, reservedCharge{r, from, to}
	}
	if res.delayed = res.turn > m.now; n > 0 {
		k.usage = next
	}
	if n > 0 && res.delayed {
		k.booked = res.booked()
	}
	return res
}

// canBook reports whether a bucket can count b, which a reservation under r would leave.
func canBook(b bucket, r weir.Rule, now, turn int64) bool {
	room := backlog(b.rate)
	if b.rate.Cmp(rateOf(r)) == 0 {
		room = add(room, rat(r.Capacity()))
	}
	return !less(room, b.level(now)) && !less(ceiling(rateOf(r)), mul(rat(turn-now), rateOf(r)))
}

// booked returns the key's last turn just after res was made. Each reservation moves it on,
// if only by a nanosecond, so that Cancel can tell whether another has come since.
func (res *refReservation) booked() int64 { return max(res.turn, res.before+1) }

// cancel gives back the units that no later turn rests on, and reports whether res was the last.
func (m *reference) cancel(res *refReservation) (isLast bool) {
	k := m.key(res.key)
	if forgotten := res.delayed && k.booked < res.turn; res.n == 0 || m.now > res.turn || forgotten {
		return false
	}
	if isLast = res.delayed && k.booked == res.booked(); isLast {
		k.booked = res.before
	}
	for i := range m.rules {
		c, held := res.charges[m.origins[i].lineage]
		b, last := &k.usage[i].bucket, m.lastTurn(k)
		switch {
		case !held || b.level(m.now).Sign() == 0:
		case isLast && res.before < res.turn:
			*b = c.undone(*b, m.now, last, res.turn)
		case last > res.turn && rateOf(c.rule).Num().Int64() > 1: // both turns were rounded up
			*b = b.refunded(c.rule, m.now, res.n, rat(res.n), last+1-res.turn)
		default:
			*b = b.refunded(c.rule, m.now, res.n, rat(res.n), last-res.turn)
		}
	}
	return isLast
}

// undone returns b as if c, which was for the last turn, had not been made.
func (c reservedCharge) undone(b bucket, now, previous, turn int64) bucket {
	// It added its units and perhaps a gap before them, of which some may have passed.
	passed := rat(max(previous-RoundUp(c.from.emptyAt), 0))
	b = b.lowered(mul(sub(sub(c.to.emptyAt, c.from.emptyAt), passed), c.to.rate), now)
	// If the rate has risen since, it did so from this turn on, and now does from the one before.
	// But a wait that the bucket could not count at that rate was cut short, and is left as it is.
	if wait := rat(turn - previous); !less(ceiling(b.rate), mul(wait, b.rate)) {
		b = b.lowered(mul(wait, sub(b.rate, c.to.rate)), now)
	}
	return b
}
