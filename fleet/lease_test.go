package fleet_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/weirtest"
)

// A lessor is a node's link to a shared limiter. It counts calls, and can be
// slow or broken.
type lessor struct {
	*weir.Limiter
	takes, settles atomic.Int64
	largest        atomic.Int64
	delay          atomic.Int64 // before a call lands, and again before its reply
	broken         atomic.Bool
	observe        func(n int64, d weir.Decision)
}

var errLessorBroken = errors.New("connection refused")

func (s *lessor) travel(ctx context.Context) error {
	if s.broken.Load() {
		return errLessorBroken
	}
	if delay := s.delay.Load(); delay > 0 {
		select {
		case <-time.After(time.Duration(delay)):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (s *lessor) TakeContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	s.takes.Add(1)
	s.largest.Store(max(s.largest.Load(), n))
	if err := s.travel(ctx); err != nil {
		return weir.Decision{}, err
	}
	d := s.Take(key, n)
	if s.observe != nil {
		s.observe(n, d)
	}
	return d, s.travel(ctx)
}

func (s *lessor) SettleContext(ctx context.Context, key string, taken weir.Decision, delta int64) error {
	s.settles.Add(1)
	if err := s.travel(ctx); err != nil {
		return err
	}
	s.Settle(key, taken, delta)
	return s.travel(ctx)
}

// shiftedClock is the time in a synctest bubble, plus itself.
type shiftedClock time.Duration

func (c shiftedClock) Now() time.Time { return time.Now().Add(time.Duration(c)) }

func leaseLimiter(t testing.TB, clock weir.Clock, rules ...weir.Rule) *weir.Limiter {
	l, err := weir.New(weir.Config{Rules: rules, Clock: clock, SweepInterval: -1})
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

// A lessee is one node, in a synctest bubble. The bubble fails the test if a
// goroutine outlives Close.
type lessee struct {
	*fleet.Leases
	t    *testing.T
	link *lessor
}

func newLessee(t *testing.T, shared *weir.Limiter, c fleet.LeaseConfig) *lessee {
	link := &lessor{Limiter: shared}
	c.MaxKeys = cmp.Or(c.MaxKeys, 512) // sweeps are slow under the race detector
	l, err := fleet.NewLeases(link, c)
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return &lessee{l, t, link}
}

func withLessee(t *testing.T, rule string, c fleet.LeaseConfig, test func(t *testing.T, n *lessee)) {
	r, err := weir.ParseRule(rule)
	require.NoError(t, err)
	synctest.Test(t, func(t *testing.T) { test(t, newLessee(t, leaseLimiter(t, nil, r), c)) })
}

func (n *lessee) take(key string, cost int64) weir.Decision {
	d, err := n.TakeContext(context.Background(), key, cost)
	require.NoError(n.t, err)
	synctest.Wait()
	return d
}

func (n *lessee) charged(key string) int64 {
	d := n.link.Usage(key)[0]
	return d.Limit - d.Remaining
}

// warm admits 200 units of a key, and leaves the node holding more.
func (n *lessee) warm(key string) (last weir.Decision) {
	before := n.charged(key)
	for range 200 {
		last = n.take(key, 1)
		require.True(n.t, last.Allowed)
	}
	require.Greater(n.t, n.charged(key), before+210)
	return last
}

func leaseSleep(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func TestLeasesRefuseBadConfig(t *testing.T) {
	shared := leaseLimiter(t, nil, weir.FixedWindow(1, time.Second))
	for want, c := range map[string]fleet.LeaseConfig{
		"TTL is 1ms": {TTL: time.Millisecond}, "TTL is 2h": {TTL: 2 * time.Hour}, "MaxBatch is -1": {MaxBatch: -1},
		"Recheck is -1ns": {Recheck: -1}, "Timeout is -1ns": {Timeout: -1}, "MaxKeys is -1": {MaxKeys: -1},
		"MaxKeys is 1073741824": {MaxKeys: 1 << 30},
	} {
		_, err := fleet.NewLeases(shared, c)
		assert.ErrorContains(t, err, want)
	}
	for _, b := range []weir.Backend{nil, (*weir.Limiter)(nil)} {
		_, err := fleet.NewLeases(b, fleet.LeaseConfig{})
		assert.ErrorContains(t, err, "backend is nil")
	}
}

func TestLeasesLeaveQuietKeysAndSmallLimitsExact(t *testing.T) {
	withLessee(t, "100000/day fixed", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		for range 100 {
			n.take("k", 1)
			leaseSleep(200 * time.Millisecond)
		}
		assert.EqualValues(t, 1, n.link.largest.Load())
	})
	withLessee(t, "64/day fixed", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		for i := range 100 {
			assert.Equal(t, i < 64, n.take("k", 1).Allowed)
		}
		assert.EqualValues(t, 1, n.link.largest.Load())
		assert.EqualValues(t, 65, n.link.takes.Load())
	})
}

func TestLeasesOnOneNodeDecideAsTheBackendWould(t *testing.T) {
	for _, algorithm := range []string{"token", "leaky", "fixed", "sliding", "log"} {
		withLessee(t, "api=20000/hour "+algorithm, fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
			exact := leaseLimiter(t, nil, n.Rules()...)
			for i := range 9000 {
				cost := int64(i % 6)
				if i%1000 == 999 {
					cost = []int64{-1, 900, 20001, math.MaxInt64}[i/1000%4]
				}
				got, want := n.take("k", cost), exact.Take("k", cost)
				if want.Reason != weir.ReasonLimited && (algorithm == "token" || algorithm == "leaky") {
					// A bucket has the units held to refill, too.
					require.InDelta(t, want.ResetAfter, got.ResetAfter, float64(time.Hour/8))
					got.ResetAfter = want.ResetAfter
				}
				if want.Reason == weir.ReasonLimited && algorithm == "sliding" && cost > 4 {
					// Only four costs are remembered; the rest get the nearest's wait.
					require.LessOrEqual(t, got.RetryAfter, want.RetryAfter)
					got.RetryAfter = want.RetryAfter
				}
				require.Equal(t, want, got, "%s, call %d", algorithm, i)
			}
			assert.Less(t, n.link.takes.Load(), int64(1000), algorithm)
		})
	}
}

func TestLeasesGiveBack(t *testing.T) {
	for _, rule := range []string{"100000/365d token", "100000/day fixed", "100000/day sliding", "100000/day log"} {
		withLessee(t, rule, fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
			n.warm("k")
			leaseSleep(1250 * time.Millisecond)
			assert.EqualValues(t, 200, n.charged("k"), rule)

			n.warm("k")
			require.NoError(t, n.Close())
			assert.EqualValues(t, 400, n.charged("k"), rule)
			require.NoError(t, n.Close())
			for range 100 {
				n.take("k", 1)
			}
			assert.EqualValues(t, 500, n.charged("k"), rule)
		})
	}
}

func TestLeasesEndWithTheBackendsWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		shared := leaseLimiter(t, shiftedClock(time.Minute-600*time.Millisecond), weir.FixedWindow(100000, time.Minute))
		n := newLessee(t, shared, fleet.LeaseConfig{})
		assert.Same(t, n.link, n.Unwrap())
		n.warm("k")
		takes := n.link.takes.Load()
		leaseSleep(600*time.Millisecond - 1)
		d := n.take("k", 1)
		assert.Equal(t, takes, n.link.takes.Load())
		assert.Equal(t, time.Nanosecond, d.ResetAfter)
		assert.Equal(t, shared.Peek("k", 0).UnixNano, d.UnixNano)

		leaseSleep(1)
		n.take("k", 1)
		require.NoError(t, n.SettleContext(t.Context(), "k", d, -1)) // its window has passed
		require.NoError(t, n.Close())
		assert.EqualValues(t, 1, n.charged("k"))
	})
}

func TestLeasesFallBackToTheCostAlone(t *testing.T) {
	withLessee(t, "100000/day fixed", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		n.warm("k")
		refused := 0
		n.link.observe = func(cost int64, d weir.Decision) {
			if cost > 1 && !d.Allowed {
				refused++
			}
		}
		held := n.charged("k") - 200
		n.link.Take("k", 100000-n.charged("k")-3)
		admitted := int64(0)
		for n.take("k", 1).Allowed {
			admitted++
		}
		assert.Equal(t, held+3, admitted)
		assert.Equal(t, 1, refused)
	})
}

