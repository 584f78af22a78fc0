package weir

import (
	"math"
	"sync/atomic"
)

// This file is the hot path: a known key, rules whose state is words, and a
// verdict that is clear. Anything else is handed to the general path in
// decide.go, which gives the same answers. Nothing here allocates.
//
// A pass is safe at a time older than the state, which only makes a rule look
// fuller. A refusal is not, so it needs a time read after the state.

// quickRules is the most rules that the hot path takes.
const quickRules = 4

// Allow reports whether key may spend one unit now, and charges it if so.
func (l *Limiter) Allow(key string) bool { return l.take(key, 1, nil) }

// Take charges n units to key if every rule lets them pass, and otherwise
// nothing. A cost of 0 passes unless the key is blocked. One that is negative,
// or more than a rule can hold, is denied with a RetryAfter of [Never].
func (l *Limiter) Take(key string, n int64) (d Decision) {
	l.take(key, n, &d)
	return d
}

// take is Allow and Take. It fills in d, which is zero, unless d is nil.
// A single rule is written out, as each call would add a tenth to its cost.
func (l *Limiter) take(key string, n int64, d *Decision) bool {
	tag := l.tag(key)
	a := l.shard(tag).current.Load()
	at := a.find(tag)
	if uint64(n-1) >= a.layout.quickMost {
		return l.takeSlowly(tag, n, d)
	}
	if at < 0 { // a new key has room for any cost that got this far
		if at = a.insert(tag); at < 0 {
			return l.takeSlowly(tag, n, d)
		}
	}
	word := &a.words[at+firstWord]
	hook(pointLoad)
	old := word.Load()

	hook(pointClock)
	now, ok := int64(0), false
	if cal := l.clock.counter.calibration.Load(); cal != nil {
		now, ok = cal.convert(readCounter())
	}
	if !ok {
		now = l.clock.readSlowly().now
	}
	y := a.layout
	t := now - y.base
	if t >= y.span || now < a.floor || a.block != 0 && a.blockEnd(at) > now {
		return l.takeSlowly(tag, n, d)
	}

	g := &y.gates[0]
	mark := g.mark(t)
	level := g.level(old, mark, n)
	next, prev := mark+level|old&refusedBit, uint64(0)
	if g.sliding {
		hook(pointLoad)
		prev = a.words[at+firstWord+1].Load()
	}
	if level > g.depth || g.sliding && !g.slides(old, prev, mark, level) {
		if level > g.sure && old^refusedBit < payloadEnd && d == nil {
			return false
		}
		var v verdict
		if next, v = y.meters[0].step(old, prev, t, n); v != pass {
			// The general path records a key's first denial.
			return (v != refuse || old&refusedBit == 0 || !y.describeRefusal(d, old, prev, t, n)) && l.takeSlowly(tag, n, d)
		}
	}
	if len(y.meters) > 1 {
		return l.takeStacked(a, at, old, next, t, n, d)
	}
	if hook(pointCommit); !word.CompareAndSwap(old, next) {
		return l.takeSlowly(tag, n, d)
	}
	if d != nil {
		m := &y.meters[0]
		m.describePass(d, next, t, m.left(next, prev, t))
	}
	return true
}

// describeRefusal fills in d, unless nil, for a refusal by the first rule. It
// reports false if another rule might have a longer wait.
func (y *layout) describeRefusal(d *Decision, word, prev uint64, t, n int64) bool {
	if d == nil || len(y.meters) > 1 {
		return d == nil
	}
	m, s := &y.meters[0], state{word: payload(word), prev: payload(prev)}
	m.describe(d, s, t, 0)
	d.Reason, d.RetryAfter = ReasonLimited, until(m.fitsAt(s, t, n), t, 0)
	return true
}

// takeStacked goes on from a first rule that would pass from old to next.
func (l *Limiter) takeStacked(a *array, at int, old, next uint64, t, n int64, d *Decision) bool {
	y := a.layout
	words := [quickRules]struct{ old, next uint64 }{{old, next}}
	rules := min(len(y.meters), quickRules)
	for i := 1; i < rules; i++ {
		g := &y.gates[i]
		hook(pointLoad)
		old := a.word(at, g).Load()
		mark := g.mark(t)
		level := g.level(old, mark, n)
		words[i].old, words[i].next = old, mark+level|old&refusedBit
		if level > g.depth || g.sliding && !g.slides(old, a.prev(at, g), mark, level) {
			var v verdict
			if words[i].next, v = a.step(at, i, old, t, n); v != pass {
				return (d != nil || !l.stillRefuses(a, at, i, old, n)) && l.takeSlowly(a.words[at].Load(), n, d)
			}
		}
	}
	for i := range rules {
		if hook(pointCommit); !a.word(at, &y.gates[i]).CompareAndSwap(words[i].old, words[i].next) {
			if words[i].next = l.recharge(a, at, i, t, n); words[i].next == 0 {
				return l.takeSlowly(a.words[at].Load(), n, d)
			}
		}
	}
	if d != nil {
		best, least := 0, int64(math.MaxInt64)
		for i := range rules {
			if left := y.meters[i].left(words[i].next, a.prev(at, &y.gates[i]), t); left < least {
				best, least = i, left
			}
		}
		d.RuleIndex = uint8(best)
		y.meters[best].describePass(d, words[best].next, t, least)
	}
	return true
}

// stillRefuses reports whether rule i refuses a key that has been refused
// before, at a time read after its word.
func (l *Limiter) stillRefuses(a *array, at, i int, word uint64, n int64) bool {
	now := l.clock.read().now
	if !a.isQuick(at, now) || a.words[at+firstWord].Load()&refusedBit == 0 {
		return false
	}
	_, v := a.step(at, i, word, now-a.layout.base, n)
	return v == refuse
}

// recharge charges rule i, whose word has changed since it passed, and returns
// the new word. If it cannot, it undoes the rules before it and returns 0.
func (l *Limiter) recharge(a *array, at, i int, t, n int64) uint64 {
	y := a.layout
	for g := &y.gates[i]; ; {
		hook(pointLoad)
		old := a.word(at, g).Load()
		next, v := a.step(at, i, old, t, n)
		if v != pass {
			break
		}
		if a.swap(at, g.column, old, next) {
			return next
		}
	}
	if i > 0 {
		l.undo(a.words[at].Load(), y, 1<<i-1, n, y.base+t)
	}
	return 0
}

//go:noinline
func (l *Limiter) takeSlowly(tag uint64, n int64, d *Decision) bool {
	v := view{l: l, tag: tag}
	decision := v.decide(n, take)
	if d != nil {
		*d = decision
	}
	return decision.Allowed
}

// isQuick reports whether a slot can be decided at a Unix time as it stands.
func (a *array) isQuick(at int, now int64) bool {
	return now >= a.floor && now-a.layout.base < a.layout.span && (a.block == 0 || a.blockEnd(at) <= now)
}

func (a *array) word(at int, g *gate) *atomic.Uint64 { return &a.words[at+g.column] }

// prev returns a sliding window's second word, and 0 for any other rule.
func (a *array) prev(at int, g *gate) uint64 {
	if !g.sliding {
		return 0
	}
	hook(pointLoad)
	return a.words[at+g.column+1].Load()
}

func (a *array) step(at, i int, old uint64, t, n int64) (uint64, verdict) {
	return a.layout.meters[i].step(old, a.prev(at, &a.layout.gates[i]), t, n)
}
