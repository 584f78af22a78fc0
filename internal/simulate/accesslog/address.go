package accesslog

import (
	"bytes"
	"net/netip"
)

// appendClient appends the key that the middleware gives an address, or text
// itself if it is no address.
func appendClient(dst, text []byte, prefix int) []byte {
	if bytes.IndexByte(text, ':') < 0 && bytes.IndexByte(text, ',') < 0 {
		return append(dst, text...)
	}
	addr, ok := parseAddress(text)
	switch {
	case !ok:
		return append(dst, text...)
	case addr.Is4() || prefix == 128:
		return addr.AppendTo(dst)
	}
	return netip.PrefixFrom(addr, prefix).Masked().AppendTo(dst)
}

// parseAddress drops brackets, a port and a zone. Of a list it takes the last
// entry, which is the only one that the client cannot have made up.
func parseAddress(b []byte) (netip.Addr, bool) {
	b = trim(b[bytes.LastIndexByte(b, ',')+1:])
	if len(b) > 0 && b[0] == '[' {
		end := bytes.IndexByte(b, ']')
		if end < 0 {
			return netip.Addr{}, false
		}
		b = b[1:end]
	}
	if v4, n := scanIPv4(b); n > 0 {
		if n == len(b) {
			return netip.AddrFrom4(v4), true
		}
		_, isPort := number(b[n+1:])
		return netip.AddrFrom4(v4), b[n] == ':' && isPort
	}
	b, _, _ = bytes.Cut(b, []byte("%"))
	v6, ok := parseIPv6(b)
	return netip.AddrFrom16(v6).Unmap(), ok
}

// scanIPv4 returns the address that begins b and its length, or a length of 0.
func scanIPv4(b []byte) (addr [4]byte, length int) {
	for i := range addr {
		if i > 0 {
			if length == len(b) || b[length] != '.' {
				return addr, 0
			}
			length++
		}
		octet, n := digits(b[length:])
		if n == 0 || n > 3 || octet > 255 || n > 1 && b[length] == '0' {
			return addr, 0
		}
		addr[i] = byte(octet)
		length += n
	}
	return addr, length
}

// parseIPv6 accepts what netip.ParseAddr does, without making a string of b.
func parseIPv6(b []byte) (addr [16]byte, ok bool) {
	size, gap := 0, -1
	if len(b) >= 2 && b[0] == ':' && b[1] == ':' {
		gap, b = 0, b[2:]
	}
	for len(b) > 0 {
		group, n := 0, 0
		for ; n < len(b) && n < 4 && unhex(b[n]) >= 0; n++ {
			group = group<<4 | unhex(b[n])
		}
		if n == 0 || size == 16 {
			return addr, false
		}
		if n < len(b) && b[n] == '.' {
			v4, length := scanIPv4(b)
			if length != len(b) || size > 12 {
				return addr, false
			}
			size += copy(addr[size:], v4[:])
			break
		}
		addr[size], addr[size+1] = byte(group>>8), byte(group)
		size += 2
		switch b = b[n:]; {
		case len(b) == 0:
		case b[0] != ':' || len(b) == 1:
			return addr, false
		case b[1] == ':' && gap < 0:
			gap, b = size, b[2:]
		default:
			b = b[1:]
		}
	}
	if gap < 0 || size == 16 {
		return addr, gap < 0 && size == 16
	}
	copy(addr[gap+16-size:], addr[gap:size])
	clear(addr[gap : gap+16-size])
	return addr, true
}

func isAddress(b []byte) bool {
	_, ok := parseAddress(b)
	return ok
}
