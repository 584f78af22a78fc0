package mixed

import (
	"cmp"
	"slices"
	"time"

	"github.com/weir/weir"
)

// A ledger is the part of a history that concerns one bucket of one key. It says what was
// in force when.
//
// A burst is in force for the calls that are made under it, and for no others. A rate comes
// into force when the root is given it, or when a call is made on the key under it, even one
// that is denied. It stays in force until the key is next charged with no turn pending. So a
// plan that nobody calls allows nothing.
type ledger struct {
	history *history
	key     string
	rule    weir.Rule // only its name and algorithm hold throughout
	entries []*entry  // in the order in which they began
	rates   []spell
	// restarts are the versions that lowered the bucket while there were no plans. The count
	// starts again at each.
	restarts []*version
	excesses []spell
}

// An entry is a call, with the highest numbers that its limiter had meanwhile.
type entry struct {
	*call
	rate, lowestRate float64 // in units a nanosecond
	burst            int64
	// count is the number of restarts before the call, or -1 if one came during it.
	count int
	// excess is by how much its refund may have been too large.
	excess float64
}

// A spell is a rate or a number of units, and the times between which it applies.
type spell struct {
	amount   float64
	from, to time.Duration
}

func (s spell) isWithin(other spell) bool {
	return s.amount <= other.amount && s.from >= other.from && s.to <= other.to
}

func rateOf(r weir.Rule) float64 { return float64(r.Limit) / float64(r.Period) }

// newLedger returns the ledger of a bucket, given all the calls on one key.
func newLedger(h *history, calls []*call, rule weir.Rule) *ledger {
	l := &ledger{history: h, key: calls[0].key, rule: rule}
	l.findRestarts()
	for _, c := range calls {
		l.entries = append(l.entries, l.newEntry(c))
	}
	slices.SortFunc(l.entries, func(a, b *entry) int { return cmp.Compare(a.began.order, b.began.order) })
	l.findRates()
	l.findExcesses()
	return l
}

func (l *ledger) findRestarts() {
	var previous weir.Rule
	for i, v := range l.history.versions {
		if v.limiter != root {
			return
		}
		r, _ := v.rule(l.rule.Name)
		if i > 0 && (r.Burst < previous.Burst || rateOf(r) < rateOf(previous)) {
			l.restarts = append(l.restarts, v)
		}
		previous = r
	}
}

func (l *ledger) newEntry(c *call) *entry {
	e := &entry{call: c}
	e.lowestRate, e.rate, e.burst = l.numbersDuring(c.limiter, c.began, c.ended)
	for _, v := range l.restarts {
		if v.ended.before(c.began) {
			e.count++
		} else if v.began.before(c.ended) {
			e.count = -1
			break
		}
	}
	return e
}

// numbersDuring returns the extremes of a limiter's numbers between two moments.
func (l *ledger) numbersDuring(limiter int, from, to moment) (lowestRate, rate float64, burst int64) {
	for i, v := range l.history.versionsDuring(limiter, from, to) {
		r, _ := v.rule(l.rule.Name)
		if i == 0 || rateOf(r) < lowestRate {
			lowestRate = rateOf(r)
		}
		rate, burst = max(rate, rateOf(r)), max(burst, r.Burst)
	}
	return lowestRate, rate, burst
}

func (l *ledger) findRates() {
	var setters []*entry
	for _, e := range l.entries {
		if l.setsRate(e) {
			setters = append(setters, e)
		}
	}
	add := func(rate float64, began, ended moment) {
		s := spell{amount: rate, from: began.at, to: weir.Never}
		if i := slices.IndexFunc(setters, func(e *entry) bool { return ended.before(e.began) }); i >= 0 {
			s.to = setters[i].ended.at
		}
		if !slices.ContainsFunc(l.rates, s.isWithin) {
			l.rates = append(l.rates, s)
		}
	}
	for _, e := range l.entries {
		add(e.rate, e.began, e.ended)
	}
	for _, v := range l.history.versions {
		if r, _ := v.rule(l.rule.Name); v.limiter == root {
			add(rateOf(r), v.began, v.ended)
		}
	}
}

// setsRate reports whether e is sure to have left the key at its own rate: it was charged
// at once, with no other call under way and no turn pending.
func (l *ledger) setsRate(e *entry) bool {
	if !e.passed || e.op == opReserve && (e.latest > e.ended.at || e.undone != nil) {
		return false
	}
	return !slices.ContainsFunc(l.entries, func(other *entry) bool {
		if other == e || e.ended.before(other.began) {
			return false
		}
		return e.began.before(other.ended) || other.op.queues() && other.pendingUntil+l.history.slack() >= e.began.at
	})
}

// highestRate returns the highest rate in force between two times.
func (l *ledger) highestRate(from, to time.Duration) (rate float64) {
	for _, s := range l.rates {
		if s.from <= to && s.to > from {
			rate = max(rate, s.amount)
		}
	}
	return rate
}

// refill returns the most that the bucket can have gained between two times.
func (l *ledger) refill(from, to time.Duration) float64 {
	return l.highestRate(from, to) * float64(to-from+l.history.slack())
}

// pendingUntil returns the last turn that may have been promised by a moment, or else its time.
func (l *ledger) pendingUntil(m moment) time.Duration {
	last := m.at
	for _, e := range l.entries {
		if e.began.before(m) && e.op.queues() {
			last = max(last, e.pendingUntil)
		}
	}
	return last
}
