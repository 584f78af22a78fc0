package weir

import (
	"context"
	"math"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/tsc"
)

// A Clock tells a [Limiter] the time. It must be safe for concurrent use. The
// usual fake clocks fit, as does [weirtest.Clock]. Wait sleeps by the first of these
// methods that it also has, and otherwise in real time:
//
//	After(time.Duration) <-chan time.Time
//	Sleep(time.Duration)
//
// Sleep runs on a goroutine of its own, so that a wait can still be cancelled. A [Ticket]
// renews its units in real time, unless the clock has this method:
//
//	AfterFunc(time.Duration, func()) (stop func() bool)
//
// A clock that steps back creates no capacity: the limiter's time stands still
// until the clock has caught up. If the step is longer than the period of a quota
// rule, a day or more, the limiter's time goes on from where it was instead, so
// that nobody waits for a wrong date.
//
// Readings from 1950 to 2200 are taken as they are. Others count from the first,
// as if that were in the first week of 1970.
//
// [weirtest.Clock]: https://pkg.go.dev/github.com/weir/weir/weirtest#Clock
type Clock interface{ Now() time.Time }

// The times that a limiter can tell, in Unix nanoseconds: 1950 to 2200.
const (
	minTime = -631_152_000 * 1_000_000_000
	maxTime = 7_258_118_400 * 1_000_000_000
)

// clock is a limiter's source of time, in Unix nanoseconds.
type clock struct {
	tsc       tsc.Clock // used if maxLag is not 0
	maxLag    int64     // how far read may trail precise, in nanoseconds
	supplied  Clock
	start     time.Time
	startNano int64
	// latest is the greatest time that the supplied clock has given. It only rises.
	latest atomic.Int64
	// detour corrects the supplied clock's readings after a step back of more than
	// longestStandstill nanoseconds. It is never nil.
	detour            atomic.Pointer[detour]
	longestStandstill func() int64
	// wallLead is by how much the wall clock was ahead of this one at the last
	// checkWall, give or take wallTolerance.
	wallLead atomic.Int64
	sleepers sleepers
}

// A reading is a time, and how far the supplied clock has fallen behind it.
type reading struct{ now, lag int64 }

// init sets c up to use the supplied clock, or the built-in one if that is nil.
func (c *clock) init(supplied Clock, disableTSC bool) {
	c.detour.Store(noDetour)
	if supplied != nil {
		const week = 7 * 24 * 60 * 60
		c.supplied, c.start = supplied, supplied.Now()
		c.latest.Store(minTime + 1) // so that a lifted block has always ended
		if c.startNano = c.start.UnixNano(); !inRange(c.start) {
			c.startNano = arith.FloorMod(c.start.Unix(), week)*1e9 + int64(c.start.Nanosecond())
		}
		return
	}
	c.start = time.Now()
	c.startNano = c.start.UnixNano()
	// Inside testing/synctest, time is fake and has no monotonic reading.
	if !disableTSC && hasMonotonic(c.start) && tsc.IsUsable() {
		c.maxLag = tsc.MaxLag
	}
}

func inRange(t time.Time) bool { return t.Unix() >= minTime/1e9 && t.Unix() < maxTime/1e9 }

func hasMonotonic(t time.Time) bool { return t != t.Round(0) }

// read returns the time from the cheapest source. It may trail precise by maxLag.
func (c *clock) read() reading {
	hook.At(hook.Clock)
	switch cal := c.tsc.Calibration.Load(); {
	case cal != nil:
		if now, ok := cal.Convert(tsc.Read()); ok {
			return reading{now: now}
		}
	case c.supplied != nil:
		return c.precise()
	case c.maxLag == 0:
		return reading{now: c.runtime()}
	}
	return reading{now: c.tsc.Anchor(tsc.ReadOrdered, c.runtime)}
}

// precise returns the time from the supplied clock or the runtime's, never the TSC.
func (c *clock) precise() reading {
	if c.supplied == nil {
		return reading{now: c.runtime()}
	}
	// Load latest before reading the clock, so that a concurrent caller's newer
	// reading is not mistaken for a step back.
	d, seen := c.detour.Load(), c.latest.Load()
	t := c.supplied.Now()
	now := c.nanos(t)
	if c.isWallOnly(t) {
		var ok bool
		if now, ok = c.followSteps(d, seen, now); !ok {
			return c.precise()
		}
	}
	c.noteWall(t, now)
	if now < seen {
		return reading{now: seen, lag: seen - now}
	}
	for now > seen && !c.latest.CompareAndSwap(seen, now) {
		seen = c.latest.Load()
	}
	return reading{now: now}
}

