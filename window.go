package weir

import (
	"math/bits"
	"time"

	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/calendar"
	"github.com/weir/weir/internal/slots"
)

// window is the arithmetic of fixed and sliding windows. Their state is one word:
//
//	| window number | count, up to maxCount | closed | hasPrev |
//
// The count has room for any limit, so a word means the same under every plan.
//
// A sliding window has a second word of the same form for the previous window, which
// counts only while hasPrev is set. So the first word alone decides a race, and one
// CAS on it resets the rule. Advancing to the next window takes three steps: set
// closed, which ends charges to the old window; write the old count to the second
// word; write the new first word. A caller that finds closed set knows that the
// window is over, and can finish the steps.
//
// A refund lowers the word that holds its charge, be it the second, but never a closed
// one, whose count is being copied.
//
// A concurrency rule is a sliding window in which the previous count weighs in full, so
// a unit lapses with the window after its own.
type window struct {
	limit, period int64
	offset        int64 // makes the base fall in firstWindow, at its true phase
	shift         uint8 // position of the window number
	sliding       bool
	concurrent    bool
}

const (
	hasPrevBit = 1 << iota
	closedBit
	countShift = iota

	// firstWindow keeps window 0, that of a word never charged, from being the
	// current or the previous one.
	firstWindow = 2

	// retryHint is the longest RetryAfter of a concurrency rule.
	retryHint = time.Second
)

// maxCount returns the most that a window or log counts: twice the highest limit that its
// period allows.
func maxCount(period time.Duration) int64 { return 2 * min(maxPerNano*int64(period), maxWindowLimit) }

// newWindow returns the arithmetic of a valid window rule, for times counted from
// base, in Unix nanoseconds.
func newWindow(r Rule, base int64) window {
	period, concurrent := int64(r.Period), r.Algorithm == AlgorithmConcurrency
	return window{
		limit:      r.Limit,
		period:     period,
		offset:     arith.FloorMod(base, period) + firstWindow*period,
		shift:      uint8(countShift + bits.Len64(uint64(maxCount(r.Period)))),
		sliding:    r.Algorithm == AlgorithmSlidingWindow || concurrent,
		concurrent: concurrent,
	}
}

// span returns for how long after the base every window number fits a payload:
// four months or more.
func (w *window) span() int64 {
	span, _ := arith.MulDiv(slots.PayloadEnd>>w.shift-firstWindow-2, w.period, 1)
	return span
}

func (w *window) pack(number, count int64) int64 { return number<<(w.shift&63) | count<<countShift }
func (w *window) number(word int64) int64        { return word >> (w.shift & 63) }
func (w *window) count(word int64) int64         { return word & (1<<(w.shift&63) - 1) >> countShift }

// at returns the number of the window that holds time t.
func (w *window) at(t int64) int64 { return (t + w.offset) / w.period }

// start returns the first time in a window.
func (w *window) start(number int64) int64 { return number*w.period - w.offset }

// notBefore returns a time that the writer of the words is known to have reached.
// The methods below need a t no earlier than that.
func (w *window) notBefore(word, prev int64) int64 {
	number := w.number(word)
	if word&closedBit != 0 {
		number++
	}
	return w.start(max(number, w.number(prev)+1))
}

// advance returns the words as they stand in the window with that number.
func (w *window) advance(word, prev, number int64) (int64, int64) {
	switch age := number - w.number(word); {
	case age == 0:
		return word, prev
	case age == 1 && w.sliding && w.count(word) > 0:
		return w.pack(number, 0) | hasPrevBit, word &^ (closedBit | hasPrevBit)
	}
	return w.pack(number, 0), prev
}

// previous returns the count of the window before word's, which may be 0.
func (w *window) previous(word, prev int64) int64 { return word & hasPrevBit * w.count(prev) }

// weigh returns the previous window's count, weighted for time t in the window with
// that number, and rounded up.
func (w *window) weigh(previous, number, t int64) int64 {
	if previous == 0 || w.concurrent {
		return previous
	}
	return arith.Scale(previous, w.start(number+1)-t, w.period-1, w.period)
}

