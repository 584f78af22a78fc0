package admit

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/callctx"
	"github.com/weir/weir/internal/clientkey"
)

// ban blocks the key of each claim that exceeded a rule, and lengthens the denial's wait to
// match. It spares a key that clients share or that is banned already, and a claim that would
// only have waited, but for another claim or the request's deadline.
func (g *Gate) ban(ctx context.Context, from peer, claims []weir.Claim, each []weir.Decision, denial *weir.Decision) (failures error) {
	denier := denier(denial, claims)
	each[denier] = *denial
	deadline, limited := ctx.Deadline()
	waitedOut := !g.isCutShort(claims, each) // the denier's own wait is why the request has ended
	for i, c := range claims {
		own := &each[i]
		if own.Allowed || own.Reason != weir.ReasonLimited || own.Fallback || isShared(c.Key, from) || isBanned(c.Key, claims, each) {
			continue
		}
		if g.wouldWait(c, own) && (i != denier || !waitedOut || limited && own.RetryAfter >= time.Until(deadline)) {
			continue
		}
		length := min(g.Ban(c), weir.Never)
		if length <= 0 {
			continue
		}
		if err := Block(ctx, c, length); err != nil {
			failures = errors.Join(failures, fmt.Errorf("banning: %w", err))
			continue
		}
		denial.Remaining, denial.RetryAfter = 0, max(denial.RetryAfter, length)
	}
	return failures
}

// wouldWait reports whether a denied claim might have passed within its wait. Nobody knows when the
// units of a concurrency rule will come free, so any wait may do for those.
func (g *Gate) wouldWait(c weir.Claim, d *weir.Decision) bool {
	wait := g.waitOf(c)
	return d.RetryAfter < wait || wait > 0 && d.Concurrent && d.Reason == weir.ReasonLimited
}

// isCutShort reports whether some claim was denied for longer than it may be waited for.
func (g *Gate) isCutShort(claims []weir.Claim, each []weir.Decision) bool {
	for i := 0; i < len(claims) && g.Wait != nil; i++ {
		if !each[i].Allowed && !g.wouldWait(claims[i], &each[i]) {
			return true
		}
	}
	return false
}

// isShared reports whether a ban of key would shut out other clients than the one that earned it.
func isShared(key string, from peer) bool {
	return key == "" || key == clientkey.Unix || key == clientkey.Unknown || from.pools(key)
}

// isBanned reports whether one of the claims on key was denied by a block.
func isBanned(key string, claims []weir.Claim, each []weir.Decision) bool {
	for i := range claims {
		if !each[i].Allowed && each[i].Reason == weir.ReasonBlocked && claims[i].Key == key {
			return true
		}
	}
	return false
}

// Block blocks a claim's key for d, even if ctx has ended.
func Block(ctx context.Context, c weir.Claim, d time.Duration) error {
	ctx, cancel := callctx.Detach(ctx, callctx.Timeout)
	defer cancel()
	return c.Backend.BlockContext(ctx, c.Key, d)
}
