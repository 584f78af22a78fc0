package fleet

import (
	"context"
	"errors"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/joint"
)

var errNotJoined = errors.New("fleet: the claims are not all on guards of one Redis client, with a decision for each; use weir.TakeAll or weir.SettleEach")

// Joins reports whether b is a Guard whose backend can share a call with g's, as Redis
// limiters on one client can. [weir.TakeAll] and [weir.SettleEach] use it.
func (g *Guard) Joins(b weir.Backend) bool {
	o, ok := b.(*Guard)
	return ok && o != nil && joint.Joins(g.backend, o.backend)
}

// TakeJointly is for [weir.TakeAll], which is the function to call. It hands the claims on
// in one call. If that fails, each claim's own fallback answers, and all or none are charged.
func (g *Guard) TakeJointly(ctx context.Context, each []weir.Decision, claims []weir.Claim, charge bool) error {
	inner, guards, ok := joint.Unwrap[*Guard](g, each, claims)
	if !ok {
		return errNotJoined
	}
	down, err := g.callFor(ctx, guards, func(ctx context.Context, j joint.Backend) error { return j.TakeJointly(ctx, each, inner, charge) })
	if !down {
		return err
	}
	var failed error
	for i, c := range claims {
		each[i], err = guards[i].fallBack(c.Key, c.N, charge)
		if failed = errors.Join(failed, err); charge && !each[i].Allowed {
			charge = false
			for k, taken := range claims[:i] {
				_ = guards[k].SettleContext(ctx, taken.Key, each[k], -taken.N) // a fallback does not fail
			}
		}
	}
	return failed
}

// SettleJointly is for [weir.SettleEach], which is the function to call. What the backend
// charged is settled in one call.
func (g *Guard) SettleJointly(ctx context.Context, each []weir.Decision, claims []weir.Claim) error {
	inner, guards, ok := joint.Unwrap[*Guard](g, each, claims)
	if !ok {
		return errNotJoined
	}
	remote, owed, taken := inner[:0], guards[:0], make([]weir.Decision, 0, len(claims))
	for i, c := range inner {
		if each[i].Fallback {
			_ = guards[i].SettleContext(ctx, c.Key, each[i], c.N) // a fallback does not fail
		} else if each[i].Allowed && c.N != 0 && !guards[i].keep(c.Key, &each[i], c.N) {
			remote, owed, taken = append(remote, c), append(owed, guards[i]), append(taken, each[i])
		}
	}
	if len(remote) == 0 {
		return nil
	}
	_, err := owed[0].callFor(ctx, owed, func(ctx context.Context, j joint.Backend) error { return j.SettleJointly(ctx, taken, remote) })
	return err
}

// callFor is call on behalf of several guards. g's breaker and timeout govern it, and the
// breakers of all are told how it ended.
func (g *Guard) callFor(ctx context.Context, guards []*Guard, f func(context.Context, joint.Backend) error) (down bool, err error) {
	return g.call(ctx, func(bounded context.Context) error {
		phases := map[*guardFamily]breakerPhase{}
		for _, o := range guards {
			if o.guardFamily != g.guardFamily {
				phases[o.guardFamily] = o.breaker.phase()
			}
		}
		backend, _ := g.backend.(joint.Backend) // since it joins the others
		err := f(bounded, backend)
		for family, phase := range phases {
			_, _ = family.report(ctx, phase, err)
		}
		return err
	})
}
