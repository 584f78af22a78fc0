package weir

import "github.com/weir/weir/internal/hook"

// quickCharges is the most rules, among all its claims, of a quick TakeAll.
const quickCharges = 8

// A quickCharge is one rule's part in a quick TakeAll, worked out before any is
// made. The spot's old is that rule's word.
type quickCharge struct {
	spot
	next        uint64
	left        int64 // whole units, once it is made
	column      int32
	claim, rule uint8
}

// takeQuickly is TakeEach for claims on limiters that clearly pass. It reports
// false if they must take the general path, and d is then of no use.
func takeQuickly(d *Decision, each []Decision, claims []Claim) bool {
	var room [quickCharges]quickCharge
	count, sharing := 0, false
	for claim := range claims {
		c := &claims[claim]
		l, _ := c.Backend.(*Limiter)
		if l == nil {
			return false
		}
		tag, p := glance(l, c.Key, l.hasher.UnlessShort(c.Key))
		if p.y == nil {
			p = l.seek(tag, p, c.N, false)
		}
		if p.y == nil || !p.y.isQuick(c.N) || count+len(p.y.meters) > len(room) {
			return false
		}
		// Duplicate claims are summed by the general path. If a move hides one
		// from this test, the first of them is frozen and cannot be charged.
		for i := range count {
			if room[i%quickCharges].slot.word(0) == p.slot.word(0) {
				return false
			}
			sharing = sharing || room[i%quickCharges].y == p.y
		}
		ch := &room[count%quickCharges]
		ch.spot, ch.claim = p, uint8(claim)
		g := &p.y.gates[0]
		mark := g.ticks(p.t)
		if level := g.level(p.old, mark, c.N); p.y.loneBucket && level <= g.depth {
			ch.column, ch.next, ch.left = firstWord, mark+level|p.old&refusedBit, int64(g.perUnit.Into(g.depth-level))
			count++
		} else if count += len(p.y.meters); !planCharges(room[count-len(p.y.meters):count], c.N) {
			return false
		}
	}

	charges := room[:count]
	if sharing && !shareTimes(charges, claims) {
		return false
	}
	describeCharges(d, charges) // before the swaps, as in takeAt
	for i := range charges {
		ch := &charges[i]
		if hook.At(hook.Commit); !ch.slot.word(int(ch.column)).CompareAndSwap(ch.old, ch.next) {
			if !ch.retry(charges[:i], claims) {
				return false
			}
			describeCharges(d, charges)
		}
	}
	for claim := range min(len(claims), len(each)) {
		rules := len(charges[0].y.meters)
		each[claim] = Decision{}
		describeCharges(&each[claim], charges[:rules])
		charges = charges[rules:]
	}
	return true
}

// planCharges works out a charge for each rule of the first one's spot and claim,
// and reports whether all pass.
func planCharges(charges []quickCharge, n int64) bool {
	p, claim := charges[0].spot, charges[0].claim
	for i := range charges {
		g, ch := &p.y.gates[i%quickRules], &charges[i]
		if i > 0 {
			hook.At(hook.Load)
			p.old = p.slot.word(g.column).Load()
		}
		ch.spot, ch.column, ch.claim, ch.rule = p, int32(g.column), claim, uint8(i)
		mark := g.mark(p.t)
		if level := g.level(p.old, mark, n); level <= g.depth && !g.sliding {
			ch.next, ch.left = mark+level|p.old&refusedBit, int64(g.perUnit.Into(g.depth-level))
		} else if next, v := p.step(i, p.old, n); v == pass {
			ch.setNext(next)
		} else {
			return false
		}
	}
	return true
}

// shareTimes plans claims on one limiter again at the latest of their times, so
// that a refund can tell which window they were charged to. It reports whether
// all still pass.
func shareTimes(charges []quickCharge, claims []Claim) bool {
	for first := 0; first < len(charges); first += len(charges[first].y.meters) {
		ch := &charges[first]
		planned := ch.t
		for i := range charges {
			if charges[i].y == ch.y {
				ch.t = max(ch.t, charges[i].t)
			}
		}
		if ch.t != planned && !planCharges(charges[first:first+len(ch.y.meters)], claims[ch.claim].N) {
			return false
		}
	}
	return true
}

func (ch *quickCharge) setNext(next uint64) {
	ch.next, ch.left = next, ch.y.meters[ch.rule].left(next, ch.prev(&ch.y.gates[ch.rule]), ch.t)
}

// retry makes a charge whose word has changed, or undoes those made before it.
func (ch *quickCharge) retry(made []quickCharge, claims []Claim) bool {
	limiter := func(c *quickCharge) *Limiter {
		l, _ := claims[c.claim].Backend.(*Limiter)
		return l
	}
	if next := limiter(ch).recharge(ch.spot, int(ch.rule), claims[ch.claim].N); next != 0 {
		ch.setNext(next)
		return true
	}
	for i := range made {
		if c := &made[i]; c.rule == 0 && c.claim != ch.claim {
			limiter(c).undo(c.tag(), c.y, allRules, claims[c.claim].N, c.y.base+c.t)
		}
	}
	return false
}

// describeCharges makes d, which is zero, the decision for charges all made.
func describeCharges(d *Decision, charges []quickCharge) {
	best := &charges[0]
	first, last := int64(maxTime), int64(minTime)
	for i := range charges {
		ch := &charges[i]
		if ch.left < best.left {
			best = ch
		}
		first, last = min(first, ch.y.base+ch.t), max(last, ch.y.base+ch.t)
	}
	if m, g := &best.y.meters[best.rule], &best.y.gates[best.rule%quickRules]; g.isBucket() {
		g.describePass(d, m, best.next&^refusedBit-g.ticks(best.t), best.t)
	} else {
		m.describePass(d, best.next, best.t, best.left)
	}
	d.Claim, d.RuleIndex = best.claim, best.rule
	d.cover(first, last)
}
