package accesslog

import (
	"bytes"
	"fmt"
	"strings"
	"time"
)

var monthNames = strings.Fields("january february march april may june july august september october november december")

// A datePart is a year, month or day. A month's name has a width of 0.
type datePart struct{ value, width int }

// parseDate reads a date, a time of day and perhaps a zone.
func (c *clock) parseDate(text []byte) (int64, error) {
	parts, dotted, b, ok := splitDate(text)
	if !ok || len(b) == 0 || !strings.ContainsRune("Tt :,_", rune(b[0])) {
		return 0, errTime
	}
	b = trim(b[1:])
	hour, n := digits(b)
	if n == 0 || n > 2 || n == len(b) || b[n] != ':' {
		return 0, errTime
	}
	minute, m := digits(b[n+1:])
	b = b[n+1+m:]
	nanos, headLen, detail := int64(0), 0, 1
	if len(b) > 0 && b[0] == ':' {
		headLen, detail = len(text)-len(b)+1, 2
		nanos, b, ok = parseSeconds(b[1:])
	}
	tail := b
	if b = trim(b); len(b) >= 2 && b[1]|0x20 == 'm' && (b[0]|0x20 == 'a' || b[0]|0x20 == 'p') {
		ok = ok && hour >= 1 && hour <= 12
		if hour %= 12; b[0]|0x20 == 'p' {
			hour += 12
		}
		b = trim(b[2:])
	}
	if !ok || m != 2 || hour > 23 || minute > 59 {
		return 0, errTime
	}
	unix, err := c.midnight(parts, dotted, text)
	if err != nil {
		return 0, err
	}
	unix += int64(hour*3600 + minute*60)
	twice := false
	if len(b) == 0 {
		unix, twice, err = c.inZone(unix, text)
	} else if offset, ok := parseOffset(b); ok {
		unix, detail = unix-offset, 3
	} else {
		err = errZone
	}
	if err != nil {
		return 0, err
	}
	if unix < 0 || unix > endOfTime-60 {
		return 0, errRange
	}
	if c.detail = detail; !twice {
		c.head, c.tail, c.minute = append(c.head[:0], text[:headLen]...), append(c.tail[:0], tail...), unix
	}
	return unix*billion + nanos, nil
}

// splitDate reads the three parts of a date, after any day of the week.
func splitDate(b []byte) (parts [3]datePart, dotted bool, rest []byte, ok bool) {
	if len(b) > 4 && b[3] == ',' && isLetter(b[0]) {
		b = trim(b[4:])
	}
	for i := range parts {
		if i > 0 {
			n := 0
			for ; n < len(b) && (b[n]-',' < 4 || b[n] == ' '); n++ { // , - . /
				dotted = b[n] == '.'
			}
			if n == 0 || n > 2 {
				return parts, false, nil, false
			}
			b = b[n:]
		}
		value, n := digits(b)
		if parts[i] = (datePart{int(value), n}); n == 0 {
			parts[i].value, n = scanMonth(b)
		}
		if n == 0 || parts[i].width > 4 {
			return parts, false, nil, false
		}
		b = b[n:]
	}
	return parts, dotted, b, true
}

// scanMonth returns the month whose name begins b and its length, or zeros.
func scanMonth(b []byte) (month, n int) {
	for n < len(b) && isLetter(b[n]) {
		n++
	}
	for i, name := range monthNames {
		if n >= 3 && n <= len(name) && b[0]|0x20 == name[0] && bytes.EqualFold(b[:n], []byte(name[:n])) {
			return i + 1, n
		}
	}
	return 0, 0
}

// midnight returns the Unix time at which a date begins in UTC.
func (c *clock) midnight(p [3]datePart, dotted bool, text []byte) (int64, error) {
	day, month, year := p[0], p[1], p[2]
	switch {
	case p[0].width == 4:
		year, day = day, year
	case year.width == 2 && c.order == "" && c.begun: // unlike the lines before, so damaged
		return 0, errTime
	case year.width == 2 && c.order == "":
		return 0, fmt.Errorf("the date in %q has a year of two digits; give --date-order dmy or mdy if it comes last", text)
	case month.width == 0:
	case day.width == 0 || c.order == "mdy":
		day, month = month, day
	case c.order == "dmy" || dotted || day.value == month.value:
	case day.value > 12 && month.value > 12:
		return 0, errTime
	case day.value > 12:
		c.order = "dmy"
	case month.value > 12:
		c.order, day, month = "mdy", month, day
	default:
		return 0, fmt.Errorf("the date in %q could have the day or the month first; give --date-order dmy or mdy", text)
	}
	if year.width == 2 {
		year = datePart{2000 + year.value, 4}
	}
	t := time.Date(year.value, time.Month(month.value), day.value, 0, 0, 0, 0, time.UTC)
	if year.width != 4 || day.width == 0 || month.value < 1 || month.value > 12 || day.value > 31 || t.Day() != day.value {
		return 0, errTime
	}
	return t.Unix(), nil
}
