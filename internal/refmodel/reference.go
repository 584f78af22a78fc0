// Package refmodel is a slow, plain model of a limiter, in rational numbers, and a
// driver that compares real limiters with it. It shares no code with package weir.
package refmodel

import (
	"math/big"
	"slices"
	"sort"
	"sync"
	"time"
	_ "time/tzdata" // for systems with no zone database

	"github.com/weir/weir"
)

// The reference model is the meaning of the rules, written to be obviously
// right and with no thought for speed: exact fractions, every charge kept for
// ever, and waits found by searching for the first instant that passes.

type reference struct {
	now   int64
	rules []weir.Rule // the caller's; a change of plan changes nothing else
	keys  map[string]*refKey

	planned bool // there are plans
	books   bool // some reservation has been paced or has queued
}

type refKey struct {
	usage        []*refUsage // by rule
	blockedUntil int64
	booked       int64 // the last turn that has been promised
}

type refUsage struct {
	level   *big.Rat // a bucket's units in use at time at
	at      int64
	rate    *big.Rat        // units a nanosecond, of the rule that last charged the bucket
	charges map[int64]int64 // by window number, or by instant for a log
	// inDebt holds the windows that were last charged to above the caller's limit, and
	// have not been refunded to within one since.
	inDebt map[int64]bool
}

func newRefUsage() *refUsage {
	return &refUsage{level: new(big.Rat), rate: new(big.Rat), charges: map[int64]int64{}, inDebt: map[int64]bool{}}
}

func rat(n int64) *big.Rat { return big.NewRat(n, 1) }

func isBucket(r weir.Rule) bool { return r.Burst > 0 }

const day = 24 * time.Hour

// zones are those of the calendar rules in a trial. Havana skips one midnight a year and
// repeats another, Santiago changes its clocks at the end of a day, and Lord Howe by
// half an hour. None goes back to an earlier date, so the date tells the window.
var zones = sync.OnceValue(func() map[string]*time.Location {
	byName := map[string]*time.Location{}
	for _, name := range zoneNames {
		zone, err := time.LoadLocation(name)
		if err != nil {
			panic(err)
		}
		byName[name] = zone
	}
	return byName
})

var zoneNames = []string{"", "Europe/Paris", "America/Havana", "America/Santiago", "Australia/Lord_Howe", "Pacific/Kiritimati"}

// windowOf numbers the window that holds time t.
func windowOf(r weir.Rule, t int64) int64 {
	if r.Algorithm != weir.AlgorithmCalendar {
		return t / int64(r.Period)
	}
	year, month, date := time.Unix(0, t).In(zones()[r.Zone]).Date()
	days := time.Date(year, month, date, 0, 0, 0, 0, time.UTC).UnixNano() / int64(day)
	switch r.Period {
	case day:
		return days
	case 7 * day:
		return (days + 3) / 7 // day 0 was a Thursday
	}
	return int64(year)*12 + int64(month)
}

// toEdge returns the time from now until the next window begins.
func toEdge(r weir.Rule, now int64) time.Duration {
	return firstWhen(func(d int64) bool { return windowOf(r, now+d) > windowOf(r, now) })
}

// firstWhen returns the least positive wait from which on holds is true.
func firstWhen(holds func(wait int64) bool) time.Duration {
	early, late := int64(0), int64(1<<59)
	for late-early > 1 {
		if mid := (early + late) / 2; holds(mid) {
			late = mid
		} else {
			early = mid
		}
	}
	return time.Duration(late)
}

// previous returns what a sliding window's previous count weighs at the most.
func (u *refUsage) previous(r weir.Rule, t int64) int64 {
	w := windowOf(r, t) - 1
	if u.inDebt[w] {
		return min(u.charges[w], r.Limit)
	}
	return u.charges[w]
}

