package apitest

import (
	"math"
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
	"github.com/weir/weir/weirtest"
)

// These tests are of limits of 0 and unlimited. Package weirtest has those that any backend must pass.

var everyShape = []string{"/hour token", "/hour leaky", "/hour fixed", "/hour sliding", "/hour log", "/month", "/hour concurrent"}

func TestExtremeRulesAsText(t *testing.T) {
	all := weir.TokenBucket(weir.Unlimited, time.Second, weir.Unlimited)
	for text, want := range map[string]weir.Rule{
		" Unlimited":              all,
		"unlimited=unlimited":     all.Named("unlimited"),
		"unlimited-per-user=5/s":  weir.TokenBucket(5, time.Second, 5).Named("unlimited-per-user"),
		"unlimited/s burst=0":     weir.TokenBucket(weir.Unlimited, time.Second, 0),
		"unlimited/month":         weir.Calendar(weir.Unlimited, weir.Month, nil),
		"unlimited/min sliding":   weir.SlidingWindow(weir.Unlimited, time.Minute),
		"unlimited/1m concurrent": weir.Concurrency(weir.Unlimited, time.Minute),
		"0.0/s":                   weir.PerSecond(0, 0),
		"0/s burst 7":             weir.PerSecond(0, 7),
		"0/month":                 weir.Calendar(0, weir.Month, nil),
	} {
		require.Equal(t, []weir.Rule{want, want}, rulesIn(t, text, want.String()), text)
		require.Equal(t, want.Limit, want.Capacity(), text)
	}
	require.Equal(t, "unlimited/s", all.String())
	require.Equal(t, []weir.Rule{all, all}, []weir.Rule{weir.PerSecond(math.Inf(1), -1), weir.PerSecond(math.MaxFloat64, 5)})
}

func TestUnlimitedWindowsStayInTheKernel(t *testing.T) {
	for _, shape := range everyShape[2:6] {
		r := &kernelRig{T: t}
		rules := rulesIn(t, "600/min", "unlimited"+shape)
		own, lone, plan := r.limiter(rules...), r.limiter(rules[1]), planOf(t, r.limiter(rulesIn(t, "60/min", "5"+shape)...), rules...)
		joint := claiming(weir.Claim{Backend: own, Key: "k", N: 1}, weir.Claim{Backend: lone, Key: "k", N: 1}, weir.Claim{Backend: plan, Key: "k", N: 1})
		require.True(t, joint())
		for i, call := range []func() bool{joint, allowing(own, true), taking(lone, true), taking(plan, true), peeking(plan)} {
			assert.True(t, r.staysInKernel(call), "%s, call %d", shape, i)
		}
	}
}

// The periods are so short that the counts often saturate.
func TestKernelAgreesWithTheGeneralPathOnExtremeRules(t *testing.T) {
	shapes := []string{"/us token", "/us leaky", "/us fixed", "/us sliding", "/us log"}
	costs := []int64{0, 1, 1, 2, 7, 9000, 19_999, 20_001, weir.Unlimited}
	saturated := 0
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		names := []string{"a=", "b=", "c="}[:1+seed%3]
		own := random.Perm(len(shapes))
		numbers := func() (rules []weir.Rule) {
			for i, name := range names {
				limit := []string{"0", "10", "10000", "unlimited", "unlimited", "unlimited"}[random.IntN(6)]
				rules = append(rules, rulesIn(t, name+limit+shapes[own[i]])...)
			}
			return rules
		}
		first := numbers()
		rigs := []*testrig.Rig{testrig.Path(weir.New).Rules(t, first...), testrig.Path(testrig.NewFast).Rules(t, first...)}
		callers := [2][]*weir.Limiter{{rigs[0].Limiter}, {rigs[1].Limiter}}
		var last weir.Decision
		for step := range 200 {
			op, n, caller, rules := random.IntN(24), costs[random.IntN(len(costs))], random.IntN(len(callers[0])), numbers()
			var got [2][]weir.Decision
			for i, rig := range rigs {
				l, d := callers[i][caller], weir.Decision{}
				switch {
				case op == 0:
					require.NoError(t, l.SetRules(rules...))
				case op == 1 && seed%2 == 0:
					callers[i] = append(callers[i], planOf(t, l, rules...))
				case op < 4:
					rig.Clock.Advance(time.Duration(n % 700))
				case op < 6:
					l.Settle("k", last, n*int64(2*op-9))
				case op < 9:
					d = l.Peek("k", n)
				case op < 13:
					d, _ = weir.TakeAll(t.Context(), weir.Claim{Backend: l, Key: "k", N: n, Leave: int64(op % 2)}, weir.Claim{Backend: l, Key: "other", N: 1})
				default:
					d = l.Take("k", n)
				}
				got[i] = append(l.Usage("k"), d)
			}
			require.Equal(t, got[0], got[1], "seed %d, step %d: op %d of %d under %v", seed, step, op, n, callers[0][caller].Rules())
			if d := got[0][len(names)]; d.Allowed && op >= 13 {
				last = d
			}
			if got[0][0].Remaining == weir.Unlimited-20_000 {
				saturated++
			}
		}
	}
	require.Greater(t, saturated, 100)
}

func TestASaturatedWindowStillPasses(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		for _, shape := range everyShape[2:] {
			r := p.Rules(t, rulesIn(t, "unlimited"+shape)...)
			r.SetUsage("k", weir.Unlimited)
			most := unitsUsed(r.Limiter, "k")
			require.True(t, r.Peek("k", 1).Allowed && r.Allow("k"), shape)
			require.Equal(t, 2*min(10*int64(r.Rules()[0].Period), 1e15), most, shape)
			require.Equal(t, most, unitsUsed(r.Limiter, "k"), shape)
		}
	})
}

