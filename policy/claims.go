package policy

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/monitor"
)

// This file turns a request's attributes into claims, and finds a claim's limit again.

// fewClaims is how many claims a request can have without an allocation for them.
const fewClaims = 6

// owners has, for each claim of a request, the index of its limit.
type owners [maxClaims]uint16

// read sets v to the attributes that t uses.
func (t *table) read(v *values, attributes Attributes) {
	for i := range t.attributes {
		a := &t.attributes[i]
		value, _ := a.in(attributes)
		v[i] = a.spelt(value)
	}
}

// check returns an error if a request has a plan that no limit names, or an ip that would
// escape a match by being no address.
func (t *table) check(v *values) error {
	if t.matchesIP && v[ipIndex] != "" {
		if _, err := ipKey(v[ipIndex], t.ipv6Bits); err != nil {
			return fmt.Errorf("%w: %w", ErrAttributes, err)
		}
	}
	if plan := v[planIndex]; plan != "" && !t.plans[plan] {
		return fmt.Errorf("%w: no limit names the plan %.100q; give one of %.400q or none, or add it to a limit's plans, with [] if no rule differs",
			ErrAttributes, plan, slices.Sorted(maps.Keys(t.plans)))
	}
	return nil
}

// claim appends a request's claims to an empty list, and notes their limits.
func (t *table) claim(claims []weir.Claim, of *owners, v *values) ([]weir.Claim, error) {
	if err := t.check(v); err != nil && slices.ContainsFunc(t.limits, func(l *limit) bool { return !l.shadow }) {
		return nil, err
	}
	for _, l := range t.charged {
		if !l.applies(v) {
			continue
		}
		key, err := t.keyOf(l, v)
		var cost int64
		if err == nil {
			cost, err = l.costOf(v)
		}
		switch {
		case err != nil && l.shadow: // which denies nothing
			continue
		case err != nil:
			return nil, l.invalid(err)
		case len(claims)+len(l.parts) > maxClaims:
			return nil, in("policy", errTooManyLimits)
		}
		for i := range l.parts {
			of[len(claims)+i] = l.index
		}
		if claims, err = t.appendClaims(claims, l, key, v[planIndex], cost); err != nil {
			return nil, err
		}
	}
	return claims, nil
}

func (l *limit) invalid(err error) error {
	return fmt.Errorf("%w: limit %q: %w", ErrAttributes, l.name, err)
}

func (t *table) appendClaims(claims []weir.Claim, l *limit, key, plan string, cost int64) ([]weir.Claim, error) {
	own, err := t.tierOf(l, key, plan)
	if err != nil {
		return nil, in("policy: "+limitLabel(l.name, 0), err)
	}
	for _, former := range l.formerParts {
		if former.Peek(key, 0).Reason == weir.ReasonBlocked {
			former.Move(key, l.parts[0].counter.store.(*weir.Limiter))
		}
	}
	for i, backend := range own.backends {
		c := weir.Claim{Backend: backend, Key: key, N: cost}
		if l.parts[i].concurrent {
			c.N = 1
		}
		claims = append(claims, c)
	}
	return claims, nil
}

// AppendClaims appends the claims that charge a cost to one limit, for a front end that matches
// requests and makes their keys by itself. There is one for the concurrency rule and then one for the
// rate limits, each on a [*Backend]. A plan that the limit does not name
// has its own rules. Bans, waits and hiding are left to the caller.
func (p *Policy) AppendClaims(claims []weir.Claim, limit, key, plan string, cost int64) ([]weir.Claim, error) {
	for {
		t := p.table.Load()
		l, err := t.limitNamed(limit)
		if err != nil {
			return nil, err
		}
		if all, err := t.appendClaims(claims, l, key, plan, cost); !p.isOutdated(t, err) {
			return all, err
		}
	}
}

func (t *table) limitNamed(name string) (*limit, error) {
	if l := t.byName[name]; l != nil {
		return l, nil
	}
	return nil, fmt.Errorf("%w: there is no limit %.100q; give one of %.400q", ErrAttributes, name, slices.Sorted(maps.Keys(t.byName)))
}

// A Backend is that of a policy's claim: one of [Policy.Monitors], with the numbers of a plan.
type Backend struct {
	*monitor.Monitor
	limit *limit // as it was in the table that made the claim
}

// limitOf returns the limit of one of a policy's claims.
func limitOf(c weir.Claim) *limit { return c.Backend.(*Backend).limit }

func banOf(c weir.Claim) time.Duration { return limitOf(c).ban }

func waitOf(c weir.Claim) time.Duration { return limitOf(c).wait }
