package apitest

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

// A sliding log allocates for each call that it admits, so it is left out here.
func TestKnownKeysDoNotAllocate(t *testing.T) {
	const capacity = 1_000_000
	words := testrig.EveryAlgorithm(capacity, 1000*24*time.Hour)[:4]
	sets := [][]weir.Rule{words[:1], words[1:2], words[2:3], words[3:], words, slices.Repeat(words, 2)}
	check := func(t *testing.T, l *weir.Limiter) {
		for _, pass := range []bool{true, false} {
			var claims []weir.Claim
			for i := range 8 {
				claims = append(claims, weir.Claim{Backend: l, Key: testrig.Key(fmt.Sprint(pass), i), N: 1})
				l.Allow(claims[i].Key)
			}
			key := claims[0].Key
			taken := l.Take(key, 1)
			if !pass {
				l.Settle(key, taken, 2*capacity)
			}
			takeAll := func(n int) func() bool {
				return func() bool {
					d, _ := weir.TakeAll(t.Context(), claims[:n]...)
					return d.Allowed
				}
			}
			for name, call := range map[string]func() bool{
				"Allow": func() bool { return l.Allow(key) },
				"Take":  func() bool { return l.Take(key, 2).Allowed },
				"Peek":  func() bool { return l.Peek(key, 2).Allowed },
				"Settle": func() bool {
					l.Settle(key, taken, -1)
					l.Settle(key, taken, 1)
					return pass
				},
				"TakeAll of 1": takeAll(1), "TakeAll of 3": takeAll(3), "TakeAll of 8": takeAll(8),
			} {
				if strings.HasPrefix(name, "TakeAll") && testrig.SeedDivisor > 1 {
					continue // under the race detector a sync.Pool drops what it is given
				}
				var got bool
				assert.Zero(t, testing.AllocsPerRun(20, func() { got = call() }), "%s, passing %v, %v", name, pass, l.Rules())
				assert.Equal(t, pass, got, "%s, %v", name, l.Rules())
			}
		}
	}
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		for _, rules := range sets {
			check(t, p.Rules(t, rules...).Limiter)
		}
	})
	t.Run("built-in clock", func(t *testing.T) {
		l, err := weir.New(weir.Config{Rules: words[:1]})
		require.NoError(t, err)
		defer l.Close()
		check(t, l)
	})
}

func TestTakeReadsTheClockOnce(t *testing.T) {
	all := testrig.EveryAlgorithm(5, time.Minute)
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		for _, rules := range [][]weir.Rule{all[:1], all[:4], append(testrig.EveryAlgorithm(9, time.Hour)[2:], all...)} {
			r := p.Rules(t, rules...)
			for i := range 8 { // a new key, a known one, its first denial and later ones
				before := r.Clock.Reads.Load()
				require.Equal(t, i < 5, r.Take("a", 1).Allowed)
				// The kernel hands a key's first denial to the general path, which starts
				// afresh. It reads the clock again to deny by a later bucket.
				want := 1
				if fast := strings.HasSuffix(t.Name(), "fast"); fast && (i == 5 || i > 5 && len(rules) > 1) {
					want = 2
				}
				assert.EqualValues(t, want, r.Clock.Reads.Load()-before, "%d rules, call %d", len(rules), i)
			}
		}
	})
}

func TestPeekAndZeroCostStoreNothing(t *testing.T) {
	testrig.OnEveryAlgorithm(t, 2, time.Second, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		r := p.Rules(t, rule)
		require.True(t, r.Peek("a", 2).Allowed)
		require.True(t, r.Take("a", 0).Allowed)
		require.False(t, r.Take("a", 3).Allowed)
		require.Len(t, r.Usage("a"), 1)
		require.NoError(t, r.Block("a", 0))
		r.Settle("a", weir.Decision{}, 1)
		r.Reset("a")
		require.Equal(t, p.Rules(t, rule).Stats(), r.Stats())
	})
}

func TestBlockOnlyExtendsUntilLifted(t *testing.T) {
	testrig.OnEveryAlgorithm(t, 5, 24*time.Hour, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		r := p.Rules(t, rule)
		taken := r.Take("a", 2)
		blockedFor := func(want time.Duration) {
			t.Helper()
			for _, n := range []int64{0, 1} {
				d := r.Take("a", n)
				require.Equal(t, weir.ReasonBlocked, d.Reason)
				require.Equal(t, want, d.RetryAfter)
			}
			require.False(t, r.Allow("a"))
		}
		require.NoError(t, r.Block("a", time.Minute))
		require.NoError(t, r.Block("a", time.Second))
		blockedFor(time.Minute)
		require.NoError(t, r.Block("a", 2*time.Minute))
		r.Settle("a", taken, -1)
		require.NoError(t, r.SetRules(rule, weir.FixedWindow(100, time.Second)))
		r.Sweep()
		blockedFor(2 * time.Minute)
		require.True(t, r.Allow("other"))

		r.At(2*time.Minute - 1)
		blockedFor(1)
		require.EqualValues(t, 3, r.At(2*time.Minute).Take("a", 1).Remaining)

		for _, lift := range []time.Duration{0, -time.Second} {
			require.NoError(t, r.Block("a", time.Hour))
			require.NoError(t, r.Block("a", lift))
			require.True(t, r.Allow("a"))
		}
	})
}

