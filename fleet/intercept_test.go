package fleet_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
)

// A completeBackend is an outageBackend that also reports usage and makes reservations.
type completeBackend struct{ *outageBackend }

func (b completeBackend) UsageContext(ctx context.Context, key string) ([]weir.Decision, error) {
	if err := b.reach(ctx); err != nil {
		return nil, err
	}
	return b.limiter.Usage(key), nil
}

func (b completeBackend) ReserveContext(ctx context.Context, key string, n int64, maxDelay time.Duration) (*weir.Reservation, error) {
	if err := b.reach(ctx); err != nil {
		return nil, err
	}
	r := b.limiter.Reserve(key, n, maxDelay)
	return weir.NewReservation(r.Delay(), func(ctx context.Context) error {
		if err := b.reach(ctx); err != nil {
			return err
		}
		return r.CancelContext(ctx)
	}), nil
}

func guardOf(t *testing.T, b weir.Backend, c fleet.GuardConfig) *fleet.Guard {
	g, err := fleet.NewGuard(b, c)
	require.NoError(t, err)
	t.Cleanup(func() { _ = g.Close() }) // the backend may still be down
	return g
}

func withCompleteGuard(t *testing.T, rule weir.Rule, c fleet.GuardConfig, test func(*testing.T, guardRig)) {
	synctest.Test(t, func(t *testing.T) {
		backend := &outageBackend{limiter: leaseLimiter(t, nil, rule)}
		test(t, guardRig{guardOf(t, completeBackend{backend}, c), t, backend})
	})
}

func TestFallbacksReportUsageAndReserve(t *testing.T) {
	for fallback, want := range map[fleet.Fallback]struct {
		delays           []time.Duration
		limit, remaining int64
	}{
		fleet.FallbackLocal: {[]time.Duration{0, 6 * time.Minute}, 2, 0},
		fleet.FallbackAllow: {[]time.Duration{0, 0}, 6, 6},
		fleet.FallbackDeny:  {[]time.Duration{weir.Never, weir.Never}, 6, 0},
	} {
		for _, failures := range []int{1, 100} { // in an outage, and before one
			c := fleet.GuardConfig{Fallback: fallback, Nodes: 3, Failures: failures}
			withCompleteGuard(t, weir.TokenBucket(1, time.Minute, 6).Named("rate"), c, func(t *testing.T, g guardRig) {
				g.backend.refuse.Store(true)
				for _, delay := range want.delays {
					r, err := g.ReserveContext(t.Context(), "k", 2, time.Hour)
					require.NoError(t, err)
					assert.Equal(t, delay, r.Delay(), fallback)
				}
				usage, err := g.UsageContext(t.Context(), "k")
				require.NoError(t, err)
				require.Len(t, usage, 1)
				d := usage[0]
				assert.Equal(t, []any{"rate", want.limit, want.remaining, true}, []any{d.Rule, d.Limit, d.Remaining, d.Fallback}, fallback)
				_, _, fallbacks := g.Outage()
				assert.EqualValues(t, 3, fallbacks)
			})
		}
	}
}

func TestGuardBoundsTheCancellingOfAReservation(t *testing.T) {
	withCompleteGuard(t, weir.TokenBucket(1, time.Minute, 6), fleet.GuardConfig{Failures: 1}, func(t *testing.T, g guardRig) {
		r, err := g.ReserveContext(t.Context(), "k", 1, 0)
		require.NoError(t, err)
		g.backend.hang.Store(true)
		start := time.Now()
		assert.ErrorIs(t, r.CancelContext(t.Context()), fleet.ErrOutage)
		assert.Equal(t, 100*time.Millisecond, time.Since(start))
		g.expect(true, 1)
	})
}

func TestAMissingMethodIsNoOutage(t *testing.T) {
	withGuard(t, fleet.GuardConfig{Failures: 1}, func(t *testing.T, g guardRig) {
		_, err := g.UsageContext(t.Context(), "k")
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		_, err = g.ReserveContext(t.Context(), "k", 1, 0)
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		g.expect(false, 0)
	})
}

func TestTheFallbacksTicketIsRenewedInAnOutageAndAfterIt(t *testing.T) {
	withCompleteGuard(t, weir.Concurrency(1, time.Second), fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
		g.backend.refuse.Store(true)
		ticket, err := weir.Acquire(t.Context(), weir.Claim{Backend: g.Guard, Key: "k", N: 1})
		require.NoError(t, err)
		require.True(t, ticket.Fallback)
		time.Sleep(10 * time.Second)
		assert.False(t, g.take("k", 1).Allowed)

		g.mend()
		time.Sleep(10 * time.Second)
		assert.EqualValues(t, 1, g.used("k"), "the backend has taken the ticket over")
		require.NoError(t, ticket.Release())
		assert.True(t, g.take("k", 1).Allowed)
	})
}