func TestLeasesRememberDenials(t *testing.T) {
	withLessee(t, "10/10s", fleet.LeaseConfig{Recheck: weir.Never}, func(t *testing.T, n *lessee) {
		taken := n.take("k", 8)
		n.take("k", 5)
		leaseSleep(3*time.Second - 1)
		d := n.take("k", 5)
		assert.Equal(t, time.Nanosecond, d.RetryAfter)
		assert.Equal(t, 5*time.Second+1, d.ResetAfter)
		assert.EqualValues(t, 2, n.link.takes.Load())
		leaseSleep(1)
		assert.True(t, n.take("k", 5).Allowed)

		takes := n.link.takes.Load()
		for i := range int64(100) {
			assert.Equal(t, weir.ReasonLimited, n.take("k", 1+i%10).Reason)
		}
		assert.Equal(t, takes+4, n.link.takes.Load(), "varying the cost does not reach the backend")
		assert.Equal(t, weir.ReasonImpossible, n.take("k", 11).Reason)
		assert.True(t, n.take("k", 0).Allowed)

		require.NoError(t, n.SettleContext(t.Context(), "k", taken, -1))
		assert.True(t, n.take("k", 1).Allowed)
		assert.False(t, n.take("k", 1).Allowed)
		require.NoError(t, n.ResetContext(t.Context(), "k"))
		assert.True(t, n.take("k", 1).Allowed)
	})
}

func TestLeasesNoticeAnotherNodesResetWithinATTL(t *testing.T) {
	for _, ttl := range []time.Duration{0, time.Minute} {
		withLessee(t, "3/day fixed", fleet.LeaseConfig{TTL: ttl}, func(t *testing.T, n *lessee) {
			other := newLessee(t, n.link.Limiter, fleet.LeaseConfig{})
			n.take("k", 3)
			require.False(t, n.take("k", 1).Allowed)
			require.NoError(t, other.ResetContext(t.Context(), "k"))
			leaseSleep(cmp.Or(ttl, time.Second) - 1)
			assert.False(t, n.take("k", 1).Allowed, "the denial is remembered until then")
			leaseSleep(1)
			assert.True(t, n.take("k", 1).Allowed)
		})
	}
}

func TestLeasesForgetDenialsOnRecheckOrNewRules(t *testing.T) {
	for _, recheck := range []time.Duration{weir.Never, time.Minute} {
		withLessee(t, "1/day fixed", fleet.LeaseConfig{Recheck: recheck}, func(t *testing.T, n *lessee) {
			n.take("k", 1)
			n.take("k", 1)
			n.link.Reset("k")
			leaseSleep(time.Minute)
			assert.Equal(t, recheck < weir.Never, n.take("k", 1).Allowed)

			assert.False(t, n.take("k", 1).Allowed)
			require.NoError(t, n.link.SetRules(weir.FixedWindow(5, 24*time.Hour)))
			leaseSleep(250 * time.Millisecond)
			assert.True(t, n.take("k", 1).Allowed)
		})
	}
}

func TestLeasesSettle(t *testing.T) {
	for _, rule := range []string{"100000/365d token", "100000/day fixed", "100000/day log"} {
		withLessee(t, rule, fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
			n.warm("k")
			leaseSleep(time.Millisecond)
			first, second := n.take("k", 2), n.take("k", 2)
			require.NoError(t, n.SettleContext(t.Context(), "k", first, -2))
			require.NoError(t, n.SettleContext(t.Context(), "k", first, 3))
			require.NoError(t, n.SettleContext(t.Context(), "k", weir.Decision{}, -5))
			assert.Zero(t, n.link.settles.Load(), rule)
			assert.EqualValues(t, 100000-205, n.take("k", 0).Remaining, rule)

			leaseSleep(2 * time.Second)
			require.NoError(t, n.SettleContext(t.Context(), "k", second, -2))
			assert.EqualValues(t, 203, n.charged("k"), rule)

			last := n.warm("k")
			require.NoError(t, n.SettleContext(t.Context(), "k", last, math.MaxInt64))
			assert.False(t, n.take("k", 1).Allowed, "%s: debt stops the batch", rule)
			require.NoError(t, n.SettleContext(t.Context(), "k", last, math.MinInt64))
		})
	}
}

func TestLeasesBlockAndReset(t *testing.T) {
	withLessee(t, "100000/day fixed", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		other := newLessee(t, n.link.Limiter, fleet.LeaseConfig{})
		n.warm("k")
		other.warm("k")
		require.NoError(t, n.BlockContext(t.Context(), "k", time.Hour))
		assert.Equal(t, weir.ReasonBlocked, n.take("k", 1).Reason)
		assert.Equal(t, weir.ReasonBlocked, n.take("k", 0).Reason)
		assert.True(t, other.take("k", 1).Allowed)
		leaseSleep(time.Second)
		assert.Equal(t, weir.ReasonBlocked, other.take("k", 1).Reason)
		assert.EqualValues(t, 401, n.charged("k"))

		require.NoError(t, n.BlockContext(t.Context(), "k", 0))
		n.warm("k")
		require.NoError(t, n.ResetContext(t.Context(), "k"))
		n.link.Take("k", 50)
		n.take("k", 1)
		require.NoError(t, n.Close())
		assert.EqualValues(t, 51, n.charged("k"))
	})
}

