package apitest

// These are faults that other limiters have had, each cut down to a small
// input. Those about rules that New refuses are in rule_test.go.

import (
	"context"
	"math"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
	"github.com/weir/weir/weirtest"
)

// A scripted call passes if retry is 0.
type scripted struct {
	at        time.Duration
	n         int64
	remaining int64
	retry     time.Duration
}

// playScript makes the calls on one key, on both paths, with and without a
// sweep before each. Calls of one unit are also made by Allow, on a second key.
func playScript(t *testing.T, rule weir.Rule, calls ...scripted) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		for _, sweeping := range []bool{false, true} {
			r := p.Rules(t, rule)
			for i, c := range calls {
				if r.At(c.at); sweeping {
					r.Sweep()
				}
				d := r.Take("a", c.n)
				got := scripted{c.at, c.n, d.Remaining, d.RetryAfter}
				require.Equal(t, c, got, "%v, call %d, sweeping %v", rule, i, sweeping)
				require.Equal(t, c.retry == 0, d.Allowed, "%v, call %d", rule, i)
				if c.n == 1 {
					require.Equal(t, d.Allowed, r.Allow("b"), "%v, call %d", rule, i)
				} else {
					r.Take("b", c.n)
				}
			}
		}
	})
}

func TestLongIdleTimeDoesNotOverflow(t *testing.T) {
	playScript(t, weir.TokenBucket(1e6, time.Second, 1e6),
		scripted{n: 1e6},
		scripted{at: 12 * time.Hour, n: 1, remaining: 999_999})
}

func TestWindowOfThirtyDays(t *testing.T) {
	const month = 30 * 24 * time.Hour
	start := month - time.Duration(new(weirtest.Clock).Now().UnixNano())%month
	playScript(t, weir.FixedWindow(1, month),
		scripted{at: start, n: 1},
		scripted{at: start + time.Second, n: 1, retry: 2_591_999 * time.Second})
}

func TestShortIntervalIsNotZero(t *testing.T) {
	playScript(t, weir.TokenBucket(2000, time.Second, 1),
		scripted{n: 1},
		scripted{n: 1, retry: 500 * time.Microsecond},
		scripted{at: 500 * time.Microsecond, n: 1})
	playScript(t, weir.TokenBucket(1_000_000_001, time.Second, 1),
		scripted{n: 1},
		scripted{n: 1, retry: 1})
}

func TestRatesThatDoNotDivide(t *testing.T) {
	playScript(t, weir.TokenBucket(10, 13*time.Second, 1), scripted{n: 1})
	playScript(t, weir.TokenBucket(3, time.Second, 3),
		scripted{n: 1, remaining: 2},
		scripted{n: 1, remaining: 1},
		scripted{n: 1},
		scripted{n: 1, retry: 333_333_334},
		scripted{at: time.Second - 1, n: 3, remaining: 2, retry: 1},
		scripted{at: time.Second, n: 3})
}

func TestPartOfATokenIsNotOne(t *testing.T) {
	playScript(t, weir.TokenBucket(6, time.Minute, 6),
		scripted{n: 6},
		scripted{at: 6 * time.Second, n: 1, retry: 4 * time.Second},
		scripted{at: 10 * time.Second, n: 1})
}

func TestCostAboveCapacityIsNever(t *testing.T) {
	for _, rule := range testrig.EveryAlgorithm(5, time.Second) {
		playScript(t, rule,
			scripted{n: 6, remaining: 5, retry: weir.Never},
			scripted{n: math.MaxInt64, remaining: 5, retry: weir.Never},
			scripted{n: 5})
	}
	testrig.OnEveryAlgorithm(t, 5, time.Second, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		r := p.Rules(t, rule)
		for _, n := range []int64{6, math.MaxInt64} {
			require.ErrorIs(t, r.Wait(t.Context(), "a", n), weir.ErrImpossible)
			require.Equal(t, weir.ReasonImpossible, r.Take("a", n).Reason)
		}
		require.True(t, r.Take("a", 5).Allowed)
	})
}

