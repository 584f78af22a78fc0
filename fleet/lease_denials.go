package fleet

import (
	"math"
	"time"

	"github.com/weir/weir"
)

// denials is what the backend has refused a key, one entry for each cost, in
// order of cost. It does not change once it is shared.
type denials struct {
	costs    [4]deniedCost
	count    int
	capacity int64 // above which a cost is impossible rather than limited
}

type deniedCost struct {
	n               int64
	decision        weir.Decision
	received, until time.Duration
	perUnit         float64 // further nanoseconds to wait, if a bucket refused
}

// lookup sets d to a remembered denial of a cost of n, if there is one.
//
// A cost above one that is denied is denied too, but only the backend knows
// its RetryAfter. So it is asked until every entry is in use; after that the
// nearest smaller cost answers, or varying the cost would defeat the memory.
func (ds *denials) lookup(d *weir.Decision, n int64, now time.Duration) bool {
	var nearest *deniedCost
	live := 0
	for i := range ds.count {
		if c := &ds.costs[i]; c.received <= now && now < c.until {
			live++
			if c.n <= n {
				nearest = c
			}
		}
	}
	if nearest == nil || nearest.n != n && (live < len(ds.costs) || n > ds.capacity) {
		return false
	}
	*d = nearest.decision
	ageDecision(d, now-nearest.received)
	if d.RetryAfter < weir.Never {
		d.RetryAfter += time.Duration(math.Ceil(float64(n-nearest.n)*nearest.perUnit)) - (now - nearest.received)
	}
	return true
}

// with returns ds, which may be nil, with c added. If there is no room, the
// greatest cost goes.
func (ds *denials) with(c deniedCost, rules []weir.Rule) *denials {
	next := &denials{capacity: int64(weir.Never)}
	for _, r := range rules {
		next.capacity = min(next.capacity, r.Capacity())
	}
	if i := int(c.decision.RuleIndex); c.decision.Reason == weir.ReasonLimited && i < len(rules) && rules[i].Burst > 0 {
		c.perUnit = float64(rules[i].Period) / float64(rules[i].Limit)
	}
	keep := func(c deniedCost) {
		if next.count < len(next.costs) {
			next.costs[next.count] = c
			next.count++
		}
	}
	var old []deniedCost
	if ds != nil {
		old = ds.costs[:ds.count]
	}
	for _, o := range old {
		if o.n < c.n && c.received < o.until {
			keep(o)
		}
	}
	keep(c)
	for _, o := range old {
		if o.n > c.n && c.received < o.until {
			keep(o)
		}
	}
	return next
}

// live reports whether ds, which may be nil, still denies anything.
func (ds *denials) live(now time.Duration) bool {
	for i := 0; ds != nil && i < ds.count; i++ {
		if now < ds.costs[i].until {
			return true
		}
	}
	return false
}
