// Package tsc tells the time by the processor's time-stamp counter (TSC), and
// keeps that close to a slower reference clock. It knows nothing of limiters,
// and starts no goroutine.
package tsc

import (
	"math"
	"math/bits"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/weir/weir/internal/hook"
)

// A Clock turns the TSC into time, at a third of the cost of asking the runtime. It
// needs no goroutine: the TSC is trusted for a millisecond after an anchor, which is
// a comparison with the runtime's clock, and a reading outside that span makes a new
// anchor. The rate is set a little low, so while both clocks keep their rates the
// time trails and never leads.
//
// A sound TSC trails by at most 4.3 µs. A faulty one leads by at most TrustFor plus
// a quarter of MaxLag, and trails by what it has lost since the last anchor. That
// goes unseen while the TSC stays within the trusted span, so one that has stopped
// is found only if the owner also calls Anchor from time to time.
//
// A fast slew of the runtime's clock looks like a TSC that has changed its rate, and
// a suspend like one that has jumped. When a slew of 83,333 ppm, the most that
// chrony applies, starts or stops, the time leads by up to 85 µs or trails by up to
// 93 µs until the next anchor. If that happens while the rate is measured, the time
// may go on leading by 2.5 µs or trailing by 6.5 µs.
type Clock struct {
	// Calibration is nil until the rate has been measured, and again after the TSC has
	// misbehaved. The runtime's clock serves meanwhile.
	Calibration atomic.Pointer[Calibration]
	// Origin is where the measurement of the rate starts, or nil. It is used only
	// while Calibration is nil.
	Origin atomic.Pointer[sample]
}

const (
	// TrustFor is how long the TSC is trusted after an anchor.
	TrustFor = 1_000_000 // nanoseconds
	// CalibrateFor is how long the rate is measured for.
	CalibrateFor = 10_000_000 // nanoseconds
	// MaxLag is well over the nanoseconds that a sound TSC trails by: 0.1% of
	// TrustFor, plus MaxBracket ticks.
	MaxLag = 10_000
	// MaxBracket is the most ticks that may pass while the runtime's clock is read,
	// about 1 µs. A sample that takes longer is discarded.
	MaxBracket = 3000
	maxGHz     = 16
	// lastAnchor keeps the trusted span from reaching past the TSC's wrap-around,
	// where ticks × rate starts again from zero.
	lastAnchor = math.MaxUint64 - maxGHz*TrustFor
)

// A sample is a time from the runtime's clock, and the TSC just after it was read.
type sample struct {
	ticks uint64
	nanos int64
}

// A Calibration gives time = ticks × rate + offset.
type Calibration struct {
	Rate    uint64 // nanoseconds per tick, a fraction of 1<<64
	Trusted uint64 // TrustFor, in ticks

	// Offset only rises, and never so far that time would lead the runtime's.
	Offset atomic.Int64
	// Anchor is the TSC at a comparison whose offset has already been stored. It is
	// therefore written after Offset, and must be read before it.
	Anchor atomic.Uint64
}

func (c *Calibration) elapsed(ticks uint64) int64 {
	nanos, _ := bits.Mul64(ticks, c.Rate)
	return int64(nanos)
}

// offsetAt returns the offset that a sample calls for, less the nanosecond that
// elapsed can gain by rounding.
func (c *Calibration) offsetAt(s sample) int64 { return s.nanos - c.elapsed(s.ticks) - 1 }

// Convert returns the time at ticks, and whether it can be trusted.
func (c *Calibration) Convert(ticks uint64) (int64, bool) {
	if ticks-c.Anchor.Load() >= c.Trusted {
		return 0, false
	}
	return c.elapsed(ticks) + c.Offset.Load(), true
}

// Anchor compares the TSC, read by readTSC, with the runtime's clock, and returns
// the runtime's time. It makes, updates or discards the calibration as needed.
func (c *Clock) Anchor(readTSC func() uint64, runtime func() int64) int64 {
	cal, origin := c.Calibration.Load(), c.Origin.Load()
	if cal == nil && origin != nil {
		if now := runtime(); now-origin.nanos < CalibrateFor {
			return now
		}
	}
	var last uint64
	var offset int64
	if cal != nil {
		last, offset = cal.Anchor.Load(), cal.Offset.Load()
	}
	before := readTSC()
	s := sample{nanos: runtime()}
	if s.ticks = readTSC(); s.ticks-before > MaxBracket || s.ticks > lastAnchor {
		return s.nanos // interrupted, or about to wrap: the pair is of no use
	}
	hook.At(hook.Anchor)
	if cal == nil {
		c.calibrate(origin, s)
		return s.nanos
	}

	// A sound TSC has lost about 0.1% since the last anchor. One that leads, or has
	// lost much more, has jumped or changed its rate.
	want := cal.offsetAt(s)
	passed := cal.elapsed(s.ticks) - cal.elapsed(last)
	if lost := want - offset; s.ticks < last || lost < -MaxLag/4 || lost > passed/256+MaxLag/4 {
		c.Origin.Store(nil)
		c.Calibration.CompareAndSwap(cal, nil)
		return s.nanos
	}
	for offset < want && !cal.Offset.CompareAndSwap(offset, want) {
		offset = cal.Offset.Load()
	}
	cal.Anchor.CompareAndSwap(last, s.ticks)
	return s.nanos
}

// calibrate starts the measurement of the rate at s, or ends it there.
func (c *Clock) calibrate(origin *sample, s sample) {
	if origin != nil {
		// Accept from 1 to 16 GHz.
		if nanos, ticks := uint64(s.nanos-origin.nanos), s.ticks-origin.ticks; nanos < ticks && ticks/maxGHz < nanos {
			rate, _ := bits.Div64(nanos, 0, ticks)
			cal := &Calibration{Rate: rate - rate>>10}
			cal.Trusted, _ = bits.Div64(TrustFor, 0, rate)
			cal.Offset.Store(cal.offsetAt(s))
			cal.Anchor.Store(s.ticks)
			c.Calibration.CompareAndSwap(nil, cal)
			return
		}
	}
	c.Origin.CompareAndSwap(origin, &sample{s.ticks, s.nanos})
}

// kernelTrustsTSC interprets Linux's current and available clocksources. The kernel
// may trust the TSC and still prefer another source, such as kvm-clock.
//
// It does not register a TSC that is known to be unstable. One that it marks unstable
// later is left out of the list only while the tick is in one-shot mode, which leaves
// out jiffies too. So a list that has jiffies proves nothing. See
// init_tsc_clocksource in arch/x86/kernel/tsc.c, and available_clocksource_show in
// kernel/time/clocksource.c.
func kernelTrustsTSC(current, available string) bool {
	sources := strings.Fields(available)
	return strings.TrimSpace(current) == "tsc" || slices.Contains(sources, "tsc") && !slices.Contains(sources, "jiffies")
}
