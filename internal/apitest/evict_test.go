package apitest

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

func cappedRig(t *testing.T, p testrig.Path, maxKeys int, policy weir.FullPolicy, rule weir.Rule) *testrig.Rig {
	t.Helper()
	return p.Config(t, weir.Config{Rules: []weir.Rule{rule}, MaxKeys: maxKeys, WhenFull: policy})
}

// requireFirstEvicted checks that the keys evicted are the first few of n.
func requireFirstEvicted(t *testing.T, r *testrig.Rig, prefix string, n int) {
	t.Helper()
	gone := r.Forgotten(prefix, n)
	require.NotEmpty(t, gone)
	require.Len(t, gone, int(r.Stats().Evicted))
	require.Equal(t, len(gone)-1, gone[len(gone)-1], "evicted %v", gone)
	require.LessOrEqual(t, len(gone), n/16)
}

func TestHalfFullTableLosesNothing(t *testing.T) {
	for _, policy := range []weir.FullPolicy{weir.EvictLeastUsed, weir.DenyNewKeys} {
		for _, maxKeys := range []int{2, 100, 2047, 2048, 1 << 15} {
			r := cappedRig(t, testrig.NewFast, maxKeys, policy, weir.TokenBucket(1, time.Hour, 1))
			for i := range maxKeys / 2 {
				r.Allow(testrig.Key("k", i))
			}
			require.Empty(t, r.Forgotten("k", maxKeys/2))
			st := r.Stats()
			require.Equal(t, weir.Stats{Keys: maxKeys / 2, Bytes: st.Bytes}, st)
		}
	}
}

func TestDefaultTableRemembersEveryVisitorOfAQuota(t *testing.T) {
	if testrig.RaceFlag == "-race" {
		t.Skip("it has one goroutine, and millions of calls")
	}
	const visitors = 1_200_000
	monthly, daily, minutely := weir.Calendar(5, weir.Month, nil), weir.TokenBucket(5, 24*time.Hour, 5), weir.TokenBucket(5, time.Minute, 5)
	for name, c := range map[string]struct {
		first     weir.Rule
		then      []weir.Rule // by SetRules, in turn
		plan      weir.Rule
		maxKeys   int
		remembers bool
	}{
		"from the start":     {first: monthly, remembers: true},
		"by SetRules":        {first: minutely, then: []weir.Rule{monthly}, remembers: true},
		"since taken away":   {first: monthly, then: []weir.Rule{minutely}, remembers: true},
		"in a plan":          {first: minutely, plan: daily, remembers: true},
		"no quota":           {first: minutely},
		"a concurrency rule": {first: weir.Concurrency(5, 24*time.Hour)},
		"a chosen bound":     {first: minutely, then: []weir.Rule{monthly}, maxKeys: 1 << 20},
	} {
		l := cappedRig(t, testrig.NewFast, c.maxKeys, weir.EvictLeastUsed, c.first).Limiter
		for id := range uint64(1000) { // so that some shards have keys, and some none
			l.AllowID(id)
		}
		for _, rule := range c.then {
			require.NoError(t, l.SetRules(rule))
		}
		if c.plan != (weir.Rule{}) {
			l = planOf(t, l, c.plan)
		}
		for id := uint64(0); id < visitors && (id%10_000 != 0 || l.Stats().Evicted == 0); id++ {
			l.AllowID(id)
		}
		st := l.Stats()
		require.Equal(t, c.remembers, st.Evicted == 0, name)
		require.Equal(t, c.remembers, st.Keys == visitors, name)
	}
}

func TestEvictsLeastUsedFirst(t *testing.T) {
	testrig.OnEveryAlgorithm(t, 100, time.Hour, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		r := cappedRig(t, p, 64, weir.EvictLeastUsed, rule)
		for i := 63; i >= 0; i-- {
			require.True(t, r.Take(testrig.Key("k", i), int64(i+1)).Allowed)
		}
		require.True(t, r.Allow("new"))
		requireFirstEvicted(t, r, "k", 64)
	})
}

