package redislimit_test

import (
	"context"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
)

func reserve(t *testing.T, l *redislimit.Limiter, key string, n int64) *redislimit.Reservation {
	t.Helper()
	r, err := l.ReserveContext(t.Context(), key, n, weir.Never)
	require.NoError(t, err)
	require.True(t, r.OK())
	return r
}

// reserve expects a reservation with that delay.
func (s site) reserve(l *redislimit.Limiter, n int64, want time.Duration) (cancel func()) {
	s.t.Helper()
	r := reserve(s.t, l, "k", n)
	require.Equal(s.t, want, r.Delay())
	return func() { require.NoError(s.t, r.CancelContext(s.t.Context())) }
}

// queue starts so many waiters for a unit, one after another.
func (s site) queue(l *redislimit.Limiter, count int) (waiters []*waiter) {
	for range count {
		waiters = append(waiters, asleep(s.t, s.clock, l, 1))
	}
	return waiters
}

// departures moves the clock on in steps until all the waiters have left, and returns when
// each did, in order.
func (s site) departures(waiters []*waiter, step time.Duration) (times []time.Duration) {
	for start := s.clock.Now(); len(waiters) > 0; {
		s.clock.Advance(step)
		require.Eventually(s.t, func() bool {
			waiters = slices.DeleteFunc(waiters, func(w *waiter) bool {
				select {
				case <-w.done:
					times = append(times, s.clock.Now().Sub(start))
					return w.err == nil
				default:
					return false
				}
			})
			return s.clock.Sleepers() == len(waiters)
		}, time.Minute, time.Millisecond)
	}
	return times
}

func (w *waiter) giveUp(t *testing.T) {
	w.cancel()
	<-w.done
	require.ErrorIs(t, w.err, context.Canceled)
}

func requireApart(t *testing.T, times []time.Duration, gap time.Duration) {
	t.Helper()
	for i := 1; i < len(times); i++ {
		require.GreaterOrEqual(t, times[i]-times[i-1], gap, "%v", times)
	}
}

func TestNoTurnIsGivenTwice(t *testing.T) {
	t.Parallel()
	run := sites(t)
	run("behind a slower waiter", func(t *testing.T, s site) {
		slow := s.deploy("1/s")
		fast := s.plan(slow, "100/s burst 1")
		s.spend(slow, 1)
		waiters := append(s.queue(slow, 1), s.queue(fast, 50)...)
		s.reserve(fast, 1, 1510*time.Millisecond)
		requireApart(t, s.departures(waiters, 10*time.Millisecond), 10*time.Millisecond)
	})
	for way, change := range changes {
		run("after the rate rises by "+way, func(_ *testing.T, s site) {
			l := s.deploy("1/s")
			s.reserve(l, 1, 0)
			s.reserve(l, 1, time.Second)
			s.reserve(change(s, l, "2/s burst 1"), 1, 1500*time.Millisecond)
		})
		run("to waiters after the rate rises by "+way, func(t *testing.T, s site) {
			l := s.deploy("5/s burst 1")
			s.spend(l, 1)
			waiters := s.queue(l, 20)
			waiters = append(waiters, s.queue(change(s, l, "10/s burst 1"), 20)...)
			times := s.departures(waiters, 100*time.Millisecond)
			requireApart(t, times, 100*time.Millisecond)
			require.Equal(t, 6*time.Second, times[39])
		})
	}
	run("to waiters that meet a full window", func(t *testing.T, s site) {
		l := s.deploy("2/s burst 1", "8/5s fixed")
		s.spend(l, 1)
		times := s.departures(s.queue(l, 14), 250*time.Millisecond)
		requireApart(t, times, 500*time.Millisecond)
		require.Greater(t, times[13], 7*time.Second, "some had to take a second turn")
	})
	run("after a refund", func(_ *testing.T, s site) {
		l := s.deploy("1/s")
		taken := s.spend(l, 1)
		s.reserve(l, 1, time.Second)
		s.settle(l, taken, -1)
		s.reserve(l, 1, 2*time.Second)
	})
	run("after a waiter's refund", func(t *testing.T, s site) {
		l := s.deploy("1/s")
		s.spend(l, 1)
		first := s.queue(l, 1)[0]
		s.reserve(l, 1, 2*time.Second)
		first.passesAfter(t, s.clock, time.Second)
		require.EqualValues(t, 1, first.d.Level)
		s.settle(l, first.d, -1)
		s.reserve(l, 1, 2*time.Second)
	})
	run("after refunds that overlap", func(_ *testing.T, s site) {
		l := s.deploy("1/s burst 3")
		first, second := s.spend(l, 1), s.spend(l, 2)
		s.settle(l, first, -1)
		s.reserve(l, 3, 2*time.Second)
		s.settle(l, second, -2) // Its Level still counts the first.
		s.reserve(l, 3, 5*time.Second)
	})
	run("after the refund of a waiter that woke late", func(t *testing.T, s site) {
		l := s.deploy("1/min", "5/hour log")
		s.spend(l, 1)
		late, turn := s.queue(l, 1)[0], s.clock.Now().Add(time.Minute)
		s.clock.Advance(time.Minute + 3*time.Second)
		<-late.done
		require.Equal(t, turn.UnixNano(), late.d.UnixNano, "its unit has been refilling since")
		s.clock.Advance(57 * time.Second)
		s.spend(l, 1)
		s.settle(l, late.d, -1)
		require.Equal(t, time.Minute, take(t, l, "k", 1).RetryAfter)
		s.inUse(l, 1, 2)
	})
	run("after a cancel in two buckets", func(t *testing.T, s site) {
		l := s.deploy("2/s leaky burst 6", "1/s burst 8")
		s.reserve(l, 2, 0)
		s.reserve(l, 1, time.Second)
		s.reserve(l, 5, 1500*time.Millisecond)
		s.reserve(l, 6, 6*time.Second)()
		s.reserve(l, 6, 6*time.Second)
	})
	run("after a Reset", func(t *testing.T, s site) {
		l := s.deploy("1/s")
		s.spend(l, 1)
		cancel := s.reserve(l, 1, time.Second)
		require.NoError(t, l.ResetContext(t.Context(), "k"))
		s.spend(l, 1)
		s.reserve(l, 1, time.Second)
		cancel()
		s.reserve(l, 1, 2*time.Second)
	})
	run("to WaitAll on a leaky bucket", func(t *testing.T, s site) {
		paced := s.deploy("10/s leaky burst 50")
		claims := []weir.Claim{{Backend: paced, Key: "k", N: 1}, {Backend: sibling(t, paced, newPrefix(), rules(t, "1000/day")...), Key: "k", N: 1}}
		_, err := weir.WaitAll(t.Context(), claims...)
		require.NoError(t, err)
		var waiters []*waiter
		for i := range 49 {
			w := &waiter{done: make(chan struct{})}
			go func() {
				defer close(w.done)
				_, w.err = weir.WaitAll(t.Context(), claims...)
			}()
			require.NoError(t, s.clock.WaitForSleepers(t.Context(), i+1))
			waiters = append(waiters, w)
		}
		times := s.departures(waiters, 100*time.Millisecond)
		requireApart(t, times, 100*time.Millisecond)
		require.Equal(t, 4900*time.Millisecond, times[48])
	})
}

