package monitor

import (
	"math/bits"
	"runtime"
	"sync/atomic"
	"unsafe"
)

// A counters is a set of counters, kept in many copies so that cores seldom write
// to the same cache line. Its length is a power of two.
type counters []stripe

// A stripe fills 128 bytes, the longest cache line in use.
type stripe [16]atomic.Int64

func newCounters() counters { return make(counters, stripeCount(8, 64, 256)) }

// stripeCount returns a power of two from least to most, with perCore for each
// core if that fits.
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

// drain returns a counter's sum, and takes that much from it.
func (t counters) drain(counter int) (total int64) {
	for i := range t {
		total += t[i][counter].Swap(0)
	}
	return total
}

// goroutineHash returns a number below 256 that tends to stay the same for one
// goroutine and to differ between them: a hash of where its stack is. Go offers
// nothing as cheap that names the core. Only speed depends on the value.
func goroutineHash() int {
	var onStack byte
	return int(uint64(uintptr(unsafe.Pointer(&onStack))>>11) * 0x9e3779b97f4a7c15 >> 56)
}
