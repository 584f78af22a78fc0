package httplimit

import (
	"math"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/calendar"
)

// concurrentUnit ends the policy of a concurrency rule.
const concurrentUnit = `;qu="concurrent-requests"`

// A policy is the header text for decisions that describe one rule.
type policy struct {
	name string // quoted
	list string // the value of RateLimit-Policy
	// The list is right for Unix times from first to last. Only calendar rules
	// narrow that span.
	first, last int64
	// A bucket gains limit units in each period. For other rules they are 0.
	limit, period int64
	// Under a sliding window or log, a Decision does not say when the next unit comes.
	sliding bool
}

// untilMore shortens wait, the result of reset(d), to the time until a bucket has one
// more unit. A bucket refills at a steady rate, so that is ResetAfter less the time
// that the other missing units take.
func (p *policy) untilMore(d *weir.Decision, wait time.Duration) time.Duration {
	if p.limit == 0 || wait != d.ResetAfter || d.RetryAfter > 0 && d.Reason != weir.ReasonImpossible || d.Remaining >= d.Limit {
		return wait
	}
	others, _ := arith.MulDiv(d.Limit-d.Remaining-1, p.period, p.limit)
	return max(wait-time.Duration(others), 1)
}

// policyName returns a rule's name in printable ASCII, as headers need it. Go quotes such
// text just as a structured field does.
func policyName(name string, index int) string {
	switch {
	case name == "" && index == 0:
		return "default"
	case name == "":
		return "rule-" + strconv.Itoa(index+1)
	case strings.ContainsFunc(name, func(r rune) bool { return r < ' ' || r > '~' }):
		return url.PathEscape(name)
	}
	return name
}

// barePolicy describes a decision whose rule is not known.
func barePolicy(d *weir.Decision) policy {
	rule := weir.FixedWindow(d.Limit, 0)
	if d.Concurrent {
		rule = weir.Concurrency(d.Limit, 0)
	}
	name := strconv.AppendQuote(make([]byte, 0, 64), policyName(d.Rule, int(d.RuleIndex)))
	list := string(appendParameters(name, rule))
	return policy{name: list[:len(name)], list: list}
}

// newPolicy returns the policy for decisions that describe rules[binding] at the
// Unix time now; it lists all but the unlimited rules. Names in the header must differ
// by more than case, so a rule whose name clashes with an earlier one, or with that of
// rules[binding], is left out. rules[binding] is always listed.
//
// With many plans it runs for most requests, so it has to be cheap.
func newPolicy(rules []weir.Rule, binding int, now int64) policy {
	p := policy{first: math.MinInt64, last: math.MaxInt64}
	switch r := &rules[binding]; r.Algorithm {
	case weir.AlgorithmTokenBucket, weir.AlgorithmLeakyBucket:
		p.limit, p.period = r.Limit, int64(r.Period)
	case weir.AlgorithmSlidingWindow, weir.AlgorithmSlidingLog:
		p.sliding = true
	}
	b, seen := make([]byte, 0, 256), append(make([]string, 0, 8), policyName(rules[binding].Name, binding))
	var nameStart, nameEnd int
	for i, r := range rules {
		name := seen[0]
		if i != binding {
			name = policyName(r.Name, i)
			if r.Limit == weir.Unlimited || slices.ContainsFunc(seen, func(s string) bool { return strings.EqualFold(s, name) }) {
				continue
			}
			seen = append(seen, name)
		}
		if len(b) > 0 {
			b = append(b, ", "...)
		}
		start := len(b)
		if b = strconv.AppendQuote(b, name); i == binding {
			nameStart, nameEnd = start, len(b)
		}
		if from, to, ok := calendarWindow(r, now); ok {
			r.Period, p.first, p.last = time.Duration(to-from), max(p.first, from), min(p.last, to-1)
		}
		b = appendParameters(b, r)
	}
	p.list = string(b)
	p.name = p.list[nameStart:nameEnd]
	return p
}

// calendarWindow returns the edges of r's day, week or month at the Unix time now,
// if r is a calendar rule. A client that paced itself by the nominal 30 days would
// run out before the end of a longer month.
func calendarWindow(r weir.Rule, now int64) (from, to int64, ok bool) {
	if r.Algorithm != weir.AlgorithmCalendar {
		return 0, 0, false
	}
	zone, err := calendar.Load(r.Zone)
	if err != nil {
		return 0, 0, false
	}
	from, to = calendar.Window(r.Period, zone, now)
	return from, to, true
}

// appendParameters appends a rule's capacity (q) and the time it takes to refill
// (w). The time is rounded up to whole seconds, and the quota is scaled to match
// and rounded down, so the stated rate is never above the real one. A
// concurrency rule has no such time, and states its unit (qu) instead.
func appendParameters(b []byte, r weir.Rule) []byte {
	quota, window := max(r.Capacity(), 0), int64(0)
	if r.Algorithm == weir.AlgorithmConcurrency {
		return append(strconv.AppendInt(append(b, ";q="...), min(quota, maxInteger), 10), concurrentUnit...)
	}
	if r.Limit > 0 && r.Period > 0 && quota > 0 {
		refill := min(arith.MulDivUp(quota, int64(r.Period), r.Limit), int64(weir.Never))
		window = seconds(time.Duration(refill))
		quota, _ = arith.MulDiv(window*int64(time.Second), r.Limit, int64(r.Period))
	} else if r.Limit == 0 && r.Period > 0 {
		window = seconds(r.Period)
	}
	if b = strconv.AppendInt(append(b, ";q="...), min(quota, maxInteger), 10); window > 0 {
		b = strconv.AppendInt(append(b, ";w="...), window, 10)
	}
	return b
}
