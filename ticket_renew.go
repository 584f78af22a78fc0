package weir

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"
	"weak"

	"github.com/weir/weir/internal/callctx"
)

// This file renews the concurrency units of open tickets.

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
