package weir

import (
	"sync"
	"time"
	"weak"
)

// sweep drops the keys that have been idle for at least grace.
func (l *table) sweep(grace time.Duration) {
	now := int64(unread)
	for i := range l.shards {
		s := &l.shards[i]
		for a := s.current.Load(); a.Len() > 0; a = s.current.Load() {
			if now == unread {
				now = l.clock.precise().now
			}
			sweepTo := max(now-int64(grace), minTime)
			if !a.needsSweep(now, sweepTo) {
				break
			}
			if asked := a.upkeep.sweepTo.Load(); asked < sweepTo-minTime && !a.upkeep.sweepTo.CompareAndSwap(asked, sweepTo-minTime) {
				continue
			}
			l.replace(s, a, now)
			// Looking at the new array instead could go on for ever, dropping
			// a key each time that its caller is about to charge it.
			if a.upkeep.sweptTo.Load() >= sweepTo-minTime {
				break
			}
		}
	}
}

// needsSweep looks, without writing, for anything that a move would free.
func (a *array) needsSweep(now, sweepTo int64) bool {
	blocks := false
	for at := 0; at < a.Len()*a.Stride(); at += a.Stride() {
		if a.Tag(at) == 0 {
			continue
		}
		if a.droppable(at, now, sweepTo) {
			return true
		}
		blocks = blocks || a.blockEnd(at) > now
	}
	return a.Count() == 0 || a.block != 0 && !blocks
}

// sweeper sweeps in the background. Between sweeps it is a timer and not a
// goroutine, and it holds its limiter weakly, so it ends if that is dropped.
type sweeper struct {
	mu    sync.Mutex  // held during a sweep, so that stop waits for one
	timer *time.Timer // nil if stopped
}

func (s *sweeper) start(l *table, interval time.Duration) {
	if interval < 0 {
		return
	}
	if interval == 0 {
		interval = defaultSweepInterval
	}
	limiter := weak.Make(l)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.timer = time.AfterFunc(interval, func() {
		if l := limiter.Value(); l != nil {
			l.sweeper.run(l, interval)
		}
	})
}

func (s *sweeper) run(l *table, interval time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.timer == nil {
		return
	}
	// A key that was busy a moment ago is likely to be back. A supplied clock
	// may stand still, though, and the moment would then never pass.
	var grace time.Duration
	if l.clock.supplied == nil {
		grace = min(interval, time.Second)
	}
	l.clock.audit()
	l.sweep(grace)
	s.timer.Reset(interval)
}

func (s *sweeper) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.timer != nil {
		s.timer.Stop()
		s.timer = nil
	}
}