// fits reports whether the previous window's count weighs at most room, when the
// current window has left nanoseconds to run.
func (w *window) fits(previous, left, room int64) bool {
	if w.concurrent {
		left = w.period
	}
	return !arith.ProductLess(uint64(room), uint64(w.period), uint64(previous), uint64(left))
}

// used returns the units in use at time t, rounded up.
func (w *window) used(word, prev, t int64) int64 {
	number := w.at(t)
	word, prev = w.advance(word, prev, number)
	return w.count(word) + w.weigh(w.previous(word, prev), number, t)
}

// fitsAt returns the first time at which n units, at most the limit, pass,
// given that they do not at time t. For a concurrency rule it is a time to try again.
func (w *window) fitsAt(word, prev, t, n int64) int64 {
	number := w.at(t)
	word, prev = w.advance(word, prev, number)
	current, previous := w.count(word), w.previous(word, prev)
	if current+n > w.limit {
		if !w.sliding {
			return w.start(number + 1)
		}
		number, current, previous = number+1, 0, w.count(word)
	}
	if w.concurrent {
		return min(w.start(number+1), t+int64(retryHint))
	}
	// The previous count must weigh no more than the room that is left.
	return w.start(number+1) - arith.Scale(w.limit-current-n, w.period, 0, previous)
}

// idleAt returns the first time at which nothing is in use.
func (w *window) idleAt(word, prev int64) int64 {
	switch counted := w.count(word) > 0; {
	case counted && w.sliding:
		return w.start(w.number(word) + 2)
	case counted || w.previous(word, prev) > 0:
		return w.start(w.number(word) + 1)
	}
	return longAgo
}

// charge adds n units at time t, stopping at a count of most.
func (w *window) charge(word, prev, t, n, most int64) (int64, int64) {
	word, prev = w.advance(word, prev, w.at(t))
	return word + w.pack(0, min(n, most-w.count(word))), prev
}

// covers reports whether word's window holds all of the times from first to last.
func (w *window) covers(word, first, last int64) bool {
	return first >= w.start(w.number(word)) && last < w.start(w.number(word)+1)
}

// isCurrent reports whether the words belong together, and are those of the window that holds
// time t.
func (w *window) isCurrent(word, prev, t int64) bool {
	return word&closedBit == 0 && w.covers(word, t, t) && (word&hasPrevBit == 0 || w.number(prev) == w.number(word)-1)
}

// straddles reports whether an edge lies between two times that are close together.
func (w *window) straddles(first, last int64) bool {
	return last-first < w.period/4 && w.at(first) != w.at(last)
}

// less returns word with up to n units off its count.
func (w *window) less(word, n int64) int64 { return word - w.pack(0, min(n, w.count(word))) }

// refund gives back up to n units that were charged at some time from first to last, if
// their window surely still weighs at time t. It changes only one of the words.
func (w *window) refund(word, prev, t, first, last, n int64) (int64, int64) {
	oldest := w.at(t)
	if w.sliding {
		oldest--
	}
	holds := func(word int64) bool {
		if w.concurrent { // in doubt the older word is lowered, so that no unit lapses early
			return first < w.start(w.number(word)+1) && last >= w.start(w.number(word))
		}
		return w.covers(word, first, last)
	}
	switch {
	case first < w.start(oldest):
	case w.previous(word, prev) > 0 && holds(prev):
		prev = w.less(prev, n)
	case holds(word):
		word = w.less(word, n)
	}
	return word, prev
}

// rebase converts the words of from, which differs from w only in its limit and its base,
// into words of w. The times ft and t are the same instant, counted from the two bases.
func (w *window) rebase(from *window, word, prev, ft, t int64) (nextWord, nextPrev int64) {
	word, prev = from.advance(word, prev, from.at(ft))
	number := w.at(t)
	if nextWord = w.pack(number, from.count(word)); word&hasPrevBit == 0 {
		return nextWord, 0
	}
	return nextWord | hasPrevBit, w.pack(number-1, from.count(prev))
}

