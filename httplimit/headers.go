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
	names, values := p.quota(backend, &d)
	for i, value := range values {
		set(names[i], value)
	}
	if wait, ok := retrySeconds(&d); ok {
		set(fieldRetryAfter, strconv.FormatInt(wait, 10))
	}
}

// write sets the quota headers in h. If d is allowed and an outer middleware has
// already reported no more units remaining than d has, it leaves those headers.
func (p *Reporter) write(h http.Header, backend weir.Backend, d *weir.Decision) {
	if len(h) > 0 {
		if outer, ok := p.reported(h); ok && d.Allowed && outer <= remaining(d) {
			return
		}
		if p.Style == HeadersLegacy && d.Limit > 0 {
			delete(h, fieldReset) // d may have no reset time to overwrite the old one
		}
	}
	names, values := p.quota(backend, d)
	for i := range values {
		h[names[i]] = values[i : i+1 : i+1]
	}
}

// reported returns the remaining units stated by the headers of p's style that
// are already in h, if there are any.
func (p *Reporter) reported(h http.Header) (int64, bool) {
	var text string
	if p.Style == HeadersLegacy {
		text = first(h[fieldRemaining])
	} else if item := first(h[fieldRateLimit]); item != "" {
		parameters := item[strings.LastIndexByte(item, '"')+1:]
		if strings.HasPrefix(parameters, ";r=") || strings.HasPrefix(parameters, ";a=") {
			text, _, _ = strings.Cut(parameters[3:], ";")
		}
	}
	if text == "" {
		return 0, false
	}
	n, err := strconv.ParseInt(text, 10, 64)
	return n, err == nil
}

// quota returns the names and values of the headers that describe d in p's style.
func (p *Reporter) quota(backend weir.Backend, d *weir.Decision) (names, values []string) {
	if d.Limit <= 0 || p.Style >= HeadersNone {
		return nil, nil
	}
	if p.Style == HeadersLegacy {
		return legacyFields[:], legacyValues(d)
	}
	units, window := byte('r'), byte('t')
	if p.Style == HeadersIETF12 {
		units, window = 'a', 'w'
	}
	policy := p.policies.find(backend, d)
	buf := new(ietfBuffer)
	b := append(append(buf.text[:0], policy.name...), ';', units, '=')
	b = strconv.AppendInt(b, min(remaining(d), maxInteger), 10)
	if wait := reset(d); wait < weir.Never {
		b = strconv.AppendInt(append(b, ';', window, '='), seconds(wait), 10)
	}
	buf.values[0], buf.values[1] = unsafeString(b), policy.list
	return ietfFields[:], buf.values[:]
}

// legacyValues returns the values for legacyFields. They are slices of one
// string, to save allocations.
func legacyValues(d *weir.Decision) []string {
	buf := new(legacyBuffer)
	b := strconv.AppendInt(buf.text[:0], d.Limit, 10)
	i := len(b)
	b = strconv.AppendInt(b, remaining(d), 10)
	j := len(b)
	if wait := reset(d); wait < weir.Never {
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
