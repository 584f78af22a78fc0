package stacks

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/weirtest"
)

// This file compares a stack whose Leases take batches with a bare store that is charged for
// just the calls that the stack admits. Batches come and go in the background, so the calls are
// seeded but the answers are not.

const (
	leasedSteps = 1500
	leasedKey   = "busy"
	maxBatch    = 16
	mostHeld    = 2 * maxBatch // by one node, which package fleet calls H
)

func leasedScenes() []scene {
	lone := func(name string, sized func(n int64) weir.Rule) scene {
		return sceneOf(name, 600, 700, 800, func(n int64) []weir.Rule { return []weir.Rule{sized(n)} })
	}
	return []scene{
		lone("token", func(n int64) weir.Rule { return weir.TokenBucket(1, time.Minute, n) }),
		lone("fixed", func(n int64) weir.Rule { return weir.FixedWindow(n, time.Hour) }),
		lone("sliding", func(n int64) weir.Rule { return weir.SlidingWindow(n, time.Hour) }),
	}
}

// A leasedRun is a stack, the store beneath it, and the bare store that it is measured by.
type leasedRun struct {
	t             *testing.T
	random        *rand.Rand
	stacked, bare complete // the limiters or their plans, whichever are being called
	excess        int64    // the most that the stack may admit beyond the rule
	denied        int
}

func compareWithinBounds(t *testing.T, newStore Factory, s Stack, sc scene) {
	clock := new(weirtest.Clock)
	store, bare := completeOf(t, newStore(t, sc.rules, clock)), completeOf(t, newStore(t, sc.rules, clock))
	// No denial is remembered once the clock has moved.
	stacked := completeOf(t, s.Wrap(t, store, fleet.LeaseConfig{Clock: clock, MaxBatch: maxBatch, Recheck: time.Microsecond}))
	stackedPlan, barePlan := planOf(t, stacked, sc.plan), planOf(t, bare, sc.plan)
	r := &leasedRun{t: t, random: randomFor(t)}
	if sc.rules[0].Burst > 0 {
		r.excess = mostHeld
	}
	stepsWithABatch := 0
	for step := range leasedSteps {
		if r.stacked, r.bare = stacked, bare; step/50%4 == 3 {
			r.stacked, r.bare = stackedPlan, barePlan
		}
		switch r.random.IntN(200) {
		case 0, 1:
			clock.Advance(time.Duration(r.random.IntN(1500)) * time.Millisecond)
		case 2:
			rules := [][]weir.Rule{sc.rules, sc.other}[r.random.IntN(2)]
			require.NoError(t, errors.Join(stacked.SetRules(rules...), bare.SetRules(rules...)))
		case 3:
			r.blockForAMoment()
		default:
			r.call()
		}
		if step%25 == 0 && r.used(store) > r.used(bare)+1 {
			stepsWithABatch++
		}
	}
	assert.Positive(t, stepsWithABatch)
	assert.Positive(t, r.denied)

	require.NoError(t, leasesIn(stacked).Close())
	if r.excess == 0 {
		assert.Equal(t, r.used(bare), r.used(store), "once the batches have been given back")
	}
	require.NoError(t, stacked.ResetContext(t.Context(), leasedKey))
	assert.Zero(t, r.used(stacked))
}

func leasesIn(b weir.Backend) *fleet.Leases {
	if l, ok := b.(*fleet.Leases); ok {
		return l
	}
	wrapper, _ := b.(interface{ Unwrap() weir.Backend })
	return leasesIn(wrapper.Unwrap())
}

func (r *leasedRun) usage(b complete) weir.Decision {
	usage, err := b.UsageContext(r.t.Context(), leasedKey)
	require.NoError(r.t, err)
	return usage[0]
}

func (r *leasedRun) used(b complete) int64 {
	d := r.usage(b)
	return d.Limit - d.Remaining + d.Debt
}

// left returns what the bare store has left, which is negative in debt.
func (r *leasedRun) left() int64 {
	d := r.usage(r.bare)
	return d.Remaining - d.Debt
}

// judge checks the stack's answer to a call that needs n units.
func (r *leasedRun) judge(call string, n int64, allowed bool) {
	if allowed {
		require.LessOrEqual(r.t, n, r.left()+r.excess, "%s passed", call)
		return
	}
	r.denied++
	require.Less(r.t, r.left(), n+mostHeld, "%s was denied", call)
}