func TestBlockedRetryAfterAllowsForTheRules(t *testing.T) {
	r := testrig.Path(testrig.NewFast).Rules(t, weir.FixedWindow(1, time.Hour))
	require.True(t, r.Allow("a"))
	require.NoError(t, r.Block("a", time.Minute))
	require.Equal(t, time.Hour, r.Take("a", 1).RetryAfter)
	require.Equal(t, weir.Never, r.Take("a", 2).RetryAfter)
}

func TestResetForgetsUsageAndBlock(t *testing.T) {
	for name, rules := range testrig.ContendedRules(3) {
		t.Run(name, func(t *testing.T) {
			testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
				r := p.Rules(t, rules...)
				require.True(t, r.Allow("other"))
				for range 3 {
					require.EqualValues(t, 3, testrig.Drain(r.Limiter, "a"))
					require.NoError(t, r.Block("a", time.Hour))
					require.Equal(t, 2, r.Len())
					r.Reset("a")
					require.Equal(t, 1, r.Len())
					require.Equal(t, r.Usage("new"), r.Usage("a"))
				}
				testrig.RequireCharged(t, r.Limiter, "other", 1)
			})
		})
	}
}

func TestUsageDescribesEachRuleUncharged(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Rules(t, weir.TokenBucket(1, time.Second, 10).Named("burst"), weir.FixedWindow(4, time.Minute).Named("quota"))
		now := r.Take("a", 4).UnixNano
		for range 2 {
			require.Equal(t, []weir.Decision{
				{Allowed: true, Rule: "burst", Limit: 10, Remaining: 6, ResetAfter: 4 * time.Second, UnixNano: now},
				{Reason: weir.ReasonLimited, RuleIndex: 1, Rule: "quota", Limit: 4, RetryAfter: time.Minute, ResetAfter: time.Minute, UnixNano: now},
			}, r.Usage("a"))
		}
	})
}

func TestMoveHandsOverUsageAndBlock(t *testing.T) {
	testrig.OnEveryAlgorithm(t, 10, time.Hour, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		from, to := p.Rules(t, rule), p.Rules(t, testrig.EveryAlgorithm(100, time.Hour)[rule.Algorithm])
		require.True(t, from.Take("a", 7).Allowed)
		require.NoError(t, from.Block("a", time.Minute))
		from.Move("a", nil)
		from.Move("a", from.Limiter)
		from.Move("unknown", to.Limiter)
		testrig.RequireCharged(t, from.Limiter, "a", 7)
		require.Zero(t, to.Len())

		from.Move("a", to.Limiter)
		require.Zero(t, from.Len())
		testrig.RequireCharged(t, to.Limiter, "a", 7)
		require.Equal(t, time.Minute, to.Take("a", 1).RetryAfter)

		require.True(t, from.Take("a", 10).Allowed)
		from.Move("a", to.Limiter)
		testrig.RequireCharged(t, to.Limiter, "a", 17)
	})
}

func TestSetRulesMatchesOldRules(t *testing.T) {
	// The old rules hold 5 units and 2, and nothing else tells them apart.
	hourly, brief := weir.FixedWindow(10, time.Hour).Named("hourly"), weir.TokenBucket(3, time.Second, 10)
	for name, c := range map[string]struct {
		rules []weir.Rule
		used  []int64
	}{
		"by name":         {[]weir.Rule{weir.SlidingLog(9, time.Hour), weir.FixedWindow(20, time.Hour).Named("hourly")}, []int64{0, 5}},
		"identical":       {[]weir.Rule{brief, hourly.Named("")}, []int64{2, 5}},
		"by period":       {[]weir.Rule{weir.FixedWindow(7, time.Hour), weir.TokenBucket(1, time.Hour, 50)}, []int64{5, 2}},
		"longer period":   {[]weir.Rule{weir.FixedWindow(10, 2*time.Hour).Named("hourly")}, []int64{5}},
		"shorter period":  {[]weir.Rule{weir.FixedWindow(10, time.Minute).Named("hourly")}, []int64{0}},
		"other algorithm": {[]weir.Rule{weir.SlidingWindow(10, time.Hour), weir.LeakyBucket(3, time.Second, 10)}, []int64{5, 2}},
		"added":           {[]weir.Rule{hourly, brief, weir.FixedWindow(11, time.Hour)}, []int64{5, 2, 0}},
	} {
		t.Run(name, func(t *testing.T) {
			testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
				r := p.Rules(t, hourly, brief)
				require.True(t, r.Take("a", 5).Allowed)
				require.NoError(t, r.At(time.Second).SetRules(c.rules...))
				require.Equal(t, c.rules, r.Rules())
				var used []int64
				for _, d := range r.Usage("a") {
					used = append(used, d.Limit-d.Remaining)
				}
				require.Equal(t, c.used, used)
			})
		})
	}
}

