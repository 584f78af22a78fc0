package httplimit

import (
	"fmt"
	"slices"
	"strings"
)

// A HeaderStyle is a set of response headers that tell a client its quota.
// Retry-After goes with a denial in every style.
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
