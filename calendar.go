package weir

import (
	"time"

	"github.com/weir/weir/internal/calendar"
	"github.com/weir/weir/internal/snapshot"
)

// A calendar rule is a fixed window whose meter is good for that one window alone.
// The rule set's span ends at the window's edge, so the table takes a new base there,
// and carry drops the old counts. Until then it costs what any fixed window does.
//
// The limiter's time is monotonic, but the edges are the wall clock's. The rule set
// records by how much the wall clock led, and gets a new base when that changes.

// A calendarWindow is the day, week or month that a meter counts in. It never changes.
type calendarWindow struct {
	zone       *time.Location
	start, end int64 // by the wall clock, in Unix nanoseconds
	from, to   int64 // by the limiter's
}

// nextCalendarWindow returns the window of a valid rule at the Unix time now, when the
// wall clock leads by wallLead. Last is the one before, or nil. If the wall clock has
// stepped back, last goes on until the wall clock has passed its end.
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
	case wall < last.end:
		w = *last
	default:
		w.zone = last.zone
		w.start, w.end = calendar.Window(r.Period, w.zone, wall)
		// After a step forward, what was charged in the last window must not be refunded to this.
		w.from = max(w.start-wallLead, min(last.to, now))
	}
	// These bounds keep the arithmetic in range after a step back of any size.
	w.from, w.to = max(w.from, now-int64(maxPeriod)), min(w.end-wallLead, now+int64(maxPeriod))
	return &w
}

// useCalendar makes c the firstWindow of m, whose base must lie within it.
func (m *meter) useCalendar(c *calendarWindow) {
	m.calendar, m.window.period = c, c.to-c.from
	m.window.offset = m.base - c.from + firstWindow*m.window.period
}

// resumeCalendar makes a saved window the one that m, which has no base yet, goes on
// from, unless it has a later one. So if the wall clock is behind the saver's, the
// window lasts until the clock has passed its end.
func (m *meter) resumeCalendar(c *snapshot.Column, now, wallLead int64) {
	if m.calendar == nil || m.calendar.start < c.Start {
		zone := nextCalendarWindow(m.rule, nil, now, wallLead).zone
		m.calendar = &calendarWindow{zone: zone, start: c.Start, end: c.End, from: min(c.Start-wallLead, now), to: c.End - wallLead}
	}
}
