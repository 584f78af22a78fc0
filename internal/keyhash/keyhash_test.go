package keyhash

import (
	"encoding/binary"
	"fmt"
	"math/big"
	"math/bits"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func seededHasher(seed uint64) *Hasher {
	h := New(Seed{byte(seed), byte(seed >> 8)})
	return &h
}

func wide(x uint128) *big.Int {
	n := new(big.Int).SetUint64(x.hi)
	return n.Lsh(n, 64).Add(n, new(big.Int).SetUint64(x.lo))
}

func power(n uint) *big.Int { return new(big.Int).Lsh(big.NewInt(1), n) }

var prime = new(big.Int).Sub(power(127), big.NewInt(1))

// halves returns the low 64 bits of v, and the 64 above them.
func halves(v *big.Int) (lo, hi *big.Int) {
	hi, lo = new(big.Int).DivMod(v, power(64), new(big.Int))
	return lo, hi.Mod(hi, power(64))
}

func littleEndian(b ...byte) *big.Int {
	b = slices.Clone(b)
	slices.Reverse(b)
	return new(big.Int).SetBytes(b)
}

func slowSum(h *Hasher, block []byte) *big.Int {
	pairs := [][]byte{block[len(block)-16:]}
	for at := 0; at < len(block)-16; at += 16 {
		pairs = append(pairs, block[at:at+16])
	}
	sum := new(big.Int)
	for i, pair := range pairs {
		x, y := halves(littleEndian(pair...))
		yKey, xKey := halves(wide(h.c[i]))
		x.Add(x, xKey).Mod(x, power(64))
		y.Add(y, yKey).Mod(y, power(64))
		sum.Add(sum, x.Mul(x, y))
	}
	return sum
}

// slowTag is the formula in the comment on Hasher, in integers of any size.
func slowTag(h *Hasher, key []byte) uint64 {
	n, v := len(key), new(big.Int)
	c := new(big.Int).Mul(wide(h.d), big.NewInt(int64(n)))
	c.Add(c, wide(h.e))
	switch {
	case n == 0:
	case n < 4:
		v = littleEndian(key[0], key[n/2], key[n-1])
	case n < 8:
		v = littleEndian(slices.Concat(key[:4], key[n-4:])...)
	case n <= 16:
		v, c = littleEndian(slices.Concat(key[:8], key[n-8:])...), wide(h.c[n-8])
	case n <= 256:
		v = slowSum(h, key)
	default:
		for at := 0; at < n; at += 256 {
			lo, hi := halves(slowSum(h, key[min(at, n-16):min(at+256, n)]))
			v.Mul(v, wide(h.r)).Add(v, hi).Mul(v, wide(h.r)).Add(v, lo)
		}
		v.Mod(v, prime)
	}
	x, y := halves(v)
	_, top := halves(c.Add(c, x.Mul(x, wide(h.a))).Add(c, y.Mul(y, wide(h.b))))
	return Scramble(top.Uint64())
}

func TestTagsFollowTheFormula(t *testing.T) {
	r := rand.NewChaCha8(Seed{})
	for n := range 1100 {
		h, random := seededHasher(uint64(n)), make([]byte, n)
		_, _ = r.Read(random)
		for _, key := range [][]byte{random, make([]byte, n), slices.Repeat([]byte{0xff}, n)} {
			want := slowTag(h, key)
			require.Equal(t, want, h.Tag(string(key)), "%x", key)
		}
	}
}

// Random keys almost never reach the last subtraction, or carry through a whole word.
func TestHornerAtItsEdges(t *testing.T) {
	words := []uint64{0, 1, 2, 1<<62 - 1, 1 << 62, 1<<63 - 1, 1 << 63, 1<<64 - 2, 1<<64 - 1}
	below := func(bits int) (all []uint128) {
		for _, hi := range words {
			for _, lo := range words {
				if hi>>(bits-64) == 0 {
					all = append(all, uint128{hi, lo})
				}
			}
		}
		return all
	}
	for _, v := range below(127) {
		for _, r := range below(126) {
			for _, w := range words {
				want := new(big.Int).Mul(wide(v), wide(r))
				want.Add(want, wide(uint128{lo: w})).Mod(want, prime)
				require.Equal(t, want.String(), wide(v.horner(r, w)).String(), "%x×%x + %x", v, r, w)
			}
		}
	}
}

// Snapshots hold tags. If this test fails, the keys in every saved snapshot are lost:
// restore the hash, and leave the file as it is.
func TestTagsAreAStoredFormat(t *testing.T) {
	var seed Seed
	for i := range seed {
		seed[i] = byte(i)
	}
	text := make([]byte, 1<<16+1)
	for i := range text {
		text[i] = byte(i * 167 % 251)
	}
	golden, err := os.ReadFile("testdata/tags.txt")
	require.NoError(t, err)
	h, lines := New(seed), strings.Split(strings.TrimSpace(string(golden)), "\n")
	require.Len(t, lines, 87)
	for _, line := range lines {
		var n int
		var want uint64
		_, err := fmt.Sscanf(line, "%d %x", &n, &want)
		require.NoError(t, err)
		require.Equal(t, want, h.Tag(string(text[:n])), "%d bytes", n)
	}
}

func TestASeedRestoresItsHasher(t *testing.T) {
	h := New(NewSeed())
	require.Equal(t, h, New(h.Seed()))
}

func TestTagAllocatesNothing(t *testing.T) {
	h := seededHasher(1)
	for _, n := range []int{0, 3, 7, 16, 200, 1000} {
		key := strings.Repeat("k", n)
		require.Zero(t, testing.AllocsPerRun(10, func() { h.Tag(key) }), "%d bytes", n)
	}
}

// The bound on collisions is a theorem about this formula.
func TestShortHashIsMultiplyShift(t *testing.T) {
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
	lengths := []int{200, 255, 256, 257, 271, 272, 273, 512, 513, 800}
	for n := range 70 {
		lengths = append(lengths, n)
	}
	for _, n := range lengths {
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
	a, b := New(NewSeed()), New(NewSeed())
	for _, key := range []string{"", "short", "203.0.113.7", "a key of more than sixteen bytes"} {
		require.NotEqual(t, a.Tag(key), b.Tag(key))
	}
}

func TestKeysInSequenceSpreadEvenly(t *testing.T) {
	const keys, bins = 1 << 14, 64
	families := make([][]string, 6)
	for i := range uint64(keys) {
		families[0] = append(families[0], fmt.Sprintf("10.10.%d.%d", i>>8, i&255))
		families[1] = append(families[1], string(binary.LittleEndian.AppendUint64(nil, i)))
		families[2] = append(families[2], string(binary.BigEndian.AppendUint64(make([]byte, 8), i)))
		families[3] = append(families[3], fmt.Sprint(i))
		families[4] = append(families[4], fmt.Sprintf("%036d", i))
		families[5] = append(families[5], fmt.Sprintf("%0300d", i))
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
