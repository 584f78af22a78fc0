// Package keyhash turns a key into its tag, a secret 64-bit hash. It knows
// nothing of the table that the tag indexes.
package keyhash

import (
	"hash/maphash"
	"math/bits"
)

// A Hasher turns keys into tags. Its secrets are drawn for each limiter, so
// nobody can choose keys that share a budget or crowd a shard.
//
// Keys of 8 to 16 bytes, which include most IPv4 addresses as text, are called
// short. They use vector multiply-shift hashing (Dietzfelbinger, 1996): for a key of
// two words x and y, the top half of a×x + b×y + c in 128 bits, with a, b and c
// secret and a c for each length. Any two short keys collide with a chance of
// exactly 2^-64. Other keys use hash/maphash, which has no proven bound and adds a
// tenth to the cost of a decision.
type Hasher struct {
	a, b uint128
	c    [9]uint128 // by length, from 8
	seed maphash.Seed
}

type uint128 struct{ hi, lo uint64 }

// New returns a Hasher with secrets drawn from random.
func New(random func() uint64) Hasher {
	secret := func() uint128 { return uint128{random(), random()} }
	h := Hasher{a: secret(), b: secret(), seed: maphash.MakeSeed()}
	for i := range h.c {
		h.c[i] = secret()
	}
	return h
}

// Tag returns the hash by which a key is known. It is never 0.
func (h *Hasher) Tag(key string) uint64 {
	if n := len(key); IsShort(n) {
		return Scramble(h.Short(Word(key), Word(key[n-8:]), n))
	}
	return max(h.UnlessShort(key), 1)
}

// UnlessShort returns the hash of a key that is not short, and otherwise 0. It is
// the part of Tag that the limiter's assembly leaves to its caller, and must inline.
func (h *Hasher) UnlessShort(key string) (long uint64) {
	if !IsShort(len(key)) {
		long = maphash.String(h.seed, key)
	}
	return long
}

// IsShort reports whether a key of n bytes is short: from 8 to 16 bytes.
func IsShort(n int) bool { return uint(n-8) <= 8 }

// Short hashes a key given as its first eight bytes, its last eight and its length.
func (h *Hasher) Short(x, y uint64, n int) uint64 {
	xHi, lo := bits.Mul64(x, h.a.lo)
	yHi, yLo := bits.Mul64(y, h.b.lo)
	lo, carry := bits.Add64(lo, yLo, 0)
	_, lo = bits.Add64(lo, h.c[n-8].lo, 0) // the second carry; a new variable would stop the inlining
	return xHi + yHi + carry + lo + h.c[n-8].hi + x*h.a.hi + y*h.b.hi
}

// Scramble turns the result of Short into a tag. Short is linear, so keys in
// sequence would fall on a lattice, and some secrets would crowd them together.
// Scramble is one to one, except that it avoids 0. It mixes the top half best, which
// is the half that picks a shard and a slot.
func Scramble(x uint64) uint64 { return max((x^x>>32)*Scrambler, 1) }

// Scrambler is the multiplier of Scramble.
const Scrambler = 0x9e3779b97f4a7c15 // odd

// Word returns the first eight bytes of s, little-endian. It compiles to one load.
func Word(s string) uint64 {
	_ = s[7]
	return uint64(s[0]) | uint64(s[1])<<8 | uint64(s[2])<<16 | uint64(s[3])<<24 |
		uint64(s[4])<<32 | uint64(s[5])<<40 | uint64(s[6])<<48 | uint64(s[7])<<56
}
