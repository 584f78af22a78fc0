// Package calendar finds the edges of days, weeks and months in a time zone,
// and converts between zones and their names.
package calendar

import (
	"math"
	"time"
)

// The periods that stand for the calendar's units.
const (
	Day   = 24 * time.Hour
	Week  = 7 * Day
	Month = 30 * Day
)

const secondsPerDay = 24 * 60 * 60

// Window returns the day, the week from Monday or the month that holds now in
// zone, so that start <= now < end. The period is Day, Week or Month. Times are
// Unix nanoseconds, and an edge beyond their range is the nearest int64.
//
// A day begins when the zone's clocks first show its date or a later one. So a
// date that is skipped has no window, and when clocks go back across midnight,
// the time that repeats belongs to the new day.
func Window(period time.Duration, zone *time.Location, now int64) (start, end int64) {
	t := time.Unix(0, now).In(zone)
	year, month, day := t.Date()
	months, days := 0, 1
	switch period {
	case Week:
		day, days = day-int(t.Weekday()+6)%7, 7
	case Month:
		day, months, days = 1, 1, 0
	}
	midnight := time.Date(year, month, day, 0, 0, 0, 0, time.UTC)
	from := firstInstant(zone, midnight.Unix())
	for {
		midnight = midnight.AddDate(0, months, days)
		to := firstInstant(zone, midnight.Unix())
		if t.Unix() < to {
			return nanoseconds(from), nanoseconds(to)
		}
		from = to // the clocks have gone back to a date that has already ended
	}
}

// firstInstant returns the first Unix second at which zone's clocks show wall or
// later. wall is a clock reading, given as the Unix second at which UTC shows it.
func firstInstant(zone *time.Location, wall int64) int64 {
	for at := wall - 2*secondsPerDay; ; { // no zone is two days ahead of UTC
		offset, until := offsetAt(zone, at)
		if first := max(at, wall-offset); first < until {
			return first
		}
		at = until
	}
}

// offsetAt returns zone's offset in seconds at the Unix second at, and a later
// second before which the offset does not change.
func offsetAt(zone *time.Location, at int64) (offset, until int64) {
	t := time.Unix(at, 0).In(zone)
	_, seconds := t.Zone()
	_, end := t.ZoneBounds()
	switch {
	case end.IsZero():
		return int64(seconds), math.MaxInt64
	case !end.After(t):
		// Beyond a zone's last listed transition, ZoneBounds ends every year after
		// 365 days. On the last day of a leap year that end has already passed.
		end = t.Truncate(Day).Add(Day)
	}
	return int64(seconds), end.Unix()
}

func nanoseconds(seconds int64) int64 {
	switch {
	case seconds > math.MaxInt64/int64(time.Second):
		return math.MaxInt64
	case seconds < math.MinInt64/int64(time.Second):
		return math.MinInt64
	}
	return seconds * int64(time.Second)
}
