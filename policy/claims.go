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

// owners says which limit each of a request's claims on rate limits belongs to.
type owners struct {
	limits [maxClaims]uint16 // indexes into the table's
	rates  uint64            // a bit for each such claim
}

// read sets v to the attributes that t uses.
func (t *table) read(v *values, attributes Attributes) {
	for i := range t.attributes {
		a := &t.attributes[i]
		value, _ := a.in(attributes)
		v[i] = a.spelt(value)
	}
}

// check returns the number of a request's plan. It fails if no limit names that, or if the ip would
// escape a match by being no address.
func (t *table) check(v *values) (plan int, _ error) {
	if t.matchesIP && v[ipIndex] != "" {
		if _, err := ipKey(v[ipIndex], t.ipv6Bits); err != nil {
			return 0, fmt.Errorf("%w: %w", ErrAttributes, err)
		}
	}
	name := v[planIndex]
	if plan = t.plans[name]; plan == 0 && name != "" {
		return 0, fmt.Errorf("%w: no limit names the plan %.100q; give one of %.400q or none, or add it to a limit's plans, with [] if no rule differs",
			ErrAttributes, name, slices.Sorted(maps.Keys(t.plans)))
	}
	return plan, nil
}

// claim appends a request's claims to an empty list, and notes their limits.
func (t *table) claim(claims []weir.Claim, of *owners, v *values) ([]weir.Claim, error) {
	plan, err := t.check(v)
	if err != nil && slices.ContainsFunc(t.limits, func(l *limit) bool { return !l.shadow }) {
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
		if claims, err = t.appendClaims(claims, l, key, plan, cost); err != nil {
			return nil, err
		}
		if last := len(claims) - 1; !l.parts[len(l.parts)-1].concurrent {
			of.limits[last], of.rates = l.index, of.rates|1<<last
		}
	}
	return claims, nil
}

func (l *limit) invalid(err error) error {
	return fmt.Errorf("%w: limit %q: %w", ErrAttributes, l.name, err)
}

func (t *table) appendClaims(claims []weir.Claim, l *limit, key string, plan int, cost int64) ([]weir.Claim, error) {
	own, err := t.tierOf(l, key, plan)
	if err != nil {
		return nil, in("policy: "+limitLabel(l.name, 0), err)
	}
	for _, former := range l.formerParts {
		if former.Peek(key, 0).Reason == weir.ReasonBlocked {
			former.Move(key, l.parts[0].counter.store.(*weir.Limiter))
		}
	}
	for i, p := range l.parts {
		claims = append(claims, weir.Claim{}) // and then filled in, which spares a copy
		c := &claims[len(claims)-1]
		if c.Backend, c.Key, c.N = own.backends[i], key, cost; p.concurrent {
			c.N = 1
		}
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
		if all, err := t.appendClaims(claims, l, key, t.plans[plan], cost); !p.isOutdated(t, err) {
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
	part *part // as it was in the table that made the claim
}

// IsOutdated reports whether a reload has changed which rules b's limit has. A claim that has passed
// meanwhile must be cancelled, and made again. [httplimit.Middleware] does that by itself.
func (b *Backend) IsOutdated() bool { return b.part.isStale.Load() }

// limitOf returns the limit of one of a policy's claims.
func limitOf(c weir.Claim) *limit { return c.Backend.(*Backend).part.limit }

func isSilent(c weir.Claim) bool { return limitOf(c).isSilent() }

func banOf(c weir.Claim) time.Duration { return limitOf(c).ban }

func waitOf(c weir.Claim) time.Duration { return limitOf(c).wait }
