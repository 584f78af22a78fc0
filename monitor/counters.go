package monitor

import (
	"math/bits"
	"runtime"
	"sync/atomic"
	"unsafe"
)

// counters is a set of striped counters: each is the sum of one value in every
// stripe, so that cores seldom write to the same cache line. The number of
// stripes is a power of two.
type counters []stripe

// A stripe fills 128 bytes, the longest cache line in use.
type stripe [16]atomic.Int64

func newCounters() counters { return make(counters, stripeCount(8, 64, 256)) }

// stripeCount returns perCore stripes for each core, clamped to [lo, hi] and
// rounded up to a power of two.
func stripeCount(perCore, lo, hi int) int {
	return 1 << bits.Len(uint(min(max(perCore*runtime.GOMAXPROCS(0), lo), hi)-1))
}

func (t counters) add(counter int) { t[goroutineHash()&(len(t)-1)][counter].Add(1) }

func (t counters) sum(counter int) (total int64) {
	for i := range t {
		total += t[i][counter].Load()
	}
	return total
}

// drain returns a counter's value and resets it, without losing concurrent adds.
func (t counters) drain(counter int) (total int64) {
	for i := range t {
		total += t[i][counter].Swap(0)
	}
	return total
}

// goroutineHash returns a number below 256 that tends to stay the same for one
// goroutine and to differ between goroutines. It hashes the stack's address,
// because Go has no equally cheap way to identify the current core. The value
// affects only speed, never correctness.
func goroutineHash() int {
	var onStack byte
	return int(uint64(uintptr(unsafe.Pointer(&onStack))>>11) * 0x9e3779b97f4a7c15 >> 56)
}
