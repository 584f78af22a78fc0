package mixed

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A timeline is the time in which a scene is played.
type timeline interface {
	// origin is when the scene began, and elapsed how long ago that is.
	origin() time.Time
	elapsed() time.Duration
	pause(d time.Duration)
	// rouse runs action, which starts or wakes w. In fake time it returns only once w has
	// gone to sleep or returned. For an action that concerns no one waiter, w is nil.
	rouse(w *waiter, action func())
}

type realTime struct{ start time.Time }

func (r realTime) origin() time.Time            { return r.start }
func (r realTime) elapsed() time.Duration       { return time.Since(r.start) }
func (realTime) pause(d time.Duration)          { time.Sleep(d) }
func (realTime) rouse(_ *waiter, action func()) { action() }

// fakeTime is a weir.Clock that stops at each timer and fires it alone. So a waiter returns
// at the very time for which it slept, and a scene goes the same way each time.
type fakeTime struct {
	rest  func() // see Subject.Rest
	now   atomic.Int64
	fired int

	mu     sync.Mutex
	timers []timer // in the order in which they fire
	awake  *waiter // the one that was last roused
}

type timer struct {
	due   time.Duration
	fire  chan time.Time
	owner *waiter
}

func (*fakeTime) origin() time.Time        { return time.Date(2026, time.January, 1, 0, 0, 0, 0, time.UTC) }
func (f *fakeTime) elapsed() time.Duration { return time.Duration(f.now.Load()) }

// Now returns the time.
func (f *fakeTime) Now() time.Time { return f.origin().Add(f.elapsed()) }

// After returns a channel that is ready once d has passed.
func (f *fakeTime) After(d time.Duration) <-chan time.Time {
	f.mu.Lock()
	defer f.mu.Unlock()
	t := timer{due: f.elapsed() + max(d, 0), fire: make(chan time.Time, 1), owner: f.awake}
	at := len(f.timers)
	for at > 0 && f.timers[at-1].due > t.due {
		at--
	}
	f.timers = slices.Insert(f.timers, at, t)
	if f.rest == nil && t.owner != nil {
		t.owner.asleep <- struct{}{}
	}
	return t.fire
}

func (f *fakeTime) rouse(w *waiter, action func()) {
	f.mu.Lock()
	f.awake = w
	f.mu.Unlock()
	action()
	if f.rest != nil {
		f.rest()
	} else if w != nil {
		select {
		case <-w.asleep:
		case <-w.done:
		}
	}
}

func (f *fakeTime) pause(d time.Duration) {
	end := f.elapsed() + d
	for f.fired < maxTimers && f.fireNext(end) {
		f.fired++
	}
	f.now.Store(int64(end))
}

// maxTimers bounds the timers that a scene fires, in case waiters only ever set new ones.
const maxTimers = 20_000

// runOut moves on for far longer than any scene's queue lasts.
func (f *fakeTime) runOut() { f.pause(365 * 24 * time.Hour) }

// fireNext moves to the first timer and fires it, unless none is due by end.
func (f *fakeTime) fireNext(end time.Duration) bool {
	f.mu.Lock()
	if len(f.timers) == 0 || f.timers[0].due > end {
		f.mu.Unlock()
		return false
	}
	t := f.timers[0]
	f.timers = f.timers[1:]
	f.mu.Unlock()
	f.now.Store(int64(max(t.due, f.elapsed())))
	f.rouse(t.owner, func() { t.fire <- f.Now() })
	return true
}
