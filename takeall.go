package weir

import (
	"context"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"

	"github.com/weir/weir/internal/claimlimit"
	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slots"
	"github.com/weir/weir/internal/typednil"
)

// A Claim is a cost of N units on one key of one backend.
type Claim struct {
	Backend Backend
	Key     string
	N       int64
}

const maxClaims = claimlimit.Max

// TakeAll charges every claim or none, such as a user's limit and the ceilings above
// it. Claims on the same backend and key are summed. It takes at most 64, and passes
// when there are none. On an error nothing stays charged, as far as the backends can
// still be reached.
//
// Claims on a [*Limiter] are checked before any is charged; with only those, TakeAll
// is lock-free. Redis limiters that share a client are charged in one call. Other
// backends are charged in order and refunded by Settle, so put the one that is most
// likely to refuse first.
//
// The Decision will settle any of the claims if all are on Limiters whose
// clocks agree. To settle others, use [TakeEach].
func TakeAll(ctx context.Context, claims ...Claim) (d Decision, err error) {
	if len(claims) > 1 && takeAllFast(&d, nil, claims) {
		return d, nil
	}
	return takeClaims(ctx, nil, claims)
}

// TakeEach is like [TakeAll], but also sets each[i] to the decision on claims[i],
// for every i that each has room for. If the call is denied, those say how each
// claim would have fared alone, and none of them is to be settled.
func TakeEach(ctx context.Context, each []Decision, claims ...Claim) (d Decision, err error) {
	if len(claims) > 1 && takeAllFast(&d, each, claims) {
		return d, nil
	}
	return takeClaims(ctx, each, claims)
}

// takeClaims is the general path of TakeEach.
func takeClaims(ctx context.Context, each []Decision, claims []Claim) (d Decision, err error) {
	if err := validateClaims(claims); err != nil {
		return Decision{}, err
	}
	switch {
	case len(claims) == 0:
		return Decision{Allowed: true}, nil
	case len(claims) == 1:
		if d, err = claims[0].Backend.TakeContext(ctx, claims[0].Key, claims[0].N); len(each) > 0 {
			each[0] = d
		}
		return d, err
	}
	return takeJointly(ctx, each, claims)
}

func validateClaims(claims []Claim) error {
	if len(claims) > maxClaims {
		return fmt.Errorf("weir: %d claims; one call takes at most %d", len(claims), maxClaims)
	}
	for i := range claims {
		if b := claims[i].Backend; b == nil || typednil.Is(reflect.ValueOf(b)) {
			return fmt.Errorf("weir: claims[%d] has a nil Backend; give it one, or leave the claim out", i)
		}
	}
	return nil
}

// A part is one claim's progress through takeJointly.
type part struct {
	Decision
	first        int      // index of the first claim on the same backend and key
	n            int64    // the sum of those claims' costs, kept on the first
	local        *Limiter // nil for other backends
	charged      []meter  // the rule set that a local charge was made under
	booked       int64    // the time of the key's last reservation before that charge
	asked, taken bool
}

// takeJointly charges two or more claims on any backends, or none of them.
func takeJointly(ctx context.Context, each []Decision, claims []Claim) (Decision, error) {
	parts := make([]part, 0, 8)
	for i, c := range claims {
		p := part{first: i, n: c.N}
		p.local, _ = c.Backend.(*Limiter)
		for j := range parts {
			if claims[j].Key == c.Key && sameBackend(claims[j].Backend, c.Backend) {
				p.first, parts[j].n = j, addCosts(parts[j].n, c.N)
				break
			}
		}
		parts = append(parts, p)
	}

	allowed, err := chargeParts(ctx, parts, claims)
	if !allowed {
		undoParts(ctx, parts, claims)
	}
	if err != nil {
		return Decision{}, err
	}
	var best joint
	for i := range parts {
		d := parts[parts[i].first].Decision
		best.add(i, &d, each)
	}
	return best.decision(), nil
}

