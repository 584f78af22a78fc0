package weir

import (
	"math"
	"math/bits"
)

// Integer helpers whose intermediate products have 128 bits.
// All arguments are non-negative, and divisors are positive.

// productLess reports whether a×b < c×d.
func productLess(a, b, c, d uint64) bool {
	h1, l1 := bits.Mul64(a, b)
	h2, l2 := bits.Mul64(c, d)
	_, borrow := bits.Sub64(l1, l2, 0)
	_, borrow = bits.Sub64(h1, h2, borrow)
	return borrow != 0
}

// mulAddDiv returns the quotient and remainder of (a×b + c) / d.
// A quotient too large for an int64 is returned as MaxInt64, remainder 0.
func mulAddDiv(a, b, c, d int64) (quo, rem int64) {
	hi, lo := bits.Mul64(uint64(a), uint64(b))
	lo, carry := bits.Add64(lo, uint64(c), 0)
	if hi += carry; hi >= uint64(d) {
		return math.MaxInt64, 0
	}
	q, r := bits.Div64(hi, lo, uint64(d))
	if q > math.MaxInt64 {
		return math.MaxInt64, 0
	}
	return int64(q), int64(r)
}

// scale returns (a×b + c) / d, which must fit in an int64.
func scale(a, b, c, d int64) int64 {
	hi, lo := bits.Mul64(uint64(a), uint64(b))
	lo, carry := bits.Add64(lo, uint64(c), 0)
	q, _ := bits.Div64(hi+carry, lo, uint64(d))
	return int64(q)
}

// mulDiv returns the quotient and remainder of a×b / d.
func mulDiv(a, b, d int64) (quo, rem int64) { return mulAddDiv(a, b, 0, d) }

// mulDivUp returns a×b / d, rounded up.
func mulDivUp(a, b, d int64) int64 {
	q, _ := mulAddDiv(a, b, d-1, d)
	return q
}

// A divisor divides numbers below 1<<63 by multiplying, with the same result
// (Granlund and Montgomery, 1994) in a fraction of the time.
type divisor struct {
	inverse uint64
	shift   uint8
}

// newDivisor takes a d from 1 to 1<<62.
func newDivisor(d int64) divisor {
	shift := bits.Len64(uint64(d - 1))
	inverse, _ := bits.Div64(1<<shift>>1, 1<<shift<<63, uint64(d))
	return divisor{inverse + 1, uint8(shift)}
}

func (d divisor) into(x uint64) uint64 {
	hi, _ := bits.Mul64(2*x, d.inverse)
	return hi >> (d.shift & 63)
}

// floorMod returns a modulo m, in [0, m) even for a negative a.
func floorMod(a, m int64) int64 { return (a%m + m) % m }

func gcd(a, b int64) int64 {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}
