package fleet_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
)

// A queueingBackend is an outageBackend that queues its waiters. Like a remote one, it
// must be reached again when a waiter's turn comes.
type queueingBackend struct {
	outageBackend
	waits atomic.Int64
}

func (b *queueingBackend) PeekContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	if err := b.reach(ctx); err != nil {
		return weir.Decision{}, err
	}
	return b.limiter.Peek(key, n), nil
}

func (b *queueingBackend) WaitContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	b.waits.Add(1)
	d, err := b.limiter.WaitContext(ctx, key, n)
	if err != nil {
		return d, err
	}
	return d, b.reach(ctx)
}

// A waitRig is a stack of wrappers over a queueingBackend, in fake time.
type waitRig struct {
	weir.Backend
	guard  *fleet.Guard
	server *queueingBackend
	start  time.Time
}

// withWaitRigs runs test on a Guard, and on Leases round one.
func withWaitRigs(t *testing.T, rule string, test func(*testing.T, waitRig)) {
	r, err := weir.ParseRule(rule)
	require.NoError(t, err)
	for _, name := range []string{"Guard", "Leases"} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				server := &queueingBackend{outageBackend: outageBackend{limiter: leaseLimiter(t, nil, r)}}
				guard, err := fleet.NewGuard(server, fleet.GuardConfig{Failures: 1})
				require.NoError(t, err)
				defer guard.Close()
				rig := waitRig{guard, guard, server, time.Now()}
				if name == "Leases" {
					leases, err := fleet.NewLeases(guard, fleet.LeaseConfig{})
					require.NoError(t, err)
					defer leases.Close()
					rig.Backend = leases
				}
				test(t, rig)
			})
		})
	}
}

func (r waitRig) wait(ctx context.Context, n int64) (weir.Decision, error) {
	return weir.WaitAll(ctx, weir.Claim{Backend: r.Backend, Key: "k", N: n})
}

// pass waits for n units, and returns when they came.
func (r waitRig) pass(t *testing.T, n int64) (weir.Decision, time.Duration) {
	d, err := r.wait(t.Context(), n)
	assert.NoError(t, err)
	assert.True(t, d.Allowed)
	return d, time.Since(r.start)
}

func (r waitRig) outages() int64 {
	_, outages, _ := r.guard.Outage()
	return outages
}

func TestWaitsArePacedByALeakyBucket(t *testing.T) {
	withWaitRigs(t, "5/s leaky burst 10", func(t *testing.T, r waitRig) {
		var callers sync.WaitGroup
		for i := range time.Duration(10) {
			callers.Go(func() {
				_, at := r.pass(t, 1)
				assert.Equal(t, i*200*time.Millisecond, at)
			})
			synctest.Wait()
		}
		callers.Wait()
		assert.Zero(t, r.outages(), "a wait may outlast Timeout and ProbeInterval")
	})
}

func TestWaitAllPacesALeakyClaimBesideAnother(t *testing.T) {
	withWaitRigs(t, "5/s leaky burst 10", func(t *testing.T, r waitRig) {
		faster := weir.Claim{Backend: leaseLimiter(t, nil, weir.LeakyBucket(100, time.Second, 10)), Key: "k", N: 1}
		for i := range time.Duration(5) {
			_, err := weir.WaitAll(t.Context(), faster, weir.Claim{Backend: r.Backend, Key: "k", N: 1})
			require.NoError(t, err)
			assert.Equal(t, i*200*time.Millisecond, time.Since(r.start))
		}
		assert.Zero(t, r.outages())
	})
}

