package weir

import (
	"context"
	"errors"
	"fmt"
	"math/bits"

	"github.com/weir/weir/internal/slots"
)

// This file charges several claims, all or none. Those on Limiters that clearly pass are decided here,
// by the kernel. Any others become a request, which takes them through their wrappers to their stores.

// A Claim is a cost of N units on one key of one backend.
type Claim struct {
	Backend Backend
	Key     string
	N       int64
	// Leave makes the claim pass only if every rule would have this much left. That gives
	// priorities: work that can wait leaves part of a bucket for work that cannot, and still
	// gets the whole rate when it is alone. N + Leave must be at most the capacity. Under a
	// window, what is left unused at its end is lost. A claim with Leave joins no queue, so
	// such claims that wait are served in no particular order.
	Leave int64
}

const maxClaims = 64

// ErrInvalidClaims is wrapped by the error for claims that no backend was asked about, since
// they are too many or one is malformed. It is a mistake in the program, not an outage.
var ErrInvalidClaims = errors.New("weir: invalid claims")

// TakeAll charges every claim or none, such as a user's limit and the ceilings above
// it. Claims on the same backend and key are summed. It takes at most 64, and passes
// when there are none. On an error nothing stays charged, as far as the backends can
// still be reached.
//
// What matters is the store beneath a claim's wrappers. Claims on a [*Limiter] are checked
// before any is charged; with only those, TakeAll is lock-free. Redis limiters that share a
// client are charged in one call. Other backends are charged in order and refunded by
// Settle, so put the one that is most likely to refuse first.
//
// Claims on one key under different plans are not summed. They are charged in turn, and
// undone if one does not fit.
//
// The Decision will settle any of the claims if all are on Limiters whose
// clocks agree. To hold a charge on any backends, use [Acquire].
func TakeAll(ctx context.Context, claims ...Claim) (Decision, error) {
	return TakeEach(ctx, nil, claims...)
}

// TakeEach is like [TakeAll], but also sets each[i] to the decision on claims[i],
// for every i that each has room for. If the call is denied, those say how each
// claim would have fared alone, and none of them is to be settled.
func TakeEach(ctx context.Context, each []Decision, claims ...Claim) (d Decision, err error) {
	alone := len(claims) == 1 && claims[0].Leave == 0
	if len(claims) == 1 && !alone && takeLeaving(&claims[0], &d) {
		if len(each) > 0 {
			each[0] = d
		}
		return d, nil
	}
	if len(claims) > 0 && !alone && takeAllFast(&d, each, claims) {
		return d, nil
	}
	if err := validateClaims(claims); err != nil {
		clear(each[:min(len(each), len(claims))]) // which may have passes that were never charged
		return Decision{}, err
	}
	if alone {
		if d, err = claims[0].Backend.TakeContext(ctx, claims[0].Key, claims[0].N); len(each) > 0 {
			each[0] = d
		}
		return d, err
	}
	return takeClaims(ctx, each, claims, new(attempt))
}

// takeClaims makes one request for valid claims.
func takeClaims(ctx context.Context, each []Decision, claims []Claim, try *attempt) (Decision, error) {
	if len(claims) == 0 {
		return Decision{Allowed: true}, nil
	}
	r := newRequest(ctx)
	r.attempt = *try
	for _, c := range claims {
		r.add(&Call{Op: OpTake, Claim: c, Paced: try.waiting})
	}
	if try.queues {
		r.calls[try.denial.Claim].Op = OpWait
	}
	r.run()
	d, err := r.outcome(each)
	try.invited = r.calls[d.Claim].Queues
	r.free()
	return d, err
}

func validateClaims(claims []Claim) error {
	if len(claims) > maxClaims {
		return fmt.Errorf("%w: %d claims; one call takes at most %d", ErrInvalidClaims, len(claims), maxClaims)
	}
	for i, c := range claims {
		if l, local := c.Backend.(*Limiter); c.Backend == nil || local && l == nil {
			return fmt.Errorf("%w: claims[%d] has a nil Backend; give it one, or leave the claim out", ErrInvalidClaims, i)
		}
		if c.Leave < 0 {
			return fmt.Errorf("%w: claims[%d] has a Leave of %d; use 0 or more", ErrInvalidClaims, i, c.Leave)
		}
	}
	return nil
}

// The rest gives the claims to the kernel. It reads the time-stamp counter once, and in large tables it
// begins to load every slot before it waits for any. It only ever allows, so the time may be older
// than the state.

// Most requests have few claims, and nearly all no more than some. It takes time to clear the room
// for more.
const (
	fewClaims  = 4
	someClaims = 12
)

// takeAllFast charges claims on Limiters that clearly pass. If it reports false, nothing stays
// charged, d and each are of no use, and the claims must take the general path.
func takeAllFast(d *Decision, each []Decision, claims []Claim) bool {
	if len(claims) > fewClaims {
		return takeSome(d, each, claims)
	}
	var targets [fewClaims]target
	var room [2 * fewClaims]charge
	ok, fits := takeTargets(d, each, claims, targets[:len(claims)], room[:])
	return ok || !fits && takeSome(d, each, claims)
}

//go:noinline
func takeSome(d *Decision, each []Decision, claims []Claim) bool {
	if len(claims) > someClaims {
		return len(claims) <= maxClaims && takeMany(d, each, claims)
	}
	var targets [someClaims]target
	var room [2 * someClaims]charge
	ok, fits := takeTargets(d, each, claims, targets[:len(claims)], room[:])
	return ok || !fits && takeMany(d, each, claims)
}

