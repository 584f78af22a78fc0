package apitest

import (
	"encoding/binary"
	"math/big"
	"math/bits"
	"strings"
	"testing"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

// xxhashCollisions returns n different keys of 16 bytes with one XXH64 hash.
// Each step of that hash can be undone, so the second half of a key can be
// chosen to cancel whatever the first did to the state.
func xxhashCollisions(t *testing.T, n int) []string {
	const p1, p2, p4, p5 = 0x9e3779b185ebca87, 0xc2b2ae3d27d4eb4f, 0x85ebca77c2b2ae63, 0x27d4eb2f165667c5
	inverse := func(x uint64) uint64 {
		return new(big.Int).ModInverse(new(big.Int).SetUint64(x), new(big.Int).Lsh(big.NewInt(1), 64)).Uint64()
	}
	overP1, overP2 := inverse(p1), inverse(p2)
	keys := make([]string, n)
	for i := range keys {
		first := uint64(i)
		state := bits.RotateLeft64((p5+16)^(bits.RotateLeft64(first*p2, 31)*p1), 27)*p1 + p4
		second := bits.RotateLeft64(state*overP1, -31) * overP2
		keys[i] = string(binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(nil, first), second))
		require.Equal(t, xxhash.Sum64String(keys[0]), xxhash.Sum64String(keys[i]))
	}
	return keys
}

// The keys would overfill any one shard of this table, which they half fill.
func TestKeysThatCollideUnderXXHashCrowdNothing(t *testing.T) {
	keys := xxhashCollisions(t, 5000)
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		for _, policy := range []weir.FullPolicy{weir.EvictLeastUsed, weir.DenyNewKeys} {
			r := p.Config(t, weir.Config{Rules: []weir.Rule{weir.FixedWindow(1, time.Hour)}, MaxKeys: 2 * len(keys), WhenFull: policy})
			for _, want := range []weir.Reason{weir.ReasonNone, weir.ReasonLimited} {
				for _, key := range keys {
					require.Equal(t, want, r.Take(key, 1).Reason)
				}
			}
			require.Equal(t, len(keys), r.Len())
			require.Zero(t, r.Stats().Evicted)
		}
	})
}

// keyLife puts each key through every operation, with the keys' turns
// interleaved so that two which shared their state would show it.
func keyLife(t *testing.T, p testrig.Path, rule weir.Rule, keys []string) (seen []weir.Decision) {
	r, other := p.Rules(t, rule), p.Rules(t, rule)
	for _, step := range []func(key string){
		func(key string) { r.Settle(key, r.Take(key, 2), -1) },
		func(key string) { r.Allow(key) },
		func(key string) { seen = append(seen, r.Take(key, 2)) },
		func(key string) { require.NoError(t, r.Block(key, time.Minute)) },
		func(key string) { r.Move(key, other.Limiter) },
		func(key string) { other.Reset(key) },
		func(key string) { require.NoError(t, r.Wait(t.Context(), key, 3)) },
	} {
		for _, key := range keys {
			step(key)
			seen = append(seen, r.Peek(key, 1), other.Peek(key, 1))
		}
		r.Sweep()
	}
	require.Equal(t, len(keys), r.Len())
	short := p.Rules(t, rule)
	short.Allow("k")
	require.Less(t, r.Stats().Bytes-short.Stats().Bytes, int64(1<<14), "the keys' text is kept")
	r.At(2 * rule.Period).Sweep()
	require.Zero(t, r.Len())
	return seen
}

func TestOddKeysBehaveLikeAnyOthers(t *testing.T) {
	half := strings.Repeat("k", 1<<19)
	odd := append(xxhashCollisions(t, 3),
		"", "\x00", "\x00\x00", "a", "a\x00", "\x00a", "A", " a", "\xff", "\xfe", "\ufffd", "\u00e9", "e\u0301", "\r\n",
		half+half, "x"+half[1:]+half, half+"x"+half[1:], half+half[1:]+"x", half+half+"\x00",
	)
	plain := make([]string, len(odd))
	for i := range plain {
		plain[i] = testrig.Key("user", i)
	}
	testrig.OnEveryAlgorithm(t, 3, time.Hour, func(t *testing.T, p testrig.Path, rule weir.Rule) {
		require.Equal(t, keyLife(t, p, rule, plain), keyLife(t, p, rule, odd))
	})
}
