package weir

import (
	"cmp"
	"sync"
	"time"
	"weak"
)

// This file gives memory back. A sweep rebuilds each shard that has idle keys, those whose state equals
// a new key's, without them. The sweeper's timer also keeps the table's time base and its calendar
// edges up to date.

// sweep drops the keys that have been idle for at least grace.
func (tb *table) sweep(grace time.Duration) {
	tb.renew()
	now, size := int64(unread), 0
	for i := range tb.shards {
		s := &tb.shards[i]
		for a := s.current.Load(); a.Len() > 0; a = s.current.Load() {
			if now == unread {
				now = tb.clock.precise().now
			}
			sweepTo := max(now-int64(grace), minTime)
			if !a.needsSweep(now, sweepTo) && !tb.hasOldRates(a) {
				break
			}
			if asked := a.request.sweepTo.Load(); asked < sweepTo-minTime && !a.request.sweepTo.CompareAndSwap(asked, sweepTo-minTime) {
				continue
			}
			tb.rebuild(s, a, now)
			// Stop once the sweep has been done. Checking the new array instead could go
			// on for ever, dropping a key each time that its caller is about to charge it.
			if a.request.sweptTo.Load() >= sweepTo-minTime {
				break
			}
		}
		size += s.current.Load().Len()
	}
	tb.retireRates(size)
}

// renew gives a new base to the shards whose rules are outdated, which the kernel
// would not notice by itself. That moves the edges of calendar rules if the wall clock
// has moved, as it does when it is set and across a suspend.
func (tb *table) renew() {
	if !tb.ruleSet.Load().hasCalendar {
		return
	}
	tb.clock.checkWall()
	for i := range tb.shards {
		s := &tb.shards[i]
		for a := s.current.Load(); a.Len() > 0 && tb.isOutdated(a.ruleSet); a = s.current.Load() {
			tb.rebuild(s, a, unread)
		}
	}
	if lead := tb.clock.wallLead.Load(); tb.followedLead.Swap(lead) != lead {
		// Those whom the clock woke may have seen the old edges.
		tb.waiters.notifyAll()
		tb.clock.sleepers.WakeAll()
	}
}

// rebaseEarly moves the shards to a new base while the old one still serves. If it ran out,
// each shard would be converted by its next caller, and a batch would wait for them all.
func (tb *table) rebaseEarly() {
	now := tb.clock.precise().now
	rs := tb.ruleSet.Load().latest()
	if !rs.isAging(now) {
		return
	}
	rs, now = tb.ruleSetFor(now)
	tb.rebase(rs, now)
	for i := range tb.shards {
		s := &tb.shards[i]
		for a := s.current.Load(); a.Len() > 0 && a.ruleSet.base < now; a = s.current.Load() {
			if tb.rebuild(s, a, now); tb.ruleSet.Load().base < now { // another change of the rule set came first
				return
			}
		}
	}
}

// needsSweep reports whether a rebuild would free anything. It writes nothing.
func (a *array) needsSweep(now, sweepTo int64) bool {
	needed := noExtras
	for at := 0; at < a.Len()*a.Stride(); at += a.Stride() {
		if a.Tag(at) == 0 {
			continue
		}
		if a.droppable(at, now, sweepTo) {
			return true
		}
		needed = max(needed, a.extrasOf(at, now))
	}
	return a.Count() == 0 || a.extras > needed || a.hasMoves()
}

// A sweeper sweeps in the background. Between sweeps it is a timer and not a
// goroutine. It holds the table by a weak pointer, so it ends if the limiter is
// dropped without Close.
type sweeper struct {
	mu    sync.Mutex  // held during a sweep, so that stop waits for one
	timer *time.Timer // nil unless running
	// wallOnly says that sweeps are off. The timer then runs only for renew.
	wallOnly, stopped bool
}

func (s *sweeper) start(tb *table, interval time.Duration) {
	if s.wallOnly = interval < 0; s.wallOnly {
		s.watchWall(tb)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.schedule(tb, cmp.Or(interval, defaultSweepInterval))
}

// watchWall starts the timer, though sweeps are off, if the rules need renew.
func (s *sweeper) watchWall(tb *table) {
	if !s.wallOnly || !tb.ruleSet.Load().hasCalendar || !hasMonotonic(tb.clock.start) {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.timer == nil && !s.stopped {
		s.schedule(tb, defaultSweepInterval)
	}
}

// schedule starts the timer. The caller holds s.mu.
func (s *sweeper) schedule(tb *table, interval time.Duration) {
	limiter := weak.Make(tb)
	s.timer = time.AfterFunc(interval, func() {
		if tb := limiter.Value(); tb != nil {
			tb.sweeper.run(tb, interval)
		}
	})
}

func (s *sweeper) run(tb *table, interval time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.timer == nil {
		return
	}
	defer s.timer.Reset(interval)
	if tb.rebaseEarly(); s.wallOnly {
		tb.renew()
		return
	}
	// A key that was busy a moment ago is likely to be back, so give it a grace
	// period. A supplied clock gets none, as it may stand still and never let that
	// pass.
	var grace time.Duration
	if tb.clock.supplied == nil {
		grace = min(interval, time.Second)
	}
	tb.clock.checkDrift()
	tb.sweep(grace)
}

func (s *sweeper) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped = true; s.timer != nil {
		s.timer.Stop()
		s.timer = nil
	}
}
