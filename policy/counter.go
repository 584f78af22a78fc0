package policy

import (
	"context"
	"slices"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
)

// A counter has the counts of a part, for as long as each table in turn has that part. Only
// the holder of the Policy's lock changes it.
//
// Requests go on during a reload, and one that waits may outlast it, so the backends of an old table
// must stay right. Once a counter has plans, every tier is a plan that gives every rule, and so keeps
// its numbers. The exception is a rule that is newer than the plan, for which it has the counter's
// own. A new rule therefore has the largest plan's numbers there, until old requests have ended.
type counter struct {
	backend weir.Backend // whichever of the next two is not nil
	local   *weir.Limiter
	guard   *fleet.Guard // round a limiter on Redis
	close   func() error

	hasPlans bool
	isNew    []bool // for each rule
}

// canTake reports whether c can change to these valid rules. A limiter on Redis that has plans keeps
// its rules' shapes, but the counts are not in it, so a new one can take its place.
func (c *counter) canTake(rules []weir.Rule) bool {
	_, reshapes := counterparts(c.backend.Rules(), rules)
	return c.local != nil || !c.hasPlans || !reshapes
}

// begin changes the rules, so that plans with the varied numbers can be made. The rules that stay
// keep their old numbers for now, since the table in use may have no plans.
func (c *counter) begin(rules []weir.Rule, varied []numbers) error {
	old, wasNew := c.backend.Rules(), c.isNew
	c.hasPlans, c.isNew = true, make([]bool, len(rules))
	between := make([]weir.Rule, len(rules))
	same, _ := counterparts(old, rules)
	for j, i := range same {
		if i < 0 {
			between[j], c.isNew[j] = largest(rules, j, varied), true
		} else {
			between[j], c.isNew[j] = old[i].Named(rules[j].Name), i < len(wasNew) && wasNew[i]
		}
	}
	return c.setRules(between)
}

// finish gives their numbers to those of the rules from begin that are not new. No request has these
// numbers, but a full table evicts by them, and a monitor shows them.
func (c *counter) finish(rules []weir.Rule) error {
	rules, now := slices.Clone(rules), c.backend.Rules()
	for j, isNew := range c.isNew {
		if isNew {
			rules[j] = now[j]
		}
	}
	return c.setRules(rules)
}

func (c *counter) setRules(rules []weir.Rule) error {
	if c.local != nil {
		return c.local.Reshape(rules...)
	}
	return c.guard.SetRules(rules...)
}

// awaitJournal waits until Redis has all that c has kept for it in an outage, or ctx ends. The
// server may be gone for good, so it gives up in the end.
func (c *counter) awaitJournal(ctx context.Context) {
	const patience, poll = time.Hour, 100 * time.Millisecond
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for tick := time.Tick(poll); ctx.Err() == nil; {
		if keys, _, _ := c.guard.Journal(); keys == 0 {
			return
		}
		select {
		case <-tick:
		case <-ctx.Done():
		}
	}
}