func TestOnlyALoweredBucketIsCutToTwiceItsCapacity(t *testing.T) {
	testrig.OnEveryAlgorithm(t, 100, time.Hour, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		r := p.Rules(t, rule)
		require.True(t, r.Take("a", 90).Allowed)
		require.NoError(t, r.SetRules(testrig.EveryAlgorithm(10, time.Hour)[rule.Algorithm]))
		require.False(t, r.Allow("a"))
		require.NoError(t, r.SetRules(rule))
		if rule.Burst > 0 {
			testrig.RequireCharged(t, r.Limiter, "a", 20)
		} else {
			testrig.RequireCharged(t, r.Limiter, "a", 90)
		}
	})
}

func TestRulesChangeOnlyByAValidSetRules(t *testing.T) {
	rule := weir.FixedWindow(5, time.Hour).Named("r")
	given := []weir.Rule{rule}
	r := testrig.Path(weir.New).Rules(t, given...)
	require.True(t, r.Allow("a"))
	given[0].Limit, r.Rules()[0].Limit = 1, 1
	require.ErrorContains(t, r.SetRules(), "no rules")
	require.ErrorContains(t, r.SetRules(rule, rule), "duplicate name")
	require.ErrorContains(t, r.SetRules(rule, weir.Rule{}), "period is 0s")
	require.Equal(t, []weir.Rule{rule}, r.Rules())
	require.EqualValues(t, 4, testrig.Drain(r.Limiter, "a"))
}

func TestSuppliedClockMayStartAnywhere(t *testing.T) {
	for name, start := range map[string]time.Time{
		"zero time":   {},
		"1900":        time.Date(1900, 1, 1, 0, 0, 0, 0, time.UTC),
		"1960":        time.Date(1960, 1, 1, 0, 0, 0, 0, time.UTC),
		"across 1970": time.Unix(-60, 0),
		"the epoch":   time.Unix(0, 0),
		"9999":        time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC),
	} {
		t.Run(name, func(t *testing.T) {
			testrig.OnEveryAlgorithm(t, 3, time.Minute, func(t *testing.T, p testrig.Path, rule weir.Rule) {
				// It must decide as a limiter does whose clock starts today.
				usual := p.Rules(t, rule)
				var elapsed time.Duration
				l, err := p(weir.Config{
					Rules: []weir.Rule{rule}, SweepInterval: -1,
					Clock: funcClock(func() time.Time { return start.Add(elapsed) }),
				})
				require.NoError(t, err)
				for i := range 40 {
					want, got := usual.At(elapsed).Take("a", 1), l.Take("a", 1)
					if i%7 == 0 {
						usual.Settle("a", want, -1)
						l.Settle("a", got, -1)
						l.Sweep()
					}
					if i == 20 {
						require.NoError(t, usual.Block("a", 30*time.Second))
						require.NoError(t, l.Block("a", 30*time.Second))
					}
					want.UnixNano = got.UnixNano
					require.Equal(t, want, got, "at %v", elapsed)
					elapsed += 7 * time.Second
				}
			})
		})
	}
}

func TestRetryAfterIsExactAfterAStepBack(t *testing.T) {
	for _, rule := range testrig.EveryAlgorithm(3, time.Minute) {
		for _, back := range []time.Duration{1, 20 * time.Second, time.Hour, 1000 * 24 * time.Hour} {
			r := testrig.Path(weir.New).Rules(t, rule)
			require.EqualValues(t, 3, testrig.Drain(r.At(10*time.Second).Limiter, "a"))
			before := r.Peek("a", 1)
			r.Clock.Advance(-back)
			r.Sweep()
			d := r.Take("a", 1)
			require.Equal(t, before.RetryAfter+back, d.RetryAfter, "%v", rule)
			require.Equal(t, before.ResetAfter+back, d.ResetAfter, "%v", rule)
			require.EqualValues(t, 3, testrig.Drain(r.Limiter, "new"), "%v", rule)
			r.Clock.Advance(d.RetryAfter - 1)
			require.False(t, r.Allow("a"), "%v", rule)
			require.False(t, r.Allow("new"), "%v", rule)
			r.Clock.Advance(1)
			require.True(t, r.Allow("a"), "%v", rule)
		}
	}
}

