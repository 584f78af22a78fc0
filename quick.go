package weir

// This file is the hot path: a known key, rules whose state is words, and a
// verdict that is clear. Anything else is handed to the general path in
// decide.go, which gives the same answers. Nothing here allocates.

// quickRules is the most rules that the hot path takes.
const quickRules = 4

type verdict uint8

const (
	unsure verdict = iota // ask the general path
	pass
	refuse // even by a clock that is its whole slack ahead
)

// Allow reports whether key may spend one unit now, and charges it if so.
func (l *Limiter) Allow(key string) bool {
	tag := l.tag(key)
	var p attempt
	switch l.prepare(&p, tag, 1) {
	case pass:
		if l.commit(&p, tag, 1) {
			return true
		}
	case refuse:
		return false
	}
	return l.takeSlowly(tag, 1).Allowed
}

// Take charges n units to key if every rule lets them pass, and otherwise
// nothing. A cost of 0 passes unless the key is blocked. One that is negative,
// or more than a rule can hold, is denied with a RetryAfter of [Never].
func (l *Limiter) Take(key string, n int64) (d Decision) {
	tag := l.tag(key)
	var p attempt
	if l.prepare(&p, tag, n) == pass && l.commit(&p, tag, n) {
		p.describe(&d)
		return d
	}
	return l.takeSlowly(tag, n)
}

func (l *Limiter) takeSlowly(tag uint64, n int64) Decision {
	v := view{l: l, tag: tag}
	return v.decide(n, take)
}

// An attempt is a charge that has been worked out but not yet made.
type attempt struct {
	a     *array
	at    int
	t     int64
	words [quickRules]struct{ old, prev, next uint64 }
}

func (l *Limiter) prepare(p *attempt, tag uint64, n int64) verdict {
	a := l.shard(tag).current.Load()
	at, y := a.find(tag), a.layout
	if at < 0 || !y.quick || uint64(n-1) >= uint64(y.most) {
		return unsure
	}
	meters := y.meters
	for i := range meters {
		hook(pointLoad)
		p.words[i].old = a.words[at+meters[i].column].Load()
		if meters[i].kind == kindSliding {
			hook(pointLoad)
			p.words[i].prev = a.words[at+meters[i].column+1].Load()
		}
	}
	now := l.clock.read().now
	if now < a.floor || now-y.base >= y.span || a.blockEnd(at) > now {
		return unsure
	}
	p.a, p.at, p.t = a, at, now-y.base
	for i := range meters {
		w := &p.words[i]
		var v verdict
		if w.next, v = meters[i].step(w.old, w.prev, p.t, n, l.clock.slack); v != pass {
			if p.words[0].old&refusedBit == 0 {
				return unsure // the first denial is recorded
			}
			return v
		}
	}
	return pass
}

// commit makes the charge, or reports false having made none.
func (l *Limiter) commit(p *attempt, tag uint64, n int64) bool {
	y := p.a.layout
	for i := range y.meters {
		m, w := &y.meters[i], &p.words[i]
		word := &p.a.words[p.at+m.column]
		for hook(pointCommit); !word.CompareAndSwap(w.old, w.next); hook(pointCommit) {
			var v verdict
			w.old = word.Load()
			if w.next, v = m.step(w.old, w.prev, p.t, n, 0); v != pass || i == 0 {
				if i > 0 {
					l.undo(tag, y, 1<<i-1, n, y.base+p.t)
				}
				return false
			}
		}
	}
	return true
}

// describe makes d the decision for an attempt that has been committed.
func (p *attempt) describe(d *Decision) {
	meters := p.a.layout.meters
	best, least := 0, int64(0)
	for i := 0; i < len(meters) && len(meters) > 1; i++ {
		if left := meters[i].capacity - meters[i].used(p.state(i), p.t); i == 0 || left < least {
			best, least = i, left
		}
	}
	d.Allowed, d.RuleIndex = true, uint8(best)
	meters[best].describe(d, p.state(best), p.t, 0)
}

func (p *attempt) state(i int) state {
	return state{word: int64(p.words[i].next &^ refusedBit), prev: int64(p.words[i].prev &^ frozenBit)}
}

// step returns a state word with n units, from 1 to the capacity, charged.
func (m *meter) step(old, prev uint64, t, n, slack int64) (uint64, verdict) {
	flag := old & refusedBit
	if old^flag >= payloadEnd { // frozen or vacant
		return 0, unsure
	}
	word := int64(old ^ flag)
	if m.kind == kindBucket {
		g := &m.bucket
		now := g.ticks(t)
		if next := max(word, now) + n*g.unit; next-now <= g.depth {
			return uint64(next) | flag, pass
		} else if next-now-g.depth > slack*maxTickRate {
			return 0, refuse
		}
		return 0, unsure
	}
	w := &m.window
	left := w.start(w.number(word)+1) - t
	if uint64(left-1) >= uint64(w.period) || word&closedBit != 0 {
		if m.kind == kindFixed && left <= 0 {
			return uint64(w.pack(w.at(t), n)) | flag, pass
		}
		return 0, unsure
	}
	room := w.limit - w.count(word) - n
	var previous int64
	if word&hasPrevBit != 0 {
		if w.number(int64(prev)) != w.number(word)-1 { // torn or frozen
			return 0, unsure
		}
		previous = w.count(int64(prev))
	}
	switch {
	case room >= previous || room >= 0 && w.fits(previous, left, room):
		return old + uint64(n)<<countShift, pass
	case left > slack && (room < 0 || !w.fits(previous, left-slack, room)):
		return 0, refuse
	}
	return 0, unsure
}

// takeQuickly is TakeEach for a few claims, all on limiters, that pass.
func takeQuickly(d *Decision, each []Decision, claims []Claim) bool {
	var parts [4]struct {
		l   *Limiter
		tag uint64
		attempt
	}
	if len(claims) > len(parts) {
		return false
	}
	for i := range claims {
		p := &parts[i]
		if p.l, _ = claims[i].Backend.(*Limiter); p.l == nil || !p.l.quick {
			return false
		}
		p.tag = p.l.tag(claims[i].Key)
		for j := range i {
			if parts[j].tag == p.tag {
				return false
			}
		}
		if p.l.prepare(&p.attempt, p.tag, claims[i].N) != pass {
			return false
		}
	}
	var all joint
	for i := range claims {
		if p := &parts[i]; !p.l.commit(&p.attempt, p.tag, claims[i].N) {
			for j, p := range parts[:i] {
				p.l.undo(p.tag, p.a.layout, allRules, claims[j].N, p.a.layout.base+p.t)
			}
			return false
		}
	}
	for i := range claims {
		var one Decision
		parts[i].describe(&one)
		all.add(i, &one, each)
	}
	*d = all.decision()
	return true
}
