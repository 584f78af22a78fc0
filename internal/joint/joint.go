// Package joint lets a wrapper hand on the calls by which [weir.TakeAll] and
// [weir.SettleEach] act on several claims at once.
package joint

import (
	"context"

	"github.com/weir/weir"
)

// A Backend can act on claims on several backends in one call, as redislimit's can.
type Backend interface {
	// Joins reports whether a claim on b can go in the same call.
	Joins(b weir.Backend) bool
	// TakeJointly sets each[i] to the decision on claims[i]. If charge is set and all
	// pass it charges them all, and otherwise none.
	TakeJointly(ctx context.Context, each []weir.Decision, claims []weir.Claim, charge bool) error
	// SettleJointly corrects the charge that each[i] describes by claims[i].N.
	SettleJointly(ctx context.Context, each []weir.Decision, claims []weir.Claim) error
}

// Joins reports whether claims on a and b can go in one call. A type that embeds a
// Backend does not join itself, so its own methods are not passed over.
func Joins(a, b weir.Backend) bool {
	j, ok := a.(Backend)
	return ok && j.Joins(a) && j.Joins(b)
}

// Unwrap returns the claims that wrappers of type W hand on, and those wrappers. It
// reports false unless there is a decision for each claim, and first joins them all.
func Unwrap[W interface{ Unwrap() weir.Backend }](first Backend, each []weir.Decision, claims []weir.Claim) (inner []weir.Claim, wrappers []W, ok bool) {
	inner, wrappers = make([]weir.Claim, len(claims)), make([]W, len(claims))
	for i, c := range claims {
		if wrappers[i], ok = c.Backend.(W); !ok || !first.Joins(c.Backend) {
			return nil, nil, false
		}
		inner[i] = weir.Claim{Backend: wrappers[i].Unwrap(), Key: c.Key, N: c.N}
	}
	return inner, wrappers, ok && len(each) >= len(claims)
}
