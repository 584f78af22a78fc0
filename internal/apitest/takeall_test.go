package apitest

import (
	"context"
	"encoding/json"
	"errors"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
	"github.com/weir/weir/weirtest"
)

// A distant backend hides a Limiter, honours contexts and records its calls.
type distant struct {
	weir.Backend
	calls []string
	fault func() error // if set, runs before each take
}

func (b *distant) TakeContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	b.calls = append(b.calls, "take")
	if b.fault != nil {
		if err := b.fault(); err != nil {
			return weir.Decision{}, err
		}
	}
	return b.Backend.TakeContext(ctx, key, n)
}

func (b *distant) SettleContext(ctx context.Context, key string, taken weir.Decision, delta int64) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	b.calls = append(b.calls, "settle")
	return b.Backend.SettleContext(ctx, key, taken, delta)
}

type distantPeeker struct {
	*distant
	weir.Peeker
}

type unwrapping struct{ weir.Backend }

func (b unwrapping) Unwrap() weir.Backend { return b.Backend }

type incomparable struct {
	weir.Backend
	_ []int
}

func claimLimiter(t *testing.T, rules string, clock weir.Clock) *weir.Limiter {
	t.Helper()
	l, err := weir.New(weir.Config{Rules: rulesOf(t, rules), Clock: clock, SweepInterval: -1})
	require.NoError(t, err)
	return l
}

func claimOn(b weir.Backend, n int64) weir.Claim { return weir.Claim{Backend: b, Key: "k", N: n} }

func takeClaims(t *testing.T, claims ...weir.Claim) weir.Decision {
	t.Helper()
	d, err := weir.TakeAll(t.Context(), claims...)
	require.NoError(t, err)
	return d
}

func leftIn(limiters ...*weir.Limiter) (left []int64) {
	for _, l := range limiters {
		left = append(left, l.Peek("k", 0).Remaining)
	}
	return left
}

// forEachReach runs test with limiters that are local, distant and both.
func forEachReach(t *testing.T, test func(t *testing.T, reach func(*weir.Limiter) weir.Backend)) {
	for name, far := range map[string]func(i int) bool{
		"local":   func(int) bool { return false },
		"distant": func(int) bool { return true },
		"mixed":   func(i int) bool { return i%2 == 1 },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				i := 0
				test(t, func(l *weir.Limiter) weir.Backend {
					if i++; far(i) {
						return &distant{Backend: l}
					}
					return l
				})
			})
		})
	}
}

func TestTakeAllIsAllOrNothing(t *testing.T) {
	forEachReach(t, func(t *testing.T, reach func(*weir.Limiter) weir.Backend) {
		x, y, z := claimLimiter(t, "x=9/s log", nil), claimLimiter(t, "y=4/s", nil), claimLimiter(t, "z=5/min fixed", nil)
		claims := []weir.Claim{claimOn(reach(x), 2), claimOn(reach(y), 2), claimOn(reach(z), 2)}
		for _, left := range []int64{2, 0} {
			d := takeClaims(t, claims...)
			require.True(t, d.Allowed)
			require.EqualValues(t, 1, d.Claim)
			require.Equal(t, left, d.Remaining)
		}
		each := make([]weir.Decision, 4)
		d, err := weir.TakeEach(t.Context(), each, claims...)
		require.NoError(t, err)
		require.Equal(t, "z", d.Rule, "the longest wait")
		require.Equal(t, time.Minute, d.RetryAfter)
		require.True(t, each[0].Allowed)
		require.Equal(t, 500*time.Millisecond, each[1].RetryAfter)
		require.Equal(t, []weir.Decision{d, {}}, each[2:])
		require.Equal(t, []int64{5, 0, 1}, leftIn(x, y, z))
	})
}

