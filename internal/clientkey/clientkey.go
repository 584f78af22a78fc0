// Package clientkey finds a client behind its proxies, and gives one form to the different
// spellings of its address or credentials, so that it has the same key in every front end.
package clientkey

import (
	"net/netip"
	"strings"
)

// IPv6Bits is how many leading bits of an IPv6 address usually make a client.
const IPv6Bits = 64

// IsIPv4 reports whether the 16 bytes of an address stand for the IPv4 address in their last
// four: it is IPv4-mapped, or under 64:ff9b::/96, where NAT64 shows IPv4 clients (RFC 6052).
func IsIPv4(b *[16]byte) bool {
	prefix := [12]byte(b[:12])
	return prefix == [12]byte{10: 0xff, 11: 0xff} || prefix == [12]byte{1: 0x64, 2: 0xff, 3: 0x9b}
}

// Addr returns addr without its zone, or the IPv4 address that it stands for.
func Addr(addr netip.Addr) netip.Addr {
	if b := addr.As16(); IsIPv4(&b) {
		return netip.AddrFrom4([4]byte(b[12:]))
	}
	return addr.WithZone("")
}

// AddrKey returns the key of the client at addr: its network of v4 or v6 leading bits, such
// as "2001:db8::/64", or the address alone if that is all of them.
func AddrKey(addr netip.Addr, v4, v6 int) string {
	bits := v6
	if addr = Addr(addr); addr.Is4() {
		bits = v4
	}
	var text [48]byte
	if bits == addr.BitLen() {
		return string(addr.AppendTo(text[:0]))
	}
	return string(netip.PrefixFrom(addr, bits).Masked().AppendTo(text[:0]))
}

// IsAddress reports whether key is no more than a peer's address: an IP address, a network,
// [Unix] or [Unknown]. An address with a zone is not, since a zone can be any text.
func IsAddress(key string) bool {
	if addr, err := netip.ParseAddr(key); err == nil {
		return addr.Zone() == ""
	}
	_, err := netip.ParsePrefix(key)
	return err == nil || key == Unix || key == Unknown
}

// ParseNetwork reads a network such as "10.0.0.0/8", or one address.
func ParseNetwork(text string) (netip.Prefix, bool) {
	if addr, err := netip.ParseAddr(text); err == nil {
		addr = addr.Unmap()
		return netip.PrefixFrom(addr, addr.BitLen()), true
	}
	network, err := netip.ParsePrefix(text)
	if network.Addr().Is4In6() {
		network = netip.PrefixFrom(network.Addr().Unmap(), network.Bits()-96)
	}
	return network, err == nil && network.IsValid()
}

// IsHeaderName reports whether s could be the name of an HTTP header.
func IsHeaderName(s string) bool {
	const tokenBytes = "!#$%&'*+-.^_`|~0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
	return s != "" && strings.Trim(s, tokenBytes) == ""
}

// Host returns a host's name, with or without a port, in lower case and without a final dot.
// Servers give all those spellings the same site.
func Host(host string) string {
	return strings.Replace(strings.TrimSuffix(strings.ToLower(host), "."), ".:", ":", 1)
}

// Speller returns the function that gives one spelling to the values of a header that mean
// the same to a server.
func Speller(header string) func(value string) string {
	switch strings.ToLower(header) {
	case "authorization", "proxy-authorization":
		return Credentials
	case "host", ":authority", "x-forwarded-host":
		return Host
	}
	return func(value string) string { return value }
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
