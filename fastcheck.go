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
// When the fast check accepts a cost, and agrees, it is right. It can reject one wrongly, so
// meter.step confirms each rejection, unless it is a fixed window's or refusesAgain shows that
// it is beyond doubt.
type fastCheck struct {
	// column is that of the rule's word. A log has none, and gets 0, the tag's.
	column int
	// The mark is t×num + phase. For a window that is not a calendar's, it is instead t + phase
	// divided by the period, rounded down, times oneWindow.
	num, phase uint64
	oneWindow  uint64 // window number 1 as a word, or 0

	// unit is what one unit adds to a word, and depth the highest level that passes.
	unit, depth uint64
	// beyond is the part of an unlimited window's or log's capacity that it cannot count, and is otherwise 0.
	beyond int64

	also         condition
	secondColumn int    // of the word that the condition is about; column, if there is none
	rateID       uint64 // of a planned bucket, gcra.rateID; otherwise 0

	perTime arith.Divisor // divides by a window's period, or by a bucket's num
	perUnit arith.Divisor // divides by unit
	// surelyRefused is the level above which a bucket refuses even if the true time is
	// tsc.MaxLag later than the reading.
	surelyRefused uint64
}

// A condition is what a pass needs besides a level within the depth.
type condition uint8

const (
	nothingMore condition = iota
	sameRate              // the word is labelled with the rateID
	roomForPrev           // there is room for the previous window's count at its full weight
	exactAlways           // the level means nothing: the rule is a log, has no rate, or its ticks need 128 bits
)

// newFastCheck returns that of m.
func newFastCheck(m *meter) fastCheck {
	fc := fastCheck{column: m.column, secondColumn: m.column, unit: 1, surelyRefused: math.MaxUint64}
	if m.kind != kindBucket {
		fc.beyond = m.capacity - m.window.limit
	}
	switch b, w := &m.bucket, &m.window; m.kind {
	case kindLog:
		fc.column, fc.secondColumn, fc.also = 0, 0, exactAlways
	case kindBucket:
		if fc.unit = uint64(b.unit); m.planned {
			fc.also, fc.secondColumn, fc.rateID = sameRate, m.column+1, b.rateID()
		}
		if b.den != 1 || !m.rule.hasRate() {
			fc.also = exactAlways
			break
		}
		fc.num, fc.phase, fc.perTime = uint64(b.num), firstTick, arith.NewDivisor(b.num)
		fc.depth, fc.surelyRefused = uint64(b.depth), uint64(b.depth+b.gained(tsc.MaxLag))
	default:
		fc.unit, fc.depth = uint64(w.pack(0, 1)), uint64(w.pack(0, w.limit)|closedBit|hasPrevBit)
		if m.calendar != nil { // which is good for one window alone
			fc.phase = uint64(w.pack(m.calendar.number, 0))
			break
		}
		fc.phase, fc.perTime, fc.oneWindow = uint64(w.offset), arith.NewDivisor(w.period), uint64(w.pack(1, 0))
		if w.sliding {
			fc.also, fc.secondColumn = roomForPrev, m.column+1
		}
	}
	fc.perUnit = arith.NewDivisor(int64(fc.unit))
	return fc
}

// ticks returns a bucket's mark at time t.
func (fc *fastCheck) ticks(t int64) uint64 { return uint64(t)*fc.num + fc.phase }

// mark returns the word from which a bucket's or window's level counts at time t.
func (fc *fastCheck) mark(t int64) uint64 {
	if fc.oneWindow != 0 {
		return fc.perTime.Into(uint64(t)+fc.phase) * fc.oneWindow
	}
	return fc.ticks(t)
}

// level returns how far above the mark a state word is with n units added. For a
// frozen or cleared word, the result is always more than depth.
func (fc *fastCheck) level(word, mark uint64, n int64) uint64 {
	return max(word&^slots.Refused, mark) - mark + uint64(n)*fc.unit
}

// agrees reports whether fc's condition holds for a word, the second word and a level.
func (fc *fastCheck) agrees(word, second, mark, level uint64) bool {
	if fc.also == sameRate {
		return second == fc.rateID
	}
	return fc.also == roomForPrev && word&^slots.Refused >= mark && word&closedBit == 0 &&
		level+word&hasPrevBit*(second&(fc.oneWindow-1)) <= fc.depth
}

// untilDrained returns how long a bucket takes to lose a level.
func (fc *fastCheck) untilDrained(level uint64) time.Duration {
	return time.Duration(fc.perTime.Into(level + fc.num - 1))
}

// refusesAgain reports whether a bucket can deny a call at this level with no
// further work: the level is beyond any clock error, and the word already has its
// Refused bit and is neither frozen nor cleared.
func (fc *fastCheck) refusesAgain(word, level uint64) bool {
	return level > fc.surelyRefused && word^slots.Refused < slots.PayloadEnd
}

// A verdict is the outcome of meter.step.
type verdict uint8

const (
	unsure verdict = iota // ask the general path
	pass
	refuse // even if the true time is tsc.MaxLag later
)

// step is the exact test behind a fastCheck, for a cost n from 0 to the capacity. On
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
	case left-m.check.beyond > tsc.MaxLag && (room < 0 || !w.fits(previous, left-tsc.MaxLag, room)): // never if unlimited
		return 0, refuse
	}
	return 0, unsure
}
