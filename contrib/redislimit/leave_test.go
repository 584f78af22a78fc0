package redislimit_test

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/weirtest"
)

// pacing returns b behind a wrapper that makes every take a paced one.
func pacing(b weir.Backend) weir.Backend {
	return weir.Wrap(b, func(ctx context.Context, c *weir.Call) {
		c.Paced = c.Op == weir.OpTake
		c.Next(ctx)
	})
}

func TestLeaveAndPacingDecideAsLocally(t *testing.T) {
	t.Parallel()
	open, seen := clients["valkey-go"](t, startRedis(t).addr, false), map[weir.Reason]int{}
	for seed, texts := range [][]string{
		{"7/min burst 10"}, {"7/min leaky burst 10"}, {"10/min fixed"}, {"10/min sliding"}, {"10/min log"},
		{"10/day"}, {"10/1m concurrent"}, {"7/min leaky burst 12", "10/min log"}, {"7/min burst 10", "30/min leaky burst 12"},
	} {
		r, clock := rand.New(rand.NewPCG(uint64(seed), 1)), new(weirtest.Clock)
		local, err := weir.New(weir.Config{Rules: rules(t, texts...), Clock: clock, SweepInterval: -1, MaxKeys: 1024})
		require.NoError(t, err)
		remote := open.must(t, redislimit.Config{Prefix: newPrefix(), Rules: local.Rules(), Clock: clock})
		for step := range 200 {
			c := weir.Claim{Key: "k", N: pick[int64](r, -1, 0, 1, 1, 1, 2, 4), Leave: pick[int64](r, 0, 1, 3, 6, 9, 10, math.MaxInt64)}
			isPaced := r.IntN(2) == 0
			decide := func(b weir.Backend) weir.Decision {
				if c.Backend = b; isPaced {
					c.Backend = pacing(b)
				}
				d, err := weir.TakeAll(t.Context(), c)
				require.NoError(t, err)
				d.RetryAfter, d.ResetAfter = roundUp(d.RetryAfter), roundUp(d.ResetAfter)
				return d
			}
			want := decide(local)
			require.Equal(t, want, decide(remote), "%v, step %d: cost %d, leave %d, paced %v", texts, step, c.N, c.Leave, isPaced)
			seen[want.Reason]++
			clock.Advance(pick(r, 0, 0, time.Second, 9*time.Second, min(want.RetryAfter, time.Hour)))
		}
		require.NoError(t, local.Close())
	}
	for _, reason := range []weir.Reason{weir.ReasonNone, weir.ReasonLimited, weir.ReasonImpossible} {
		require.Greater(t, seen[reason], 100, reason)
	}
}

func TestRacingClaimsNeverTouchWhatTheyLeave(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	for a := range weir.AlgorithmSlidingLog + 1 {
		clock, key := new(weirtest.Clock), a.String()
		nodes := []weir.Backend{s.dial(t, clock, hourly(a, 100)), s.dial(t, clock, hourly(a, 100))}
		var passed atomic.Int64
		var wg sync.WaitGroup
		for i := range 300 {
			wg.Go(func() {
				d, err := weir.TakeAll(t.Context(), weir.Claim{Backend: nodes[i%2], Key: key, N: 1, Leave: 30})
				assert.NoError(t, err)
				assert.GreaterOrEqual(t, d.Remaining, int64(30))
				if d.Allowed {
					passed.Add(1)
				}
			})
		}
		wg.Wait()
		require.EqualValues(t, 70, passed.Load(), a)
		require.EqualValues(t, 30, drain(t, nodes[0], key), a)
	}
}

func TestLeaveOfOneClaimHoldsBackTheOthers(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	open := clients["valkey-go"](t, s.addr, false)
	for _, singly := range []bool{false, true} {
		for i, leave := range []int64{9, 9, 21} {
			claims := gatewayClaims(func(prefix string, rule weir.Rule) weir.Backend {
				return open.must(t, redislimit.Config{Prefix: fmt.Sprint(prefix, i, singly), Rules: []weir.Rule{rule}, DisableBatching: singly, DisableMigration: true})
			})
			claims[i].Leave = leave
			d, err := weir.TakeAll(t.Context(), claims...)
			require.NoError(t, err)
			require.True(t, d.Allowed)

			before := s.scriptCalls(t)
			d, err = weir.TakeAll(t.Context(), claims...)
			require.NoError(t, err)
			require.Equal(t, weir.ReasonLimited, d.Reason)
			require.EqualValues(t, i, d.Claim)
			require.True(t, singly || s.scriptCalls(t) == before+1, "nothing had to be given back")

			claims[i].Leave = 100
			d, err = weir.TakeAll(t.Context(), claims...)
			require.NoError(t, err)
			require.Equal(t, weir.ReasonImpossible, d.Reason)
			require.Equal(t, []int64{9, 9, 60}, remaining(t, claims))
		}
	}
}

func TestLeaveCountsAnEarlierClaimOnAnotherPlan(t *testing.T) {
	t.Parallel()
	open := clients["valkey-go"](t, startRedis(t).addr, false)
	for _, singly := range []bool{false, true} {
		parent := open.must(t, redislimit.Config{Prefix: newPrefix(), Rules: rules(t, "1/h burst 10"), DisableBatching: singly})
		claims := []weir.Claim{{Backend: parent, Key: "k", N: 2}, {Backend: planOf(t, parent, rules(t, "1/h burst 12")...), Key: "k", N: 3}}
		for _, leave := range []int64{8, 7} {
			claims[1].Leave = leave
			d, err := weir.TakeAll(t.Context(), claims...)
			require.NoError(t, err)
			require.Equal(t, leave == 7, d.Allowed)
		}
		require.Equal(t, []int64{5, 7}, remaining(t, claims))
	}
}
