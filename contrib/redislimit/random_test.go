package redislimit_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/weirtest"
)

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

func roundUp(d time.Duration) time.Duration {
	return min((d + time.Microsecond - 1).Truncate(time.Microsecond), weir.Never)
}

// resized returns a valid rule like the one given, with a random limit.
func resized(r *rand.Rand, rule weir.Rule) weir.Rule {
	for {
		rule.Limit = pick[int64](r, 1, 3, 7, 10, 60, 1000, 1_000_003, 1e9, 999_999_999_989, 1e15)
		if rule.Algorithm <= weir.AlgorithmLeakyBucket {
			rule.Burst = pick(r, rule.Limit, rule.Limit, 5, 40)
		}
		if (redislimit.Config{Prefix: "weir", Rules: []weir.Rule{rule}}).Validate() == nil {
			return rule
		}
	}
}

func TestAgreesWithLocalLimiter(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	seen := map[weir.Reason]int{}
	for seed := range uint64(80) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { compare(t, s, seed, seen) })
	}
	for _, reason := range []weir.Reason{weir.ReasonNone, weir.ReasonLimited, weir.ReasonBlocked, weir.ReasonImpossible} {
		require.Greater(t, seen[reason], 50, reason)
	}
}

func compare(t *testing.T, s *server, seed uint64, seen map[weir.Reason]int) {
	r, ctx, clock, key := rand.New(rand.NewPCG(seed, 7)), t.Context(), new(weirtest.Clock), fmt.Sprintf("%04d", seed)
	rules := make([]weir.Rule, pick(r, 1, 1, 2, 3))
	for i := range rules {
		period := pick(r, time.Second, 1234567*time.Microsecond, time.Minute, 24*time.Hour, 30*24*time.Hour)
		rules[i] = resized(r, weir.Rule{Name: pick(r, "", fmt.Sprint(i)), Algorithm: weir.Algorithm(r.IntN(5)), Period: period})
	}
	local, err := weir.New(weir.Config{Rules: rules, Clock: clock, SweepInterval: -1, MaxKeys: 1024})
	require.NoError(t, err)
	defer local.Close()
	remote := s.dial(t, clock, rules...)

	taken, last := []weir.Decision{{Allowed: true}}, weir.Decision{}
	agree := func(want, got weir.Decision, n int64) {
		want.RetryAfter, want.ResetAfter = roundUp(want.RetryAfter), roundUp(want.ResetAfter)
		require.Equal(t, want, got, "cost %d under %v", n, rules)
		seen[got.Reason]++
		last = got
	}
	settle := func(d weir.Decision, delta int64) {
		local.Settle(key, d, delta)
		require.NoError(t, remote.SettleContext(ctx, key, d, delta))
	}
	for range 150 {
		rule := pick(r, rules...)
		most := local.Peek(key, 0).Limit
		n := pick(r, 0, 1, 1, 2, 1+r.Int64N(most), 1+r.Int64N(most/8+1), last.Remaining, last.Remaining+1)
		switch op := r.IntN(100); {
		case op < 45:
			agree(local.Take(key, n), take(t, remote, key, n), n)
			if last.Allowed {
				taken = append(taken[max(len(taken)-8, 0):], last)
			}
		case op < 55:
			d, err := remote.PeekContext(ctx, key, n)
			require.NoError(t, err)
			agree(local.Peek(key, n), d, n)
		case op < 70:
			settle(pick(r, taken...), pick(r, n, -n, -n))
		case op < 93:
			d := pick(r, time.Microsecond, rule.Period/50, rule.Period/7, rule.Period, last.RetryAfter, last.RetryAfter-time.Microsecond)
			clock.Advance(max(min(d, 2*rule.Period), 0).Truncate(time.Microsecond))
		case op < 95:
			d := pick(r, 0, time.Second, rule.Period)
			require.NoError(t, local.Block(key, d))
			require.NoError(t, remote.BlockContext(ctx, key, d))
		case op < 96:
			local.Reset(key)
			require.NoError(t, remote.ResetContext(ctx, key))
		default:
			settle(taken[0], 1) // a key skips the rules under which it was never written
			i := r.IntN(len(rules))
			rules[i] = resized(r, rules[i])
			require.NoError(t, local.SetRules(rules...))
			require.NoError(t, remote.SetRules(rules...))
		}
		// The key must not expire in real time while the clock stands still.
		require.NoError(t, s.Expire(ctx, nameOf(key), time.Hour).Err())
	}
}