// chargeParts checks the local parts, charges the others, and then charges the local
// ones. It reports whether all passed; if not, the caller must undo those taken.
func chargeParts(ctx context.Context, parts []part, claims []Claim) (allowed bool, err error) {
	allowed = true
	locally := func(want intent) {
		for i := range parts {
			if p := &parts[i]; p.first == i && p.local != nil && (allowed || want == check) {
				tx := p.local.txn(claims[i].Key)
				p.Decision = tx.decide(p.n, want)
				p.charged, p.booked, p.taken = tx.meters, tx.bookedUntil(), p.Allowed && want == take
				allowed = allowed && p.Allowed
			}
		}
	}
	locally(check)
	for i, c := range claims {
		p := &parts[i]
		if p.first != i || p.local != nil {
			continue
		}
		// After a denial the rest are still asked, to find the longest wait.
		if j, ok := c.Backend.(joiner); ok && !p.asked && j.Joins(c.Backend) {
			err = askJointly(ctx, j, parts, claims, allowed)
		} else if peeker, ok := c.Backend.(Peeker); ok && !p.asked && !allowed {
			p.Decision, err = peeker.PeekContext(ctx, c.Key, p.n)
		} else if !p.asked {
			p.Decision, err = c.Backend.TakeContext(ctx, c.Key, p.n)
			p.taken = err == nil && p.Allowed
		}
		if err != nil && allowed {
			return false, err
		} else if err != nil {
			p.Decision, err = Decision{Allowed: true}, nil // the denial stands without it
		}
		allowed = allowed && p.Allowed
	}
	locally(take)
	return allowed, nil
}

// undoParts refunds the parts that have been charged.
func undoParts(ctx context.Context, parts []part, claims []Claim) {
	for i := range parts {
		switch p, c := &parts[i], &claims[i]; {
		case !p.taken || p.n == 0:
		case p.local != nil:
			p.local.undoAfter(p.booked, p.local.tag(c.Key), p.charged, allRules, p.n, p.UnixNano)
		default:
			giveBack(ctx, c.Backend, c.Key, p.Decision, p.n)
		}
	}
}

// addCosts sums without overflow, and without hiding a negative cost.
func addCosts(a, b int64) int64 {
	if a < 0 || b < 0 {
		return -1
	}
	return a + min(b, math.MaxInt64-a)
}

// A joint combines the decisions on several claims into one.
type joint struct {
	best        Decision
	first, last int64 // Unix times
}

func (j *joint) add(i int, d *Decision, each []Decision) {
	d.Claim = uint8(i)
	if i < len(each) {
		each[i] = *d
	}
	if i == 0 {
		j.best, j.first, j.last = *d, d.UnixNano, d.UnixNano
		return
	}
	if d.outranks(&j.best) {
		j.best = *d
	}
	j.first, j.last = min(j.first, d.UnixNano), max(j.last, d.UnixNano)
}

func (j *joint) decision() Decision {
	if j.best.Allowed {
		j.best.cover(j.first, j.last)
	}
	return j.best
}

// WaitAll sleeps until [TakeAll] would pass, and charges the claims. It fails
// as [Limiter.Wait] does, with a [*WaitError], or with a backend's error.
//
// A single claim on a [Waiter] joins its queue, and so does a claim that has to wait
// for a [Concurrency] rule. Otherwise the claims are tried again after each RetryAfter,
// so callers are served in no particular order, and a leaky bucket acts as a token
// bucket. No claim stays charged while another is waited for.
func WaitAll(ctx context.Context, claims ...Claim) (Decision, error) {
	return WaitEach(ctx, nil, claims...)
}

// WaitEach is like [WaitAll], but also sets each as [TakeEach] does.
func WaitEach(ctx context.Context, each []Decision, claims ...Claim) (d Decision, err error) {
	if err := validateClaims(claims); err != nil {
		return Decision{}, err
	}
	if len(claims) == 1 {
		if waiter, ok := claims[0].Backend.(Waiter); ok {
			if d, err = waiter.WaitContext(ctx, claims[0].Key, claims[0].N); len(each) > 0 {
				each[0] = d
			}
			return d, err
		}
	}
	for queue := slices.IndexFunc(claims, Claim.hasQueueForUnits); ; {
		if err := ctx.Err(); err != nil {
			return waitFailed(d, err)
		}
		if queue >= 0 {
			d, err = takeInTurn(ctx, each, claims, queue)
		} else {
			d, err = TakeEach(ctx, each, claims...)
		}
		if err != nil || d.Allowed {
			return d, err
		}
		denied := min(int(d.Claim), len(claims)-1)
		b := claims[denied].Backend
		if err := checkWaitable(ctx, d); err != nil {
			return waitFailed(d, err)
		}
		// Two claims that reach one count by different backends could otherwise take
		// turns without end.
		if _, ok := b.(Waiter); ok && d.Concurrent && (queue < 0 || claims[queue].Key != claims[denied].Key || !sameTable(claims[queue].Backend, b)) {
			queue = denied
			continue
		}
		queue = -1
		sleepUntilRetry(ctx, b, d)
	}
}