func TestSecondLeakyClaimTurnsToTheFallback(t *testing.T) {
	for _, fault := range []string{"refuses", "hangs"} {
		withWaitRigs(t, "5/s leaky burst 10", func(t *testing.T, r waitRig) {
			r.server.refuse.Store(fault == "refuses")
			r.server.hang.Store(fault == "hangs")
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			first := weir.Claim{Backend: leaseLimiter(t, nil, weir.LeakyBucket(100, time.Second, 10)), Key: "k", N: 1}
			each := make([]weir.Decision, 2)
			_, err := weir.WaitEach(ctx, each, first, weir.Claim{Backend: r.Backend, Key: "k", N: 1})
			require.NoError(t, err, fault)
			assert.True(t, each[1].Fallback, fault)
			assert.LessOrEqual(t, time.Since(r.start), 100*time.Millisecond, fault)
		})
	}
}

func TestACostlyWaiterIsNotStarved(t *testing.T) {
	withWaitRigs(t, "20/s burst 10", func(t *testing.T, r waitRig) {
		r.pass(t, 10)
		assert.Zero(t, r.server.waits.Load(), "a call that passes at once is one take")
		var callers sync.WaitGroup
		callers.Go(func() {
			_, at := r.pass(t, 8)
			assert.Equal(t, 400*time.Millisecond, at)
		})
		synctest.Wait()
		for range 40 {
			r.pass(t, 1)
		}
		callers.Wait()
	})
}

func TestWaitersForUnitsAreWokenInOrder(t *testing.T) {
	withWaitRigs(t, "1/hour concurrent", func(t *testing.T, r waitRig) {
		var callers sync.WaitGroup
		for i := range time.Duration(5) {
			callers.Go(func() {
				d, at := r.pass(t, 1)
				assert.Equal(t, i*700*time.Millisecond, at)
				time.Sleep(700 * time.Millisecond)
				assert.NoError(t, r.SettleContext(t.Context(), "k", d, -1))
			})
			synctest.Wait()
		}
		callers.Wait()
	})
}

func TestRefusedWaitsAreNoOutage(t *testing.T) {
	for _, rule := range []string{"1/s burst 2", "1/s leaky burst 2", "2/s fixed"} {
		withWaitRigs(t, rule, func(t *testing.T, r waitRig) {
			_, err := r.wait(t.Context(), 3)
			assert.ErrorIs(t, err, weir.ErrImpossible)
			r.pass(t, 2)
			hasty, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
			defer cancel()
			d, err := r.wait(hasty, 1)
			assert.ErrorIs(t, err, context.DeadlineExceeded)
			assert.Equal(t, weir.ReasonLimited, d.Reason)
			assert.Zero(t, time.Since(r.start))

			abandoned, abandon := context.WithCancel(t.Context())
			time.AfterFunc(time.Millisecond, abandon)
			_, err = r.wait(abandoned, 1)
			assert.ErrorIs(t, err, context.Canceled)
			assert.ErrorAs(t, err, new(*weir.WaitError))
			assert.Zero(t, r.outages())
		})
	}
}

func TestWaitsFallBackWhenTheBackendIsStalled(t *testing.T) {
	for _, rule := range []string{"1/3s", "1/3s leaky"} {
		withWaitRigs(t, rule, func(t *testing.T, r waitRig) {
			r.server.hang.Store(true)
			d, at := r.pass(t, 1)
			assert.True(t, d.Fallback)
			assert.Equal(t, 100*time.Millisecond, at)
			d, at = r.pass(t, 1)
			assert.True(t, d.Fallback)
			assert.InDelta(t, 3150*time.Millisecond, at, float64(50*time.Millisecond), "the fallback limits waiters")
		})
	}
}

func TestWaitsFallBackWhenTheBackendStallsMeanwhile(t *testing.T) {
	withWaitRigs(t, "2/s burst 1", func(t *testing.T, r waitRig) {
		r.pass(t, 1)
		time.AfterFunc(time.Millisecond, func() { r.server.hang.Store(true) })
		d, at := r.pass(t, 1)
		assert.True(t, d.Fallback)
		assert.Equal(t, 1110*time.Millisecond, at, "a ProbeInterval, a Timeout and a pause")
		assert.EqualValues(t, 1, r.outages())
	})
}

