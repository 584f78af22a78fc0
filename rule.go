package weir

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/calendar"
	"github.com/weir/weir/internal/ruletext"
)

// Algorithm says how a [Rule] counts. The zero value is the token bucket.
type Algorithm uint8

// The algorithms. The constructor of the same name describes each.
const (
	AlgorithmTokenBucket Algorithm = iota
	AlgorithmLeakyBucket
	AlgorithmFixedWindow
	AlgorithmSlidingWindow
	AlgorithmSlidingLog
	AlgorithmCalendar
	AlgorithmConcurrency
)

// String returns the word that rule text uses for a.
func (a Algorithm) String() string {
	if !a.isKnown() {
		return fmt.Sprintf("Algorithm(%d)", uint8(a))
	}
	return algorithmNames[a]
}

var algorithmNames = []string{ruletext.Token, ruletext.Leaky, ruletext.Fixed, ruletext.Sliding, ruletext.Log, ruletext.Calendar, ruletext.Concurrent}

func (a Algorithm) isKnown() bool { return int(a) < len(algorithmNames) }

func (a Algorithm) isBucket() bool { return a <= AlgorithmLeakyBucket }

// The range within which the arithmetic is exact.
const (
	year           = 366 * 24 * time.Hour
	maxPeriod      = ruletext.MaxPeriod // five years; also the longest refill of a bucket
	maxPerNano     = 10                 // 10^10 per second
	maxWindowLimit = 1_000_000_000_000_000
	maxNameLen     = 128
	maxRules       = 16
)

// Unlimited is the Limit of a rule that never denies. A window, a log or a [Concurrency] rule
// still counts, so a key keeps its usage when it comes under a finite limit. A bucket refills
// at once, whatever its Burst, and as a plan it leaves alone what the key has used under others.
// A call is still denied if its cost is negative or its key is blocked.
const Unlimited = math.MaxInt64

// A Rule is one limit, applied to each key separately. It is a plain value:
// build it with a constructor or [ParseRule], or decode it as text.
type Rule struct {
	// Name labels the rule in a [Decision] and matches it across
	// [Limiter.SetRules]. It is optional: at most 128 bytes of UTF-8 with no
	// control characters.
	Name      string
	Algorithm Algorithm
	// Limit units are admitted per Period. The rate must lie between 1 per
	// year and 10^10 per second, and Period between 1 ns and five years.
	// A window's Limit is at most 10^15. A calendar rule's Period is 1, 7 or
	// 30 times 24 hours, which stand for a day, a week and a month. A concurrency
	// rule's Period is its hold.
	//
	// Limit may also be [Unlimited], or 0. A limit of 0 denies every call with
	// [ReasonImpossible], even at a cost of 0. It leaves usage as it is, and a
	// bucket goes on refilling at the key's last rate.
	Limit  int64
	Period time.Duration
	// Burst is what a bucket holds: at least 1, and no more than refills in
	// five years. It is 0 for windows. If Limit is 0 or Unlimited it has no
	// effect, and may be anything but negative.
	Burst int64
	// Zone is the time zone of a calendar rule: an IANA name such as
	// "Europe/Paris", a fixed offset such as "UTC+01:00", "Local", or "" for
	// UTC. It is "" for other rules.
	Zone string
}

// TokenBucket starts each key with burst tokens and adds limit per period,
// continuously, up to burst.
func TokenBucket(limit int64, period time.Duration, burst int64) Rule {
	return Rule{Algorithm: AlgorithmTokenBucket, Limit: limit, Period: period, Burst: burst}
}

// PerSecond returns a token bucket that gains rate tokens a second. It reads
// rate as the simplest fraction that rounds to it, so 0.5 is exactly 1 per 2 s,
// and 1.0/3 is 1 per 3 s. A rate of 0 is a limit of 0, and +Inf and [math.MaxFloat64]
// are [Unlimited], whatever the burst. If rate is NaN or out of range (see [Rule]),
// [Rule.Validate] refuses the result and names the rate.
func PerSecond(rate float64, burst int64) Rule {
	switch {
	case rate == 0:
		return TokenBucket(0, time.Second, burst)
	case rate >= math.MaxFloat64:
		return TokenBucket(Unlimited, time.Second, Unlimited)
	case !rateInRange(rate):
		return TokenBucket(int64(math.Float64bits(rate)), badRatePeriod, burst)
	}
	limit, period := ruletext.PerSecond(rate)
	return TokenBucket(limit, period, burst)
}

