package weir

import (
	"strconv"
	"strings"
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