func TestNegativeCostCreatesNothing(t *testing.T) {
	playScript(t, weir.TokenBucket(1, time.Second, 1),
		scripted{n: 1},
		scripted{n: -5, retry: weir.Never},
		scripted{n: 1, retry: time.Second})
}

func TestTimesOutOfOrderCreateNothing(t *testing.T) {
	r := testrig.Path(weir.New).Rules(t, weir.TokenBucket(1, time.Second, 2))
	var got []bool
	for _, seconds := range []time.Duration{10, 5, 10, 10} {
		got = append(got, r.At(seconds*time.Second).Allow("a"))
	}
	require.Equal(t, []bool{true, true, false, false}, got)
}

// funcClock makes a Clock of a function.
type funcClock func() time.Time

func (f funcClock) Now() time.Time { return f() }

// A test cannot set the machine's clock, so this forges what time.Now returns
// afterwards: the wall seconds go back and the monotonic reading does not.
func TestWallClockSetBack(t *testing.T) {
	before := time.Now()
	after := withWallMoved(before.Add(time.Second), -time.Hour)
	require.Equal(t, time.Second, after.Sub(before))
	require.Equal(t, time.Second-time.Hour, after.Round(0).Sub(before))

	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		now := before
		l, err := p(weir.Config{
			Rules: []weir.Rule{weir.FixedWindow(2, time.Second)},
			Clock: funcClock(func() time.Time { return now }), SweepInterval: -1,
		})
		require.NoError(t, err)
		require.True(t, l.Take("a", 2).Allowed)
		now = after
		d := l.Take("a", 1)
		require.True(t, d.Allowed)
		require.EqualValues(t, 1, d.Remaining)
	})
}

func TestClockJumpsBack(t *testing.T) {
	rule := weir.TokenBucket(1, time.Second, 5)
	t.Run("supplied", func(t *testing.T) {
		r := testrig.Path(weir.New).Rules(t, rule)
		require.True(t, r.At(10*time.Second).Allow("a"))
		require.True(t, r.At(4*time.Second).Allow("a"))
		require.EqualValues(t, 3, testrig.Drain(r.At(10*time.Second).Limiter, "a"))
	})
	t.Run("built-in", func(t *testing.T) {
		l, err := weir.New(weir.Config{Rules: []weir.Rule{rule}})
		require.NoError(t, err)
		defer l.Close()
		// Long enough for the TSC to be calibrated and anchored many times.
		end := l.Peek("a", 1).UnixNano + int64(40*time.Millisecond)
		var latest atomic.Int64
		testrig.AllAtOnce(4, func(int) {
			for seen := int64(0); seen < end; seen = latest.Load() {
				now := l.Peek("a", 1).UnixNano
				if now < seen-int64(time.Millisecond) {
					t.Errorf("the clock stepped back by %v", time.Duration(seen-now))
					return
				}
				latest.CompareAndSwap(seen, max(seen, now))
			}
		})
	})
}

func TestEntryOneWindowOldIsGone(t *testing.T) {
	playScript(t, weir.SlidingLog(1, time.Second),
		scripted{n: 1},
		scripted{at: 999 * time.Millisecond, n: 1, retry: time.Millisecond},
		scripted{at: time.Second, n: 1})
}

func TestCountDoesNotSurviveTwoWindows(t *testing.T) {
	playScript(t, weir.SlidingWindow(10, time.Minute),
		scripted{n: 10},
		scripted{at: 2 * time.Minute, n: 10})
}

// The header's rounding is httplimit's to test.
func TestRetryAfterKeepsItsFraction(t *testing.T) {
	playScript(t, weir.TokenBucket(1, 2*time.Second, 1),
		scripted{n: 1},
		scripted{at: 100 * time.Millisecond, n: 1, retry: 1900 * time.Millisecond},
		scripted{at: time.Second, n: 1, retry: time.Second},
		scripted{at: 1800 * time.Millisecond, n: 1, retry: 200 * time.Millisecond})
}

