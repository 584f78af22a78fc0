// Package ruletext reads and writes the text form of a rule, such as
// "api=10/s burst 20". It knows the grammar. Package weir documents that, and
// checks that the numbers are in range.
package ruletext

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/calendar"
)

// maxText leaves room for the longest name with every character escaped.
const maxText = 1024

// MaxPeriod is the longest period: five years of 366 days.
const MaxPeriod = 5 * 366 * 24 * time.Hour

// Unlimited is the limit or burst that is written as unlimitedWord.
const Unlimited = math.MaxInt64

const unlimitedWord = "unlimited"

// The words for the algorithms.
const (
	Token      = "token"
	Leaky      = "leaky"
	Fixed      = "fixed"
	Sliding    = "sliding"
	Log        = "log"
	Calendar   = "calendar"
	Concurrent = "concurrent"
)

// A Rule is the parsed form of a rule's text. Its fields mean what those of
// weir.Rule do.
type Rule struct {
	Name, Algorithm string
	Limit           int64
	Period          time.Duration
	Burst           int64
	Zone            string
}

func (r Rule) isBucket() bool { return r.Algorithm == Token || r.Algorithm == Leaky }

// String returns the canonical text of r. It leaves the algorithm out only for a month,
// and for a token bucket of less than a day.
func (r Rule) String() string {
	s := fmt.Sprintf("%s%s/%s", formatName(r.Name), formatCount(r.Limit), formatPeriod(r.Period))
	if r.Algorithm == Calendar && r.Period == calendar.Month {
		s = fmt.Sprintf("%s%s/month", formatName(r.Name), formatCount(r.Limit))
	} else if r.Algorithm != Token || r.Period >= calendar.Day {
		s += " " + r.Algorithm
	}
	if r.Burst != r.impliedBurst() {
		s += " burst " + formatCount(r.Burst)
	}
	if r.Zone != "" {
		s += " " + r.Zone
	}
	return s
}

// impliedAlgorithm returns the algorithm of a rule whose text gives only a whole limit and
// a period. Whoever writes 1000/day means a quota, and a bucket would admit nearly twice that.
func impliedAlgorithm(period time.Duration) string {
	switch {
	case period == calendar.Day, period == calendar.Week:
		return Calendar
	case period > calendar.Day:
		return Fixed
	}
	return Token
}

// impliedBurst returns the Burst of a rule whose text gives none.
func (r Rule) impliedBurst() int64 {
	if r.isBucket() {
		return r.Limit
	}
	return 0
}

func formatCount(n int64) string {
	if n == Unlimited {
		return unlimitedWord
	}
	return strconv.FormatInt(n, 10)
}

func formatName(name string) string {
	if name == "" {
		return ""
	}
	if strings.ContainsFunc(name, func(c rune) bool {
		return !unicode.IsLetter(c) && !unicode.IsDigit(c) && !strings.ContainsRune("_-.:", c)
	}) || startsWithRate(name) {
		name = strconv.Quote(name)
	}
	return name + "="
}

// formatPeriod writes d in the largest unit that divides it.
func formatPeriod(d time.Duration) string {
	if d == 0 {
		return "0s"
	}
	u := periodUnits[slices.IndexFunc(periodUnits, func(u periodUnit) bool { return d%u.size == 0 })]
	if d == u.size {
		return u.alone
	}
	return strconv.FormatInt(int64(d/u.size), 10) + u.suffix
}

type periodUnit struct {
	size          time.Duration
	alone, suffix string // canonical: "5/min" and "5/10m"
	others        []string
}

// periodUnits is ordered largest first.
var periodUnits = []periodUnit{
	{7 * 24 * time.Hour, "week", "w", []string{"weeks", "wk", "wks"}},
	{24 * time.Hour, "day", "d", []string{"days"}},
	{time.Hour, "hour", "h", []string{"hours", "hr", "hrs"}},
	{time.Minute, "min", "m", []string{"mins", "minute", "minutes"}},
	{time.Second, "s", "s", []string{"sec", "secs", "second", "seconds"}},
	{time.Millisecond, "ms", "ms", []string{"msec", "msecs", "milli", "millis", "millisecond", "milliseconds"}},
	{time.Microsecond, "us", "us", []string{"\u00b5s", "\u03bcs", "usec", "usecs", "micro", "micros", "microsecond", "microseconds"}},
	{time.Nanosecond, "ns", "ns", []string{"nsec", "nsecs", "nano", "nanos", "nanosecond", "nanoseconds"}},
}

