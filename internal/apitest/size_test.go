package apitest

import (
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
)

func hourlyLimiter(t *testing.T) *weir.Limiter {
	l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, time.Hour, 5)}, SweepInterval: -1})
	require.NoError(t, err)
	return l
}

func TestIdleLimiterIsSmall(t *testing.T) {
	const limiters = 20
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for range limiters {
		hourlyLimiter(t).Sweep()
	}
	runtime.ReadMemStats(&after)
	require.Less(t, (after.TotalAlloc-before.TotalAlloc)/limiters, uint64(256<<10))
}

func TestSweepThatDropsNothingAllocatesNothing(t *testing.T) {
	l := hourlyLimiter(t)
	for i := range 5000 {
		l.Allow(strconv.Itoa(i))
	}
	require.Zero(t, testing.AllocsPerRun(5, l.Sweep))
	require.Equal(t, 5000, l.Len())
}

func TestBytesCountALimiterWithOneKey(t *testing.T) {
	for maxKeys, most := range map[int]int64{0: 100_000, 2000: 3000} {
		heap := func() int64 {
			var m runtime.MemStats
			runtime.GC()
			runtime.GC()
			runtime.ReadMemStats(&m)
			return int64(m.HeapAlloc)
		}
		limiters := make([]*weir.Limiter, 10<<20/most)
		before := heap()
		for i := range limiters {
			l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, time.Hour, 1)}, MaxKeys: maxKeys, SweepInterval: -1})
			require.NoError(t, err)
			require.True(t, l.Allow("k"))
			limiters[i] = l
		}
		each := (heap() - before) / int64(len(limiters))
		require.InEpsilon(t, each, limiters[0].Stats().Bytes, 0.2)
		require.Less(t, each, most)
	}
}