func TestThrottledKeysBeyondTheirShareGoLeastUsedFirst(t *testing.T) {
	testrig.OnEveryAlgorithm(t, 100, time.Hour, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		r := cappedRig(t, p, 64, weir.EvictLeastUsed, rule)
		for i := range 40 {
			require.True(t, r.Take(testrig.Key("refused", i), int64(i+1)).Allowed)
			require.False(t, r.Take(testrig.Key("refused", i), 100).Allowed)
		}
		for i := range 20 {
			require.NoError(t, r.Block(testrig.Key("blocked", i), time.Second))
		}
		for i := range 5 {
			require.True(t, r.Allow(testrig.Key("light", i)))
		}
		require.Equal(t, []int{0, 1, 2, 3}, r.Forgotten("refused", 40))
		for i := 5; i < 16; i++ {
			require.True(t, r.Allow(testrig.Key("light", i)))
		}
		require.Equal(t, []int{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}, r.Forgotten("refused", 40), "48 may stay")
		require.Empty(t, r.Forgotten("light", 16))
		require.EqualValues(t, 12, r.Stats().EvictedThrottled)

		// Newcomers are blocked, so that they displace the refused keys in turn.
		newcomers := 0
		for ; len(r.Forgotten("blocked", 20)) == 0; newcomers++ {
			require.Less(t, newcomers, 64)
			require.NoError(t, r.Block(testrig.Key("new", newcomers), time.Hour))
		}
		require.Greater(t, len(r.Forgotten("refused", 40)), 32)
		require.Greater(t, 20+newcomers, 48, "no block is lifted until blocked keys fill the share")
	})
}

func TestEvictionTakesFewKeysHoweverManyAreUsedAlike(t *testing.T) {
	const maxKeys = 1600 // one shard
	for name, arrive := range map[string]func(r *testrig.Rig, key string){
		"spent":   func(r *testrig.Rig, key string) { r.Take(key, 5) },
		"refused": func(r *testrig.Rig, key string) { r.Take(key, 5); r.Allow(key) },
		"blocked": func(r *testrig.Rig, key string) { _ = r.Block(key, time.Hour) },
	} {
		r := cappedRig(t, testrig.NewFast, maxKeys, weir.EvictLeastUsed, weir.Calendar(5, weir.Month, nil))
		for i := range 2 * maxKeys {
			arrive(r, testrig.Key("k", i))
			require.LessOrEqual(t, r.Stats().Evicted, int64(max(i-maxKeys, 0)+maxKeys/16), name)
		}
		require.GreaterOrEqual(t, r.Stats().Evicted, int64(maxKeys), name)
	}
}

func TestKeysUnderTheirLimitKeepTheirCountsAmongThrottledKeys(t *testing.T) {
	const maxKeys, clients, rounds = 2000, 20, 20 // one shard
	throttle := map[string]func(r *testrig.Rig, key string){
		"refused": func(r *testrig.Rig, key string) { r.Take(key, 5); r.Allow(key) },
		"blocked": func(r *testrig.Rig, key string) { _ = r.Block(key, time.Hour) },
	}
	for name, throttle := range throttle {
		for _, rule := range []weir.Rule{weir.TokenBucket(5, 24*time.Hour, 5), weir.SlidingLog(5, 24*time.Hour)} {
			r := cappedRig(t, testrig.NewFast, maxKeys, weir.EvictLeastUsed, rule)
			for i := range maxKeys * 99 / 100 {
				throttle(r, testrig.Key("throttled", i))
			}
			admitted := 0
			for round := range rounds {
				r.Clock.Advance(time.Second)
				for i := range clients {
					if r.Allow(testrig.Key("client", i)) {
						admitted++
					}
				}
				for i := range maxKeys / 50 { // as 20,000 are to the default MaxKeys
					require.True(t, r.Allow(testrig.Key("once", round*maxKeys+i)))
				}
			}
			require.InDelta(t, 5.25, float64(admitted)/clients, 0.25, "%s, %v", name, rule)
			require.Positive(t, r.Stats().EvictedThrottled)
		}
	}
}

func TestTableOfBlockedKeysStillAdmitsANewcomer(t *testing.T) {
	r := cappedRig(t, weir.New, 64, weir.EvictLeastUsed, weir.FixedWindow(1, time.Hour))
	for i := range 64 {
		require.NoError(t, r.Block(testrig.Key("k", i), time.Duration(i+1)*time.Minute))
	}
	require.EqualValues(t, 1, testrig.Drain(r.Limiter, "new"))
	requireFirstEvicted(t, r, "k", 64)
}

