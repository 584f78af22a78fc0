package policy

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/internal/admit"
)

// Replicas must agree on these times.
const (
	// ticketLife is how long a sealed ticket lasts unless it is renewed.
	ticketLife = 15 * time.Minute
	// lateMargin is how long after that a settlement that was held up may still be made.
	lateMargin = time.Minute
	// settledMemory is how long a settlement is remembered. The last minute is for clocks that differ.
	settledMemory = ticketLife + lateMargin + time.Minute
)

var (
	// ErrTicket is wrapped by the error for a sealed ticket that is not genuine or has expired.
	ErrTicket = errors.New("policy: invalid ticket")
	// ErrSettled is the error for renewing a ticket that has been settled.
	ErrSettled = errors.New("policy: the ticket has been settled; take another")
)

// An Issuer applies a policy for callers in other processes. In place of a [Ticket] they get a sealed
// one: text that they can neither read nor forge, and that any replica on the same Redis settles, once.
// It lasts 15 minutes unless it is renewed. An Issuer is safe for concurrent use.
type Issuer struct {
	policy   *Policy
	reporter httplimit.Reporter
	sealer   *sealer
	issued   atomic.Uint64 // the number of the last request that got a ticket

	settled ticketSet
	ledger  *ledger // nil in memory
	mover   mover
}

// IssuerConfig describes an [Issuer].
type IssuerConfig struct {
	// Key is a random secret of at least 16 bytes that all replicas have. It is required on Redis. In
	// memory it is not used, and tickets end with the process.
	Key []byte
	// Headers is the style of the quota's headers.
	Headers httplimit.HeaderStyle
}

// Validate returns the error that [Open] or [NewIssuer] would for c, apart from any about the key.
// A policy that has an Issuer refuses such a Config in a reload too.
func (IssuerConfig) Validate(c Config) error {
	t, err := compile(c)
	if err != nil {
		return err
	}
	return t.checkIssuable()
}

func (t *table) checkIssuable() error {
	return in("policy", t.forEachPart(func(p *part) error {
		if !p.concurrent || !p.limit.shares || t.store.Redis == "" {
			return nil
		}
		return errors.New("a share counts its requests in flight on each replica, but a ticket may be settled on another; " +
			"move the concurrency rule to a limit with no key, and give each client its own in one with a key")
	}))
}

