package apitest

import (
	"bytes"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
	"github.com/weir/weir/weirtest"
)

// onOwnRules is onRules without the run under a plan.
func onOwnRules(t *testing.T, rules string, test func(t *testing.T, r *testrig.Rig)) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) { test(t, p.Rules(t, rulesOf(t, rules)...)) })
}

// changesOfRules are the three ways in which the key "k" comes under other rules.
var changesOfRules = map[string]func(t *testing.T, r *testrig.Rig, rules []weir.Rule) *weir.Limiter{
	"SetRules": func(t *testing.T, r *testrig.Rig, rules []weir.Rule) *weir.Limiter {
		require.NoError(t, r.SetRules(rules...))
		return r.Limiter
	},
	"Restore": func(t *testing.T, r *testrig.Rig, rules []weir.Rule) *weir.Limiter {
		var saved bytes.Buffer
		require.NoError(t, r.Save(&saved))
		l, err := weir.Restore(weir.Config{Rules: rules, Clock: r.Clock, SweepInterval: -1}, &saved)
		require.NoError(t, err)
		return l
	},
	"Move": func(t *testing.T, r *testrig.Rig, rules []weir.Rule) *weir.Limiter {
		l, err := weir.New(weir.Config{Rules: rules, Clock: r.Clock, SweepInterval: -1})
		require.NoError(t, err)
		r.Move("k", l)
		return l
	},
}

func TestEveryChangeOfRulesKeepsTheSameUsage(t *testing.T) {
	for _, c := range []struct {
		from  string
		spend int64
		to    []string
		used  int64 // under the last rule
	}{
		{"1000/month", 1000, []string{"10/s, 1200/month"}, 1000},
		{"q=10/day fixed", 9, []string{"q=10/day calendar"}, 9},
		{"q=10/day calendar", 9, []string{"q=10/day calendar Europe/Paris"}, 9},
		{"10/day calendar", 9, []string{"10/day log", "10/day token", "10/day sliding"}, 9},
		{"1000/day token", 700, []string{"1000/day"}, 700},
		{"q=100/min fixed", 70, []string{"q=500/hour fixed"}, 70},
		{"q=500/hour fixed", 70, []string{"q=100/min fixed"}, 0},
		{"1000000/month", 900_000, []string{"1000/month", "1000000/month"}, 900_000},
		{"1000/hour log", 900, []string{"10/hour log", "1000/hour log"}, 900},
		{"1000/hour", 900, []string{"10/hour", "1000/hour"}, 20},
		{"1000/hour fixed", 900, []string{"10/hour"}, 20},
	} {
		for name, change := range changesOfRules {
			t.Run(c.from+" to "+c.to[0]+" by "+name, func(t *testing.T) {
				onOwnRules(t, c.from, func(t *testing.T, r *testrig.Rig) {
					require.True(t, r.Take("k", c.spend).Allowed)
					for _, rules := range c.to {
						r.Limiter = change(t, r, rulesOf(t, rules))
					}
					usage := r.Usage("k")
					last := usage[len(usage)-1]
					require.Equal(t, c.used, last.Limit-last.Remaining+last.Debt)
				})
			})
		}
	}
}

func TestLoweredBucketIsNotCutOnceThereArePlans(t *testing.T) {
	for name, change := range changesOfRules {
		t.Run(name, func(t *testing.T) {
			onRules(t, "1000/hour", func(t *testing.T, r *testrig.Rig) {
				require.True(t, planOf(t, r.Limiter, rulesOf(t, "5000/hour")...).Take("k", 4000).Allowed)
				require.EqualValues(t, 4000, unitsUsed(change(t, r, rulesOf(t, "10/hour")), "k"))
			})
		})
	}
}

func TestUnitsStayOutAndCanBeReleasedWhenTheHoldChanges(t *testing.T) {
	for _, hold := range []time.Duration{time.Minute, time.Hour} {
		onOwnRules(t, "20/10m concurrent", func(t *testing.T, r *testrig.Rig) {
			taken := r.At(5*time.Minute).Take("k", 20)
			require.NoError(t, r.At(12*time.Minute).SetRules(weir.Concurrency(20, hold)))
			require.False(t, r.Allow("k"))
			r.Settle("k", taken, -15)
			require.EqualValues(t, 15, testrig.Drain(r.Limiter, "k"))
		})
	}
}

func TestRefundSkipsARuleThatWasNotCharged(t *testing.T) {
	for _, c := range [][2]string{{"5/1h concurrent", "5/hour"}, {"5/hour", "5/1h concurrent"}} {
		for _, later := range []time.Duration{0, time.Second} {
			onOwnRules(t, c[0], func(t *testing.T, r *testrig.Rig) {
				old := r.Take("k", 1)
				require.NoError(t, r.At(later).SetRules(rulesOf(t, c[1])...))
				fresh := r.Take("k", 5)
				r.Settle("k", old, -1)
				require.False(t, r.Allow("k"))
				r.Settle("k", fresh, -1)
				require.True(t, r.Allow("k"))
			})
		}
	}
}

