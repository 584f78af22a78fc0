package weir_test

// These are faults that other limiters have had, each cut down to a small
// input. Those about rules that New refuses are in rule_test.go.

import (
	"context"
	"math"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/weirtest"
)

// A rig is a limiter on a manual clock that starts with every usual window.
type rig struct {
	*weir.Limiter
	clock *rigClock
	start time.Time
}

// A rigClock counts its readings, and can let other calls overtake one.
type rigClock struct {
	weirtest.Clock
	reads atomic.Int64
	// overtake, if set, runs once, after the next reading is taken and before
	// its caller gets it.
	overtake atomic.Pointer[func()]
}

func (c *rigClock) Now() time.Time {
	now := c.Clock.Now()
	c.reads.Add(1)
	if c.overtake.Load() != nil {
		if f := c.overtake.Swap(nil); f != nil {
			(*f)()
		}
	}
	return now
}

// A rigPath makes limiters that take the general path or the hot one.
type rigPath func(weir.Config) (*weir.Limiter, error)

func (p rigPath) config(t *testing.T, c weir.Config) *rig {
	t.Helper()
	r := &rig{clock: new(rigClock)}
	r.start, c.Clock, c.SweepInterval = r.clock.Clock.Now(), r.clock, -1
	var err error
	r.Limiter, err = p(c)
	require.NoError(t, err)
	return r
}

func (p rigPath) rules(t *testing.T, rules ...weir.Rule) *rig {
	t.Helper()
	return p.config(t, weir.Config{Rules: rules})
}

// at sets the clock to that long after its start.
func (r *rig) at(d time.Duration) *rig {
	r.clock.Set(r.start.Add(d))
	return r
}

func onBothPaths(t *testing.T, test func(t *testing.T, p rigPath)) {
	t.Run("general", func(t *testing.T) { test(t, weir.New) })
	t.Run("hot", func(t *testing.T) { test(t, weir.NewQuick) })
}

// everyAlgorithm returns a rule of each algorithm, holding n units a period.
func everyAlgorithm(n int64, period time.Duration) []weir.Rule {
	return []weir.Rule{
		weir.TokenBucket(n, period, n), weir.LeakyBucket(n, period, n),
		weir.FixedWindow(n, period), weir.SlidingWindow(n, period), weir.SlidingLog(n, period),
	}
}

// onEveryAlgorithm runs test for each rule of everyAlgorithm, on both paths.
func onEveryAlgorithm(t *testing.T, n int64, period time.Duration, test func(t *testing.T, p rigPath, rule weir.Rule)) {
	for _, rule := range everyAlgorithm(n, period) {
		t.Run(rule.Algorithm.String(), func(t *testing.T) {
			onBothPaths(t, func(t *testing.T, p rigPath) { test(t, p, rule) })
		})
	}
}

func numberedKey(prefix string, i int) string { return prefix + strconv.Itoa(i) }

// drainKey takes single units until one is denied, and returns how many passed.
func drainKey(l *weir.Limiter, key string) (passed int64) {
	for passed < 1e6 && l.Allow(key) {
		passed++
	}
	return passed
}