func TestExtremeArgumentsGiveSoundDecisions(t *testing.T) {
	const year = 366 * 24 * time.Hour
	rules := slices.Concat(testrig.EveryAlgorithm(1, year), testrig.EveryAlgorithm(10, 1), testrig.EveryAlgorithm(1e15, 5*year),
		[]weir.Rule{weir.TokenBucket(1e10, time.Second, 10*int64(5*year)), weir.TokenBucket(9_999_999_967, time.Second, 1)})
	extremes := []int64{math.MinInt64, -1, 0, 1, 1 << 62, math.MaxInt64}
	times := []time.Time{
		time.Unix(1.8e9, 0), time.Unix(2.2e9, 0), {}, time.Unix(7e9, 0), time.Unix(1<<40, 0), time.Unix(-1<<40, 0),
	}
	for i, rule := range rules {
		r := testrig.Path(weir.New).Rules(t, rule)
		sound := func(d weir.Decision) {
			if d.Remaining < 0 || d.Remaining > d.Limit || d.Allowed != (d.RetryAfter == 0) ||
				min(d.RetryAfter, d.ResetAfter) < 0 || max(d.RetryAfter, d.ResetAfter) > weir.Never {
				t.Fatalf("%v at %v: %+v", rule, r.Clock.Now(), d)
			}
		}
		for _, now := range times {
			r.Clock.Set(now)
			for _, x := range extremes {
				for _, y := range extremes {
					sound(r.Take("", x))
					r.Settle("", weir.Decision{Allowed: true, UnixNano: x, RuleIndex: 255}, y)
					sound(r.Peek("", 1))
					require.NoError(t, r.Block("blocked", time.Duration(x)))
					d := r.Take("blocked", 0)
					sound(d)
					require.Equal(t, x <= 0, d.Allowed, "%v at %v, blocked for %d", rule, now, x)
					d, err := weir.TakeAll(t.Context(), weir.Claim{Backend: r.Limiter, N: x}, weir.Claim{Backend: r.Limiter, N: y})
					require.NoError(t, err)
					sound(d)
				}
			}
			r.Sweep()
			require.NoError(t, r.SetRules(rules[(i+5)%len(rules)]))
			sound(r.Take("", 1))
			require.NoError(t, r.SetRules(rule))
		}
	}
}

// The built-in clock knows a bubble by its times having no monotonic reading,
// which package synctest does not promise.
func TestBuiltInClockFollowsSynctest(t *testing.T) {
	require.Contains(t, time.Now().String(), " m=")
	synctest.Test(t, func(t *testing.T) {
		require.NotContains(t, time.Now().String(), " m=")
		l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, time.Millisecond, 1)}})
		require.NoError(t, err)
		defer l.Close()
		require.False(t, l.Stats().TSC)
		for range 50 {
			require.Equal(t, time.Now().UnixNano(), l.Take("a", 1).UnixNano)
			time.Sleep(time.Millisecond - 1)
			require.Equal(t, time.Nanosecond, l.Take("a", 1).RetryAfter)
			time.Sleep(time.Nanosecond)
		}
	})
}

func TestDisableTSC(t *testing.T) {
	l, err := weir.New(weir.Config{Rules: testrig.EveryAlgorithm(1, time.Hour), DisableTSC: true})
	require.NoError(t, err)
	defer l.Close()
	require.False(t, l.Stats().TSC)
	require.WithinDuration(t, time.Now(), l.Take("a", 1).Time(), time.Minute)
}

// The TSC trails the runtime's clock a little, so a caller who has waited
// exactly long enough would be denied if nothing checked the one by the other.
func TestBuiltInClockAdmitsACallerWhoIsJustInTime(t *testing.T) {
	const interval = 700 * time.Microsecond
	l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, interval, 1)}})
	require.NoError(t, err)
	defer l.Close()
	for i := range 150 {
		if i%3 == 0 && !l.Take("a", 1).Allowed || i%3 != 0 && !l.Allow("a") {
			t.Fatalf("call %d was denied", i)
		}
		for start := time.Now(); time.Since(start) < interval; {
			continue // a sleep would overshoot
		}
	}
}
