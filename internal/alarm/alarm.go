// Package alarm sets timers on a clock that may be a fake, by whichever methods that clock has.
package alarm

import (
	"math"
	"sync"
	"time"
)

// A Clock tells the time. It may be nil, or have no other method, and timers then run in real time.
type Clock interface{ Now() time.Time }

type (
	afterClock interface {
		After(time.Duration) <-chan time.Time
	}
	afterFuncClock interface {
		AfterFunc(time.Duration, func()) (stop func() bool)
	}
	sleepClock interface{ Sleep(time.Duration) }
)

// Never is a Unix time later than any that a clock reaches.
const Never = math.MaxInt64

// SleepsOn reports whether Set calls c's Sleep, which it does if c has no After. The Sleep of such
// a fake usually advances it.
func SleepsOn(c Clock) bool {
	_, hasAfter := c.(afterClock)
	_, hasSleep := c.(sleepClock)
	return hasSleep && !hasAfter
}

// Set returns a channel that is ready once c reaches a Unix time, and a function that releases it.
// The function read returns c's time, in Unix nanoseconds.
func Set(c Clock, at int64, read func() int64) (ready <-chan time.Time, stop func() bool) {
	if at == Never {
		return nil, nothingToStop
	}
	now := read()
	if fake, _ := c.(sleepClock); SleepsOn(c) && now < at {
		done := make(chan time.Time)
		go func() {
			defer close(done)
			fake.Sleep(time.Duration(at - now))
		}()
		return done, nothingToStop
	}
	fake, ok := c.(afterClock)
	if !ok || now >= at {
		timer := time.NewTimer(time.Duration(at - now))
		return timer.C, timer.Stop
	}
	// If a fake clock is advanced between Now and After, the alarm would fire late. So
	// read the clock again, and set a new alarm if it has advanced.
	for range 3 {
		ready = fake.After(time.Duration(at - now))
		before := now
		if now = read(); now >= at {
			return Set(c, at, read)
		} else if now-before < int64(time.Millisecond) {
			break
		}
	}
	return ready, nothingToStop
}

func nothingToStop() bool { return false }

// AfterFunc is [time.AfterFunc], by c if that has such a method.
func AfterFunc(c Clock, d time.Duration, f func()) (stop func() bool) {
	if fake, ok := c.(afterFuncClock); ok {
		return fake.AfterFunc(d, f)
	}
	return time.AfterFunc(d, f).Stop
}

// Sleepers are callers that can all be woken before their alarms. The zero value has none.
type Sleepers struct {
	wakes sync.Map // the keys are channels with room for one value
}

// Add returns a channel that is ready after the next WakeAll, until it is removed.
func (s *Sleepers) Add() chan struct{} {
	wake := make(chan struct{}, 1)
	s.wakes.Store(wake, nil)
	return wake
}

// Remove forgets a channel that Add has returned.
func (s *Sleepers) Remove(wake chan struct{}) { s.wakes.Delete(wake) }

// WakeAll makes every channel ready. It does not block.
func (s *Sleepers) WakeAll() {
	for key := range s.wakes.Range {
		wake, _ := key.(chan struct{})
		select {
		case wake <- struct{}{}:
		default:
		}
	}
}
