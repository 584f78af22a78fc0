//go:build weirhooks

package weir

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/hook"
)

// interrupt makes a call, and runs meanwhile at its first such point after it has read the clock.
func interrupt(t *testing.T, at hook.Point, call, meanwhile func()) {
	t.Helper()
	var timed, ran bool
	f := func(p hook.Point) {
		if timed = timed || p == hook.Clock; timed && p == at && !ran {
			ran = true
			meanwhile()
		}
	}
	hook.Func.Store(&f)
	defer hook.Func.Store(nil)
	call()
	require.True(t, ran)
}

// The log is full until the block, and the key is blocked from then on.
func TestParkedLogPassesNoCallByARefundFromAfterABlock(t *testing.T) {
	l, _ := stagedLimiter(0, SlidingLog(1, time.Minute))
	taken := l.Take("k", 1)
	require.NoError(t, l.Block("k", 1)) // so that the next needs no rebuild
	require.NoError(t, l.Block("k", 0))
	var allowed bool
	interrupt(t, hook.Load, func() { allowed = l.Allow("k") }, func() {
		require.NoError(t, l.Block("k", time.Hour))
		l.Settle("k", taken, -1)
	})
	require.False(t, allowed)
}

// A rival has the last unit until the block, and the key is blocked from then on.
func TestParkedRetryPassesNoCallByARefundFromAfterABlock(t *testing.T) {
	l, clock := stagedLimiter(0, SlidingWindow(4, time.Minute))
	require.True(t, l.Take("k", 4).Allowed)
	clock.Add(int64(time.Minute + 30*time.Second))
	first := l.Take("k", 1)
	require.EqualValues(t, 1, first.Remaining)
	require.NoError(t, l.Block("k", 1)) // so that the next needs no rebuild
	require.NoError(t, l.Block("k", 0))
	var allowed bool
	interrupt(t, hook.Commit, func() { allowed = l.Allow("k") }, func() {
		rival := l.Take("k", 1)
		require.True(t, rival.Allowed)
		require.NoError(t, l.Block("k", time.Hour))
		l.Settle("k", rival, -1)
		l.Settle("k", first, -1)
	})
	require.False(t, allowed)
}

// Refunds rewrite the log without its expired calls, and without the later ones that would
// show the stalled call that its time is too old.
func TestParkedLogPassesNoCallAtATimeWhenItWasFull(t *testing.T) {
	l, clock := stagedLimiter(0, SlidingLog(1, time.Minute))
	first := l.Take("k", 1)
	clock.Add(int64(time.Second))
	var second Decision
	interrupt(t, hook.Load, func() { second = l.Take("k", 1) }, func() {
		clock.Add(int64(time.Minute))
		for range 5 {
			l.Settle("k", l.Take("k", 1), -1)
		}
	})
	third := l.Take("k", 1)
	require.False(t, second.Allowed && third.Allowed, "a log of one a minute has passed calls at 0s, %v and %v",
		second.Time().Sub(first.Time()), third.Time().Sub(first.Time()))
}
