package accesslog

import (
	"bytes"
	"fmt"
	"math"
	"regexp"
	"strconv"
)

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

func unhex(c byte) int {
	switch {
	case isDigit(c):
		return int(c - '0')
	case (c|0x20)-'a' < 6:
		return int((c|0x20)-'a') + 10
	}
	return -1
}

// hexByte parses the two hexadecimal digits that begin b.
func hexByte(b []byte) (byte, bool) {
	if len(b) < 2 {
		return 0, false
	}
	high, low := unhex(b[0]), unhex(b[1])
	return byte(high<<4 | low), high >= 0 && low >= 0
}

// grouped matches a number whose thousands are set apart beyond doubt: by
// spaces or apostrophes, more than once, or before another decimal mark.
var grouped = regexp.MustCompile(`^(?:(\d{1,3}(?:[ '\x{a0}\x{202f}]\d{3})+)([.,]\d+)?` +
	`|(\d{1,3}(?:,\d{3})+)(\.\d+)|(\d{1,3}(?:\.\d{3})+)(,\d+)|(\d{1,3}(?:(?:,\d{3}){2,}|(?:\.\d{3}){2,}))())$`)

// ungroup removes such separators.
func ungroup(b []byte) ([]byte, bool) {
	m := grouped.FindSubmatch(b)
	for i := 1; i < len(m); i += 2 {
		if m[i] != nil {
			whole := bytes.FieldsFunc(m[i], func(c rune) bool { return c < '0' || c > '9' })
			return append(bytes.Join(whole, nil), m[i+1]...), true
		}
	}
	return nil, false
}

// parseCost reads a whole number. An empty cost is 1.
func parseCost(b []byte) (int64, error) {
	b = trim(b)
	cost, n := digits(b)
	switch {
	case len(b) == 0 || string(b) == "-":
		return 1, nil
	case n == 0 || n > 18:
		return 0, errCost
	case n == len(b):
		return int64(cost), nil
	}
	if fraction, m := digits(b[n+1:]); (b[n] == '.' || b[n] == ',') && n+1+m == len(b) {
		if m == 3 && n <= 3 && b[0] != '0' {
			return 0, fmt.Errorf("the cost %s could have thousands or decimals; write it in digits alone", b)
		}
		if fraction != 0 || m > 18 {
			return 0, errCost
		}
		return int64(cost), nil
	}
	if plain, ok := ungroup(b); ok {
		return parseCost(plain)
	}
	if bytes.ContainsAny(b, "eE") { // as in 1.5E+03
		if f, err := strconv.ParseFloat(string(b), 64); err == nil && f < 1<<53 && f == math.Trunc(f) {
			return int64(f), nil
		}
	}
	return 0, errCost
}
