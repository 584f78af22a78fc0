package weir_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
)

func TestSleepersDoNotCountAsDebt(t *testing.T) {
	for name, c := range map[string]struct {
		delta int64
		left  []int
	}{
		"a delta is charged in full": {1, []int{200, 500, 700, 900}},
		"debt still stops at a cap":  {1000, []int{200, 600, 800, 1000}},
	} {
		t.Run(name, func(t *testing.T) {
			inLobby(t, "10/s burst 2", func(t *testing.T, b *lobby) {
				taken := b.Take("k", 2)
				b.join(2, 2, 2, 2)
				b.Settle("k", taken, c.delta)
				b.expect(c.left...)
			})
		})
	}
}

func TestOnlyUnitsStillHeldRaiseTheDebtCap(t *testing.T) {
	inLobby(t, "10/s burst 2", func(t *testing.T, b *lobby) {
		taken := b.Take("k", 2)
		b.join(2, 2, 2)
		b.callers[2].cancel()
		b.at(200)
		require.Equal(t, 2, b.gone())
		b.Settle("k", taken, 1000)
		assert.Equal(t, 600*time.Millisecond, b.Peek("k", 1).ResetAfter, "a burst, its debt and one sleeper")

		// Enough keys that some are looked up beside the one with sleepers.
		for i := range 1000 {
			key := numberedKey("other", i)
			b.Settle(key, taken, 1000)
			require.Equal(t, 400*time.Millisecond, b.Peek(key, 1).ResetAfter)
		}
		b.expect(200, 400, -1) // the head keeps its turn
	})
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

func TestEachKeyHasItsOwnDebtCapAsQueuesComeAndGo(t *testing.T) {
	inLobby(t, "10/s burst 2", func(t *testing.T, b *lobby) {
		cancels := make([]context.CancelFunc, 500)
		for i := range cancels {
			ctx, cancel := context.WithCancel(t.Context())
			cancels[i] = cancel
			b.Take(numberedKey("k", i), 2)
			go func() { assert.ErrorIs(t, b.Wait(ctx, numberedKey("k", i), 1), context.Canceled) }()
		}
		synctest.Wait()
		for i, cancel := range cancels {
			if i%3 != 0 {
				cancel()
			}
		}
		synctest.Wait()
		for i, cancel := range cancels {
			key, want := numberedKey("k", i), 400*time.Millisecond
			if i%3 == 0 {
				want += 100 * time.Millisecond
			}
			b.Settle(key, weir.Decision{Allowed: true}, 1000)
			assert.Equal(t, want, b.Peek(key, 1).ResetAfter, key)
			cancel()
		}
	})
}

// A refund is dropped if the charges might lie in two windows.
func TestQuickClaimsOnOneLimiterAreChargedAtOneTime(t *testing.T) {
	const burst = 1000
	bucket := weir.TokenBucket(1, time.Hour, burst)
	for _, rules := range [][]weir.Rule{{bucket}, {weir.FixedWindow(1e6, time.Hour), bucket}} {
		l, err := weir.New(weir.Config{Rules: rules, SweepInterval: -1})
		require.NoError(t, err)
		claims := []weir.Claim{{Backend: l, Key: "a", N: 1}, {Backend: l, Key: "b", N: 2}, {Backend: l, Key: "c", N: 3}}
		for _, c := range claims {
			require.True(t, l.Allow(c.Key))
		}
		var quick int64
		for range 100 {
			var d weir.Decision
			each := make([]weir.Decision, len(claims))
			if !weir.TakeQuickly(&d, each, claims) {
				continue
			}
			quick++
			for i, c := range claims {
				require.Equal(t, d.UnixNano, each[i].UnixNano, c.Key)
				require.Equal(t, burst-1-quick*c.N, each[i].Remaining, c.Key)
			}
		}
		require.Positive(t, quick)
	}
}