// Parse reads a rule's text. It leaves most range checks to its caller.
func Parse(s string) (r Rule, err error) {
	r.Algorithm = Token
	if len(s) > maxText {
		return r, fmt.Errorf("text is %d bytes long; use at most %d", len(s), maxText)
	}
	if r.Name, s, err = cutName(strings.TrimSpace(s)); err != nil {
		return r, err
	}
	t := split(s)
	written := t.peek()
	var periods int64
	if r.Limit, periods, err = t.limit(); err != nil {
		return r, err
	}
	month := false
	t.accept("r", "req", "reqs", "request", "requests", "call", "calls")
	switch {
	case t.accept("rps", "qps"), written == unlimitedWord && len(t) == 0:
		r.Period = time.Second
	case t.accept("rpm", "qpm"):
		r.Period = time.Minute
	case t.accept("/", "per", "every"):
		if month = t.month(); month {
			r.Algorithm, r.Period = Calendar, calendar.Month
		} else {
			r.Period, err = t.period()
		}
	default:
		err = t.unexpected(`"/" or "per" after the limit`, "write the limit in plain digits and then the period, as in 10000/min")
	}
	if err != nil {
		return r, err
	}
	hasAlgorithm, hasBurst, err := t.options(&r)
	if err != nil {
		return r, err
	}
	// Only a bucket has a burst or a fraction, so either asks for one.
	if !month && !hasAlgorithm && !hasBurst && periods == 1 {
		r.Algorithm = impliedAlgorithm(r.Period)
	}
	err = t.zone(&r, lastWord(s), month || hasAlgorithm)
	switch {
	case err != nil:
		return r, err
	case month && r.Algorithm != Calendar:
		return r, fmt.Errorf("a month varies in length, so only a calendar rule has one; drop %q, or write 30d", r.Algorithm)
	case !month && r.Algorithm == Calendar && r.Period == calendar.Month:
		return r, errors.New("30 days are not a unit of the calendar; write month, as in 1000/month, or use fixed")
	case hasBurst && !r.isBucket():
		return r, fmt.Errorf("burst is %d, but only buckets have one; drop it, or use token or leaky in place of %v", r.Burst, r.Algorithm)
	case !hasBurst:
		r.Burst = r.impliedBurst()
		if periods > 1 { // the limit as written, rounded up
			r.Burst = (r.Limit-1)/periods + 1
		}
	}
	err = r.stretch(periods, written)
	return r, err
}

// month consumes a period of one month, if that comes next.
func (t *tokens) month() bool {
	rest := *t
	rest.accept("1")
	if !rest.accept("month", "months", "mo", "mth") {
		return false
	}
	*t = rest
	return true
}

// cutName splits s around the "=" that ends its name, if it has one.
func cutName(s string) (name, rest string, err error) {
	if strings.HasPrefix(s, `"`) {
		quoted, _ := strconv.QuotedPrefix(s) // empty if malformed, which Unquote reports
		name, err = strconv.Unquote(quoted)
		after, found := strings.CutPrefix(strings.TrimSpace(s[len(quoted):]), "=")
		// Unquote would silently replace raw bytes that are not UTF-8.
		if err != nil || !found || strings.ToValidUTF8(quoted, "") != quoted {
			return "", "", errors.New(`only a name may be quoted, as a Go string followed by "=": write "my name"=10/s`)
		}
		rest = after
	} else {
		before, after, found := strings.Cut(s, "=")
		if !found || startsWithRate(before) || isUnlimitedWithBurst(before, after) { // as in "10/s burst=20"
			return "", s, nil
		}
		name, rest = strings.TrimSpace(before), after
	}
	if name == "" {
		return "", "", errors.New(`the name before "=" is empty; give one, as in api=10/s, or drop the "="`)
	}
	return name, rest, nil
}

func startsWithRate(s string) bool {
	t := split(s)
	return isNumberToken(t.peek()) && slices.ContainsFunc(t, func(word string) bool {
		return slices.Contains([]string{"/", "per", "every", "rps", "qps", "rpm", "qpm"}, word)
	})
}

// isUnlimitedWithBurst reports whether the text around an "=" is like "unlimited/s burst=20", and
// not a rule whose name begins with that word.
func isUnlimitedWithBurst(before, after string) bool {
	t, rest := split(before), split(after)
	return t.accept(unlimitedWord) && isNumberToken(rest.peek()) && !startsWithRate(after)
}

// period consumes a bare unit, or multiples of ever smaller units.
func (t *tokens) period() (time.Duration, error) {
	if !isNumberToken(t.peek()) {
		return t.unit()
	}
	var sum time.Duration
	for last := time.Duration(math.MaxInt64); isNumberToken(t.peek()); {
		number, err := t.number("period")
		if err != nil {
			return 0, err
		}
		unit, err := t.unit()
		if err != nil {
			return 0, err
		}
		if unit >= last {
			return 0, errors.New("the period's units are repeated or out of order; write the largest first, as in 1h30m")
		}
		part, ok := scaleDecimal(number, unit)
		if !ok || part > MaxPeriod {
			return 0, fmt.Errorf("period is %.40q times %v; it must be whole nanoseconds, from 1ns to five years", number, unit)
		}
		sum, last = sum+part, unit // one part per unit cannot overflow
	}
	return sum, nil
}

