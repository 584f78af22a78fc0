package httplimit

import (
	"cmp"
	"fmt"
	"net/http"
	"net/netip"
	"strings"

	"github.com/weir/weir/internal/clientkey"
)

// IPConfig says how to find a client's address. The zero value trusts no proxy.
//
// A local proxy is a peer that is not trusted, but is evidently a proxy. It is on a Unix
// socket, or else it is at a loopback, private, link-local or 100.64.0.0/10 address and has
// sent a forwarding header, or HTTP/1.0 as nginx does. It counts as one client, but it is
// never banned, and its first denial is logged.
type IPConfig struct {
	// TrustedProxies lists the peers whose Header is believed: addresses,
	// networks such as "10.0.0.0/8", and "unix" for any peer on a Unix socket.
	TrustedProxies []string
	// Header is the one header that those proxies write; by default
	// X-Forwarded-For. Forwarded is read as RFC 7239 describes, and a name that
	// ends in Forwarded-For as a list. Any other, such as X-Real-IP, holds one
	// address, and is safe only if the proxy always sets it.
	Header string
	// IPv6Prefix is how many leading bits of an IPv6 address make a client,
	// from 1 to 128. The default is 64.
	IPv6Prefix int
}

// ClientIP returns a [KeyFunc] for the client's address, as [IPResolver.Key]
// finds it. That function never fails.
func ClientIP(c IPConfig) (KeyFunc, error) {
	p, err := NewIPResolver(c)
	if err != nil {
		return nil, err
	}
	return func(r *http.Request) (string, error) { return p.Key(r.RemoteAddr, r.Header[p.header]), nil }, nil
}

// An IPResolver is [ClientIP] for servers that have no [http.Request]. It is
// safe for concurrent use. The zero value trusts no proxy.
type IPResolver struct {
	trusted   []netip.Prefix
	trustUnix bool
	header    string // canonical
	syntax    clientkey.Syntax
	bits      int
}

const defaultIPHeader = "X-Forwarded-For"

// NewIPResolver returns a resolver, or an error that names what is wrong with c.
func NewIPResolver(c IPConfig) (*IPResolver, error) {
	if c.IPv6Prefix < 0 || c.IPv6Prefix > 128 {
		return nil, fmt.Errorf("httplimit: IPv6Prefix is %d; use 1 to 128, or 0 for 64", c.IPv6Prefix)
	}
	if c.Header != "" && !clientkey.IsHeaderName(c.Header) {
		return nil, fmt.Errorf("httplimit: Header %.100q is not a header's name; use one such as X-Forwarded-For", c.Header)
	}
	p := &IPResolver{header: http.CanonicalHeaderKey(cmp.Or(c.Header, defaultIPHeader)), bits: c.IPv6Prefix}
	p.syntax = clientkey.SyntaxOf(p.header)
	for _, text := range c.TrustedProxies {
		if text = strings.TrimSpace(text); text == clientkey.Unix {
			p.trustUnix = true
		} else if network, ok := clientkey.ParseNetwork(text); ok {
			p.trusted = append(p.trusted, network)
		} else {
			return nil, fmt.Errorf(`httplimit: trusted proxy %.100q is not valid; use an address, a network such as 10.0.0.0/8, or "unix"`, text)
		}
	}
	return p, nil
}

// Header returns the name of the header whose lines Key needs.
func (p *IPResolver) Header() string { return cmp.Or(p.header, defaultIPHeader) }

// Key returns the key of a client, given the connection's remote address and
// every line of the header, in order.
//
// If the peer is not a trusted proxy, it is the client. Otherwise the header's
// entries are read from the right, and the first untrusted one is the client. The
// last trusted hop is used instead if the entries run out, if one is not an
// address, or after 64 entries or 4,096 bytes, which bounds the work.
//
// Ports and zones are dropped, and IPv4-mapped and NAT64 addresses become IPv4
// ones: keys look like "203.0.113.7" or "2001:db8::/64". Peers on Unix sockets
// share the key "unix", and other peers without an IP address "unknown". The key
// may be a substring of an argument.
func (p *IPResolver) Key(remoteAddr string, lines []string) string {
	client, _ := p.client(remoteAddr, lines)
	return client.Key(cmp.Or(p.bits, clientkey.IPv6Bits))
}

// Trusts reports whether the peer at a connection's remote address is a trusted proxy.
func (p *IPResolver) Trusts(remoteAddr string) bool {
	peer, known := p.client(remoteAddr, nil)
	return known && p.trusts(peer.Addr)
}

// client returns the hop that Key describes, and whether it is certain to be the client.
func (p *IPResolver) client(remoteAddr string, lines []string) (client clientkey.Hop, certain bool) {
	return clientkey.Walk(remoteAddr, lines, p.syntax, p.trusts)
}

// A caller is a request, as the gate sees its connection.
type caller http.Request

func (c *caller) Address() string { return c.RemoteAddr }

func (c *caller) Lines(name string) []string { return c.Header[name] }

// Forwards counts HTTP/1.0 as the sign of a proxy, since that is all that nginx's proxy_pass
// gives unless it is told to set a header.
func (c *caller) Forwards() bool {
	return c.ProtoMajor == 1 && c.ProtoMinor == 0 || clientkey.Header(c.Lines).IsForwarded()
}

func (p *IPResolver) trustsNone() bool { return len(p.trusted) == 0 && !p.trustUnix }

func (p *IPResolver) trusts(addr netip.Addr) bool {
	if !addr.IsValid() {
		return p.trustUnix
	}
	for _, network := range p.trusted {
		if network.Contains(addr) {
			return true
		}
	}
	return false
}