func TestTakeAllSumsDuplicates(t *testing.T) {
	forEachReach(t, func(t *testing.T, reach func(*weir.Limiter) weir.Backend) {
		l := claimLimiter(t, "5/s", nil)
		b := reach(l)
		for _, costs := range [][3]int64{{3, 3, 0}, {2, -1, 1}, {-1, 1, 1}, {math.MaxInt64, math.MaxInt64, 3}, {math.MinInt64, math.MinInt64, 1}} {
			d := takeClaims(t, claimOn(b, costs[0]), claimOn(b, costs[1]), claimOn(b, costs[2]))
			require.Equal(t, weir.ReasonImpossible, d.Reason, costs)
			require.Equal(t, []int64{5}, leftIn(l))
		}
		require.EqualValues(t, 2, takeClaims(t, claimOn(b, 1), weir.Claim{Backend: b, Key: "other", N: 1}, claimOn(b, 2)).Remaining)
		require.Equal(t, 400*time.Millisecond, takeClaims(t, claimOn(b, 2), claimOn(b, 2)).RetryAfter)
		require.Equal(t, []int64{2}, leftIn(l))
	})
}

func TestTakeAllTiesGoToTheFirst(t *testing.T) {
	forEachReach(t, func(t *testing.T, reach func(*weir.Limiter) weir.Backend) {
		claims := []weir.Claim{claimOn(reach(claimLimiter(t, "x=2/s", nil)), 1), claimOn(reach(claimLimiter(t, "y=2/s", nil)), 1)}
		for _, allowed := range []bool{true, true, false} {
			d := takeClaims(t, claims...)
			require.Equal(t, allowed, d.Allowed)
			require.Equal(t, "x", d.Rule)
			require.Zero(t, d.Claim)
		}
	})
}

func TestClaimsAreValidated(t *testing.T) {
	for _, call := range []func(context.Context, ...weir.Claim) (weir.Decision, error){weir.TakeAll, weir.WaitAll} {
		l := claimLimiter(t, "100/day token", new(weirtest.Clock))
		many := slices.Repeat([]weir.Claim{claimOn(l, 1)}, 65)
		for want, claims := range map[string][]weir.Claim{
			"65 claims":           many,
			"claims[0] has a nil": {claimOn(nil, 1)},
			"claims[1] has a nil": {claimOn(l, 1), claimOn((*weir.Limiter)(nil), 1)},
		} {
			d, err := call(t.Context(), claims...)
			require.ErrorContains(t, err, want)
			require.False(t, d.Allowed)
		}
		for _, n := range []int{0, 64} {
			d, err := call(t.Context(), many[:n]...)
			require.NoError(t, err)
			require.True(t, d.Allowed)
		}
		require.Equal(t, []int64{36}, leftIn(l))
	}
}

func TestTakeAllWithIncomparableBackends(t *testing.T) {
	l := claimLimiter(t, "5/day token", new(weirtest.Clock))
	for _, b := range []weir.Backend{incomparable{Backend: l}, unwrapping{incomparable{Backend: l}}} {
		l.Reset("k")
		require.False(t, takeClaims(t, claimOn(b, 3), claimOn(b, 3)).Allowed)
		require.True(t, takeClaims(t, claimOn(unwrapping{l}, 1), claimOn(b, 2), claimOn(b, 2)).Allowed)
		require.Equal(t, []int64{0}, leftIn(l))
	}
}

func TestTakeAllPeeksAfterADenial(t *testing.T) {
	clock := new(weirtest.Clock)
	spent, l := claimLimiter(t, "1/s", clock), claimLimiter(t, "5/s", clock)
	require.True(t, spent.Allow("k"))
	plain, peeker := &distant{Backend: l}, &distant{Backend: l}
	broken := &distant{Backend: l, fault: func() error { return errors.New("down") }}
	d := takeClaims(t, claimOn(plain, 1), claimOn(distantPeeker{peeker, l}, 1), claimOn(broken, 1), claimOn(spent, 1))
	require.Equal(t, time.Second, d.RetryAfter, "the denial stands without the broken backend")
	require.Equal(t, []string{"take"}, plain.calls, "which is of a cost of 0")
	require.Empty(t, peeker.calls)
	require.Equal(t, []int64{5}, leftIn(l))
}

