package keyhash

import (
	"encoding/binary"
	"fmt"
	"math/big"
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func seededHasher(seed uint64) *Hasher {
	h := New(rand.NewPCG(seed, 0).Uint64)
	return &h
}

// The bound on collisions is a theorem about this formula.
func TestShortHashIsMultiplyShift(t *testing.T) {
	wide := func(x uint128) *big.Int {
		n := new(big.Int).SetUint64(x.hi)
		return n.Lsh(n, 64).Add(n, new(big.Int).SetUint64(x.lo))
	}
	r := rand.New(rand.NewPCG(1, 1))
	for seed := range uint64(2000) {
		h, x, y, n := seededHasher(seed), r.Uint64(), r.Uint64(), 8+r.IntN(9)
		sum := new(big.Int).Mul(wide(h.a), wide(uint128{lo: x}))
		sum.Add(sum, new(big.Int).Mul(wide(h.b), wide(uint128{lo: y}))).Add(sum, wide(h.c[n-8]))
		want := sum.Rsh(sum, 64).And(sum, wide(uint128{lo: 1<<64 - 1}))
		require.Equal(t, want.Uint64(), h.Short(x, y, n))
	}
}

func TestEveryBitAndTheLengthOfAKeyCount(t *testing.T) {
	h, seen := seededHasher(1), map[uint64]bool{}
	for n := range 40 {
		for bit := -1; bit < 8*n; bit++ {
			key := make([]byte, n)
			if bit >= 0 {
				key[bit/8] = 1 << (bit % 8)
			}
			tag := h.Tag(string(key))
			require.False(t, seen[tag], "%q", key)
			seen[tag] = true
		}
	}
}

func TestLimitersHaveTheirOwnSecrets(t *testing.T) {
	a, b := New(rand.Uint64), New(rand.Uint64)
	for _, key := range []string{"", "short", "203.0.113.7", "a key of more than sixteen bytes"} {
		require.NotEqual(t, a.Tag(key), b.Tag(key))
	}
}

func TestKeysInSequenceSpreadEvenly(t *testing.T) {
	const keys, bins = 1 << 14, 64
	families := [][]string{nil, nil, nil}
	for i := range uint64(keys) {
		families[0] = append(families[0], fmt.Sprintf("10.10.%d.%d", i>>8, i&255))
		families[1] = append(families[1], string(binary.LittleEndian.AppendUint64(nil, i)))
		families[2] = append(families[2], string(binary.BigEndian.AppendUint64(make([]byte, 8), i)))
	}
	for seed := range uint64(30) {
		h := seededHasher(seed)
		for _, family := range families {
			byShard, bySlot := make([]int, bins), make([]int, bins)
			for _, key := range family {
				tag := h.Tag(key)
				slot, _ := bits.Mul64(tag, bins)
				byShard[tag>>32%bins]++
				bySlot[slot]++
			}
			// 256 on average, with a standard deviation of 16.
			require.Less(t, max(slices.Max(byShard), slices.Max(bySlot)), 256+5*16, "seed %d", seed)
		}
	}
}
