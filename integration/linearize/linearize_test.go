package linearize

import (
	"flag"
	"runtime"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
)

var histories = flag.Int("histories", 5, "least number of histories for each algorithm and clock")

// SetRules alternates between the two rules of a pair.
var rulePairs = [][2]weir.Rule{
	{weir.TokenBucket(6, period, 8), weir.TokenBucket(4, period, 5)},
	{weir.LeakyBucket(6, period, 8), weir.LeakyBucket(4, period, 5)},
	{weir.FixedWindow(8, period), weir.FixedWindow(5, period)},
	{weir.SlidingWindow(8, period), weir.SlidingWindow(5, period)},
	{weir.SlidingLog(8, period), weir.SlidingLog(5, period)},
}

// A scene runs f with a fresh clock.
type scene func(t *testing.T, f func(*testing.T, timing))

func frozen(t *testing.T, f func(*testing.T, timing)) {
	c := new(yieldingClock)
	f(t, timing{clock: c, now: c.peek})
}

func advancing(t *testing.T, f func(*testing.T, timing)) {
	c := new(yieldingClock)
	f(t, timing{clock: c, now: c.peek, duringCalls: func() { c.ticks.Add(1) }})
}

// The built-in clock is the only way to the hot path, which every rule but a log
// has. builtIn runs it on fake time, so that every field of a decision is checked.
func builtIn(t *testing.T, f func(*testing.T, timing)) {
	synctest.Test(t, func(t *testing.T) {
		f(t, timing{now: time.Now, betweenRounds: func() { time.Sleep(7 * tick) }})
	})
}

// realTime runs the built-in clock as programs do. Without the race detector that
// takes the assembly, where there is any. No window ends within a day of now.
func realTime(t *testing.T, f func(*testing.T, timing)) {
	const day = 24 * time.Hour
	now, long := time.Duration(time.Now().UnixNano()), 300*day
	for (now-day)/long != (now+day)/long {
		long += day
	}
	f(t, timing{now: new(yieldingClock).peek, realPeriod: long})
}

func TestLinearizableOnAFrozenClock(t *testing.T)     { requireLinearizable(t, frozen) }
func TestLinearizableOnAnAdvancingClock(t *testing.T) { requireLinearizable(t, advancing) }
func TestLinearizableOnTheBuiltInClock(t *testing.T)  { requireLinearizable(t, builtIn) }
func TestLinearizableInRealTime(t *testing.T)         { requireLinearizable(t, realTime) }

func requireLinearizable(t *testing.T, in scene) {
	// With several threads, calls overlap even on one core.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), 2)))
	for _, rules := range rulePairs {
		t.Run(rules[0].Algorithm.String(), func(t *testing.T) {
			var sum tally
			seed := 0
			// Overlap is up to the scheduler. Go on until there has been enough,
			// and for a moment longer in the hope of plenty.
			start := time.Now()
			wantMore := func() bool { return sum.overlaps < 1000 && time.Since(start) < time.Second/2 }
			for ; seed < *histories || !sum.isEnough() || wantMore(); seed++ {
				require.True(t, sum.isEnough() || time.Since(start) < time.Minute, "too little happened: %+v", sum)
				var history []porcupine.Operation
				in(t, func(t *testing.T, tm timing) { history = record(t, rules, tm, uint64(seed), &sum) })
				if result := check(rules[0], history); result != porcupine.Ok {
					slices.SortFunc(history, func(a, b porcupine.Operation) int { return int(a.Call - b.Call) })
					for _, op := range history {
						t.Logf("%d-%d: %+v: %+v", op.Call, op.Return, op.Input, op.Output)
					}
					t.Fatalf("history %d is %s", seed, result)
				}
			}
			t.Logf("%d histories: %+v", seed, sum)
		})
	}
}

