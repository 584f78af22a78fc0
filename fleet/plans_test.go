package fleet_test

import (
	"errors"
	"runtime"
	"testing"
	"testing/synctest"
	"time"
	_ "time/tzdata"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
)

func planOf[B weir.Backend](t *testing.T, parent B, rules ...weir.Rule) B {
	t.Helper()
	b, err := weir.WithRules(parent, rules...)
	require.NoError(t, err)
	plan, ok := b.(B)
	require.True(t, ok, "the plan is a %T", b)
	return plan
}

// WithRules returns a link with counts of its own.
func (s *lessor) WithRules(rules ...weir.Rule) (weir.Backend, error) {
	plan, err := s.Limiter.WithRules(rules...)
	return &lessor{Limiter: plan}, err
}

func (n *lessee) plan(rules ...weir.Rule) *lessee {
	plan := planOf(n.t, n.Leases, rules...)
	link, _ := plan.Unwrap().(*lessor)
	return &lessee{plan, n.t, link}
}

func (b *outageBackend) WithRules(rules ...weir.Rule) (weir.Backend, error) {
	plan, err := b.limiter.WithRules(rules...)
	return &outageBackend{limiter: plan}, err
}

// plan returns a rig whose backend fails apart from g's.
func (g guardRig) plan(rules ...weir.Rule) guardRig {
	plan := planOf(g.t, g.Guard, rules...)
	backend, _ := plan.Unwrap().(*outageBackend)
	return guardRig{plan, g.t, backend}
}

func daily(limit int64) weir.Rule { return weir.FixedWindow(limit, 24*time.Hour) }

func TestGuardPlansShareTheBreakerAndTheFallbacksUsage(t *testing.T) {
	withGuard(t, fleet.GuardConfig{Nodes: 3}, func(t *testing.T, g guardRig) {
		large := g.plan(daily(30))
		g.backend.refuse.Store(true)
		assert.Equal(t, 4, g.passes("k", 10))
		large.expect(true, 1)
		assert.Equal(t, 6, large.passes("k", 10), "its share is 10")
		assert.Zero(t, large.backend.calls.Load())
		assert.Equal(t, "day", large.take("k", 1).Rule)
		assert.Equal(t, weir.ReasonLimited, large.take("k", 13).Reason)
		_, _, fallbacks := g.Outage()
		assert.EqualValues(t, 22, fallbacks)

		require.NoError(t, large.backend.limiter.SetRules(daily(36)))
		assert.Equal(t, 2, large.passes("k", 10))
		assert.Equal(t, 4, g.passes("other", 10))

		time.Sleep(time.Second)
		assert.False(t, large.take("k", 1).Fallback)
		g.expect(false, 1)
	})
}

func TestGuardPlansPairWithRulesThatTheFallbackHasNotSeen(t *testing.T) {
	for fallback, passed := range map[fleet.Fallback]int{fleet.FallbackLocal: 5, fleet.FallbackAllow: 9, fleet.FallbackDeny: 0} {
		withGuard(t, fleet.GuardConfig{Fallback: fallback, Nodes: 2}, func(t *testing.T, g guardRig) {
			require.NoError(t, g.backend.limiter.SetRules(weir.TokenBucket(1, time.Hour, 4)))
			plan := g.plan(weir.TokenBucket(1, time.Minute, 10))
			plan.backend.refuse.Store(true)
			assert.Equal(t, passed, plan.passes("k", 9), fallback)
		})
	}
}

func TestLeasedPlansGetBatches(t *testing.T) {
	withLessee(t, "10/day fixed", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		plan := n.plan(daily(100000))
		plan.warm("k")
		twin := n.plan(daily(100000))
		assert.True(t, twin.take("k", 1).Allowed)
		assert.Zero(t, twin.link.takes.Load(), "equal plans share a batch")
		require.NoError(t, plan.Close())
		assert.Greater(t, plan.charged("k"), int64(201), "a plan's Close gives nothing back")
		leaseSleep(1250 * time.Millisecond)
		assert.EqualValues(t, 201, plan.charged("k"), "the parent's sweeper does")

		plan.warm("k")
		require.NoError(t, n.Close())
		assert.EqualValues(t, 401, plan.charged("k"), "so does the parent's Close")
	})
}

