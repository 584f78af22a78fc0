package weir

import (
	"time"

	"github.com/weir/weir/internal/calendar"
	"github.com/weir/weir/internal/snapshot"
)

// A calendar rule is a fixed window whose meter is good for that one window alone.
// The rule set's span ends at the window's edge, where it gets a new edition; see
// ruleset_calendar.go. So it costs what any fixed window does.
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

// resumeCalendar makes the window of column c the one that m, which has no base yet, goes
// on from, unless it has a later one. The column was saved at savedAt by the saver's clock,
// which is the Unix time at by this limiter's.
func (m *meter) resumeCalendar(c *snapshot.Column, savedAt, at, wallLead int64) {
	if m.calendar != nil && m.calendar.start >= c.Start {
		return
	}
	saver := nextCalendarWindow(m.rule, nil, savedAt, 0)
	w := &calendarWindow{zone: saver.zone, start: c.Start, end: c.End, from: min(c.Start-wallLead, at), to: c.End - wallLead}
	if w.wallLead = c.Start - at; isLongOver(c.End, savedAt) {
		w.left = saver.dates()
	}
	m.calendar = w
}

// isLongOver reports whether a window's end is more than a year before a Unix time.
//
// A snapshot has no field for the window that the wall clock left. But its time is the
// limiter's if that is later, which lies in that window. So a saved window that is long
// over means that the saver's wall clock had been set back, and Save writes no counts for
// one that has simply run out.
func isLongOver(end, at int64) bool { return at-end > int64(year) }
