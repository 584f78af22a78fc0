package weir

import (
	"hash/maphash"
	"time"
)

// This file is the hot path: a key that has or can get a slot, rules whose state
// is words, and a verdict that is clear. Anything else is handed to the general
// path in decide.go, which gives the same answers. Nothing here allocates.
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

// TakeInto is [Limiter.Take] that overwrites *d, unless d is nil, and reports
// whether the call passed. It is for wrappers that hand the Decision on:
// copying one that has only just been written costs as much as half a call.
func (l *Limiter) TakeInto(d *Decision, key string, n int64) bool {
	if d != nil {
		*d = Decision{}
	}
	return l.take(key, n, d)
}

// take is Allow and Take. It fills in d, which is zero, unless d is nil.
// The tag, the clock and a single rule are written out, as each call would add
// a tenth to the cost.
func (l *Limiter) take(key string, n int64, d *Decision) bool {
	var tag uint64
	if size := len(key); isShort(size) {
		tag = scramble(l.hasher.short(firstWordOf(key), firstWordOf(key[size-8:]), &l.hasher.c[size-8]))
	} else {
		tag = max(maphash.String(l.hasher.seed, key), 1)
	}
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
		return l.takePair(a, at, old, next, t, n, d)
	}
	if hook(pointCommit); !word.CompareAndSwap(old, next) {
		return l.takeSlowly(tag, n, d)
	}
	if d == nil {
		return true
	}
	if m := &y.meters[0]; g.period == 0 && g.depth != 0 { // a bucket that its gate decides
		d.Allowed, d.Rule, d.Limit, d.UnixNano = true, m.rule.Name, m.capacity, now
		d.Remaining, d.ResetAfter = int64((g.depth-level)/g.unit), time.Duration((level+g.num-1)/g.num)
	} else {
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

func (a *array) word(at int, g *gate) *atomicWord { return &a.words[at+g.column] }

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
