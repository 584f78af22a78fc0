// Package admit decides what becomes of a request to a server, whatever its protocol. It
// charges the claims, waits, bans and fails open. The HTTP and gRPC front ends only turn a
// request into claims, and a Verdict into an answer.
package admit

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/callctx"
)

// A Verdict is what becomes of a request.
type Verdict uint8

// The verdicts. Only under Allowed has anything been charged.
const (
	Allowed     Verdict = iota
	Denied              // by a backend
	FailedOpen          // a backend failed, and the request goes on
	Unavailable         // a backend failed, and the request is refused
	Ended               // its context ended before there was a decision
	Invalid             // its claims are a mistake in the program
)

// A Gate is how a front end treats its requests.
type Gate struct {
	// MaxWait is how long a request may be held until it can pass.
	MaxWait time.Duration
	// Wait, if set, replaces MaxWait with a time for each claim.
	Wait func(weir.Claim) time.Duration
	// FailOpen lets a request go on when a backend fails.
	FailOpen bool
	// Ban, if set, returns how long to block the key of a claim that has exceeded a rule.
	Ban func(weir.Claim) time.Duration
	// Peers is required if requests have a Caller, and lasts as long as the front end.
	Peers *Peers
}

// Admit charges all the claims or none, and sets each[i] to the decision on claims[i]. If the
// request is denied, it sets *denial as well. The error is for the program's log: it is the
// cause of any verdict but Allowed and Denied, or else that of a ban that was not stored.
// The Caller is nil for a request that came by no connection.
func (g *Gate) Admit(ctx context.Context, from Caller, claims []weir.Claim, each []weir.Decision, denial *weir.Decision) (Verdict, error) {
	if g.Ban != nil {
		g.Peers.meet(from) // a proxy must be known before the first denial, which may be of its health check
	}
	var err error
	wait := g.LongestWait(claims)
	switch local := loneLimiter(claims); {
	case wait > 0:
		*denial, err = g.wait(ctx, wait, claims, each)
	case local == nil:
		*denial, err = weir.TakeEach(ctx, each, claims...)
	default: // as TakeEach would, with fewer copies of the Decision
		if each[0] = local.Take(claims[0].Key, claims[0].N); each[0].Allowed {
			return Allowed, nil
		}
		*denial = each[0]
	}
	switch {
	case err != nil:
		return g.undecided(ctx, err), fmt.Errorf("deciding: %w", err)
	case denial.Allowed:
		return Allowed, nil
	}
	if from != nil {
		g.Peers.warn(from, claims[denier(denial, claims)].Key)
	}
	if gaveUp := wait > 0 && callctx.Ended(ctx) != nil; g.Ban == nil || gaveUp {
		return Denied, nil
	}
	return Denied, g.ban(ctx, g.Peers.meet(from), claims, each, denial)
}

// Conceal returns the denial of a hidden claim, with nothing in it about the rule.
func Conceal(d weir.Decision) weir.Decision {
	return weir.Decision{Reason: d.Reason, Claim: d.Claim, RetryAfter: d.RetryAfter, UnixNano: d.UnixNano}
}

// denier returns the index of the claim that a denial is about.
func denier(denial *weir.Decision, claims []weir.Claim) int {
	return min(int(denial.Claim), len(claims)-1)
}

// loneLimiter returns the Limiter of a request that is just one plain claim on it, or nil.
func loneLimiter(claims []weir.Claim) *weir.Limiter {
	if len(claims) != 1 || claims[0].Leave != 0 {
		return nil
	}
	local, _ := claims[0].Backend.(*weir.Limiter)
	return local
}

// undecided returns the verdict on a request whose claims ended in err. One whose context
// has ended never fails open, or a client could bypass the limit by disconnecting.
func (g *Gate) undecided(ctx context.Context, err error) Verdict {
	switch {
	case errors.Is(err, weir.ErrInvalidClaims):
		return Invalid
	case callctx.Ended(ctx) != nil:
		return Ended
	case g.FailOpen:
		return FailedOpen
	}
	return Unavailable
}
