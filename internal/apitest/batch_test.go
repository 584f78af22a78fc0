package apitest

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

func allowBatch(l *weir.Limiter, keys ...string) []bool {
	allowed := make([]bool, len(keys))
	l.AllowBatch(allowed, keys)
	return allowed
}

// Twin limiters get the same calls, one in batches and one singly.
func TestBatchDecidesAsItsCallsWouldOneByOne(t *testing.T) {
	every := testrig.EveryAlgorithm(4, time.Minute)
	sets := map[string][]weir.Rule{
		"bucket+window": {weir.TokenBucket(3, time.Second, 6), every[3]},
		"window+bucket": {weir.FixedWindow(9, time.Minute), every[0]},
		"all":           every,
		"odd rate":      {weir.TokenBucket(999_999_937, 1000*24*time.Hour+1, 5)},
		"calendar":      {weir.Calendar(30, weir.Day, nil)},
		"concurrency":   {weir.Concurrency(4, time.Minute)},
	}
	for _, r := range every {
		sets[r.Algorithm.String()] = []weir.Rule{r}
	}
	for name, rules := range sets {
		t.Run(name, func(t *testing.T) {
			testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) { compareBatches(t, p, rules) })
		})
	}
}

func compareBatches(t *testing.T, p testrig.Path, rules []weir.Rule) {
	const rounds, keyCount = max(120/testrig.SeedDivisor, 30), 150
	random := rand.New(rand.NewPCG(1, 2))
	twins := [2]*testrig.Rig{p.Rules(t, rules...), p.Rules(t, rules...)}
	callers := [][2]*weir.Limiter{{twins[0].Limiter, twins[1].Limiter}}
	larger := slices.Clone(rules)
	larger[0].Limit++
	var now time.Duration
	splitKeys := 0
	for round := range rounds {
		now += time.Duration(random.Int64N(int64(20 * time.Second)))
		blocked := testrig.Key("", random.IntN(keyCount))
		var plans [2]*weir.Limiter
		for i, r := range twins {
			require.NoError(t, r.At(now).Block(blocked, time.Minute))
			if round == rounds/2 {
				var err error
				plans[i], err = r.WithRules(larger...)
				require.NoError(t, err)
			}
		}
		if round == rounds/2 {
			callers = append(callers, plans)
		}
		keys := make([]string, random.IntN(300))
		for i := range keys {
			keys[i] = testrig.Key("", random.IntN(1+random.IntN(keyCount)))
		}
		pair, want, passed := callers[round/3%len(callers)], make([]bool, len(keys)), map[string]bool{}
		for i, key := range keys {
			if want[i] = pair[0].Allow(key); !want[i] && passed[key] {
				splitKeys++
			}
			passed[key] = want[i]
		}
		require.Equal(t, want, allowBatch(pair[1], keys...), "round %d", round)
		for key := range passed {
			require.Equal(t, pair[0].Usage(key), pair[1].Usage(key), "round %d, key %s", round, key)
		}
	}
	require.Positive(t, splitKeys, "no key had both passes and denials in one batch")
}

func TestBatchReadsASuppliedClockOnce(t *testing.T) {
	r := testrig.Path(weir.New).Rules(t, weir.TokenBucket(1, time.Second, 2))
	allowBatch(r.Limiter, "a", "b")
	before := r.At(time.Second).Clock.Reads.Load()
	require.Equal(t, []bool{true, true, true, false}, allowBatch(r.Limiter, "a", "b", "a", "a"))
	require.Equal(t, before+1, r.Clock.Reads.Load())
}

// The bucket refills faster than calls can be made, so a loop would admit them all.
func TestBatchOnTheBuiltInClockGivesARepeatedKeyOneBurst(t *testing.T) {
	l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1e9, time.Second, 3)}})
	require.NoError(t, err)
	defer l.Close()
	for range 1000 {
		allowed := allowBatch(l, slices.Repeat([]string{"k"}, 200)...)
		require.Equal(t, 3, slices.Index(allowed, false))
		require.NotContains(t, allowed[3:], true)
	}
}

func TestBatchCountsEachCallThatFindsTheTableFull(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Config(t, weir.Config{Rules: []weir.Rule{weir.FixedWindow(2, time.Hour)}, MaxKeys: 2, WhenFull: weir.DenyNewKeys})
		require.Equal(t, []bool{true, true, false, true, false, false}, allowBatch(r.Limiter, "a", "b", "c", "a", "c", "d"))
		require.EqualValues(t, 3, r.Stats().RefusedFull)
	})
}

func TestBatchProtectsARefusedKeyFromEviction(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Config(t, weir.Config{Rules: []weir.Rule{weir.FixedWindow(2, time.Hour)}, MaxKeys: 16})
		require.Equal(t, []bool{true, true, false}, allowBatch(r.Limiter, "k", "k", "k"))
		for i := range 1000 {
			r.Take(testrig.Key("flood", i), 2)
		}
		require.Positive(t, r.Stats().Evicted)
		require.False(t, r.Allow("k"))
	})
}

func TestBatchNeedsRoomForItsResults(t *testing.T) {
	r := testrig.Path(weir.New).Rules(t, weir.FixedWindow(1, time.Hour))
	require.PanicsWithValue(t, "weir: AllowBatch has room for 1 results but 2 keys; make allowed as long as keys", func() {
		r.AllowBatch(make([]bool, 1), []string{"a", "b"})
	})
	require.Zero(t, r.Len())
	r.AllowBatch(nil, nil)
	allowed := []bool{false, true, true}
	r.AllowBatch(allowed, []string{"a", "a"})
	require.Equal(t, []bool{true, false, true}, allowed)
}

// The newcomer sweeps the idle key away after the batch has found it.
func TestBatchCountsTheDenialsOfASweptKeyOnce(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := p.Config(t, weir.Config{Rules: []weir.Rule{weir.TokenBucket(5, time.Hour, 5)}, MaxKeys: 1, WhenFull: weir.DenyNewKeys})
		require.True(t, r.Allow("idle"))
		require.Equal(t, []bool{true, false, false}, allowBatch(r.At(time.Hour).Limiter, "new", "idle", "idle"))
		require.EqualValues(t, 2, r.Stats().RefusedFull)
	})
}

// The key is blocked after its state is loaded, while the clock is being read.
func TestFastPathLooksForABlockAfterReadingTheClock(t *testing.T) {
	for name, call := range map[string]func(*weir.Limiter) bool{
		"Allow":      func(l *weir.Limiter) bool { return l.Allow("k") },
		"AllowBatch": func(l *weir.Limiter) bool { return allowBatch(l, "k")[0] },
	} {
		t.Run(name, func(t *testing.T) {
			r := testrig.Path(testrig.NewFast).Config(t, weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, time.Second, 1)}, MaxKeys: 10})
			require.NoError(t, r.Block("neighbour", time.Hour))
			require.True(t, r.Allow("k"))
			block := func() { require.NoError(t, r.Block("k", time.Hour)) }
			if r.At(time.Second); name == "AllowBatch" { // which reads a supplied clock first of all
				later := block
				block = func() { r.Clock.Overtake.Store(&later) }
			}
			r.Clock.Overtake.Store(&block)
			require.False(t, call(r.Limiter))
			require.Equal(t, weir.ReasonBlocked, r.Peek("k", 1).Reason)
		})
	}
}