// wallTolerance keeps the jitter between a wall reading and a monotonic one from being
// taken for a change.
const wallTolerance = int64(20 * time.Millisecond)

// checkWall brings wallLead up to date. Every reading of a supplied clock does too.
func (c *clock) checkWall() {
	if c.supplied != nil {
		c.precise()
		return
	}
	t := time.Now()
	c.noteWall(t, c.startNano+int64(t.Sub(c.start)))
}

// noteWall updates wallLead from a reading, which is the Unix time now by this clock.
func (c *clock) noteWall(t time.Time, now int64) {
	if lead := t.UnixNano() - now; inRange(t) && max(lead-c.wallLead.Load(), c.wallLead.Load()-lead) > wallTolerance {
		c.wallLead.Store(lead)
		c.sleepers.wakeAll()
	}
}

// runtime returns the Unix time by the Go runtime's monotonic clock.
func (c *clock) runtime() int64 { return c.startNano + int64(time.Since(c.start)) }

// isWallOnly reports whether a reading of the supplied clock counts by its date.
func (c *clock) isWallOnly(t time.Time) bool {
	return inRange(t) && !(hasMonotonic(t) && hasMonotonic(c.start))
}

// nanos converts a reading of the supplied clock to Unix nanoseconds.
func (c *clock) nanos(t time.Time) int64 {
	if c.isWallOnly(t) {
		return t.UnixNano()
	}
	return c.startNano + min(max(int64(t.Sub(c.start)), minTime-c.startNano), maxTime-c.startNano)
}

// raw returns the time by the clock itself, which is earlier while the limiter's stands still.
func (r reading) raw() int64 { return r.now - r.lag }

type (
	afterClock interface {
		After(time.Duration) <-chan time.Time
	}
	sleepClock interface{ Sleep(time.Duration) }
)

// sleeper returns the supplied clock if it has Sleep but no After, and otherwise nil.
// The Sleep of such a fake usually advances it.
func (c *clock) sleeper() sleepClock {
	if _, ok := c.supplied.(afterClock); ok {
		return nil
	}
	s, _ := c.supplied.(sleepClock)
	return s
}

// alarm returns a channel that is ready once the clock reaches a time, and a
// function that releases it.
func (c *clock) alarm(at int64) (ready <-chan time.Time, stop func() bool) {
	if at == never {
		return nil, func() bool { return false }
	}
	now := c.precise().raw()
	if fake := c.sleeper(); fake != nil && now < at {
		done := make(chan time.Time)
		go func() {
			defer close(done)
			fake.Sleep(time.Duration(at - now))
		}()
		return done, func() bool { return false }
	}
	fake, ok := c.supplied.(afterClock)
	if !ok || now >= at {
		timer := time.NewTimer(time.Duration(at - now))
		return timer.C, timer.Stop
	}
	// If a fake clock is advanced between Now and After, the alarm would fire late. So
	// read the clock again, and set a new alarm if it has advanced.
	for range 3 {
		ready = fake.After(time.Duration(at - now))
		before := now
		if now = c.precise().raw(); now >= at {
			return c.alarm(at)
		} else if now-before < int64(time.Millisecond) {
			break
		}
	}
	return ready, func() bool { return false }
}

// afterFunc is time.AfterFunc, by the supplied clock if that has such a method. c may be nil.
func (c *clock) afterFunc(d time.Duration, f func()) (stop func() bool) {
	if c != nil {
		if fake, ok := c.supplied.(interface {
			AfterFunc(time.Duration, func()) func() bool
		}); ok {
			return fake.AfterFunc(d, f)
		}
	}
	return time.AfterFunc(d, f).Stop
}

// sleep waits until the clock reaches a time, wake is ready or ctx is done. It also
// returns when the wall clock is found to have moved, so the caller must check again.
func (c *clock) sleep(ctx context.Context, until int64, wake <-chan struct{}) {
	select {
	case <-wake:
		return // with no alarm, which could advance a fake clock
	default:
	}
	moved := c.sleepers.add()
	defer c.sleepers.remove(moved)
	ready, stop := c.alarm(until)
	defer stop()
	select {
	case <-ready:
	case <-moved:
	case <-wake:
	case <-ctx.Done():
	}
}

// checkDrift compares the TSC with the runtime's clock, even if no comparison is
// due. Nothing else would notice a TSC that has stopped.
func (c *clock) checkDrift() {
	if c.maxLag != 0 {
		c.tsc.Anchor(tsc.ReadOrdered, c.runtime)
	}
}

// never is a Unix time later than any that a clock reaches.
const never = math.MaxInt64
