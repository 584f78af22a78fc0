package redislimit

import (
	"context"
	"sync/atomic"
	"time"
)

// surveyPatience is how long after a question is put calls may still hold back for its answer.
const surveyPatience = time.Second

// A survey keeps the latest answer to a question about the servers. Only calls prompt the
// question, so an idle limiter sends nothing. Whoever claims a finding that is due must publish
// the next, and nobody else does.
type survey[T comparable] struct {
	latest atomic.Pointer[finding[T]]
}

// A finding is one answer of a survey.
type finding[T comparable] struct {
	answer   T
	state    atomic.Uint32
	replaced chan struct{} // closed once there is a later finding
	overdue  chan struct{} // closed surveyPatience after it was claimed
}

// The states of a finding, in the order in which it has them.
const (
	fresh = iota
	due
	claimed
)

// forever is the life of a finding that never falls due.
const forever time.Duration = -1

// publish replaces the latest finding with one that falls due after life.
func (s *survey[T]) publish(answer T, life time.Duration) {
	f := &finding[T]{answer: answer, replaced: make(chan struct{}), overdue: make(chan struct{})}
	if life == 0 {
		f.outdate()
	} else if life != forever {
		time.AfterFunc(life, f.outdate)
	}
	if old := s.latest.Swap(f); old != nil {
		close(old.replaced)
	}
}

func (f *finding[T]) outdate() { f.state.CompareAndSwap(fresh, due) }

func (f *finding[T]) isFresh() bool { return f.state.Load() == fresh }

// claim reports whether the caller must put the question again.
func (f *finding[T]) claim() bool {
	if f.state.Load() != due || !f.state.CompareAndSwap(due, claimed) {
		return false
	}
	time.AfterFunc(surveyPatience, func() { close(f.overdue) })
	return true
}

// awaitBriefly returns once a claimed finding is replaced or overdue, or ctx ends.
func (f *finding[T]) awaitBriefly(ctx context.Context) {
	select {
	case <-f.replaced:
	case <-f.overdue:
	case <-ctx.Done():
	}
}
