// Package keyhash turns a key into its tag, a secret 64-bit hash. It knows
// nothing of the table that the tag indexes.
//
// Tags are a stored format: a seed and a key must give the same tag on every platform
// and in every release.
package keyhash

import (
	cryptorand "crypto/rand"
	"encoding/binary"
	"math/bits"
	"math/rand/v2"
)

// A Seed determines all of a Hasher's secrets. Whoever knows it can compute keys
// that collide.
type Seed [32]byte

// NewSeed returns a random Seed.
func NewSeed() (seed Seed) {
	_, _ = cryptorand.Read(seed[:]) // never returns an error
	return seed
}

// A Hasher turns keys into tags. Its secrets are drawn for each limiter, so
// nobody can choose keys that share a budget or crowd a shard.
//
// A key of n bytes is first reduced to two words, x and y:
//
//	0 to 7 bytes     x is the bytes, and y is 0; see NotShort
//	8 to 16 bytes    the first eight bytes and the last eight
//	17 to 256 bytes  the low and high halves of a 128-bit NH sum; see sum
//	more             the low and high halves of a polynomial in such sums; see chain
//
// Vector multiply-shift hashing (Dietzfelbinger, 1996) then takes the top half of
// a×x + b×y + c in 128 bits. Keys of 8 to 16 bytes, which include most IPv4 addresses
// as text, are called short, and have a secret c for each length. For other keys, c
// is d×n + e.
//
// If the secrets are uniform, two keys chosen without knowledge of them collide with
// a chance of
//
//	2^-64                     if they differ in length or have at most 16 bytes
//	at most 2^-63             if both have the same length, from 17 to 256 bytes
//	at most 2^-63 + n×2^-132  if both have n bytes, and n is more than 256
//
// This is because multiply-shift gives independent, uniform results for any two
// different vectors (x, y, n), and the secrets that reduce a key are independent of
// a, b, d and e. So a pair collides with a chance of 2^-64, plus the chance that two
// keys of one length reduce to the same words, which sum and chain bound. A short key
// and another are independent because only the other's result depends on e, which
// makes it uniform whatever the rest of the secrets are. That is also why NH can
// reuse the secrets in c. Scramble adds 2^-127 to each chance by avoiding 0.
type Hasher struct {
	a, b uint128
	c    [BlockSize / 16]uint128 // for short keys, by length from 8; for NH, by position
	d, e uint128
	r    uint128 // where chain evaluates its polynomial; below 2^126
	seed Seed

	id uint128 // a×x + c for an IDKey, whose first eight bytes are always the same
}

type uint128 struct{ hi, lo uint64 }

// New returns the Hasher for seed. The secrets are the output of ChaCha8Rand, which
// is specified at https://c2sp.org/chacha8rand, in the order of the Hasher's fields.
func New(seed Seed) Hasher {
	random := rand.NewChaCha8(seed)
	secret := func() uint128 { return uint128{random.Uint64(), random.Uint64()} }
	h := Hasher{a: secret(), b: secret(), seed: seed}
	for i := range h.c {
		h.c[i] = secret()
	}
	h.d, h.e, h.r = secret(), secret(), secret()
	h.r.hi >>= 2
	h.id = h.c[8].addMultiple(&h.a, Word(idPrefix))
	return h
}

// Seed returns the seed from which New made h.
func (h *Hasher) Seed() Seed { return h.seed }

// Tag returns the hash by which a key is known. It is never 0.
func (h *Hasher) Tag(key string) uint64 {
	if n := len(key); IsShort(n) {
		return Scramble(h.Short(Word(key), Word(key[n-8:]), n))
	}
	return h.NotShort(key)
}

// Tags sets each of tags to the Tag of the key at its position, with fewer calls.
func (h *Hasher) Tags(tags []uint64, keys []string) {
	tags = tags[:len(keys)]
	for i, key := range keys {
		if n := len(key); IsShort(n) {
			tags[i] = Scramble(h.Short(Word(key), Word(key[n-8:]), n))
		} else {
			tags[i] = h.NotShort(key)
		}
	}
}

// idPrefix begins every IDKey. It is part of the stored format.
const idPrefix = "\xffweir-id"

// IDKey returns the key that stands for a number: idPrefix, then id in little-endian.
func IDKey(id uint64) string {
	key := make([]byte, 16)
	binary.LittleEndian.PutUint64(key[copy(key, idPrefix):], id)
	return string(key)
}

// ID returns Tag(IDKey(id)). It is addMultiple written out, so that it can be inlined.
func (h *Hasher) ID(id uint64) uint64 {
	hi, lo := bits.Mul64(id, h.b.lo)
	_, lo = bits.Add64(lo, h.id.lo, 0) // the carry
	return Scramble(hi + lo + h.id.hi + id*h.b.hi)
}

// IsShort reports whether a key of n bytes is short: from 8 to 16 bytes.
func IsShort(n int) bool { return uint(n-8) <= 8 }

// Short hashes a key given as its first eight bytes, its last eight and its length.
func (h *Hasher) Short(x, y uint64, n int) uint64 {
	hi, lo := bits.Mul64(x, h.a.lo)
	yHi, yLo := bits.Mul64(y, h.b.lo)
	lo, yLo = bits.Add64(lo, yLo, 0) // a new variable for the carry would stop the inlining
	hi, _ = bits.Add64(hi, yHi, yLo)
	_, lo = bits.Add64(lo, h.c[n-8].lo, 0)
	return hi + lo + h.c[n-8].hi + x*h.a.hi + y*h.b.hi
}

// Scramble turns the result of multiply-shift into a tag. That is linear, so keys in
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
