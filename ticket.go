package weir

import (
	"context"
	"fmt"
	"math/bits"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/internal/callctx"
)

// A Ticket is what one request has been charged, for as long as that may change. Its methods
// are safe to repeat, to call together, and to call on a ticket that was denied. They go ahead
// even if the request's context has ended, and give a remote backend a second to answer.
//
// Until it is released a ticket renews its units of [Concurrency] rules, so their hold needs
// to cover only a crash. One that is dropped stops renewing once it is collected.
type Ticket struct {
	// Decision is that of the whole request, as [TakeAll] gives it.
	Decision

	ctx     endless
	renewal renewal

	mu     sync.Mutex // guards the rest, and is held while a backend is called
	claims []Claim
	each   []Decision
	open   claimSet // the claims that have been charged, and not settled or released
}

// A claimSet has a bit for each of a request's claims.
type claimSet uint64

func (s claimSet) has(i int) bool { return s>>i&1 != 0 }

// Acquire is [TakeAll], but returns a ticket for the charge. The ticket keeps the claims' keys.
// It is never nil, and is a denied one if there is an error.
func Acquire(ctx context.Context, claims ...Claim) (*Ticket, error) {
	t := newTicket(ctx, claims)
	d, err := TakeEach(ctx, t.each, claims...)
	t.begin(d)
	return t, err
}

// Await is [WaitAll], but returns a ticket as [Acquire] does.
func Await(ctx context.Context, claims ...Claim) (*Ticket, error) {
	t := newTicket(ctx, claims)
	d, err := WaitEach(ctx, t.each, claims...)
	t.begin(d)
	return t, err
}

// Hold returns the ticket for a call of [TakeEach] or [WaitEach] that returned d and set each.
// It is for callers that seldom need one, and want to spare the others the allocation.
func Hold(ctx context.Context, d Decision, each []Decision, claims ...Claim) *Ticket {
	t := newTicket(ctx, claims)
	copy(t.each, each)
	t.begin(d)
	return t
}

// newTicket returns a ticket that has its claims, and room for their decisions, in one allocation.
func newTicket(ctx context.Context, claims []Claim) *Ticket {
	var t *Ticket
	switch n := len(claims); {
	case n <= 1:
		r := new(ticketRoom[[1]Claim, [1]Decision])
		t = r.with(r.claims[:n], r.each[:n])
	case n <= 4:
		r := new(ticketRoom[[4]Claim, [4]Decision])
		t = r.with(r.claims[:n], r.each[:n])
	case n <= 6:
		r := new(ticketRoom[[6]Claim, [6]Decision])
		t = r.with(r.claims[:n], r.each[:n])
	case n <= 12:
		r := new(ticketRoom[[12]Claim, [12]Decision])
		t = r.with(r.claims[:n], r.each[:n])
	default:
		r, n := new(ticketRoom[[maxClaims]Claim, [maxClaims]Decision]), min(n, maxClaims)
		t = r.with(r.claims[:n], r.each[:n])
	}
	copy(t.claims, claims)
	t.ctx.Context = ctx
	return t
}

type ticketRoom[C [1]Claim | [4]Claim | [6]Claim | [12]Claim | [maxClaims]Claim, D [1]Decision | [4]Decision | [6]Decision | [12]Decision | [maxClaims]Decision] struct {
	ticket Ticket
	claims C
	each   D
}

func (r *ticketRoom[C, D]) with(claims []Claim, each []Decision) *Ticket {
	r.ticket.claims, r.ticket.each = claims, each
	return &r.ticket
}

// begin gives t its Decision, and starts renewing what needs it.
func (t *Ticket) begin(d Decision) {
	if t.Decision = d; !d.Allowed {
		return
	}
	for i := range t.each {
		if t.each[i].Allowed && t.each[i].Reason == ReasonNone { // or shadow mode let it through
			t.open |= 1 << i
		}
	}
	if t.places() != 0 {
		t.startRenewing()
	}
}

// places returns the open claims that hold units of a concurrency rule.
func (t *Ticket) places() (places claimSet) {
	for i := range t.each {
		if t.open.has(i) && t.each[i].Concurrent && t.claims[i].N > 0 {
			places |= 1 << i
		}
	}
	return places
}

// Decisions returns the Decision on each claim, as [TakeEach] sets them.
func (t *Ticket) Decisions() []Decision {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.each)
}

// Settle says that claim i really cost this much, and corrects it as [Limiter.Settle] does. It
// does nothing if the claim has been settled or given back already. A claim on a concurrency
// rule cannot be settled.
func (t *Ticket) Settle(i int, cost int64) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case !t.Allowed:
		return nil
	case i < 0 || i >= len(t.claims):
		return fmt.Errorf("weir: there is no claim %d among the ticket's %d; give an index from 0", i, len(t.claims))
	case cost < 0:
		return fmt.Errorf("weir: the cost is %d; give all that the claim should cost, not the difference", cost)
	case t.each[i].Concurrent:
		return fmt.Errorf("weir: claim %d is on a concurrency rule; release it, and do not settle it", i)
	}
	return t.close(1<<i, cost)
}

// Refund gives back every claim that has not been settled, but keeps the units of concurrency rules.
func (t *Ticket) Refund() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.close(^t.places(), 0)
}

// Release frees the units of concurrency rules. The other claims stay charged, and can still
// be settled.
func (t *Ticket) Release() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.close(t.places(), 0)
}

// Cancel gives back every claim that has not been settled, and releases.
func (t *Ticket) Cancel() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.close(t.open, 0)
}

// close corrects each open one of the claims to cost that much. A correction that fails may
// have been made, so only the backend can send it again. The caller holds t.mu.
func (t *Ticket) close(claims claimSet, cost int64) error {
	if claims &= t.open; claims == 0 {
		return nil
	}
	if t.open &^= claims; t.places() == 0 {
		t.stopRenewing()
	}
	if i := bits.TrailingZeros64(uint64(claims)); claims == 1<<i && settleDirectly(&t.claims[i], &t.each[i], cost-t.claims[i].N) {
		return nil
	}
	r := newRequest(&t.ctx)
	for i, c := range t.claims {
		if c.N = cost - c.N; claims.has(i) {
			r.addCorrection(c, &t.each[i], callctx.Timeout)
		}
	}
	return r.settle()
}

// settleDirectly corrects an allowed claim by delta units without a request, if it is on a
// Limiter that is at most observed.
func settleDirectly(c *Claim, taken *Decision, delta int64) bool {
	if l, ok := c.Backend.(*Limiter); ok {
		l.Settle(c.Key, *taken, delta)
		return true
	}
	w := wrapperOf(c.Backend)
	return w != nil && w.settleDirectly(c.Key, taken, delta)
}

// An endless is a context that has the values of the one in it, and never ends. Unlike that
// of context.WithoutCancel, it needs no allocation of its own.
type endless struct{ context.Context }

func (*endless) Deadline() (time.Time, bool) { return time.Time{}, false }
func (*endless) Done() <-chan struct{}       { return nil }
func (*endless) Err() error                  { return nil }
