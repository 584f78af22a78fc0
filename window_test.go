package weir_test

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/refmodel"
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

// Every field of every decision is the exact one, with no tolerance.
func TestWindowsAreExactAtTheirLimits(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		retries := 0
		for i, rule := range exactWindows() {
			rng, w := rand.New(rand.NewPCG(uint64(i), 5)), refmodel.NewPair(t, p, rule)
			var taken weir.Decision
			for step := 0; step < 20 && w.Uptime() < 3*tenYears; step++ {
				switch rng.IntN(6) {
				case 0, 1:
					w.Pass(time.Duration(1 + rng.Int64N(int64(rule.Period))))
				case 2:
					w.Correct(taken, []int64{math.MaxInt64, 1, -anySize(rng, rule.Limit)}[rng.IntN(3)])
				}
				n := 1 + rng.Int64N(rule.Limit)>>rng.IntN(3)
				if taken = w.Charge(n); !taken.Allowed {
					taken = w.Retry(taken, n)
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
			w, rebases := refmodel.NewPair(t, p, rule), 0
			for w.Charge(1); w.Uptime() < tenYears; rebases++ {
				base := w.Base()
				w.Pass(time.Duration(w.BaseEnd()-w.Clock.Now().UnixNano()) - rule.Period - 1)
				w.Charge(rule.Limit / 2)
				w.Pass(rule.Period)
				w.Charge(rule.Limit / 3)
				require.Equal(t, base, w.Base())
				w.Pass(1)
				w.Charge(1)
				require.NotEqual(t, base, w.Base())
				w.Retry(w.Charge(rule.Limit), rule.Limit)
			}
			require.Greater(t, rebases, 3, rule)
		}
	})
}
