package caddylimit

import (
	"cmp"
	"net/http"
	"net/netip"
	"net/url"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/weir/weir/internal/clientkey"
)

// clientIPName is the placeholder that a Caddyfile shortens to {client_ip}.
const clientIPName = "http.vars." + caddyhttp.ClientIPVarKey

// key returns the key that a request is counted under.
func (z *zone) key(r *http.Request) string {
	if z.Key == "{"+clientIPName+"}" {
		return z.mask(clientIP(r))
	}
	key, _ := replacerOf(r).ReplaceFunc(z.Key, func(name string, value any) (any, error) { // it fails only if this does
		if name == clientIPName || name == caddyhttp.ClientIPVarKey {
			return clientIP(r), nil
		}
		if header, ok := credentialsHeader(name); ok {
			return clientkey.Credentials(r.Header.Get(header)), nil
		}
		return value, nil
	})
	return z.mask(key)
}

// credentialsHeader returns the header that a placeholder names, if it is one of credentials.
func credentialsHeader(placeholder string) (name string, ok bool) {
	name, ok = strings.CutPrefix(placeholder, "http.request.header.")
	return name, ok && clientkey.IsCredentials(name)
}

// spell returns a key that someone has typed, as the zone would count it.
func (z *Zone) spell(key string) string {
	if _, ok := credentialsHeader(strings.Trim(z.Key, "{}")); ok {
		key = clientkey.Credentials(key)
	}
	return z.mask(key)
}

// mask returns the client's network if key is an address, and otherwise key.
func (z *Zone) mask(key string) string {
	v4, v6 := cmp.Or(z.IPv4Prefix, 32), cmp.Or(z.IPv6Prefix, clientkey.IPv6Bits)
	if len(z.Rules) == 0 { // as in caddy-ratelimit, whose configurations have no rules
		v6 = cmp.Or(z.IPv6Prefix, 128)
	}
	if v4 == 32 && !strings.Contains(key, ":") {
		return key
	}
	addr, err := netip.ParseAddr(key)
	if err != nil {
		return key
	}
	return clientkey.AddrKey(addr, v4, v6)
}

// clientIP returns {client_ip} as it is under trusted_proxies_strict. Without that setting
// Caddy takes the first entry of a trusted proxy's header, which the client can forge.
func clientIP(r *http.Request) string {
	client, _ := caddyhttp.GetVar(r.Context(), caddyhttp.ClientIPVarKey).(string)
	if trusted, _ := caddyhttp.GetVar(r.Context(), caddyhttp.TrustedProxyVarKey).(bool); !trusted {
		return client
	}
	server, _ := r.Context().Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	if server == nil || server.TrustedProxiesStrict > 0 {
		return client
	}
	for _, name := range server.ClientIPHeaders {
		if lines := r.Header.Values(name); len(lines) > 1 || len(lines) == 1 && strings.Contains(lines[0], ",") {
			return lastUntrusted(r, server, lines)
		} else if len(lines) == 1 {
			break
		}
	}
	return client
}

// lastUntrusted returns the client in the lines of a header that a trusted peer has sent.
func lastUntrusted(r *http.Request, server *caddyhttp.Server, lines []string) string {
	hops := 0
	client, _ := clientkey.Walk(r.RemoteAddr, lines, clientkey.StrictList, func(addr netip.Addr) bool {
		hops++
		return hops == 1 || trusts(r, server, clientkey.Addr(addr)) // the first is the peer
	})
	return client.Key(128)
}

// trusts reports whether addr is one of the server's trusted proxies. Caddy does not export
// that list, so this asks what it would make of a request from addr.
func trusts(r *http.Request, server *caddyhttp.Server, addr netip.Addr) bool {
	probe := (&http.Request{RemoteAddr: netip.AddrPortFrom(addr, 1).String(), Host: r.Host, URL: new(url.URL)}).WithContext(r.Context())
	probe = caddyhttp.PrepareRequest(probe, caddy.NewEmptyReplacer(), nil, server)
	trusted, _ := caddyhttp.GetVar(probe.Context(), caddyhttp.TrustedProxyVarKey).(bool)
	return trusted
}