func TestTheFallbackPacesWaiters(t *testing.T) {
	withCompleteGuard(t, weir.LeakyBucket(10, time.Second, 10), fleet.GuardConfig{Nodes: 2, Failures: 3}, func(t *testing.T, g guardRig) {
		g.backend.refuse.Store(true)
		start := time.Now()
		for i := range time.Duration(5) {
			_, err := g.WaitContext(t.Context(), "k", 1)
			require.NoError(t, err)
			assert.Equal(t, i*200*time.Millisecond, time.Since(start))
		}
		g.expect(true, 1)
	})
}

func TestAnOutageDividesLeaveAmongTheNodes(t *testing.T) {
	withGuard(t, fleet.GuardConfig{Nodes: 3, Failures: 1}, func(t *testing.T, g guardRig) {
		g.backend.refuse.Store(true)
		g.take("other", 1)
		for _, want := range []bool{true, true, false} {
			d, err := weir.TakeAll(t.Context(), weir.Claim{Backend: g.Guard, Key: "k", N: 1, Leave: 6})
			require.NoError(t, err)
			assert.Equal(t, want, d.Allowed, "the share is 4, of which 2 are to be left")
		}
	})
}

func TestRefusedWaitsBeginAndEndAnOutage(t *testing.T) {
	withGuard(t, fleet.GuardConfig{Fallback: fleet.FallbackDeny, Failures: 1}, func(t *testing.T, g guardRig) {
		refused := func() {
			hasty, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
			defer cancel()
			_, err := g.WaitContext(hasty, "k", 1)
			require.ErrorAs(t, err, new(*weir.WaitError))
		}
		g.take("k", 12)
		g.backend.refuse.Store(true)
		refused()
		g.expect(true, 1)
		g.mend()
		refused()
		g.expect(false, 1)
	})
}

func TestACallThatWasNeverSentEndsNoOutage(t *testing.T) {
	withGuard(t, fleet.GuardConfig{Failures: 1}, func(t *testing.T, g guardRig) {
		g.backend.refuse.Store(true)
		g.take("k", 1)
		time.Sleep(time.Second) // so the next call is a probe
		_, err := weir.TakeAll(t.Context(), weir.Claim{Backend: g.backend, Key: "a", N: 1}, weir.Claim{Backend: g.Guard, Key: "b", N: 1})
		require.ErrorIs(t, err, errOutageCause)
		g.expect(true, 1)
	})
}

// A jointBackend is an outageBackend that does several calls in one, though not all or none.
type jointBackend struct{ *outageBackend }

func (b *jointBackend) Shares(other weir.Backend) bool { return other == b }

func (b *jointBackend) Do(ctx context.Context, calls []*weir.Call) error {
	if err := b.reach(ctx); err != nil {
		return err
	}
	for _, c := range calls {
		if c.Op == weir.OpSettle {
			b.limiter.Settle(c.Key, c.Decision, c.N)
		} else {
			c.Decision = b.limiter.Take(c.Key, c.N)
		}
	}
	return nil
}

func TestWrappedAndBareClaimsShareOneCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := &jointBackend{&outageBackend{limiter: leaseLimiter(t, nil, daily(1))}}
		guard := guardOf(t, store, fleet.GuardConfig{})
		leases, err := fleet.NewLeases(guardOf(t, store, fleet.GuardConfig{}), fleet.LeaseConfig{})
		require.NoError(t, err)
		defer leases.Close()
		ticket, err := weir.Acquire(t.Context(),
			weir.Claim{Backend: store, Key: "a", N: 1}, weir.Claim{Backend: guard, Key: "b", N: 1}, weir.Claim{Backend: leases, Key: "c", N: 1})
		require.NoError(t, err)
		require.True(t, ticket.Allowed)
		require.NoError(t, ticket.Cancel())
		assert.EqualValues(t, 2, store.calls.Load(), "one to charge, and one to give back")
	})
}

func TestFallbacksChargeAllClaimsOrNone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := &jointBackend{&outageBackend{limiter: leaseLimiter(t, nil, daily(1))}}
		store.refuse.Store(true)
		first, second := guardOf(t, store, fleet.GuardConfig{Failures: 2}), guardOf(t, store, fleet.GuardConfig{Failures: 2})
		for i, key := range []string{"a", "b", "c"} { // the last comes in an outage
			d, err := weir.TakeAll(t.Context(), weir.Claim{Backend: first, Key: key, N: 1}, weir.Claim{Backend: second, Key: "k", N: 1})
			require.NoError(t, err)
			require.Equal(t, i == 0, d.Allowed)
		}
		assert.EqualValues(t, 2+1, store.calls.Load(), "the second's guard checks the backend for its journal")
		for _, key := range []string{"b", "c"} {
			d, err := first.PeekContext(t.Context(), key, 1)
			require.NoError(t, err)
			assert.True(t, d.Allowed, key)
		}
	})
}

