package weir

import (
	"context"
	"fmt"
	"math"
	"reflect"

	"github.com/weir/weir/internal/claimlimit"
	"github.com/weir/weir/internal/typednil"
)

// A Claim is a cost of N units on one key of one backend.
type Claim struct {
	Backend Backend
	Key     string
	N       int64
}

const maxClaims = claimlimit.Max

// TakeAll charges every claim or none, such as a user's limit and the ceilings above
// it. Claims on the same backend and key are summed. It takes at most 64, and passes
// when there are none. On an error nothing stays charged, as far as the backends can
// still be reached.
//
// Claims on a [*Limiter] are checked before any is charged; with only those, TakeAll
// is lock-free. Redis limiters that share a client are charged in one call. Other
// backends are charged in order and refunded by Settle, so put the one that is most
// likely to refuse first.
//
// The Decision will settle any of the claims if all are on Limiters whose
// clocks agree. To settle others, or to bound a refund by each claim's own Level, use
// [TakeEach].
func TakeAll(ctx context.Context, claims ...Claim) (d Decision, err error) {
	if len(claims) > 1 && takeAllFast(&d, nil, claims) {
		return d, nil
	}
	return takeClaims(ctx, nil, claims)
}

// TakeEach is like [TakeAll], but also sets each[i] to the decision on claims[i],
// for every i that each has room for. If the call is denied, those say how each
// claim would have fared alone, and none of them is to be settled.
func TakeEach(ctx context.Context, each []Decision, claims ...Claim) (d Decision, err error) {
	if len(claims) > 1 && takeAllFast(&d, each, claims) {
		return d, nil
	}
	return takeClaims(ctx, each, claims)
}

// takeClaims is the general path of TakeEach.
func takeClaims(ctx context.Context, each []Decision, claims []Claim) (d Decision, err error) {
	if err := validateClaims(claims); err != nil {
		return Decision{}, err
	}
	switch {
	case len(claims) == 0:
		return Decision{Allowed: true}, nil
	case len(claims) == 1:
		if d, err = claims[0].Backend.TakeContext(ctx, claims[0].Key, claims[0].N); len(each) > 0 {
			each[0] = d
		}
		return d, err
	}
	return takeJointly(ctx, each, claims)
}

func validateClaims(claims []Claim) error {
	if len(claims) > maxClaims {
		return fmt.Errorf("weir: %d claims; one call takes at most %d", len(claims), maxClaims)
	}
	for i := range claims {
		if b := claims[i].Backend; b == nil || typednil.Is(reflect.ValueOf(b)) {
			return fmt.Errorf("weir: claims[%d] has a nil Backend; give it one, or leave the claim out", i)
		}
	}
	return nil
}

// A part is one claim's progress through takeJointly.
type part struct {
	Decision
	first        int      // index of the first claim on the same backend and key
	n            int64    // the sum of those claims' costs, kept on the first
	local        *Limiter // nil for other backends
	charged      []meter  // the rule set that a local charge was made under
	booked       int64    // the time of the key's last reservation before that charge
	asked, taken bool
}

// takeJointly charges two or more claims on any backends, or none of them.
func takeJointly(ctx context.Context, each []Decision, claims []Claim) (Decision, error) {
	parts := make([]part, 0, 8)
	for i, c := range claims {
		p := part{first: i, n: c.N}
		p.local, _ = c.Backend.(*Limiter)
		for j := range parts {
			if claims[j].Key == c.Key && sameBackend(claims[j].Backend, c.Backend) {
				p.first, parts[j].n = j, addCosts(parts[j].n, c.N)
				break
			}
		}
		parts = append(parts, p)
	}

	for attempt := 1; ; attempt++ {
		allowed, err := chargeParts(ctx, parts, claims)
		if !allowed {
			undoParts(ctx, parts, claims)
		}
		if err != nil {
			return Decision{}, err
		}
		var best joint
		for i := range parts {
			d := parts[parts[i].first].Decision
			best.add(i, &d, each)
		}
		// If the charges lie close to a window's edge, make them again, now that it has passed.
		d := best.decision()
		if !allowed || attempt == maxAttempts || !isInDoubt(parts, &d) {
			return d, nil
		}
		undoParts(ctx, parts, claims)
	}
}

