package page

import (
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"
)

// maxClip is the most bytes shown of a key or a line.
const maxClip = 400

// text spells out, as Go would, whatever in s is invisible, steers the text
// round it or is not UTF-8. Markup is left to the template.
func text(s string) string {
	var b strings.Builder
	for s != "" {
		r, size := utf8.DecodeRuneInString(s)
		if r == utf8.RuneError || !unicode.IsPrint(r) || unicode.Is(unicode.Other_Default_Ignorable_Code_Point, r) {
			quoted := strconv.QuoteToASCII(s[:size])
			b.WriteString(quoted[1 : len(quoted)-1])
		} else {
			b.WriteRune(r)
		}
		s = s[size:]
	}
	return b.String()
}

// clip is text for a string from a log, which may be empty or very long.
func clip(s string) string {
	if s == "" {
		return `""`
	}
	for i := range s {
		if i >= maxClip {
			return text(s[:i]) + "…"
		}
	}
	return text(s)
}

// number writes a count with commas between the thousands.
func number(n int64) string {
	if n < 1000 {
		return strconv.FormatInt(n, 10)
	}
	return fmt.Sprintf("%s,%03d", number(n/1000), n%1000)
}

func count(n int64, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return number(n) + " " + noun
}

// share writes a percentage, and never rounds some to none or to all.
func share(part, whole int64) string {
	percent := 100 * float64(part) / float64(whole)
	switch {
	case part == 0:
		return "0%"
	case part == whole:
		return "100%"
	case percent < 0.1:
		return "<0.1%"
	case percent > 99.9:
		return ">99.9%"
	}
	return fmt.Sprintf("%.1f%%", percent)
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
	return count(n, unit)
}