// used returns the units in use at time t, no earlier than the last charge.
func (u *refUsage) used(r weir.Rule, t int64) *big.Rat {
	period := int64(r.Period)
	switch r.Algorithm {
	case weir.AlgorithmFixedWindow, weir.AlgorithmCalendar:
		return rat(u.charges[windowOf(r, t)])
	case weir.AlgorithmConcurrency:
		return rat(u.charges[windowOf(r, t)] + u.charges[windowOf(r, t)-1])
	case weir.AlgorithmSlidingWindow:
		toCome := big.NewRat(period-t%period, period)
		return toCome.Add(toCome.Mul(toCome, rat(u.previous(r, t))), rat(u.charges[windowOf(r, t)]))
	case weir.AlgorithmSlidingLog:
		var sum int64
		for at, n := range u.charges {
			if at > t-period {
				sum += n
			}
		}
		return rat(sum)
	}
	gained := new(big.Rat).Mul(rat(t-u.at), u.rate)
	return clamp(gained.Sub(u.level, gained), u.level)
}

// clamp returns x, kept from 0 to most.
func clamp(x, most *big.Rat) *big.Rat {
	switch {
	case x.Sign() < 0:
		return new(big.Rat)
	case x.Cmp(most) > 0:
		return most
	}
	return x
}

func (u *refUsage) fits(r weir.Rule, t, n int64) bool {
	return u.used(r, t).Cmp(rat(r.Capacity()-n)) <= 0
}

// wait returns the time from now until n units first fit.
func (u *refUsage) wait(r weir.Rule, now, n int64) time.Duration {
	if u.fits(r, now, n) {
		return 0
	}
	return firstWhen(func(d int64) bool { return u.fits(r, now+d, n) })
}

// adopted returns a bucket as a charge under r finds it. Only a plan cuts its level.
func (u *refUsage) adopted(r weir.Rule, now, booked int64, planned bool) *refUsage {
	next := u.carry(r, r, now, booked)
	if !planned {
		next.level = u.used(r, now)
	}
	return next
}

// add charges delta units to rule i of k now, or gives them back to a charge made at taken.
func (m *reference) add(k *refKey, i int, taken, delta int64) {
	r, u, now := m.rules[i], k.usage[i], m.now
	most, w := 2*r.Capacity(), windowOf(r, now)
	switch {
	case delta == 0:
	case isBucket(r) && delta > 0:
		most := ceiling(r, u.reserved(r, now, k.booked))
		if *u = *u.adopted(r, now, k.booked, m.planned); u.level.Cmp(most) < 0 {
			u.level = clamp(plus(u.level, delta), most)
		}
	case r.Algorithm == weir.AlgorithmConcurrency && delta < 0:
		u.charges[windowOf(r, taken)] = max(u.charges[windowOf(r, taken)]+delta, 0)
	case isBucket(r):
		used := u.used(r, now)
		u.level, u.at = clamp(new(big.Rat).Add(used, rat(delta)), used), now
	case r.Algorithm == weir.AlgorithmSlidingLog && delta > 0:
		u.charges[now] += max(min(delta, most-u.used(r, now).Num().Int64()), 0)
	case r.Algorithm == weir.AlgorithmSlidingLog:
		u.charges[taken] = max(u.charges[taken]+delta, 0)
	case delta > 0 && u.charges[w] < most:
		u.charges[w] += min(delta, most-u.charges[w])
		u.inDebt[w] = u.charges[w] > r.Limit
	case delta < 0 && windowOf(r, taken) == w:
		u.charges[w] = max(u.charges[w]+delta, 0)
		u.inDebt[w] = u.inDebt[w] && u.charges[w] > r.Limit
	}
}

func ceil(x *big.Rat) *big.Int {
	n := new(big.Int).Add(x.Num(), x.Denom())
	return n.Div(n.Sub(n, big.NewInt(1)), x.Denom())
}

