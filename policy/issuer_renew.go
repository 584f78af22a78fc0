package policy

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/weir/weir"
)

// This file renews sealed tickets.
//
// A concurrency rule counts its units in windows as long as its hold, and a renewal moves a place into the
// current one. A caller that has lost the answer has a ticket that still names the old window. So each move
// leaves a mark, by which a later call finds the place, and does not move or release another request's.

// A marker has the marks of moves.
type marker interface {
	weir.Backend
	weir.Peeker
}

// Renew keeps a request's concurrency units, and returns a ticket for the same request that lasts another 15
// minutes. While Redis is down only the replica that admitted the request in that outage can do so. Any
// other returns a ticket as good as the old one, and a renewal after the outage restores the units.
func (s *Issuer) Renew(ctx context.Context, ticket string) (Answer, error) {
	r, now := newReceipt(), s.policy.now()
	defer r.free()
	if err := s.open(r, ticket, now); err != nil {
		return Answer{}, err
	}
	ctx, state := context.WithoutCancel(ctx), unmarked
	if s.ledger != nil {
		state = s.ledger.stateOf(ctx, r)
	} else if s.settled.has(r.id) {
		state = marked
	}
	switch state {
	case marked:
		return Answer{}, ErrSettled
	case unmarked:
		r.expires = now.Add(ticketLife)
		if err := s.movePlaces(ctx, r, now); err != nil {
			return Answer{}, in("policy", err)
		}
	}
	return s.answer(r, now), nil
}

func (s *Issuer) movePlaces(ctx context.Context, r *receipt, now time.Time) error {
	if !slices.ContainsFunc(r.claims, isPlace) {
		return nil
	}
	s.findPlaces(ctx, r, now)
	before := slices.Clone(r.each)
	err := weir.RenewEach(ctx, r.each, r.claims...)
	for i, c := range r.claims {
		if window := windowOf(c, r.each[i].UnixNano); isPlace(c) && window > windowOf(c, before[i].UnixNano) {
			_, _ = s.moves.TakeContext(ctx, moveKey(r.id, c, window), 1) // without it, a stale ticket's place lapses
		}
	}
	return err
}

// findPlaces gives r's places the windows that they have been moved into, if those still count.
func (s *Issuer) findPlaces(ctx context.Context, r *receipt, now time.Time) {
	for i, c := range r.claims {
		if !isPlace(c) {
			continue
		}
		d, current := &r.each[i], windowOf(c, now.UnixNano())
		for window := current; window >= current-1 && window > windowOf(c, d.UnixNano); window-- {
			if stateIn(s.moves.PeekContext(ctx, moveKey(r.id, c, window), 1)) == marked {
				d.UnixNano, d.Spread = window*int64(holdOf(c)), 0
			}
		}
	}
}

// holdOf returns that of a claim on a concurrency rule.
func holdOf(c weir.Claim) time.Duration { return c.Backend.(*Backend).part.rules()[0].Period }

// windowOf returns the number of the window that has a Unix time, under a claim's concurrency rule.
func windowOf(c weir.Claim, at int64) int64 { return at / int64(holdOf(c)) }

func moveKey(id ticketID, c weir.Claim, window int64) string {
	return fmt.Sprintf("move %s %d %s", id.key(), window*int64(holdOf(c)), limitOf(c).name)
}
