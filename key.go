package weir

import (
	"encoding/binary"
	"net/netip"
	"strconv"
	"strings"

	"github.com/weir/weir/internal/clientkey"
	"github.com/weir/weir/internal/keyhash"
)

// JoinKey makes one key of several parts. Different parts never give the same
// key, whatever bytes they hold: each is written as its length, a colon, itself
// and a comma, so JoinKey("acme", "/login") is "4:acme,6:/login,".
func JoinKey(parts ...string) string {
	var digits [20]byte
	size := 0
	for _, part := range parts {
		size += len(strconv.AppendInt(digits[:0], int64(len(part)), 10)) + len(part) + 2
	}
	var key strings.Builder
	key.Grow(size)
	for _, part := range parts {
		key.Write(strconv.AppendInt(digits[:0], int64(len(part)), 10))
		key.WriteByte(':')
		key.WriteString(part)
		key.WriteByte(',')
	}
	return key.String()
}

// IDKey returns the key that [Limiter.AllowID] and [Limiter.TakeID] use for id, to give
// to other methods and backends. It is 16 bytes that are not valid UTF-8, so it equals
// no key that is text. It is the same on every platform and in every release.
func IDKey(id uint64) string { return keyhash.IDKey(id) }

// AddrID returns the ID of a client's address: that of an IPv4 address, also if it is
// mapped or under NAT64's prefix 64:ff9b::/96, or of an IPv6 address's /64, since one
// client can use all of that. It ignores a zone.
//
// The IDs of IPv4 addresses and of the zero Addr lie in IPv6's multicast range, from
// which no packet comes. Keep addresses and other numbers in separate limiters, since
// ::1, for one, has the ID 0.
func AddrID(a netip.Addr) uint64 {
	b := a.As16()
	switch {
	case clientkey.IsIPv4(&b):
		return 0xffff_ffff<<32 | uint64(binary.BigEndian.Uint32(b[12:]))
	case a.IsValid():
		return binary.BigEndian.Uint64(b[:8])
	}
	return 0xffff_fffe << 32
}