// NewIssuer returns an Issuer for p. Close it before p. On Redis, p can have no share of a concurrency rule.
func NewIssuer(p *Policy, c IssuerConfig) (_ *Issuer, err error) {
	s := &Issuer{policy: p, reporter: httplimit.Reporter{Style: c.Headers}}
	if s.mover.local, err = weir.New(weir.Config{Rules: []weir.Rule{markRule}, Clock: p.options.Clock}); err != nil {
		return nil, err
	}
	if p.stores.redis == nil {
		s.sealer, err = newSealer(randomKey(), "")
		return s, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.table.Load().checkIssuable(); err != nil {
		return nil, err
	}
	if s.sealer, err = newSealer(c.Key, p.stores.prefixOf("")); err == nil {
		s.ledger, err = newLedger(s)
	}
	if err != nil {
		return nil, in("policy", err)
	}
	s.mover.shared, p.hasIssuer = s.ledger.marks, true
	return s, nil
}

// Close sends Redis the settlements that an outage has held up, and returns an error if it cannot.
func (s *Issuer) Close() error {
	if err := s.mover.local.Close(); s.ledger == nil {
		return err
	}
	return in("policy", s.ledger.close())
}

// An Answer is an [Issuer]'s decision on a request.
type Answer struct {
	Allowed bool
	// DeniedBy and RetryAfter are those of a [Ticket] that was denied.
	DeniedBy   string
	RetryAfter time.Duration
	// Ticket is the sealed ticket of a request that was allowed. If the request is still under
	// way after RenewAfter, renew it, or its concurrency units or the ticket itself may lapse.
	Ticket     string
	RenewAfter time.Duration
}

// Take decides a request as [Policy.Acquire] does, and adds the quota's headers to h. Nothing renews
// the request's concurrency units but [Issuer.Renew].
func (s *Issuer) Take(ctx context.Context, attributes Attributes, h http.Header) (Answer, error) {
	r := newReceipt()
	defer r.free()
	for {
		var v values
		var err error
		t := s.policy.table.Load()
		t.read(&v, attributes)
		r.plan = v[planIndex]
		if r.claims, err = t.claim(r.claims[:0], new(owners), &v); s.policy.isOutdated(t, err) {
			continue
		} else if err != nil {
			return Answer{}, err
		}
		if answer, err := s.take(ctx, t, r, h); !errors.Is(err, errStale) {
			return answer, err
		}
	}
}

// take charges the claims of a new receipt. It returns errStale if a reload has overtaken them.
func (s *Issuer) take(ctx context.Context, t *table, r *receipt, h http.Header) (Answer, error) {
	if size := r.textSize(); size > maxReceiptText {
		return Answer{}, fmt.Errorf("%w: the keys and names of the limits that they match come to %d bytes, and a ticket holds %d; shorten the values", ErrAttributes, size, maxReceiptText)
	}
	deciding := ctx
	if s.ledger != nil && t.gate.LongestWait(r.claims) == 0 {
		// If callers gave up sooner than a guard does, it would never notice that Redis has stalled.
		deciding = context.WithoutCancel(ctx)
	}
	var denial weir.Decision
	r.each = slices.Grow(r.each[:0], len(r.claims))[:len(r.claims)]
	switch verdict, err := t.gate.Admit(deciding, nil, r.claims, r.each, &denial); {
	case verdict == admit.Denied:
		s.policy.options.report(err)
		return s.refuse(r.claims[denial.Claim], denial, h), nil
	case verdict != admit.Allowed:
		return Answer{}, in("policy", err)
	case ctx.Err() != nil: // nobody would get the ticket
		return Answer{}, in("policy", errors.Join(ctx.Err(), admit.Hold(ctx, r.claims, r.each).Cancel()))
	case admit.IsOutdated(r.claims):
		s.policy.options.report(admit.Hold(ctx, r.claims, r.each).Cancel())
		return Answer{}, errStale
	}
	s.reporter.Announce(ctx, h, r.claims, r.each, isSilent)
	now := t.now()
	r.id, r.expires = ticketID{s.sealer.salt, s.issued.Add(1)}, now.Add(ticketLife)
	if slices.ContainsFunc(r.each, func(d weir.Decision) bool { return d.Fallback }) {
		r.outage = s.ledger.currentOutage()
	}
	for _, c := range r.claims {
		r.costNames = append(r.costNames, limitOf(c).costName)
	}
	return s.answer(r, now), nil
}

// refuse returns the answer to a request that was denied by one of its claims, and sets its headers.
func (s *Issuer) refuse(c weir.Claim, denial weir.Decision, h http.Header) Answer {
	shown := c.Backend
	if isSilent(c) {
		denial, shown = admit.Conceal(denial), nil
	}
	s.reporter.Headers(shown, denial, h.Set)
	return Answer{DeniedBy: limitOf(c).name, RetryAfter: denial.RetryAfter}
}

// answer returns the answer that has r as its ticket.
func (s *Issuer) answer(r *receipt, now time.Time) Answer {
	lasts := r.expires.Sub(now)
	for _, c := range r.claims {
		if isPlace(c) {
			lasts = min(lasts, holdOf(c))
		}
	}
	return Answer{Allowed: true, Ticket: s.sealer.seal(r), RenewAfter: lasts / 2}
}

// open sets r to the receipt in a ticket, with its claims on the limits as they are now.
func (s *Issuer) open(r *receipt, ticket string, now time.Time) error {
	data, err := s.sealer.open(ticket)
	if err == nil {
		err = s.policy.readReceipt(r, data)
	}
	if err == nil && !now.Before(r.expires) {
		return fmt.Errorf("%w: it has expired, and its charge stands; settle or renew a ticket within %v", ErrTicket, ticketLife)
	}
	return err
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
		if err := s.mover.renew(ctx, r, now); err != nil {
			return Answer{}, in("policy", err)
		}
	}
	return s.answer(r, now), nil
}

// Settle ends a ticket's request. It releases, and corrects the charges that costs names as [Ticket.Settle]
// does, with a limit's own name before that of its cost. It changes nothing if the request has been settled
// before, and then reports false if it can tell so yet.
//
// While Redis is down a replica settles the requests that it has admitted meanwhile. It cannot know if any
// other has been settled elsewhere, so it keeps that settlement, and makes it later if it is still the first.
func (s *Issuer) Settle(ctx context.Context, ticket string, costs map[string]int64) (first bool, err error) {
	r, now := newReceipt(), s.policy.now()
	defer r.free()
	if err := s.open(r, ticket, now); err != nil {
		return false, err
	}
	if err := r.setCosts(costs, s.policy.table.Load()); err != nil {
		return false, err
	}
	ctx = context.WithoutCancel(ctx)
	if s.ledger != nil {
		first, err = s.ledger.settle(ctx, r, now)
	} else if first = s.settled.add(r.id, now); first {
		s.mover.pin(ctx, r, now)
		err = weir.SettleEach(ctx, r.each, r.claims...)
	}
	return first, in("policy", err)
}

func (p *Policy) now() time.Time { return p.table.Load().now() }
