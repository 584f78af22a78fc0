package apitest

import (
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

// Each window's end is found with package time alone, and must be reached exactly.
func TestCalendarRulesResetAtLocalMidnight(t *testing.T) {
	paris, err := time.LoadLocation("Europe/Paris")
	require.NoError(t, err)
	steps := map[weir.CalendarUnit][2]int{weir.Day: {0, 1}, weir.Week: {0, 7}, weir.Month: {1, 0}}
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		for unit, step := range steps {
			// The bucket beside it must keep its level through every new base.
			r := p.Rules(t, weir.Calendar(3, unit, paris), weir.TokenBucket(1000, 1000*24*time.Hour, 1500))
			large := r.Limiter
			start := time.Date(2027, time.November, 1, 0, 0, 0, 0, paris) // a Monday
			lengths, spent := map[time.Duration]bool{}, int64(0)
			for edge := start; edge.Year() < 2029; {
				end := edge.AddDate(0, step[0], step[1])
				lengths[end.Sub(edge)] = true
				if len(lengths) == 2 && large == r.Limiter {
					large = planOf(t, r.Limiter, weir.Calendar(4, unit, paris), r.Rules()[1])
				}
				r.Clock.Set(edge)
				first := r.Take("k", 1)
				require.Equal(t, end.Sub(edge), first.ResetAfter, edge)
				spent += 1 + testrig.Drain(r.Limiter, "k")

				r.Clock.Set(end.Add(-1))
				r.Sweep()
				require.Equal(t, time.Nanosecond, r.Take("k", 1).RetryAfter, end)
				require.EqualValues(t, 3, unitsUsed(large, "k"))
				r.Clock.Set(end)
				require.Zero(t, unitsUsed(large, "k"), end)
				edge = end
			}
			require.GreaterOrEqual(t, len(lengths), 3, "windows of several lengths")
			if days := int64(r.Clock.Now().Sub(start) / (24 * time.Hour)); unit == weir.Day {
				require.InDelta(t, spent-days, 1500-r.Usage("k")[1].Remaining, 1)
			}
		}
	})
}

func TestCalendarRefundGoesOnlyToItsOwnWindow(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Rules(t, weir.Calendar(5, weir.Day, nil))
		r.Clock.Set(time.Date(2030, time.May, 5, 12, 0, 0, 0, time.UTC))
		taken := r.Take("k", 3)
		require.NoError(t, r.SetRules(weir.Calendar(9, weir.Day, nil)))
		r.Settle("k", taken, -1)
		require.EqualValues(t, 2, unitsUsed(r.Limiter, "k"))
		r.Clock.Advance(12 * time.Hour)
		r.Take("k", 4)
		r.Settle("k", taken, -1)
		require.EqualValues(t, 4, unitsUsed(r.Limiter, "k"))
	})
}

// withWallMoved forges what time.Now returns once the wall clock has moved by whole
// seconds and the monotonic one has not.
func withWallMoved(t time.Time, by time.Duration) time.Time {
	const secondsShift = 30 // in the first word of a time.Time
	*(*uint64)(unsafe.Pointer(&t)) += uint64(by/time.Second) << secondsShift
	return t
}

func TestCalendarRulesFollowTheWallClock(t *testing.T) {
	const day = 24 * time.Hour
	now := time.Now()
	now = now.Add(day + day/2 - time.Duration(now.UnixNano())%day) // a noon, with a monotonic reading
	l, err := weir.New(weir.Config{
		Rules: []weir.Rule{weir.Calendar(2, weir.Day, nil), weir.TokenBucket(1, 100*day, 10)},
		Clock: funcClock(func() time.Time { return now }), SweepInterval: time.Hour,
	})
	require.NoError(t, err)
	defer l.Close()
	taken := l.Take("k", 2)
	require.Equal(t, 12*time.Hour, taken.ResetAfter)

	now = withWallMoved(now, 8*time.Hour)
	require.Equal(t, 4*time.Hour, l.Take("k", 1).RetryAfter, "after a suspend")

	now = withWallMoved(now.Add(time.Second), 5*time.Hour)
	require.EqualValues(t, 2, testrig.Drain(l, "k"), "after a suspend through midnight")
	require.EqualValues(t, 6, l.Usage("k")[1].Remaining, "the bucket has not refilled")
	l.Settle("k", taken, -1)
	require.Equal(t, 23*time.Hour-time.Second, l.Take("k", 1).RetryAfter, "yesterday's refund frees nothing")

	now = withWallMoved(now, -day)
	require.Equal(t, day+23*time.Hour-time.Second, l.Take("k", 1).RetryAfter, "a step back creates no capacity")
	now = now.Add(day + 23*time.Hour - time.Second - 1)
	require.False(t, l.Allow("k"))
	now = now.Add(1)
	require.True(t, l.Allow("k"))
}

func TestStepBackNoticedAfterTheOldEdgeCreatesNoCapacity(t *testing.T) {
	const day = 24 * time.Hour
	now := time.Now()
	now = now.Add(2*day - time.Second - time.Duration(now.UnixNano())%day) // a second before midnight
	l, err := weir.New(weir.Config{
		Rules: []weir.Rule{weir.Calendar(2, weir.Day, nil)},
		Clock: funcClock(func() time.Time { return now }), SweepInterval: time.Hour,
	})
	require.NoError(t, err)
	defer l.Close()
	require.True(t, l.Take("k", 2).Allowed)

	now = withWallMoved(now.Add(2*time.Second), -time.Hour)
	l.Sweep()
	require.Equal(t, time.Hour-time.Second, l.Take("k", 1).RetryAfter)
	now = now.Add(time.Hour - time.Second)
	l.Sweep()
	require.Zero(t, l.Len())
}

// A dozingClock never rings, and tells when an alarm is set.
type dozingClock struct {
	now    atomic.Pointer[time.Time]
	asleep chan struct{}
}

func (c *dozingClock) Now() time.Time { return *c.now.Load() }

func (c *dozingClock) After(time.Duration) <-chan time.Time {
	c.asleep <- struct{}{}
	return nil
}

func TestWaitEndsAfterASuspendThroughMidnight(t *testing.T) {
	before := time.Now()
	after := withWallMoved(before, 24*time.Hour)
	clock := &dozingClock{asleep: make(chan struct{}, 8)}
	clock.now.Store(&before)
	l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.Calendar(1, weir.Day, nil)}, Clock: clock, SweepInterval: time.Hour})
	require.NoError(t, err)
	defer l.Close()
	require.True(t, l.Allow("k"))
	done := make(chan error, 1)
	go func() { done <- l.Wait(t.Context(), "k", 1) }()
	<-clock.asleep

	clock.now.Store(&after)
	l.Sweep()
	select {
	case err := <-done:
		require.NoError(t, err)
	case <-time.After(10 * time.Second):
		t.Fatal("the waiter slept on")
	}
}
