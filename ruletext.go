package weir

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// maxRuleText leaves room for the longest name with every character escaped.
const maxRuleText = 1024

// ParseRule reads a rule written as
//
//	[name=]LIMIT/PERIOD [algorithm] [burst N]
//
// such as "100/min", "10/s burst 20", "5/10m fixed" or "api=1000/hour sliding".
//
// PERIOD is a unit (ns, us, ms, s, m, h, d or w, or its name), a multiple of
// one ("10 minutes", "1.5s"), or a sum with the largest first ("1h30m").
// Months and years vary in length, so write them in days.
//
// The algorithm is token, leaky, fixed, sliding or log, or a full name such as
// "sliding window". The default is a token bucket whose burst is its limit, so
// "1000/day" admits up to 1,999 in its first day: a quota wants "fixed".
//
// Outside the name, letter case and spare spaces do not matter, and "10r/s",
// "100 requests per minute", "burst=20" and "1_000" are understood. Put the
// name in double quotes, as in Go, if it holds "=" or could be taken for a
// rate. The text is at most 1,024 bytes, and a rule that is out of range (see
// [Rule]) is an error.
func ParseRule(s string) (Rule, error) {
	r, err := parseRule(s)
	if err != nil {
		return Rule{}, ruleTextError(s, err)
	}
	return r, nil
}

// String returns the canonical text of r. If r is valid, [ParseRule] turns it
// back into r.
func (r Rule) String() string {
	s := fmt.Sprintf("%s%d/%s", formatRuleName(r.Name), r.Limit, formatPeriod(r.Period))
	if r.Algorithm != AlgorithmTokenBucket {
		s += " " + r.Algorithm.String()
	}
	if r.Burst != r.impliedBurst() {
		s += " burst " + strconv.FormatInt(r.Burst, 10)
	}
	return s
}

// MarshalText returns what [Rule.String] does, or an error if r is out of range.
func (r Rule) MarshalText() ([]byte, error) {
	if err := r.validate(); err != nil {
		return nil, ruleTextError(r.String(), err)
	}
	return []byte(r.String()), nil
}

// UnmarshalText sets r to the result of [ParseRule]. On error, r is unchanged.
func (r *Rule) UnmarshalText(text []byte) error {
	parsed, err := ParseRule(string(text))
	if err == nil {
		*r = parsed
	}
	return err
}

func ruleTextError(text string, err error) error {
	return fmt.Errorf("weir: rule %.200q: %w", text, err)
}

// impliedBurst returns the Burst of a rule whose text gives none.
func (r Rule) impliedBurst() int64 {
	if r.Algorithm.isBucket() {
		return r.Limit
	}
	return 0
}

