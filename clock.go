package weir

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/alarm"
	"github.com/weir/weir/internal/arith"
	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/tsc"
)

// This file is a limiter's time. It is read once for each call and passed down, and it never goes
// back. When a clock is set, or is behind a snapshot, it therefore differs from the wall clock's.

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
	// sleepers are woken when wallLead changes, since their alarms were set by the old one.
	sleepers alarm.Sleepers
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
		c.sleepers.WakeAll()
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

// afterFunc is time.AfterFunc, by the supplied clock if that has such a method. c may be nil.
func (c *clock) afterFunc(d time.Duration, f func()) (stop func() bool) {
	if c == nil {
		return time.AfterFunc(d, f).Stop
	}
	return alarm.AfterFunc(c.supplied, d, f)
}

// sleep waits until the clock reaches a time, wake is ready or ctx is done. It also
// returns when the wall clock is found to have moved, so the caller must check again.
func (c *clock) sleep(ctx context.Context, until int64, wake <-chan struct{}) {
	select {
	case <-wake:
		return // with no alarm, which could advance a fake clock
	default:
	}
	moved := c.sleepers.Add()
	defer c.sleepers.Remove(moved)
	ready, stop := alarm.Set(c.supplied, until, func() int64 { return c.precise().raw() })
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
const never = alarm.Never

// A detour bridges a long step back of a supplied clock that has no monotonic reading.
// Standing still until that clock had caught up would make everyone wait for a wrong date,
// so the limiter's time goes on from where it was. A detour never changes.
type detour struct {
	offset int64 // is added to the clock's readings
	// The clock stepped back by length from the reading leftAt. Length is 0 once it has
	// returned.
	leftAt, length int64
}

// noDetour is that of a clock whose readings are taken as they are.
var noDetour = new(detour)

// endsAt reports whether a reading shows that the clock has been set forward again to
// about where it was, as on a host that boots in 1970. Such a jump is not time that has
// passed. Gap is the time since the last reading.
func (d *detour) endsAt(reading, gap int64) bool {
	return d.length > 0 && gap > d.length/2 && reading > d.leftAt-d.length/16
}

// followSteps returns the limiter's time for a reading that is not monotonic, and begins
// or ends a detour if the clock has been set. The detour d and the latest time, seen, were
// loaded before the reading, in that order. It reports false if another caller has
// changed the detour, and the clock must be read again.
func (c *clock) followSteps(d *detour, seen, reading int64) (now int64, ok bool) {
	last, next := seen-d.offset, d
	switch {
	case reading < last && distance(reading, last) > c.longestStandstill():
		next = &detour{offset: seen - reading, leftAt: last, length: last - reading}
	case reading > last && d.endsAt(reading, distance(last, reading)):
		next = &detour{offset: max(d.offset-d.length, seen-reading)}
	}
	if next != d && !c.detour.CompareAndSwap(d, next) {
		return 0, false
	}
	return reading + min(next.offset, maxTime-reading), true
}

// distance returns the nanoseconds from one time to a later one, or never if that is less.
func distance(from, to int64) int64 { return int64(min(uint64(to-from), never)) }

// unsetBefore is the start of 2020. A wall clock that shows an earlier date has not been
// set since its host booted.
const unsetBefore = 1_577_836_800 * int64(time.Second)

// resume makes a clock go on from a snapshot that was saved at a Unix time, under rules
// whose periods range from shortest to longest. It returns the time, and by how much the
// snapshot's times must be put back to be no later. The clock must not be shared yet.
//
// A snapshot that is ahead by more than every period was saved under a wrong date, and is
// put back to the present, unless it is the wall clock that is evidently wrong. Otherwise
// the limiter's time goes on from savedAt, so that no window ends early.
func (c *clock) resume(savedAt, shortest, longest int64) (now, back int64) {
	now = c.precise().now
	if behind := savedAt - now; behind > 0 {
		isWallUnset := now < unsetBefore && savedAt >= unsetBefore
		if behind > longest && inRange(c.start) && !isWallUnset {
			back = behind
		}
		switch {
		case c.supplied == nil || hasMonotonic(c.start) || !inRange(c.start):
			c.startNano += behind - back
		case behind > shortest:
			c.detour.Store(&detour{offset: behind - back, leftAt: savedAt, length: behind})
		}
		c.latest.Store(savedAt - back)
	}
	c.checkWall()
	return max(c.precise().now, savedAt-back), back
}
