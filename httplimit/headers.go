package httplimit

import (
	"net/http"
	"reflect"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/typednil"
)

// Header names in net/http's canonical form, so that they can index an
// http.Header directly.
const (
	fieldRateLimit  = "Ratelimit"
	fieldPolicy     = "Ratelimit-Policy"
	fieldLimit      = "X-Ratelimit-Limit"
	fieldRemaining  = "X-Ratelimit-Remaining"
	fieldReset      = "X-Ratelimit-Reset"
	fieldRetryAfter = "Retry-After"
)

// The header names of each style, in the order in which quota returns their
// values. These arrays must not be modified.
var (
	ietfFields   = [...]string{fieldRateLimit, fieldPolicy}
	legacyFields = [...]string{fieldLimit, fieldRemaining, fieldReset}
)

// maxInteger is the largest integer that a structured field can hold (RFC 9651).
// A larger quota is sent as this number.
const maxInteger = 999_999_999_999_999

// A Reporter turns decisions into response headers, for code that does not use
// [Middleware]. The zero value is ready, and safe for concurrent use. It
// serves any number of backends and plans, and keeps none of them alive. It
// remembers the rules of up to 16 busy ones, so keep it, and do not copy it.
type Reporter struct {
	Style HeaderStyle

	policies policyCache
}

// Headers calls set for each header that goes with d: those of the Style, and
// Retry-After if d is a denial that waiting can end. A Decision with no Limit
// gets Retry-After alone.
//
// The backend is the one that made d. If it is nil, RateLimit-Policy describes
// only the rule in d, without its window.
func (p *Reporter) Headers(backend weir.Backend, d weir.Decision, set func(name, value string)) {
	if typednil.Is(reflect.ValueOf(backend)) {
		backend = nil
	}
	if p.reports(&d) {
		names, values := p.quota(backend, &d)
		for i, value := range values {
			set(names[i], value)
		}
	}
	if wait, ok := retrySeconds(&d); ok {
		set(fieldRetryAfter, strconv.FormatInt(wait, 10))
	}
}

// reports reports whether d gets any quota headers.
func (p *Reporter) reports(d *weir.Decision) bool { return d.Limit > 0 && p.Style < HeadersNone }

// write sets the quota headers in h, which may already have those of another claim or
// an outer middleware.
func (p *Reporter) write(h http.Header, backend weir.Backend, d *weir.Decision) {
	if !p.reports(d) {
		return
	}
	if len(h) > 0 {
		if p.Style == HeadersLegacy {
			if keepsLegacy(h, d) {
				return
			}
			delete(h, fieldReset) // d may have no reset time to overwrite the old one
		} else if d.Allowed && len(h[fieldRateLimit]) > 0 {
			p.mergeIETF(h, backend, d)
			return
		}
	}
	names, values := p.quota(backend, d)
	for i := range values {
		h[names[i]] = values[i : i+1 : i+1]
	}
}

// keepsLegacy reports whether the legacy headers in h are to stay in place of d's. They
// cannot say what they count, so a rate always goes before a concurrency rule, which is
// known by having no reset time. Otherwise a denial goes first, and then the fewest
// units remaining.
func keepsLegacy(h http.Header, d *weir.Decision) bool {
	text := first(h[fieldRemaining])
	if text == "" {
		return false
	}
	if isRate := len(h[fieldReset]) > 0; isRate == d.Concurrent {
		return isRate
	}
	return d.Allowed && atMost(text, remaining(d))
}

// ietfLines are the values of RateLimit and RateLimit-Policy for one backend.
type ietfLines struct{ item, policy string }

// mergeIETF adds an allowed decision to the headers in h. A rate and a concurrency rule
// cannot be compared, so each field has a line for the tightest of each, the rate first.
func (p *Reporter) mergeIETF(h http.Header, backend weir.Backend, d *weir.Decision) {
	items, policies := h[fieldRateLimit], h[fieldPolicy]
	rate, concurrent := ietfLines{items[0], first(policies)}, ietfLines{}
	if last := len(items) - 1; last < len(policies) && strings.HasSuffix(policies[last], concurrentUnit) {
		if concurrent = (ietfLines{items[last], policies[last]}); last == 0 {
			rate = ietfLines{}
		}
	}
	own := &rate
	if d.Concurrent {
		own = &concurrent
	}
	if parameters := own.item[strings.LastIndexByte(own.item, '"')+1:]; strings.HasPrefix(parameters, ";r=") || strings.HasPrefix(parameters, ";a=") {
		if text, _, _ := strings.Cut(parameters[3:], ";"); atMost(text, remaining(d)) {
			return
		}
	}
	_, values := p.quota(backend, d)
	if *own = (ietfLines{values[0], values[1]}); rate.item == "" || concurrent.item == "" {
		h[fieldRateLimit], h[fieldPolicy] = values[0:1:1], values[1:2:2]
		return
	}
	concurrent = concurrent.namedApartFrom(rate.policy)
	lines := []string{rate.item, concurrent.item, rate.policy, concurrent.policy}
	h[fieldRateLimit], h[fieldPolicy] = lines[:2:2], lines[2:]
}

