package weir_test

// These tests check that a limiter holds no more slots and queues than it needs.

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

// The rest of the 32 bytes that a key may take is the shards' own.
func TestBytesPerKeyStayLevel(t *testing.T) {
	l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, time.Hour, 5)}, SweepInterval: -1})
	require.NoError(t, err)
	for i := range 300_000 {
		if l.Allow(testrig.Key("", i)); i >= 100_000 && i%2000 == 0 {
			st := l.SlotStats()
			require.InDelta(t, 27, float64(st.Bytes)/float64(st.Keys), 2, "at %d keys", i)
		}
	}
}

func TestSweepDropsAKeyOnlyOnceItIsUnused(t *testing.T) {
	testrig.OnEveryAlgorithm(t, 3, time.Second, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		r := p.Rules(t, rule)
		idle := r.Take("a", 2).ResetAfter
		before := r.At(idle-1).Peek("a", 3)
		r.Sweep()
		require.Equal(t, 1, r.Len())
		require.Equal(t, before, r.Peek("a", 3))
		r.At(idle).Sweep()
		require.Equal(t, weir.Stats{Swept: 1}, r.SlotStats())
	})
}

func TestSweepShrinksTheTable(t *testing.T) {
	r := testrig.Path(testrig.NewFast).Config(t, weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, time.Second, 10)}, MaxKeys: 1 << 14})
	for i := range 5000 {
		r.Allow(testrig.Key("brief", i))
	}
	for i := range 50 {
		r.Take(testrig.Key("lasting", i), 10)
	}
	before := r.SlotStats()
	r.At(time.Second).Sweep()
	after := r.SlotStats()
	require.Equal(t, weir.Stats{Keys: 50, Bytes: after.Bytes, Swept: 5000}, after)
	require.Less(t, after.Bytes, before.Bytes/10)
	require.Empty(t, r.Forgotten("lasting", 50))
}

func requireQueues(t *testing.T, l *weir.Limiter, want int) {
	t.Helper()
	held, counted := l.Queues()
	require.Equal(t, want, held, "queues held")
	require.Equal(t, want, counted, "queues counted")
}

func TestNoQueueOutlastsItsWaiters(t *testing.T) {
	for _, rule := range append(testrig.EveryAlgorithm(4, time.Second), weir.Concurrency(4, time.Second)) {
		endings := map[error]int{}
		for seed := range uint64(40) {
			synctest.Test(t, func(t *testing.T) {
				l, err := weir.New(weir.Config{Rules: []weir.Rule{rule}, MaxKeys: 100, SweepInterval: -1})
				require.NoError(t, err)
				for _, err := range waitAtRandom(t, l, rand.New(rand.NewPCG(seed, 1))) {
					for _, ending := range []error{nil, context.Canceled, context.DeadlineExceeded, weir.ErrImpossible} {
						if errors.Is(err, ending) {
							endings[ending]++
						}
					}
				}
				requireQueues(t, l, 0)
			})
		}
		require.Len(t, endings, 4, "how waits that slept ended under %v: %v", rule, endings)
	}
}

// waitAtRandom starts waits among the calls that disturb them, and returns the errors of those that slept.
func waitAtRandom(t *testing.T, l *weir.Limiter, rng *rand.Rand) (errs []error) {
	var mu sync.Mutex
	var group sync.WaitGroup
	rule := l.Rules()[0]
	plan, err := l.WithRules(rule)
	require.NoError(t, err)
	for range 60 {
		key, n := testrig.Key("k", rng.IntN(2)), 1+rng.Int64N(4)
		patience := time.Duration(rng.IntN(4000)) * time.Millisecond
		switch op := rng.IntN(12); op {
		case 0:
			require.NoError(t, l.Block(key, patience))
		case 1:
			l.Reset(key)
		case 2:
			l.Settle(key, l.Take(key, n), -n)
		case 3:
			rule.Limit, rule.Burst = n, n*min(rule.Burst, 1)
			require.NoError(t, l.SetRules(rule))
		default:
			group.Go(func() {
				ctx, cancel := context.WithTimeout(t.Context(), 2*patience)
				defer cancel()
				if op%3 == 0 {
					time.AfterFunc(patience/4, cancel)
				}
				start := time.Now()
				if err := []*weir.Limiter{l, plan}[op%2].Wait(ctx, key, n); time.Since(start) > 0 {
					mu.Lock()
					defer mu.Unlock()
					errs = append(errs, err)
				}
			})
		}
		time.Sleep(time.Duration(1+rng.IntN(200)) * time.Millisecond)
	}
	group.Wait()
	return errs
}