func TestLeasesBlockVoidsABatchOnItsWay(t *testing.T) {
	withLessee(t, "100000/day fixed", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		n.warm("k")
		n.link.delay.Store(int64(10 * time.Millisecond))
		admitted := int64(200)
		for takes := n.link.takes.Load(); n.link.takes.Load() == takes; admitted++ {
			n.take("k", 1)
		}
		before := n.charged("k")
		leaseSleep(15 * time.Millisecond)
		require.Greater(t, n.charged("k"), before, "the batch is charged, and its reply on the way")
		require.NoError(t, n.BlockContext(t.Context(), "k", time.Hour))
		leaseSleep(20 * time.Millisecond)
		assert.Equal(t, weir.ReasonBlocked, n.take("k", 1).Reason)
		require.NoError(t, n.Close())
		assert.Equal(t, admitted, n.charged("k"))
	})
}

func TestLeasesRefillAheadAndOnceForAllCallers(t *testing.T) {
	withLessee(t, "1000000/day fixed", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		n.warm("k")
		n.link.delay.Store(int64(time.Millisecond))
		takes := n.link.takes.Load()
		for range 5000 {
			leaseSleep(time.Millisecond)
			start := time.Now()
			n.take("k", 1)
			require.Zero(t, time.Since(start), "a steady caller never waits")
		}
		assert.InDelta(t, 12, n.link.takes.Load()-takes, 4, "a batch lasts about half a TTL")

		leaseSleep(10 * time.Millisecond)
		n.link.delay.Store(int64(100 * time.Millisecond))
		takes = n.link.takes.Load()
		hasty, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		defer cancel()
		start := time.Now()
		var err error
		for err == nil {
			_, err = n.TakeContext(hasty, "k", 1)
		}
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.Equal(t, 10*time.Millisecond, time.Since(start))

		var callers sync.WaitGroup
		for range 64 {
			callers.Go(func() {
				d, err := n.TakeContext(t.Context(), "k", 1)
				assert.NoError(t, err)
				assert.True(t, d.Allowed)
			})
		}
		callers.Wait()
		assert.Equal(t, takes+1, n.link.takes.Load())
	})
}

func TestLeasesWhenTheBackendFails(t *testing.T) {
	withLessee(t, "100000/day fixed", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		n.warm("k")
		held := n.charged("k") - 200
		n.link.broken.Store(true)
		for range held {
			assert.True(t, n.take("k", 1).Allowed)
		}
		_, err := n.TakeContext(t.Context(), "k", 1)
		assert.ErrorIs(t, err, errLessorBroken)
		n.link.broken.Store(false)
		assert.True(t, n.take("k", 1).Allowed)

		for i := range 100 {
			n.warm(fmt.Sprint(i))
		}
		n.link.delay.Store(int64(time.Hour))
		start := time.Now()
		assert.ErrorIs(t, n.Close(), context.DeadlineExceeded)
		assert.Equal(t, time.Second, time.Since(start), "Close does not wait for each key")
	})
}

func TestLeasesOverAGuardSettleWhatTheFallbackCharged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		link := &lessor{Limiter: leaseLimiter(t, nil, weir.FixedWindow(100000, time.Hour))}
		guard, err := fleet.NewGuard(link, fleet.GuardConfig{})
		require.NoError(t, err)
		defer guard.Close()
		leases, err := fleet.NewLeases(guard, fleet.LeaseConfig{})
		require.NoError(t, err)
		n := &lessee{leases, t, link}
		n.warm("k")
		link.broken.Store(true)
		byFallback := n.take("k", 5000)
		require.True(t, byFallback.Allowed)
		link.broken.Store(false)
		require.NoError(t, n.SettleContext(t.Context(), "k", byFallback, -5))
		require.NoError(t, n.Close())
		assert.EqualValues(t, 200+5000-5, n.charged("k"))
	})
}

