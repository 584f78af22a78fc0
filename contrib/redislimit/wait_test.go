package redislimit_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/weirtest"
)

// A waiter is a call of WaitContext on the key "k".
type waiter struct {
	cancel func()
	done   chan struct{}
	d      weir.Decision
	err    error
}

func startWaiting(t *testing.T, l weir.Waiter, n int64) *waiter {
	ctx, cancel := context.WithCancel(t.Context())
	w := &waiter{cancel: cancel, done: make(chan struct{})}
	go func() {
		defer close(w.done)
		w.d, w.err = l.WaitContext(ctx, "k", n)
	}()
	return w
}

// asleep returns a waiter once it is asleep on the clock.
func asleep(t *testing.T, clock *weirtest.Clock, l weir.Waiter, n int64) *waiter {
	t.Helper()
	sleepers := clock.Sleepers()
	w := startWaiting(t, l, n)
	require.NoError(t, clock.WaitForSleepers(t.Context(), sleepers+1))
	return w
}

// passesAfter checks that w sleeps for d more, and no less.
func (w *waiter) passesAfter(t *testing.T, clock *weirtest.Clock, d time.Duration) {
	t.Helper()
	sleepers := clock.Sleepers()
	clock.Advance(d - 1)
	require.Equal(t, sleepers, clock.Sleepers())
	clock.Advance(1)
	<-w.done
	require.NoError(t, w.err)
	require.True(t, w.d.Allowed)
}

func TestWaitersOfTwoNodesArePacedInOrder(t *testing.T) {
	t.Parallel()
	s, clock, rule := startRedis(t), new(weirtest.Clock), weir.LeakyBucket(5, time.Minute, 5)
	nodes := []weir.Waiter{s.dial(t, clock, rule), s.dial(t, clock, rule)}
	_, err := nodes[0].WaitContext(t.Context(), "k", 1)
	require.NoError(t, err)
	var waiters []*waiter
	for i := range 5 {
		waiters = append(waiters, asleep(t, clock, nodes[i%2], 1))
	}
	_, err = nodes[1].WaitContext(t.Context(), "k", 1)
	require.ErrorIs(t, err, weir.ErrQueueFull)
	for _, w := range waiters {
		w.passesAfter(t, clock, 12*time.Second)
	}
}

func TestLargeWaiterIsNotStarved(t *testing.T) {
	t.Parallel()
	clock := new(weirtest.Clock)
	l := startRedis(t).dial(t, clock, weir.TokenBucket(20, time.Minute, 10))
	take(t, l, "k", 10)
	large, small, last := asleep(t, clock, l, 8), asleep(t, clock, l, 1), asleep(t, clock, l, 1)
	last.cancel()
	<-last.done
	require.ErrorIs(t, last.err, context.Canceled)
	require.Equal(t, 30*time.Second, take(t, l, "k", 1).RetryAfter, "the last has given its unit back")

	ctx, cancel := context.WithTimeout(t.Context(), 29*time.Second)
	defer cancel()
	d, err := l.WaitContext(ctx, "k", 1)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.NoError(t, ctx.Err(), "it fails at once")
	require.Equal(t, 30*time.Second, d.RetryAfter)
	_, err = l.WaitContext(ctx, "k", 11)
	require.ErrorIs(t, err, weir.ErrImpossible)

	large.passesAfter(t, clock, 24*time.Second)
	small.passesAfter(t, clock, 3*time.Second)
}

func TestWaiterRespectsALaterBlockAndWindow(t *testing.T) {
	t.Parallel()
	clock := new(weirtest.Clock)
	l := startRedis(t).dial(t, clock, weir.TokenBucket(1, time.Minute, 1), weir.FixedWindow(2, time.Hour))
	take(t, l, "k", 1)
	first, second := asleep(t, clock, l, 1), asleep(t, clock, l, 1)
	first.passesAfter(t, clock, time.Minute)
	clock.Advance(time.Minute)
	require.NoError(t, clock.WaitForSleepers(t.Context(), 1))
	second.passesAfter(t, clock, 58*time.Minute)

	third := asleep(t, clock, l, 1)
	require.NoError(t, l.BlockContext(t.Context(), "k", 10*time.Minute))
	clock.Advance(time.Minute)
	require.NoError(t, clock.WaitForSleepers(t.Context(), 1))
	third.passesAfter(t, clock, 9*time.Minute)
}

func TestReleaseWakesAWaiter(t *testing.T) {
	t.Parallel()
	s, clock, rule := startRedis(t), new(weirtest.Clock), weir.Concurrency(1, time.Hour)
	here, there := s.dial(t, clock, rule), s.dial(t, clock, rule)
	taken := take(t, here, "k", 1)
	first := asleep(t, clock, here, 1)

	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	d, err := here.WaitContext(ctx, "k", 1)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.Error(t, ctx.Err(), "it waits out its deadline")
	require.Equal(t, weir.ReasonLimited, d.Reason)

	require.NoError(t, here.SettleContext(t.Context(), "k", taken, -1))
	<-first.done // with no time passing
	require.True(t, first.d.Allowed)

	second := asleep(t, clock, there, 1)
	require.NoError(t, here.SettleContext(t.Context(), "k", first.d, -1))
	second.passesAfter(t, clock, 50*time.Millisecond)
}