// carry returns u, which was kept under rule from, as usage under rule to.
func (u *refUsage) carry(from, to weir.Rule, now, booked int64) *refUsage {
	next, most, w := newRefUsage(), 2*to.Capacity(), windowOf(to, now)
	switch to.Algorithm {
	case weir.AlgorithmFixedWindow, weir.AlgorithmSlidingWindow, weir.AlgorithmCalendar:
		next.charges[w], next.charges[w-1] = min(u.charges[w], most), min(u.previous(from, now), most)
		next.inDebt[w] = next.charges[w] > to.Limit
	case weir.AlgorithmConcurrency:
		next.charges[w], next.charges[w-1] = u.charges[w], u.charges[w-1]
	case weir.AlgorithmSlidingLog:
		var times []int64
		for at := range u.charges {
			times = append(times, at)
		}
		sort.Slice(times, func(i, j int) bool { return times[i] > times[j] })
		for _, at := range times {
			next.charges[at] = min(u.charges[at], most)
			most -= next.charges[at]
		}
	default:
		// Rounded up to a fraction of a unit that refills within a nanosecond.
		next.rate = big.NewRat(to.Limit, int64(to.Period))
		steps := next.rate.Denom()
		scaled := new(big.Rat).Mul(u.used(from, now), new(big.Rat).SetInt(steps))
		next.level, next.at = clamp(new(big.Rat).SetFrac(ceil(scaled), steps), ceiling(to, u.reserved(from, now, booked))), now
	}
	return next
}

func (m *reference) key(name string) *refKey {
	if m.keys[name] == nil {
		k := new(refKey)
		for range m.rules {
			k.usage = append(k.usage, newRefUsage())
		}
		m.keys[name] = k
	}
	return m.keys[name]
}

// verdict returns rule i's own decision on n units, uncharged.
func (m *reference) verdict(k *refKey, i int, n int64) weir.Decision {
	r, u := m.rules[i], k.usage[i]
	d := weir.Decision{
		Allowed: true, RuleIndex: uint8(i), Rule: r.Name, Limit: r.Capacity(), UnixNano: m.now,
		Remaining:  max(r.Capacity()-ceil(u.used(r, m.now)).Int64(), 0),
		ResetAfter: u.wait(r, m.now, r.Capacity()),
		Concurrent: r.Algorithm == weir.AlgorithmConcurrency,
	}
	if n < 0 || n > r.Capacity() {
		d.Allowed, d.Reason, d.RetryAfter = false, weir.ReasonImpossible, weir.Never
	} else if n > 0 && !u.fits(r, m.now, n) {
		d.Allowed, d.Reason, d.RetryAfter = false, weir.ReasonLimited, u.wait(r, m.now, n)
		if r.Algorithm == weir.AlgorithmConcurrency {
			d.RetryAfter = min(d.RetryAfter, time.Second)
		}
	}
	return d
}

// binding returns the denial with the longest wait or else the pass with the
// least remaining, and the first of equals.
func binding(all []weir.Decision) weir.Decision {
	all = slices.Clone(all)
	sort.SliceStable(all, func(i, j int) bool {
		if all[i].Allowed && all[j].Allowed {
			return all[i].Remaining < all[j].Remaining
		}
		return all[i].RetryAfter > all[j].RetryAfter
	})
	return all[0]
}

func (m *reference) withBlock(k *refKey, d weir.Decision) weir.Decision {
	if k.blockedUntil > m.now && d.Reason != weir.ReasonImpossible {
		d.Allowed, d.Reason = false, weir.ReasonBlocked
		d.RetryAfter = max(d.RetryAfter, time.Duration(k.blockedUntil-m.now))
	}
	return d
}

func (m *reference) peek(key string, n int64) weir.Decision {
	var all []weir.Decision
	for i := range m.rules {
		all = append(all, m.verdict(m.key(key), i, n))
	}
	return m.withBlock(m.key(key), binding(all))
}

func (m *reference) usage(key string) (all []weir.Decision) {
	for i := range m.rules {
		all = append(all, m.withBlock(m.key(key), m.verdict(m.key(key), i, 1)))
		u := m.key(key).usage[i]
		all[i].Debt = max(ceil(u.used(m.rules[i], m.now)).Int64()-u.reserved(m.rules[i], m.now, m.key(key).booked)-all[i].Limit, 0)
	}
	return all
}

func (m *reference) take(key string, n int64) weir.Decision {
	d := m.peek(key, n)
	if !d.Allowed {
		return d
	}
	m.settle(key, d, n)
	return m.peek(key, 0)
}

