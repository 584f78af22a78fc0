// Package arith is exact integer arithmetic with 128-bit intermediate products.
// It knows nothing of time or rules. Unless a function says otherwise, its
// arguments must not be negative and its divisor must be positive.
package arith

import (
	"math"
	"math/bits"
)

// ProductLess reports whether a×b < c×d.
func ProductLess(a, b, c, d uint64) bool {
	h1, l1 := bits.Mul64(a, b)
	h2, l2 := bits.Mul64(c, d)
	_, borrow := bits.Sub64(l1, l2, 0)
	_, borrow = bits.Sub64(h1, h2, borrow)
	return borrow != 0
}

// MulAddDiv returns the quotient and remainder of (a×b + c) / d.
// A quotient too large for an int64 is returned as MaxInt64, remainder 0.
func MulAddDiv(a, b, c, d int64) (quo, rem int64) {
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

// Scale returns (a×b + c) / d, which must fit in an int64.
func Scale(a, b, c, d int64) int64 {
	hi, lo := bits.Mul64(uint64(a), uint64(b))
	lo, carry := bits.Add64(lo, uint64(c), 0)
	q, _ := bits.Div64(hi+carry, lo, uint64(d))
	return int64(q)
}

// MulDiv returns the quotient and remainder of a×b / d.
func MulDiv(a, b, d int64) (quo, rem int64) { return MulAddDiv(a, b, 0, d) }

// MulDivUp returns a×b / d, rounded up.
func MulDivUp(a, b, d int64) int64 {
	q, _ := MulAddDiv(a, b, d-1, d)
	return q
}

// A Divisor divides numbers below 1<<63 by multiplying, with the same result
// (Granlund and Montgomery, 1994) in a fraction of the time.
type Divisor struct {
	inverse uint64
	shift   uint8
}

// NewDivisor returns a Divisor for d, which must be from 1 to 1<<62.
func NewDivisor(d int64) Divisor {
	shift := bits.Len64(uint64(d - 1))
	inverse, _ := bits.Div64(1<<shift>>1, 1<<shift<<63, uint64(d))
	return Divisor{inverse + 1, uint8(shift)}
}

// Into returns x / d, rounded down. x must be below 1<<63.
func (d Divisor) Into(x uint64) uint64 {
	hi, _ := bits.Mul64(2*x, d.inverse)
	return hi >> (d.shift & 63)
}

// FloorMod returns a modulo m, in [0, m) even for a negative a.
func FloorMod(a, m int64) int64 { return (a%m + m) % m }

// GCD returns the greatest common divisor of a and b.
func GCD(a, b int64) int64 {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}