// hasQueueForUnits reports whether others already wait for the units of a concurrency
// rule that c asks for.
func (c Claim) hasQueueForUnits() bool {
	l := limiterOf(c.Backend)
	if _, ok := c.Backend.(Waiter); !ok || l == nil {
		return false
	}
	return l.ruleSet.Load().concurrent && l.queues.find(l.tag(c.Key)) != nil
}

// takeInTurn is TakeEach, except that it first waits for claims[i], which is on a
// Waiter. It releases that claim again unless all pass.
func takeInTurn(ctx context.Context, each []Decision, claims []Claim, i int) (Decision, error) {
	c, n := claims[i], int64(0)
	paid := &prepaid{Backend: c.Backend}
	claims = slices.Clone(claims)
	for j := range claims {
		if claims[j].Key == c.Key && sameBackend(claims[j].Backend, c.Backend) {
			claims[j].Backend, n = paid, addCosts(n, claims[j].N)
		}
	}
	waiter, _ := c.Backend.(Waiter)
	var err error
	if paid.taken, err = waiter.WaitContext(ctx, c.Key, n); err != nil {
		if failed := new(*WaitError); errors.As(err, failed) {
			(*failed).Decision.Claim = uint8(i)
		}
		if paid.taken.Claim = uint8(i); i < len(each) {
			each[i] = paid.taken
		}
		return paid.taken, err
	}
	d, err := TakeEach(ctx, each, claims...)
	if err != nil || !d.Allowed {
		giveBack(ctx, c.Backend, c.Key, paid.taken, n)
	}
	return d, err
}

// maxFastCharges is the most rules, over all claims, that takeAllFast handles.
const maxFastCharges = 8

// A fastCharge is the charge to one rule in takeAllFast, computed before any is
// made. The entry's old field holds that rule's word.
type fastCharge struct {
	entry
	next        uint64
	left        int64 // whole units left after the charge
	column      int32
	claim, rule uint8
}

// takeAllFast is the fast path of TakeEach, for claims on Limiters that clearly
// pass. If it reports false, nothing stays charged, d is of no use, and the claims
// must take the general path.
func takeAllFast(d *Decision, each []Decision, claims []Claim) bool {
	var room [maxFastCharges]fastCharge
	count, sharing := 0, false
	for claim := range claims {
		c := &claims[claim]
		l, _ := c.Backend.(*Limiter)
		if l == nil {
			return false
		}
		e := lookup(l.table, c.Key)
		if e.rules == nil {
			e = l.lookupInShard(e, c.N, false)
		}
		if e.rules == nil || !e.rules.isFast(c.N) || count+len(e.rules.meters) > len(room) {
			return false
		}
		// Duplicate claims are summed by the general path. If a rebuild hides one from
		// this test, the first of them is frozen and cannot be charged.
		for i := range count {
			if room[i%maxFastCharges].slot.Word(0) == e.slot.Word(0) {
				return false
			}
			sharing = sharing || room[i%maxFastCharges].rules == e.rules
		}
		ch := &room[count%maxFastCharges]
		ch.entry, ch.claim = e, uint8(claim)
		fc := &e.rules.checks[0]
		mark := fc.ticks(e.t)
		if level := fc.level(e.old, mark, c.N); e.rules.loneBucket && level <= fc.depth {
			ch.column, ch.next, ch.left = slots.First, mark+level|e.old&slots.Refused, int64(fc.perUnit.Into(fc.depth-level))
			count++
		} else if count += len(e.rules.meters); !prepareCharges(room[count-len(e.rules.meters):count], c.N) {
			return false
		}
	}

	charges := room[:count]
	if sharing && !shareTimes(charges, claims) {
		return false
	}
	describeCharges(d, charges) // before the swaps, as in takeFast
	for i := range charges {
		ch := &charges[i]
		if hook.At(hook.Commit); !ch.slot.Word(int(ch.column)).CompareAndSwap(ch.old, ch.next) {
			if !ch.retry(charges[:i], claims) {
				return false
			}
			describeCharges(d, charges)
		}
	}
	for claim := range min(len(claims), len(each)) {
		rules := len(charges[0].rules.meters)
		each[claim] = Decision{}
		describeCharges(&each[claim], charges[:rules])
		charges = charges[rules:]
	}
	return true
}

