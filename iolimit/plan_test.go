package iolimit_test

import (
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
)

func TestEachStreamMovesAtItsPlansRate(t *testing.T) {
	bothWays(t, func(t *testing.T, move mover) {
		// No piece of a plan's size would fit the parent's burst.
		l, data, start := newLimiter(t, weir.TokenBucket(1, time.Second, 1)), noise(1000), time.Now()
		var wg sync.WaitGroup
		for rate := int64(1); rate <= 2000; rate++ {
			plan, err := l.WithRules(weir.TokenBucket(rate, time.Second, 500))
			require.NoError(t, err)
			wg.Go(func() {
				out, err := move(t.Context(), plan, strconv.FormatInt(rate, 10), data)
				assert.NoError(t, err)
				assert.Equal(t, data, out)
				assert.InEpsilon(t, 500/float64(rate), time.Since(start).Seconds(), 0.001, "at %d a second", rate)
			})
		}
		wg.Wait()
	})
}

func TestStreamWaitsForTheNextMonth(t *testing.T) {
	bothWays(t, func(t *testing.T, move mover) {
		plan, err := newLimiter(t, weir.Calendar(1, weir.Month, nil)).WithRules(weir.Calendar(1600, weir.Month, nil))
		require.NoError(t, err)
		year, month, _ := time.Now().UTC().Date()
		_, err = move(t.Context(), plan, "k", noise(2000))
		require.NoError(t, err)
		assert.Equal(t, time.Date(year, month+1, 1, 0, 0, 0, 0, time.UTC), time.Now().UTC())
	})
}
