package kvlimit

import (
	"fmt"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

const (
	maxAddressBytes = 256 // keeps a key well inside KV's 512
	maxAgentBytes   = 32 << 10
)

// clientID returns "{ip}:{hash}", the part of a key that names a client.
func clientID(ip, ua string) (string, error) {
	switch {
	case len(ip) > maxAddressBytes:
		return "", fmt.Errorf("kvlimit: the address is %d bytes long; the most is %d", len(ip), maxAddressBytes)
	case !utf8.ValidString(ip):
		return "", fmt.Errorf("kvlimit: the address %q is not UTF-8, as a key must be", ip)
	case len(ua) > maxAgentBytes:
		return "", fmt.Errorf("kvlimit: the User-Agent is %d bytes long; the most is %d", len(ua), maxAgentBytes)
	}
	return fmt.Sprintf("%s:%08x", ip, hashAgent(ua)), nil
}

// addressOf returns the address in a result of clientID.
func addressOf(client string) string { return client[:strings.LastIndexByte(client, ':')] }

// hashAgent is 32-bit FNV-1a, fed whole UTF-16 code units in place of bytes.
func hashAgent(ua string) uint32 {
	const offset, prime = 2166136261, 16777619
	hash := uint32(offset)
	for ua != "" {
		r, size := decodeLikeJS(ua)
		ua = ua[size:]
		var units [2]uint16
		for _, unit := range utf16.AppendRune(units[:0], r) {
			hash = (hash ^ uint32(unit)) * prime
		}
	}
	return hash
}

// decodeLikeJS is utf8.DecodeRuneInString, except that a sequence which is cut
// short is one U+FFFD, as in TextDecoder, and not one for each byte.
func decodeLikeJS(s string) (r rune, size int) {
	r, size = utf8.DecodeRuneInString(s)
	for size < len(s) && !utf8.FullRuneInString(s[:size+1]) {
		size++
	}
	return r, size
}
