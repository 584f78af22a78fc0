// Package weirtest helps to test code that uses weir, without sleeping.
//
// [Clock] is a clock that moves only when told to. [TestBackend] checks that a
// backend of your own decides as a [weir.Limiter] does.
package weirtest

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A Clock is a weir.Clock that moves only when told to. It is safe for
// concurrent use, and must not be copied after first use.
//
// The zero value reads 2026-01-01 00:00:00 UTC. That is a Thursday, so windows
// of a second, a minute, an hour, a day and a week all start there.
type Clock struct {
	// now is nil until the clock is first set. It is stored under mu and
	// loaded without; the time it points to never changes.
	now atomic.Pointer[time.Time]

	mu       sync.Mutex
	sleepers []sleeper     // all due after now
	funcs    []*timer      // those of AfterFunc that have yet to run
	arrival  chan struct{} // closed when a sleeper is added; nil if nobody waits for one
}

type sleeper struct {
	due  time.Time
	wake chan time.Time
}

type timer struct {
	due time.Time
	f   func()
}

var defaultStart = time.Date(2026, time.January, 1, 0, 0, 0, 0, time.UTC)

// NewClock returns a clock that reads start, or what the zero [Clock] does if
// start is the zero time.
func NewClock(start time.Time) *Clock {
	c := new(Clock)
	if !start.IsZero() {
		c.Set(start)
	}
	return c
}

// Now returns the clock's time. It is lock-free and does not allocate.
func (c *Clock) Now() time.Time {
	if t := c.now.Load(); t != nil {
		return *t
	}
	return defaultStart
}

// Advance moves the clock by d, as [Clock.Set] does. A negative d moves it back.
func (c *Clock) Advance(d time.Duration) {
	c.move(func() time.Time { return c.Now().Add(d) })
}

// Set moves the clock to t, runs the functions of [Clock.AfterFunc] that are then due,
// and then fires the [Clock.After] timers that are. If t is earlier than the clock's
// time, timers keep the instants at which they are due.
func (c *Clock) Set(t time.Time) {
	c.move(func() time.Time { return t.Round(0) }) // a monotonic reading would override t in comparisons
}

// move sets the clock to what to returns, which is called with the lock held.
func (c *Clock) move(to func() time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	t := to()
	c.now.Store(&t)
	for {
		i := slices.IndexFunc(c.funcs, func(f *timer) bool { return !f.due.After(t) })
		if i < 0 {
			break
		}
		f := c.funcs[i].f
		c.funcs = slices.Delete(c.funcs, i, i+1)
		c.mu.Unlock()
		f()
		c.mu.Lock()
	}
	c.sleepers = slices.DeleteFunc(c.sleepers, func(s sleeper) bool {
		if s.due.After(t) {
			return false
		}
		s.wake <- t
		return true
	})
}

// After returns a channel that receives the clock's time once it is at least d
// later than now: at once, if d is not positive.
func (c *Clock) After(d time.Duration) <-chan time.Time {
	wake := make(chan time.Time, 1)
	c.mu.Lock()
	defer c.mu.Unlock()
	if d <= 0 {
		wake <- c.Now()
		return wake
	}
	c.sleepers = append(c.sleepers, sleeper{c.Now().Add(d), wake})
	if c.arrival != nil {
		close(c.arrival)
		c.arrival = nil
	}
	return wake
}

// AfterFunc has the first Set or Advance that reaches d from now call f, before it returns. It
// does not count as a sleeper. Stop reports whether it has kept f from being called.
func (c *Clock) AfterFunc(d time.Duration, f func()) (stop func() bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	t := &timer{c.Now().Add(max(d, 1)), f}
	c.funcs = append(c.funcs, t)
	return func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		i := slices.Index(c.funcs, t)
		if i >= 0 {
			c.funcs = slices.Delete(c.funcs, i, i+1)
		}
		return i >= 0
	}
}

// Sleepers returns the number of [Clock.After] timers that have yet to fire,
// including any that their callers have stopped waiting for.
func (c *Clock) Sleepers() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.sleepers)
}

// WaitForSleepers blocks until [Clock.Sleepers] is at least n, or returns an
// error that wraps ctx's. Call it before [Clock.Advance] to be sure that other
// goroutines have gone to sleep.
func (c *Clock) WaitForSleepers(ctx context.Context, n int) error {
	for {
		c.mu.Lock()
		if c.arrival == nil {
			c.arrival = make(chan struct{})
		}
		have, arrival := len(c.sleepers), c.arrival
		c.mu.Unlock()
		if have >= n {
			return nil
		}
		select {
		case <-arrival:
		case <-ctx.Done():
			return fmt.Errorf("weirtest: %d of %d sleepers arrived: %w", have, n, ctx.Err())
		}
	}
}