func TestIdleKeysMakeRoomBeforeAnyIsEvicted(t *testing.T) {
	testrig.OnEveryAlgorithm(t, 1, time.Second, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		r := cappedRig(t, p, 64, weir.EvictLeastUsed, rule)
		for i := range 640 {
			require.True(t, r.At(time.Duration(i/64)*time.Minute).Allow(testrig.Key("k", i)))
		}
		require.Zero(t, r.Stats().Evicted)
		require.EqualValues(t, 640-64, r.Stats().Swept)
	})
}

func TestThrottledKeysSurviveAFlood(t *testing.T) {
	testrig.OnEveryAlgorithm(t, 3, time.Hour, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		const maxKeys, each, flood = 256, 256 * 3 / 8, 1000
		r := cappedRig(t, p, maxKeys, weir.EvictLeastUsed, rule)
		for i := range each {
			require.EqualValues(t, 3, testrig.Drain(r.Limiter, testrig.Key("throttled", i)))
			require.NoError(t, r.Block(testrig.Key("blocked", i), time.Minute))
		}
		require.NoError(t, r.SetRules(rule.Named("renamed"))) // the record of a denial survives this too
		for i := range flood {
			require.True(t, r.Take(testrig.Key("flood", i), 3).Allowed)
		}
		require.Greater(t, r.Stats().Evicted, int64(flood-maxKeys))
		require.Empty(t, r.Forgotten("throttled", each))
		require.Empty(t, r.Forgotten("blocked", each))
		require.Zero(t, r.Stats().EvictedThrottled)
	})
}

func TestDenyNewKeys(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		r := cappedRig(t, p, 4, weir.DenyNewKeys, weir.TokenBucket(1, 10*time.Second, 2))
		for i := range 4 {
			require.True(t, r.At(time.Duration(i)*time.Second).Allow(testrig.Key("k", i)))
		}
		peeked := r.Peek("new", 1)
		require.Zero(t, r.Stats().RefusedFull)
		require.Equal(t, weir.Decision{
			Reason: weir.ReasonFull, Limit: 2, Remaining: 2, RetryAfter: 7 * time.Second, UnixNano: peeked.UnixNano,
		}, peeked)
		require.Equal(t, peeked, r.Take("new", 1))
		require.False(t, r.Allow("new"))
		require.EqualValues(t, 2, r.Stats().RefusedFull)

		require.True(t, r.Take("new", 0).Allowed)
		require.Equal(t, weir.ReasonImpossible, r.Take("new", 3).Reason)
		require.True(t, r.Allow("k3"), "known keys are served")

		require.Equal(t, time.Nanosecond, r.At(10*time.Second-1).Take("new", 1).RetryAfter)
		require.True(t, r.At(10*time.Second).Allow("new"))
		require.Equal(t, []int{0}, r.Forgotten("k", 4))
		require.Zero(t, r.Stats().Evicted)
	})
}

// A large table rests between searches for room, and RetryAfter allows for it.
func TestFullRetryAfterIsNeitherEarlyNorLate(t *testing.T) {
	for _, maxKeys := range []int{16, 1024} {
		r := cappedRig(t, testrig.NewFast, maxKeys, weir.DenyNewKeys, weir.TokenBucket(1, 10*time.Second, 1))
		for i := range maxKeys {
			require.True(t, r.At(time.Duration(i)*time.Millisecond).Allow(testrig.Key("k", i)))
		}
		waits := 0
		for i := range maxKeys / 4 {
			key := testrig.Key("new", i)
			if d := r.Take(key, 1); !d.Allowed {
				waits++
				require.Equal(t, weir.ReasonFull, d.Reason)
				r.Clock.Advance(d.RetryAfter - 1)
				require.False(t, r.Allow(key))
				r.Clock.Advance(1)
				require.True(t, r.Allow(key))
			}
		}
		require.Greater(t, waits, 2)
	}
}

