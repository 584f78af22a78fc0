package weir

import (
	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/slots"
)

// A view is one call's picture of one key: its state under every rule, and a
// time read after that state. Every operation but those of quick.go opens a
// view, computes with the meters and stores by CAS, opening it again if that
// fails.
type view struct {
	l   *table
	tag uint64

	a  *array
	at int // the key's slot, or -1; the cells are then zero

	read    reading
	precise bool  // read by the runtime's clock, not the counter
	now     int64 // Unix time: read, raised to whatever the state has seen
	t       int64 // now, from the layout's base
	lag     int64 // now, less what the clock itself says

	block uint64 // the block word as loaded, or 0
	cells [maxRules]cell
}

func (v *view) meters() []meter { return v.a.rules().meters }

// open loads the key's state and then the time, finishing any move in the way.
func (v *view) open() {
	for {
		wasAbsent := v.a != nil && v.at < 0
		if v.a = v.l.arrayOf(v.tag); !v.load() {
			v.l.replace(v.l.shard(v.tag), v.a, unread)
			continue
		}
		switch {
		case v.precise:
			v.read = v.l.clock.precise()
		case !wasAbsent || v.at >= 0 || v.read.now < v.a.notBefore(): // else nothing is newer than the last reading
			v.read = v.l.clock.read()
		}
		y := v.a.rules()
		v.now, v.t = max(v.read.now, v.a.notBefore()), 0
		if y.covers(v.now) {
			v.t = v.now - y.base
			for i := range y.meters {
				v.t = max(v.t, y.meters[i].notBefore(v.cells[i].state()))
			}
			v.now = y.base + v.t
		} else if v.at >= 0 {
			v.l.replace(v.l.shard(v.tag), v.a, v.now)
			continue
		}
		v.lag = v.now - v.read.raw()
		return
	}
}

// load finds the key in v.a, and reports false if its state is frozen.
func (v *view) load() bool {
	a, meters := v.a, v.meters()
	v.at, v.block = a.Find(v.tag), 0
	if v.at < 0 {
		clear(v.cells[:len(meters)])
		return true
	}
	for i := range meters {
		hook.At(hook.Load)
		if v.cells[i].load(a, v.at, &meters[i]); v.cells[i].isFrozen() {
			return false
		}
	}
	if a.hasBlocks() {
		hook.At(hook.Load)
		v.block = a.loadBlock(v.at)
	}
	return v.block&slots.Frozen == 0
}

// fullUntil returns a Unix time after now if the key is new and cannot be
// stored before then.
func (v *view) fullUntil() int64 {
	if v.at >= 0 || !v.l.strict {
		return minTime
	}
	return v.a.fullUntil(v.now)
}

// claim gives the key a slot if it has none. If it cannot, it makes room and
// reports false, and the view must be opened again.
func (v *view) claim() bool {
	if v.at < 0 && v.a.rules().covers(v.now) {
		v.at = v.l.insert(v.a, v.tag, v.a.Home(v.tag))
	}
	if v.at < 0 {
		v.l.makeRoom(v.tag, v.a, v.now)
		return false
	}
	return true
}

// store replaces the state of rule i, and reports false if it had changed.
func (v *view) store(i int, next state) bool {
	a, m, c := v.a, &v.meters()[i], &v.cells[i]
	if m.kind == kindLog {
		a.Touch(v.at)
		hook.At(hook.LogAppend)
		if !a.log(v.at, m.column).CompareAndSwap(c.log, next.log) {
			return false
		}
		c.log = next.log
		return true
	}
	if prev := uint64(next.prev); prev != c.prev {
		// See window for the three steps. Only Move writes a previous count to
		// a word that is unused, and so has nothing to close.
		if m.window.count(slots.Payload(c.word)) > 0 {
			if !a.Swap(v.at, m.column, c.word, c.word|closedBit) {
				return false
			}
			c.word |= closedBit
		}
		if !a.Swap(v.at, m.column+1, c.prev, prev) {
			return false
		}
		c.prev = prev
	}
	word := max(uint64(next.word), slots.Touched) | c.word&slots.Refused
	if !a.Swap(v.at, m.column, c.word, word) {
		return false
	}
	c.word = word
	return true
}

