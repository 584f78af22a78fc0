package httplimit

import (
	"context"
	"net/http"
	"slices"
	"strconv"
	"time"
	"unsafe"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/admit"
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
	relays   bool // Config.ReverseProxy
}

// Headers calls set for each header that goes with d: those of the Style, and
// Retry-After if d is a denial that waiting can end. A Decision on an unlimited
// rule gets Retry-After alone. So does one with no Limit, unless that is the
// backend's limit of 0.
//
// The backend is the one that made d. If it is nil, RateLimit-Policy describes
// only the rule in d, without its window.
func (p *Reporter) Headers(backend weir.Backend, d weir.Decision, set func(name, value string)) {
	if admit.IsMissing(backend) {
		backend = nil
	}
	if p.reports(&d) || p.reportsZero(backend, &d) {
		names, values := p.quota(backend, &d)
		for i, value := range values {
			set(names[i], value)
		}
	}
	if wait, ok := retrySeconds(&d); ok {
		set(fieldRetryAfter, strconv.FormatInt(wait, 10))
	}
}

// Announce adds to h the headers that [Middleware] gives a request that has passed. each has the
// decisions on its claims, as from [weir.TakeEach]. hidden is as [Config].Hidden, and may be nil.
func (p *Reporter) Announce(ctx context.Context, h http.Header, claims []weir.Claim, each []weir.Decision, hidden func(weir.Claim) bool) {
	var own gathered
	// Gathering would only add work if the names clash from the start, as those of unnamed rules do.
	gathers := len(claims) > 1 && each[0].Rule != each[1].Rule && len(h) == 0 && p.Style != HeadersLegacy
	for i := range claims {
		c, d := &claims[i], &each[i]
		if hiding(hidden).hides(*c) || d.Concurrent && !p.showsConcurrency(claims, hidden) {
			continue
		}
		if d.Remaining < max(c.N, 1) && p.reports(d) {
			last := p.withNextUnit(ctx, *c, *d)
			d = &last
		}
		if !gathers {
			p.write(h, c.Backend, d)
		} else if p.reports(d) || p.reportsZero(c.Backend, d) {
			_, values := p.quota(c.Backend, d)
			own.add(h, item{values[0], d.Concurrent}, values[1], remaining(d))
		}
	}
	own.flush(h)
}

// A hiding is a [Config].Hidden, which may be nil.
type hiding func(weir.Claim) bool

func (hidden hiding) hides(c weir.Claim) bool { return hidden != nil && hidden(c) }

// showsConcurrency reports whether the headers may describe a concurrency rule. A client
// that is told of a rate in the legacy headers would take them for that.
func (p *Reporter) showsConcurrency(claims []weir.Claim, hidden hiding) bool {
	return p.Style != HeadersLegacy || !slices.ContainsFunc(claims, func(c weir.Claim) bool {
		return !hidden.hides(c) && !admit.IsConcurrency(c)
	})
}

// reports reports whether d gets quota headers for a limit above 0.
func (p *Reporter) reports(d *weir.Decision) bool {
	return d.Limit > 0 && d.Limit != weir.Unlimited && p.Style < HeadersNone
}

// reportsZero reports whether d gets quota headers for a limit of 0. Only the backend's rules
// tell that from a Decision that states no limit.
func (p *Reporter) reportsZero(backend weir.Backend, d *weir.Decision) bool {
	return d.Limit == 0 && d.Reason == weir.ReasonImpossible && p.Style < HeadersNone && backend != nil && describes(backend.Rules(), d)
}

// write sets the quota headers in h, which may already have those of another claim, another
// middleware or an upstream.
func (p *Reporter) write(h http.Header, backend weir.Backend, d *weir.Decision) {
	if !p.reports(d) && !p.reportsZero(backend, d) {
		return
	}
	if len(h) > 0 && p.Style == HeadersLegacy {
		if p.keepsLegacy(h, d) {
			return
		}
		delete(h, fieldReset) // d may have no reset time to overwrite the old one
	}
	names, values := p.quota(backend, d)
	if len(h) > 0 && p.Style != HeadersLegacy && d.Allowed && len(h[fieldRateLimit])+len(h[fieldPolicy]) > 0 {
		mergeIETF(h, item{values[0], d.Concurrent}, values[1])
		return
	}
	for i := range values {
		h[names[i]] = values[i : i+1 : i+1]
	}
}

// withNextUnit returns the decision on an allowed claim, with RetryAfter set to the wait for
// one more unit if only the backend can tell that.
func (p *Reporter) withNextUnit(ctx context.Context, c weir.Claim, d weir.Decision) weir.Decision {
	peeker, ok := c.Backend.(weir.Peeker)
	if !ok || d.Reason != weir.ReasonNone || !p.policies.find(c.Backend, &d, new(policy)).sliding {
		return d
	}
	// A denial that shadow mode lets through has a Reason, but no wait.
	if next, err := peeker.PeekContext(ctx, c.Key, d.Remaining+1); err == nil && next.Allowed == (next.Reason == weir.ReasonNone) {
		d.RetryAfter, d.UnixNano = max(next.RetryAfter, 1), next.UnixNano
	}
	return d
}

// quota returns the names and values of the headers that describe d in p's style.
func (p *Reporter) quota(backend weir.Backend, d *weir.Decision) (names, values []string) {
	wait := reset(d)
	if d.Concurrent && (d.Allowed || d.Reason != weir.ReasonBlocked) {
		wait = weir.Never // units come back when requests end, which no one can foresee
	}
	if d.Limit == 0 {
		wait = weir.Never // usage may lapse, but nothing comes back
	}
	if p.Style == HeadersLegacy {
		// Clients take this time for the end of a window, and wait for it once nothing remains.
		if d.Remaining == 0 && d.Allowed && wait < weir.Never {
			wait = p.policies.find(backend, d, new(policy)).untilMore(d, wait)
		}
		return legacyFields[:], legacyValues(d, wait)
	}
	units, window := byte('r'), byte('t')
	if p.Style == HeadersIETF12 {
		units, window = 'a', 'w'
	}
	policy := p.policies.find(backend, d, new(policy))
	buf := new(ietfBuffer)
	b := append(append(buf.text[:0], policy.name...), ';', units, '=')
	b = strconv.AppendInt(b, min(remaining(d), maxInteger), 10)
	if wait < weir.Never {
		if wait > time.Second {
			wait = policy.untilMore(d, wait)
		}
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

// reset returns a time by which there is more quota. For a denial that waiting can end
// it is RetryAfter, since the Retry-After header should not be earlier than the reset
// time. The middleware sets that in an allowed Decision too, if it has asked the backend.
func reset(d *weir.Decision) time.Duration {
	if d.Reason == weir.ReasonImpossible || d.Allowed && d.RetryAfter <= 0 {
		return max(d.ResetAfter, 0)
	}
	return max(d.RetryAfter, 1)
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