//go:noinline
func takeMany(d *Decision, each []Decision, claims []Claim) bool {
	var targets [maxClaims]target
	var room [2 * maxClaims]charge
	ok, _ := takeTargets(d, each, claims, targets[:len(claims)], room[:])
	return ok
}

// takeTargets is takeAllFast, given a target for each claim. It also reports whether their charges
// fit the room. It does all that it can in one loop, as a loop for each step takes a tenth longer.
func takeTargets(d *Decision, each []Decision, claims []Claim, targets []target, room []charge) (ok, fits bool) {
	var ticks uint64
	used, best, bestAt, least, prefetched := 0, 0, 0, int64(never), false
	// These are the earliest and the latest of the claims' times, and the least time to a window's edge.
	first, last, margin := int64(maxTime), int64(minTime), int64(never)
	for i := range targets {
		k, c := &targets[i], &claims[i]
		l, _ := c.Backend.(*Limiter)
		if l == nil {
			k.wrapper = wrapperOf(c.Backend)
			if l = k.wrapper.observed(); l == nil {
				return false, true
			}
		}
		if !prefetched && l.large.Load() {
			prefetchClaims(claims[i:])
			prefetched = true
		}
		p, e := l.plan.Load(), lookupAt(l.table, &c.Key, &ticks)
		if e.rules == nil {
			e = l.lookupInShard(e, 0, peek)
		}
		if p = e.rules.planFor(p); p == nil || !p.isFastCost(c.N) {
			return false, true
		}
		for j := range i {
			if targets[j].table != l.table {
				continue
			}
			if e.t, ok = targets[j].shareTime(e); !ok {
				return false, true
			}
		}
		if used += len(p.meters); used > len(room) {
			return false, false
		}
		k.aim(l.table, p, e, c.N)
		k.retry = c.Leave == 0
		own := room[used-len(p.meters) : used]
		if k.prepare(own) < len(own) || uint64(c.Leave) > uint64(own[k.rule].left) {
			return false, true
		}
		first, last = min(first, k.unixNano()), max(last, k.unixNano())
		for windows := e.rules.windows; windows != 0; windows &= windows - 1 {
			rule := bits.TrailingZeros32(uint32(windows))
			margin = min(margin, p.meters[rule].margin(own[rule].next, e.t))
		}
		if left := own[k.rule].left; left < least {
			best, least, bestAt = i, left, used-len(own)
		}
		if i < len(each) {
			k.describe(own, i, &each[i])
		}
	}
	charges := room[:used]
	if margin/4 < last-first && isInDoubt(targets, charges, first, last) {
		return false, true
	}
	done := swapAll(charges)
	if done < used && !commit(targets, charges, done) {
		return false, true
	}
	if done < used {
		describeClaims(d, each, targets, charges)
	} else {
		targets[best].describe(charges[bestAt:], best, d)
	}
	if len(targets) > 1 {
		d.Level = 0
		d.cover(first, last)
	}
	for i := range targets {
		if k := &targets[i]; k.wrapper != nil {
			k.wrapper.observer.Passed(k.plan.meters[k.rule].rule.Name, k.rule)
		}
	}
	return true, true
}

// shareTime returns k's time for e, a later claim on the same table, so that a refund can tell which
// window both were charged to. It reports false if the general path is needed, as it is to sum
// claims on one key.
func (k *target) shareTime(e entry) (t int64, ok bool) {
	tag := e.tag()
	if e.rules != k.rules || tag == k.tag() {
		return k.t, false
	}
	// The time must not be from before e's array was built.
	return k.t, e.t == k.t || k.unixNano() >= k.table.arrayOf(tag).notBefore(e.rules)
}

// margin returns how far time t is from the nearer edge of a word's window. A log has none to spare.
func (m *meter) margin(word uint64, t int64) int64 {
	since := t - m.window.start(m.window.number(int64(word&^slots.Refused)))
	return min(since, m.window.period-since)
}

// describeClaims sets each for the claims that it has room for, and d for the tightest.
func describeClaims(d *Decision, each []Decision, targets []target, charges []charge) {
	best, itsCharges := 0, charges
	for i := range targets {
		k := &targets[i]
		if charges[k.rule].left < itsCharges[targets[best].rule].left {
			best, itsCharges = i, charges
		}
		if i < len(each) {
			k.describe(charges, i, &each[i])
		}
		charges = charges[len(k.plan.meters):]
	}
	targets[best].describe(itsCharges, best, d)
}

// prefetchClaims begins to load the slots of those claims that are on large tables.
func prefetchClaims(claims []Claim) {
	for i := range claims {
		l, _ := claims[i].Backend.(*Limiter)
		if l == nil {
			l = wrapperOf(claims[i].Backend).observed()
		}
		if l == nil || !l.large.Load() {
			continue
		}
		if dir := l.ruleSet.Load().directory; dir != nil {
			dir.Prefetch(l.tag(claims[i].Key))
		}
	}
}

// isInDoubt reports whether a refund might not be able to tell which window some rule was charged
// to. The targets' Unix times are from first to last, and the refund goes by any one of them. There
// is no doubt if every rule's margin is four times that span.
func isInDoubt(targets []target, charges []charge, first, last int64) bool {
	tolerance := toleranceOf(spreadFrom(first, first, last))
	for i := range targets {
		k := &targets[i]
		for rule := 0; k.rules.windows>>rule != 0; rule++ {
			m := &k.plan.meters[rule]
			if m.kind == kindBucket || m.kind == kindLog {
				continue
			}
			from, to := first-tolerance-m.base, last+tolerance-m.base
			if !m.window.covers(int64(charges[rule].next&^slots.Refused), from, to) && 2*tolerance < m.window.period/4 {
				return true
			}
		}
		charges = charges[len(k.plan.meters):]
	}
	return false
}
