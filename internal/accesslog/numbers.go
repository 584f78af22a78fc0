package accesslog

import "bytes"

func isDigit(c byte) bool  { return c-'0' < 10 }
func isLetter(c byte) bool { return (c|0x20)-'a' < 26 }

// digits returns the value and length of the run of digits that begins b. The
// value means nothing if the length is over 19.
func digits(b []byte) (value uint64, n int) {
	for n < len(b) && isDigit(b[n]) {
		value = value*10 + uint64(b[n]-'0')
		n++
	}
	return value, n
}

// number parses b as 1 to 18 digits.
func number(b []byte) (int64, bool) {
	value, n := digits(b)
	return int64(value), n == len(b) && n > 0 && n <= 18
}

// billionths returns the digits that begin b as a fraction of 1e9, rounded
// down, and how many there are.
func billionths(b []byte) (value int64, n int) {
	for scale := int64(1e8); n < len(b) && isDigit(b[n]); n++ {
		value += int64(b[n]-'0') * scale
		scale /= 10
	}
	return value, n
}

// parseOffset parses Z, UTC, +02, +0200, +02:00 or UTC+2 as seconds east.
func parseOffset(b []byte) (int64, bool) {
	if len(b) == 1 {
		return 0, b[0]|0x20 == 'z'
	}
	b = bytes.TrimSuffix(b, []byte(" UTC"))
	named := bytes.HasPrefix(b, []byte("UTC")) || bytes.HasPrefix(b, []byte("GMT"))
	if named {
		b = b[3:]
	}
	if len(b) == 0 || b[0] != '+' && b[0] != '-' {
		return 0, named && len(b) == 0
	}
	hours, n := digits(b[1:])
	minutes := uint64(0)
	switch rest := b[1+n:]; {
	case n == 4 && len(rest) == 0:
		hours, minutes = hours/100, hours%100
	case n != 2 && (n != 1 || !named):
		return 0, false
	case len(rest) > 0:
		if minutes, n = digits(rest[1:]); rest[0] != ':' || n != 2 || len(rest) != 3 {
			return 0, false
		}
	}
	seconds := int64(hours*3600 + minutes*60)
	if b[0] == '-' {
		seconds = -seconds
	}
	return seconds, hours < 24 && minutes < 60
}
