package accesslog

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"
)

const (
	endOfTime = 7258118400 // 2200-01-01, in Unix seconds

	// In Unix nanoseconds. Epoch times have had as many digits as today since the first.
	year2001, year2004 = 1e18, 1.1e18

	// A spreadsheet counts days since 1900. These are in 2009 and 2050.
	firstDayNumber, endOfDayNumbers = 40000, 55000

	errTime    problem = "the time is not an epoch number, or a date with a time of day"
	errZone    problem = "the time's zone is not Z, UTC or an offset"
	errRange   problem = "the time is outside 1970 to 2199"
	errRounded problem = "a spreadsheet has rounded the time; export it with all its digits"
)

// serverLayouts are how servers write times. Others are taken apart first, which is slower.
var serverLayouts = []string{"02/Jan/2006:15:04:05 Z0700", time.RFC3339, "02/Jan/2006:15:04:05", time.DateTime}

// A clock parses the times of one file.
type clock struct {
	zone  *time.Location
	order string // "dmy" or "mdy", as given or as an earlier date showed
	text  string // the latest time, which the next line often shares
	last  int64  // its value
}

// parse returns a time in Unix nanoseconds.
func (c *clock) parse(text string) (t int64, err error) {
	switch text = strings.TrimSpace(text); {
	case text == c.text && text != "":
		return c.last, nil
	case strings.Contains(text, ":"):
		t, err = c.parseDate(text)
	default:
		t, err = c.parseEpoch(text)
	}
	if err == nil {
		c.text, c.last = text, t
	}
	return t, err
}

// isFirst reports whether no time has been read yet.
func (c *clock) isFirst() bool { return c.text == "" }

// parseEpoch reads a count since 1970. Its size tells its unit.
func (c *clock) parseEpoch(text string) (int64, error) {
	digits, fraction, ok := splitNumber(text)
	if !ok {
		return 0, errTime
	}
	if exponent := strings.IndexByte(text, 'E'); exponent >= 0 && exponent < len("1.772618") {
		return 0, errRounded
	}
	whole, err := strconv.ParseInt(digits, 10, 64)
	unit := epochUnit(whole)
	if err != nil || whole >= endOfTime*1e9/unit {
		return 0, errRange
	}
	billionths, _ := strconv.ParseInt((fraction + "000000000")[:9], 10, 64)
	t := whole*unit + billionths*unit/1e9
	if lostDigits := t < year2001 && c.last >= year2004; lostDigits {
		return 0, errCut
	}
	if c.isFirst() && whole >= firstDayNumber && whole < endOfDayNumbers {
		return 0, fmt.Errorf("the time %s could be seconds or a spreadsheet's day number; write ISO 8601 or epoch times", text)
	}
	return t, nil
}

// epochUnit returns the nanoseconds in one unit of a count: seconds, ms, µs or ns.
func epochUnit(count int64) int64 {
	unit := int64(time.Second)
	for limit := int64(1e11); unit > 1 && count >= limit; limit *= 1000 {
		unit /= 1000
	}
	return unit
}

// parseDate reads a date with a time of day.
func (c *clock) parseDate(text string) (unixNano int64, err error) {
	t, layout := parseAny(text, serverLayouts...)
	zoned := strings.Contains(layout, "Z")
	if layout == "" {
		t, zoned, err = c.parseSpelling(text)
	}
	unix := t.Unix()
	if err == nil && !zoned {
		unix, err = c.inZone(unix, text)
	}
	if err == nil && (unix < 0 || unix >= endOfTime) {
		err = errRange
	}
	return unix*1e9 + int64(t.Nanosecond()), err
}

// parseAny returns the time by the first layout that fits, and that layout.
func parseAny(text string, layouts ...string) (time.Time, string) {
	for _, layout := range layouts {
		if t, err := time.ParseInLocation(layout, text, time.UTC); err == nil {
			return t, layout
		}
	}
	return time.Time{}, ""
}

// parseOffset parses Z, UTC, +02, +0200, +02:00 or UTC+2 as seconds east.
func parseOffset(text string) (int, bool) {
	text = strings.TrimSuffix(text, " UTC")
	if strings.HasPrefix(text, "UTC") || strings.HasPrefix(text, "GMT") {
		if text = cmp.Or(text[3:], "Z"); len(text) == 2 || strings.Index(text, ":") == 2 {
			text = text[:1] + "0" + text[1:]
		}
	}
	t, layout := parseAny(text, "Z07:00", "Z0700", "Z07")
	_, offset := t.Zone()
	return offset, layout != ""
}

// inZone returns the Unix time of a wall clock's reading. A reading that comes
// twice, as clocks go back, is taken to be the one nearer the line before.
func (c *clock) inZone(wall int64, text string) (int64, error) {
	offset := func(unix int64) int64 {
		_, seconds := time.Unix(unix, 0).In(c.zone).Zone()
		return int64(seconds)
	}
	early, late := wall-offset(wall-86400), wall-offset(wall+86400)
	switch {
	case early == late || late+offset(late) != wall:
		return early, nil
	case early+offset(early) != wall:
		return late, nil
	case c.isFirst():
		return 0, fmt.Errorf("the time %q came twice in %s; give --time-zone as an offset", text, c.zone)
	case c.last/1e9 > (early+late)/2:
		return late, nil
	}
	return early, nil
}

// isTime reports whether text is a date and time, even an ambiguous one, or an epoch time after 2001.
func isTime(text string) bool {
	if text == "" {
		return false
	}
	t, err := (&clock{zone: time.UTC}).parse(text)
	return !errors.As(err, new(problem)) && (t >= year2001 || strings.Contains(text, ":"))
}

// isTimeOfDay reports whether text begins with an hour, so that its date must be elsewhere.
func isTimeOfDay(text string) bool { return strings.Contains(text[:min(len(text), len("10:"))], ":") }
