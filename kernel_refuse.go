package weir

import (
	"time"

	"github.com/weir/weir/internal/slots"
	"github.com/weir/weir/internal/tsc"
)

// This file is how the kernel denies a call: only if the verdict would stand at a time that
// is later by all that the clock may trail.

// refuses reports whether k is surely denied, after prepare has stopped at position first. It
// then fills in d, unless that is nil, for the rule with the longest wait.
func (k *target) refuses(charges []charge, first int, d *Decision) (denied bool) {
	meters, charges := k.plan.meters[first:], charges[first:]
	if d == nil {
		charges = charges[:1]
	}
	// Only the first word was loaded before the time. A fixed window's and a log's say which
	// time they are for.
	stale := false
	for i := range meters {
		m := &meters[i]
		// Even a denial may have to move the key to a faster rate.
		if m.namesRate() && (!k.countsInRateOf(m) || slots.IsLink(k.load(&m.check))) {
			return false
		}
		if i < len(charges) {
			if i > 0 {
				charges[i].old = k.load(&m.check)
			}
			stale = stale || m.check.column > slots.First && m.kind != kindFixed
		}
	}
	if stale {
		if k.t = k.table.laterTime(k.entry); k.t >= k.rules.span {
			return false
		}
	}
	for i := range charges {
		v := k.judge(&meters[i], charges[i].old, first+i, d)
		if v == unsure {
			return false
		}
		denied = denied || v == refuse
	}
	return denied
}

// laterTime reads the clock again for e. The result may be beyond its rule set's span.
func (tb *table) laterTime(e entry) int64 { return max(e.t, tb.clock.read().now-e.rules.base) }

// judge returns the verdict of the rule at a position, given its word. If that is a refusal with
// a longer wait than d has, it describes it in d, unless d is nil.
func (k *target) judge(m *meter, word uint64, position int, d *Decision) verdict {
	switch {
	case m.kind == kindLog:
		return k.judgeLog(m, k.findLogs(), position, k.n, d)
	case m.kind == kindFixed:
		return m.judgeFixed(word, position, k.t, k.n, d)
	case m.kind == kindBucket && m.check.also != exactAlways:
		return m.judgeBucket(word, position, k.t, k.n, d)
	}
	prev := k.prev(m)
	_, v := m.step(word, prev, k.t, k.n)
	if v == refuse && d != nil {
		m.describeRefusal(d, position, state{word: int64(word &^ slots.Refused), prev: int64(prev)}, k.t, k.n)
	}
	return v
}

// judgeBucket is judge for a bucket whose fast check can count its ticks.
func (m *meter) judgeBucket(word uint64, position int, t, n int64, d *Decision) verdict {
	fc := &m.check
	level := fc.level(word, fc.ticks(t), n)
	switch {
	case level <= fc.depth:
		return pass
	case !fc.refusesAgain(word|slots.Refused, level):
		return unsure
	case d != nil && m.refuseIn(d, position, t, fc.untilDrained(level-fc.depth)):
		level -= uint64(n) * fc.unit
		d.Remaining, d.ResetAfter = int64(fc.perUnit.Into(fc.depth-min(level, fc.depth))), fc.untilDrained(level)
	}
	return refuse
}

func (m *meter) judgeFixed(word uint64, position int, t, n int64, d *Decision) verdict {
	if word &^= slots.Refused; word >= slots.PayloadEnd { // frozen or cleared
		return unsure
	}
	wait, left := m.untilWindowEnds(int64(word), t), m.capacity-m.window.count(int64(word))
	switch {
	case wait > time.Duration(m.window.period): // the word is for a later window
		return unsure
	case wait <= 0 || n <= left:
		return pass
	case wait <= tsc.MaxLag:
		return unsure
	case d != nil && m.refuseIn(d, position, t, wait):
		d.Remaining, d.ResetAfter = max(left, 0), wait
	}
	return refuse
}

func (e entry) judgeLog(m *meter, logs logRefs, position int, n int64, d *Decision) verdict {
	log, room := e.loadLog(m, logs), m.capacity-n
	if log == nil {
		return unsure
	}
	if log.After(m.expired(e.t+tsc.MaxLag)) <= room {
		if log.After(m.expired(e.t)) <= room {
			return pass
		}
		return unsure
	}
	if d != nil {
		m.describeRefusal(d, position, state{log: log}, e.t, n)
	}
	return refuse
}

// describeRefusal is refuseIn and the rest of the description, for any rule that refuses n units.
func (m *meter) describeRefusal(d *Decision, position int, s state, t, n int64) {
	if m.refuseIn(d, position, t, until(m.fitsAt(s, t, n), t, 0)) {
		m.describe(d, s, t, 0)
	}
}

// refuseIn begins to describe m's refusal in d, unless d has one with a wait that is as long.
func (m *meter) refuseIn(d *Decision, position int, t int64, wait time.Duration) bool {
	if wait <= d.RetryAfter {
		return false
	}
	d.Reason, d.RuleIndex, d.RetryAfter = ReasonLimited, uint8(position), wait
	d.Rule, d.Limit, d.UnixNano = m.rule.Name, m.capacity, m.base+t
	return true
}
