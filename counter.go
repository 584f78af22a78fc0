package weir

import (
	"math"
	"math/bits"
	"sync/atomic"
)

// counterClock turns the processor's time-stamp counter into time, at a third
// of the cost of asking the runtime. It needs no goroutine: the counter is
// trusted for a millisecond after it was last compared with the runtime's
// clock, and any other reading compares them again. The rate is set a little
// low, so while both keep their rates the time trails and never leads.
//
// A sound counter trails by at most 4.3 µs. A faulty one leads by at most
// trustFor and a quarter of counterSlack, and trails by what it has lost since
// the last comparison. That goes unseen while the counter stays within the
// trusted span, so one that has stopped is found only by audit.
//
// A fast slew of the runtime's clock looks like a counter that has changed its
// rate, and a suspend like one that has jumped. When a slew of 83,333 ppm, the
// most that chrony applies, starts or stops, the time leads by up to 85 µs or
// trails by up to 93 µs until the next comparison. If that happens while the
// rate is measured, the time may go on leading by 2.5 µs or trailing by 6.5 µs.
type counterClock struct {
	// calibration is nil until the rate has been measured, and again after the
	// counter has misbehaved. The runtime's clock serves meanwhile.
	calibration atomic.Pointer[calibration]
	// origin is where the measurement of the rate starts, or nil. It is used
	// only while calibration is nil.
	origin atomic.Pointer[sample]
}

const (
	trustFor     = 1_000_000  // nanoseconds after an anchor
	calibrateFor = 10_000_000 // nanoseconds
	// counterSlack is well over what a sound counter trails by: 0.1% of
	// trustFor, plus a bracket.
	counterSlack = 10_000
	// maxBracket is the most ticks that may pass while the runtime's clock is
	// read for the pair to count: about 1 µs.
	maxBracket = 3000
	maxGHz     = 16
	// lastAnchor keeps the trusted span from reaching past the counter's
	// wrap-around, where ticks × rate starts again from zero.
	lastAnchor = math.MaxUint64 - maxGHz*trustFor
)

// A sample is a time, and the counter just after it was read.
type sample struct {
	ticks uint64
	nanos int64
}

// A calibration gives time = ticks × rate + offset.
type calibration struct {
	rate    uint64 // nanoseconds per tick, a fraction of 1<<64
	trusted uint64 // trustFor, in ticks

	// offset only rises, and never so far that time would lead the runtime's.
	offset atomic.Int64
	// anchor is the ticks at a comparison whose offset is stored already, so
	// it is written after offset and read before it.
	anchor atomic.Uint64
}

func (c *calibration) elapsed(ticks uint64) int64 {
	nanos, _ := bits.Mul64(ticks, c.rate)
	return int64(nanos)
}

// offsetAt returns the offset that a sample calls for, less the nanosecond that
// elapsed can gain by rounding.
func (c *calibration) offsetAt(s sample) int64 { return s.nanos - c.elapsed(s.ticks) - 1 }

// convert returns the time at ticks, and whether it can be trusted.
func (c *calibration) convert(ticks uint64) (int64, bool) {
	if ticks-c.anchor.Load() >= c.trusted {
		return 0, false
	}
	return c.elapsed(ticks) + c.offset.Load(), true
}

// anchor compares the counter with the runtime's clock, and returns the time.
func (c *counterClock) anchor(counter func() uint64, runtime func() int64) int64 {
	cal, origin := c.calibration.Load(), c.origin.Load()
	if cal == nil && origin != nil {
		if now := runtime(); now-origin.nanos < calibrateFor {
			return now
		}
	}
	var last uint64
	var offset int64
	if cal != nil {
		last, offset = cal.anchor.Load(), cal.offset.Load()
	}
	before := counter()
	s := sample{nanos: runtime()}
	if s.ticks = counter(); s.ticks-before > maxBracket || s.ticks > lastAnchor {
		return s.nanos // interrupted, or about to wrap: the pair is of no use
	}
	hook(pointAnchor)
	if cal == nil {
		c.calibrate(origin, s)
		return s.nanos
	}

	// A sound counter has lost about 0.1% since the last anchor. One that
	// leads, or has lost much more, has jumped or changed its rate.
	want := cal.offsetAt(s)
	passed := cal.elapsed(s.ticks) - cal.elapsed(last)
	if lost := want - offset; s.ticks < last || lost < -counterSlack/4 || lost > passed/256+counterSlack/4 {
		c.origin.Store(nil)
		c.calibration.CompareAndSwap(cal, nil)
		return s.nanos
	}
	for offset < want && !cal.offset.CompareAndSwap(offset, want) {
		offset = cal.offset.Load()
	}
	cal.anchor.CompareAndSwap(last, s.ticks)
	return s.nanos
}

// audit compares the counter with the runtime's clock, due or not.
func (c *clock) audit() {
	if c.slack != 0 {
		c.counter.anchor(readCounterOrdered, c.runtime)
	}
}

// calibrate starts the measurement of the rate at s, or ends it there.
func (c *counterClock) calibrate(origin *sample, s sample) {
	if origin != nil {
		// Accept from 1 to 16 GHz.
		if nanos, ticks := uint64(s.nanos-origin.nanos), s.ticks-origin.ticks; nanos < ticks && ticks/maxGHz < nanos {
			rate, _ := bits.Div64(nanos, 0, ticks)
			cal := &calibration{rate: rate - rate>>10}
			cal.trusted, _ = bits.Div64(trustFor, 0, rate)
			cal.offset.Store(cal.offsetAt(s))
			cal.anchor.Store(s.ticks)
			c.calibration.CompareAndSwap(nil, cal)
			return
		}
	}
	c.origin.CompareAndSwap(origin, &sample{s.ticks, s.nanos})
}