func TestTakeAllUndoesAfterItsContextEnds(t *testing.T) {
	clock := new(weirtest.Clock)
	x, y := claimLimiter(t, "5/s", clock), claimLimiter(t, "5/s log", clock)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	first, second := &distant{Backend: y}, &distant{Backend: y, fault: func() error { cancel(); return ctx.Err() }}
	d, err := weir.TakeAll(ctx, claimOn(x, 1), claimOn(first, 2), claimOn(second, 1))
	require.ErrorIs(t, err, context.Canceled)
	require.False(t, d.Allowed)
	require.Equal(t, []string{"take", "settle"}, first.calls)
	require.Equal(t, []int64{5, 5}, leftIn(x, y))
}

func TestTakeAllUndoesWhenOvertaken(t *testing.T) {
	clock := new(weirtest.Clock)
	x, y, z := claimLimiter(t, "5/s,5/s log", clock), claimLimiter(t, "1/s", clock), claimLimiter(t, "5/s fixed", clock)
	slow := &distant{Backend: z, fault: func() error { y.Allow("k"); return nil }}
	d := takeClaims(t, claimOn(x, 2), claimOn(y, 1), claimOn(slow, 2))
	require.False(t, d.Allowed)
	require.EqualValues(t, 1, d.Claim)
	require.Equal(t, []int64{5, 0, 5}, leftIn(x, y, z))
}

func TestTakeEachWithOneClaim(t *testing.T) {
	each := make([]weir.Decision, 1)
	d, err := weir.TakeEach(t.Context(), each, claimOn(claimLimiter(t, "5/day token", nil), 2))
	require.NoError(t, err)
	require.EqualValues(t, 3, d.Remaining)
	require.Equal(t, d, each[0])
}

func TestTakeAllUnderContention(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		x, y := claimLimiter(t, "900/s", nil), claimLimiter(t, "500/s fixed", nil)
		var passed atomic.Int64
		var group sync.WaitGroup
		for range 8 {
			group.Go(func() {
				for range 200 {
					if d, _ := weir.TakeAll(t.Context(), claimOn(x, 1), claimOn(y, 1)); d.Allowed {
						passed.Add(1)
					}
				}
			})
		}
		group.Wait()
		require.EqualValues(t, 500, passed.Load())
		require.Equal(t, []int64{400, 0}, leftIn(x, y))
	})
}

// Each claim is charged at its own instant of the built-in clock.
func TestJointDecisionSettlesAnyClaim(t *testing.T) {
	limiters := []*weir.Limiter{claimLimiter(t, "9/day log", nil), claimLimiter(t, "5/day log", nil), claimLimiter(t, "7/day log", nil)}
	for range 200 {
		d := takeClaims(t, claimOn(limiters[0], 2), claimOn(limiters[1], 2), claimOn(limiters[2], 2))
		require.Equal(t, []int64{7, 3, 5}, leftIn(limiters...))
		for _, l := range limiters {
			l.Settle("k", d, -2)
		}
		require.Equal(t, []int64{9, 5, 7}, leftIn(limiters...))
	}
}

