package keyhash

import "math/bits"

// This file hashes the keys that are not short: those of under 8 or over 16 bytes.

// BlockSize is the most bytes that one NH sum covers.
const BlockSize = 256

// NotShort returns the tag of a key that is not short. A key of under eight bytes is
// packed into x with every byte in it, so two of one length never give the same word.
func (h *Hasher) NotShort(key string) uint64 {
	var v uint128 // x in the low half, y in the high
	n := len(key)
	switch {
	case n <= 16:
		if n >= 4 {
			v.lo = halfWord(key) | halfWord(key[n-4:])<<32
		} else if n > 0 {
			v.lo = uint64(key[0]) | uint64(key[n/2])<<8 | uint64(key[n-1])<<16
		}
		return Scramble(h.e.addMultiple(&h.d, uint64(n)).addMultiple(&h.a, v.lo).hi)
	case n <= 64:
		// This is sum, repeated here to save a call for UUIDs, IPv6 addresses and API keys.
		last := key[n-16:]
		v = product(Word(last)+h.c[0].hi, Word(last[8:])+h.c[0].lo)
		v = v.addProduct(Word(key[0:8]), Word(key[8:16]), &h.c[1])
		if n > 32 {
			v = v.addProduct(Word(key[16:24]), Word(key[24:32]), &h.c[2])
		}
		if n > 48 {
			v = v.addProduct(Word(key[32:40]), Word(key[40:48]), &h.c[3])
		}
	case n <= BlockSize:
		v = h.sum(key)
	default:
		v = h.chain(key)
	}
	return Scramble(h.e.addMultiple(&h.d, uint64(n)).addMultiple(&h.a, v.lo).addMultiple(&h.b, v.hi).hi)
}

// halfWord returns the first four bytes of s, little-endian.
func halfWord(s string) uint64 {
	_ = s[3]
	return uint64(uint32(s[0]) | uint32(s[1])<<8 | uint32(s[2])<<16 | uint32(s[3])<<24)
}

// sum returns NH (Black and others, 1999) of a block of 16 to BlockSize bytes. It
// reads the block as pairs of words: the last 16 bytes, and then 16 at a time from
// the start until all are covered. It adds a secret to each word in 64 bits, and sums
// the pairs' products in 128.
//
// Two blocks of one length have the same sum with a chance of at most 2^-64. Take a
// word in which they differ, and fix every secret but that of the word's partner. The
// partner is then multiplied by a different number in each block, and at most one
// value of its secret makes the sums equal.
//
// The loop is unrolled so that every offset is a constant and needs no bounds check.
func (h *Hasher) sum(block string) (s uint128) {
	n := len(block)
	last := block[n-16:]
	s = s.addProduct(Word(last), Word(last[8:]), &h.c[0])
	if n <= 16 {
		return s
	}
	s = s.addProduct(Word(block[0:8]), Word(block[8:16]), &h.c[1])
	if n <= 32 {
		return s
	}
	s = s.addProduct(Word(block[16:24]), Word(block[24:32]), &h.c[2])
	if n <= 48 {
		return s
	}
	s = s.addProduct(Word(block[32:40]), Word(block[40:48]), &h.c[3])
	if n <= 64 {
		return s
	}
	s = s.addProduct(Word(block[48:56]), Word(block[56:64]), &h.c[4])
	if n <= 80 {
		return s
	}
	s = s.addProduct(Word(block[64:72]), Word(block[72:80]), &h.c[5])
	if n <= 96 {
		return s
	}
	s = s.addProduct(Word(block[80:88]), Word(block[88:96]), &h.c[6])
	if n <= 112 {
		return s
	}
	s = s.addProduct(Word(block[96:104]), Word(block[104:112]), &h.c[7])
	if n <= 128 {
		return s
	}
	s = s.addProduct(Word(block[112:120]), Word(block[120:128]), &h.c[8])
	if n <= 144 {
		return s
	}
	s = s.addProduct(Word(block[128:136]), Word(block[136:144]), &h.c[9])
	if n <= 160 {
		return s
	}
	s = s.addProduct(Word(block[144:152]), Word(block[152:160]), &h.c[10])
	if n <= 176 {
		return s
	}
	s = s.addProduct(Word(block[160:168]), Word(block[168:176]), &h.c[11])
	if n <= 192 {
		return s
	}
	s = s.addProduct(Word(block[176:184]), Word(block[184:192]), &h.c[12])
	if n <= 208 {
		return s
	}
	s = s.addProduct(Word(block[192:200]), Word(block[200:208]), &h.c[13])
	if n <= 224 {
		return s
	}
	s = s.addProduct(Word(block[208:216]), Word(block[216:224]), &h.c[14])
	if n <= 240 {
		return s
	}
	s = s.addProduct(Word(block[224:232]), Word(block[232:240]), &h.c[15])
	return s
}

// chain reduces a key of more than one block. The halves of each block's sum, high
// then low, are the coefficients of a polynomial, which it evaluates at r modulo the
// prime 2^127-1. A last block of under 16 bytes is extended backwards to 16.
//
// Two keys of n bytes differ in some block, so their polynomials are equal with a
// chance of at most 2^-64. Otherwise they agree at fewer than n/64 of the 2^126
// values of r, because a polynomial has no more roots than its degree.
func (h *Hasher) chain(key string) (v uint128) {
	for rest := len(key); rest > 0; rest -= BlockSize {
		block := key[len(key)-max(rest, 16):]
		s := h.sum(block[:min(len(block), BlockSize)])
		v = v.horner(h.r, s.hi).horner(h.r, s.lo)
	}
	return v
}

// horner returns v×r + w modulo 2^127-1, for v below 2^127 and r below 2^126.
func (v uint128) horner(r uint128, w uint64) uint128 {
	const low63 = 1<<63 - 1
	// The result before reduction is top×2^128 + mid×2^64 + low, which is below 2^253.
	first := uint128{lo: w}.add(product(v.lo, r.lo))
	second := uint128{lo: first.hi}.add(product(v.lo, r.hi)).add(product(v.hi, r.lo))
	top, mid, low := uint128{lo: second.hi}.add(product(v.hi, r.hi)), second.lo, first.lo

	// 2^127 is 1 modulo the prime, so the bits from 127 up are added to those below.
	v = uint128{mid & low63, low}.add(uint128{top.hi<<1 | top.lo>>63, top.lo<<1 | mid>>63})
	// That is below twice the prime. Adding 1 sets bit 127 if the prime must be subtracted.
	v = v.add(uint128{lo: v.add(uint128{lo: 1}).hi >> 63})
	return uint128{v.hi & low63, v.lo}
}

// addProduct returns v plus NH's term for the words x and y under the secrets k.
func (v uint128) addProduct(x, y uint64, k *uint128) uint128 {
	return v.add(product(x+k.hi, y+k.lo))
}

// addMultiple returns v + k×x in 128 bits.
func (v uint128) addMultiple(k *uint128, x uint64) uint128 {
	v = v.add(product(k.lo, x))
	v.hi += k.hi * x
	return v
}

func (v uint128) add(w uint128) uint128 {
	lo, carry := bits.Add64(v.lo, w.lo, 0)
	hi, _ := bits.Add64(v.hi, w.hi, carry)
	return uint128{hi, lo}
}

func product(x, y uint64) (p uint128) {
	p.hi, p.lo = bits.Mul64(x, y)
	return p
}
