package apitest

import (
	"context"
	"flag"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/hook"
	"github.com/weir/weir/internal/mixed"
	"github.com/weir/weir/internal/testrig"
	"github.com/weir/weir/internal/tsc"
)

var firstMixedSeed = flag.Uint64("mixed.seed", 0, "the first seed of the mixed tests")

// localSubject opens limiters on the clock that wrap makes of the test's.
func localSubject(wrap func(weir.Clock) weir.Clock) mixed.Subject {
	return mixed.Subject{
		Open: func(rules []weir.Rule, clock weir.Clock) (weir.Backend, error) {
			return weir.New(weir.Config{Rules: rules, Clock: wrap(clock), MaxKeys: 2000, SweepInterval: -1})
		},
		Reserve: func(_ context.Context, b weir.Backend, key string, n int64, maxDelay time.Duration) (time.Duration, func() error, error) {
			l, ok := b.(*weir.Limiter)
			if !ok {
				return 0, nil, fmt.Errorf("the backend is a %T; want a *weir.Limiter", b)
			}
			r := l.Reserve(key, n, maxDelay)
			return r.Delay(), func() error { r.Cancel(); return nil }, nil
		},
		ReportsTurns: true,
	}
}

func sameClock(c weir.Clock) weir.Clock { return c }

type timerClock interface {
	weir.Clock
	After(time.Duration) <-chan time.Time
}

// steadyTimerClock puts a limiter on the fast path, as testrig.NewFast does, but keeps the
// timers on which its waiters sleep.
func steadyTimerClock(c weir.Clock) weir.Clock {
	timers, _ := c.(timerClock)
	return struct {
		timerClock
		hook.Steady
	}{timerClock: timers}
}

func TestMixedCallsKeepToRateAndBurstInFakeTime(t *testing.T) {
	for path, wrap := range map[string]func(weir.Clock) weir.Clock{"general": sameClock, "fast": steadyTimerClock} {
		t.Run(path, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				subject := localSubject(wrap)
				subject.Precision, subject.Rest = time.Nanosecond, synctest.Wait
				mixed.InFakeTime(t, subject, *firstMixedSeed, 2800/testrig.SeedDivisor)
			})
		})
	}
}

func TestMixedCallsKeepToRateAndBurstOnThreads(t *testing.T) {
	for name, plans := range map[string]mixed.Plans{"no plan": mixed.NoPlan, "unused plan": mixed.UnusedPlan, "changing rules": mixed.Changing} {
		t.Run(name, func(t *testing.T) {
			subject := localSubject(sameClock)
			subject.Precision = tsc.MaxLag
			mixed.OnThreads(t, subject, plans, *firstMixedSeed, 40)
		})
	}
}