func (t *tokens) unit() (time.Duration, error) {
	for _, u := range periodUnits {
		if t.accept(u.alone, u.suffix) || t.accept(u.others...) {
			return u.size, nil
		}
	}
	switch word := t.peek(); strings.TrimSuffix(word, "s") {
	case "mo", "mon", "mth", "month", "y", "yr", "year":
		return 0, fmt.Errorf("unit %q varies in length; write days, as in 90d or 365d, or one calendar month, as in 1000/month", word)
	}
	return 0, t.unexpected("a unit of time", "use ns, us, ms, s, min, hour, day, week or month, as in 100/min or 5/10s")
}

// scaleDecimal returns number × unit exactly, saturating at the largest
// Duration. It fails if number is malformed or negative, or if the product is
// not a whole number of nanoseconds.
func scaleDecimal(number string, unit time.Duration) (time.Duration, bool) {
	whole, fraction, _ := strings.Cut(number, ".")
	fraction = strings.TrimRight(fraction, "0")
	w, errWhole := strconv.ParseInt("0"+whole, 10, 64)
	f, errFraction := strconv.ParseInt("0"+fraction, 10, 64)
	scale, errScale := strconv.ParseInt("1"+strings.Repeat("0", len(fraction)), 10, 64)
	if errWhole != nil || errFraction != nil || errScale != nil {
		return 0, false
	}
	part, rem := arith.MulDiv(f, int64(unit), scale)
	total, _ := arith.MulAddDiv(w, int64(unit), part, 1)
	return time.Duration(total), rem == 0
}

// options consumes an algorithm and a burst, in either order, and reports which were there.
func (t *tokens) options(r *Rule) (hasAlgorithm, hasBurst bool, err error) {
	for len(*t) > 0 {
		if t.accept(",") && len(*t) == 0 {
			return false, false, errors.New("the text ends with a comma; drop it")
		}
		if t.accept("burst", "capacity") {
			if hasBurst {
				return false, false, errors.New("the burst is given twice; keep one")
			}
			hasBurst = true
			t.accept("=", ":", "of")
			if r.Burst, err = t.count("burst"); err != nil {
				return false, false, err
			}
			continue
		}
		a, ok := t.algorithm()
		if !ok {
			break
		}
		if hasAlgorithm {
			return false, false, fmt.Errorf("two algorithms are given, %v and %v; keep one", r.Algorithm, a)
		}
		r.Algorithm, hasAlgorithm = a, true
	}
	return hasAlgorithm, hasBurst, nil
}

// zone reads what is left of the text, which must be nothing or a calendar rule's zone.
// last is the text's last word, as it was written. Unless the text has chosen its algorithm,
// a word that does not look like a zone is reported as a misspelt algorithm.
func (t *tokens) zone(r *Rule, last string, hasAlgorithm bool) error {
	if len(*t) == 0 {
		return nil
	}
	isWord := strings.IndexFunc(last, unicode.IsLetter) == 0 && slices.Equal(*t, split(last))
	isZone := isWord && looksLikeZone(last)
	switch {
	case r.Algorithm == Calendar && (isZone || isWord && hasAlgorithm):
		if !strings.EqualFold(last, "UTC") {
			r.Zone = last
		}
		return nil
	case r.Algorithm == Calendar && hasAlgorithm:
		return t.unexpected("a zone or the end", "the zone comes last, as in 1000/day Europe/Paris, and each rule has a text of its own")
	case isZone:
		return fmt.Errorf("only calendar rules have a zone; drop %.40q, or write the rule as in 1000/day %.40s", last, last)
	}
	return t.unexpected("an algorithm or a burst", "use token, leaky, fixed, sliding, log, calendar, concurrent or burst N, and give each rule a text of its own")
}

// looksLikeZone reports whether word is a time zone, or has the form Area/Place of one that
// this system may lack.
func looksLikeZone(word string) bool {
	if strings.EqualFold(word, "UTC") || strings.Contains(word, "/") && !isNumberToken(word) {
		return true
	}
	_, err := calendar.Load(word)
	return err == nil
}

func (t *tokens) algorithm() (string, bool) {
	switch {
	case t.accept("token", "tokenbucket", "gcra"):
		t.accept("bucket")
		return Token, true
	case t.accept("leaky", "leakybucket"):
		t.accept("bucket")
		return Leaky, true
	case t.accept("calendar"):
		return Calendar, true
	case t.accept("concurrent", "concurrency"):
		return Concurrent, true
	case t.accept("fixed", "fixedwindow"):
		t.accept("window")
		return Fixed, true
	case t.accept("sliding", "slidingwindow"):
		t.accept("window")
		if t.accept("log") {
			return Log, true
		}
		t.accept("counter")
		return Sliding, true
	}
	return Log, t.accept("log", "slidinglog")
}