// badRatePeriod is the Period of a rule made from a rate that is out of range.
// Its Limit holds the rate's bits, so that an error can name the rate.
const badRatePeriod = math.MinInt64

func rateInRange(perSecond float64) bool {
	return perSecond >= 1/year.Seconds() && perSecond <= maxPerNano*1e9
}

// badRate returns the rate that PerSecond could not use, if r came from one.
func (r Rule) badRate() (rate float64, ok bool) {
	rate = math.Float64frombits(uint64(r.Limit))
	return rate, r.Period == badRatePeriod && !rateInRange(rate)
}

// LeakyBucket decides as a token bucket of that capacity does, but
// [Limiter.Wait] lets its callers out evenly, period/limit apart, and refuses
// once capacity units are queued.
func LeakyBucket(limit int64, period time.Duration, capacity int64) Rule {
	return Rule{Algorithm: AlgorithmLeakyBucket, Limit: limit, Period: period, Burst: capacity}
}

// FixedWindow admits limit units in each period. Windows are aligned to the
// Unix epoch: days are UTC, and weeks start on Thursday.
func FixedWindow(limit int64, period time.Duration) Rule {
	return Rule{Algorithm: AlgorithmFixedWindow, Limit: limit, Period: period}
}

// SlidingWindow counts in fixed windows, and adds the previous window's count
// weighted by the share of the current one that is still to come.
func SlidingWindow(limit int64, period time.Duration) Rule {
	return Rule{Algorithm: AlgorithmSlidingWindow, Limit: limit, Period: period}
}

// SlidingLog admits at most limit units in any span of one period, exactly.
// Its memory grows with the calls in that span, whatever their cost: 48 bytes, and
// 16 to 64 for each. So prefer a [SlidingWindow] for limits in the thousands.
func SlidingLog(limit int64, period time.Duration) Rule {
	return Rule{Algorithm: AlgorithmSlidingLog, Limit: limit, Period: period}
}

// A CalendarUnit is the length of a [Calendar] rule's windows.
type CalendarUnit uint8

// The calendar's units.
const (
	Day   CalendarUnit = iota + 1 // from midnight
	Week                          // from midnight on Monday
	Month                         // from midnight on the first
)

// Calendar admits limit units in each day, week or month of zone, or of UTC if
// zone is nil. Days of 23 and 25 hours are days. Where midnight does not exist
// or comes twice, the day begins at its first instant.
//
// The rule keeps the zone's name, or the offset of a [time.FixedZone].
// [Rule.Validate] refuses any other zone that differs from the one that
// [time.LoadLocation] gives for its name. On a system with no zone database,
// import time/tzdata.
//
// The edges follow the wall clock. After a suspend or a correction of that clock,
// the old ones hold for at most one sweep interval, or 10 s without a sweeper. A step
// back creates no capacity, and a jump forward renews quotas as a real edge does.
func Calendar(limit int64, unit CalendarUnit, zone *time.Location) Rule {
	r := Rule{Algorithm: AlgorithmCalendar, Limit: limit, Zone: calendar.Name(zone)}
	switch unit {
	case Day:
		r.Period = calendar.Day
	case Week:
		r.Period = calendar.Week
	case Month:
		r.Period = calendar.Month
	}
	return r
}

// Concurrency lets at most limit units be out at once, as a semaphore for each key
// does. [Limiter.Take] acquires them, and [Limiter.Settle] with the negated cost
// releases them. A unit that is never released lapses, not before hold and by twice
// hold, so make hold longer than the longest call. A [Ticket] renews its units, and
// then hold needs to cover only a crash.
//
// Such a rule stands alone in its limiter, and joins rate limits as a claim of
// [TakeAll]. A release can come at any time, so the RetryAfter of its denials is only
// a hint, of at most a second.
//
// Units are counted by the time at which they were taken, and not by holder. So release
// each once, and not after a Reset or a restart. A release after the units have lapsed
// frees nothing of anyone else's, but a second release before that does. A lower limit
// keeps every unit that is out, and a snapshot keeps none.
func Concurrency(limit int64, hold time.Duration) Rule {
	return Rule{Algorithm: AlgorithmConcurrency, Limit: limit, Period: hold}
}