// namedApartFrom returns a concurrency rule's lines, under a name that is not in the list
// of policies. Names in a field must differ by more than case.
func (l ietfLines) namedApartFrom(list string) ietfLines {
	for {
		end := strings.LastIndexByte(l.item, '"')
		if end < 0 || !strings.HasPrefix(l.policy, l.item[:end]) || !strings.Contains(strings.ToLower(list), strings.ToLower(l.item[:end+1])) {
			return l
		}
		name := l.item[:end] + "-concurrent"
		l = ietfLines{name + l.item[end:], name + l.policy[end:]}
	}
}

// atMost reports whether text is a number no greater than n.
func atMost(text string, n int64) bool {
	stated, err := strconv.ParseInt(text, 10, 64)
	return err == nil && stated <= n
}

// quota returns the names and values of the headers that describe d in p's style.
func (p *Reporter) quota(backend weir.Backend, d *weir.Decision) (names, values []string) {
	wait := reset(d)
	if d.Concurrent && (d.Allowed || d.Reason != weir.ReasonBlocked) {
		wait = weir.Never // units come back when requests end, which no one can foresee
	}
	if p.Style == HeadersLegacy {
		return legacyFields[:], legacyValues(d, wait)
	}
	units, window := byte('r'), byte('t')
	if p.Style == HeadersIETF12 {
		units, window = 'a', 'w'
	}
	policy := p.policies.find(backend, d)
	buf := new(ietfBuffer)
	b := append(append(buf.text[:0], policy.name...), ';', units, '=')
	b = strconv.AppendInt(b, min(remaining(d), maxInteger), 10)
	if wait < weir.Never {
		b = strconv.AppendInt(append(b, ';', window, '='), seconds(wait), 10)
	}
	buf.values[0], buf.values[1] = unsafeString(b), policy.list
	return ietfFields[:], buf.values[:]
}

// legacyValues returns the values for legacyFields. They are slices of one
// string, to save allocations.
func legacyValues(d *weir.Decision, wait time.Duration) []string {
	buf := new(legacyBuffer)
	b := strconv.AppendInt(buf.text[:0], d.Limit, 10)
	i := len(b)
	b = strconv.AppendInt(b, remaining(d), 10)
	j := len(b)
	if wait < weir.Never {
		now := d.Time()
		if d.UnixNano == 0 {
			now = time.Now()
		}
		b = strconv.AppendInt(b, now.Add(wait+time.Second-1).Unix(), 10)
	}
	s := unsafeString(b)
	values := append(buf.values[:0], s[:i], s[i:j])
	if j < len(s) {
		values = append(values, s[j:])
	}
	return values
}

// These buffers hold one response's header values and their text in a single
// allocation. If the text does not fit, append moves it to a larger array.
type (
	ietfBuffer struct {
		values [len(ietfFields)]string
		text   [32]byte
	}
	legacyBuffer struct {
		values [len(legacyFields)]string
		text   [32]byte
	}
)

// unsafeString returns b as a string, without a copy. Nothing may write to b again.
func unsafeString(b []byte) string { return unsafe.String(unsafe.SliceData(b), len(b)) }

// remaining returns the units that the client can really spend.
func remaining(d *weir.Decision) int64 {
	if d.Reason == weir.ReasonBlocked || d.Reason == weir.ReasonFull {
		return 0
	}
	return max(d.Remaining, 0)
}

// reset returns the reset time to report in the headers. For a denial that
// waiting can end it is RetryAfter, since the Retry-After header should not be
// earlier than the reset time.
func reset(d *weir.Decision) time.Duration {
	switch {
	case d.Reason == weir.ReasonImpossible || d.Allowed && d.RetryAfter <= 0:
		return max(d.ResetAfter, 0)
	default:
		return max(d.RetryAfter, 1)
	}
}

// retrySeconds returns the value of Retry-After, if there is to be one.
func retrySeconds(d *weir.Decision) (int64, bool) {
	if d.Allowed || d.RetryAfter >= weir.Never {
		return 0, false
	}
	return seconds(max(d.RetryAfter, 1)), true
}

// seconds rounds up a duration from 0 to weir.Never.
func seconds(d time.Duration) int64 { return int64((d + time.Second - 1) / time.Second) }