func TestWaitsFallBackWhenTheBackendFailsMeanwhile(t *testing.T) {
	withWaitRigs(t, "2/s burst 1", func(t *testing.T, r waitRig) {
		r.pass(t, 1)
		time.AfterFunc(time.Millisecond, func() { r.server.refuse.Store(true) })
		d, at := r.pass(t, 1)
		assert.True(t, d.Fallback)
		assert.Equal(t, 510*time.Millisecond, at, "its turn and a pause")
		assert.EqualValues(t, 1, r.outages())
	})
}

func TestSleepersShareOneCheck(t *testing.T) {
	withWaitRigs(t, "1/min burst 1", func(t *testing.T, r waitRig) {
		r.pass(t, 1)
		var sleepers sync.WaitGroup
		defer sleepers.Wait()
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		for range 1000 {
			sleepers.Go(func() { _, _ = r.wait(ctx, 1) })
		}
		synctest.Wait()
		require.EqualValues(t, 1000, r.server.waits.Load())
		before := r.server.calls.Load()
		time.Sleep(10*time.Second + time.Millisecond)
		assert.EqualValues(t, 10, r.server.calls.Load()-before)
	})
}

func TestWaitsRetryOnABackendWithNoQueue(t *testing.T) {
	withGuard(t, fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
		require.NoError(t, g.backend.limiter.SetRules(weir.TokenBucket(1, time.Minute, 1)))
		leases, err := fleet.NewLeases(g.backend, fleet.LeaseConfig{})
		require.NoError(t, err)
		defer leases.Close()
		start := time.Now()
		for i, w := range []weir.Waiter{g, leases, g} {
			_, err := w.WaitContext(t.Context(), "k", 1)
			require.NoError(t, err)
			assert.Equal(t, time.Duration(i)*time.Minute, time.Since(start))
		}
	})
}

func TestLeasesForgetDenialsThatACancelledWaiterCaused(t *testing.T) {
	withLessee(t, "1/s burst 10", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		n.take("k", 5)
		ctx, cancel := context.WithCancel(t.Context())
		go func() { _, _ = n.WaitContext(ctx, "k", 10) }()
		synctest.Wait()
		require.False(t, n.take("k", 1).Allowed)
		cancel()
		synctest.Wait()
		assert.True(t, n.take("k", 1).Allowed)
	})
}

func TestLeasedWaitsSpendBatchesUnlessPaced(t *testing.T) {
	withLessee(t, "100000/day token", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		n.warm("k")
		charged := n.charged("k")
		_, err := n.WaitContext(t.Context(), "k", 1)
		require.NoError(t, err)
		assert.Equal(t, charged, n.charged("k"))
	})
	withLessee(t, "1/s leaky burst 100000", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		n.warm("k")
		start := time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), 201*time.Second)
		defer cancel()
		_, err := n.WaitContext(ctx, "k", 1)
		require.NoError(t, err)
		assert.Equal(t, 200*time.Second, time.Since(start), "behind the units spent, and none of those held")
	})
}

// withGuardOutside runs test on a Guard round Leases.
func withGuardOutside(t *testing.T, rule string, test func(*testing.T, *fleet.Guard, *lessee)) {
	withLessee(t, rule, fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		guard, err := fleet.NewGuard(n.Leases, fleet.GuardConfig{Failures: 1})
		require.NoError(t, err)
		defer guard.Close()
		test(t, guard, n)
	})
}

func TestTheCheckBeforeAWaitChargesNothing(t *testing.T) {
	withGuardOutside(t, "2/hour concurrent", func(t *testing.T, g *fleet.Guard, n *lessee) {
		n.link.delay.Store(int64(40 * time.Millisecond)) // only one round trip fits in the Timeout
		d, err := g.WaitContext(t.Context(), "k", 1)
		require.NoError(t, err)
		assert.False(t, d.Fallback)
		assert.Zero(t, n.link.settles.Load())
		require.NoError(t, g.SettleContext(t.Context(), "k", d, -1))
		assert.Zero(t, n.charged("k"))
		_, outages, _ := g.Outage()
		assert.Zero(t, outages)
	})
}
