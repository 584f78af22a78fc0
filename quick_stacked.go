package weir

import (
	"math"

	"github.com/weir/weir/internal/hook"
)

// This file is the hot path for several rules on one key. All are checked before
// any is charged, and a charge that cannot be completed is undone.

// takePair is takeStacked without the loops, if there are two rules and the
// second one's gate opens.
func (l *Limiter) takePair(p spot, next uint64, n int64, d *Decision) bool {
	y, t := p.y, p.t
	g := &y.gates[1]
	word := p.slot.word(g.column)
	hook.At(hook.Load)
	old2 := word.Load()
	mark := g.mark(t)
	level := g.level(old2, mark, n)
	if len(y.meters) != 2 || level > g.depth || g.sliding && !g.slides(old2, p.prev(g), mark, level) {
		return l.takeStacked(p, next, n, d)
	}
	if hook.At(hook.Commit); !p.slot.word(firstWord).CompareAndSwap(p.old, next) {
		return l.takeSlowly(p.tag(), n, d)
	}
	next2 := mark + level | old2&refusedBit
	if hook.At(hook.Commit); !word.CompareAndSwap(old2, next2) {
		if next2 = l.recharge(p, 1, n); next2 == 0 {
			return l.takeSlowly(p.tag(), n, d)
		}
	}
	if d != nil {
		m, left := &y.meters[0], y.meters[0].left(next, p.prev(&y.gates[0]), t)
		if left2 := y.meters[1].left(next2, p.prev(g), t); left2 < left {
			m, left, next, d.RuleIndex = &y.meters[1], left2, next2, 1
		}
		m.describePass(d, next, t, left)
	}
	return true
}

// takeStacked goes on from a first rule that would pass from old to next.
func (l *Limiter) takeStacked(p spot, next uint64, n int64, d *Decision) bool {
	y, t := p.y, p.t
	words := [quickRules]struct{ old, next uint64 }{{p.old, next}}
	rules := min(len(y.meters), quickRules)
	for i := 1; i < rules; i++ {
		g := &y.gates[i]
		hook.At(hook.Load)
		old := p.slot.word(g.column).Load()
		mark := g.mark(t)
		level := g.level(old, mark, n)
		words[i].old, words[i].next = old, mark+level|old&refusedBit
		if level > g.depth || g.sliding && !g.slides(old, p.prev(g), mark, level) {
			var v verdict
			if words[i].next, v = p.step(i, old, n); v != pass {
				return (d != nil || !l.stillRefuses(p, i, old, n)) && l.takeSlowly(p.tag(), n, d)
			}
		}
	}
	for i := range rules {
		if hook.At(hook.Commit); !p.slot.word(y.gates[i].column).CompareAndSwap(words[i].old, words[i].next) {
			if words[i].next = l.recharge(p, i, n); words[i].next == 0 {
				return l.takeSlowly(p.tag(), n, d)
			}
		}
	}
	if d != nil {
		best, least := 0, int64(math.MaxInt64)
		for i := range rules {
			if left := y.meters[i].left(words[i].next, p.prev(&y.gates[i]), t); left < least {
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
func (l *Limiter) stillRefuses(was spot, i int, word uint64, n int64) bool {
	p := l.seek(was.tag(), spot{}, n, false)
	if p.y == nil || p.slot.word(0) != was.slot.word(0) || p.old&refusedBit == 0 {
		return false
	}
	_, v := p.step(i, word, n)
	return v == refuse
}

// recharge charges rule i, whose word has changed since it passed, and returns
// the new word. If it cannot, it undoes the rules before it and returns 0.
func (l *Limiter) recharge(p spot, i int, n int64) uint64 {
	y := p.y
	for g := &y.gates[i]; ; {
		hook.At(hook.Load)
		old := p.slot.word(g.column).Load()
		next, v := p.step(i, old, n)
		if v != pass {
			break
		}
		if hook.At(hook.Commit); p.slot.word(g.column).CompareAndSwap(old, next) {
			return next
		}
	}
	if i > 0 {
		l.undo(p.tag(), y, 1<<i-1, n, y.base+p.t)
	}
	return 0
}
