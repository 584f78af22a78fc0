package accesslog

import (
	"cmp"
	"fmt"
	"math/big"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const (
	endOfTime = 7258118400 // 2200-01-01, in Unix seconds

	errTime    problem = "the time is not an epoch number, or a date with a time of day"
	errZone    problem = "the time's zone is not Z, UTC or an offset"
	errRange   problem = "the time is outside 1970 to 2199"
	errCost    problem = "the cost is not a whole number of 0 or more, in at most 18 digits"
	errRounded problem = "a spreadsheet has rounded the time; export it with all its digits"
)

// serverLayouts are how servers write times. Others are taken apart first, which is slower.
var serverLayouts = []string{"02/Jan/2006:15:04:05 Z0700", time.RFC3339, "02/Jan/2006:15:04:05", time.DateTime}

// spelling matches a time in upper case: a weekday, three parts of a date, a time of day and a zone.
var spelling = regexp.MustCompile(`^(?:[A-Z]{3}, *)?(\d+|[A-Z]+)[-,./ ]{1,2}(\d\d?|[A-Z]+)([-,./ ]{1,2})(\d+)[T :,_]\s*` +
	`(\d\d?:\d\d)(?::(\d\d)([.,]\d+)?)?[\s\pZ]*([AP]M)?\s*(.{0,20})$`)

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

// parseEpoch reads a count since 1970. Its size tells its unit.
func (c *clock) parseEpoch(text string) (int64, error) {
	digits, fraction, ok := splitNumber(text)
	if i := strings.IndexByte(text, 'E'); !ok {
		return 0, errTime
	} else if i >= 0 && i < len("1.772618") {
		return 0, errRounded
	}
	whole, err := strconv.ParseInt(digits, 10, 64)
	unit := int64(time.Second) // in nanoseconds
	for limit := int64(1e11); unit > 1 && whole >= limit; limit *= 1000 {
		unit /= 1000
	}
	if err != nil || whole >= endOfTime*1e9/unit {
		return 0, errRange
	}
	billionths, _ := strconv.ParseInt((fraction + "000000000")[:9], 10, 64)
	t := whole*unit + billionths*unit/1e9
	if t < 1e18 && c.last >= 1.1e18 { // 2001 after 2004: digits are missing
		return 0, errCut
	} else if c.text == "" && whole >= 40000 && whole < 55000 {
		return 0, fmt.Errorf("the time %s could be seconds or a spreadsheet's day number; write ISO 8601 or epoch times", text)
	}
	return t, nil
}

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

// parseSpelling reads a time as people and spreadsheets write it.
func (c *clock) parseSpelling(text string) (t time.Time, zoned bool, err error) {
	m := spelling.FindStringSubmatch(strings.ToUpper(text))
	if m == nil {
		return t, false, errTime
	}
	first, _ := strconv.Atoi(m[1])
	second, _ := strconv.Atoi(m[2])
	switch {
	case first > 31 || c.order != "":
	case len(m[4]) == 2 && c.text != "": // unlike the lines before, so damaged
		return t, false, errTime
	case len(m[4]) == 2:
		return t, false, fmt.Errorf("the date in %q has a year of two digits; give --date-order dmy or mdy if it comes last", text)
	case first*second == 0 || first == second || min(first, second) > 12 || strings.HasSuffix(m[3], "."):
	case first > 12:
		c.order = "dmy"
	case second > 12:
		c.order = "mdy"
	default:
		return t, false, fmt.Errorf("the date in %q could have the day or the month first; give --date-order dmy or mdy", text)
	}
	if first > 31 { // put the parts in the order day, month, year
		m[1], m[4] = m[4], m[1]
	} else if first == 0 || c.order == "mdy" && second > 0 {
		m[1], m[2] = m[2], m[1]
	}
	if len(m[4]) == 2 {
		m[4] = "20" + m[4]
	}
	seconds := strings.Replace(cmp.Or(m[6], "00"), "60", "59", 1) // a leap second repeats the one before
	t, layout := parseAny(fmt.Sprintf("%s %.3s %s %s:%s%s%s", m[1], m[2], m[4], m[5], seconds, m[7], m[8]),
		"2 1 2006 15:04:05", "2 Jan 2006 15:04:05", "2 1 2006 3:04:05PM", "2 Jan 2006 3:04:05PM")
	offset, zoned := parseOffset(m[9])
	if layout == "" {
		err = errTime
	} else if !zoned && m[9] != "" {
		err = errZone
	}
	return t.Add(-time.Duration(offset) * time.Second), zoned, err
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
	case c.text == "":
		return 0, fmt.Errorf("the time %q came twice in %s; give --time-zone as an offset", text, c.zone)
	case c.last/1e9 > (early+late)/2:
		return late, nil
	}
	return early, nil
}

// grouped matches a number whose thousands are set apart beyond doubt: by
// spaces or apostrophes, more than once, or before another decimal mark.
var grouped = regexp.MustCompile(`^(?:(\d{1,3}(?:[ '\x{a0}\x{202f}]\d{3})+)(?:[.,](\d+))?` +
	`|(\d{1,3}(?:,\d{3})+)\.(\d+)|(\d{1,3}(?:\.\d{3})+),(\d+)|(\d{1,3}(?:(?:,\d{3}){2,}|(?:\.\d{3}){2,}))())$`)

var scientific, nonDigit = regexp.MustCompile(`^\d+([.,]\d+)?[eE]\+?\d\d?$`), regexp.MustCompile(`\D`)

// isNumeric reports whether s is one or more of the digits and the given marks.
func isNumeric(s, marks string) bool { return s != "" && strings.Trim(s, "0123456789"+marks) == "" }

// splitNumber returns the digits before and after the decimal point or comma of
// a number, which may have an exponent or separators between its thousands.
func splitNumber(s string) (whole, fraction string, ok bool) {
	whole, fraction, found := strings.Cut(strings.Replace(s, ",", ".", 1), ".")
	if isNumeric(whole, "") && (!found || isNumeric(fraction, "")) {
		return whole, fraction, true
	}
	if len(s) < 40 && scientific.MatchString(s) {
		exact, _ := new(big.Rat).SetString(strings.Replace(s, ",", ".", 1))
		return strings.Cut(exact.FloatString(9), ".")
	}
	for i, m := 1, grouped.FindStringSubmatch(s); i < len(m); i += 2 {
		if m[i] != "" {
			return nonDigit.ReplaceAllString(m[i], ""), m[i+1], true
		}
	}
	return "", "", false
}

// parseCost reads a whole number. An empty cost is 1.
func parseCost(s string) (int64, error) {
	if s = strings.TrimPrefix(strings.TrimSpace(s), "+"); s == "" {
		return 1, nil
	}
	whole, fraction, ok := splitNumber(s)
	switch {
	case ok && len(fraction) == 3 && len(whole) <= 3 && s[0] != '0':
		return 0, fmt.Errorf("the cost %s could have thousands or decimals; write it in digits alone", s)
	case !ok || len(whole) > 18 || strings.Trim(fraction, "0") != "":
		return 0, errCost
	}
	return strconv.ParseInt(whole, 10, 64)
}