// A calendar rule is a fixed window whose meter is good for that one window alone.
// At the window's edge the limiter's rules are prepared again, with a meter for the next
// window, so a call costs what it does under any fixed window.
//
// The limiter's time is monotonic, but the edges are the wall clock's. The rule set
// records by how much the wall clock led, and gets a new base when that changes.
//
// If the wall clock is set back by a little, the window goes on until that clock has
// passed its end. If it is found more than a window's length before the start, one of the
// two dates is wrong, and the counts move into the window that it shows. They move again
// if it jumps back to the window that they left. Any other jump forward is an edge.

// A calendarWindow is the day, week or month that a meter counts in. It never changes.
type calendarWindow struct {
	zone       *time.Location
	start, end int64 // by the wall clock, in Unix nanoseconds
	from, to   int64 // by the limiter's; from is when the counts began, in whichever window
	wallLead   int64 // by how much the wall clock led the limiter's

	number int64 // in a word; firstWindow, until there has been an edge on the same base
	madeAt int64 // the limiter's time then

	left     dates // the window that the wall clock last stepped far back from, or zero
	returned dates // the window from which it brought the counts back to this one, or zero
}

// dates are the start and end of a window by the wall clock, in Unix nanoseconds.
type dates struct{ start, end int64 }

func (w *calendarWindow) dates() dates { return dates{w.start, w.end} }

// nextCalendarWindow returns the window of a valid rule at the Unix time now, when the
// wall clock leads by wallLead. Last is the one before, or nil.
func nextCalendarWindow(r Rule, last *calendarWindow, now, wallLead int64) *calendarWindow {
	var w calendarWindow
	switch wall := now + wallLead; {
	case last == nil:
		w.zone, _ = calendar.Load(r.Zone) // which Validate has done before
		if w.zone == nil {
			w.zone = time.UTC
		}
		w.start, w.end = calendar.Window(r.Period, w.zone, wall)
		w.from = w.start - wallLead
	case last.start-wall > last.end-last.start: // far back
		w = *last
		w.start, w.end = calendar.Window(r.Period, w.zone, wall)
		w.left = last.dates()
	case wall < last.end:
		w = *last
	case last.left.start <= wall && wall < last.left.end && now+last.wallLead < last.left.start:
		// The clock is back in the window that it left, and has not got there by running.
		w = calendarWindow{zone: last.zone, start: last.left.start, end: last.left.end, from: last.from, returned: last.dates()}
	default:
		w.zone, w.left = last.zone, last.left
		w.start, w.end = calendar.Window(r.Period, w.zone, wall)
		// After a step forward, what was charged in the last window must not be refunded to this.
		w.from = max(w.start-wallLead, min(last.to, now))
	}
	// These bounds keep the arithmetic in range after a step of any size.
	w.from, w.to = max(w.from, now-int64(maxPeriod)), min(w.end-wallLead, now+int64(maxPeriod))
	w.wallLead, w.number, w.madeAt = wallLead, firstWindow, now
	return &w
}

// keepsCountsOf reports whether the counts of from still hold under m. Both are meters of
// calendar rules of one shape, and any number of windows may lie between them.
func (m *meter) keepsCountsOf(from *meter) bool {
	w, counted := m.calendar, from.calendar.dates()
	if counted.start > w.start { // the wall clock has gone back; has there been an edge since?
		return from.calendar.madeAt >= w.from
	}
	return counted.start == w.start || counted == w.returned
}

// useCalendar makes c the window of m.
func (m *meter) useCalendar(c *calendarWindow) {
	m.calendar, m.window.period = c, c.to-c.from
	m.window.offset = m.base - c.from + c.number*m.window.period
	m.check = newFastCheck(m)
}

// calendarCount returns the units that a word has in m's window.
func (m *meter) calendarCount(word int64) int64 {
	if m.window.number(word) != m.calendar.number {
		return 0
	}
	return m.window.count(word)
}
