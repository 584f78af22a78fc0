package apitest

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

func TestDebtDelaysWaitersAndTheyAreNoDebt(t *testing.T) {
	for name, c := range map[string]struct {
		delta, debt int64
		left        []int
	}{
		"a delta is charged in full":     {1, 1, []int{300, 500, 700, 900}},
		"one report adds two capacities": {1000, 4, []int{600, 800, 1000, 1200}},
	} {
		t.Run(name, func(t *testing.T) {
			inLobby(t, "10/s burst 2", func(t *testing.T, b *lobby) {
				taken := b.Take("k", 2)
				b.join(2, 2, 2, 2)
				b.Settle("k", taken, c.delta)
				require.Equal(t, c.debt, b.Usage("k")[0].Debt)
				b.expect(c.left...)
			})
		})
	}
}

func TestTheEarliestInstantIsLikeAnyOther(t *testing.T) {
	l, err := weir.New(weir.Config{
		Rules:   []weir.Rule{weir.FixedWindow(3, time.Hour)},
		Clock:   funcClock(func() time.Time { return time.Date(1950, 1, 1, 0, 0, 0, 0, time.UTC) }),
		MaxKeys: 1, WhenFull: weir.DenyNewKeys,
	})
	require.NoError(t, err)
	defer l.Close()

	require.NoError(t, l.Block("k", time.Hour))
	require.NoError(t, l.Block("k", 0))
	taken := l.Take("k", 3)
	require.True(t, taken.Allowed, "the block is lifted")
	assert.Equal(t, time.Hour, l.Peek("k", 1).RetryAfter)

	l.Settle("k", taken, -3)
	assert.True(t, l.Allow("new"), "an idle key makes room")
}

func TestEachKeyCountsOnlyItsOwnWaitersAsQueuesComeAndGo(t *testing.T) {
	inLobby(t, "10/s burst 2", func(t *testing.T, b *lobby) {
		cancels := make([]context.CancelFunc, 500)
		for i := range cancels {
			ctx, cancel := context.WithCancel(t.Context())
			cancels[i] = cancel
			b.Take(testrig.Key("k", i), 2)
			go func() { assert.ErrorIs(t, b.Wait(ctx, testrig.Key("k", i), 1), context.Canceled) }()
		}
		synctest.Wait()
		for i, cancel := range cancels {
			if i%3 != 0 {
				cancel()
			}
		}
		synctest.Wait()
		for i, cancel := range cancels {
			key, want := testrig.Key("k", i), 200*time.Millisecond
			if i%3 == 0 {
				want += 100 * time.Millisecond
			}
			assert.Equal(t, want, b.Peek(key, 1).ResetAfter, key)
			cancel()
		}
	})
}
