package fleet

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/weir/weir"
)

// maxDeniedCosts is how many costs of one key have their denials cached.
const maxDeniedCosts = 4

// denials caches the backend's denials of one key, with one entry for each cost,
// sorted by cost. It is immutable once published.
type denials struct {
	terms uint64 // the id of the terms that they were got on
	costs []deniedCost
}

type deniedCost struct {
	n               int64
	decision        weir.Decision
	received, until time.Duration
	perUnit         float64 // extra wait in nanoseconds for each unit above n, if a bucket denied
}

// lookup sets d to a cached denial of a cost of n on those terms, and reports whether ds,
// which may be nil, has one.
//
// If a cost is denied then so is any higher one, but only the backend knows the
// higher cost's RetryAfter. So a new cost goes to the backend while the cache has
// a free entry. Once the cache is full, the answer is derived from the nearest
// lower cost; otherwise a client could bypass the cache by varying its cost.
func (ds *denials) lookup(d *weir.Decision, t *terms, n int64, now time.Duration) bool {
	if ds == nil || ds.terms != t.id {
		return false
	}
	var nearest *deniedCost
	live := 0
	for i := range ds.costs {
		if c := &ds.costs[i]; c.received <= now && now < c.until {
			live++
			if c.n <= n {
				nearest = c
			}
		}
	}
	if nearest == nil || nearest.n != n && (live < maxDeniedCosts || n > t.capacity) {
		return false
	}
	*d = nearest.decision
	ageDecision(d, now-nearest.received)
	if d.RetryAfter < weir.Never {
		d.RetryAfter += time.Duration(math.Ceil(float64(n-nearest.n)*nearest.perUnit)) - (now - nearest.received)
	}
	return true
}

// with returns a copy of ds, which may be nil, with c added and expired entries
// removed. If there is no room, the highest cost is dropped. Denials on other terms
// are all dropped.
func (ds *denials) with(c deniedCost, t *terms) *denials {
	rules := t.rules
	if i := int(c.decision.RuleIndex); c.decision.Reason == weir.ReasonLimited && i < len(rules) && isBucket(rules[i]) {
		c.perUnit = float64(rules[i].Period) / float64(rules[i].Limit)
	}
	costs := []deniedCost{c}
	if ds != nil && ds.terms == t.id {
		for _, old := range ds.costs {
			if old.n != c.n && c.received < old.until {
				costs = append(costs, old)
			}
		}
	}
	slices.SortFunc(costs, func(a, b deniedCost) int { return cmp.Compare(a.n, b.n) })
	return &denials{terms: t.id, costs: costs[:min(len(costs), maxDeniedCosts)]}
}

// live reports whether ds, which may be nil, still denies anything.
func (ds *denials) live(now time.Duration) bool {
	return ds != nil && slices.ContainsFunc(ds.costs, func(c deniedCost) bool { return now < c.until })
}
