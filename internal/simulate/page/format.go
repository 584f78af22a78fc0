package page

import (
	"time"

	"github.com/weir/weir/internal/show"
)

// maxClip is the most bytes shown of a key or a line.
const maxClip = 400

// clip is show.Text for a string from a log, which may be empty or very long.
func clip(s string) string {
	if s == "" {
		return `""`
	}
	for i := range s {
		if i >= maxClip {
			return show.Text(s[:i]) + "…"
		}
	}
	return show.Text(s)
}

func when(t time.Time) string { return t.UTC().Format(time.DateTime) }

const (
	minute = 60
	hour   = 60 * minute
	day    = 24 * hour
)

// span names a number of seconds in the largest unit that divides it, to
// follow "per".
func span(seconds int64) string {
	n, unit := seconds, "second"
	switch {
	case seconds%day == 0:
		n, unit = seconds/day, "day"
	case seconds%hour == 0:
		n, unit = seconds/hour, "hour"
	case seconds%minute == 0:
		n, unit = seconds/minute, "minute"
	}
	if n == 1 {
		return unit
	}
	return show.Count(n, unit)
}
