package weir_test

import (
	"math"
	"math/big"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/refmodel"
	"github.com/weir/weir/internal/testrig"
)

const (
	leapYear  = 366 * 24 * time.Hour
	fiveYears = 5 * leapYear
	tenYears  = 10 * leapYear
)

// exactRates run from the least rate to the greatest. Their Burst is unset.
var exactRates = []weir.Rule{
	{Limit: 1, Period: leapYear},
	{Limit: 7, Period: fiveYears - 1},
	{Limit: 1000, Period: 24 * time.Hour},
	{Limit: 3, Period: time.Second},
	{Limit: 101, Period: time.Second},
	{Limit: 997, Period: time.Second},
	{Limit: 4093, Period: time.Second},
	{Limit: 10_007, Period: time.Second},
	{Limit: 600_000_000, Period: time.Second},
	{Limit: 999_999_999, Period: time.Second},
	{Limit: 1, Period: 1},
	{Limit: 1_000_000_001, Period: time.Second},
	{Limit: 1 << 30, Period: time.Second},
	{Limit: 7, Period: 3},
	{Limit: 9_999_999_999, Period: time.Second},
	{Limit: 10_000_000_000, Period: time.Second},
	{Limit: 1_000_003, Period: fiveYears - 1},
	{Limit: 99_194_853_094_755_497, Period: 61_305_790_721_611_591}, // neighbouring Fibonacci numbers
	{Limit: int64(fiveYears) - 1, Period: fiveYears},
	{Limit: 10*int64(fiveYears) - 1, Period: fiveYears},
}

// anySize returns a number from 1 to most, with each length in bits as likely.
func anySize(rng *rand.Rand, most int64) int64 {
	for {
		if n := most >> rng.IntN(63); n > 0 {
			return n - rng.Int64N((n+1)/2)
		}
	}
}

// unitsIn returns the whole units that a rule gains in a time.
func unitsIn(r weir.Rule, d time.Duration) int64 {
	n := new(big.Int).Mul(big.NewInt(r.Limit), big.NewInt(int64(d)))
	return n.Div(n, big.NewInt(int64(r.Period))).Int64()
}

// exactBuckets returns each of exactRates and some random ones, with bursts
// from 1 to five years' worth.
func exactBuckets() (rules []weir.Rule) {
	rng := rand.New(rand.NewPCG(1, 1))
	add := func(r weir.Rule, bursts ...int64) {
		for _, r.Burst = range bursts {
			r.Algorithm = weir.Algorithm(len(rules) % 2) // token or leaky
			rules = append(rules, r)
		}
	}
	for _, r := range exactRates {
		add(r, 1, r.Limit, unitsIn(r, fiveYears))
	}
	for range 30 {
		r := weir.Rule{Period: time.Duration(anySize(rng, int64(fiveYears)))}
		r.Limit = 4 + anySize(rng, 10*int64(r.Period)-4)
		add(r, anySize(rng, unitsIn(r, fiveYears)))
	}
	return rules
}

// exactBucket is a bucket in exact fractions. Times count from the rig's start.
type exactBucket struct {
	rule    weir.Rule
	emptyAt *big.Rat
}

// after returns the time at which n units have refilled since another.
func (b *exactBucket) after(from *big.Rat, n int64) *big.Rat {
	d := big.NewRat(int64(b.rule.Period), b.rule.Limit)
	return d.Add(from, d.Mul(d, big.NewRat(n, 1)))
}

func (b *exactBucket) add(now time.Duration, n int64) {
	t := big.NewRat(int64(now), 1)
	if b.emptyAt.Cmp(t) < 0 {
		b.emptyAt = t
	}
	b.emptyAt = b.after(b.emptyAt, n)
}

// wait returns the nanoseconds from now until n units fit, rounded up. It is
// negative if they have for some time.
func (b *exactBucket) wait(now time.Duration, n int64) int64 {
	return refmodel.RoundUp(b.after(b.emptyAt, n-b.rule.Burst)) - int64(now)
}

