package bench

import (
	"context"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/weir/weir"
)

// These tests hold what docs/migrating.md and README.md here say of x/time/rate and of semaphores.

// requireDelays reserves n units of both, and checks the delay that each gives.
func (p *reservingPair) requireDelays(t *testing.T, n int, ours, peer time.Duration) {
	t.Helper()
	r := p.reserve(n)
	require.Equal(t, ours, r.ours.Delay(), "weir")
	require.InDelta(t, peer, r.turn.Sub(p.clock.Now()), 1, "x/time/rate")
}

// requireAdmitted makes 100 calls of one unit on both, and checks how many each admits.
func (p *reservingPair) requireAdmitted(t *testing.T, ours, peer int) {
	t.Helper()
	calls := make([]string, 100)
	require.Equal(t, ours, pass(p.ours.Allow, calls), "weir")
	require.Equal(t, peer, pass(func(string) bool { return p.peer.AllowN(p.clock.Now(), 1) }, calls), "x/time/rate")
}

func TestWhereRateMiscounts(t *testing.T) {
	t.Run("a second Cancel gives back again", func(t *testing.T) {
		p := newReservingPair(t, 1, 5)
		p.reserve(5)
		r := p.reserve(2)
		p.cancel(r)
		p.cancel(r)
		p.requireDelays(t, 5, 5*time.Second, time.Second)
	})
	t.Run("rounding loses cancelled units", func(t *testing.T) {
		p := newReservingPair(t, 3, 1)
		p.reserve(1)
		var queue []*pairedReservation
		for range 10 {
			queue = append(queue, p.reserve(1))
		}
		for _, r := range slices.Backward(queue) {
			p.cancel(r)
		}
		p.requireDelays(t, 1, time.Second/3+1, 8*time.Second/3)
	})
	t.Run("delays are rounded down", func(t *testing.T) {
		p := newReservingPair(t, 3, 1)
		p.reserve(1)
		r := p.reserve(1)
		require.Equal(t, 333_333_334*time.Nanosecond, r.ours.Delay())
		require.Equal(t, 333_333_333*time.Nanosecond, r.turn.Sub(p.clock.Now()))
		newReservingPair(t, 1e10, 1).requireAdmitted(t, 1, 10)
	})
	t.Run("an earlier time is counted twice", func(t *testing.T) {
		p := newReservingPair(t, 1, 5)
		now := p.clock.Now()
		p.reserve(4)
		p.clock.Set(now.Add(-3 * time.Second))
		p.requireAdmitted(t, 1, 1)
		p.clock.Set(now)
		p.requireAdmitted(t, 0, 3)
	})
	t.Run("a negative cost adds tokens", func(t *testing.T) {
		p := newReservingPair(t, 1, 5)
		p.reserve(5)
		require.False(t, p.ours.Take("", -3).Allowed)
		require.True(t, p.peer.AllowN(p.clock.Now(), -3))
		p.requireAdmitted(t, 0, 3)
	})
}

func TestChangingNumbersBesideRate(t *testing.T) {
	for _, c := range []struct {
		name             string
		reserved         int // at 10 a second, with a burst of 100
		perSecond, burst int
		ours, peer       time.Duration // for the next unit
	}{
		{"faster", 1000, 20, 100, 90050 * time.Millisecond, 45050 * time.Millisecond},
		{"slower", 1000, 5, 100, 90200 * time.Millisecond, 180200 * time.Millisecond},
		{"larger burst", 100, 10, 500, 0, 100 * time.Millisecond},
		{"smaller burst", 50, 10, 10, 1100 * time.Millisecond, 0},
	} {
		t.Run(c.name, func(t *testing.T) {
			p := newReservingPair(t, 10, 100)
			for range c.reserved {
				p.reserve(1)
			}
			require.NoError(t, p.ours.SetRules(weir.PerSecond(float64(c.perSecond), int64(c.burst))))
			p.peer.SetLimitAt(p.clock.Now(), rate.Limit(c.perSecond))
			p.peer.SetBurstAt(p.clock.Now(), c.burst)
			p.requireDelays(t, 1, c.ours, c.peer)
		})
	}
}