func formatRuleName(name string) string {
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

func parseRule(s string) (r Rule, err error) {
	if len(s) > maxRuleText {
		return r, fmt.Errorf("text is %d bytes long; use at most %d", len(s), maxRuleText)
	}
	if r.Name, s, err = cutRuleName(strings.TrimSpace(s)); err != nil {
		return r, err
	}
	t := splitRuleText(s)
	if r.Limit, err = t.count("limit"); err != nil {
		return r, err
	}
	t.accept("r", "req", "reqs", "request", "requests", "call", "calls")
	switch {
	case t.accept("rps", "qps"):
		r.Period = time.Second
	case t.accept("rpm", "qpm"):
		r.Period = time.Minute
	case t.accept("/", "per", "every"):
		r.Period, err = t.period()
	default:
		err = t.unexpected(`"/" or "per" after the limit`, "write the limit in plain digits and then the period, as in 10000/min")
	}
	if err != nil {
		return r, err
	}
	if err = t.options(&r); err != nil {
		return r, err
	}
	return r, r.validate()
}

// cutRuleName splits s around the "=" that ends its name, if it has one.
func cutRuleName(s string) (name, rest string, err error) {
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
		if !found || startsWithRate(before) { // as in "10/s burst=20"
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
	t := splitRuleText(s)
	return isNumberToken(t.peek()) && slices.ContainsFunc(t, func(word string) bool {
		return slices.Contains([]string{"/", "per", "every", "rps", "qps", "rpm", "qpm"}, word)
	})
}

// ruleTokens is the unread part of a rule's text: lower-case words, numbers,
// and single other characters. No token is empty.
type ruleTokens []string

func splitRuleText(s string) ruleTokens {
	var tokens ruleTokens
	text := []rune(strings.ToLower(s) + "  ") // the padding ends every look ahead
	digit := func(i int) bool { return '0' <= text[i] && text[i] <= '9' }
	letter := func(i int) bool { return unicode.IsLetter(text[i]) }
	for i := 0; i < len(text); {
		start, c := i, text[i]
		i++
		switch {
		case unicode.IsSpace(c):
			continue
		case (c == '-' || c == '_') && start > 0 && letter(start-1) && letter(i): // "token-bucket"
			continue
		case letter(start):
			for letter(i) {
				i++
			}
		case digit(start), (c == '-' || c == '.') && digit(i):
			for digit(i) || strings.ContainsRune("_.,", text[i]) && digit(i+1) {
				i++
			}
		}
		tokens = append(tokens, string(text[start:i]))
	}
	return tokens
}

func isNumberToken(token string) bool { return strings.ContainsAny(token, "0123456789") }

// peek returns the next token, or "" at the end.
func (t *ruleTokens) peek() string {
	if len(*t) == 0 {
		return ""
	}
	return (*t)[0]
}

// accept consumes the next token if it is one of words.
func (t *ruleTokens) accept(words ...string) bool {
	if len(*t) == 0 || !slices.Contains(words, t.peek()) {
		return false
	}
	*t = (*t)[1:]
	return true
}

func (t *ruleTokens) unexpected(want, remedy string) error {
	if len(*t) == 0 {
		return fmt.Errorf("expected %s; %s", want, remedy)
	}
	return fmt.Errorf("expected %s, found %.40q; %s", want, t.peek(), remedy)
}

// number consumes a number token, and returns it without underscores.
func (t *ruleTokens) number(what string) (string, error) {
	token := t.peek()
	if strings.Contains(token, ",") {
		return "", fmt.Errorf("the comma in %s %.40q is ambiguous; write thousands as 1000 or 1_000, and fractions with a point", what, token)
	}
	t.accept(token)
	return strings.ReplaceAll(token, "_", ""), nil
}

// count consumes a whole number.
func (t *ruleTokens) count(what string) (int64, error) {
	if !isNumberToken(t.peek()) {
		return 0, t.unexpected("a number for the "+what, "write [name=]LIMIT/PERIOD [algorithm] [burst N], as in 10/s burst 20")
	}
	digits, err := t.number(what)
	if err != nil {
		return 0, err
	}
	if strings.Contains(digits, ".") {
		return 0, fmt.Errorf("%s %.40q must be a whole number; write 1/2s for half a unit a second, and 1000 for a thousand", what, digits)
	}
	n, err := strconv.ParseInt(digits, 10, 64)
	if err != nil {
		return 0, fmt.Errorf("%s %.40q is out of range; use a positive number that fits an int64", what, digits)
	}
	return n, nil
}

// period consumes a bare unit, or multiples of ever smaller units.
func (t *ruleTokens) period() (time.Duration, error) {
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
		if !ok || part > maxPeriod {
			return 0, fmt.Errorf("period is %.40q times %v; it must be whole nanoseconds, from 1ns to five years", number, unit)
		}
		sum, last = sum+part, unit // one part per unit cannot overflow
	}
	return sum, nil
}

func (t *ruleTokens) unit() (time.Duration, error) {
	for _, u := range periodUnits {
		if t.accept(u.alone, u.suffix) || t.accept(u.others...) {
			return u.size, nil
		}
	}
	switch word := t.peek(); strings.TrimSuffix(word, "s") {
	case "mo", "mon", "mth", "month", "y", "yr", "year":
		return 0, fmt.Errorf("unit %q varies in length; write days, as in 30d or 365d", word)
	}
	return 0, t.unexpected("a unit of time", "use ns, us, ms, s, min, hour, day or week, as in 100/min or 5/10s")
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
	part, rem := mulDiv(f, int64(unit), scale)
	total, _ := mulAddDiv(w, int64(unit), part, 1)
	return time.Duration(total), rem == 0
}

// options consumes the rest: an algorithm and a burst, in either order.
func (t *ruleTokens) options(r *Rule) (err error) {
	var hasAlgorithm, hasBurst bool
	for len(*t) > 0 {
		t.accept(",")
		if t.accept("burst", "capacity") {
			if hasBurst {
				return errors.New("the burst is given twice; keep one")
			}
			hasBurst = true
			t.accept("=", ":", "of")
			if r.Burst, err = t.count("burst"); err != nil {
				return err
			}
			continue
		}
		a, ok := t.algorithm()
		if !ok {
			return t.unexpected("an algorithm or a burst", "use token, leaky, fixed, sliding, log or burst N, and give each rule a text of its own")
		}
		if hasAlgorithm {
			return fmt.Errorf("two algorithms are given, %v and %v; keep one", r.Algorithm, a)
		}
		r.Algorithm, hasAlgorithm = a, true
	}
	if !hasBurst {
		r.Burst = r.impliedBurst()
	} else if !r.Algorithm.isBucket() {
		return fmt.Errorf("burst is %d, but only buckets have one; drop it, or use token or leaky in place of %v", r.Burst, r.Algorithm)
	}
	return nil
}

func (t *ruleTokens) algorithm() (Algorithm, bool) {
	switch {
	case t.accept("token", "tokenbucket", "gcra"):
		t.accept("bucket")
		return AlgorithmTokenBucket, true
	case t.accept("leaky", "leakybucket"):
		t.accept("bucket")
		return AlgorithmLeakyBucket, true
	case t.accept("fixed", "fixedwindow"):
		t.accept("window")
		return AlgorithmFixedWindow, true
	case t.accept("sliding", "slidingwindow"):
		t.accept("window")
		if t.accept("log") {
			return AlgorithmSlidingLog, true
		}
		t.accept("counter")
		return AlgorithmSlidingWindow, true
	}
	return AlgorithmSlidingLog, t.accept("log", "slidinglog")
}