// follow checks a Take's decision to within tolerance nanoseconds, and charges
// what it did.
func (b *exactBucket) follow(t *testing.T, now time.Duration, n int64, d weir.Decision, tolerance int64) {
	t.Helper()
	near := func(what string, got time.Duration, want int64) {
		t.Helper()
		if miss := int64(got) - max(want, 0); max(miss, -miss) > tolerance {
			t.Fatalf("%v, cost %d at %d: %s is %d, want %d", b.rule, n, now, what, got, want)
		}
	}
	require.Equal(t, d.Allowed, d.RetryAfter == 0)
	if near("RetryAfter", d.RetryAfter, b.wait(now, n)); d.Allowed {
		b.add(now, n)
	} else if b.wait(now, n) <= -tolerance {
		t.Fatalf("%v, cost %d at %d: denied", b.rule, n, now)
	}
	near("ResetAfter", d.ResetAfter, b.wait(now, b.rule.Burst))
	if d.Remaining > 0 && b.wait(now, d.Remaining) > tolerance ||
		d.Remaining < b.rule.Burst && b.wait(now, d.Remaining+1) <= -tolerance {
		t.Fatalf("%v, cost %d at %d: Remaining is %d", b.rule, n, now, d.Remaining)
	}
}

func TestExactBucketsCoverBothKindsOfTick(t *testing.T) {
	kinds := map[bool]int{}
	for _, rule := range exactBuckets() {
		kinds[weir.TicksDivide(rule)]++
	}
	require.GreaterOrEqual(t, min(kinds[true], kinds[false]), 25, kinds)
}

// Every instant is the exact one, rounded up, if ticks divide a nanosecond, and
// otherwise within 1 ns of that. A denied call passes at RetryAfter, no sooner.
func TestBucketInstantsAreExact(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		retries := 0
		for i, rule := range exactBuckets() {
			rng, r := rand.New(rand.NewPCG(uint64(i), 2)), p.Rules(t, rule)
			b, tolerance := &exactBucket{rule, new(big.Rat)}, int64(1)
			if weir.TicksDivide(rule) {
				tolerance = 0
			}
			var now time.Duration
			take := func(n int64) weir.Decision {
				d := r.At(now).Take("k", n)
				b.follow(t, now, n, d, tolerance)
				return d
			}
			for step := 0; step < 60 && now < tenYears; step++ {
				n := anySize(rng, rule.Burst)
				switch rng.IntN(8) {
				case 0:
					now += time.Duration(anySize(rng, int64(leapYear)))
				case 1:
					now += time.Duration(rng.Int64N(max(b.wait(now, rule.Burst), 1))/4 + 1)
				case 2, 3:
					delta := n * int64(rng.IntN(3)-1)
					if b.wait(now, 0) > 0 { // more debt could reach the ceiling
						delta = -n
					}
					r.At(now).Settle("k", weir.Decision{Allowed: true, UnixNano: r.Start.Add(now).UnixNano()}, delta)
					b.add(now, delta)
				case 4, 5:
					take(max(r.At(now).Peek("k", 0).Remaining, 1))
				}
				if d := take(n); !d.Allowed && rng.IntN(2) == 0 {
					now += d.RetryAfter - 1
					require.Equal(t, time.Nanosecond, take(n).RetryAfter, rule)
					now++
					require.True(t, take(n).Allowed, rule)
					retries++
				}
			}
		}
		require.Greater(t, retries, 500)
	})
}

func TestWholeBurstsAndPeriodsAreExact(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		for i, rule := range exactBuckets() {
			rng, r := rand.New(rand.NewPCG(uint64(i), 3)), p.Rules(t, rule)
			now := time.Duration(rng.Int64N(int64(leapYear)))
			for left := rule.Burst; left > 0; {
				n := 1 + rng.Int64N(left)
				left -= n
				d := r.At(now).Take("k", n)
				require.True(t, d.Allowed, rule)
				require.Equal(t, left, d.Remaining, rule)
			}
			require.False(t, r.Allow("k"), rule)
			for range 3 {
				if rule.Burst < rule.Limit {
					break
				}
				periods := anySize(rng, rule.Burst/rule.Limit)
				wait := time.Duration(periods) * rule.Period
				require.Equal(t, wait, r.Take("k", periods*rule.Limit).RetryAfter, rule)
				now += wait
				require.False(t, r.At(now-1).Take("k", periods*rule.Limit).Allowed, rule)
				require.True(t, r.At(now).Take("k", periods*rule.Limit).Allowed, rule)
				require.False(t, r.Allow("k"), rule)
			}
		}
	})
}