func TestWhereRateMeansSomethingElse(t *testing.T) {
	t.Run("zero and infinite rates", func(t *testing.T) {
		require.Error(t, weir.PerSecond(1, 0).Validate())
		require.Zero(t, weir.PerSecond(0, 2).Capacity())
		require.EqualValues(t, weir.Unlimited, weir.PerSecond(float64(rate.Every(0)), 0).Capacity())
		require.True(t, rate.NewLimiter(rate.Inf, 0).AllowN(time.Now(), 1000))
		require.True(t, new(rate.Limiter).AllowN(time.Now(), 0))
		zero := rate.NewLimiter(0, 2)
		require.Equal(t, []bool{true, true, false}, []bool{zero.Allow(), zero.Allow(), zero.Allow()})
	})
	t.Run("Delay does not count down", func(t *testing.T) {
		p := newReservingPair(t, 1, 5)
		p.reserve(5)
		r := p.reserve(5)
		p.clock.Advance(2 * time.Second)
		require.Equal(t, 5*time.Second, r.ours.Delay())
		require.Equal(t, 3*time.Second, r.peer.DelayFrom(p.clock.Now()))
	})
	t.Run("Cancel cannot be backdated", func(t *testing.T) {
		p := newReservingPair(t, 1, 5)
		then, r := p.clock.Now(), p.reserve(5)
		p.clock.Advance(time.Microsecond)
		r.ours.Cancel()
		r.peer.CancelAt(then)
		p.requireAdmitted(t, 0, 5)
	})
	t.Run("Remaining is not negative", func(t *testing.T) {
		p := newReservingPair(t, 1, 5)
		p.reserve(5)
		p.reserve(3)
		require.Zero(t, p.ours.Peek("", 0).Remaining)
		require.InDelta(t, -3, p.peer.TokensAt(p.clock.Now()), 1e-9)
	})
	t.Run("a deadline that cannot be met", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			p := newReservingPair(t, 1, 5)
			p.clock.Set(time.Now())
			p.reserve(5)
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			require.ErrorIs(t, p.ours.Wait(ctx, "", 5), context.DeadlineExceeded)
			err := p.peer.WaitN(ctx, 5)
			require.Error(t, err)
			require.NotErrorIs(t, err, context.DeadlineExceeded)
		})
	})
}

func TestMigratingFromSometimes(t *testing.T) {
	inStep(t, weir.TokenBucket(1, 3*time.Second, 1), time.Second, func(t *testing.T, l *weir.Limiter) func() bool {
		old := rate.Sometimes{Interval: 3 * time.Second}
		return func() (ran bool) {
			old.Do(func() { ran = true })
			require.Equal(t, ran, l.Allow(""))
			return ran
		}
	})
}

func TestMigratingFromSemaphore(t *testing.T) {
	inStep(t, weir.Concurrency(20, time.Hour), time.Second, func(t *testing.T, l *weir.Limiter) func() bool {
		old, rng := semaphore.NewWeighted(20), rand.New(rand.NewPCG(2, 2))
		var releases []func()
		return func() bool {
			if len(releases) > 0 && rng.IntN(2) == 0 {
				i := rng.IntN(len(releases))
				releases[i]()
				releases = slices.Delete(releases, i, i+1)
			}
			n := 1 + rng.Int64N(5)
			d := l.Take("k", n)
			require.Equal(t, old.TryAcquire(n), d.Allowed)
			if d.Allowed {
				releases = append(releases, func() {
					old.Release(n)
					l.Settle("k", d, -n)
				})
			}
			return d.Allowed
		}
	})
}

func TestTakePassesWaitersUnlikeASemaphore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, old := openWeir(t, weir.Config{Rules: []weir.Rule{weir.Concurrency(3, time.Hour)}}), semaphore.NewWeighted(3)
		require.True(t, l.Take("k", 2).Allowed && old.TryAcquire(2))
		go func() { _ = l.Wait(t.Context(), "k", 3) }()
		go func() { _ = old.Acquire(t.Context(), 3) }()
		synctest.Wait()
		require.True(t, l.Take("k", 1).Allowed)
		require.False(t, old.TryAcquire(1))
	})
}
