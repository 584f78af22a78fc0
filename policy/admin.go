package policy

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/monitor"
)

// A Usage is where a key stands under one rule.
type Usage struct {
	// Name is the limit's, and Rule has the numbers of the key's plan and override.
	Name string
	Rule weir.Rule
	// Used may be more than Limit, after a settlement or a change of plan.
	Limit, Used, Remaining int64
	// ResetAfter is the time until the rule is wholly unused.
	ResetAfter time.Duration
	// Blocked says that the key is banned or blocked.
	Blocked bool
	// Fallback says that Redis did not answer, so the figures are this node's own.
	Fallback bool
}

// MarshalJSON writes name, rule, limit, used, remaining and reset_after, in seconds, and blocked and
// fallback if they are true. An unlimited rule has null for its limit and what remains.
func (u Usage) MarshalJSON() ([]byte, error) {
	limit, remaining := &u.Limit, &u.Remaining
	if u.Limit == weir.Unlimited {
		limit, remaining = nil, nil
	}
	return json.Marshal(struct {
		Name       string  `json:"name"`
		Rule       string  `json:"rule"`
		Limit      *int64  `json:"limit"`
		Used       int64   `json:"used"`
		Remaining  *int64  `json:"remaining"`
		ResetAfter float64 `json:"reset_after"`
		Blocked    bool    `json:"blocked,omitempty"`
		Fallback   bool    `json:"fallback,omitempty"`
	}{u.Name, u.Rule.Named("").String(), limit, u.Used, remaining, u.ResetAfter.Seconds(), u.Blocked, u.Fallback})
}

// Usage reports on each rule of the limits that a request with these attributes would be charged to,
// apart from hidden ones. It needs no cost, and charges nothing. If limits are named, it reports on
// just those, whatever they match.
func (p *Policy) Usage(ctx context.Context, attributes Attributes, limits ...string) ([]Usage, error) {
	targets, err := p.find(attributes, limits, func(l *limit) bool { return !l.hidden })
	if err != nil {
		return nil, err
	}
	all := []Usage{}
	for _, target := range targets {
		rules, usage, err := target.usage(ctx)
		if err != nil {
			return nil, target.failed(err)
		}
		for i, d := range usage {
			all = append(all, Usage{
				Name: target.limit.name, Rule: rules[i], Limit: d.Limit, Used: d.Limit - d.Remaining + d.Debt, Remaining: d.Remaining,
				ResetAfter: d.ResetAfter, Blocked: d.Reason == weir.ReasonBlocked, Fallback: d.Fallback,
			})
		}
	}
	return all, nil
}

// Reset forgets the usage and bans of the client with these attributes, in the limits that it matches.
// It leaves alone a common budget or a Share, unless that limit is named. If limits are named, it
// resets just those, whatever they match. It is an error if there is nothing to reset.
func (p *Policy) Reset(ctx context.Context, attributes Attributes, limits ...string) error {
	return p.change(attributes, limits, func(t target) error { return t.monitor.ResetContext(ctx, t.key) })
}

// Block denies a client's requests for d, as [weir.Limiter.Block] does, in the limits that
// [Policy.Reset] would choose. If d is 0 it lifts a block or a ban.
func (p *Policy) Block(ctx context.Context, attributes Attributes, d time.Duration, limits ...string) error {
	return p.change(attributes, limits, func(t target) error { return t.monitor.BlockContext(ctx, t.key, d) })
}

// change calls do for each of one client's targets, and returns their errors joined.
func (p *Policy) change(attributes Attributes, limits []string, do func(target) error) error {
	targets, err := p.find(attributes, limits, func(l *limit) bool { return l.isPersonal })
	if err == nil && len(targets) == 0 {
		return fmt.Errorf("%w: they match no limit in which a client has its own budget; give those of its requests, or name the limits", ErrAttributes)
	}
	for _, t := range targets {
		err = errors.Join(err, t.failed(do(t)))
	}
	return err
}

// A target is one key of one part of a limit, with that key's numbers.
type target struct {
	limit   *limit
	monitor *monitor.Monitor
	key     string
}

func (t target) failed(err error) error { return in("policy: "+limitLabel(t.limit.name, 0), err) }

// usage returns t's rules and the key's usage of each, from one side of any reload.
func (t target) usage(ctx context.Context) ([]weir.Rule, []weir.Decision, error) {
	for {
		rules := t.monitor.Rules()
		usage, err := t.monitor.UsageContext(ctx, t.key)
		if err != nil || len(usage) == len(rules) && slices.Equal(rules, t.monitor.Rules()) {
			return rules, usage, err
		}
		if err := ctx.Err(); err != nil {
			return nil, nil, err
		}
	}
}

// find returns the targets of the named limits or, if there are none, of the wanted ones among those
// that the attributes match and have a key for.
func (p *Policy) find(attributes Attributes, names []string, wanted func(l *limit) bool) ([]target, error) {
	for {
		t := p.table.Load()
		if targets, err := t.find(attributes, names, wanted); !p.isOutdated(t, err) {
			return targets, err
		}
	}
}

func (t *table) find(attributes Attributes, names []string, wanted func(l *limit) bool) (targets []target, err error) {
	var v values
	t.read(&v, attributes)
	plan, err := t.check(&v)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		if _, err := t.limitNamed(name); err != nil {
			return nil, err
		}
	}
	for _, l := range t.limits {
		named := slices.Contains(names, l.name)
		if !named && (len(names) > 0 || !l.applies(&v)) {
			continue
		}
		key, err := t.keyOf(l, &v)
		if !named && (errors.Is(err, errNoKey) || err == nil && !wanted(l)) {
			continue
		} else if err != nil {
			return nil, l.invalid(err)
		}
		claims, err := t.appendClaims(nil, l, key, plan, 0)
		if err != nil {
			return nil, err
		}
		for _, c := range slices.Backward(claims) { // rates first, as people write them
			targets = append(targets, target{l, c.Backend.(*Backend).Monitor, key})
		}
	}
	return targets, nil
}
