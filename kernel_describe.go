package weir

import (
	"time"

	"github.com/weir/weir/internal/slots"
)

// This file writes the Decisions of calls that the kernel allows. They equal those of
// meter.describe, but take no division for the usual rules.

// left returns the whole units that a bucket's or window's next word leaves.
func (e entry) left(m *meter, next uint64) int64 {
	word, w := int64(next&^slots.Refused), &m.window
	if m.kind == kindBucket {
		return int64(m.check.perUnit.Into(uint64(m.bucket.depth + m.bucket.ticks(e.t) - word)))
	}
	left := m.capacity - w.count(word)
	if word&hasPrevBit == 0 {
		return left
	}
	return max(left-w.weigh(w.count(int64(e.second(&m.check))), w.number(word), e.t), 0)
}

// describe replaces d by the Decision on k's charges. Claim is k's position among those of its call.
func (k *target) describe(charges []charge, claim int, d *Decision) {
	*d = Decision{}
	d.Claim, d.RuleIndex = uint8(claim), k.rule
	k.plan.meters[k.rule].describePass(d, charges[k.rule].next, k.t, charges[k.rule].left)
}

// describeUncharged fills in d for a call that could make the charges, but does not. It reports
// false if the state has changed too much to tell.
func (k *target) describeUncharged(charges []charge, d *Decision) bool {
	m, c := &k.plan.meters[k.rule], &charges[k.rule]
	d.RuleIndex = k.rule
	if m.kind <= kindFixed {
		m.describePass(d, c.next-uint64(k.n)*m.check.unit, k.t, c.left+k.n)
		if d.Level = 0; d.Remaining == d.Limit {
			d.ResetAfter = 0
		}
		return true
	}
	var s state
	if m.kind == kindLog {
		if s.log = k.loadLog(m, k.logs); s.log == nil {
			return false
		}
	} else if s.word, s.prev = int64(c.old&^slots.Refused), int64(k.prev(m)); !m.window.isCurrent(s.word, s.prev, k.t) {
		return false
	}
	m.describe(d, s, k.t, 0)
	d.Allowed = true
	return d.Remaining >= k.n
}

// describePass fills in d for an allowed call, given the next word and the units left.
func (m *meter) describePass(d *Decision, next uint64, t, left int64) {
	d.Allowed, d.Rule, d.Limit, d.Remaining, d.UnixNano = true, m.rule.Name, m.capacity, left, m.base+t
	switch word := int64(next &^ slots.Refused); m.kind {
	case kindBucket:
		if d.Level = m.capacity - left; m.check.also != exactAlways {
			d.ResetAfter = m.check.untilDrained(uint64(word) - m.check.ticks(t))
		} else {
			d.ResetAfter = until(max(m.bucket.when(word), t), t, 0)
		}
	case kindFixed:
		d.ResetAfter = m.untilWindowEnds(word, t)
	case kindSliding:
		d.ResetAfter, d.Concurrent = m.untilWindowEnds(word, t)+time.Duration(m.window.period), m.window.concurrent
	case kindLog:
		d.ResetAfter = m.rule.Period
	}
}

// untilWindowEnds returns the wait from t until the end of a word's window.
func (m *meter) untilWindowEnds(word, t int64) time.Duration {
	return time.Duration(m.window.start(m.window.number(word)+1) - t)
}
