// Package refmodel is a slow, plain model of a limiter, in rational numbers, and a
// driver that compares real limiters with it. It shares no code with package weir.
package refmodel

import (
	"math/big"
	"slices"
	"sort"
	"time"

	"github.com/weir/weir"
)

// The reference model is the meaning of the rules, written to be obviously
// right and with no thought for speed: exact fractions, every charge kept for
// ever, and a window's waits found by searching for the first instant that passes.

type reference struct {
	now     int64
	rules   []weir.Rule // the caller's; a change of plan changes nothing else
	origins []origin    // by rule
	keys    map[string]*refKey
	planned bool // the limiter has plans
}

func newReference(now int64, rules []weir.Rule) *reference {
	return &reference{now: now, rules: rules, origins: newOrigins(rules), keys: map[string]*refKey{}}
}

// under returns m as a caller with other numbers sees it.
func (m *reference) under(rules []weir.Rule) *reference {
	view := *m
	view.rules = rules
	return &view
}

type refKey struct {
	usage        []refUsage // by rule
	blockedUntil int64
	booked       int64 // the last turn that has been promised
}

func (m *reference) key(name string) *refKey {
	if m.keys[name] == nil {
		m.keys[name] = &refKey{usage: newUsage(m.rules)}
	}
	return m.keys[name]
}

// lastTurn returns the last turn that k has promised, or now if none is pending.
func (m *reference) lastTurn(k *refKey) int64 { return max(m.now, k.booked) }

// A refUsage is what one rule knows of one key. The rule says which field it uses.
type refUsage struct {
	bucket bucket
	counts counts
}

func newUsage(rules []weir.Rule) (usage []refUsage) {
	for range rules {
		usage = append(usage, refUsage{counts: counts{}})
	}
	return usage
}

func (u refUsage) used(r weir.Rule, t int64) *big.Rat {
	if isBucket(r) {
		return u.bucket.level(t)
	}
	return u.counts.used(r, t)
}

// wait returns the time from now until n units first fit.
func (u refUsage) wait(r weir.Rule, now, n int64) time.Duration {
	fitsAfter := func(d int64) bool { return !less(rat(r.Capacity()-n), u.used(r, now+d)) }
	switch {
	case fitsAfter(0):
		return 0
	case isBucket(r):
		return time.Duration(RoundUp(sub(u.bucket.emptyAt, quo(rat(r.Capacity()-n), u.bucket.rate))) - now)
	}
	return firstWhen(fitsAfter)
}

// verdict returns rule i's own decision on n units, uncharged.
func (m *reference) verdict(k *refKey, i int, n int64) weir.Decision {
	r, u := m.rules[i], k.usage[i]
	d := weir.Decision{
		Allowed: true, RuleIndex: uint8(i), Rule: r.Name, Limit: r.Capacity(), UnixNano: m.now,
		Remaining:  max(r.Capacity()-RoundUp(u.used(r, m.now)), 0),
		ResetAfter: u.wait(r, m.now, r.Capacity()),
		Concurrent: isConcurrency(r),
	}
	if n < 0 || n > r.Capacity() {
		d.Allowed, d.Reason, d.RetryAfter = false, weir.ReasonImpossible, weir.Never
	} else if n > d.Remaining {
		d.Allowed, d.Reason, d.RetryAfter = false, weir.ReasonLimited, u.wait(r, m.now, n)
		if isConcurrency(r) {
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

// usage does not count as debt the units that refill before the last turn.
func (m *reference) usage(key string) (all []weir.Decision) {
	k := m.key(key)
	for i, r := range m.rules {
		d, u := m.withBlock(k, m.verdict(k, i, 1)), k.usage[i]
		reserved := sub(u.bucket.level(m.now), u.bucket.level(m.lastTurn(k)))
		d.Debt = max(RoundUp(u.used(r, m.now))-RoundUp(reserved)-d.Limit, 0)
		all = append(all, d)
	}
	return all
}

func (m *reference) isPossible(n int64) bool {
	return n >= 0 && !slices.ContainsFunc(m.rules, func(r weir.Rule) bool { return n > r.Capacity() })
}

// check is peek for a call that means to charge, which first moves the key to each rate
// of the caller's that is faster.
func (m *reference) check(key string, n int64) weir.Decision {
	k := m.key(key)
	for i, r := range m.rules {
		if isBucket(r) && m.isPossible(n) {
			k.usage[i].bucket = k.usage[i].bucket.spedUp(r, m.now, m.lastTurn(k))
		}
	}
	return m.peek(key, n)
}

func (m *reference) take(key string, n int64) weir.Decision {
	if d := m.check(key, n); !d.Allowed || n == 0 {
		return d
	}
	for i := range m.rules {
		m.charge(m.key(key), i, n)
	}
	d := m.peek(key, 0)
	d.Level = RoundUp(m.key(key).usage[d.RuleIndex].bucket.level(m.now))
	return d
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
	decide := func(call func(m *reference, key string, n int64) weir.Decision) weir.Decision {
		var all []weir.Decision
		for i, c := range claims {
			if !slices.ContainsFunc(claims[:i], func(o weir.Claim) bool { return o.Key == c.Key }) {
				d := call(m.under(rulesOf[c.Key]), c.Key, sums[c.Key])
				d.Claim = uint8(i)
				all = append(all, d)
			}
		}
		return binding(all)
	}
	d := decide((*reference).check)
	if d.Allowed {
		d = decide((*reference).take)
	}
	if len(claims) > 1 {
		d.Level = 0
	}
	return d
}

// charge adds n > 0 units to rule i of k, without asking.
func (m *reference) charge(k *refKey, i int, n int64) {
	r, u := m.rules[i], &k.usage[i]
	if !isBucket(r) {
		u.counts.charge(r, m.now, n)
		return
	}
	b := u.bucket.charged(r, m.now, m.lastTurn(k), m.now, min(n, 2*r.Capacity()))
	u.bucket = b.cut(ceiling(b.rate), m.now)
}

func (m *reference) settle(key string, taken weir.Decision, delta int64) {
	for i := range m.rules {
		if taken.Allowed && delta > 0 {
			m.charge(m.key(key), i, delta)
		} else if taken.Allowed && delta < 0 {
			m.refund(m.key(key), i, taken, -delta)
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
