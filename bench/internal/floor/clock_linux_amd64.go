//go:build !purego

package floor

import (
	"math/bits"
	"time"
)

// readCounter is RDTSC.
func readCounter() uint64

// A clock scales the time-stamp counter to nanoseconds.
type clock struct {
	rate uint64 // nanoseconds per tick, a fraction of 1<<64
}

func newClock() clock {
	start, before := time.Now(), readCounter()
	time.Sleep(5 * time.Millisecond)
	nanos, ticks := uint64(time.Since(start)), readCounter()-before
	rate, _ := bits.Div64(nanos, 0, max(ticks, nanos+1))
	return clock{rate}
}

func (c *clock) nanos() uint64 {
	nanos, _ := bits.Mul64(readCounter(), c.rate)
	return nanos
}
