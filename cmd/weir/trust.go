package main

import (
	"net/http"
	"slices"
	"strings"

	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/policy"
)

// A trust is all that follows from a policy's trusted proxies, apart from its limits.
type trust struct {
	addresses *httplimit.IPResolver // gives whole addresses, not IPv6 networks
	exempts   func(*http.Request) bool
	// attributeHeaders are those in which a trusted proxy gives attributes, in net/http's spelling.
	attributeHeaders []string
}

func newTrust(c policy.Config, exempt httplimit.ExemptConfig) (t *trust, err error) {
	t = new(trust)
	for _, name := range c.AttributeHeaders {
		t.attributeHeaders = append(t.attributeHeaders, http.CanonicalHeaderKey(name))
	}
	exempt.IP = httplimit.IPConfig{TrustedProxies: c.TrustedProxies, Header: c.ClientIPHeader, IPv6Prefix: 128}
	if t.addresses, err = httplimit.NewIPResolver(exempt.IP); err != nil {
		return nil, err
	}
	t.exempts, err = httplimit.Exempt(exempt)
	return t, err
}

// screen leaves in h no value of an attribute but the one that the policy has believed: the last
// line from a trusted proxy. An upstream might read the first, or take X_Tenant for X-Tenant as CGI does.
func (t *trust) screen(h http.Header, isTrusted bool) {
	if len(t.attributeHeaders) == 0 {
		return
	}
	for name, lines := range h {
		switch {
		case isTrusted && len(lines) > 0 && slices.Contains(t.attributeHeaders, name):
			h[name] = lines[len(lines)-1:]
		case slices.ContainsFunc(t.attributeHeaders, func(own string) bool { return looksLike(name, own) }):
			delete(h, name)
		}
	}
}

func looksLike(a, b string) bool {
	return len(a) == len(b) && strings.EqualFold(strings.ReplaceAll(a, "_", "-"), strings.ReplaceAll(b, "_", "-"))
}
