package accesslog

import (
	"bytes"
	"fmt"
	"time"
)

const (
	endOfTime = 7258118400 // 2200-01-01, in Unix seconds
	billion   = 1_000_000_000
)

// A clock parses the times of one file.
type clock struct {
	zone  *time.Location
	order string // "dmy" or "mdy", as given or as an earlier date showed
	last  int64  // the latest time parsed
	begun bool   // whether there is one

	// detail grows with how much of the latest time was written out. A time
	// with less than the one before it may be cut short.
	detail int

	// The text around the seconds of the latest date, and the Unix time of its
	// minute. Most lines share them.
	head, tail []byte
	minute     int64
}

// parse returns a time in Unix nanoseconds.
func (c *clock) parse(b []byte) (t int64, err error) {
	if n := len(c.head); n > 0 && len(b) >= n+2 && bytes.Equal(b[:n], c.head) {
		if nanos, rest, ok := parseSeconds(b[n:]); ok && bytes.Equal(rest, c.tail) {
			c.last = c.minute*billion + nanos
			return c.last, nil
		}
	}
	c.head = c.head[:0]
	b = trim(b)
	if t, err = c.parseEpoch(b); err == errTime { //nolint:errorlint // never wrapped, and on every line's path
		t, err = c.parseDate(b)
	}
	if err == errTime { //nolint:errorlint // likewise
		if plain, ok := ungroup(b); ok {
			t, err = c.parseEpoch(plain)
		}
	}
	if err == nil {
		c.last, c.begun = t, true
	}
	return t, err
}

// parseSeconds reads "05" or "05.123" as nanoseconds.
func parseSeconds(b []byte) (nanos int64, rest []byte, ok bool) {
	if len(b) < 2 || b[0]-'0' > 6 || !isDigit(b[1]) {
		return 0, nil, false
	}
	seconds := int64(b[0]-'0')*10 + int64(b[1]-'0')
	if rest = b[2:]; len(rest) > 1 && (rest[0] == '.' || rest[0] == ',') && isDigit(rest[1]) {
		var n int
		nanos, n = billionths(rest[1:])
		rest = rest[1+n:]
	}
	return min(seconds, 59)*billion + nanos, rest, seconds <= 60 // a leap second repeats the one before
}

// parseEpoch reads a count since 1970. Its size tells its unit.
func (c *clock) parseEpoch(b []byte) (int64, error) {
	whole, n := digits(b)
	if n == 0 {
		return 0, errTime
	}
	fraction, rest := int64(0), b[n:]
	if len(rest) > 1 && (rest[0] == '.' || rest[0] == ',') {
		var m int
		fraction, m = billionths(rest[1:])
		rest = rest[1+m:]
	}
	if len(rest) > 0 {
		if n != 1 || rest[0]|0x20 != 'e' {
			return 0, errTime
		}
		return c.parseExponent(b[:len(b)-len(rest)], rest)
	}
	unit := uint64(1) // in nanoseconds
	switch {
	case whole < 1e11:
		unit = 1e9
	case whole < 1e14:
		unit = 1e6
	case whole < 1e17:
		unit = 1e3
	}
	if n > 19 || whole >= endOfTime*billion/unit {
		return 0, errRange
	}
	t := int64(whole*unit) + fraction*int64(unit)/billion
	switch {
	case t < 1e18 && c.last >= 1.1e18: // 2001 after 2004: digits are missing
		return 0, errTimeCut
	case !c.begun && whole >= 40000 && whole < 55000:
		return 0, fmt.Errorf("the time %s could be seconds or a spreadsheet's day number; write ISO 8601 or epoch times", b)
	}
	c.detail = n
	return t, nil
}

// parseExponent reads 1.7e9 by moving the point, which keeps every digit.
func (c *clock) parseExponent(mantissa, exponent []byte) (int64, error) {
	shift, ok := number(bytes.TrimPrefix(exponent[1:], []byte("+")))
	if !ok || shift > 18 {
		return 0, errTime
	}
	fraction := mantissa[min(2, len(mantissa)):]
	if exponent[0] == 'E' && len(fraction) < 6 {
		return 0, errRounded
	}
	var room [32]byte
	plain := append(room[:0], mantissa[0])
	for i := range int(shift) + 9 {
		if i == int(shift) {
			plain = append(plain, '.')
		}
		if plain = append(plain, '0'); i < len(fraction) {
			plain[len(plain)-1] = fraction[i]
		}
	}
	return c.parseEpoch(plain)
}

// inZone returns the Unix time of a wall clock's reading. A reading that comes
// twice, as clocks go back, is taken to be the one nearer the line before.
func (c *clock) inZone(wall int64, text []byte) (unix int64, twice bool, err error) {
	if c.zone == time.UTC {
		return wall, false, nil
	}
	offset := func(unix int64) int64 {
		_, seconds := time.Unix(unix, 0).In(c.zone).Zone()
		return int64(seconds)
	}
	early, late := wall-offset(wall-86400), wall-offset(wall+86400)
	switch {
	case early == late || late+offset(late) != wall:
		return early, false, nil
	case early+offset(early) != wall:
		return late, false, nil
	case !c.begun:
		return 0, true, fmt.Errorf("the time %q came twice in %s; give --time-zone as an offset", text, c.zone)
	case c.last/billion > (early+late)/2:
		return late, true, nil
	}
	return early, true, nil
}
