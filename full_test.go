package weir_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
)

func cappedRig(t *testing.T, p rigPath, maxKeys int, policy weir.FullPolicy, rule weir.Rule) *rig {
	t.Helper()
	return p.config(t, weir.Config{Rules: []weir.Rule{rule}, MaxKeys: maxKeys, WhenFull: policy})
}

// forgotten returns which of the first n numbered keys are as good as new.
func (r *rig) forgotten(prefix string, n int) (gone []int) {
	for i := range n {
		if d := r.Peek(numberedKey(prefix, i), 0); d.Allowed && d.Remaining == d.Limit {
			gone = append(gone, i)
		}
	}
	return gone
}

// requireFirstEvicted checks that the keys evicted are the first few of n.
func requireFirstEvicted(t *testing.T, r *rig, prefix string, n int) {
	t.Helper()
	gone := r.forgotten(prefix, n)
	require.NotEmpty(t, gone)
	require.Len(t, gone, int(r.Stats().Evicted))
	require.Equal(t, len(gone)-1, gone[len(gone)-1], "evicted %v", gone)
	require.LessOrEqual(t, len(gone), n/4+n/16)
}

func TestHalfFullTableLosesNothing(t *testing.T) {
	for _, policy := range []weir.FullPolicy{weir.EvictLeastUsed, weir.DenyNewKeys} {
		for _, maxKeys := range []int{2, 100, 2047, 2048, 1 << 15} {
			r := cappedRig(t, weir.NewQuick, maxKeys, policy, weir.TokenBucket(1, time.Hour, 1))
			for i := range maxKeys / 2 {
				r.Allow(numberedKey("k", i))
			}
			require.Empty(t, r.forgotten("k", maxKeys/2))
			st := r.Stats()
			require.Equal(t, weir.Stats{Keys: maxKeys / 2, Bytes: st.Bytes}, st)
		}
	}
}

func TestEvictsLeastUsedFirst(t *testing.T) {
	onEveryAlgorithm(t, 100, time.Hour, func(t *testing.T, p rigPath, rule weir.Rule) {
		r := cappedRig(t, p, 64, weir.EvictLeastUsed, rule)
		for i := 63; i >= 0; i-- {
			require.True(t, r.Take(numberedKey("k", i), int64(i+1)).Allowed)
		}
		require.True(t, r.Allow("new"))
		requireFirstEvicted(t, r, "k", 64)
	})
}

func TestThrottledKeysBeyondTheirShareGoLeastUsedFirst(t *testing.T) {
	onEveryAlgorithm(t, 100, time.Hour, func(t *testing.T, p rigPath, rule weir.Rule) {
		r := cappedRig(t, p, 64, weir.EvictLeastUsed, rule)
		for i := range 40 {
			require.True(t, r.Take(numberedKey("refused", i), int64(i+1)).Allowed)
			require.False(t, r.Take(numberedKey("refused", i), 100).Allowed)
		}
		for i := range 20 {
			require.NoError(t, r.Block(numberedKey("blocked", i), time.Second))
		}
		for i := range 5 {
			require.True(t, r.Allow(numberedKey("light", i)))
		}
		require.Equal(t, []int{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}, r.forgotten("refused", 40), "48 may stay")
		require.Empty(t, r.forgotten("light", 5))
		require.EqualValues(t, 12, r.Stats().EvictedThrottled)

		// Newcomers are blocked, so that they displace the refused keys in turn.
		for i := 0; len(r.forgotten("blocked", 20)) == 0; i++ {
			require.Less(t, i, 64)
			require.NoError(t, r.Block(numberedKey("new", i), time.Hour))
		}
		require.Len(t, r.forgotten("refused", 40), 40)
	})
}