func TestFreeingAKeyMakesRoom(t *testing.T) {
	testrig.OnEveryAlgorithm(t, 2, time.Hour, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		for _, maxKeys := range []int{4, 1024} {
			r := cappedRig(t, p, maxKeys, weir.DenyNewKeys, rule)
			require.NoError(t, r.Block("blocked", time.Hour))
			taken := r.Take("refunded", 1)
			for i := range maxKeys - 2 {
				require.True(t, r.Allow(testrig.Key("k", i)))
			}
			for name, free := range map[string]func(){
				"reset":  func() { r.Reset("k0") },
				"refund": func() { r.Settle("refunded", taken, -1) },
				"lift":   func() { require.NoError(t, r.Block("blocked", 0)) },
			} {
				require.Equal(t, weir.ReasonFull, r.Take(name, 1).Reason)
				free()
				require.True(t, r.Peek(name, 1).Allowed, name)
				require.True(t, r.Allow(name), name)
				require.Equal(t, maxKeys, r.Len())
			}
		}
	})
}

// Each search for room allocates its note, so no allocation means no search.
func TestRefundThatFreesNoKeyStartsNoSearch(t *testing.T) {
	r := cappedRig(t, testrig.NewFast, 1024, weir.DenyNewKeys, weir.TokenBucket(1, time.Hour, 5))
	for i := range 1024 {
		require.True(t, r.Take(testrig.Key("k", i), 2).Allowed)
	}
	require.Zero(t, testing.AllocsPerRun(100, func() {
		r.Settle("k0", r.Take("k0", 1), -1)
		r.Allow("new")
		r.Reset("k2") // idle, but not for long enough
		r.Take("k2", 2)
		r.Allow("new")
	}))
	require.EqualValues(t, 202, r.Stats().RefusedFull)

	taken := r.Peek("k1", 0)
	r.Settle("k1", taken, -1)
	require.Equal(t, time.Hour, r.Take("new", 1).RetryAfter, "when the refunded key is idle")
	require.True(t, r.At(time.Hour).Allow("new"))
}

func TestRefundJustBeforeAFullTableMovesStillMakesRoom(t *testing.T) {
	r := cappedRig(t, weir.New, 1024, weir.DenyNewKeys, weir.TokenBucket(1, time.Hour, 5))
	for i := range 1024 {
		require.True(t, r.Allow(testrig.Key("k", i)))
	}
	r.Reset("k0")
	r.Stall(t, func() { require.True(t, r.Allow("first")) }, func() {
		r.At(time.Millisecond).Settle("k1", r.Peek("k1", 0), -1)
	})
	require.True(t, r.Allow("second"))
}

func TestFullTableCannotStoreANewKey(t *testing.T) {
	testrig.OnEveryAlgorithm(t, 2, time.Hour, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		r := cappedRig(t, p, 1, weir.DenyNewKeys, rule)
		taken := r.Take("a", 1)
		require.ErrorIs(t, r.Block("new", time.Minute), weir.ErrFull)
		require.NoError(t, r.Block("new", 0))
		r.Settle("new", taken, 1)

		other := p.Rules(t, rule)
		require.True(t, other.Allow("new"))
		other.Move("new", r.Limiter)
		testrig.RequireCharged(t, other.Limiter, "new", 1)
		testrig.RequireCharged(t, r.Limiter, "new", 0)

		require.NoError(t, r.Block("a", time.Minute))
		require.Equal(t, weir.ReasonBlocked, r.Take("a", 1).Reason)
		require.Equal(t, 1, r.Len())
	})
}

func TestTableOfOneKey(t *testing.T) {
	testrig.OnEveryAlgorithm(t, 2, time.Hour, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		r := cappedRig(t, p, 1, weir.EvictLeastUsed, rule)
		for i := range 20 {
			require.EqualValues(t, 2, testrig.Drain(r.Limiter, testrig.Key("k", i)))
			require.Equal(t, 1, r.Len())
			require.EqualValues(t, i, r.Stats().Evicted)
		}
	})
}

func TestBytesFollowTheKeysNotTheirLength(t *testing.T) {
	fill := func(prefix string) int64 {
		r := cappedRig(t, testrig.NewFast, 1000, weir.EvictLeastUsed, weir.TokenBucket(1, time.Hour, 1))
		empty := r.Stats().Bytes
		for i := range 2000 {
			require.True(t, r.Allow(testrig.Key(prefix, i)))
		}
		return r.Stats().Bytes - empty
	}
	for _, prefix := range []string{"", strings.Repeat("k", 10_000)} {
		require.InDelta(t, 24_000, fill(prefix), 8000)
	}
}
