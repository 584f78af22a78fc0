package refmodel

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

const largestWindow = 1_000_000_000_000_000

// exactWindows returns the corners of the range, for each kind of window.
func exactWindows() (rules []weir.Rule) {
	for _, r := range []weir.Rule{
		{Limit: 1, Period: 1},
		{Limit: 10, Period: 1},
		{Limit: 29, Period: 3},
		{Limit: 3, Period: time.Second},
		{Limit: 1<<30 - 1, Period: time.Second + 7},
		{Limit: 1 << 30, Period: 1<<30/10 + 1},
		{Limit: 10_000_000_000, Period: time.Second},
		{Limit: largestWindow, Period: largestWindow / 10},
		{Limit: largestWindow - 1, Period: fiveYears - 1},
		{Limit: largestWindow, Period: fiveYears},
		{Limit: 1, Period: leapYear},
	} {
		for _, r.Algorithm = range []weir.Algorithm{weir.AlgorithmFixedWindow, weir.AlgorithmSlidingWindow, weir.AlgorithmSlidingLog} {
			rules = append(rules, r)
		}
	}
	return rules
}

// A windowRun makes each call on a limiter and on the reference model.
type windowRun struct {
	*testrig.Rig
	t     *testing.T
	model *reference
}

func newWindowRun(t *testing.T, p testrig.Path, rule weir.Rule) *windowRun {
	r := p.Rules(t, rule)
	return &windowRun{r, t, newReference(r.Start.UnixNano(), []weir.Rule{rule})}
}

func (w *windowRun) pass(d time.Duration) {
	w.model.now += int64(d)
	w.Clock.Advance(d)
}

func (w *windowRun) uptime() time.Duration { return w.Clock.Now().Sub(w.Start) }

func (w *windowRun) take(n int64) weir.Decision {
	w.t.Helper()
	d := w.Take("k", n)
	require.Equal(w.t, w.model.take("k", n), d, "%v, cost %d", w.model.rules[0], n)
	return d
}

func (w *windowRun) settle(d weir.Decision, delta int64) {
	w.Settle("k", d, delta)
	w.model.settle("k", d, delta)
}

// retry waits out a denial of n units, which must end on the very nanosecond.
func (w *windowRun) retry(d weir.Decision, n int64) weir.Decision {
	w.t.Helper()
	w.pass(d.RetryAfter - 1)
	require.Equal(w.t, time.Nanosecond, w.Take("k", n).RetryAfter, w.model.rules[0])
	w.pass(1)
	d = w.take(n)
	require.True(w.t, d.Allowed, w.model.rules[0])
	return d
}

// Every field of every decision is the exact one, with no tolerance.
func TestWindowsAreExactAtTheirLimits(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		retries := 0
		for i, rule := range exactWindows() {
			rng, w := rand.New(rand.NewPCG(uint64(i), 5)), newWindowRun(t, p, rule)
			var taken weir.Decision
			for step := 0; step < 20 && w.uptime() < 3*tenYears; step++ {
				switch rng.IntN(6) {
				case 0, 1:
					w.pass(time.Duration(1 + rng.Int64N(int64(rule.Period))))
				case 2:
					w.settle(taken, []int64{math.MaxInt64, 1, -anySize(rng, rule.Limit)}[rng.IntN(3)])
				}
				n := 1 + rng.Int64N(rule.Limit)>>rng.IntN(3)
				if taken = w.take(n); !taken.Allowed {
					taken = w.retry(taken, n)
					retries++
				}
			}
		}
		require.Greater(t, retries, 150)
	})
}

// Window numbers run out soonest at the greatest rate. The key is in use, in
// this window and the one before, at the moment that they are renewed.
func TestWindowsAreExactThroughTenYears(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		for _, rule := range []weir.Rule{
			weir.FixedWindow(10, 1), weir.SlidingWindow(10, 1), weir.SlidingWindow(1<<30, 1<<30/10+1),
			weir.FixedWindow(largestWindow, largestWindow/10), weir.SlidingWindow(largestWindow, largestWindow/10),
		} {
			w, rebases := newWindowRun(t, p, rule), 0
			for w.take(1); w.uptime() < tenYears; rebases++ {
				base := testrig.Base(w.Limiter)
				w.pass(time.Duration(testrig.BaseEnd(w.Limiter)-w.model.now) - rule.Period - 1)
				w.take(rule.Limit / 2)
				w.pass(rule.Period)
				w.take(rule.Limit / 3)
				require.Equal(t, base, testrig.Base(w.Limiter))
				w.pass(1)
				w.take(1)
				require.NotEqual(t, base, testrig.Base(w.Limiter))
				w.retry(w.take(rule.Limit), rule.Limit)
			}
			require.Greater(t, rebases, 3, rule)
		}
	})
}