func TestRetryAfterIsNotTheWholeWindow(t *testing.T) {
	playScript(t, weir.FixedWindow(10, time.Minute),
		scripted{n: 10},
		scripted{at: 50 * time.Second, n: 1, retry: 10 * time.Second})
	playScript(t, weir.SlidingWindow(10, time.Minute),
		scripted{n: 10},
		scripted{at: 50 * time.Second, n: 1, retry: 16 * time.Second},
		scripted{at: 66*time.Second - 1, n: 1, retry: 1},
		scripted{at: 66 * time.Second, n: 1})
}

func TestRetryAfterAllowsForTheBurst(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Rules(t, weir.TokenBucket(1, time.Second, 5))
		require.True(t, r.Take("a", 5).Allowed)
		for range 2 { // only the first denial writes
			require.Equal(t, weir.Decision{
				Reason: weir.ReasonLimited, Limit: 5, UnixNano: r.Start.UnixNano(),
				RetryAfter: time.Second, ResetAfter: 5 * time.Second,
			}, r.Take("a", 1))
		}
	})
}

func TestParallelCallsDoNotOverAdmit(t *testing.T) {
	testrig.OnEveryAlgorithm(t, 40, time.Minute, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		r := p.Rules(t, rule)
		decisions := make([]weir.Decision, 200)
		testrig.AllAtOnce(len(decisions), func(i int) { decisions[i] = r.Take("a", 1) })
		var remaining []int64
		for _, d := range decisions {
			if d.Allowed {
				remaining = append(remaining, d.Remaining)
			}
		}
		require.Len(t, remaining, 40)
		slices.Sort(remaining)
		for i, left := range remaining {
			require.EqualValues(t, i, left)
		}
	})
}

func TestContentionFailsNoCall(t *testing.T) {
	testrig.OnEveryAlgorithm(t, 1000, time.Minute, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		r := p.Rules(t, rule)
		testrig.AllAtOnce(100, func(int) {
			d, err := r.TakeContext(t.Context(), "a", 1)
			assert.NoError(t, err)
			assert.True(t, d.Allowed)
		})
		require.EqualValues(t, 900, r.Peek("a", 1).Remaining)
	})
}

// A call reads the clock after it has looked its key up, and before it charges.
func TestSweepLosesNoCharge(t *testing.T) {
	testrig.OnEveryAlgorithm(t, 1, time.Hour, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		for _, yOvertakes := range []bool{false, true} {
			r := p.Rules(t, rule)
			require.True(t, r.Allow("a"))
			var y bool
			sweep := func() {
				r.Sweep()
				require.Zero(t, r.Len())
				y = yOvertakes && r.Allow("a")
			}
			r.At(2 * time.Hour).Clock.Overtake.Store(&sweep)
			x := r.Allow("a")
			require.EqualValues(t, 1, r.Stats().Swept)
			require.Equal(t, []bool{!yOvertakes, yOvertakes}, []bool{x, y})
			require.False(t, r.Allow("a"))
		}
	})
}

func TestSweepWithAnOlderTimeKeepsALiveKey(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Rules(t, weir.SlidingLog(1, time.Minute))
		require.True(t, r.Allow("a"))
		require.True(t, r.Allow("idle")) // gives the sweep something to drop
		var passed bool
		call := func() { passed = r.At(71 * time.Second).Allow("a") }
		r.At(70 * time.Second).Clock.Overtake.Store(&call)
		r.Sweep()
		require.True(t, passed)
		require.EqualValues(t, 1, r.Stats().Swept)
		require.Equal(t, 59*time.Second, r.At(72*time.Second).Take("a", 1).RetryAfter)
	})
}

func TestSweepGivesNoFreshBurst(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Rules(t, weir.TokenBucket(1, 10*time.Second, 1))
		for second := range time.Duration(100) {
			r.At(second * time.Second).Sweep()
			require.Equal(t, second%10 == 0, r.Allow("a"), "second %d", second)
		}
		require.EqualValues(t, 9, r.Stats().Swept)
	})
}

// The bubble cannot end while a goroutine started in it is left.
func TestCloseLeavesNoGoroutine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for range 100 {
			l, err := weir.New(weir.Config{Rules: testrig.EveryAlgorithm(1, time.Second), SweepInterval: time.Second})
			require.NoError(t, err)
			require.True(t, l.Allow("a"))
			time.Sleep(5 * time.Second)
			require.Zero(t, l.Len(), "the sweeper never ran")
			require.NoError(t, l.Close())
			require.NoError(t, l.Close())
		}
	})
}

