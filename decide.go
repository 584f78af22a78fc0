package weir

import "github.com/weir/weir/internal/hook"

// An intent says how much a decision may write.
type intent uint8

const (
	peek  intent = iota // nothing
	check               // the record of a denial
	take                // that, or the charge
)

// A ruleSet has a bit for each rule of a layout.
type ruleSet uint32

const allRules ruleSet = 1<<maxRules - 1

func (s ruleSet) has(i int) bool { return s>>i&1 != 0 }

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
	if why != ReasonLimited || v.a.markRefused(v.at) {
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
				v.l.undo(v.tag, v.a.layout, done, n, v.now)
				return false
			}
		}
		done |= 1 << i
	}
	return true
}

// undo takes back n units charged at a Unix time to some rules of a layout.
func (l *Limiter) undo(tag uint64, y *layout, rules ruleSet, n, charged int64) {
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
	l.refunded(tag)
}
