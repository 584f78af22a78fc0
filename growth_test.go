package weir

import (
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func oneShard(maxKeys int) (*Limiter, func() *array) {
	l := newLimiter(Config{Rules: []Rule{TokenBucket(1, time.Hour, 5)}, MaxKeys: maxKeys, Clock: new(stageClock)}, true)
	return l, l.shards[0].current.Load
}

func TestEverySizeHoldsItsKeys(t *testing.T) {
	l := newLimiter(Config{Rules: []Rule{FixedWindow(1, time.Hour)}, MaxKeys: 1 << 14}, true)
	for i := range l.shards {
		for _, most := range []int64{1, 2, 7, 33, 1024, 1 << 16} {
			for keys := int64(1); keys < 3000; keys++ {
				z := l.sizeFor(&l.shards[i], keys, most)
				if limit := z.slots * z.num / z.den; limit < min(keys, most) || limit >= z.slots || limit > 2*keys+2 {
					t.Fatalf("shard %d: %+v for %d keys of at most %d", i, z, keys, most)
				}
			}
		}
	}
}

func TestGrowthTakesTheSpare(t *testing.T) {
	const maxKeys = 2000
	l, current := oneShard(maxKeys)
	taken := 0
	for i := range maxKeys {
		before := current()
		spare, bytes := before.spare.Load(), l.Stats().Bytes
		require.True(t, l.Allow(strconv.Itoa(i)))
		if spare != nil {
			require.Same(t, &(*spare)[0], &current().words[0], "at %d keys", i)
			require.Equal(t, l.fixedBytes()+before.bytes()+current().bytes()-sizeOf[array](1), bytes, "Stats counts a spare")
			taken++
		}
	}
	require.GreaterOrEqual(t, taken, 3)
	require.Nil(t, current().spare.Load(), "a full array cannot grow")
}

func TestSpareOfAnotherSizeIsLeft(t *testing.T) {
	l, current := oneShard(2000)
	keys := 0
	for ; current().spare.Load() == nil; keys++ {
		require.True(t, l.Allow(strconv.Itoa(keys)))
	}
	require.NoError(t, l.Block("new", time.Hour)) // which widens the slots
	require.Greater(t, current().limit, int64(keys))
	for i := range keys {
		require.EqualValues(t, 4, l.Peek(strconv.Itoa(i), 1).Remaining)
	}
}

func TestKeysThatComeAndGoMoveAnArrayRarely(t *testing.T) {
	l, current := oneShard(2000)
	for i := 0; i < 500 || current().count.Load() < current().limit-1; i++ {
		l.Allow(strconv.Itoa(i))
	}
	moves := 0
	for i := range 1000 {
		before, key := current(), "passing"+strconv.Itoa(i)
		l.Allow(key)
		l.Reset(key)
		if current() != before {
			moves++
		}
	}
	require.Positive(t, moves)
	require.Less(t, moves, 20)
}
