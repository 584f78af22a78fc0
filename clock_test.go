package weir

import (
	"math"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/tsc"
)

// Each reading lies between two of the runtime's, so a delay only widens the
// range that is accepted.
func TestBuiltInClockAgainstTheRuntime(t *testing.T) {
	var c clock
	if c.init(nil, false); c.maxLag == 0 {
		t.Skip("this machine's TSC is not used")
	}
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() {
			var lead, lag int64
			anchors := map[uint64]bool{}
			for giveUp := time.Now().Add(time.Minute); len(anchors) < 50 && time.Now().Before(giveUp); {
				before, got, after := c.runtime(), c.read().now, c.runtime()
				lead, lag = max(lead, got-after), max(lag, before-got)
				if cal := c.tsc.Calibration.Load(); cal != nil {
					anchors[cal.Anchor.Load()] = true
				}
			}
			t.Logf("lead %d ns, lag %d ns", lead, lag)
			assert.Len(t, anchors, 50)
			assert.Zero(t, lead)
			assert.LessOrEqual(t, lag, int64(tsc.MaxLag))
		})
	}
	wg.Wait()
}

func TestSweeperDropsAStalledTSC(t *testing.T) {
	l, err := New(Config{Rules: []Rule{FixedWindow(1, time.Second)}, SweepInterval: time.Millisecond})
	require.NoError(t, err)
	defer l.Close()
	if !l.Stats().TSC {
		t.Skip("this machine's TSC is not used")
	}
	stalled := &tsc.Calibration{Trusted: math.MaxUint64}
	stalled.Offset.Store(l.clock.runtime())
	l.clock.tsc.Calibration.Store(stalled)
	require.Eventually(t, func() bool { return l.clock.tsc.Calibration.Load() != stalled }, time.Minute, time.Millisecond)
}

// The built-in clock is set two days behind the wall clock, as a suspend leaves it.
func TestTimerMovesCalendarEdgesOnTheFastPath(t *testing.T) {
	for _, interval := range []time.Duration{time.Hour, -1} {
		l, err := New(Config{Rules: []Rule{FixedWindow(1, time.Hour)}, SweepInterval: interval})
		require.NoError(t, err)
		require.Equal(t, interval > 0, l.sweeper.timer != nil)
		l.clock.startNano -= l.clock.startNano%int64(24*time.Hour) + int64(48*time.Hour)
		require.NoError(t, l.SetRules(Calendar(1, Day, nil)))
		require.True(t, l.Allow("k"))
		require.False(t, l.Allow("k"))

		l.sweeper.run(l.table, time.Hour)
		d := l.Take("k", 1)
		require.True(t, d.Allowed)
		offEdge := time.Duration(time.Now().Add(d.ResetAfter+time.Hour).UnixNano())%(24*time.Hour) - time.Hour
		require.Less(t, offEdge.Abs(), time.Minute)
		require.NoError(t, l.Close())
	}
}
