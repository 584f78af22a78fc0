package weir

import (
	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slots"
)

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
		if l == nil || c.Leave != 0 {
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
		if ch := &charges[i]; ch.rules.windows != 0 && d.Spread > 0 && ch.rules.meters[ch.rule].isInDoubt(d) {
			return false
		}
	}
	for i := range charges {
		ch := &charges[i]
		if hook.At(hook.Commit); !ch.slot.Word(int(ch.column)).CompareAndSwap(ch.old, ch.next) {
			if !ch.retry(charges[:i], claims) {
				return false
			}
			describeCharges(d, charges)
		}
	}
	d.Level = 0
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
		d.Level = d.Limit - d.Remaining
	} else {
		m.describePass(d, best.next, best.t, best.left)
	}
	d.Claim, d.RuleIndex = best.claim, best.rule
	d.cover(first, last)
}
