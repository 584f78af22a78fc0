package weir

import (
	"math"
	"time"

	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/slots"
	"github.com/weir/weir/internal/tsc"
)

// A fastCheck is the test that buckets and windows have in common, in a form small
// enough to inline. Both kinds of state word count up from a mark that depends on
// the time: the current tick for a bucket, and for a window its number with a count
// of 0. A cost passes if it leaves the word at most depth above that mark.
//
// When the fast check accepts a cost it is right, except that a sliding window must
// also pass slides. It can reject wrongly, so meter.step confirms each rejection,
// unless refusesAgain shows that it is beyond doubt.
type fastCheck struct {
	// For a bucket, the mark is t×num + phase. For a window, it is t + phase divided
	// by period, rounded down, times oneWindow.
	num, phase uint64
	oneWindow  uint64 // window number 1 as a word; 0 for a bucket
	period     arith.Divisor

	// unit is what one unit adds to a word, and depth the highest level that passes.
	unit, depth uint64
	// surelyRefused is the level above which a bucket refuses even if the true time is
	// tsc.MaxLag later than the reading.
	surelyRefused    uint64
	perUnit, perNano arith.Divisor // divide by unit and by num
	column           int
	sliding          bool
}

func newFastCheck(m *meter) fastCheck {
	fc := fastCheck{column: m.column, surelyRefused: math.MaxUint64}
	switch b, w := &m.bucket, &m.window; {
	case m.kind != kindBucket:
		fc.num, fc.phase, fc.period, fc.oneWindow = 1, uint64(w.offset), arith.NewDivisor(w.period), uint64(w.pack(1, 0))
		fc.unit, fc.depth = uint64(w.pack(0, 1)), uint64(w.pack(0, w.limit)|closedBit|hasPrevBit)
		fc.sliding = m.kind == kindSliding
	case b.den == 1:
		fc.num, fc.phase = uint64(b.num), firstTick
		fc.unit, fc.depth, fc.surelyRefused = uint64(b.unit), uint64(b.depth), uint64(b.depth+b.gained(tsc.MaxLag))
	default:
		fc.unit = 1 // depth is 0, so every cost is rejected: the ticks need 128 bits
	}
	fc.perUnit, fc.perNano = arith.NewDivisor(int64(fc.unit)), arith.NewDivisor(max(int64(fc.num), 1))
	return fc
}

// ticks returns a bucket's mark at time t.
func (fc *fastCheck) ticks(t int64) uint64 { return uint64(t)*fc.num + fc.phase }

// mark returns the word from which a bucket's or window's level counts at time t.
func (fc *fastCheck) mark(t int64) uint64 {
	if fc.oneWindow != 0 {
		return fc.period.Into(uint64(t)+fc.phase) * fc.oneWindow
	}
	return fc.ticks(t)
}

// level returns how far above the mark a state word is with n units added. For a
// frozen or cleared word, the result is always more than depth.
func (fc *fastCheck) level(word, mark uint64, n int64) uint64 {
	return max(word&^slots.Refused, mark) - mark + uint64(n)*fc.unit
}

// slides reports whether a sliding window passes at a level: its word is for the
// current window and not closed, and there is room for the previous window's count
// at its full weight.
func (fc *fastCheck) slides(word, prev, mark, level uint64) bool {
	return word&^slots.Refused >= mark && word&closedBit == 0 && level+word&hasPrevBit*(prev&(fc.oneWindow-1)) <= fc.depth
}

// refusesAgain reports whether a bucket can deny a call at this level with no
// further work: the level is beyond any clock error, and the word already has its
// Refused bit and is neither frozen nor cleared.
func (fc *fastCheck) refusesAgain(word, level uint64) bool {
	return level > fc.surelyRefused && word^slots.Refused < slots.PayloadEnd
}

// isBucket reports whether fc is for a bucket whose ticks it can compute itself.
func (fc *fastCheck) isBucket() bool { return fc.oneWindow == 0 && fc.depth != 0 }

