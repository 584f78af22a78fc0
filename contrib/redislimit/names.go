package redislimit

import (
	"crypto/sha256"
	"encoding/base64"
	"strings"
	"sync"
)

// A key is stored under the name PREFIX:DIGEST{TAG}, which does not hold its text. TAG is four
// characters that put the name in the Cluster slot of the text PREFIX:KEY:LL. So keys with one
// hash tag share a slot, and a key shares one with its name in layout 1.

const (
	slots      = 1 << 14
	digestSize = 18 // bytes of a key's SHA-256
	blankTag   = "@@@@"
)

var blankTagSlot = slotOf(blankTag)

// names returns the name under which the server stores key, and where to look for it in
// layout 1. Neither shares memory with key, so they can outlive the call.
func (f *family) names(key string) (string, oldKey) {
	var room [256]byte
	slot := slotOf(appendLayout1Name(room[:0], f.prefix, key))
	return storedName(f.prefix, key, slot), f.old.find(f.prefix, key)
}

func storedName(prefix, key string, slot uint16) string {
	sum := sha256.Sum256([]byte(key))
	var room [128]byte
	name := base64.RawURLEncoding.AppendEncode(append(append(room[:0], prefix...), ':'), sum[:digestSize])
	name = append(name, "{"+blankTag...)
	tag := len(name) - len(blankTag)
	// A prefix whose first braces are empty makes a Cluster hash the whole name. The tag must
	// be the last of what is hashed.
	_, rest, hasBrace := strings.Cut(prefix, "{")
	if !strings.HasPrefix(rest, "}") {
		name = append(name, '}')
	}
	blankSlot := blankTagSlot
	if hasBrace {
		blankSlot = slotOf(name)
	}
	bits := tagBits()[slot^blankSlot]
	for i := range len(blankTag) {
		name[tag+i] |= byte(bits>>(4*i)) & 15
	}
	return string(name)
}

// tagBits returns, for each difference between two slots, four bits to set in each character of
// a blank tag. The checksum is linear, so those move any name by that difference. Under a prefix
// that has a hash tag of its own, the difference is always 0.
var tagBits = sync.OnceValue(func() *[slots]uint16 {
	var table [slots]uint16
	for bits := 1<<16 - 1; bits >= 0; bits-- {
		change := []byte{byte(bits) & 15, byte(bits>>4) & 15, byte(bits>>8) & 15, byte(bits >> 12)}
		table[slotOf(change)] = uint16(bits)
	}
	return &table
})

// slotOf returns the Cluster slot of a name: the low bits of a CRC-16 with the polynomial 0x1021.
func slotOf[Text string | []byte](name Text) uint16 {
	var crc uint16
	name = hashed(name)
	for i := range len(name) {
		x := crc>>8 ^ uint16(name[i])
		x ^= x >> 4
		crc = crc<<8 ^ x<<12 ^ x<<5 ^ x
	}
	return crc % slots
}

// hashed returns the part of a name by which a Cluster places it.
func hashed[Text string | []byte](name Text) Text {
	start := 0 // of the tag, once there is an opening brace
	for i := range len(name) {
		switch {
		case start == 0 && name[i] == '{':
			start = i + 1
		case start == 0 || name[i] != '}':
		case i == start:
			return name
		default:
			return name[start:i]
		}
	}
	return name
}