// Named returns r with the given name.
func (r Rule) Named(name string) Rule {
	r.Name = name
	return r
}

// Capacity returns the largest cost that r can ever admit, which a [Decision]
// reports as its Limit: Burst for a bucket, Limit for a window. It is 0 or
// [Unlimited] if Limit is.
func (r Rule) Capacity() int64 {
	if r.Algorithm.isBucket() && r.hasRate() {
		return r.Burst
	}
	return r.Limit
}

// hasRate reports whether r's Limit is neither 0 nor Unlimited.
func (r Rule) hasRate() bool { return r.Limit != 0 && r.Limit != Unlimited }

// ParseRule reads a rule written as
//
//	[name=]LIMIT/PERIOD [algorithm] [burst N] [zone]
//
// such as "100/min", "10/s burst 20", "5/10m fixed" or "api=1000/hour sliding".
//
// PERIOD is a unit (ns, us, ms, s, m, h, d or w, or its name), a multiple of
// one ("10 minutes", "1.5s"), or a sum with the largest first ("1h30m").
// It may also be "month". Write years, and several months, in days.
//
// The algorithm is token, leaky, fixed, sliding, log, calendar or concurrent, or a
// full name such as "sliding window". With no algorithm and no burst, a period of a day
// or more makes a quota: a [Calendar] rule for one day, week or month, however it is
// spelt, and a [FixedWindow] for any other, such as "30d". Every other rule with no
// algorithm is a token bucket. A calendar rule is in UTC unless it ends with a zone, as
// in "1000/day Europe/Paris".
//
// A LIMIT with a fraction is a rate, so it makes a bucket at any period: "0.5/s" is
// "1/2s". "1.500" is refused, since it could mean 1500. A bucket's default burst is its LIMIT, rounded up. LIMIT may be 0 or
// "unlimited", as in "unlimited/month", and that word alone is "unlimited/s".
//
// Outside the name and the zone, letter case and spare spaces do not matter, and
// "10r/s", "100 requests per minute", "burst=20" and "1_000" are understood. Put
// the name in double quotes, as in Go, if it holds "=" or could be taken for a
// rate. The text is at most 1,024 bytes, and a rule that is out of range (see
// [Rule]) is an error.
func ParseRule(s string) (Rule, error) {
	t, err := ruletext.Parse(s)
	r := Rule{Name: t.Name, Algorithm: Algorithm(slices.Index(algorithmNames, t.Algorithm)), Limit: t.Limit, Period: t.Period, Burst: t.Burst, Zone: t.Zone}
	if err == nil {
		err = r.validate()
	}
	if err != nil {
		return Rule{}, ruleTextError(s, err)
	}
	return r, nil
}

// String returns the canonical text of r. If r is valid, [ParseRule] turns it
// back into r, except that a Zone of "UTC" becomes "".
func (r Rule) String() string {
	if rate, bad := r.badRate(); bad {
		return fmt.Sprintf("%v/s burst %d", rate, r.Burst)
	}
	return r.plain().String()
}

// plain returns r in the form that the internal packages use.
func (r Rule) plain() ruletext.Rule {
	return ruletext.Rule{Name: r.Name, Algorithm: r.Algorithm.String(), Limit: r.Limit, Period: r.Period, Burst: r.Burst, Zone: r.Zone}
}