func TestWaitAll(t *testing.T) {
	forEachReach(t, func(t *testing.T, reach func(*weir.Limiter) weir.Backend) {
		x, y := claimLimiter(t, "x=2/s", nil), claimLimiter(t, "y=4/min fixed", nil)
		claims := []weir.Claim{claimOn(reach(x), 2), claimOn(reach(y), 2)}
		start, each := time.Now(), make([]weir.Decision, 2)
		for _, want := range []time.Duration{0, time.Second, time.Minute} {
			d, err := weir.WaitEach(t.Context(), each, claims...)
			require.NoError(t, err)
			require.Equal(t, want, time.Since(start))
			require.Zero(t, d.Level)
			d.Level = 2
			require.Equal(t, d, each[0])
			require.Equal(t, "y", each[1].Rule)
		}

		_, err := weir.WaitAll(endingIn(t, time.Second-1), claims...)
		require.Equal(t, time.Second, waitDenial(t, err, context.DeadlineExceeded).RetryAfter)
		_, err = weir.WaitAll(t.Context(), claims[0], claims[1], claims[0])
		require.Equal(t, "x", waitDenial(t, err, weir.ErrImpossible).Rule)
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(500*time.Millisecond, cancel)
		_, err = weir.WaitAll(ctx, claims...)
		require.Equal(t, "x", waitDenial(t, err, context.Canceled).Rule)
		_, err = weir.WaitAll(ctx, claims[1])
		waitDenial(t, err, context.Canceled)
		require.Equal(t, 60500*time.Millisecond, time.Since(start))
		require.Equal(t, []int64{1, 2}, leftIn(x, y))

		down := errors.New("down")
		_, err = weir.WaitAll(t.Context(), claims[1], claimOn(&distant{fault: func() error { return down }}, 1))
		require.ErrorIs(t, err, down)
		require.Equal(t, []int64{1, 2}, leftIn(x, y))
	})
}

func TestWaitAllQueuesALoneClaim(t *testing.T) {
	inLobby(t, "1/s leaky burst 9", func(t *testing.T, b *lobby) {
		b.join(1, 1)
		each := make([]weir.Decision, 1)
		d, err := weir.WaitEach(t.Context(), each, claimOn(b.Limiter, 1))
		require.NoError(t, err)
		require.Equal(t, d, each[0])
		require.Equal(t, 2*time.Second, time.Since(b.start))
	})
}

func TestWaitAllFindsTheClock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		clock, start := new(weirtest.Clock), time.Now()
		x, y := claimLimiter(t, "9/s", clock), claimLimiter(t, "1/hour", clock)
		require.True(t, y.Allow("k"))
		done := make(chan error, 1)
		go func() {
			_, err := weir.WaitAll(t.Context(), claimOn(x, 1), claimOn(unwrapping{y}, 1))
			done <- err
		}()
		require.NoError(t, clock.WaitForSleepers(t.Context(), 1))
		clock.Advance(time.Hour - 1)
		synctest.Wait()
		require.Empty(t, done)
		clock.Advance(1)
		require.NoError(t, <-done)
		require.Zero(t, time.Since(start))
	})
}

// refusingOnce answers its first call itself, without saying when.
type refusingOnce struct {
	unwrapping
	asked bool
}

func (b *refusingOnce) TakeContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	if !b.asked {
		b.asked = true
		return weir.Decision{Reason: weir.ReasonLimited, RetryAfter: time.Second}, nil
	}
	return b.Backend.TakeContext(ctx, key, n)
}

func TestWaitAllSleepsOutAWrappersDenial(t *testing.T) {
	inLobby(t, "1/s", func(t *testing.T, b *lobby) {
		_, err := weir.WaitAll(t.Context(), claimOn(&refusingOnce{unwrapping: unwrapping{b.Limiter}}, 1))
		require.NoError(t, err)
		require.Equal(t, time.Second, time.Since(b.start))
	})
}

func TestDecisionSettlesEveryClaimAfterJSON(t *testing.T) {
	a, b := testrig.Path(weir.New).Rules(t, weir.SlidingLog(5, time.Hour)), testrig.Path(weir.New).Rules(t, weir.SlidingLog(5, time.Hour))
	b.At(time.Microsecond)
	taken, err := weir.TakeAll(t.Context(), weir.Claim{Backend: a.Limiter, Key: "k", N: 2}, weir.Claim{Backend: b.Limiter, Key: "k", N: 2})
	require.NoError(t, err)
	stored, err := json.Marshal(taken)
	require.NoError(t, err)
	var loaded weir.Decision
	require.NoError(t, json.Unmarshal(stored, &loaded))
	for _, r := range []*testrig.Rig{a, b} {
		r.Settle("k", loaded, -1)
		testrig.RequireCharged(t, r.Limiter, "k", 1)
	}
}
