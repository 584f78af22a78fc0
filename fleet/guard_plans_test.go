package fleet_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
)

func rulesOf(t *testing.T, texts ...string) (rules []weir.Rule) {
	t.Helper()
	for _, text := range texts {
		r, err := weir.ParseRule(text)
		require.NoError(t, err)
		rules = append(rules, r)
	}
	return rules
}

// duringOutage gives test one of three nodes' Guards, whose backend is down.
func duringOutage(t *testing.T, rules []weir.Rule, test func(*testing.T, guardRig)) {
	synctest.Test(t, func(t *testing.T) {
		backend := &outageBackend{limiter: leaseLimiter(t, nil, rules...)}
		backend.refuse.Store(true)
		guard, err := fleet.NewGuard(backend, fleet.GuardConfig{Nodes: 3})
		require.NoError(t, err)
		defer guard.Close()
		test(t, guardRig{guard, t, backend})
	})
}

// downPlan is plan with a backend that is down.
func (g guardRig) downPlan(texts ...string) guardRig {
	plan := g.plan(rulesOf(g.t, texts...)...)
	plan.backend.refuse.Store(true)
	return plan
}

func (g guardRig) setRules(texts ...string) {
	require.NoError(g.t, g.backend.limiter.SetRules(rulesOf(g.t, texts...)...))
}

func TestFallbackOfAPlanFollowsItsParentsRules(t *testing.T) {
	duringOutage(t, rulesOf(t, "quota=30/day"), func(t *testing.T, g guardRig) {
		plan := g.downPlan("60/day")
		require.Equal(t, 8, plan.passes("k", 8))

		g.setRules("burst=15/min fixed", "quota=30/day")
		assert.Equal(t, 5, plan.passes("k", 30), "the added rule applies")
		d := plan.take("k", 1)
		assert.Equal(t, "burst", d.Rule)
		assert.EqualValues(t, 0, d.RuleIndex)

		g.setRules("quota=30/day", "burst=300/min fixed")
		assert.Equal(t, 7, plan.passes("k", 30), "each rule keeps its usage, and the plan its share of 20")
		assert.Equal(t, "quota", plan.take("k", 1).Rule)

		g.setRules("burst=300/min fixed")
		assert.Equal(t, 88, plan.passes("k", 200), "the plan's rule goes with its parent's")
	})
}

// Among three nodes the shares of 10/s and 300/s have periods of 3 s and 1 s, and those of
// 12/s and 400/s have the same periods the other way round.
func TestFallbackPairsAPlanAsTheBackendDoesWhateverItsShares(t *testing.T) {
	duringOutage(t, rulesOf(t, "10/s burst 30", "300/s burst 60"), func(t *testing.T, g guardRig) {
		plan := g.downPlan("12/s burst 36", "400/s burst 90")
		assert.Equal(t, 12, plan.passes("k", 20))
		d := plan.take("k", 1)
		assert.EqualValues(t, 0, d.RuleIndex)
		assert.Empty(t, d.Rule)
		time.Sleep(500 * time.Millisecond)
		assert.Equal(t, 2, plan.passes("k", 20))
	})
}

// The share of 31/min has a period of three minutes, and so has the share of 300/3m.
func TestFallbackPairsNewRulesAsTheBackendDoesWhateverItsShares(t *testing.T) {
	duringOutage(t, rulesOf(t, "31/min"), func(t *testing.T, g guardRig) {
		require.Equal(t, 10, g.passes("k", 20))
		g.setRules("300/3m", "32/min")
		assert.Zero(t, g.passes("k", 20), "the rule for a minute keeps its usage")
	})
}

func TestFallbackFollowsChangesThatItSeesOnlyTogether(t *testing.T) {
	duringOutage(t, rulesOf(t, "quota=30/day", "burst=300/min fixed"), func(t *testing.T, g guardRig) {
		plan := g.downPlan("quota=60/day")
		taken := plan.take("k", 8)
		require.True(t, taken.Allowed)
		require.NoError(t, g.BlockContext(t.Context(), "banned", time.Hour))

		// A limiter with plans would refuse these two as one change.
		g.setRules("quota=30/day")
		g.setRules("quota=30/day", "burst=300/min sliding")
		assert.Equal(t, 12, plan.passes("k", 30))
		assert.Zero(t, g.passes("k", 30))
		assert.Equal(t, weir.ReasonBlocked, plan.take("banned", 1).Reason)
		require.NoError(t, plan.SettleContext(t.Context(), "k", taken, -3))
		assert.Equal(t, 3, plan.passes("k", 30))
	})
}

func TestFallbackRefundsNoMoreThanItsChargeStillCounts(t *testing.T) {
	duringOutage(t, rulesOf(t, "api=300/min"), func(t *testing.T, g guardRig) {
		taken := g.take("k", 50)
		require.True(t, taken.Allowed)
		time.Sleep(24 * time.Second) // refills 40
		require.Equal(t, 90, g.passes("k", 200))
		require.NoError(t, g.SettleContext(t.Context(), "k", taken, -50))
		assert.Equal(t, 10, g.passes("k", 200))
	})
}