func TestCancelledTurnsComeBack(t *testing.T) {
	t.Parallel()
	run := sites(t)
	run("waiters give up oldest first", func(t *testing.T, s site) {
		l := s.deploy("1/min")
		s.spend(l, 1)
		for _, w := range s.queue(l, 10) {
			w.giveUp(t)
		}
		s.reserve(l, 1, time.Minute)
	})
	run("a small plan forgives nothing", func(t *testing.T, s site) {
		large := s.deploy("1000/day token")
		small := s.plan(large, "10/day token")
		s.spend(large, 1000)
		for range 5 {
			require.NoError(t, reserve(t, small, "k", 1).CancelContext(t.Context()))
			s.queue(small, 1)[0].giveUp(t)
			s.inUse(large, 1000)
			require.Equal(t, 24*time.Hour, s.spend(large, 0).ResetAfter)
		}
	})
	run("in any order, under any plans", func(t *testing.T, s site) {
		for seed := range uint64(30) {
			r := rand.New(rand.NewPCG(seed, 9))
			s.prefix = newPrefix()
			l := s.deploy("1/min burst 5", pick(r, "4/min burst 5", "4/min leaky burst 5"))
			callers := []*redislimit.Limiter{l, s.plan(l, "2/min burst 5"), s.plan(l, "1/2m burst 5")}
			s.spend(l, 5)
			var made []*redislimit.Reservation
			for range 12 {
				made = append(made, reserve(t, pick(r, callers...), "k", 1+r.Int64N(5)))
			}
			for _, i := range r.Perm(len(made)) {
				require.NoError(t, made[i].CancelContext(t.Context()))
			}
			s.inUse(l, 5, 5)
		}
	})
	run("only so many are remembered", func(t *testing.T, s site) {
		l := s.deploy("1/min")
		s.spend(l, 1)
		var cancels []func()
		for i := range time.Duration(1030) {
			cancels = append(cancels, s.reserve(l, 1, (i+1)*time.Minute))
		}
		for _, cancel := range cancels {
			cancel()
		}
		s.reserve(l, 1, 6*time.Minute)
	})
}
