package apitest

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

func TestWaitAllOnTwoLeakyBucketsAsksEachAFewTimes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int64
		counted := func(rules string) weir.Claim {
			return claimOn(weir.Wrap(claimLimiter(t, rules, nil), func(ctx context.Context, c *weir.Call) {
				calls.Add(1)
				c.Next(ctx)
			}), 1)
		}
		claims := []weir.Claim{counted("200/s leaky"), counted("199/s leaky")}
		testrig.AllAtOnce(100, func(int) {
			_, err := weir.WaitAll(t.Context(), claims...)
			assert.NoError(t, err)
		})
		require.LessOrEqual(t, calls.Load(), int64(500))
	})
}

func TestWaitAllThatHasWaitedIsNotRefusedForAFullQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		claims := []weir.Claim{claimOn(claimLimiter(t, "10/s leaky burst 5", nil), 1), claimOn(claimLimiter(t, "1/s", nil), 1)}
		testrig.AllAtOnce(20, func(i int) {
			time.Sleep(time.Duration(i) * 150 * time.Millisecond)
			_, err := weir.WaitAll(t.Context(), claims...)
			assert.NoError(t, err)
		})
	})
}

func TestWaitAllSleepsWhileTheTableHasRoomForOnlyOneOfItsKeys(t *testing.T) {
	inLobbyWith(t, weir.Config{Rules: rulesOf(t, "1/s leaky"), MaxKeys: 1, WhenFull: weir.DenyNewKeys}, func(t *testing.T, b *lobby) {
		_, err := weir.WaitAll(endingIn(t, 5*time.Second), weir.Claim{Backend: b.Limiter, Key: "a", N: 1}, weir.Claim{Backend: b.Limiter, Key: "b", N: 1})
		require.Equal(t, weir.ReasonFull, waitDenial(t, err, context.DeadlineExceeded).Reason)
	})
}

func TestWaitAllOnAPlaceAndALeakyBucketAsksEachAFewTimes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var attempts atomic.Int64
		places := weir.Wrap(claimLimiter(t, "2/1h concurrent", nil), func(ctx context.Context, c *weir.Call) {
			if c.Op != weir.OpSettle {
				attempts.Add(1)
			}
			c.Next(ctx)
		})
		claims := []weir.Claim{claimOn(places, 1), claimOn(claimLimiter(t, "1000/s leaky", nil), 1)}
		left := make([]time.Time, 300)
		testrig.AllAtOnce(len(left), func(i int) {
			ticket, err := weir.Await(t.Context(), claims...)
			left[i] = time.Now()
			time.Sleep(time.Duration(i*7919%5000) * time.Microsecond)
			assert.NoError(t, errors.Join(err, ticket.Release()))
		})
		slices.SortFunc(left, time.Time.Compare)
		for i := range left[1:] {
			require.GreaterOrEqual(t, left[i+1].Sub(left[i]), time.Millisecond)
		}
		require.LessOrEqual(t, attempts.Load(), int64(4*len(left)))
	})
}