// under returns m as a caller with other numbers sees it.
func (m *reference) under(rules []weir.Rule) *reference {
	return &reference{now: m.now, rules: rules, keys: m.keys, planned: m.planned}
}

// takeAll claims each key under the rules that rulesOf has for it.
func (m *reference) takeAll(claims []weir.Claim, rulesOf map[string][]weir.Rule) weir.Decision {
	sums := map[string]int64{}
	for _, c := range claims {
		if sums[c.Key] < 0 || c.N < 0 {
			sums[c.Key] = -1
		} else {
			sums[c.Key] += c.N
		}
	}
	decide := func(cost func(key string) int64) weir.Decision {
		var all []weir.Decision
		for i, c := range claims {
			all = append(all, m.under(rulesOf[c.Key]).peek(c.Key, cost(c.Key)))
			all[i].Claim = uint8(i)
		}
		return binding(all)
	}
	if d := decide(func(key string) int64 { return sums[key] }); !d.Allowed {
		return d
	}
	for key, n := range sums {
		m.under(rulesOf[key]).take(key, n)
	}
	return decide(func(string) int64 { return 0 })
}

func (m *reference) settle(key string, taken weir.Decision, delta int64) {
	for i := range m.rules {
		if taken.Allowed {
			m.add(m.key(key), i, taken.UnixNano, delta)
		}
	}
}

func (m *reference) block(key string, d time.Duration) {
	if k := m.key(key); d > 0 {
		k.blockedUntil = max(k.blockedUntil, m.now+int64(d))
	} else {
		k.blockedUntil = 0
	}
}

// matches returns, for each new rule, the old one whose usage it keeps, or -1.
func matches(old, rules []weir.Rule) []int {
	found, taken := slices.Repeat([]int{-1}, len(rules)), map[int]bool{}
	for pass := range 3 {
		for j, r := range rules {
			for i, o := range old {
				same := [...]bool{r.Name != "" && r.Name == o.Name, r.Named("") == o.Named(""), i == j}[pass]
				if same && found[j] < 0 && !taken[i] {
					found[j], taken[i] = i, true
				}
			}
		}
	}
	for j, i := range found {
		if i >= 0 && (old[i].Algorithm != rules[j].Algorithm || !isBucket(old[i]) && (old[i].Period != rules[j].Period || old[i].Zone != rules[j].Zone)) {
			found[j] = -1
		}
	}
	return found
}

// carried returns a key as it stands under other rules.
func (m *reference) carried(k *refKey, rules []weir.Rule) *refKey {
	next := &refKey{blockedUntil: k.blockedUntil, booked: k.booked}
	for j, i := range matches(m.rules, rules) {
		if next.usage = append(next.usage, newRefUsage()); i >= 0 {
			next.usage[j] = k.usage[i].carry(m.rules[i], rules[j], m.now, k.booked)
			// Reserved units stay so until a slower rule has refilled them.
			pace := big.NewRat(int64(rules[j].Period), rules[j].Limit)
			if n := k.usage[i].reserved(m.rules[i], m.now, k.booked); n > 0 && pace.Cmp(big.NewRat(int64(m.rules[i].Period), m.rules[i].Limit)) > 0 {
				pace = clamp(pace.Mul(pace, big.NewRat(n, 1)), big.NewRat(1<<58, 1))
				next.booked = max(next.booked, m.now+new(big.Int).Quo(pace.Num(), pace.Denom()).Int64())
			}
		}
	}
	return next
}

func (m *reference) setRules(rules []weir.Rule) {
	for name, k := range m.keys {
		m.keys[name] = m.carried(k, rules)
	}
	m.rules = rules
}

// live counts the keys that differ from a new one.
func (m *reference) live() (n int) {
	for _, k := range m.keys {
		if k.blockedUntil > m.now || m.inUse(k) {
			n++
		}
	}
	return n
}

func (m *reference) inUse(k *refKey) (used bool) {
	for i, u := range k.usage {
		used = used || u.used(m.rules[i], m.now).Sign() > 0
	}
	return used
}
