package weir

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/bits"
	"math/rand/v2"
	"slices"
	"sync"
	"time"
	"weak"

	"github.com/weir/weir/internal/callctx"
)

// A Ticket is what one request has been charged, for as long as that may change. Its methods
// are safe to repeat, to call together, and to call on a ticket that was denied. They go ahead
// even if the request's context has ended, and give a remote backend a second to answer.
//
// Until it is released a ticket renews its units of [Concurrency] rules, so their hold needs
// to cover only a crash. One that is dropped stops renewing once it is collected.
//
// It renews four times in each hold, and its units count twice for the instant of a renewal.
// They lapse if the backend cannot be reached for most of a hold, and the next renewal restores
// them, even beyond the limit. On Redis a ticket learns of a shorter hold only when it next
// renews, so shorten a hold by at most half while tickets are open.
type Ticket struct {
	// Decision is that of the whole request, as [TakeAll] gives it.
	Decision

	ctx     callctx.Endless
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

// The rest renews the concurrency units of open tickets.

const (
	// renewalsPerHold leaves time for two renewals in a row to fail.
	renewalsPerHold = 4
	// renewersPerLimiter spreads a limiter's tickets over that many locks.
	renewersPerLimiter = 16
)

// A renewer renews some tickets, on one timer. The tickets of a Limiter share its renewers. A
// ticket on a remote backend has one to itself, so that a slow call delays no other.
type renewer struct {
	clock *clock // that of its Limiter, or nil if it is one ticket's

	mu sync.Mutex // guards the rest, and the tickets' renewals
	// Most tickets are released before the timer is next due, and are only ever in the list
	// that starts at young. The others are then held weakly, which takes an allocation.
	young *Ticket
	old   map[weak.Pointer[Ticket]]struct{}
	every time.Duration // the timer's length, or 0 if it is not set
	stop  func() bool   // stops the timer

	_ [cacheLine]byte
}

// A renewal is a ticket's place in a renewer.
type renewal struct {
	by             *renewer // nil if there is nothing to renew; guarded by the ticket's lock
	previous, next *Ticket
	weakly         weak.Pointer[Ticket] // set once it is among the old
}

// renewer returns one of l's, and first makes them if there are none.
func (l *Limiter) renewer() *renewer {
	if l.renewers.Load() == nil {
		made := new([renewersPerLimiter]renewer)
		for i := range made {
			made[i].clock = &l.clock
		}
		l.renewers.CompareAndSwap(nil, made)
	}
	return &l.renewers.Load()[rand.N(renewersPerLimiter)]
}

// followHold has l's tickets renewed in time under a hold that may have become shorter.
func (l *Limiter) followHold() {
	if all := l.renewers.Load(); all != nil {
		for i := range all {
			all[i].mu.Lock()
			all[i].schedule(holdOf(l))
			all[i].mu.Unlock()
		}
	}
}

// holdOf returns that of b's concurrency rule.
func holdOf(b Backend) time.Duration {
	if l := limiterOf(b); l != nil {
		return l.ruleSet.Load().meters[0].rule.Period
	}
	if rules := b.Rules(); len(rules) > 0 {
		return rules[0].Period
	}
	return Never
}

// shortestHold returns that among t's places, and its Limiter if they are all local.
func (t *Ticket) shortestHold() (hold time.Duration, of *Limiter) {
	hold, places, local := Never, t.places(), true
	for i, c := range t.claims {
		if !places.has(i) {
			continue
		}
		l := limiterOf(c.Backend)
		if local = local && l != nil; holdOf(c.Backend) < hold {
			hold, of = holdOf(c.Backend), l
		}
	}
	if !local {
		return hold, nil
	}
	return hold, of
}

func (t *Ticket) startRenewing() {
	hold, l := t.shortestHold()
	var r *renewer
	if l != nil {
		r = l.renewer()
	} else {
		r = new(renewer)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if t.renewal = (renewal{by: r, next: r.young}); r.young != nil {
		r.young.renewal.previous = t
	}
	r.young = t
	r.schedule(hold)
}

// stopRenewing does nothing if t is not being renewed. The caller holds t.mu.
func (t *Ticket) stopRenewing() {
	r, place := t.renewal.by, &t.renewal
	if r == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case place.weakly != weak.Pointer[Ticket]{}:
		delete(r.old, place.weakly)
	case place.previous != nil:
		place.previous.renewal.next = place.next
	default:
		r.young = place.next
	}
	if place.next != nil {
		place.next.renewal.previous = place.previous
	}
	*place = renewal{}
	// A shared timer is left running, as the next ticket would only set it again.
	if r.clock == nil && r.every != 0 {
		r.every = 0
		r.stop()
	}
}

func (r *renewer) isEmpty() bool { return r.young == nil && len(r.old) == 0 }

// schedule makes sure that r's tickets are renewed in time for a hold. The caller holds r.mu.
func (r *renewer) schedule(hold time.Duration) {
	every := max(hold/renewalsPerHold, time.Millisecond)
	if r.isEmpty() || r.every != 0 && r.every <= every {
		return
	}
	if r.stop != nil {
		r.stop()
	}
	r.every = every
	r.stop = r.clock.afterFunc(every, r.renewAll)
}

// renewAll renews each of r's tickets, and forgets those that have been collected.
func (r *renewer) renewAll() {
	hold := Never
	for _, weakly := range r.age() {
		if t := weakly.Value(); t != nil {
			hold = min(hold, t.renew())
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.schedule(hold)
}

// age moves the young tickets among the old, and returns all that are left.
func (r *renewer) age() []weak.Pointer[Ticket] {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.every = 0
	old := map[weak.Pointer[Ticket]]struct{}{}
	for weakly := range r.old {
		if weakly.Value() != nil {
			old[weakly] = struct{}{}
		}
	}
	for r.young != nil {
		t := r.young
		r.young, t.renewal.previous, t.renewal.next, t.renewal.weakly = t.renewal.next, nil, nil, weak.Make(t)
		old[t.renewal.weakly] = struct{}{}
	}
	r.old = old
	return slices.Collect(maps.Keys(old))
}

// renew renews t's places, and returns their shortest hold. One that fails is tried again next time.
func (t *Ticket) renew() time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	places := t.places()
	if places == 0 {
		return Never
	}
	// A stopped timer keeps its context for a while. If that pointed into t, as t.ctx does, a
	// dropped ticket might never be collected.
	_ = renewSet(context.WithoutCancel(t.ctx.Context), places, t.each, t.claims)
	hold, _ := t.shortestHold()
	return hold
}

// RenewEach renews once, as a [Ticket] keeps doing, the units of [Concurrency] rules that a call of
// [TakeEach] or [WaitEach] has taken. It ignores the other claims. It changes each to match, so release the
// units with those decisions. It tries every claim, and returns their errors joined.
func RenewEach(ctx context.Context, each []Decision, claims ...Claim) error {
	if err := validateCorrections(each, claims); err != nil {
		return err
	}
	var places claimSet
	for i, c := range claims {
		if d := &each[i]; d.Allowed && d.Reason == ReasonNone && d.Concurrent && c.N > 0 {
			places |= 1 << i
		}
	}
	if places == 0 {
		return nil
	}
	return renewSet(ctx, places, each, claims)
}

// renewSet renews some of the claims, at least one, and gives their decisions the new time.
func renewSet(ctx context.Context, places claimSet, each []Decision, claims []Claim) (err error) {
	r := newRequest(ctx)
	defer r.free()
	for i, c := range claims {
		if places.has(i) {
			r.add(&Call{Op: OpRenew, Claim: c, Decision: each[i], Timeout: callctx.Timeout})
		}
	}
	r.run()
	calls := r.calls
	for i := range claims {
		if places.has(i) {
			each[i].UnixNano, err, calls = calls[0].Decision.UnixNano, errors.Join(err, calls[0].Err), calls[1:]
		}
	}
	return err
}

// renew is OpRenew. It takes the units again before it releases them, so that no other call
// can get them in between.
func (l *Limiter) renew(key string, taken *Decision, n int64) error {
	tx := l.txn(key)
	if tx.open(); !tx.rules.concurrent {
		return nil
	}
	m := &tx.meters[0]
	if charged, _, ok := m.find(taken); ok && tx.served && charged >= m.base+m.window.start(m.window.at(tx.t)) {
		return nil // they are in the current window already
	}
	if !tx.update(tx.meters, func(_ int, m *meter, s state) state { return m.charge(s, tx.spend(n)) }) {
		return ErrFull
	}
	old := *taken
	taken.UnixNano, taken.Spread = tx.now, 0
	tx.open()
	tx.settle(tx.meters, allRules, &old, -n)
	return nil
}