func TestDebtsOfABucketAddUp(t *testing.T) {
	onRules(t, "10000/hour", func(t *testing.T, r *testrig.Rig) {
		var taken [20]weir.Decision
		for i := range taken {
			taken[i] = r.Take("k", 500)
		}
		for _, d := range taken {
			r.Settle("k", d, 4500)
		}
		require.Equal(t, 10*time.Hour, r.Peek("k", 0).ResetAfter)
	})
}

func TestSettleUnderASmallPlanForgivesNothing(t *testing.T) {
	onRules(t, "100/hour", func(t *testing.T, r *testrig.Rig) {
		large := planOf(t, r.Limiter, rulesOf(t, "10000/hour")...)
		first := r.Take("k", 1)
		require.True(t, large.Take("k", 9000).Allowed)
		r.Settle("k", first, 1)
		require.EqualValues(t, 998, large.Peek("k", 0).Remaining)
	})
}

func TestUpgradedKeyWaitsAtItsNewRate(t *testing.T) {
	onRules(t, "100/hour", func(t *testing.T, r *testrig.Rig) {
		fast := planOf(t, r.Limiter, rulesOf(t, "100/s burst 100")...)
		testrig.Drain(r.Limiter, "k")
		require.Equal(t, 500*time.Millisecond, fast.Take("k", 50).RetryAfter)
		r.At(500 * time.Millisecond)
		require.True(t, fast.Take("k", 50).Allowed)
	})
}

func TestPlanGivesOnlyWhatDiffersAndFollowsItsParent(t *testing.T) {
	onOwnRules(t, "second=10/s, hour=1000/hour", func(t *testing.T, r *testrig.Rig) {
		require.True(t, r.Take("k", 10).Allowed)
		reordered := planOf(t, r.Limiter, rulesOf(t, "hour=5000/hour, second=50/s")...)
		require.Equal(t, rulesOf(t, "second=50/s, hour=5000/hour"), reordered.Rules())
		require.Equal(t, reordered.Rules(), planOf(t, r.Limiter, rulesOf(t, "5000/hour, 50/s")...).Rules())
		require.Equal(t, rulesOf(t, "second=7/min, hour=9/s"), planOf(t, r.Limiter, rulesOf(t, "7/min, 9/s")...).Rules(), "by position")

		pro := planOf(t, r.Limiter, rulesOf(t, "2000/hour")...)
		tenant := planOf(t, pro, rulesOf(t, "99/s")...)
		require.NoError(t, r.SetRules(rulesOf(t, "15/month, hour=1000/hour, second=20/s")...))
		require.Equal(t, rulesOf(t, "15/month, hour=2000/hour, second=20/s"), pro.Rules())
		require.EqualValues(t, 15, testrig.Drain(tenant, "k"))

		require.NoError(t, pro.SetRules(rulesOf(t, "3000/hour")...))
		require.Equal(t, rulesOf(t, "15/month, hour=3000/hour, second=99/s"), tenant.Rules())
		require.NoError(t, r.SetRules(rulesOf(t, "hour=1000/hour")...))
		require.Equal(t, rulesOf(t, "hour=3000/hour"), tenant.Rules())
		require.EqualValues(t, 25, unitsUsed(tenant, "k"))
	})
}

func TestRefundGivesABucketOnlyWhatStillCounts(t *testing.T) {
	stored := func(d weir.Decision) weir.Decision {
		return weir.Decision{Allowed: d.Allowed, UnixNano: d.UnixNano, Spread: d.Spread}
	}
	onRules(t, "1000/min", func(t *testing.T, r *testrig.Rig) {
		old := r.Take("k", 900)
		require.True(t, r.At(2*time.Minute).Take("k", 1000).Allowed)
		r.Settle("k", old, -900)
		r.Settle("k", stored(old), -900)
		require.False(t, r.Allow("k"))

		// Half a minute refills 500 of the 900.
		for key, want := range map[string]int64{"whole": 400, "stored": 500} {
			d := r.Take(key, 900)
			r.Clock.Advance(30 * time.Second)
			require.True(t, r.Take(key, 600).Allowed)
			if key == "stored" {
				d = stored(d)
			}
			r.Settle(key, d, -900)
			require.Equal(t, want, r.Peek(key, 0).Remaining, key)
		}
	})
}

func TestSlidingWindowTakesARefundForAsLongAsItWeighs(t *testing.T) {
	onRules(t, "10000/hour sliding", func(t *testing.T, r *testrig.Rig) {
		for key, advanced := range map[string]int64{"quiet": 0, "busy": 1} {
			taken := r.At(r.Clock.Now().Sub(r.Start).Truncate(time.Hour)+time.Hour-1).Take(key, 8000)
			r.Clock.Advance(2)
			r.Take(key, advanced)
			r.Settle(key, taken, -7900)
			require.Equal(t, 9900-advanced, r.Peek(key, 0).Remaining, key)
		}
	})
}

