package weir

import (
	"sync"
	"time"
)

// This file keeps a limiter's time going when a clock is set, or is behind a snapshot.
// That time never goes back, so it then differs from the wall clock's; see clock.wallLead.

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

// shortestQuota returns the shortest period among the table's quota rules, or never. It is
// the clock's longestStandstill.
func (tb *table) shortestQuota() int64 {
	shortest, meters := int64(never), tb.ruleSet.Load().meters
	for i := range meters {
		if r := &meters[i].rule; r.isQuota() {
			shortest = min(shortest, int64(r.Period))
		}
	}
	return shortest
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
		if behind > longest && inRange(c.start) && (now >= unsetBefore || savedAt < unsetBefore) {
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

// sleepers are the callers asleep on a clock. They are woken when the wall clock is found
// to have moved, since their alarms were set by the old one.
type sleepers struct {
	alarms sync.Map // the keys are channels with room for one value
}

// add returns a channel that is ready after the next wakeAll, until it is removed.
func (s *sleepers) add() chan struct{} {
	moved := make(chan struct{}, 1)
	s.alarms.Store(moved, nil)
	return moved
}

func (s *sleepers) remove(moved chan struct{}) { s.alarms.Delete(moved) }

func (s *sleepers) wakeAll() {
	for key := range s.alarms.Range {
		moved, _ := key.(chan struct{})
		select {
		case moved <- struct{}{}:
		default:
		}
	}
}
