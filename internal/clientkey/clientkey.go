// Package clientkey gives one form to the different spellings of a client's address or
// credentials, so that the client has one key. The HTTP and gRPC adapters share it.
package clientkey

import (
	"net/netip"
	"strings"
)

// nat64 is the prefix under which a translator shows IPv4 clients to IPv6 servers
// (RFC 6052).
var nat64 = netip.MustParsePrefix("64:ff9b::/96")

// Addr returns addr without its zone, or the IPv4 address that it stands for if it is
// IPv4-mapped or from NAT64.
func Addr(addr netip.Addr) netip.Addr {
	if addr = addr.WithZone("").Unmap(); nat64.Contains(addr) {
		b := addr.As16()
		return netip.AddrFrom4([4]byte(b[12:]))
	}
	return addr
}

// IsCredentials reports whether a header of this name holds a scheme and credentials.
func IsCredentials(name string) bool {
	return strings.EqualFold(name, "Authorization") || strings.EqualFold(name, "Proxy-Authorization")
}

// schemes are the usual spellings of the commonest schemes, and of those that have
// capitals after the first letter.
var schemes = [...]string{"Bearer", "Basic", "ApiKey", "AWS4-HMAC-SHA256", "DPoP", "GNAP", "HOBA", "NTLM", "OAuth", "PrivateToken", "SCRAM-SHA-1", "SCRAM-SHA-256"}

// Credentials returns a value such as "bearer  abc" as "Bearer abc". Servers ignore the
// case of the scheme and the number of spaces after it (RFC 9110, section 11). A value
// of one word is left as it is.
func Credentials(value string) string {
	end := strings.IndexAny(value, " \t")
	if end <= 0 {
		return value
	}
	scheme, rest := usualSpelling(value[:end]), strings.TrimLeft(value[end:], " \t")
	if scheme == value[:end] && value[end] == ' ' && end+1+len(rest) == len(value) {
		return value
	}
	return scheme + " " + rest
}

func usualSpelling(scheme string) string {
	for _, s := range schemes {
		if strings.EqualFold(s, scheme) {
			return s
		}
	}
	return strings.ToUpper(scheme[:1]) + strings.ToLower(scheme[1:])
}