// allAtOnce runs work on n goroutines that start together, and waits for them.
func allAtOnce(n int, work func(i int)) {
	var wg sync.WaitGroup
	start := make(chan struct{})
	for i := range n {
		wg.Go(func() {
			<-start
			work(i)
		})
	}
	close(start)
	wg.Wait()
}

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
	onBothPaths(t, func(t *testing.T, p rigPath) {
		for _, sweeping := range []bool{false, true} {
			r := p.rules(t, rule)
			for i, c := range calls {
				if r.at(c.at); sweeping {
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

func TestCase01LongIdleTimeDoesNotOverflow(t *testing.T) {
	playScript(t, weir.TokenBucket(1e6, time.Second, 1e6),
		scripted{n: 1e6},
		scripted{at: 12 * time.Hour, n: 1, remaining: 999_999})
}

func TestCase04WindowOfThirtyDays(t *testing.T) {
	const month = 30 * 24 * time.Hour
	start := month - time.Duration(new(weirtest.Clock).Now().UnixNano())%month
	playScript(t, weir.FixedWindow(1, month),
		scripted{at: start, n: 1},
		scripted{at: start + time.Second, n: 1, retry: 2_591_999 * time.Second})
}

func TestCase05ShortIntervalIsNotZero(t *testing.T) {
	playScript(t, weir.TokenBucket(2000, time.Second, 1),
		scripted{n: 1},
		scripted{n: 1, retry: 500 * time.Microsecond},
		scripted{at: 500 * time.Microsecond, n: 1})
	playScript(t, weir.TokenBucket(1_000_000_001, time.Second, 1),
		scripted{n: 1},
		scripted{n: 1, retry: 1})
}

func TestCase06RatesThatDoNotDivide(t *testing.T) {
	playScript(t, weir.TokenBucket(10, 13*time.Second, 1), scripted{n: 1})
	playScript(t, weir.TokenBucket(3, time.Second, 3),
		scripted{n: 1, remaining: 2},
		scripted{n: 1, remaining: 1},
		scripted{n: 1},
		scripted{n: 1, retry: 333_333_334},
		scripted{at: time.Second - 1, n: 3, remaining: 2, retry: 1},
		scripted{at: time.Second, n: 3})
}

func TestCase08PartOfATokenIsNotOne(t *testing.T) {
	playScript(t, weir.TokenBucket(6, time.Minute, 6),
		scripted{n: 6},
		scripted{at: 6 * time.Second, n: 1, retry: 4 * time.Second},
		scripted{at: 10 * time.Second, n: 1})
}

func TestCase11CostAboveCapacityIsNever(t *testing.T) {
	for _, rule := range everyAlgorithm(5, time.Second) {
		playScript(t, rule,
			scripted{n: 6, remaining: 5, retry: weir.Never},
			scripted{n: math.MaxInt64, remaining: 5, retry: weir.Never},
			scripted{n: 5})
	}
	onEveryAlgorithm(t, 5, time.Second, func(t *testing.T, p rigPath, rule weir.Rule) {
		r := p.rules(t, rule)
		for _, n := range []int64{6, math.MaxInt64} {
			require.ErrorIs(t, r.Wait(t.Context(), "a", n), weir.ErrImpossible)
			require.Equal(t, weir.ReasonImpossible, r.Take("a", n).Reason)
		}
		require.True(t, r.Take("a", 5).Allowed)
	})
}

func TestCase13NegativeCostCreatesNothing(t *testing.T) {
	playScript(t, weir.TokenBucket(1, time.Second, 1),
		scripted{n: 1},
		scripted{n: -5, retry: weir.Never},
		scripted{n: 1, retry: time.Second})
}

func TestCase15TimesOutOfOrderCreateNothing(t *testing.T) {
	r := rigPath(weir.New).rules(t, weir.TokenBucket(1, time.Second, 2))
	var got []bool
	for _, seconds := range []time.Duration{10, 5, 10, 10} {
		got = append(got, r.at(seconds*time.Second).Allow("a"))
	}
	require.Equal(t, []bool{true, true, false, false}, got)
}

// funcClock makes a Clock of a function.
type funcClock func() time.Time

func (f funcClock) Now() time.Time { return f() }

// A test cannot set the machine's clock, so this forges what time.Now returns
// afterwards: the wall seconds go back and the monotonic reading does not.
func TestCase16WallClockSetBack(t *testing.T) {
	before := time.Now()
	after := before.Add(time.Second)
	const secondsShift = 30 // in the first word of a time.Time
	*(*uint64)(unsafe.Pointer(&after)) -= 3600 << secondsShift
	require.Equal(t, time.Second, after.Sub(before))
	require.Equal(t, time.Second-time.Hour, after.Round(0).Sub(before))

	onBothPaths(t, func(t *testing.T, p rigPath) {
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

func TestCase17ClockJumpsBack(t *testing.T) {
	rule := weir.TokenBucket(1, time.Second, 5)
	t.Run("supplied", func(t *testing.T) {
		r := rigPath(weir.New).rules(t, rule)
		require.True(t, r.at(10*time.Second).Allow("a"))
		require.True(t, r.at(4*time.Second).Allow("a"))
		require.EqualValues(t, 3, drainKey(r.at(10*time.Second).Limiter, "a"))
	})
	t.Run("built-in", func(t *testing.T) {
		l, err := weir.New(weir.Config{Rules: []weir.Rule{rule}})
		require.NoError(t, err)
		defer l.Close()
		// Long enough for the counter to be calibrated and anchored many times.
		end := l.Peek("a", 1).UnixNano + int64(40*time.Millisecond)
		var latest atomic.Int64
		allAtOnce(4, func(int) {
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

func TestCase19EntryOneWindowOldIsGone(t *testing.T) {
	playScript(t, weir.SlidingLog(1, time.Second),
		scripted{n: 1},
		scripted{at: 999 * time.Millisecond, n: 1, retry: time.Millisecond},
		scripted{at: time.Second, n: 1})
}

func TestCase21CountDoesNotSurviveTwoWindows(t *testing.T) {
	playScript(t, weir.SlidingWindow(10, time.Minute),
		scripted{n: 10},
		scripted{at: 2 * time.Minute, n: 10})
}

// The header's rounding is httplimit's to test.
func TestCase24RetryAfterKeepsItsFraction(t *testing.T) {
	playScript(t, weir.TokenBucket(1, 2*time.Second, 1),
		scripted{n: 1},
		scripted{at: 100 * time.Millisecond, n: 1, retry: 1900 * time.Millisecond},
		scripted{at: time.Second, n: 1, retry: time.Second},
		scripted{at: 1800 * time.Millisecond, n: 1, retry: 200 * time.Millisecond})
}

func TestCase25RetryAfterIsNotTheWholeWindow(t *testing.T) {
	playScript(t, weir.FixedWindow(10, time.Minute),
		scripted{n: 10},
		scripted{at: 50 * time.Second, n: 1, retry: 10 * time.Second})
	playScript(t, weir.SlidingWindow(10, time.Minute),
		scripted{n: 10},
		scripted{at: 50 * time.Second, n: 1, retry: 16 * time.Second},
		scripted{at: 66*time.Second - 1, n: 1, retry: 1},
		scripted{at: 66 * time.Second, n: 1})
}

func TestCase26RetryAfterAllowsForTheBurst(t *testing.T) {
	onBothPaths(t, func(t *testing.T, p rigPath) {
		r := p.rules(t, weir.TokenBucket(1, time.Second, 5))
		require.True(t, r.Take("a", 5).Allowed)
		for range 2 { // only the first denial writes
			require.Equal(t, weir.Decision{
				Reason: weir.ReasonLimited, Limit: 5, UnixNano: r.start.UnixNano(),
				RetryAfter: time.Second, ResetAfter: 5 * time.Second,
			}, r.Take("a", 1))
		}
	})
}

func TestCase27ParallelCallsDoNotOverAdmit(t *testing.T) {
	onEveryAlgorithm(t, 40, time.Minute, func(t *testing.T, p rigPath, rule weir.Rule) {
		r := p.rules(t, rule)
		decisions := make([]weir.Decision, 200)
		allAtOnce(len(decisions), func(i int) { decisions[i] = r.Take("a", 1) })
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

func TestCase28ContentionFailsNoCall(t *testing.T) {
	onEveryAlgorithm(t, 1000, time.Minute, func(t *testing.T, p rigPath, rule weir.Rule) {
		r := p.rules(t, rule)
		allAtOnce(100, func(int) {
			d, err := r.TakeContext(t.Context(), "a", 1)
			assert.NoError(t, err)
			assert.True(t, d.Allowed)
		})
		require.EqualValues(t, 900, r.Peek("a", 1).Remaining)
	})
}

// A call reads the clock after it has looked its key up, and before it charges.
func TestCase29SweepLosesNoCharge(t *testing.T) {
	onEveryAlgorithm(t, 1, time.Hour, func(t *testing.T, p rigPath, rule weir.Rule) {
		for _, yOvertakes := range []bool{false, true} {
			r := p.rules(t, rule)
			require.True(t, r.Allow("a"))
			var y bool
			sweep := func() {
				r.Sweep()
				require.Zero(t, r.Len())
				y = yOvertakes && r.Allow("a")
			}
			r.at(2 * time.Hour).clock.overtake.Store(&sweep)
			x := r.Allow("a")
			require.EqualValues(t, 1, r.Stats().Swept)
			require.Equal(t, []bool{!yOvertakes, yOvertakes}, []bool{x, y})
			require.False(t, r.Allow("a"))
		}
	})
}

func TestCase30SweepWithAnOlderTimeKeepsALiveKey(t *testing.T) {
	onBothPaths(t, func(t *testing.T, p rigPath) {
		r := p.rules(t, weir.SlidingLog(1, time.Minute))
		require.True(t, r.Allow("a"))
		require.True(t, r.Allow("idle")) // gives the sweep something to drop
		var passed bool
		call := func() { passed = r.at(71 * time.Second).Allow("a") }
		r.at(70 * time.Second).clock.overtake.Store(&call)
		r.Sweep()
		require.True(t, passed)
		require.EqualValues(t, 1, r.Stats().Swept)
		require.Equal(t, 59*time.Second, r.at(72*time.Second).Take("a", 1).RetryAfter)
	})
}

func TestCase31SweepGivesNoFreshBurst(t *testing.T) {
	onBothPaths(t, func(t *testing.T, p rigPath) {
		r := p.rules(t, weir.TokenBucket(1, 10*time.Second, 1))
		for second := range time.Duration(100) {
			r.at(second * time.Second).Sweep()
			require.Equal(t, second%10 == 0, r.Allow("a"), "second %d", second)
		}
		require.EqualValues(t, 9, r.Stats().Swept)
	})
}

// The bubble cannot end while a goroutine started in it is left.
func TestCase32CloseLeavesNoGoroutine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for range 100 {
			l, err := weir.New(weir.Config{Rules: everyAlgorithm(1, time.Second), SweepInterval: time.Second})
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

func TestCase33LogMemoryFollowsItsEntries(t *testing.T) {
	onBothPaths(t, func(t *testing.T, p rigPath) {
		r := p.rules(t, weir.SlidingLog(1e6, time.Minute))
		before := liveHeapBytes()
		for i := range 1000 {
			require.True(t, r.Allow(numberedKey("k", i)))
		}
		require.Less(t, liveHeapBytes()-before, int64(1000*1024))
		require.Equal(t, 1000, r.Len())
		r.at(time.Minute).Sweep()
		require.Zero(t, r.Len())
	})
}

func TestCase34CancelledWaitChargesNothing(t *testing.T) {
	onEveryAlgorithm(t, 1, time.Second, func(t *testing.T, p rigPath, rule weir.Rule) {
		r := p.rules(t, rule)
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		require.ErrorIs(t, r.Wait(ctx, "a", 1), context.Canceled)
		require.True(t, r.Allow("a"))
	})
}

func TestCase35CancelGivesBackTheWholeWait(t *testing.T) {
	onBothPaths(t, func(t *testing.T, p rigPath) {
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

func TestCase36RaisingARateKeepsTheUnitsInUse(t *testing.T) {
	onBothPaths(t, func(t *testing.T, p rigPath) {
		r := p.rules(t, weir.TokenBucket(10, 20*time.Second, 16))
		require.True(t, r.Take("a", 3).Allowed)
		require.NoError(t, r.SetRules(weir.TokenBucket(1000, 20*time.Second, 16)))
		d := r.Take("a", 1)
		require.True(t, d.Allowed)
		require.EqualValues(t, 12, d.Remaining)
	})
}

func TestCase38DenialChargesNoRule(t *testing.T) {
	short, long := weir.FixedWindow(2, time.Second), weir.FixedWindow(5, time.Minute)
	onBothPaths(t, func(t *testing.T, p rigPath) {
		for _, rules := range [][]weir.Rule{{short, long}, {long, short}} {
			r := p.rules(t, rules...)
			var passed [3]int
			var last weir.Decision
			for i := range 30 {
				if last = r.at(time.Duration(i/10)*time.Second).Take("a", 1); last.Allowed {
					passed[i/10]++
				}
			}
			require.Equal(t, [3]int{2, 2, 1}, passed)
			require.Equal(t, 58*time.Second, last.RetryAfter)
		}
	})
}

func TestCase40JoinedKeysDoNotCollide(t *testing.T) {
	separators := []string{",1:", "1:", ",0:,"}
	for b := range 256 {
		separators = append(separators, string([]byte{byte(b)}))
	}
	onBothPaths(t, func(t *testing.T, p rigPath) {
		r := p.rules(t, weir.FixedWindow(1, time.Minute))
		for i, sep := range separators {
			r.at(time.Duration(i) * time.Minute)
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