func TestTakeAllAcrossAnEdgeCanBeSettled(t *testing.T) {
	for _, rule := range []string{"5/min fixed", "5/min sliding", "5/day calendar", "5/1m concurrent"} {
		testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
			edge, straddled := time.Date(2030, 1, 2, 0, 0, 0, 0, time.UTC), false
			for lead := range int64(12) { // the edge comes after that many readings
				var readings, step atomic.Int64
				c := weir.Config{Rules: rulesOf(t, rule), SweepInterval: -1, Clock: funcClock(func() time.Time {
					return edge.Add(time.Duration(readings.Add(step.Load())-lead-1) * time.Microsecond)
				})}
				var claims []weir.Claim
				for range 2 {
					l, err := p(c)
					require.NoError(t, err)
					l.Settle("k", l.Take("k", 1), -1)
					claims = append(claims, weir.Claim{Backend: l, Key: "k", N: 2})
				}
				step.Store(1)
				d, err := weir.TakeAll(t.Context(), claims...)
				require.NoError(t, err)
				require.True(t, d.Allowed)
				straddled = straddled || lead > 0 && d.Time().After(edge)
				for _, claim := range claims {
					require.NoError(t, claim.Backend.SettleContext(t.Context(), "k", d, -2))
					require.Zero(t, unitsUsed(claim.Backend.(*weir.Limiter), "k"), "%s, %d readings before the edge", rule, lead)
				}
			}
			require.True(t, straddled)
		})
	}
}

func TestRefundAllowsForWhatRefilledBeforeTheRateFell(t *testing.T) {
	onRules(t, "10/s", func(t *testing.T, r *testrig.Rig) {
		old := r.Take("k", 10)
		require.NoError(t, r.At(900*time.Millisecond).SetRules(rulesOf(t, "1/s burst 10")...))
		require.True(t, r.At(2*time.Second).Take("k", 10).Allowed)
		r.Settle("k", old, -10)
		require.False(t, r.Allow("k"))
	})
}

func TestRefundOfCarriedUnitsLeavesALogsLaterEntries(t *testing.T) {
	onOwnRules(t, "10/s fixed", func(t *testing.T, r *testrig.Rig) {
		old := r.Take("k", 10)
		require.NoError(t, r.At(1).SetRules(rulesOf(t, "10/s log")...))
		r.Settle("k", old, -4)
		require.EqualValues(t, 6, unitsUsed(r.Limiter, "k"))
		require.True(t, r.At(1500*time.Millisecond).Take("k", 10).Allowed)
		r.Settle("k", old, -6)
		require.False(t, r.Allow("k"))
	})
}

func TestMoveStopsAtWhatTheNewRateCanCount(t *testing.T) {
	onRules(t, "1/min", func(t *testing.T, r *testrig.Rig) {
		from, err := weir.New(weir.Config{Rules: rulesOf(t, "1000000000/s"), Clock: r.Clock, SweepInterval: -1})
		require.NoError(t, err)
		require.True(t, from.Take("k", 1e9).Allowed)
		from.Move("k", r.Limiter)
		require.False(t, r.Allow("k"))
	})
}

func TestDenialByOneRuleSpeedsUpTheOthers(t *testing.T) {
	onOwnRules(t, "1/min, 1/day token", func(t *testing.T, r *testrig.Rig) {
		fast := planOf(t, r.Limiter, rulesOf(t, "1/min, 1/s")...)
		require.EqualValues(t, 1, testrig.Drain(r.Limiter, "k"))
		require.False(t, fast.Allow("k"))
		require.Equal(t, time.Second, fast.Usage("k")[1].ResetAfter)
	})
}

func TestPlanGivesUpANameThatItsParentTakes(t *testing.T) {
	onOwnRules(t, "1/s, 1/min", func(t *testing.T, r *testrig.Rig) {
		plan := planOf(t, r.Limiter, rulesOf(t, "a=2/s")...)
		require.NoError(t, r.SetRules(rulesOf(t, "1/s, a=1/min")...))
		require.Equal(t, rulesOf(t, "2/s, a=1/min"), plan.Rules())
	})
}

func TestSetUsageReplacesEachRulesUsage(t *testing.T) {
	clock := new(weirtest.Clock)
	clock.Set(time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC))
	l, err := weir.New(weir.Config{Clock: clock, Rules: []weir.Rule{
		weir.TokenBucket(100, 24*time.Hour, 100), weir.FixedWindow(100, time.Hour), weir.SlidingWindow(100, time.Minute), weir.SlidingLog(100, 2*time.Hour),
	}})
	require.NoError(t, err)
	defer l.Close()
	used := func() (all []int64) {
		for _, d := range l.Usage("k") {
			all = append(all, d.Limit-d.Remaining+d.Debt)
		}
		return all
	}
	l.SetUsage("unused", 0, 0, 0, 0)
	require.Zero(t, l.Len())
	l.Take("k", 50)
	clock.Advance(time.Minute)
	l.Take("k", 10)
	require.NoError(t, l.Block("k", time.Hour))

	l.SetUsage("k", 7, 300, 9, 0, 5)
	require.Equal(t, []int64{7, 300, 9, 0}, used())
	l.SetUsage("k", -1, 2)
	require.Equal(t, []int64{7, 2, 9, 0}, used())
	require.Equal(t, weir.ReasonBlocked, l.Take("k", 1).Reason)
}