func TestLeasesSpendABatchOnlyUnderItsOwnNumbers(t *testing.T) {
	withLessee(t, "100000/day fixed", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		small := n.plan(daily(203))
		n.warm("k")
		assert.Zero(t, small.take("k", 204).Remaining, "the other plan's units are not offered")
		for i := range 5 {
			d := small.take("k", 1)
			assert.Equal(t, i < 3, d.Allowed, "the units held are given back first")
			assert.EqualValues(t, 203, d.Limit)
		}
		assert.True(t, n.take("k", 1).Allowed, "the small plan's denial is its own")
		assert.False(t, small.take("k", 1).Allowed)
		assert.False(t, n.take("k", 100000).Allowed)
		assert.True(t, n.take("k", 1).Allowed, "nor is it kept beside the parent's")
	})
}

func TestLeasesSizeABatchByItsOwnPlan(t *testing.T) {
	withLessee(t, "100000/day fixed", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		small := n.plan(daily(64))
		for range 8 {
			n.take("k", 1)
		}
		for range 20 {
			small.take("k", 1)
		}
		assert.EqualValues(t, 1, small.link.largest.Load())
	})
}

func TestLeasesLetOnePlanAtATimeHoldAKeysBatches(t *testing.T) {
	withLessee(t, "100000/day fixed", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		other := n.plan(daily(200000))
		n.warm("k")
		for range 20 {
			other.take("k", 500)
		}
		assert.EqualValues(t, 500, other.link.largest.Load())
		leaseSleep(1250 * time.Millisecond)
		other.warm("k")
	})
}

func TestLeasesSettleInABatchOnlyUnderItsOwnNumbers(t *testing.T) {
	withLessee(t, "100000/day fixed", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		other := n.plan(daily(200000))
		n.warm("k")
		d := other.take("k", 1)
		require.NoError(t, other.SettleContext(t.Context(), "k", d, 1))
		require.NoError(t, other.SettleContext(t.Context(), "k", d, -1))
		assert.EqualValues(t, 2, other.link.settles.Load())
	})
}

func TestLeasesBlockAndResetAKeyUnderEveryPlan(t *testing.T) {
	withLessee(t, "10/day fixed", fleet.LeaseConfig{}, func(t *testing.T, n *lessee) {
		plan := n.plan(daily(100000))
		plan.warm("k")
		require.NoError(t, n.BlockContext(t.Context(), "k", time.Hour))
		assert.Equal(t, weir.ReasonBlocked, plan.take("k", 1).Reason)
		assert.EqualValues(t, 10, n.take("k", 1).Limit)
		assert.Equal(t, weir.ReasonBlocked, plan.take("k", 1).Reason)
		require.NoError(t, n.ResetContext(t.Context(), "k"))
		assert.EqualValues(t, 99999, plan.take("k", 1).Remaining)
	})
}

func TestLeasedPlansFollowTheirOwnSetRules(t *testing.T) {
	withLessee(t, "10/day fixed", fleet.LeaseConfig{Recheck: weir.Never}, func(t *testing.T, n *lessee) {
		plan := n.plan(daily(100000))
		plan.warm("k")
		require.NoError(t, plan.link.SetRules(daily(200)))
		leaseSleep(250 * time.Millisecond)
		assert.False(t, plan.take("k", 1).Allowed)
		require.NoError(t, plan.link.SetRules(daily(201)))
		leaseSleep(250 * time.Millisecond)
		assert.True(t, plan.take("k", 1).Allowed)
	})
}

func TestPlansOfABackendThatHasNoneAreRefused(t *testing.T) {
	planless := struct{ weir.Backend }{leaseLimiter(t, nil, daily(1))}
	guard, err := fleet.NewGuard(planless, fleet.GuardConfig{})
	require.NoError(t, err)
	defer guard.Close()
	leases, err := fleet.NewLeases(guard, fleet.LeaseConfig{})
	require.NoError(t, err)
	defer leases.Close()
	plan, err := leases.WithRules(daily(2))
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.True(t, plan == nil)
}

func TestDroppedPlansAreCollected(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		guard, err := fleet.NewGuard(leaseLimiter(t, nil, daily(1)), fleet.GuardConfig{})
		require.NoError(t, err)
		defer guard.Close()
		leases, err := fleet.NewLeases(guard, fleet.LeaseConfig{Recheck: weir.Never})
		require.NoError(t, err)
		defer leases.Close()

		plan := planOf(t, leases, daily(1000))
		for range 1001 { // through batches to a denial
			_, err := plan.TakeContext(t.Context(), "k", 1)
			require.NoError(t, err)
		}
		inner, _ := plan.Unwrap().(*fleet.Guard)
		outer, guarded := weak.Make(plan), weak.Make(inner)
		leaseSleep(1250 * time.Millisecond)
		runtime.GC()
		assert.True(t, outer.Value() == nil)
		assert.True(t, guarded.Value() == nil)
	})
}
