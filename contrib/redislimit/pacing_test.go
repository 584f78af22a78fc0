package redislimit_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/callctx"
	"github.com/weir/weir/weirtest"
)

// A plainWrapper is one that a user might write, with only the methods of a Backend and Unwrap.
type plainWrapper struct{ weir.Backend }

func (w plainWrapper) Unwrap() weir.Backend { return w.Backend }

// requirePaced expects ten waits in a row to take nine gaps, by the server's clock.
func requirePaced(t *testing.T, gap time.Duration, claims ...weir.Claim) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var times []time.Time
	each := make([]weir.Decision, len(claims))
	for range 10 {
		_, err := weir.WaitEach(ctx, each, claims...)
		require.NoError(t, err)
		times = append(times, each[len(each)-1].Time())
	}
	for i := 1; i < len(times); i++ {
		require.GreaterOrEqual(t, times[i].Sub(times[i-1]), gap, "wait %d", i)
	}
}

func TestAUsersWrapperIsPaced(t *testing.T) {
	t.Parallel()
	l := startRedis(t).dial(t, nil, weir.LeakyBucket(20, time.Second, 20))
	requirePaced(t, 50*time.Millisecond, weir.Claim{Backend: plainWrapper{l}, Key: "k", N: 1})
}

func TestTwoLeakyClaimsWithOneKeyAreBothPaced(t *testing.T) {
	t.Parallel()
	slow := startRedis(t).dial(t, nil, weir.LeakyBucket(20, time.Second, 20))
	fast := sibling(t, slow, "fast", weir.LeakyBucket(200, time.Second, 20))
	twin := sibling(t, slow, "twin", slow.Rules()...)
	for key, other := range map[string]weir.Backend{"faster": fast, "alike": twin, "plan": planOf(t, slow, weir.LeakyBucket(20, time.Second, 30))} {
		requirePaced(t, 50*time.Millisecond, weir.Claim{Backend: other, Key: key, N: 1}, weir.Claim{Backend: slow, Key: key, N: 1})
	}
}

func TestAPacedCallChargesNothingUntilEveryLeakyBucketHasDrained(t *testing.T) {
	t.Parallel()
	clock := new(weirtest.Clock)
	slow := startRedis(t).dial(t, clock, weir.LeakyBucket(1, time.Hour, 5))
	fast := sibling(t, slow, "fast", weir.LeakyBucket(1, time.Minute, 5))
	claims := []weir.Claim{{Backend: pacing(fast), Key: "k", N: 1}, {Backend: pacing(slow), Key: "k", N: 1}}
	for _, step := range []struct{ after, retry time.Duration }{{0, 0}, {0, time.Hour}, {time.Minute, 59 * time.Minute}, {59 * time.Minute, 0}} {
		clock.Advance(step.after)
		d, err := weir.TakeAll(t.Context(), claims...)
		require.NoError(t, err)
		require.Equal(t, step.retry, d.RetryAfter)
	}
	require.Equal(t, []int64{4, 4}, remaining(t, claims))
}

func TestAPacedCallDoesNotPassTheWaitersForAPlace(t *testing.T) {
	t.Parallel()
	clock := new(weirtest.Clock)
	running := startRedis(t).dial(t, clock, weir.Concurrency(2, time.Hour))
	rate := sibling(t, running, "rate", weir.TokenBucket(1, time.Hour, 5))
	take(t, running, "k", 1)
	w := asleep(t, clock, running, 2)

	d, err := running.TakeContext(callctx.Paced(t.Context()), "k", 1)
	require.NoError(t, err)
	require.Equal(t, weir.ReasonLimited, d.Reason)
	require.Equal(t, time.Second, d.RetryAfter)
	claims := []weir.Claim{{Backend: rate, Key: "k", N: 1}, {Backend: pacing(running), Key: "k", N: 1}}
	d, err = weir.TakeAll(t.Context(), claims...)
	require.NoError(t, err)
	require.False(t, d.Allowed)
	require.Equal(t, []int64{5, 1}, remaining(t, claims))

	w.giveUp(t)
	d, err = weir.TakeAll(t.Context(), claims...)
	require.NoError(t, err)
	require.True(t, d.Allowed)

	// A waiter does not stand behind itself.
	d, err = running.WaitContext(callctx.Paced(t.Context()), "other", 1)
	require.NoError(t, err)
	require.True(t, d.Allowed)
}
