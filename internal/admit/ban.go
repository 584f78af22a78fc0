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
	for i, c := range claims {
		own := &each[i]
		if own.Allowed || own.Reason != weir.ReasonLimited || own.Fallback || isShared(c.Key, from) || isBanned(c.Key, claims, each) {
			continue
		}
		if own.RetryAfter < g.MaxWait && (i != denier || limited && own.RetryAfter >= time.Until(deadline)) {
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
