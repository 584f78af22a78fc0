package weir

// A quickCharge is one rule's part in a quick TakeAll, worked out before any is made.
type quickCharge struct {
	a           *array
	word        *atomicWord
	old, next   uint64
	t           int64
	left        int64 // whole units, once it is made
	at          int32
	claim, rule uint8
}

// takeQuickly is TakeEach for claims on limiters, with up to eight rules among
// them, that clearly pass. It fills in d, which is zero, only if it reports true.
func takeQuickly(d *Decision, each []Decision, claims []Claim) bool {
	var charges [8]quickCharge
	var count int
	var ticks uint64
	for claim := range claims {
		c := &claims[claim]
		l, _ := c.Backend.(*Limiter)
		if l == nil {
			return false
		}
		tag := l.tag(c.Key)
		a := l.shard(tag).current.Load()
		at, y := a.find(tag), a.layout
		if at < 0 || uint64(c.N-1) >= y.quickMost || count+len(y.meters) > len(charges) {
			return false
		}
		for i := range claim {
			if other, _ := claims[i].Backend.(*Limiter); other == l && claims[i].Key == c.Key {
				return false
			}
		}
		now, ok := int64(0), false
		if cal := l.clock.counter.calibration.Load(); cal != nil {
			if ticks == 0 {
				ticks = readCounter() // one reading serves every limiter
			}
			now, ok = cal.convert(ticks)
		}
		if hook(pointClock); !ok {
			now = l.clock.readSlowly().now
		}
		if !a.isQuick(at, now) {
			return false
		}
		for i, t := 0, now-y.base; i < len(y.meters); i++ {
			g, ch := &y.gates[i%quickRules], &charges[count]
			ch.a, ch.word, ch.t, ch.at, ch.claim, ch.rule = a, a.word(at, g), t, int32(at), uint8(claim), uint8(i)
			hook(pointLoad)
			old := ch.word.Load()
			mark := g.mark(t)
			level := g.level(old, mark, c.N)
			ch.old, ch.next = old, mark+level|old&refusedBit
			if level <= g.depth && !g.sliding {
				ch.left = int64((g.depth - level) / g.unit)
			} else if next, v := a.step(at, i, old, t, c.N); v == pass {
				ch.setNext(next)
			} else {
				return false
			}
			count++
		}
	}

	for i := range count {
		ch := &charges[i]
		if hook(pointCommit); !ch.word.CompareAndSwap(ch.old, ch.next) && !ch.retry(charges[:i], claims) {
			return false
		}
	}
	describeCharges(d, charges[:count])
	for first, end := 0, 1; first < count && int(charges[first].claim) < len(each); first, end = end, end+1 {
		for end < count && charges[end].rule > 0 {
			end++
		}
		each[charges[first].claim] = Decision{}
		describeCharges(&each[charges[first].claim], charges[first:end])
	}
	return true
}

func (ch *quickCharge) setNext(next uint64) {
	y := ch.a.layout
	ch.next, ch.left = next, y.meters[ch.rule].left(next, ch.a.prev(int(ch.at), &y.gates[ch.rule]), ch.t)
}

// retry makes a charge whose word has changed, or undoes those made before it.
func (ch *quickCharge) retry(made []quickCharge, claims []Claim) bool {
	limiter := func(c *quickCharge) *Limiter {
		l, _ := claims[c.claim].Backend.(*Limiter)
		return l
	}
	if next := limiter(ch).recharge(ch.a, int(ch.at), int(ch.rule), ch.t, claims[ch.claim].N); next != 0 {
		ch.setNext(next)
		return true
	}
	for i := range made {
		if c, y := &made[i], made[i].a.layout; c.rule == 0 && c.claim != ch.claim {
			limiter(c).undo(c.a.words[c.at].Load(), y, allRules, claims[c.claim].N, y.base+c.t)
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
		first, last = min(first, ch.a.layout.base+ch.t), max(last, ch.a.layout.base+ch.t)
	}
	best.a.layout.meters[best.rule].describePass(d, best.next, best.t, best.left)
	d.Claim, d.RuleIndex = best.claim, best.rule
	d.cover(first, last)
}