// MarshalText returns what [Rule.String] does, or an error if r is out of range.
func (r Rule) MarshalText() ([]byte, error) {
	if err := r.Validate(); err != nil {
		return nil, err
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

// Validate returns an error that names the first field of r that is out of
// range (see [Rule]), or nil if there is none.
func (r Rule) Validate() error {
	if err := r.validate(); err != nil {
		return ruleTextError(r.String(), err)
	}
	return nil
}

// validate reports the first field of r that is out of range.
func (r Rule) validate() error {
	limit, period := uint64(r.Limit), uint64(r.Period)
	rate, badRate := r.badRate()
	isCalendar := r.Algorithm == AlgorithmCalendar
	switch {
	case len(r.Name) > maxNameLen:
		return fmt.Errorf("name is %d bytes long; use at most %d", len(r.Name), maxNameLen)
	case !utf8.ValidString(r.Name) || slices.ContainsFunc([]rune(r.Name), unicode.IsControl):
		return fmt.Errorf("name %q is not plain text; use UTF-8 with no control characters", r.Name)
	case !r.Algorithm.isKnown():
		return fmt.Errorf("algorithm %d is unknown; use token, leaky, fixed, sliding, log, calendar or concurrent", uint8(r.Algorithm))
	case badRate:
		return fmt.Errorf("rate is %v per second; it must be from 1 per year to 10^10 per second", rate)
	case !isCalendar && r.Zone != "":
		return fmt.Errorf("zone is %.60q, but only calendar rules have one; leave it empty", r.Zone)
	case isCalendar && r.Period != calendar.Day && r.Period != calendar.Week && r.Period != calendar.Month:
		return fmt.Errorf("period is %v, which is no unit of the calendar; use Day, Week or Month, or a fixed window", r.Period)
	case r.Limit < 0:
		return fmt.Errorf("limit is %d; it must be at least 0", r.Limit)
	case r.Period < 1 || r.Period > maxPeriod:
		return fmt.Errorf("period is %v; it must be from 1ns to five years", r.Period)
	case r.hasRate() && (limit > maxPerNano*period || arith.ProductLess(limit, uint64(year), period, 1)):
		return fmt.Errorf("rate is %d per %v; it must be from 1 per year to 10^10 per second", r.Limit, r.Period)
	}
	if !r.Algorithm.isBucket() {
		switch {
		case r.Burst != 0:
			return fmt.Errorf("burst is %d, but only buckets have one; leave it 0", r.Burst)
		case r.hasRate() && r.Limit > maxWindowLimit:
			return fmt.Errorf("limit is %d; a window holds from 0 to 10^15, or is unlimited", r.Limit)
		case isCalendar:
			_, err := calendar.Load(r.Zone)
			return err
		}
		return nil
	}
	if !r.hasRate() {
		if r.Burst < 0 {
			return fmt.Errorf("burst is %d; it must be at least 0", r.Burst)
		}
		return nil
	}
	if r.Burst < 1 || arith.ProductLess(uint64(maxPeriod), limit, uint64(r.Burst), period) {
		maxBurst, _ := arith.MulDiv(int64(maxPeriod), r.Limit, int64(r.Period))
		return fmt.Errorf("burst is %d; it must be from 1 to %d, which refills in five years", r.Burst, maxBurst)
	}
	return nil
}

func validateRules(rules []Rule) error {
	if len(rules) == 0 {
		return errors.New(`weir: no rules; give at least one, such as TokenBucket(10, time.Second, 20)`)
	}
	if len(rules) > maxRules {
		return fmt.Errorf("weir: %d rules; a limiter takes from 1 to %d", len(rules), maxRules)
	}
	for i, r := range rules {
		err := r.validate()
		if err == nil && r.Name != "" && slices.ContainsFunc(rules[:i], func(o Rule) bool { return o.Name == r.Name }) {
			err = fmt.Errorf("duplicate name %q; give each rule its own, or none", r.Name)
		}
		if err == nil && r.Algorithm == AlgorithmConcurrency && len(rules) > 1 {
			err = errors.New("a release would refund the other rules too; give a concurrency rule a limiter of its own, and join the two by TakeAll")
		}
		if err != nil {
			return fmt.Errorf("weir: rule %d (%.200q): %w", i+1, r.String(), err)
		}
	}
	return nil
}

// needsTurns reports whether a waiter may have to sleep for r even though its cost fits.
func (r Rule) needsTurns() bool {
	return (r.Algorithm == AlgorithmLeakyBucket || r.Algorithm == AlgorithmConcurrency) && r.Limit != Unlimited
}

// isSlowerThan reports whether r has a lower rate than o.
func (r Rule) isSlowerThan(o Rule) bool {
	return arith.ProductLess(uint64(r.Limit), uint64(o.Period), uint64(o.Limit), uint64(r.Period))
}

// isQuota reports whether r counts over a day or more.
func (r Rule) isQuota() bool { return r.Period >= calendar.Day && r.Algorithm != AlgorithmConcurrency }
