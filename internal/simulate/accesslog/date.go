package accesslog

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// spelling matches a time in upper case: a weekday, three parts of a date, a time of day and a zone.
var spelling = regexp.MustCompile(`^(?:[A-Z]{3}, *)?(\d+|[A-Z]+)[-,./ ]{1,2}(\d\d?|[A-Z]+)([-,./ ]{1,2})(\d+)[T :,_]\s*` +
	`(\d\d?:\d\d)(?::(\d\d)([.,]\d+)?)?[\s\pZ]*([AP]M)?\s*(.{0,20})$`)

// A spelledTime is a time as people and spreadsheets write it, in pieces.
type spelledTime struct {
	first, second, third string // the parts of the date, as they come
	dotted               bool   // a dot precedes the third, as it does only where the day is first

	minute, seconds, fraction, meridiem string // minute includes the hour
	zone                                string
}

// parseSpelling reads a time that is in none of the servers' layouts.
func (c *clock) parseSpelling(text string) (t time.Time, zoned bool, err error) {
	m := spelling.FindStringSubmatch(strings.ToUpper(text))
	if m == nil {
		return t, false, errTime
	}
	s := spelledTime{
		first: m[1], second: m[2], dotted: strings.HasSuffix(m[3], "."), third: m[4],
		minute: m[5], seconds: cmp.Or(m[6], "00"), fraction: m[7], meridiem: m[8], zone: m[9],
	}
	// An error does not quote what stands in the zone's place, which can be any text.
	if err := c.learnOrder(s, strings.TrimSpace(strings.TrimSuffix(m[0], s.zone))); err != nil {
		return t, false, err
	}
	day, month, year := s.date(c.order)
	seconds := strings.Replace(s.seconds, "60", "59", 1) // a leap second repeats the one before
	t, layout := parseAny(fmt.Sprintf("%s %.3s %s %s:%s%s%s", day, month, year, s.minute, seconds, s.fraction, s.meridiem),
		"2 1 2006 15:04:05", "2 Jan 2006 15:04:05", "2 1 2006 3:04:05PM", "2 Jan 2006 3:04:05PM")
	offset, zoned := parseOffset(s.zone)
	if layout == "" {
		err = errTime
	} else if !zoned && s.zone != "" {
		err = errZone
	}
	return t.Add(-time.Duration(offset) * time.Second), zoned, err
}

// numbers returns the first two parts of the date. A month's name is 0.
func (s spelledTime) numbers() (first, second int) {
	first, _ = strconv.Atoi(s.first)
	second, _ = strconv.Atoi(s.second)
	return first, second
}

// learnOrder sets c.order if the date shows it. It fails if the date needs an order, and none is known.
func (c *clock) learnOrder(s spelledTime, text string) error {
	first, second := s.numbers()
	if yearFirst := first > 31; yearFirst || c.order != "" {
		return nil
	}
	shortYear, namedMonth := len(s.third) == 2, first == 0 || second == 0
	switch {
	case shortYear && !c.isFirst(): // unlike the lines before, so damaged
		return errTime
	case shortYear:
		return fmt.Errorf("the date in %q has a year of two digits; give --date-order dmy or mdy if it comes last", text)
	case namedMonth, s.dotted, first == second, min(first, second) > 12: // the order is plain, or makes no difference
	case first > 12:
		c.order = "dmy"
	case second > 12:
		c.order = "mdy"
	default:
		return fmt.Errorf("the date in %q could have the day or the month first; give --date-order dmy or mdy", text)
	}
	return nil
}

// date tells the parts of the date apart.
func (s spelledTime) date(order string) (day, month, year string) {
	switch first, second := s.numbers(); {
	case first > 31:
		year, month, day = s.first, s.second, s.third
	case first == 0, order == "mdy" && second > 0:
		month, day, year = s.first, s.second, s.third
	default:
		day, month, year = s.first, s.second, s.third
	}
	if len(year) == 2 {
		year = "20" + year
	}
	return day, month, year
}