// Refunds land all over a long log, while its head expires and is trimmed.
func TestLongLog(t *testing.T) {
	t.Parallel()
	s, r, clock := startRedis(t), rand.New(rand.NewPCG(1, 2)), new(weirtest.Clock)
	const entries = 4000
	rule := weir.SlidingLog(1e6, entries*time.Second)
	local, err := weir.New(weir.Config{Rules: []weir.Rule{rule}, Clock: clock})
	require.NoError(t, err)
	defer local.Close()
	remote := s.dial(t, clock, rule)
	var taken []weir.Decision
	agree := func(n int64) {
		clock.Advance(time.Second)
		d := take(t, remote, "k", n)
		require.Equal(t, local.Take("k", n), d)
		taken = append(taken, d)
	}
	commands := func(f func()) int {
		before := s.stat(t, "total_commands_processed:")
		f()
		return s.stat(t, "total_commands_processed:") - before
	}
	for range entries {
		agree(3)
	}
	require.Less(t, commands(func() { agree(3) }), 20)
	require.Less(t, commands(func() { agree(1e6 - entries) }), 40, "a denial that waits for most of the log")
	for range 200 {
		d, delta := pick(r, taken...), -1-r.Int64N(4)
		local.Settle("k", d, delta)
		require.NoError(t, remote.SettleContext(t.Context(), "k", d, delta))
		agree(pick(r, 3, 1e6-r.Int64N(2*entries)))
	}
	require.Less(t, commands(func() { agree(1e6 - entries) }), 150, "the same among refunds")

	clock.Advance(rule.Period - 100*time.Second)
	require.Less(t, commands(func() { agree(1) }), 60, "most of the log expires at once")
	for range 80 {
		agree(1)
	}
	require.Less(t, s.HLen(t.Context(), nameOf("k")).Val(), int64(150))
}

func TestConcurrencyAgreesWithLocalLimiter(t *testing.T) {
	t.Parallel()
	s, r, clock := startRedis(t), rand.New(rand.NewPCG(3, 4)), new(weirtest.Clock)
	local, err := weir.New(weir.Config{Rules: []weir.Rule{weir.Concurrency(10, time.Minute)}, Clock: clock})
	require.NoError(t, err)
	defer local.Close()
	pairs := [][2]weir.Backend{{local, s.dial(t, clock, local.Rules()...)}, {}}
	for i, parent := range pairs[0] {
		pairs[1][i], err = weir.WithRules(parent, weir.Concurrency(25, time.Minute))
		require.NoError(t, err)
	}
	taken, denied := []weir.Decision{{}}, 0
	for range 2000 {
		switch pair, n, op := pick(r, pairs...), r.Int64N(5), r.IntN(10); {
		case op < 6:
			d := take(t, pair[0], "k", n)
			require.Equal(t, d, take(t, pair[1], "k", n))
			if taken = append(taken[max(len(taken)-20, 0):], d); !d.Allowed {
				denied++
			}
		case op < 9:
			d := pick(r, taken...)
			require.NoError(t, errors.Join(pair[0].SettleContext(t.Context(), "k", d, -n), pair[1].SettleContext(t.Context(), "k", d, -n)))
		default:
			clock.Advance(pick(r, 29500*time.Millisecond, 10*time.Second, time.Minute))
		}
	}
	require.Greater(t, denied, 100)
}

func TestReservationsAgreeWithLocalLimiter(t *testing.T) {
	t.Parallel()
	s, ctx := startRedis(t), t.Context()
	sets := [][]weir.Rule{
		{weir.TokenBucket(1, time.Minute, 5)}, {weir.LeakyBucket(2, time.Minute, 5)},
		{weir.TokenBucket(1, time.Minute, 8), weir.TokenBucket(4, time.Minute, 5)},
		{weir.LeakyBucket(2, time.Minute, 5), weir.TokenBucket(1, time.Minute, 8)},
	}
	queued := 0
	for seed := range uint64(24) {
		r, clock, key := rand.New(rand.NewPCG(seed, 5)), new(weirtest.Clock), fmt.Sprint(seed)
		local, err := weir.New(weir.Config{Rules: sets[seed%4], Clock: clock, SweepInterval: -1})
		require.NoError(t, err)
		remote := s.dial(t, clock, local.Rules()...)
		var cancels []func() error
		for step := range 120 {
			switch n, op := r.Int64N(7), r.IntN(20); {
			case op < 10:
				maxDelay := pick(r, 0, 3*time.Minute, weir.Never, weir.Never)
				want := local.Reserve(key, n, maxDelay)
				got, err := remote.ReserveContext(ctx, key, n, maxDelay)
				require.NoError(t, err)
				require.Equal(t, want.Delay(), got.Delay(), "seed %d, step %d", seed, step)
				if got.OK() && got.Delay() > 10*time.Minute {
					queued++
				}
				cancels = append(cancels, func() error { want.Cancel(); return got.CancelContext(ctx) })
			case op < 16 && len(cancels) > 0:
				i := max(len(cancels)-pick(r, 1, 1, 2, 3), 0)
				require.NoError(t, cancels[i]())
				// If those after it were cancelled too, Redis alone would give back the rest of it.
				if cancels = slices.Delete(cancels, i, i+1); i < len(cancels) {
					cancels = nil
				}
			case op < 17:
				local.Settle(key, weir.Decision{Allowed: true}, n)
				require.NoError(t, remote.SettleContext(ctx, key, weir.Decision{Allowed: true}, n))
			default:
				clock.Advance(time.Duration(r.IntN(30)) * 15 * time.Second)
			}
		}
	}
	require.Greater(t, queued, 50)
}