func TestAWaiterFailsBehindAnotherPlansWhenItsLimitBecomesZero(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, start := limiterOf(t, configOf(t, nil, "1/hour")), time.Now()
		plan, results := planOf(t, l, l.Rules()...), make(chan error)
		l.Allow("k")
		for _, caller := range []*weir.Limiter{l, plan} {
			go func() { results <- caller.Wait(t.Context(), "k", 1) }()
			synctest.Wait()
		}
		require.NoError(t, plan.SetRules(weir.PerSecond(0, 0)))
		require.ErrorIs(t, <-results, weir.ErrImpossible)
		require.Zero(t, time.Since(start))
		require.NoError(t, <-results)
	})
}

func TestUsageSurvivesExtremeRulesInSnapshotsAndMoves(t *testing.T) {
	for _, shape := range everyShape[:6] {
		for _, limit := range []string{"0", "unlimited"} {
			clock := weirtest.NewClock(savedAt)
			finite, extreme := configOf(t, clock, "10"+shape), configOf(t, clock, limit+shape)
			want := int64(7)
			if limit != "0" && finite.Rules[0].Burst > 0 {
				want = 0
			}
			l := limiterOf(t, finite)
			l.SetUsage("k", 7)
			between := restored(t, extreme, saved(t, l))
			between.Sweep()
			require.Equal(t, want, unitsUsed(between, "k"), limit+shape)
			require.Equal(t, want, unitsUsed(restored(t, finite, saved(t, restored(t, extreme, saved(t, between)))), "k"), limit+shape)

			moved, back := limiterOf(t, extreme), limiterOf(t, finite)
			l.Move("k", moved)
			moved.SetUsage("set", 7)
			for _, key := range []string{"k", "set"} {
				moved.Move(key, back)
				require.Equal(t, want, unitsUsed(back, key), limit+shape)
			}

			parent := limiterOf(t, extreme)
			planOf(t, parent, finite.Rules...).Take("k", 7)
			require.EqualValues(t, 7, unitsUsed(planOf(t, restored(t, extreme, saved(t, parent)), finite.Rules...), "k"), limit+shape)
		}
	}
}

func TestReshapingToZeroForgivesNothing(t *testing.T) {
	l := limiterOf(t, configOf(t, weirtest.NewClock(savedAt), "a=10/month"))
	planOf(t, l, rulesIn(t, "unlimited/month")...).Take("k", 500)
	for _, text := range []string{"a=0/month", "a=0/30d token", "a=0/30d log", "a=10/month"} {
		require.NoError(t, l.Reshape(rulesIn(t, text)...))
		require.EqualValues(t, 500, unitsUsed(l, "k"), text)
	}
}

func TestExtremeRulesEvictTheLeastUsed(t *testing.T) {
	for _, text := range []string{"0/month", "0/min", "unlimited/month"} {
		c := configOf(t, weirtest.NewClock(savedAt), text)
		c.MaxKeys = 100
		l := limiterOf(t, c)
		l.SetUsage("heavy", 1000)
		for i := range 10_000 {
			l.SetUsage(testrig.Key("k", i), 1)
		}
		require.Positive(t, l.Stats().Evicted, text)
		require.EqualValues(t, 1000, unitsUsed(l, "heavy"), text)
	}
}

func TestQueuedWaitersFollowExtremeRules(t *testing.T) {
	for _, shape := range everyShape {
		for limit, want := range map[string]error{"0": weir.ErrImpossible, "unlimited": nil} {
			synctest.Test(t, func(t *testing.T) {
				l, start := limiterOf(t, configOf(t, nil, "5"+shape)), time.Now()
				open := planOf(t, l, rulesIn(t, "unlimited"+shape)...)
				ticket, results := acquire(t, claimOn(l, 5)), make(chan error)
				for range 3 {
					go func() { results <- l.Wait(t.Context(), "k", 1) }()
				}
				synctest.Wait()
				require.NoError(t, open.Wait(t.Context(), "k", 100))
				_, err := weir.WaitAll(t.Context(), claimOn(open, 1), weir.Claim{Backend: open, Key: "other", N: 1})
				require.NoError(t, err)
				if r := open.Reserve("k", 100, 0); l.Rules()[0].Burst > 0 {
					require.Zero(t, r.Delay(), shape)
				}
				require.NoError(t, l.SetRules(rulesIn(t, limit+shape)...))
				for range 3 {
					require.ErrorIs(t, <-results, want, shape)
				}
				require.Zero(t, time.Since(start), shape)
				require.NoError(t, ticket.Cancel())
			})
		}
	}
}

func TestTicketIsRenewedAndReleasedUnderExtremeRules(t *testing.T) {
	for _, limit := range []int64{0, weir.Unlimited} {
		clock := weirtest.NewClock(savedAt)
		l := limiterOf(t, configOf(t, clock, "5/1m concurrent"))
		ticket := acquire(t, claimOn(l, 3))
		require.NoError(t, l.SetRules(weir.Concurrency(limit, time.Minute)))
		for range 20 {
			clock.Advance(15 * time.Second)
		}
		require.EqualValues(t, 3, unitsUsed(l, "k"))
		require.NoError(t, ticket.Release())
		require.Zero(t, unitsUsed(l, "k"))
	}
}
