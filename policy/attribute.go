package policy

import (
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"path"
	"strconv"
	"strings"

	"github.com/weir/weir/internal/clientkey"
)

// Attributes describe a request, by name. One that is empty counts as missing, and those that the
// policy does not use are ignored. These names have a meaning of their own:
//
//   - plan chooses the plan. One that no limit names is an error.
//   - ip is the client's address, with or without a port. IPv6 clients are counted by network.
//   - method, host, path, user-agent and header:NAME are those of an HTTP request. Spellings that a
//     server takes for the same are the same: a path is cleaned, and a host has no case or port.
type Attributes map[string]string

// ErrAttributes is wrapped by the error for a request whose attributes do not suit the policy.
var ErrAttributes = errors.New("policy: invalid attributes")

// values has a request's value of each of a table's attributes, in its usual spelling.
type values [maxAttributes]string

// Every table has these two attributes first.
const (
	planIndex = iota
	ipIndex
)

const headerPrefix = "header:"

// An attribute is one that a policy uses.
type attribute struct {
	name   string
	kind   kind
	header string              // of a kindHeader, in net/http's spelling
	spell  func(string) string // nil if every spelling is another value
	// trustedHeader is where a trusted proxy gives the attribute, if anywhere.
	trustedHeader string
}

type kind uint8

const (
	kindOther kind = iota
	kindIP
	kindMethod
	kindHost
	kindPath
	kindAgent
	kindHeader
)

var builtIn = []attribute{
	planIndex: {name: "plan"},
	ipIndex:   {name: "ip", kind: kindIP},
	{name: "method", kind: kindMethod, spell: strings.ToUpper},
	{name: "host", kind: kindHost, spell: hostName},
	{name: "path", kind: kindPath, spell: cleanPath},
	{name: "user-agent", kind: kindAgent},
}

func parseAttribute(name string) (attribute, error) {
	if header, ok := strings.CutPrefix(strings.ToLower(name), headerPrefix); ok {
		if !isHeaderName(header) {
			return attribute{}, fmt.Errorf("%.100q does not name a header; write one such as header:X-Api-Key", name)
		}
		header = http.CanonicalHeaderKey(header)
		return attribute{name: headerPrefix + header, kind: kindHeader, header: header, spell: clientkey.Speller(header)}, nil
	}
	for _, a := range builtIn {
		if name == a.name {
			return a, nil
		} else if strings.EqualFold(name, a.name) {
			return a, fmt.Errorf("the attribute %q would never be set; write %s", name, a.name)
		}
	}
	if !isName(name) || strings.ContainsAny(name, " =,") {
		return attribute{}, fmt.Errorf("%.100q is not an attribute's name; use one word of up to %d bytes, and a list for several", name, maxName)
	}
	return attribute{name: name}, nil
}

func isName(s string) bool {
	return s != "" && len(s) <= maxName && strings.ToValidUTF8(s, "") == s && !strings.ContainsFunc(s, func(r rune) bool { return !strconv.IsPrint(r) })
}

func isHeaderName(s string) bool { return len(s) <= maxName && clientkey.IsHeaderName(s) }

// in returns a's value among attributes, as it was given, and whether it was.
func (a *attribute) in(attributes Attributes) (value string, ok bool) {
	value, ok = attributes[a.name]
	if !ok && a.kind == kindHeader {
		for name, value := range attributes {
			if strings.EqualFold(name, a.name) {
				return value, true
			}
		}
	}
	return value, ok
}

// spelt returns the usual spelling of one of a's values.
func (a *attribute) spelt(value string) string {
	if a.spell == nil || value == "" {
		return value
	}
	return a.spell(value)
}

// tellsClientsApart reports whether a says who asks, and not just what for or with which program.
func (a *attribute) tellsClientsApart() bool {
	if a.kind == kindHeader {
		return a.header != "Host" && a.header != "User-Agent"
	}
	return a.kind == kindIP || a.kind == kindOther && a.name != builtIn[planIndex].name
}

// key returns the part of a key that stands for one of a's values, other than an ip. No value
// gives the key of an address, which stands in where there is none. Users have stored these keys.
func (a *attribute) key(value string) string {
	switch {
	case a.kind == kindHeader:
		return a.header + "=" + value
	case a.kind == kindPath:
		return withoutFinalSlash(value)
	case a.kind != kindAgent && (mayBeAddress(value) || value[0] == '='):
		return "=" + value
	}
	return value
}

// mayBeAddress is true of every key of an address, and quickly false of most other text.
func mayBeAddress(s string) bool {
	punctuated := false
	for i := range len(s) {
		switch c := s[i]; {
		case c == '.' || c == ':' || c == '/':
			punctuated = true
		case (c < '0' || c > '9') && (c < 'a' || c > 'f'):
			return s == clientkey.Unix || s == clientkey.Unknown
		}
	}
	return punctuated
}

// ipKey returns the key of the client with that ip, of which so many bits count under IPv6.
// It also takes such a key.
func ipKey(ip string, bits int) (string, error) {
	if key, ok := clientkey.IPv4Key(ip); ok || key == ip { // with a port, or without
		return key, nil
	}
	if hop := clientkey.Peer(ip); hop.Addr.IsValid() {
		return hop.Key(bits), nil
	}
	if network, err := netip.ParsePrefix(ip); err == nil && network.Addr().Is6() && network.Bits() == bits {
		return clientkey.AddrKey(network.Addr(), 32, bits), nil
	}
	if ip == clientkey.Unix || ip == clientkey.Unknown {
		return ip, nil
	}
	return "", fmt.Errorf("the ip is %.60q; give one address, such as 192.0.2.1", ip)
}

// addressOf returns the address in an ip that ipKey accepts, which is not valid if there is none.
func addressOf(ip string) netip.Addr {
	address, _, _ := strings.Cut(ip, "/")
	return clientkey.Peer(address).Addr
}

func hostName(host string) string {
	return (&url.URL{Host: clientkey.Host(host)}).Hostname()
}

// cleanPath is path.Clean for a path that may not begin with a slash. It keeps a final slash,
// since "/v1/" is under "/v1/*".
func cleanPath(p string) string {
	isClean := p[0] == '/'
	for i := 1; i < len(p) && isClean; i++ {
		isClean = p[i] > '/' || p[i-1] != '/'
	}
	if isClean {
		return p
	}
	clean := path.Clean("/" + p)
	if _, last := path.Split(p); clean != "/" && (last == "" || last == "." || last == "..") {
		return clean + "/"
	}
	return clean
}

func withoutFinalSlash(p string) string {
	if len(p) > 1 {
		return strings.TrimSuffix(p, "/")
	}
	return p
}
