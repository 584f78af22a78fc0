package weir

import (
	"math"

	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slots"
)

// This file is the hot path: a key that has or can get a slot, rules whose state
// is words, and a verdict that is clear. Anything else is handed to the general
// path in decide.go, which gives the same answers. A known key allocates nothing.
//
// A pass is safe at a time older than the state, which only makes a rule look
// fuller. A refusal is not, so it needs a time read after the state.

// take is Take, and fills in d, which is zero, unless d is nil.
func (l *table) take(key string, n int64, d *Decision) bool {
	tag, p := glance(l, key, l.hasher.UnlessShort(key))
	return l.takeAt(tag, p, n, d)
}

// takeAt goes on from a glance. It hands each rare case over for good, since
// going on after a call would make the compiler keep its variables in memory.
func (l *table) takeAt(tag uint64, p spot, n int64, d *Decision) bool {
	y := p.y
	if y == nil {
		return l.seekAndTake(tag, p, n, d)
	}
	if !y.isQuick(n) {
		return l.takeSlowly(tag, n, d)
	}
	g := &y.gates[0]
	mark := g.mark(p.t)
	level := g.level(p.old, mark, n)
	if level > g.depth {
		if d == nil && g.refusesAgain(p.old, level) {
			return false
		}
		return l.takeExactly(p, n, d)
	}
	if g.sliding && !g.slides(p.old, p.prev(g), mark, level) {
		return l.takeExactly(p, n, d)
	}
	next := mark + level | p.old&slots.Refused
	switch {
	case len(y.meters) > 1:
		return l.takePair(p, next, n, d)
	case d == nil:
	case y.loneBucket:
		// Written after the swap, d would still be on its way to the cache
		// when the caller copies it.
		g.describePass(d, &y.meters[0], level, p.t)
	default:
		return l.commitOne(p, next, n, d)
	}
	hook.At(hook.Commit)
	return p.slot.Word(slots.First).CompareAndSwap(p.old, next) || l.takeSlowly(p.tag(), n, d)
}

func (l *table) seekAndTake(tag uint64, missed spot, n int64, d *Decision) bool {
	if p := l.seek(tag, missed, n, true); p.y != nil {
		return l.takeAt(tag, p, n, d)
	}
	return l.takeSlowly(tag, n, d)
}

// takeExactly goes on from a first rule whose gate has stayed shut.
func (l *table) takeExactly(p spot, n int64, d *Decision) bool {
	prev := p.prev(&p.y.gates[0])
	switch next, v := p.y.meters[0].step(p.old, prev, p.t, n); {
	case v == pass && len(p.y.meters) > 1:
		return l.takePair(p, next, n, d)
	case v == pass:
		return l.commitOne(p, next, n, d)
	case v == refuse && p.old&slots.Refused != 0 && p.y.describeRefusal(d, p.old, prev, p.t, n):
		return false
	}
	return l.takeSlowly(p.tag(), n, d) // which records a key's first denial
}

// commitOne charges the only rule, which has passed.
func (l *table) commitOne(p spot, next uint64, n int64, d *Decision) bool {
	if m := &p.y.meters[0]; d != nil {
		m.describePass(d, next, p.t, m.left(next, p.prev(&p.y.gates[0]), p.t))
	}
	hook.At(hook.Commit)
	return p.slot.Word(slots.First).CompareAndSwap(p.old, next) || l.takeSlowly(p.tag(), n, d)
}

// describeRefusal fills in d, unless nil, for a refusal by the first rule. It
// reports false if another rule might have a longer wait.
func (y *layout) describeRefusal(d *Decision, word, prev uint64, t, n int64) bool {
	if d == nil || len(y.meters) > 1 {
		return d == nil
	}
	m, s := &y.meters[0], state{word: slots.Payload(word), prev: slots.Payload(prev)}
	m.describe(d, s, t, 0)
	d.Reason, d.RetryAfter = ReasonLimited, until(m.fitsAt(s, t, n), t, 0)
	return true
}

//go:noinline
func (l *table) takeSlowly(tag uint64, n int64, d *Decision) bool {
	v := view{l: l, tag: tag}
	decision := v.decide(n, take)
	if d != nil {
		*d = decision
	}
	return decision.Allowed
}

// This file is the hot path for several rules on one key. All are checked before
// any is charged, and a charge that cannot be completed is undone.

// takePair is takeStacked without the loops, if there are two rules and the
// second one's gate opens.
func (l *table) takePair(p spot, next uint64, n int64, d *Decision) bool {
	y, t := p.y, p.t
	g := &y.gates[1]
	word := p.slot.Word(g.column)
	hook.At(hook.Load)
	old2 := word.Load()
	mark := g.mark(t)
	level := g.level(old2, mark, n)
	if len(y.meters) != 2 || level > g.depth || g.sliding && !g.slides(old2, p.prev(g), mark, level) {
		return l.takeStacked(p, next, n, d)
	}
	if hook.At(hook.Commit); !p.slot.Word(slots.First).CompareAndSwap(p.old, next) {
		return l.takeSlowly(p.tag(), n, d)
	}
	next2 := mark + level | old2&slots.Refused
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
func (l *table) takeStacked(p spot, next uint64, n int64, d *Decision) bool {
	y, t := p.y, p.t
	words := [quickRules]struct{ old, next uint64 }{{p.old, next}}
	rules := min(len(y.meters), quickRules)
	for i := 1; i < rules; i++ {
		g := &y.gates[i]
		hook.At(hook.Load)
		old := p.slot.Word(g.column).Load()
		mark := g.mark(t)
		level := g.level(old, mark, n)
		words[i].old, words[i].next = old, mark+level|old&slots.Refused
		if level > g.depth || g.sliding && !g.slides(old, p.prev(g), mark, level) {
			var v verdict
			if words[i].next, v = p.step(i, old, n); v != pass {
				return (d != nil || !l.stillRefuses(p, i, old, n)) && l.takeSlowly(p.tag(), n, d)
			}
		}
	}
	for i := range rules {
		if hook.At(hook.Commit); !p.slot.Word(y.gates[i].column).CompareAndSwap(words[i].old, words[i].next) {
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
func (l *table) stillRefuses(was spot, i int, word uint64, n int64) bool {
	p := l.seek(was.tag(), spot{}, n, false)
	if p.y == nil || p.slot.Word(0) != was.slot.Word(0) || p.old&slots.Refused == 0 {
		return false
	}
	_, v := p.step(i, word, n)
	return v == refuse
}

// recharge charges rule i, whose word has changed since it passed, and returns
// the new word. If it cannot, it undoes the rules before it and returns 0.
func (l *table) recharge(p spot, i int, n int64) uint64 {
	y := p.y
	for g := &y.gates[i]; ; {
		hook.At(hook.Load)
		old := p.slot.Word(g.column).Load()
		next, v := p.step(i, old, n)
		if v != pass {
			break
		}
		if hook.At(hook.Commit); p.slot.Word(g.column).CompareAndSwap(old, next) {
			return next
		}
	}
	if i > 0 {
		l.undo(p.tag(), y, 1<<i-1, n, y.base+p.t)
	}
	return 0
}
