package fair

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

// This file follows the ceiling's time and rules, by what its Decisions say.

const (
	// leadTolerance keeps the time that an answer takes from passing for a change of clock.
	leadTolerance = int64(5 * time.Millisecond)
	// rulesInterval is how often the ceiling's rules are read, while there are calls.
	rulesInterval = int64(time.Second)
)

// A clock tells the ceiling's time, which on a server is not that of this process.
type clock struct {
	supplied weir.Clock
	start    time.Time
	// tick is that of a recent Decision. The quickest calls use it and read no clock.
	tick atomic.Uint32
	// lead is the nanoseconds by which the ceiling's clock was ahead of this process's, at
	// about that Decision.
	lead atomic.Int64
	// rulesRead is the ceiling's Unix time when its rules were last read.
	rulesRead atomic.Int64
}

func (c *clock) init(supplied weir.Clock) { c.supplied, c.start = supplied, time.Now() }

// own returns the Unix time by this process's clock.
func (c *clock) own() int64 {
	if c.supplied != nil {
		return c.supplied.Now().UnixNano()
	}
	return c.start.UnixNano() + int64(time.Since(c.start))
}

// now returns the ceiling's Unix time.
func (c *clock) now() int64 { return c.own() + c.lead.Load() }

// follow takes note of a Decision of the ceiling's, and returns its tick.
func (f *family) follow(s *scale, d *weir.Decision) uint32 {
	tick := s.tick(d.UnixNano)
	if tick != f.clock.tick.Load() || !s.describes(d) {
		return f.catchUp(s, d)
	}
	return tick
}

// describes reports whether d could be by the rules of s. A fallback has only a part of them.
func (s *scale) describes(d *weir.Decision) bool {
	return int(d.RuleIndex) < len(s.capacities) && d.Limit == s.capacities[d.RuleIndex] && d.Concurrent == s.concurrent || d.Fallback
}

func (f *family) catchUp(s *scale, d *weir.Decision) uint32 {
	c, now := &f.clock, d.UnixNano
	if now == 0 || d.Limit == 0 { // it has no time of its own
		now = c.now()
	} else if lead := now - c.own(); distance(lead, c.lead.Load()) > leadTolerance {
		c.lead.Store(lead)
	}
	// If the lock is held, someone else is reading the rules already.
	if (!s.describes(d) || distance(now, c.rulesRead.Load()) >= rulesInterval) && f.scaling.TryLock() {
		c.rulesRead.Store(now)
		f.rescale()
		f.scaling.Unlock()
	}
	tick := s.tick(now)
	c.tick.Store(tick)
	return tick
}

func distance(a, b int64) int64 { return max(a-b, b-a) }

// rescale follows the ceiling's rules, if they have changed. The caller holds f.scaling.
func (f *family) rescale() {
	old, rules := f.scale.Load(), f.ceiling.Rules()
	if slices.Equal(rules, old.rules) || (weir.Config{Rules: rules}).Validate() != nil {
		return
	}
	s := newScale(rules, f.config.Memory, old.lightest, old.heaviest)
	// Another Memory has other ticks, and so forgets all usage. A small change is not worth that,
	// nor is a spell in which nothing is shared.
	if !s.isShared || s.memory > old.memory/2 && s.memory < old.memory*2 {
		s = newScale(rules, old.memory, old.lightest, old.heaviest)
	}
	_ = f.keys.SetRules(s.placesRule()) // which is valid
	f.scale.Store(s)
	f.line.wakeFirst()
}