// Real time and real parallelism. Only a lower bound is put on the time taken.
func TestWaitUnderContention(t *testing.T) {
	for _, rules := range [][]weir.Rule{
		{weir.PerSecond(20000, 1)},
		{weir.LeakyBucket(20000, time.Second, 8)},
		{weir.PerSecond(20000, 1), weir.SlidingLog(15, time.Millisecond)},
	} {
		l, err := weir.New(weir.Config{Rules: rules, MaxKeys: 100, SweepInterval: time.Millisecond})
		require.NoError(t, err)
		start, errs := time.Now(), make([]error, 8)
		var group sync.WaitGroup
		for g := range errs {
			group.Go(func() {
				for range 25 {
					errs[g] = errors.Join(errs[g], l.Wait(t.Context(), "k", 1), l.Block("k", time.Duration(g)), testrig.Rebuild(l))
				}
			})
		}
		group.Wait()
		require.NoError(t, errors.Join(errs...))
		require.GreaterOrEqual(t, time.Since(start), 199*50*time.Microsecond)
		requireQueues(t, l, 0)
		require.NoError(t, l.Close())
	}
}

func TestWaitAllGetsItsTurnInTwoBusyLeakyBuckets(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.LeakyBucket(10, time.Second, 50)}, SweepInterval: -1})
		require.NoError(t, err)
		ctx, stop := context.WithTimeout(t.Context(), time.Minute)
		var mu sync.Mutex
		left := map[string][]time.Time{}
		leave := func(keys ...string) {
			mu.Lock()
			defer mu.Unlock()
			for _, key := range keys {
				left[key] = append(left[key], time.Now())
			}
		}
		var others sync.WaitGroup
		for _, key := range []string{"a", "b"} {
			others.Go(func() {
				for l.Wait(ctx, key, 1) == nil {
					leave(key)
				}
			})
			time.Sleep(30 * time.Millisecond)
		}
		testrig.AllAtOnce(2, func(caller int) { // in both orders, which must not deadlock
			keys := []string{"a", "b", "a"}[caller:]
			for range 10 {
				_, err := weir.WaitAll(ctx, weir.Claim{Backend: l, Key: keys[0], N: 1}, weir.Claim{Backend: l, Key: keys[1], N: 1})
				if assert.NoError(t, err) {
					leave("a", "b")
				}
			}
		})
		stop()
		others.Wait()
		for key, times := range left {
			slices.SortFunc(times, time.Time.Compare)
			for i := range times[1:] {
				require.GreaterOrEqual(t, times[i+1].Sub(times[i]), 100*time.Millisecond, key)
			}
		}
		requireQueues(t, l, 0)
	})
}

func TestRefundBesideSleepersAllocatesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, time.Hour, 2)}, SweepInterval: -1})
		require.NoError(t, err)
		ctx, cancel := context.WithCancel(t.Context())
		for i := range 300 {
			key := testrig.Key("asleep", i)
			require.True(t, l.Take(key, 2).Allowed)
			go func() { assert.ErrorIs(t, l.Wait(ctx, key, 2), context.Canceled) }()
		}
		synctest.Wait()
		requireQueues(t, l, 300)

		keys := []string{"a", "b", "c", "d", "e", "f", "g", "h"}
		require.Zero(t, testing.AllocsPerRun(20, func() {
			for _, key := range keys {
				l.Settle(key, l.Take(key, 1), -1)
			}
		}))
		cancel()
		synctest.Wait()
		requireQueues(t, l, 0)
	})
}

func TestBucketTakesUnder30BytesAKeyAndAPlannedOneAtMost56(t *testing.T) {
	for most, planned := range map[float64]bool{29.99: false, 56: true} {
		l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, time.Hour, 5)}, SweepInterval: -1})
		require.NoError(t, err)
		if planned {
			l, err = l.WithRules(weir.TokenBucket(2, time.Hour, 5))
			require.NoError(t, err)
		}
		for id := range uint64(400_000) {
			if l.AllowID(id); id >= 250_000 && id%5000 == 0 {
				st := l.Stats()
				require.LessOrEqual(t, float64(st.Bytes)/float64(st.Keys), most, "at %d keys", id)
			}
		}
	}
}
