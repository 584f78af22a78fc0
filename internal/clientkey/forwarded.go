package clientkey

import (
	"net/netip"
	"strings"
)

// Limits on how much of a forwarding header is read, from its right end.
const (
	maxEntries     = 64
	maxHeaderBytes = 4096
)

// A Syntax is the form of a forwarding header.
type Syntax uint8

// The forms.
const (
	List       Syntax = iota // as X-Forwarded-For
	StrictList               // the same, but even an empty entry or "unix:" ends the walk
	OneAddress               // as X-Real-IP
	RFC7239                  // as Forwarded
)

// SyntaxOf returns the form of the header with a name in net/http's spelling. One that is not
// known to be a list of hops holds one address.
func SyntaxOf(name string) Syntax {
	switch {
	case name == "Forwarded":
		return RFC7239
	case strings.HasSuffix(name, "Forwarded-For"):
		return List
	}
	return OneAddress
}

// The keys of peers that have no IP address.
const (
	Unix    = "unix"
	Unknown = "unknown"
)

// A Hop is a client or a proxy.
type Hop struct {
	Addr netip.Addr // unmapped and without a zone; invalid for a Unix socket
	key  string     // the hop's key, if it is known without formatting Addr
}

// Key returns the key of the client at h, of which v6 leading bits count if it uses IPv6.
func (h Hop) Key(v6 int) string {
	if h.key != "" {
		return h.key
	}
	return AddrKey(h.Addr, 32, v6)
}

// Walk returns the client behind a connection's remote address. It reads the lines of a
// forwarding header from the right, for as long as the hop that it has reached is trusted.
// That hop is not certain to be the client if the rest of the header could not be read.
func Walk(remoteAddr string, lines []string, syntax Syntax, trusts func(netip.Addr) bool) (client Hop, certain bool) {
	client, ok := parseHop(remoteAddr)
	switch {
	case ok:
	case remoteAddr == "" || remoteAddr[0] == '@' || remoteAddr[0] == '/':
		client = Hop{key: Unix}
	default:
		return Hop{key: Unknown}, false
	}
	rest := entries{lines: lines, syntax: syntax, count: maxEntries, bytes: maxHeaderBytes}
	for !rest.ended() && trusts(client.Addr) {
		next, ok := rest.previous()
		if !ok {
			return client, false
		}
		if client = next; syntax == OneAddress {
			break
		}
	}
	return client, true
}

// IPv4Key returns the key of a remote address that is an IPv4 address and a port. It is a
// shortcut for the commonest case of [Walk].
func IPv4Key(remoteAddr string) (key string, ok bool) {
	_, n := scanIPv4(remoteAddr)
	return remoteAddr[:n], n > 0 && isPort(remoteAddr[n:])
}

// parseHop reads an IP address, with or without a port.
func parseHop(s string) (Hop, bool) {
	if bits, n := scanIPv4(s); n > 0 {
		addr := netip.AddrFrom4([4]byte{byte(bits >> 24), byte(bits >> 16), byte(bits >> 8), byte(bits)})
		return Hop{addr, s[:n]}, n == len(s) || isPort(s[n:])
	}
	host, port := s, ""
	if strings.HasPrefix(s, "[") {
		var closed bool
		if host, port, closed = strings.Cut(s[1:], "]"); !closed {
			return Hop{}, false
		}
	}
	if host == "" || port != "" && !isPort(port) {
		return Hop{}, false
	}
	addr, err := netip.ParseAddr(host)
	return Hop{Addr: addr.WithZone("").Unmap()}, err == nil
}

// scanIPv4 returns the IPv4 address that s begins with and the length of its
// text, which is 0 if there is none. It accepts only the canonical spelling, so
// that the text can be used as the key.
func scanIPv4(s string) (bits uint32, n int) {
	for part := range 4 {
		if part > 0 {
			if n == len(s) || s[n] != '.' {
				return 0, 0
			}
			n++
		}
		start, octet := n, uint32(0)
		for ; n < len(s) && s[n]-'0' <= 9; n++ {
			octet = octet*10 + uint32(s[n]-'0')
		}
		if n == start || n > start+3 || octet > 255 || n > start+1 && s[start] == '0' {
			return 0, 0
		}
		bits = bits<<8 | octet
	}
	return bits, n
}

// isPort reports whether s is a colon and then digits or an obfuscated port.
func isPort(s string) bool {
	if len(s) < 2 || s[0] != ':' {
		return false
	}
	for i := 1; i < len(s) && s[1] != '_'; i++ {
		if s[i] < '0' || s[i] > '9' {
			return false
		}
	}
	return true
}

// entries reads a forwarding header from the right, so that nothing a client
// wrote changes the meaning of what proxies added after it.
type entries struct {
	lines        []string // header lines still to be read
	line         string   // the unread part of the current line
	syntax       Syntax
	count, bytes int // how many more entries and bytes may be read
}

func (e *entries) ended() bool { return e.line == "" && len(e.lines) == 0 }

// previous returns the next hop to the left. Once it has returned false, it must
// not be called again.
func (e *entries) previous() (Hop, bool) {
	for e.count > 0 && !e.ended() {
		if e.count--; e.line == "" {
			last := len(e.lines) - 1
			e.lines, e.line = e.lines[:last], e.lines[last]
		}
		window := e.line[max(0, len(e.line)-e.bytes-1):]
		entry, ok := lastItem(window, ',', e.syntax == RFC7239)
		if e.bytes -= len(entry); !ok || e.bytes < 0 {
			break
		}
		e.line = e.line[:max(0, len(e.line)-len(entry)-1)]
		if entry = trimSpace(entry); entry == "" && (e.syntax == List || e.syntax == RFC7239) {
			continue
		}
		if e.syntax == RFC7239 {
			entry = forParameter(entry)
		}
		if entry == "unix:" && e.syntax != StrictList { // nginx's word for a peer on a Unix socket
			return Hop{key: Unix}, true
		}
		return parseHop(entry)
	}
	return Hop{}, false
}

// lastItem returns what follows the last separator in s. If quotes is set, it
// ignores separators inside quoted strings, and fails if a string has no opening
// quote.
func lastItem(s string, separator byte, quotes bool) (item string, ok bool) {
	quoted := false
	for i := len(s) - 1; i >= 0; i-- {
		switch {
		case s[i] == separator && !quoted:
			return s[i+1:], true
		case s[i] == '"' && quotes:
			// Scanning backwards inside a string, a quote after a backslash is
			// escaped, and any other is the opening quote.
			quoted = !quoted || i > 0 && s[i-1] == '\\'
		}
	}
	return s, !quoted
}

// forParameter returns the value of "for" in an element of Forwarded, or "" if
// there is not exactly one.
func forParameter(element string) (node string) {
	found := false
	for element != "" {
		pair, _ := lastItem(element, ';', true) // its quotes are known to pair up
		element = element[:max(0, len(element)-len(pair)-1)]
		if name, value, _ := strings.Cut(trimSpace(pair), "="); strings.EqualFold(name, "for") {
			if found {
				return ""
			}
			node, found = value, true
		}
	}
	if len(node) >= 2 && node[0] == '"' && node[len(node)-1] == '"' {
		return node[1 : len(node)-1]
	}
	return node
}

func trimSpace(s string) string { return strings.Trim(s, " \t") }
