package policy

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/admit"
)

// A Ticket is what a request has been charged. It is a [weir.Ticket] that is settled by name, so
// release it when the request ends. It outlasts any reload.
//
// Its Decision can be shown to a client: it describes the limit that denied the request, or else the
// one with the least left, but never one that is hidden or in shadow mode.
type Ticket struct {
	*weir.Ticket
	// DeniedBy is the name of the limit that denied the request, hidden or not.
	DeniedBy string

	table  *table
	owners owners
}

// Acquire charges a request to every limit that it matches, or to none. It waits and bans as those
// limits say. A denial is not an error. The ticket is never nil, and is a denied one if there is an
// error: one that wraps [ErrAttributes], or the context's.
func (p *Policy) Acquire(ctx context.Context, attributes Attributes) (*Ticket, error) {
	ticket := new(Ticket) // this is inlined, so the ticket can be on the caller's stack
	return ticket, p.acquire(ctx, attributes, ticket)
}

func (p *Policy) acquire(ctx context.Context, attributes Attributes, ticket *Ticket) error {
	var v values
	var room [fewClaims]weir.Claim
	t := p.table.Load()
	t.read(&v, attributes)
	claims, err := t.claim(room[:0], &ticket.owners, &v)
	if err != nil {
		if p.isOutdated(t, err) {
			*ticket = Ticket{}
			return p.acquire(ctx, attributes, ticket)
		}
		ticket.Ticket = new(weir.Ticket)
		return err
	}
	ticket.Ticket, err = t.gate.Acquire(ctx, claims)
	switch ticket.table = t; {
	case len(claims) == 0:
	case ticket.Allowed && admit.IsOutdated(claims):
		p.options.report(ticket.Cancel())
		*ticket = Ticket{}
		return p.acquire(ctx, attributes, ticket)
	case ticket.Allowed:
		if limitOf(claims[ticket.Claim]).isSilent() {
			ticket.Decision = leastVisible(claims, ticket.Decisions())
		}
	case ticket.Reason == weir.ReasonNone:
		return in("policy", err)
	default:
		p.options.report(err)
		l := limitOf(claims[ticket.Claim])
		if ticket.DeniedBy = l.name; l.hidden {
			ticket.Decision = admit.Conceal(ticket.Decision)
		}
	}
	return nil
}

// leastVisible returns, of an allowed request's decisions that a client may see, the one with the least left.
func leastVisible(claims []weir.Claim, each []weir.Decision) weir.Decision {
	least, found := weir.Decision{Allowed: true}, false
	for i, d := range each {
		if !limitOf(claims[i]).isSilent() && (!found || d.Remaining < least.Remaining) {
			least, found = d, true
		}
	}
	return least
}

// Settle says what the request really cost. The name is that of a limit, or of an attribute that
// limits take their cost from, and all of those that the request was charged to are corrected. Each
// is settled once, as by [weir.Ticket.Settle].
func (t *Ticket) Settle(name string, cost int64) (err error) {
	if !t.Allowed {
		return nil
	}
	found := false
	for i := 0; t.owners.rates>>i != 0; i++ {
		if t.owners.rates>>i&1 != 0 && t.table.limits[t.owners.limits[i]].isSettledAs(name) {
			found = true
			if failure := t.Ticket.Settle(i, cost); failure != nil {
				err = errors.Join(err, failure)
			}
		}
	}
	if !found {
		return t.table.checkSettled(name)
	}
	return err
}

func (l *limit) isSettledAs(name string) bool {
	return name == l.name || name == l.costName && name != ""
}

// checkSettled returns an error if no request could be settled under that name.
func (t *table) checkSettled(name string) error {
	if slices.ContainsFunc(t.limits, func(l *limit) bool { return l.isSettledAs(name) }) {
		return nil
	}
	return fmt.Errorf("policy: there is nothing to settle as %.100q; give the name of a limit, or of an attribute that is a cost", name)
}