// charge charges the bare store n units, whether or not it has them.
func (r *leasedRun) charge(n int64) {
	now, err := r.bare.PeekContext(r.t.Context(), leasedKey, 0)
	require.NoError(r.t, err)
	require.NoError(r.t, r.bare.SettleContext(r.t.Context(), leasedKey, weir.Decision{Allowed: true, UnixNano: now.UnixNano}, n))
}

// call makes one call on the stack, and charges the bare store what it came to.
func (r *leasedRun) call() {
	ways := []func(n int64) (cost int64){r.peek, r.wait, r.reserve, r.takeAll, r.acquire, r.takeAndSettle}
	ways = append(ways, slices.Repeat([]func(int64) int64{r.take}, 10)...)
	if cost := ways[r.random.IntN(len(ways))](1 + r.random.Int64N(2)); cost > 0 {
		r.charge(cost)
	}
}

func costIf(allowed bool, n int64) int64 {
	if allowed {
		return n
	}
	return 0
}

func (r *leasedRun) take(n int64) int64 {
	d, err := r.stacked.TakeContext(r.t.Context(), leasedKey, n)
	require.NoError(r.t, err)
	r.judge("Take", n, d.Allowed)
	return costIf(d.Allowed, n)
}

func (r *leasedRun) takeAndSettle(n int64) int64 {
	d, err := r.stacked.TakeContext(r.t.Context(), leasedKey, n)
	require.NoError(r.t, err)
	r.judge("Take", n, d.Allowed)
	require.NoError(r.t, r.stacked.SettleContext(r.t.Context(), leasedKey, d, -1))
	return costIf(d.Allowed, n-1)
}

func (r *leasedRun) peek(n int64) int64 {
	d, err := r.stacked.PeekContext(r.t.Context(), leasedKey, n)
	require.NoError(r.t, err)
	r.judge("Peek", n, d.Allowed)
	require.InDelta(r.t, r.used(r.bare), r.used(r.stacked), mostHeld, "Usage")
	return 0
}

func (r *leasedRun) wait(n int64) int64 {
	if r.left() < n+mostHeld {
		return 0 // it might sleep
	}
	ctx, cancel := context.WithTimeout(r.t.Context(), patience)
	defer cancel()
	_, err := r.stacked.WaitContext(ctx, leasedKey, n)
	require.NoError(r.t, err)
	return n
}

func (r *leasedRun) reserve(n int64) int64 {
	reservation, err := r.stacked.ReserveContext(r.t.Context(), leasedKey, n, 0)
	require.NoError(r.t, err)
	if r.stacked.Rules()[0].Burst == 0 {
		require.False(r.t, reservation.OK(), "only a bucket makes reservations")
		return 0
	}
	r.judge("Reserve", n, reservation.OK())
	if r.random.IntN(2) == 0 {
		require.NoError(r.t, reservation.CancelContext(r.t.Context()))
		return 0
	}
	return costIf(reservation.OK(), n)
}

// takeAll takes with some Leave, beside a free claim or one that can never pass.
func (r *leasedRun) takeAll(n int64) int64 {
	leave, otherCost := 100*r.random.Int64N(2), -r.random.Int64N(2)
	each := make([]weir.Decision, 2)
	d, err := weir.TakeEach(r.t.Context(), each,
		weir.Claim{Backend: r.stacked, Key: leasedKey, N: n, Leave: leave}, weir.Claim{Backend: r.stacked, Key: "other", N: otherCost})
	require.NoError(r.t, err)
	r.judge("TakeAll", n+leave, each[0].Allowed)
	require.Equal(r.t, each[0].Allowed && otherCost == 0, d.Allowed)
	return costIf(d.Allowed, n)
}

func (r *leasedRun) acquire(n int64) int64 {
	ticket, err := weir.Acquire(r.t.Context(), weir.Claim{Backend: r.stacked, Key: leasedKey, N: n})
	require.NoError(r.t, err)
	r.judge("Acquire", n, ticket.Allowed)
	cost := r.random.Int64N(4)
	require.NoError(r.t, ticket.Settle(0, cost))
	return costIf(ticket.Allowed, cost)
}

func (r *leasedRun) blockForAMoment() {
	require.NoError(r.t, r.stacked.BlockContext(r.t.Context(), leasedKey, time.Hour))
	d, err := r.stacked.TakeContext(r.t.Context(), leasedKey, 1)
	require.NoError(r.t, err)
	require.Equal(r.t, weir.ReasonBlocked, d.Reason)
	require.NoError(r.t, r.stacked.BlockContext(r.t.Context(), leasedKey, 0))
}
