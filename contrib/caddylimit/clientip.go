package caddylimit

import (
	"net/http"
	"net/netip"
	"net/url"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/weir/weir/internal/clientkey"
)

// isEarlyData reports whether r came before its handshake was complete, as HTTP/3 allows. Its
// address may then be forged, and the whole of it may be a replay.
func isEarlyData(r *http.Request) bool { return r.TLS != nil && !r.TLS.HandshakeComplete }

// peerIP returns {remote_host}, also for early data, and "unix" for any peer on a Unix socket.
func peerIP(r *http.Request) string { return clientkey.Peer(r.RemoteAddr).Key(128) }

// clientIP returns {client_ip} as it is under trusted_proxies_strict. Without that setting
// Caddy takes the first entry of a trusted proxy's header, which the client can forge.
func clientIP(r *http.Request) string {
	client, _ := caddyhttp.GetVar(r.Context(), caddyhttp.ClientIPVarKey).(string)
	if client == "" || client == "@" { // as Caddy has it on a Unix socket
		client = peerIP(r)
	}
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