func liveHeapBytes() int64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}

func TestLogMemoryFollowsItsEntries(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Rules(t, weir.SlidingLog(1e6, time.Minute))
		before := liveHeapBytes()
		for i := range 1000 {
			require.True(t, r.Allow(testrig.Key("k", i)))
		}
		require.Less(t, liveHeapBytes()-before, int64(1000*1024))
		require.Equal(t, 1000, r.Len())
		r.At(time.Minute).Sweep()
		require.Zero(t, r.Len())
	})
}

func TestCancelledWaitChargesNothing(t *testing.T) {
	testrig.OnEveryAlgorithm(t, 1, time.Second, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		r := p.Rules(t, rule)
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		require.ErrorIs(t, r.Wait(ctx, "a", 1), context.Canceled)
		require.True(t, r.Allow("a"))
	})
}

func TestCancelGivesBackTheWholeWait(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		for _, later := range []int{0, 3} {
			synctest.Test(t, func(t *testing.T) {
				l, err := p(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, time.Second, 1)}, Clock: funcClock(time.Now)})
				require.NoError(t, err)
				defer l.Close()
				start := time.Now()
				require.True(t, l.Allow("a"))

				var wg sync.WaitGroup
				ctx, cancel := context.WithCancel(t.Context())
				wg.Go(func() { assert.ErrorIs(t, l.Wait(ctx, "a", 1), context.Canceled) })
				for i := range later {
					synctest.Wait()
					wg.Go(func() {
						assert.NoError(t, l.Wait(t.Context(), "a", 1))
						assert.Equal(t, time.Duration(i+1)*time.Second, time.Since(start))
					})
				}
				time.Sleep(500 * time.Millisecond)
				cancel()
				time.Sleep(500 * time.Millisecond)
				assert.Equal(t, later == 0, l.Allow("a"), "the slot at 1s goes to one call")
				wg.Wait()
			})
		}
	})
}

func TestRaisingARateKeepsTheUnitsInUse(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Rules(t, weir.TokenBucket(10, 20*time.Second, 16))
		require.True(t, r.Take("a", 3).Allowed)
		require.NoError(t, r.SetRules(weir.TokenBucket(1000, 20*time.Second, 16)))
		d := r.Take("a", 1)
		require.True(t, d.Allowed)
		require.EqualValues(t, 12, d.Remaining)
	})
}

func TestDenialChargesNoRule(t *testing.T) {
	short, long := weir.FixedWindow(2, time.Second), weir.FixedWindow(5, time.Minute)
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		for _, rules := range [][]weir.Rule{{short, long}, {long, short}} {
			r := p.Rules(t, rules...)
			var passed [3]int
			var last weir.Decision
			for i := range 30 {
				if last = r.At(time.Duration(i/10)*time.Second).Take("a", 1); last.Allowed {
					passed[i/10]++
				}
			}
			require.Equal(t, [3]int{2, 2, 1}, passed)
			require.Equal(t, 58*time.Second, last.RetryAfter)
		}
	})
}

func TestJoinedKeysDoNotCollide(t *testing.T) {
	separators := []string{",1:", "1:", ",0:,"}
	for b := range 256 {
		separators = append(separators, string([]byte{byte(b)}))
	}
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Rules(t, weir.FixedWindow(1, time.Minute))
		for i, sep := range separators {
			r.At(time.Duration(i) * time.Minute)
			for _, parts := range [][]string{
				{"a", "b"}, {"a" + sep + "b"}, {"ab", "c"}, {"a", "bc"}, {"a" + sep + "b", "c"}, {"a", "b" + sep + "c"},
				{}, {""}, {"", ""},
			} {
				require.True(t, r.Allow(weir.JoinKey(parts...)), "%q", parts)
				require.False(t, r.Allow(weir.JoinKey(parts...)), "%q", parts)
			}
		}
	})
}