// describePass is meter.describePass for a rule where isBucket holds, given the
// level after the charge. To stay small enough to inline, it leaves Level to its caller.
func (fc *fastCheck) describePass(d *Decision, m *meter, level uint64, t int64) {
	d.Allowed, d.Rule, d.Limit, d.UnixNano = true, m.rule.Name, m.capacity, m.base+t
	d.Remaining, d.ResetAfter = int64(fc.perUnit.Into(fc.depth-level)), time.Duration(fc.perNano.Into(level+fc.num-1))
}

// describeRefusal fills in d for a cost of n that would raise a rule where isBucket
// holds to too high a level. It returns false, which is the verdict.
func (fc *fastCheck) describeRefusal(d *Decision, m *meter, level uint64, t, n int64) bool {
	d.Reason, d.Rule, d.Limit, d.UnixNano = ReasonLimited, m.rule.Name, m.capacity, m.base+t
	d.RetryAfter = time.Duration(fc.perNano.Into(level - fc.depth + fc.num - 1))
	level -= uint64(n) * fc.unit
	if d.ResetAfter = time.Duration(fc.perNano.Into(level + fc.num - 1)); level+fc.unit <= fc.depth {
		d.Remaining = int64(fc.perUnit.Into(fc.depth - level))
	}
	return false
}

// A verdict is the outcome of meter.step.
type verdict uint8

const (
	unsure verdict = iota // ask the general path
	pass
	refuse // even if the true time is tsc.MaxLag later
)

// step is the exact test behind a fastCheck, for a cost n from 1 to the capacity. On
// a pass it returns the word with n units charged.
func (m *meter) step(old, prev uint64, t, n int64) (uint64, verdict) {
	if old&^slots.Refused >= slots.PayloadEnd { // frozen or cleared
		return 0, unsure
	}
	word := int64(old &^ slots.Refused)
	if g := &m.bucket; m.kind == kindBucket {
		now := g.ticks(t)
		if next := max(word, now) + n*g.unit; next-now <= g.depth {
			return uint64(next) | old&slots.Refused, pass
		}
		if g.drainsAt(word, m.capacity-n)-t > tsc.MaxLag {
			return 0, refuse
		}
		return 0, unsure
	}
	w := &m.window
	left := w.start(w.number(word)+1) - t
	if left <= 0 && !w.sliding {
		return uint64(w.pack(w.at(t), n)) | old&slots.Refused, pass
	}
	if uint64(left-1) >= uint64(w.period) || word&closedBit != 0 { // the word is not for the current window
		return 0, unsure
	}
	room := w.limit - w.count(word) - n
	var previous int64
	if word&hasPrevBit != 0 {
		if w.number(int64(prev)) != w.number(word)-1 { // prev belongs to a later window, or is frozen
			return 0, unsure
		}
		previous = w.count(int64(prev))
	}
	switch {
	case room >= 0 && w.fits(previous, left, room):
		return old + uint64(w.pack(0, n)), pass
	case left > tsc.MaxLag && (room < 0 || !w.fits(previous, left-tsc.MaxLag, room)):
		return 0, refuse
	}
	return 0, unsure
}

// left returns the whole units that a word has left, just after a pass.
func (m *meter) left(word, prev uint64, t int64) int64 {
	s := int64(word &^ slots.Refused)
	if g := &m.bucket; m.kind == kindBucket {
		return int64(uint64(g.depth+g.ticks(t)-s) / uint64(g.unit))
	}
	w := &m.window
	left := w.limit - w.count(s)
	if s&hasPrevBit != 0 {
		left = max(left-w.weigh(w.count(int64(prev)), w.number(s), t), 0)
	}
	return left
}

// describePass fills in d for an allowed call, given the word after the charge and
// the units left.
func (m *meter) describePass(d *Decision, word uint64, t, left int64) {
	d.Allowed, d.Rule, d.Limit, d.Remaining, d.UnixNano = true, m.rule.Name, m.capacity, left, m.base+t
	switch s, w := int64(word&^slots.Refused), &m.window; m.kind {
	case kindBucket:
		d.Level, d.ResetAfter = m.capacity-left, time.Duration(m.bucket.when(s)-t)
	case kindFixed:
		d.ResetAfter = time.Duration(w.start(w.number(s)+1) - t)
	default:
		d.ResetAfter, d.Concurrent = time.Duration(w.start(w.number(s)+2)-t), w.concurrent
	}
}