func TestAPeekThroughLeasesChargesNothing(t *testing.T) {
	withGuardOutside(t, "1/3h burst 5", func(t *testing.T, g *fleet.Guard, n *lessee) {
		d, err := g.PeekContext(t.Context(), "k", 1)
		require.NoError(t, err)
		assert.True(t, d.Allowed)
		assert.Zero(t, d.ResetAfter)
		assert.Zero(t, n.link.Len())
	})
}

func TestLeasesCountTheirUnspentUnitsAsAvailable(t *testing.T) {
	withLessee(t, "10000/day fixed", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		n.warm("k")
		usage, err := n.UsageContext(t.Context(), "k")
		require.NoError(t, err)
		assert.EqualValues(t, 9800, usage[0].Remaining)
		for cost, want := range map[int64]weir.Reason{1: weir.ReasonNone, 9800: weir.ReasonNone, 9801: weir.ReasonLimited, 10001: weir.ReasonImpossible} {
			d, err := n.PeekContext(t.Context(), "k", cost)
			require.NoError(t, err)
			assert.Equal(t, want, d.Reason, cost)
			assert.EqualValues(t, 9800, d.Remaining, cost)
		}
	})
}

func TestLeasesDecideBusyAndDeniedClaimsInMemory(t *testing.T) {
	withLessee(t, "10000/day fixed", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		n.link.Take("spent", 10000)
		for range 500 {
			for key, want := range map[string]bool{"busy": true, "spent": false} {
				d, err := weir.TakeAll(t.Context(), weir.Claim{Backend: n.Leases, Key: "also busy", N: 1}, weir.Claim{Backend: n.Leases, Key: key, N: 1})
				require.NoError(t, err)
				require.Equal(t, want, d.Allowed)
				synctest.Wait()
			}
		}
		assert.Less(t, n.link.takes.Load(), int64(100))
		require.NoError(t, n.Close())
		assert.EqualValues(t, 500, n.charged("also busy"))
	})
}

func TestLeasesDoNotRememberASumsDenialForItsParts(t *testing.T) {
	withLessee(t, "3/day fixed", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		n.take("k", 1)
		d, err := weir.TakeAll(t.Context(), weir.Claim{Backend: n.Leases, Key: "k", N: 1}, weir.Claim{Backend: n.Leases, Key: "k", N: 2})
		require.NoError(t, err)
		require.Equal(t, weir.ReasonLimited, d.Reason)
		assert.True(t, n.take("k", 2).Allowed)
	})
}

func TestLeasesForgetDenialsThatACancelledReservationCaused(t *testing.T) {
	withLessee(t, "1/s burst 10", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		n.take("k", 5)
		r, err := n.ReserveContext(t.Context(), "k", 10, time.Minute)
		require.NoError(t, err)
		require.False(t, n.take("k", 1).Allowed)
		r.Cancel()
		assert.True(t, n.take("k", 1).Allowed)
	})
}

func TestSetRulesHoldsAtOnceForPlansOfLeases(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hourly := weir.FixedWindow(100, time.Hour)
		leases, err := fleet.NewLeases(leaseLimiter(t, nil, hourly, daily(1)), fleet.LeaseConfig{})
		require.NoError(t, err)
		defer leases.Close()
		plan := planOf(t, leases, weir.FixedWindow(200, time.Hour))
		passes := func() bool {
			d, err := plan.TakeContext(t.Context(), "k", 1)
			require.NoError(t, err)
			return d.Allowed
		}
		require.Equal(t, []bool{true, false, false}, []bool{passes(), passes(), passes()})
		require.NoError(t, leases.SetRules(hourly, daily(2)))
		assert.True(t, passes())
	})
}

func TestWaitOnATypeThatEmbedsAGuardPassesInAnOutage(t *testing.T) {
	withCompleteGuard(t, weir.Concurrency(5, time.Hour), fleet.GuardConfig{Nodes: 1}, func(t *testing.T, g guardRig) {
		g.backend.refuse.Store(true)
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		d, err := weir.WaitAll(ctx,
			weir.Claim{Backend: struct{ *fleet.Guard }{g.Guard}, Key: "k", N: 1},
			weir.Claim{Backend: leaseLimiter(t, nil, weir.Concurrency(5, time.Hour)), Key: "k", N: 1})
		require.NoError(t, err)
		require.True(t, d.Fallback)
	})
}
