package weir

import "math"

// This file is the hot path for several rules on one key. All are checked before
// any is charged, and a charge that cannot be completed is undone.

// takePair is takeStacked without the loops, if there are two rules and the
// second one's gate opens.
func (l *Limiter) takePair(a *array, at int, old, next uint64, t, n int64, d *Decision) bool {
	y := a.layout
	g := &y.gates[1]
	word := a.word(at, g)
	hook(pointLoad)
	old2 := word.Load()
	mark := g.mark(t)
	level := g.level(old2, mark, n)
	if len(y.meters) != 2 || level > g.depth || g.sliding && !g.slides(old2, a.prev(at, g), mark, level) {
		return l.takeStacked(a, at, old, next, t, n, d)
	}
	if hook(pointCommit); !a.words[at+firstWord].CompareAndSwap(old, next) {
		return l.takeSlowly(a.words[at].Load(), n, d)
	}
	next2 := mark + level | old2&refusedBit
	if hook(pointCommit); !word.CompareAndSwap(old2, next2) {
		if next2 = l.recharge(a, at, 1, t, n); next2 == 0 {
			return l.takeSlowly(a.words[at].Load(), n, d)
		}
	}
	if d != nil {
		m, left := &y.meters[0], y.meters[0].left(next, a.prev(at, &y.gates[0]), t)
		if left2 := y.meters[1].left(next2, a.prev(at, g), t); left2 < left {
			m, left, next, d.RuleIndex = &y.meters[1], left2, next2, 1
		}
		m.describePass(d, next, t, left)
	}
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
