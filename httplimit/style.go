package httplimit

import (
	"fmt"
	"slices"
	"strings"
)

// A HeaderStyle is a set of response headers that tell a client its quota.
// Retry-After goes with a denial in every style.
//
// On a denial, RateLimit describes the rule that denied. Otherwise it has a line for each
// claim and stacked middleware, with that one's tightest rule, and the least remaining
// comes first. RateLimit-Policy lists those backends' rules. Of lines with one name only
// the tightest is sent, and the legacy headers describe only the tightest of all.
//
//   - An unnamed rule is "default" if it comes first, and otherwise "rule-2", "rule-3" and
//     so on. A name that is not ASCII is percent-encoded. Of names that differ only in
//     case, one is listed.
//   - r is what remains. It is 0 for a key that is blocked, or is refused by a full table.
//   - t is the time until there is more quota, and on a denial it equals Retry-After. Under
//     a sliding window or log the middleware has to ask the backend for that, which it does
//     once too little is left to repeat the request. Until then, and from a [Reporter] or a
//     backend that cannot peek, t is the time until the rule is wholly unused.
//   - q is the rule's capacity, and w the time that it takes to come back, so "10/s burst
//     20" is q=20;w=2. A fraction of a second is rounded up and q is scaled to match, so
//     "5/100ms" is q=50;w=1. A calendar rule's w is the real length of the current day,
//     week or month. Numbers stop at 15 digits.
//   - X-RateLimit-Reset is when the rule is wholly unused or, once nothing remains, when
//     there is more.
//   - An unlimited rule is left out. A limit of 0 has a quota of 0, and no time to retry.
//
// The policy follows SetRules. Above 8,000 requests a second it may lag by a millisecond,
// unless the described rule's name or capacity has changed.
//
// A concurrency rule has neither w nor t, since nobody knows when a request will end, and
// its denials say to retry after a second. Its lines follow those of the rate limits, and
// it gains "-concurrent" if its name clashes with theirs:
//
//	RateLimit: "streams";r=2
//	RateLimit-Policy: "streams";q=3;qu="concurrent-requests"
//
// The legacy headers describe a concurrency rule only if there is no rate limit to show,
// and then without X-RateLimit-Reset.
type HeaderStyle uint8

const (
	// HeadersIETF is the default, and follows revision 10 of the IETF's draft.
	// Its text is "ietf".
	//
	//	RateLimit: "api";r=7;t=12
	//	RateLimit-Policy: "api";q=20;w=60
	HeadersIETF HeaderStyle = iota
	// HeadersIETF12 follows revision 12, which writes "api";a=7;w=12 in
	// RateLimit. Its text is "ietf-12".
	HeadersIETF12
	// HeadersLegacy is X-RateLimit-Limit, -Remaining and -Reset, the last in
	// seconds since the Unix epoch. Its text is "legacy".
	HeadersLegacy
	// HeadersNone tells nothing of the quota. Its text is "none".
	HeadersNone
)

var styleNames = [...]string{"ietf", "ietf-12", "legacy", "none"}

// String returns the style's text.
func (s HeaderStyle) String() string {
	if s > HeadersNone {
		return fmt.Sprintf("HeaderStyle(%d)", uint8(s))
	}
	return styleNames[s]
}

// MarshalText implements [encoding.TextMarshaler].
func (s HeaderStyle) MarshalText() ([]byte, error) {
	if s > HeadersNone {
		return nil, unknownStyle(s.String())
	}
	return []byte(s.String()), nil
}

// UnmarshalText implements [encoding.TextUnmarshaler], for flags and files.
func (s *HeaderStyle) UnmarshalText(text []byte) error {
	i := slices.Index(styleNames[:], strings.ToLower(strings.TrimSpace(string(text))))
	if i < 0 {
		return unknownStyle(string(text))
	}
	*s = HeaderStyle(i)
	return nil
}

func unknownStyle(text string) error {
	return fmt.Errorf("httplimit: header style %.100q is unknown; use ietf, ietf-12, legacy or none", text)
}
