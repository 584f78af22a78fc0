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
// own. So a limit whose rules come, go or change shape takes no more requests under the old table,
// and a new rule has the largest plan's numbers until those under way have ended. None of those is then
// denied, or has its settlement cut, by numbers that are not its own. One that passes is decided again.
type counter struct {
	store reshaper
	guard *fleet.Guard // round a store on Redis, and otherwise nil
	close func() error
	// startSaving is set while a file has been read but is not being saved. A Config that is refused
	// must leave the file alone, since it may have dropped a rule.
	startSaving func()

	hasPlans bool
	isNew    []bool // for each rule
}

// A reshaper is a limiter, in memory or on Redis.
type reshaper interface {
	weir.Backend
	Reshape(...weir.Rule) error
}

// backend returns what requests are to use.
func (c *counter) backend() weir.Backend {
	if c.guard != nil {
		return c.guard
	}
	return c.store
}

// begin changes the rules, so that plans with the varied numbers can be made. The rules that stay
// keep their old numbers for now, since the table in use may have no plans.
func (c *counter) begin(rules []weir.Rule, varied []numbers) error {
	old, wasNew := c.store.Rules(), c.isNew
	c.hasPlans, c.isNew = true, make([]bool, len(rules))
	between := make([]weir.Rule, len(rules))
	for j, i := range counterparts(old, rules) {
		if i < 0 {
			between[j], c.isNew[j] = largest(rules, j, varied), true
		} else {
			between[j], c.isNew[j] = old[i].Named(rules[j].Name), i < len(wasNew) && wasNew[i]
		}
	}
	return c.store.Reshape(between...)
}

// finish gives their numbers to those of the rules from begin that are not new. No request has these
// numbers, but a full table evicts by them, and a monitor shows them.
func (c *counter) finish(rules []weir.Rule) error {
	rules, now := slices.Clone(rules), c.store.Rules()
	for j, isNew := range c.isNew {
		if isNew {
			rules[j] = now[j]
		}
	}
	return c.store.Reshape(rules...)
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
