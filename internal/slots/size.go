package slots

import (
	"math"
	"slices"
)

// growth is the ratio between one size of an array and the next.
const growth = 1.75

// A Size is a number of slots, the share of them that may be taken, and the most
// keys that an array of the size may hold whatever its slots.
type Size struct{ slots, num, den, maxKeys int64 }

// SizeFor returns the size to hold that many keys, or maxKeys if that is less. A
// large array has no more room when it is four fifths full. A small one costs
// little, so it stays under half full for shorter probes.
//
// Phase, from 0 to 1, shifts the series of sizes by that part of a step. Arrays
// with different phases do not grow together, so their bytes per key are the
// average over an array's life and not its worst: 27 for a key of one word.
func SizeFor(keys, maxKeys int64, phase float64) Size {
	const smallKeys = 32
	z := Size{max(4*keys, 8), 1, 2, maxKeys}
	if keys > smallKeys {
		step := smallKeys * math.Pow(growth, phase)
		for step < float64(keys) {
			step *= growth
		}
		z = Size{int64(step)*5/4 + 1, 4, 5, maxKeys}
	}
	z.slots = min(z.slots, (maxKeys*z.den+z.num-1)/z.num)
	return z
}

// newWords returns n words, with the capacity that the runtime allocates anyway.
func newWords(n int) []Word { return slices.Grow([]Word(nil), n)[:n] }

// Allocate gives a zero Array its slots. It takes the spare words of the array
// that it replaces, if they fit.
func (a *Array) Allocate(z Size, stride int, replaced *Array) {
	if spare := replaced.spare.Swap(nil); spare != nil && len(*spare) == int(z.slots)*stride {
		a.words = *spare
	} else {
		a.words = newWords(int(z.slots) * stride)
	}
	a.slots, a.stride = cap(a.words)/stride, stride
	a.words = a.words[:a.slots*stride]
	a.growAt = min(int64(a.slots)*z.num/z.den, z.maxKeys)
}

// AllocateSpare allocates the words of the next array early, unless a is small.
// That takes as long as freezing and copying do, so a caller can split the cost
// of growth between two calls, and a is not frozen during the first.
func (a *Array) AllocateSpare(next Size) {
	const large = 4 << 10 / 8 // words
	if len(a.words) >= large {
		words := newWords(int(next.slots) * a.stride)
		a.spare.Store(&words)
	}
}

// Bytes returns the memory of the words, the spare ones included.
func (a *Array) Bytes() int64 {
	words := cap(a.words)
	if spare := a.spare.Load(); spare != nil {
		words += cap(*spare)
	}
	return int64(words) * 8
}
