package policy

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
)

// A mover renews the places of sealed tickets, and finds them again.
//
// A concurrency rule counts its units in windows as long as its hold, and a renewal moves a place into the
// current one. A ticket may still name the old window, if the renewal's answer was lost or is on its way.
// So there is a mark for each request, limit and window, and only the call that makes it may release the
// old unit. A renewal takes the new unit first, so a call that finds the mark made has a unit to release there.
type mover struct {
	// local has the marks in memory, and in an outage. If it is full it forgets some, whose places may then
	// stay out until they lapse.
	local  *weir.Limiter
	shared *fleet.Guard // nil in memory
}

// isShared reports whether r's marks are on Redis.
func (m *mover) isShared(r *receipt) bool { return m.shared != nil && !r.isInOutage }

func (m *mover) has(ctx context.Context, r *receipt, key string) bool {
	return !m.local.Peek(key, 1).Allowed || m.isShared(r) && stateIn(m.shared.PeekContext(ctx, key, 1)) == marked
}

// mark makes a mark, and returns its state before.
func (m *mover) mark(ctx context.Context, r *receipt, key string) markState {
	if m.isShared(r) && m.local.Peek(key, 1).Allowed {
		return stateIn(m.shared.TakeContext(ctx, key, 1))
	}
	return stateIn(m.local.Take(key, 1), nil)
}

// A place is one of a receipt's claims on a concurrency rule.
type place struct {
	*receipt
	claim *weir.Claim
	taken *weir.Decision
}

// oldPlaces returns those that r has from before the current window.
func oldPlaces(r *receipt, now time.Time) (old []place) {
	for i := range r.claims {
		if p := (place{r, &r.claims[i], &r.each[i]}); isPlace(*p.claim) && p.window(p.taken.UnixNano) < p.window(now.UnixNano()) {
			old = append(old, p)
		}
	}
	return old
}

// holdOf returns that of a claim on a concurrency rule.
func holdOf(c weir.Claim) time.Duration { return c.Backend.(*Backend).part.rules()[0].Period }

func (p place) hold() int64 { return int64(holdOf(*p.claim)) }

// window returns the start of the one that has a Unix time.
func (p place) window(at int64) int64 { return at - at%p.hold() }

func (p place) key(window int64) string {
	return fmt.Sprintf("move %s %d %s", p.id.key(), window, limitOf(*p.claim).name)
}

func (p place) moveTo(window int64) { p.taken.UnixNano, p.taken.Spread = window, 0 }

// follow gives p a window if it has been moved there, and reports whether it has.
func (m *mover) follow(ctx context.Context, p place, window int64) bool {
	isThere := window > p.window(p.taken.UnixNano) && m.has(ctx, p.receipt, p.key(window))
	if isThere {
		p.moveTo(window)
	}
	return isThere
}

// pin gives r's places the windows that they are in, and keeps any renewal from moving them on.
func (m *mover) pin(ctx context.Context, r *receipt, now time.Time) {
	for _, p := range oldPlaces(r, now) {
		if current := p.window(now.UnixNano()); m.mark(ctx, r, p.key(current)) == marked {
			p.moveTo(current)
		} else {
			m.follow(ctx, p, current-p.hold())
		}
	}
}

// renew moves r's places into the current window.
func (m *mover) renew(ctx context.Context, r *receipt, now time.Time) (err error) {
	for _, p := range oldPlaces(r, now) {
		if current := p.window(now.UnixNano()); !m.follow(ctx, p, current) {
			m.follow(ctx, p, current-p.hold())
			err = errors.Join(err, m.move(ctx, p))
		}
	}
	return err
}

func (m *mover) move(ctx context.Context, p place) error {
	backend, key := p.claim.Backend.(*Backend), p.claim.Key
	// A move that waited in a journal could be overtaken by a release on another replica.
	if d, err := backend.PeekContext(ctx, key, 0); err != nil || d.Fallback && !p.isInOutage {
		return err
	}
	// To renew a unit that has lapsed is to take one without asking.
	added := []weir.Decision{*p.taken}
	added[0].UnixNano -= 2 * p.hold()
	if err := weir.RenewEach(ctx, added, *p.claim); err != nil {
		return err
	}
	state, window, spare := unknown, p.window(added[0].UnixNano), added[0]
	if window > p.window(p.taken.UnixNano) { // by the store's clock too
		state = m.mark(ctx, p.receipt, p.key(window))
	}
	switch state {
	case unmarked:
		spare, *p.taken = *p.taken, added[0]
	case marked:
		p.moveTo(window)
	}
	return backend.SettleContext(ctx, key, spare, -p.claim.N)
}