// A caller takes all there is, at odd moments, for ten years.
func TestBucketErrorDoesNotAccumulate(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		rebased := map[bool]int{}
		for i, rule := range exactRates {
			// The burst is the least that cannot overflow between two calls.
			const gap = 14 * 24 * time.Hour
			rule.Burst = unitsIn(rule, gap) + 2
			rng, r := rand.New(rand.NewPCG(uint64(i), 4)), p.Rules(t, rule)
			require.True(t, r.Take("k", rule.Burst).Allowed)
			base, total, end := r.Base(), int64(0), tenYears/rule.Period*rule.Period
			for now := time.Duration(0); now < end; {
				now = min(now+1+time.Duration(rng.Int64N(int64(gap))), end)
				n := r.At(now).Peek("k", 0).Remaining
				total += n
				if !r.Take("k", n).Allowed || r.Allow("k") || total < unitsIn(rule, now-1) || total > unitsIn(rule, now+1) {
					t.Fatalf("%v: %d units by %d, want %d", rule, total, now, unitsIn(rule, now))
				}
			}
			require.Equal(t, unitsIn(rule, end), total, rule)
			if r.Base() != base {
				rebased[weir.TicksDivide(rule)]++
			}
		}
		require.GreaterOrEqual(t, min(rebased[true], rebased[false]), 2, "rules that took a new base: %v", rebased)
	})
}

// Five years' burst and as much debt, which every bucket can count, are run up at
// various ages of the limiter and repaid over ten years.
func TestFullDebtOfFiveYearsIsExact(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		for _, rule := range exactRates {
			rule.Burst = unitsIn(rule, fiveYears)
			for _, start := range []time.Duration{0, 24*time.Hour + 1, leapYear + 7, tenYears - 1} {
				r, b := p.Rules(t, rule), &exactBucket{rule, new(big.Rat)}
				r.Allow("first")
				d := r.At(start).Take("k", rule.Burst)
				b.follow(t, start, rule.Burst, d, 1)
				r.Settle("k", d, rule.Burst)
				b.add(start, rule.Burst)
				end := start + r.Take("k", rule.Burst).RetryAfter
				for now := start; now < end; now += leapYear - 1 {
					d = r.At(now).Take("k", rule.Burst)
					b.follow(t, now, rule.Burst, d, 1)
					require.Equal(t, end, now+d.RetryAfter, rule)
				}
				require.False(t, r.At(end-1).Take("k", rule.Burst).Allowed, rule)
				require.True(t, r.At(end).Take("k", rule.Burst).Allowed, rule)
			}
		}
	})
}

// The deepest state there is must not wrap round, and must end when it says it will.
func TestDebtAtTheCeilingEndsOnTime(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		for _, rule := range exactRates {
			rule.Burst = unitsIn(rule, fiveYears)
			r := p.Rules(t, rule)
			d := r.Take("k", rule.Burst)
			for range 4 {
				r.Settle("k", d, math.MaxInt64)
			}
			end := r.Peek("k", 0).ResetAfter
			require.GreaterOrEqual(t, end, tenYears, rule)
			r.Settle("k", d, math.MaxInt64)
			for now := time.Duration(0); now < end; now += leapYear - 1 {
				require.Equal(t, end, now+r.At(now).Take("k", rule.Burst).RetryAfter, rule)
			}
			require.False(t, r.At(end-1).Take("k", rule.Burst).Allowed, rule)
			require.True(t, r.At(end).Take("k", rule.Burst).Allowed, rule)
		}
	})
}