// amend applies change once to the state of each of the given meters that is
// still in force, following it through moves. Index i is into was. It stops,
// reporting false, if the key is new and there is no room for it.
func (v *view) amend(was []meter, change func(i int, m *meter, s state) state) bool {
	for i := 0; i < len(was); {
		j := v.a.rules().index(&was[i])
		if j < 0 {
			i++
			continue
		}
		s := v.cells[j].state()
		switch next := change(i, &v.meters()[j], s); {
		case next == s:
			i++
		case v.fullUntil() > v.now:
			return false
		case v.claim() && v.store(j, next):
			i++
		default:
			v.open()
		}
	}
	return true
}

// An intent says how much a decision may write.
type intent uint8

const (
	peek  intent = iota // nothing
	check               // the record of a denial
	take                // that, or the charge
)

// decide is the general path of Allow, Take and Peek.
func (v *view) decide(n int64, want intent) Decision {
	for {
		v.open()
		d := v.judge(n, allRules)
		switch {
		case !d.Allowed && int64(d.RetryAfter) <= v.l.clock.slack && !v.precise:
			v.precise = true // the counter may trail by that much
		case !d.Allowed:
			if want == peek || v.recordDenial(d.Reason) {
				return d
			}
		case want != take || n == 0:
			return d
		case v.claim() && v.commit(n, allRules):
			return v.judge(0, allRules)
		}
	}
}

// recordDenial reports false if the view must be opened again first.
func (v *view) recordDenial(why Reason) bool {
	if why == ReasonFull {
		v.l.refusedFull.Add(1)
	}
	if why != ReasonLimited || v.a.MarkRefused(v.at) {
		return true
	}
	// With logs alone, open does not read the first word and may not see the move.
	v.l.replace(v.l.shard(v.tag), v.a, v.now)
	return false
}

// judge returns the verdict of some rules, at least one, on a cost of n, with
// Remaining and ResetAfter uncharged.
func (v *view) judge(n int64, rules ruleSet) (best Decision) {
	meters, first := v.meters(), true
	for i := range meters {
		if !rules.has(i) {
			continue
		}
		m, s := &meters[i], v.cells[i].state()
		d := Decision{RuleIndex: uint8(i)}
		m.describe(&d, s, v.t, v.lag)
		switch {
		case n < 0 || n > m.capacity:
			d.Reason, d.RetryAfter = ReasonImpossible, Never
		case n > d.Remaining:
			d.Reason, d.RetryAfter = ReasonLimited, until(m.fitsAt(s, v.t, n), v.t, v.lag)
		default:
			d.Allowed = true
		}
		if first || d.outranks(&best) {
			best, first = d, false
		}
	}
	best.UnixNano = v.now
	if best.Reason == ReasonImpossible {
		return best
	}
	why, end := ReasonBlocked, blockEnd(v.block)
	if v.at < 0 && n > 0 {
		why, end = ReasonFull, v.fullUntil()
	}
	if end > v.now {
		best.Allowed, best.Reason = false, why
		best.RetryAfter = max(best.RetryAfter, until(end, v.now, v.lag))
	}
	return best
}

// commit charges n units, which judge has allowed, to each of some rules in
// turn. If one no longer lets them pass it undoes the rest and reports false.
func (v *view) commit(n int64, rules ruleSet) bool {
	meters := v.meters()
	var done ruleSet
	for i := range meters {
		if !rules.has(i) {
			continue
		}
		m, c := &meters[i], &v.cells[i]
		for !v.store(i, m.charge(c.state(), v.t, n)) {
			if done == 0 {
				return false
			}
			// Going on is cheaper than undoing, if the same time still serves.
			hook.At(hook.Load)
			c.load(v.a, v.at, m)
			if s := c.state(); c.isFrozen() || m.notBefore(s) > v.t || n > m.capacity-m.used(s, v.t) {
				v.l.undo(v.tag, v.a.rules(), done, n, v.now)
				return false
			}
		}
		done |= 1 << i
	}
	return true
}

// undo takes back n units charged at a Unix time to some rules of a layout.
func (l *table) undo(tag uint64, y *layout, rules ruleSet, n, charged int64) {
	hook.At(hook.Undo)
	v := view{l: l, tag: tag}
	v.open()
	v.amend(y.meters, func(i int, m *meter, s state) state {
		if !rules.has(i) {
			return s
		}
		return m.undo(s, v.t, charged, n, &y.meters[i])
	})
	v.a.freed(v.at)
	l.onRefund(tag)
}
