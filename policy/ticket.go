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
	rates  uint64 // a bit for each claim that is not on a concurrency rule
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
			return p.acquire(ctx, attributes, ticket)
		}
		ticket.Ticket = new(weir.Ticket)
		return err
	}
	each := make([]weir.Decision, fewClaims)
	if len(claims) > fewClaims {
		each = make([]weir.Decision, len(claims))
	}
	each, ticket.table = each[:len(claims)], t
	var denial weir.Decision
	switch verdict, err := t.gate.Admit(ctx, nil, claims, each, &denial); verdict {
	case admit.Allowed:
		ticket.Ticket = weir.Hold(ctx, weir.Decision{Allowed: true}, each, claims...)
		ticket.describe(each)
	case admit.Denied:
		p.options.report(err)
		l := ticket.limitOf(int(denial.Claim))
		if ticket.DeniedBy = l.name; l.hidden {
			denial = admit.Conceal(denial)
		}
		ticket.Ticket = weir.Hold(ctx, denial, each, claims...)
	default:
		ticket.Ticket = new(weir.Ticket)
		return in("policy", err)
	}
	return nil
}

func (t *Ticket) limitOf(claim int) *limit { return t.table.limits[t.owners[claim]] }

// describe gives an allowed ticket the Decision with the least left that a client may see.
func (t *Ticket) describe(each []weir.Decision) {
	var least *weir.Decision
	for i := range each {
		d := &each[i]
		if !d.Concurrent {
			t.rates |= 1 << i
		}
		if !t.limitOf(i).isSilent() && (least == nil || d.Remaining < least.Remaining) {
			least = d
		}
	}
	if least != nil {
		t.Decision = *least
	}
}

// Settle says what the request really cost. The name is that of a limit, or of an attribute that
// limits take their cost from, and all of those that the request was charged to are corrected. Each
// is settled once, as by [weir.Ticket.Settle].
func (t *Ticket) Settle(name string, cost int64) (err error) {
	if !t.Allowed {
		return nil
	}
	found := false
	for i := 0; t.rates>>i != 0; i++ {
		if t.rates>>i&1 != 0 && t.limitOf(i).isSettledAs(name) {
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
