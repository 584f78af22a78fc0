package clientkey

import (
	"net/netip"
	"strings"
)

// A Header returns the lines of one of a request's headers, named in net/http's spelling.
type Header func(name string) []string

// forwardingHeaders are those that proxies add to a request.
var forwardingHeaders = [...]string{
	"X-Forwarded-For", "X-Real-Ip", "Forwarded", "Via", "X-Forwarded-Proto", "X-Forwarded-Host", "Cf-Connecting-Ip", "True-Client-Ip",
}

// IsForwarded reports whether a request with this header says that a proxy sent it.
func (h Header) IsForwarded() bool {
	for _, name := range forwardingHeaders {
		if len(h(name)) > 0 {
			return true
		}
	}
	return false
}

// NamesClientIn reports whether key has the address of the client for which a peer says that it
// forwards. The key was then made by believing that peer.
func (h Header) NamesClientIn(key string, peer Hop) bool {
	for _, name := range [...]string{"X-Forwarded-For", "X-Real-Ip", "Forwarded"} {
		header := entries{lines: h(name), syntax: SyntaxOf(name), count: maxEntries, bytes: maxHeaderBytes}
		if client, ok := header.previous(); ok && client.Addr.IsValid() && !peer.IsIn(client.Key(IPv6Bits)) && client.IsIn(key) {
			return true
		}
	}
	return false
}

// Peer returns the hop at a connection's remote address.
func Peer(remoteAddr string) Hop {
	peer, _ := Walk(remoteAddr, nil, List, nil)
	return peer
}

// IsLocal reports whether addr cannot be reached from the internet. That is where a server's own
// proxies are, and a client elsewhere cannot claim to be one by sending their headers.
func IsLocal(addr netip.Addr) bool {
	return addr.IsLoopback() || addr.IsPrivate() || addr.IsLinkLocalUnicast() || isCarrierGrade(addr)
}

// isCarrierGrade reports whether addr is in 100.64.0.0/10, which clusters and VPNs use.
func isCarrierGrade(addr netip.Addr) bool {
	return netip.PrefixFrom(netip.AddrFrom4([4]byte{100, 64}), 10).Contains(addr)
}

// IsIn reports whether key is made from h's address: it is a network of h's, or has h's key as
// one of its parts.
func (h Hop) IsIn(key string) bool {
	if network, err := netip.ParsePrefix(key); err == nil {
		return network.Contains(h.Addr)
	}
	return hasPart(key, h.Key(IPv6Bits)) || hasPart(key, h.Key(128))
}

// hasPart reports whether key has part in it, other than within a longer word or address.
func hasPart(key, part string) bool {
	for from := 0; ; {
		i := strings.Index(key[from:], part)
		if i < 0 {
			return false
		}
		start, end := from+i, from+i+len(part)
		if (start == 0 || !isAlphanumeric(key[start-1])) && (end == len(key) || !isAlphanumeric(key[end])) {
			return true
		}
		from = start + 1
	}
}

func isAlphanumeric(b byte) bool {
	return '0' <= b && b <= '9' || 'a' <= b && b <= 'z' || 'A' <= b && b <= 'Z'
}