func TestCheckerRejectsACorruptedHistory(t *testing.T) {
	for name, corrupt := range map[string]func(*weir.Decision){
		"verdict":    func(d *weir.Decision) { d.Allowed, d.Reason = true, weir.ReasonNone },
		"RetryAfter": func(d *weir.Decision) { d.RetryAfter++ },
		"ResetAfter": func(d *weir.Decision) { d.ResetAfter++ },
		"time":       func(d *weir.Decision) { d.UnixNano += int64(tick) },
	} {
		for _, rules := range rulePairs {
			frozen(t, func(t *testing.T, tm timing) {
				var history []porcupine.Operation
				denial := -1
				for seed := uint64(0); denial < 0; seed++ {
					history = record(t, rules, tm, seed, new(tally))
					denial = slices.IndexFunc(history, func(op porcupine.Operation) bool {
						return op.Output.(weir.Decision).Reason == weir.ReasonLimited
					})
				}
				d := history[denial].Output.(weir.Decision)
				corrupt(&d)
				history[denial].Output = d
				require.Equal(t, porcupine.Illegal, check(rules[0], history), "%v with a wrong %s", rules[0], name)
			})
		}
	}
}

// Each of these decisions is right in some state. Only their order is wrong.
func TestCheckerRejectsLostAndStaleUpdates(t *testing.T) {
	for _, rules := range rulePairs {
		c := new(yieldingClock)
		l, err := weir.New(weir.Config{Rules: rules[:1], Clock: c, SweepInterval: -1})
		require.NoError(t, err)
		now := c.peek().UnixNano()
		op := func(m method, d weir.Decision, start, end int64) porcupine.Operation {
			return porcupine.Operation{Input: call{method: m, n: 1, first: now, last: now}, Output: d, Call: start, Return: end}
		}
		verdict := func(ops ...porcupine.Operation) porcupine.CheckResult { return check(rules[0], ops) }
		unused, first, second := l.Peek(key, 1), l.Take(key, 1), l.Take(key, 1)

		require.Equal(t, porcupine.Ok, verdict(op(take, second, 1, 3), op(take, first, 2, 4)))
		require.Equal(t, porcupine.Illegal, verdict(op(take, first, 1, 3), op(take, first, 2, 4)), "a lost charge")
		require.Equal(t, porcupine.Ok, verdict(op(take, first, 1, 3), op(peek, unused, 2, 4)))
		require.Equal(t, porcupine.Illegal, verdict(op(take, first, 1, 2), op(peek, unused, 3, 4)), "a stale read")
	}
}

// overtakingClock runs a function once, just after a reading.
type overtakingClock struct {
	yieldingClock
	meanwhile func()
}

func (c *overtakingClock) Now() time.Time {
	if f := c.meanwhile; f != nil {
		c.meanwhile = nil
		defer f()
	}
	return c.peek()
}

// A call that is overtaken by a move decides at the time of the move or later,
// and must count its waits from then.
func TestOvertakenCallDescribesOneInstant(t *testing.T) {
	c, rule := new(overtakingClock), rulePairs[0][0]
	l, err := weir.New(weir.Config{Rules: []weir.Rule{rule}, Clock: c, MaxKeys: 1000, SweepInterval: -1})
	require.NoError(t, err)
	c.meanwhile = func() {
		c.ticks.Add(1)
		l.Allow("other")
	}
	got := l.Take(key, 1)
	require.Nil(t, c.meanwhile)
	_, want := usage{rule: rule}.decide(call{method: take, n: 1}, c.peek().UnixNano())
	require.Equal(t, want, got)
}

// In real time the model ignores a decision's times, but not its counts.
func TestCheckerRejectsALostChargeInRealTime(t *testing.T) {
	for _, rules := range rulePairs {
		realTime(t, func(t *testing.T, tm timing) {
			l, err := weir.New(weir.Config{Rules: []weir.Rule{tm.forLimiter(rules[0])}, SweepInterval: -1})
			require.NoError(t, err)
			r := &recorder{timing: tm, limiter: l}
			charge := func() { r.do(0, call{method: take, n: 1}, func() weir.Decision { return l.Take(key, 1) }) }
			charge()
			charge()
			require.Equal(t, porcupine.Ok, check(rules[0], r.history[0]))
			r.history[0][1].Output = r.history[0][0].Output
			require.Equal(t, porcupine.Illegal, check(rules[0], r.history[0]))
		})
	}
}
