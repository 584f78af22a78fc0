package weir

import (
	"slices"
	"sync/atomic"
	"time"
)

// A plan is one caller's numbers for the rules of a ruleSet. It never changes.
// Its holder replaces it when the rule set gets a new generation.
type plan struct {
	generation uint64 // of the ruleSet that the meters were made for
	meters     []meter
	maxCost    int64 // the greatest that the kernel may try
	given      []givenRule
}

// A planHolder is where a Limiter keeps its plan.
type planHolder struct {
	// The plan is nil while the table has none.
	atomic.Pointer[plan]
	// parent has the numbers of the rules that are not given. It is nil for the limiter
	// that New returned, whose numbers are the rule set's.
	parent *planHolder
	// isParent is set before another holder gets this one as its parent.
	isParent atomic.Bool
}

// A givenRule is a plan's numbers for the rule whose history has that shapeID.
type givenRule struct {
	shapeID      uint64
	name         string // or "" for the parent's
	limit, burst int64
	period       time.Duration
}

// newPlan returns the plan that has the given numbers, and those of parent for the rest.
func (rs *ruleSet) newPlan(parent *planHolder, given []givenRule) *plan {
	p := &plan{generation: rs.generation, meters: rs.meters, given: given}
	if parent != nil {
		p.meters = slices.Clone(rs.planIn(parent).meters)
	}
	for i := range p.meters {
		m := &p.meters[i]
		for _, g := range given {
			if r := m.rule; g.shapeID == m.history.shapeID {
				// The parent may since have given the name to another rule.
				if g.name != "" && !slices.ContainsFunc(p.meters, func(o meter) bool { return o.rule.Name == g.name }) {
					r.Name = g.name
				}
				r.Limit, r.Burst, r.Period = g.limit, g.burst, g.period
				m.setNumbers(r)
			}
		}
	}
	p.setMaxCost()
	return p
}

func (p *plan) setMaxCost() {
	p.maxCost = never
	for i := range p.meters {
		p.maxCost = min(p.maxCost, p.meters[i].maxFastCost())
	}
}

// planIn returns the plan that holder has, made for rs.
func (rs *ruleSet) planIn(holder *planHolder) *plan {
	p := holder.Load()
	if p.generation == rs.generation {
		return p
	}
	next := rs.newPlan(holder.parent, p.given)
	if next.generation > p.generation {
		holder.CompareAndSwap(p, next)
	}
	return next
}

// metersFor returns the meters of the caller whose plan is in holder, which may be nil.
func (rs *ruleSet) metersFor(holder *planHolder) *[]meter {
	if !rs.planned || holder == nil {
		return &rs.meters
	}
	return &rs.planIn(holder).meters
}
