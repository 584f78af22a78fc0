package monitor_test

import (
	"context"
	"math/rand/v2"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/monitor"
)

// A routedRun is what a series of requests has been told, and what the monitors made of it.
type routedRun struct {
	allowed []bool
	rules   [][]monitor.RuleCounts
	refunds []int64
}

// playRequests makes random requests on two monitors and a plan, through the backends that
// route returns for them. Shadow mode comes and goes, also between a claim and its settlement.
func playRequests(t *testing.T, seed uint64, route func(weir.Backend) weir.Backend) (run routedRun) {
	synctest.Test(t, func(t *testing.T) {
		ctx, rng := t.Context(), rand.New(rand.NewPCG(seed, 1))
		tokens := watch(t, limiter(t, weir.TokenBucket(1, time.Minute, 12).Named("burst"), weir.FixedWindow(20, time.Hour)), monitor.Config{})
		streams := watch(t, limiter(t, weir.Concurrency(3, 24*time.Hour)), monitor.Config{})
		plans := []weir.Backend{route(tokens), route(planOf(t, tokens, weir.FixedWindow(25, time.Hour).Named("pro")))}
		monitors := []*monitor.Monitor{tokens, streams}
		for range 400 {
			time.Sleep(time.Duration(rng.IntN(60)) * time.Second)
			key := strconv.Itoa(rng.IntN(3))
			claims := []weir.Claim{{Backend: plans[rng.IntN(2)], Key: key, N: 1 + rng.Int64N(4)}, {Backend: route(streams), Key: key, N: 1}}
			ticket, err := weir.Acquire(ctx, claims...)
			require.NoError(t, err)
			run.allowed = append(run.allowed, ticket.Allowed)
			if rng.IntN(10) == 0 {
				monitors[rng.IntN(2)].SetShadow(rng.IntN(3) == 0)
			}
			switch cost := rng.Int64N(6); {
			case !ticket.Allowed:
			case rng.IntN(2) == 0:
				require.NoError(t, ticket.Settle(0, cost))
			case cost == 0:
				require.NoError(t, ticket.Cancel())
			default:
				require.NoError(t, claims[0].Backend.SettleContext(ctx, key, ticket.Decisions()[0], cost-claims[0].N))
			}
			require.NoError(t, ticket.Release())
		}
		for _, m := range monitors {
			s := m.Snapshot()
			run.rules, run.refunds = append(run.rules, s.Rules), append(run.refunds, s.Refunds)
		}
	})
	return run
}

// A wrapper around a monitor keeps every call from going round the monitor's interceptor.
func TestCountsAreTheSameByObserverAndByInterceptor(t *testing.T) {
	for seed := range uint64(5) {
		observed := playRequests(t, seed, func(b weir.Backend) weir.Backend { return b })
		intercepted := playRequests(t, seed, func(b weir.Backend) weir.Backend {
			return weir.Wrap(b, func(ctx context.Context, c *weir.Call) { c.Next(ctx) })
		})
		require.Equal(t, intercepted, observed, "seed %d", seed)

		var denied, shadowed int64
		require.Len(t, observed.rules[0], 3)
		for _, rule := range observed.rules[0] {
			require.Positive(t, rule.Allowed, "seed %d, rule %s", seed, rule.Rule)
			denied, shadowed = denied+rule.Denied.Total(), shadowed+rule.Shadowed.Total()
		}
		require.Positive(t, min(denied, shadowed, observed.refunds[0], observed.refunds[1]), "seed %d", seed)
	}
}