func TestKeysUnderTheirLimitKeepTheirCountsAmongThrottledKeys(t *testing.T) {
	const maxKeys, clients, rounds = 2000, 20, 20 // one shard
	throttle := map[string]func(r *rig, key string){
		"refused": func(r *rig, key string) { r.Take(key, 5); r.Allow(key) },
		"blocked": func(r *rig, key string) { _ = r.Block(key, time.Hour) },
	}
	for name, throttle := range throttle {
		for _, rule := range []weir.Rule{weir.TokenBucket(5, 24*time.Hour, 5), weir.SlidingLog(5, 24*time.Hour)} {
			r := cappedRig(t, weir.NewQuick, maxKeys, weir.EvictLeastUsed, rule)
			for i := range maxKeys * 99 / 100 {
				throttle(r, numberedKey("throttled", i))
			}
			admitted := 0
			for round := range rounds {
				r.clock.Advance(time.Second)
				for i := range clients {
					if r.Allow(numberedKey("client", i)) {
						admitted++
					}
				}
				for i := range maxKeys / 50 { // as 20,000 are to the default MaxKeys
					require.True(t, r.Allow(numberedKey("once", round*maxKeys+i)))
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
		require.NoError(t, r.Block(numberedKey("k", i), time.Duration(i+1)*time.Minute))
	}
	require.EqualValues(t, 1, drainKey(r.Limiter, "new"))
	requireFirstEvicted(t, r, "k", 64)
}

func TestIdleKeysMakeRoomBeforeAnyIsEvicted(t *testing.T) {
	onEveryAlgorithm(t, 1, time.Second, func(t *testing.T, p rigPath, rule weir.Rule) {
		r := cappedRig(t, p, 64, weir.EvictLeastUsed, rule)
		for i := range 640 {
			require.True(t, r.at(time.Duration(i/64)*time.Minute).Allow(numberedKey("k", i)))
		}
		require.Zero(t, r.Stats().Evicted)
		require.EqualValues(t, 640-64, r.Stats().Swept)
	})
}

func TestThrottledKeysSurviveAFlood(t *testing.T) {
	onEveryAlgorithm(t, 3, time.Hour, func(t *testing.T, p rigPath, rule weir.Rule) {
		const maxKeys, each, flood = 256, 256 * 3 / 8, 1000
		r := cappedRig(t, p, maxKeys, weir.EvictLeastUsed, rule)
		for i := range each {
			require.EqualValues(t, 3, drainKey(r.Limiter, numberedKey("throttled", i)))
			require.NoError(t, r.Block(numberedKey("blocked", i), time.Minute))
		}
		require.NoError(t, r.SetRules(rule.Named("renamed"))) // the record of a denial survives this too
		for i := range flood {
			require.True(t, r.Take(numberedKey("flood", i), 3).Allowed)
		}
		require.Greater(t, r.Stats().Evicted, int64(flood-maxKeys))
		require.Empty(t, r.forgotten("throttled", each))
		require.Empty(t, r.forgotten("blocked", each))
		require.Zero(t, r.Stats().EvictedThrottled)
	})
}

func TestDenyNewKeys(t *testing.T) {
	onBothPaths(t, func(t *testing.T, p rigPath) {
		r := cappedRig(t, p, 4, weir.DenyNewKeys, weir.TokenBucket(1, 10*time.Second, 2))
		for i := range 4 {
			require.True(t, r.at(time.Duration(i)*time.Second).Allow(numberedKey("k", i)))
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

		require.Equal(t, time.Nanosecond, r.at(10*time.Second-1).Take("new", 1).RetryAfter)
		require.True(t, r.at(10*time.Second).Allow("new"))
		require.Equal(t, []int{0}, r.forgotten("k", 4))
		require.Zero(t, r.Stats().Evicted)
	})
}

// A large table rests between searches for room, and RetryAfter allows for it.
func TestFullRetryAfterIsNeitherEarlyNorLate(t *testing.T) {
	for _, maxKeys := range []int{16, 1024} {
		r := cappedRig(t, weir.NewQuick, maxKeys, weir.DenyNewKeys, weir.TokenBucket(1, 10*time.Second, 1))
		for i := range maxKeys {
			require.True(t, r.at(time.Duration(i)*time.Millisecond).Allow(numberedKey("k", i)))
		}
		waits := 0
		for i := range maxKeys / 4 {
			key := numberedKey("new", i)
			if d := r.Take(key, 1); !d.Allowed {
				waits++
				require.Equal(t, weir.ReasonFull, d.Reason)
				r.clock.Advance(d.RetryAfter - 1)
				require.False(t, r.Allow(key))
				r.clock.Advance(1)
				require.True(t, r.Allow(key))
			}
		}
		require.Greater(t, waits, 2)
	}
}

func TestFreeingAKeyMakesRoom(t *testing.T) {
	onEveryAlgorithm(t, 2, time.Hour, func(t *testing.T, p rigPath, rule weir.Rule) {
		for _, maxKeys := range []int{4, 1024} {
			r := cappedRig(t, p, maxKeys, weir.DenyNewKeys, rule)
			require.NoError(t, r.Block("blocked", time.Hour))
			taken := r.Take("refunded", 1)
			for i := range maxKeys - 2 {
				require.True(t, r.Allow(numberedKey("k", i)))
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
	r := cappedRig(t, weir.NewQuick, 1024, weir.DenyNewKeys, weir.TokenBucket(1, time.Hour, 5))
	for i := range 1024 {
		require.True(t, r.Take(numberedKey("k", i), 2).Allowed)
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
	require.True(t, r.at(time.Hour).Allow("new"))
}

func TestRefundJustBeforeAFullTableMovesStillMakesRoom(t *testing.T) {
	r := cappedRig(t, weir.New, 1024, weir.DenyNewKeys, weir.TokenBucket(1, time.Hour, 5))
	for i := range 1024 {
		require.True(t, r.Allow(numberedKey("k", i)))
	}
	r.Reset("k0")
	r.stall(t, func() { require.True(t, r.Allow("first")) }, func() {
		r.at(time.Millisecond).Settle("k1", r.Peek("k1", 0), -1)
	})
	require.True(t, r.Allow("second"))
}

func TestFullTableCannotStoreANewKey(t *testing.T) {
	onEveryAlgorithm(t, 2, time.Hour, func(t *testing.T, p rigPath, rule weir.Rule) {
		r := cappedRig(t, p, 1, weir.DenyNewKeys, rule)
		taken := r.Take("a", 1)
		require.ErrorIs(t, r.Block("new", time.Minute), weir.ErrFull)
		require.NoError(t, r.Block("new", 0))
		r.Settle("new", taken, 1)

		other := p.rules(t, rule)
		require.True(t, other.Allow("new"))
		other.Move("new", r.Limiter)
		requireCharged(t, other.Limiter, "new", 1)
		requireCharged(t, r.Limiter, "new", 0)

		require.NoError(t, r.Block("a", time.Minute))
		require.Equal(t, weir.ReasonBlocked, r.Take("a", 1).Reason)
		require.Equal(t, 1, r.Len())
	})
}

func TestTableOfOneKey(t *testing.T) {
	onEveryAlgorithm(t, 2, time.Hour, func(t *testing.T, p rigPath, rule weir.Rule) {
		r := cappedRig(t, p, 1, weir.EvictLeastUsed, rule)
		for i := range 20 {
			require.EqualValues(t, 2, drainKey(r.Limiter, numberedKey("k", i)))
			require.Equal(t, 1, r.Len())
			require.EqualValues(t, i, r.Stats().Evicted)
		}
	})
}

func TestBytesFollowTheKeysNotTheirLength(t *testing.T) {
	fill := func(prefix string) int64 {
		r := cappedRig(t, weir.NewQuick, 1000, weir.EvictLeastUsed, weir.TokenBucket(1, time.Hour, 1))
		empty := r.Stats().Bytes
		for i := range 2000 {
			require.True(t, r.Allow(numberedKey(prefix, i)))
		}
		return r.Stats().Bytes - empty
	}
	for _, prefix := range []string{"", strings.Repeat("k", 10_000)} {
		require.InDelta(t, 24_000, fill(prefix), 8000)
	}
}
