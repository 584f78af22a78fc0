package fleet

import (
	"container/list"
	"context"
	"strings"
	"sync"
	"time"

	"github.com/weir/weir"
)

// This file checks the backend for the callers that are asleep in its queues, where no Timeout
// can tell that it has gone.

// maxChecks is how many checks in a row must fail, unless Failures is less, before the sleepers
// give up their turns.
const maxChecks = 5

// sleepers are the callers of a Guard and its plans that are in the backend's queues.
type sleepers struct {
	mu     sync.Mutex
	all    list.List // of *sleeper
	timing bool      // a timer is set, or its function is running
}

type sleeper struct {
	key  string
	wake context.CancelCauseFunc
}

// watch has wake called with ErrOutage if the backend goes down before forget is.
func (f *guardFamily) watch(key string, wake context.CancelCauseFunc) (forget func()) {
	s := &f.sleepers
	s.mu.Lock()
	defer s.mu.Unlock()
	place := s.all.PushBack(&sleeper{strings.Clone(key), wake})
	if !s.timing {
		s.timing = true
		time.AfterFunc(f.breaker.interval, f.checkForSleepers)
	}
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.all.Remove(place)
	}
}

// checkForSleepers runs once in each ProbeInterval while there are any.
func (f *guardFamily) checkForSleepers() {
	s, down := &f.sleepers, true
	for left := min(f.breaker.failures, maxChecks); left > 0 && down; left-- {
		key, ok := s.nextKey()
		down = ok && f.isDown(key)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for place := s.all.Front(); place != nil && down; place = place.Next() {
		place.Value.(*sleeper).wake(ErrOutage)
	}
	if s.timing = s.all.Len() > 0; s.timing {
		time.AfterFunc(f.breaker.interval, f.checkForSleepers)
	}
}

// nextKey returns the sleepers' keys in turn, since one may be on a server of its own.
func (s *sleepers) nextKey() (string, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	first := s.all.Front()
	if first == nil {
		return "", false
	}
	s.all.MoveToBack(first)
	return first.Value.(*sleeper).key, true
}

// isDown checks the backend, if the breaker allows it, and tells the breaker.
func (f *guardFamily) isDown(key string) bool {
	phase, ok := f.breaker.admit()
	if !ok {
		return true
	}
	ctx := context.Background()
	down, _ := f.report(ctx, phase, f.peek(ctx, f.root, key))
	return down
}

// peek returns the error of a call that changes nothing.
func (f *guardFamily) peek(ctx context.Context, b weir.Backend, key string) error {
	ctx, cancel := context.WithTimeout(ctx, f.timeout)
	defer cancel()
	_, err := weir.Wrap(b, func(ctx context.Context, c *weir.Call) { c.Next(ctx) }).PeekContext(ctx, key, 0)
	return err
}