// prepareCharges computes a charge for each rule of one claim, from the entry and
// claim in charges[0], and reports whether all pass.
func prepareCharges(charges []fastCharge, n int64) bool {
	e, claim := charges[0].entry, charges[0].claim
	for i := range charges {
		fc, ch := &e.rules.checks[i%maxFastRules], &charges[i]
		if i > 0 {
			hook.At(hook.Load)
			e.old = e.slot.Word(fc.column).Load()
		}
		ch.entry, ch.column, ch.claim, ch.rule = e, int32(fc.column), claim, uint8(i)
		mark := fc.mark(e.t)
		if level := fc.level(e.old, mark, n); level <= fc.depth && !fc.sliding {
			ch.next, ch.left = mark+level|e.old&slots.Refused, int64(fc.perUnit.Into(fc.depth-level))
		} else if next, v := e.step(i, e.old, n); v == pass {
			ch.setNext(next)
		} else {
			return false
		}
	}
	return true
}

// shareTimes recomputes the claims on each limiter at the latest of their times, so
// that a refund can tell which window they were charged to. It reports whether all
// still pass.
func shareTimes(charges []fastCharge, claims []Claim) bool {
	for first := 0; first < len(charges); first += len(charges[first].rules.meters) {
		ch := &charges[first]
		prepared := ch.t
		for i := range charges {
			if charges[i].rules == ch.rules {
				ch.t = max(ch.t, charges[i].t)
			}
		}
		if ch.t != prepared && !prepareCharges(charges[first:first+len(ch.rules.meters)], claims[ch.claim].N) {
			return false
		}
	}
	return true
}

func (ch *fastCharge) setNext(next uint64) {
	ch.next, ch.left = next, ch.rules.meters[ch.rule].left(next, ch.prev(&ch.rules.checks[ch.rule]), ch.t)
}

// retry makes a charge whose word has changed. If it cannot, it undoes the charges
// already made and reports false.
func (ch *fastCharge) retry(made []fastCharge, claims []Claim) bool {
	limiter := func(c *fastCharge) *Limiter {
		l, _ := claims[c.claim].Backend.(*Limiter)
		return l
	}
	if next := limiter(ch).recharge(ch.entry, int(ch.rule), claims[ch.claim].N); next != 0 {
		ch.setNext(next)
		return true
	}
	for i := range made {
		if c := &made[i]; c.rule == 0 && c.claim != ch.claim {
			limiter(c).undo(c.tag(), c.rules.meters, allRules, claims[c.claim].N, c.rules.base+c.t)
		}
	}
	return false
}

// describeCharges fills in d with the decision for a call that makes all the
// charges.
func describeCharges(d *Decision, charges []fastCharge) {
	best := &charges[0]
	first, last := int64(maxTime), int64(minTime)
	for i := range charges {
		ch := &charges[i]
		if ch.left < best.left {
			best = ch
		}
		first, last = min(first, ch.rules.base+ch.t), max(last, ch.rules.base+ch.t)
	}
	if m, fc := &best.rules.meters[best.rule], &best.rules.checks[best.rule%maxFastRules]; fc.isBucket() {
		fc.describePass(d, m, best.next&^slots.Refused-fc.ticks(best.t), best.t)
	} else {
		m.describePass(d, best.next, best.t, best.left)
	}
	d.Claim, d.RuleIndex = best.claim, best.rule
	d.cover(first, last)
}
