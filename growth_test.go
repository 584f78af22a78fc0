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

func TestLastKeyThatFitsAllocatesTheNextArray(t *testing.T) {
	const maxKeys = 2000
	l, current := oneShard(maxKeys)
	taken := 0
	for i := range maxKeys {
		before := current()
		spare := spareBytes(before)
		require.True(t, l.Allow(strconv.Itoa(i)))
		if spare > 0 {
			require.Equal(t, spare, current().Bytes(), "at %d keys", i)
			taken++
		}
	}
	require.GreaterOrEqual(t, taken, 3)
	require.Zero(t, spareBytes(current()), "a full array cannot grow")
}

func spareBytes(a *array) int64 { return a.Bytes() - 8*int64(a.Len()*a.Stride()) }

func TestKeysThatComeAndGoMoveAnArrayRarely(t *testing.T) {
	l, current := oneShard(2000)
	for i := 0; i < 500 || current().Count() < current().GrowAt()-1; i++ {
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
