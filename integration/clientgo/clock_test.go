package clientgo

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"k8s.io/client-go/util/flowcontrol"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/weir/weir"
)

// sleepOnly hides every method that a flowcontrol.Clock need not have, After among them.
type sleepOnly struct{ flowcontrol.Clock }

func newLimiter(t *testing.T, clock weir.Clock) *weir.Limiter {
	limiter, err := weir.New(weir.Config{Rules: []weir.Rule{weir.PerSecond(10, 100)}, Clock: clock, SweepInterval: -1})
	require.NoError(t, err)
	return limiter
}

// A FakeClock's Sleep advances it. The bubble's time stands for real time here, so a
// Wait that slept on the wrong clock would run into its deadline.
func TestWaitOnAClockThatCanOnlySleep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		ourClock, theirClock := clocktesting.NewFakeClock(start), clocktesting.NewFakeClock(start)
		ours := newLimiter(t, sleepOnly{ourClock})
		theirs := flowcontrol.NewTokenBucketRateLimiterWithClock(10, 100, sleepOnly{theirClock})
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		for call := range 1000 {
			require.NoError(t, ours.Wait(ctx, "", 1), "call %d", call)
			theirs.Accept()
			require.WithinDuration(t, theirClock.Now(), ourClock.Now(), time.Microsecond, "call %d", call)
		}
		require.Equal(t, 90*time.Second, ourClock.Since(start))
		require.Zero(t, time.Since(start))
	})
}

// A FakeClock has After too, so Wait does not advance it as flowcontrol's Accept does.
func TestWaitOnAWholeFakeClockNeedsAStep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		clock := clocktesting.NewFakeClock(time.Now())
		limiter := newLimiter(t, clock)
		require.True(t, limiter.Take("", 100).Allowed)
		done := make(chan error, 1)
		go func() { done <- limiter.Wait(t.Context(), "", 1) }()
		for _, step := range []time.Duration{100*time.Millisecond - 1, 1} {
			synctest.Wait()
			require.Empty(t, done)
			clock.Step(step)
		}
		require.NoError(t, <-done)
	})
}
