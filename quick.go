package weir

import "github.com/weir/weir/internal/hook"

// This file is the hot path: a key that has or can get a slot, rules whose state
// is words, and a verdict that is clear. Anything else is handed to the general
// path in decide.go, which gives the same answers. A known key allocates nothing.
//
// A pass is safe at a time older than the state, which only makes a rule look
// fuller. A refusal is not, so it needs a time read after the state.

// quickRules is the most rules that the hot path takes.
const quickRules = 4

// Allow reports whether key may spend one unit now, and charges it if so.
func (l *Limiter) Allow(key string) bool {
	tag, p := glance(l, key, l.hasher.UnlessShort(key))
	if p.y != nil && p.y.loneBucket { // takeAt, written out for the commonest rule
		g := &p.y.gates[0]
		mark := g.ticks(p.t)
		if level := g.level(p.old, mark, 1); level <= g.depth {
			hook.At(hook.Commit)
			if p.slot.word(firstWord).CompareAndSwap(p.old, mark+level|p.old&refusedBit) {
				return true
			}
			return l.takeSlowly(p.tag(), 1, nil)
		} else if g.refusesAgain(p.old, level) {
			return false
		}
	}
	return l.takeAt(tag, p, 1, nil)
}

// Take charges n units to key if every rule lets them pass, and otherwise
// nothing. A cost of 0 passes unless the key is blocked. One that is negative,
// or more than a rule can hold, is denied with a RetryAfter of [Never].
func (l *Limiter) Take(key string, n int64) (d Decision) {
	l.take(key, n, &d)
	return d
}

// TakeInto is [Limiter.Take] that overwrites *d, unless d is nil, and reports
// whether the call passed. It is for wrappers that hand the Decision on:
// copying one that has only just been written costs as much as half a call.
func (l *Limiter) TakeInto(d *Decision, key string, n int64) bool {
	if d != nil {
		*d = Decision{}
	}
	return l.take(key, n, d)
}

// take is Take, and fills in d, which is zero, unless d is nil.
func (l *Limiter) take(key string, n int64, d *Decision) bool {
	tag, p := glance(l, key, l.hasher.UnlessShort(key))
	return l.takeAt(tag, p, n, d)
}

// takeAt goes on from a glance. It hands each rare case over for good, since
// going on after a call would make the compiler keep its variables in memory.
func (l *Limiter) takeAt(tag uint64, p spot, n int64, d *Decision) bool {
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
	next := mark + level | p.old&refusedBit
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
	return p.slot.word(firstWord).CompareAndSwap(p.old, next) || l.takeSlowly(p.tag(), n, d)
}

func (l *Limiter) seekAndTake(tag uint64, missed spot, n int64, d *Decision) bool {
	if p := l.seek(tag, missed, n, true); p.y != nil {
		return l.takeAt(tag, p, n, d)
	}
	return l.takeSlowly(tag, n, d)
}

// takeExactly goes on from a first rule whose gate has stayed shut.
func (l *Limiter) takeExactly(p spot, n int64, d *Decision) bool {
	prev := p.prev(&p.y.gates[0])
	switch next, v := p.y.meters[0].step(p.old, prev, p.t, n); {
	case v == pass && len(p.y.meters) > 1:
		return l.takePair(p, next, n, d)
	case v == pass:
		return l.commitOne(p, next, n, d)
	case v == refuse && p.old&refusedBit != 0 && p.y.describeRefusal(d, p.old, prev, p.t, n):
		return false
	}
	return l.takeSlowly(p.tag(), n, d) // which records a key's first denial
}

// commitOne charges the only rule, which has passed.
func (l *Limiter) commitOne(p spot, next uint64, n int64, d *Decision) bool {
	if m := &p.y.meters[0]; d != nil {
		m.describePass(d, next, p.t, m.left(next, p.prev(&p.y.gates[0]), p.t))
	}
	hook.At(hook.Commit)
	return p.slot.word(firstWord).CompareAndSwap(p.old, next) || l.takeSlowly(p.tag(), n, d)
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

//go:noinline
func (l *Limiter) takeSlowly(tag uint64, n int64, d *Decision) bool {
	v := view{l: l, tag: tag}
	decision := v.decide(n, take)
	if d != nil {
		*d = decision
	}
	return decision.Allowed
}