func TestLeasesBoundTheirKeys(t *testing.T) {
	withLessee(t, "100000/day fixed", fleet.LeaseConfig{MaxKeys: 4}, func(t *testing.T, n *lessee) {
		long := strings.Repeat("k", 513)
		for range 100 {
			n.take(long, 1)
		}
		assert.EqualValues(t, 1, n.link.largest.Load())

		n.take("abuser", 100000)
		n.take("abuser", 1)
		buffer := []byte("a")
		n.warm(unsafe.String(&buffer[0], 1))
		buffer[0] = 'z'
		for i := range 1000 {
			n.take(fmt.Sprint(i), 1)
		}
		takes := n.link.takes.Load()
		assert.False(t, n.take("abuser", 1).Allowed)
		assert.True(t, n.take("a", 1).Allowed)
		assert.Equal(t, takes, n.link.takes.Load(), "a flood evicts neither")

		n.warm("b")
		n.warm("")
		n.warm("d")
		for range 100 {
			n.take("fifth", 1)
		}
		assert.EqualValues(t, 100, n.charged("fifth"))
		require.NoError(t, n.Close())
		assert.EqualValues(t, 201, n.charged("a"))
		assert.EqualValues(t, 200, n.charged(""))
	})
}

func TestLeasesDecideWithoutAllocating(t *testing.T) {
	withLessee(t, "100000/day fixed", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		n.warm("busy")
		n.take("denied", 100000)
		n.take("denied", 1)
		takes, ctx := n.link.takes.Load(), t.Context()
		assert.Zero(t, testing.AllocsPerRun(100, func() {
			d, _ := n.TakeContext(ctx, "busy", 1)
			_ = n.SettleContext(ctx, "busy", d, -1)
			_, _ = n.TakeContext(ctx, "denied", 1)
		}))
		assert.Equal(t, takes, n.link.takes.Load())
	})
}

// The callers run in parallel and in real time, as do expiry and eviction.
func TestLeasesLoseNoUnitUnderContention(t *testing.T) {
	const limit = 40_000
	shared := leaseLimiter(t, new(weirtest.Clock), weir.FixedWindow(limit, time.Hour))
	keys := []string{"a", "b", "c"}
	var kept [3]atomic.Int64
	var denied atomic.Int64
	var nodes sync.WaitGroup
	for range 4 {
		l, err := fleet.NewLeases(shared, fleet.LeaseConfig{TTL: 10 * time.Millisecond, MaxKeys: 2, Timeout: time.Minute})
		require.NoError(t, err)
		nodes.Go(func() {
			var callers sync.WaitGroup
			for c := range 8 {
				callers.Go(func() {
					for i := range 3000 {
						k, cost := (c+i/500)%3, int64(1+i%3)
						d, err := l.TakeContext(t.Context(), keys[k], cost)
						switch {
						case err != nil:
							t.Error(err)
						case !d.Allowed:
							denied.Add(1)
						case i%7 == 0:
							assert.NoError(t, l.SettleContext(t.Context(), keys[k], d, -cost))
						default:
							kept[k].Add(cost)
						}
						if c == 0 && i == 2500 {
							assert.NoError(t, l.Close())
						}
					}
				})
			}
			callers.Wait()
		})
	}
	nodes.Wait()
	assert.Positive(t, denied.Load())
	for k, key := range keys {
		assert.Equal(t, limit-kept[k].Load(), shared.Peek(key, 0).Remaining)
	}
}

func BenchmarkLeases(b *testing.B) {
	for _, count := range []int{1, 1000} {
		b.Run(fmt.Sprint("keys=", count), func(b *testing.B) {
			link := &lessor{Limiter: leaseLimiter(b, nil, weir.TokenBucket(1e9, time.Second, 1e9))}
			l, err := fleet.NewLeases(link, fleet.LeaseConfig{})
			require.NoError(b, err)
			defer l.Close()
			keys := make([]string, count)
			for i := range keys {
				keys[i] = fmt.Sprintf("10.0.%d.%d", i/256, i%256)
			}
			b.ReportAllocs()
			b.SetParallelism(32)
			b.ResetTimer()
			b.RunParallel(func(pb *testing.PB) {
				for i, ctx := 0, context.Background(); pb.Next(); i++ {
					if i == count {
						i = 0
					}
					if d, err := l.TakeContext(ctx, keys[i], 1); err != nil || !d.Allowed {
						b.Error(d, err)
					}
				}
			})
			b.ReportMetric(float64(link.takes.Load())/float64(b.N)*1e6, "backend-calls/Mop")
		})
	}
}