// Plans of very different sizes call one key.
func TestPlansAgreeWithLocalLimiter(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	for seed := range uint64(60) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { comparePlans(t, s, seed) })
	}
}

func comparePlans(t *testing.T, s *server, seed uint64) {
	r, ctx, clock, key := rand.New(rand.NewPCG(seed, 11)), t.Context(), new(weirtest.Clock), fmt.Sprintf("%04d", seed)
	zone, err := time.LoadLocation(pick(r, "UTC", "America/Santiago", "Australia/Lord_Howe"))
	require.NoError(t, err)
	rules := make([]weir.Rule, pick(r, 1, 1, 2, 3))
	// Each plan's bucket has a rate of its own, and one that the local limiter does not
	// round, since a slower plan would magnify the difference.
	used := map[[2]int64]bool{}
	resize := func(i int) {
		for {
			rules[i] = resized(r, rules[i])
			if id := [2]int64{int64(i), rules[i].Limit}; rules[i].Burst == 0 || !used[id] && rules[i].Limit <= 1e9 && rules[i].Limit != 1_000_003 {
				used[id] = true
				return
			}
		}
	}
	for i := range rules {
		rule := weir.Rule{Algorithm: weir.Algorithm(r.IntN(5)), Period: pick(r, time.Hour, 24*time.Hour, 30*24*time.Hour)}
		if r.IntN(4) == 0 {
			rule = weir.Calendar(1, pick(r, weir.Day, weir.Week, weir.Month), zone)
		}
		rules[i] = rule.Named(pick(r, "", fmt.Sprint(i)))
		resize(i)
	}
	local, err := weir.New(weir.Config{Rules: rules, Clock: clock, SweepInterval: -1, MaxKeys: 1024})
	require.NoError(t, err)
	defer local.Close()
	pairs := [][2]weir.Backend{{local, s.dial(t, clock, rules...)}, {}, {}}
	for p := range pairs[1:] {
		for i := range rules {
			resize(i)
		}
		for i, parent := range pairs[0] {
			pairs[p+1][i], err = weir.WithRules(parent, rules...)
			require.NoError(t, err)
		}
	}
	// The key must not expire in real time while the clock stands still. No call shortens this.
	require.NoError(t, s.HSet(ctx, nameOf(key), "kept", 1).Err())
	require.NoError(t, s.Expire(ctx, nameOf(key), time.Hour).Err())

	taken, last := []weir.Decision{{Allowed: true}}, weir.Decision{}
	for step := range 150 {
		pair, period := pick(r, pairs...), pick(r, rules...).Period
		now := pair[0].(*weir.Limiter).Peek(key, 0)
		n := pick(r, 0, 1, 1, 2, 1+r.Int64N(now.Limit), 1+r.Int64N(now.Limit/8+1), now.Remaining, now.Remaining+1)
		switch op := r.IntN(100); {
		case op < 60:
			want := take(t, pair[0], key, n)
			want.RetryAfter, want.ResetAfter = roundUp(want.RetryAfter), roundUp(want.ResetAfter)
			last = take(t, pair[1], key, n)
			require.Equal(t, want, last, "step %d: cost %d under %v", step, n, pair[0].(*weir.Limiter).Rules())
			if last.Allowed {
				taken = append(taken[max(len(taken)-8, 0):], last)
			}
		case op < 75:
			d, delta := pick(r, taken...), pick(r, n, -n, -n)
			require.NoError(t, errors.Join(pair[0].SettleContext(ctx, key, d, delta), pair[1].SettleContext(ctx, key, d, delta)))
		default:
			d := pick(r, time.Microsecond, period/50, period/7, period, last.RetryAfter, last.RetryAfter-time.Microsecond)
			clock.Advance(max(min(d, 2*period), 0).Truncate(time.Microsecond))
		}
	}
}