// maxAttempts bounds the work for limiters whose clocks stay on either side of an edge.
const maxAttempts = 8

// isInDoubt reports whether the parts are all local, and a refund by their combined
// Decision could not tell which window one of them was charged to.
func isInDoubt(parts []part, d *Decision) (doubt bool) {
	for i := range parts {
		p := &parts[i]
		if p.local == nil {
			return false
		}
		for j := range p.charged {
			doubt = doubt || p.n > 0 && p.charged[j].isInDoubt(d)
		}
	}
	return doubt
}

// chargeParts checks the local parts, charges the others, and then charges the local
// ones. It reports whether all passed; if not, the caller must undo those taken.
func chargeParts(ctx context.Context, parts []part, claims []Claim) (allowed bool, err error) {
	allowed = true
	locally := func(want intent) {
		for i := range parts {
			if p := &parts[i]; p.first == i && p.local != nil && (allowed || want == check) {
				tx := p.local.txn(claims[i].Key)
				p.Decision = tx.decide(p.n, want)
				p.charged, p.booked, p.taken = tx.meters, tx.bookedUntil(), p.Allowed && want == take
				allowed = allowed && p.Allowed
			}
		}
	}
	locally(check)
	for i, c := range claims {
		p := &parts[i]
		if p.first != i || p.local != nil {
			continue
		}
		// After a denial the rest are still asked, to find the longest wait.
		if j, ok := c.Backend.(joiner); ok && !p.asked && j.Joins(c.Backend) {
			err = askJointly(ctx, j, parts, claims, allowed)
		} else if peeker, ok := c.Backend.(Peeker); ok && !p.asked && !allowed {
			p.Decision, err = peeker.PeekContext(ctx, c.Key, p.n)
		} else if !p.asked {
			p.Decision, err = c.Backend.TakeContext(ctx, c.Key, p.n)
			p.taken = err == nil && p.Allowed
		}
		if err != nil && allowed {
			return false, err
		} else if err != nil {
			p.Decision, err = Decision{Allowed: true}, nil // the denial stands without it
		}
		allowed = allowed && p.Allowed
	}
	locally(take)
	return allowed, nil
}

// undoParts refunds the parts that have been charged.
func undoParts(ctx context.Context, parts []part, claims []Claim) {
	for i := range parts {
		switch p, c := &parts[i], &claims[i]; {
		case !p.taken || p.n == 0:
		case p.local != nil:
			p.local.undoAfter(p.booked, p.local.tag(c.Key), p.charged, allRules, p.n, p.UnixNano)
		default:
			giveBack(ctx, c.Backend, c.Key, p.Decision, p.n)
		}
	}
}

// addCosts sums without overflow, and without hiding a negative cost.
func addCosts(a, b int64) int64 {
	if a < 0 || b < 0 {
		return -1
	}
	return a + min(b, math.MaxInt64-a)
}

// A joint combines the decisions on several claims into one.
type joint struct {
	best        Decision
	first, last int64 // Unix times
}

func (j *joint) add(i int, d *Decision, each []Decision) {
	d.Claim = uint8(i)
	if i < len(each) {
		each[i] = *d
	}
	if i == 0 {
		j.best, j.first, j.last = *d, d.UnixNano, d.UnixNano
		return
	}
	if d.outranks(&j.best) {
		j.best = *d
	}
	j.first, j.last = min(j.first, d.UnixNano), max(j.last, d.UnixNano)
}

func (j *joint) decision() Decision {
	if j.best.Level = 0; j.best.Allowed {
		j.best.cover(j.first, j.last)
	}
	return j.best
}
