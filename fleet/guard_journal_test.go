package fleet_test

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
)

func (g guardRig) expectJournal(keys, dropped int64) {
	g.t.Helper()
	gotKeys, bytes, gotDropped := g.Journal()
	assert.Equal(g.t, keys, gotKeys, "keys")
	assert.Equal(g.t, keys > 0, bytes > 0, "%d bytes", bytes)
	assert.Equal(g.t, dropped, gotDropped, "dropped")
}

// drops gathers what OnError is told has been dropped.
type drops struct {
	mu    sync.Mutex
	texts []string
}

func (d *drops) note(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if errors.Is(err, fleet.ErrDropped) {
		d.texts = append(d.texts, err.Error())
	}
}

func (d *drops) all() []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.texts
}

func TestAKeysEntryIsSentBeforeItsNextCall(t *testing.T) {
	withGuard(t, fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
		g.fail()
		require.Equal(t, 7, g.passes("k", 7))
		require.NoError(t, g.BlockContext(t.Context(), "banned", time.Hour))
		g.expectJournal(2, 0)

		g.mend()
		assert.Equal(t, 5, g.passes("k", 20))
		assert.EqualValues(t, 1, g.backend.settlements.Load(), "the charges are merged")
		d := g.take("banned", 1)
		assert.False(t, d.Fallback)
		assert.Equal(t, time.Hour-time.Second, d.RetryAfter)
		g.expectJournal(0, 0)
	})
}

func TestCorrectionsInAnOutageArriveUnderEveryFallback(t *testing.T) {
	for _, fallback := range []fleet.Fallback{fleet.FallbackLocal, fleet.FallbackAllow, fleet.FallbackDeny} {
		withGuard(t, fleet.GuardConfig{Fallback: fallback}, func(t *testing.T, g guardRig) {
			ctx := t.Context()
			g.setRules("10000/month")
			less, more := g.take("less", 8000), g.take("more", 100)
			g.take("reset", 50)
			require.NoError(t, g.BlockContext(ctx, "lifted", time.Hour))
			g.fail()
			require.NoError(t, errors.Join(
				g.SettleContext(ctx, "less", less, -7900), g.SettleContext(ctx, "more", more, 7900),
				g.BlockContext(ctx, "blocked", time.Hour), g.BlockContext(ctx, "blocked", time.Minute), g.BlockContext(ctx, "lifted", 0),
				g.SettleContext(ctx, "reset", more, 5), g.ResetContext(ctx, "reset"), g.SettleContext(ctx, "reset", more, 3),
				g.SettleContext(ctx, "its own", g.take("its own", 10), 5),
			))

			g.mend()
			time.Sleep(9 * time.Second)
			want := map[string]int64{"less": 100, "more": 8000, "reset": 3, "its own": 0}
			if fallback == fleet.FallbackLocal {
				want["its own"] = 15
			}
			for key, used := range want {
				assert.Equal(t, used, g.used(key), "%v: %s", fallback, key)
			}
			assert.Equal(t, time.Hour-10*time.Second, g.backend.limiter.Peek("blocked", 1).RetryAfter)
			assert.True(t, g.backend.limiter.Peek("lifted", 1).Allowed)
			g.expectJournal(0, 0)
		})
	}
}

func TestReplayChargesOnlyWhatStillCounts(t *testing.T) {
	// The outage lasts from 00:00:00 to 00:10:30, with one call a second.
	for rule, want := range map[string]int64{"60/min fixed": 30, "70/min log": 59, "1/s burst 10": 0, "1/2s burst 10": 9, "1000/day": 630} {
		withGuard(t, fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
			g.setRules(rule)
			g.fail()
			for range 630 {
				g.take("k", 1)
				time.Sleep(time.Second)
			}
			g.backend.refuse.Store(false)
			require.NoError(t, g.Close())
			slack := 0.0
			if strings.HasSuffix(rule, "log") {
				slack = 60 / 16
			}
			assert.InDelta(t, want, g.used("k"), slack, rule)
		})
	}
}

func TestReplayAddsToWhatABucketHadBeforeTheOutage(t *testing.T) {
	withGuard(t, fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
		g.setRules("1/s burst 10")
		g.take("k", 10)
		g.fail()
		for range 5 {
			time.Sleep(time.Second)
			require.Equal(t, 1, g.passes("k", 5))
		}
		g.backend.refuse.Store(false)
		require.NoError(t, g.Close())
		assert.EqualValues(t, 10, g.used("k"))
	})
}

func TestWhatIsGivenBackInAnOutageIsNeverSent(t *testing.T) {
	withCompleteGuard(t, weir.TokenBucket(1, time.Hour, 10), fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
		g.fail()
		ticket, err := weir.Acquire(t.Context(), weir.Claim{Backend: g.Guard, Key: "cancelled", N: 4})
		require.NoError(t, err)
		require.NoError(t, ticket.Cancel())
		d, err := weir.TakeAll(t.Context(), weir.Claim{Backend: g.Guard, Key: "undone", N: 4}, weir.Claim{Backend: g.Guard, Key: "denied", N: 11})
		require.NoError(t, err)
		require.False(t, d.Allowed)
		g.expectJournal(0, 0)

		g.take("reserved", 10)
		r, err := g.ReserveContext(t.Context(), "reserved", 3, weir.Never)
		require.NoError(t, err)
		require.Positive(t, r.Delay())
		r.Cancel()
		g.mend()
		time.Sleep(time.Minute)
		assert.EqualValues(t, 10, g.used("reserved"))
	})
}

func TestAReservationCancelledInAnOutageIsCancelledAfterIt(t *testing.T) {
	withCompleteGuard(t, weir.TokenBucket(1, time.Hour, 10), fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
		g.take("k", 8)
		r, err := g.ReserveContext(t.Context(), "k", 5, weir.Never)
		require.NoError(t, err)
		g.fail()
		require.NoError(t, r.CancelContext(t.Context()))
		g.mend()
		assert.Equal(t, 2, g.passes("k", 5))
	})
}

func TestFullJournalDropsTheSmallestChargesAndReportsThem(t *testing.T) {
	const bound, flood = 1 << 20, 50_000
	var told drops
	withGuard(t, fleet.GuardConfig{MaxJournal: bound, OnError: told.note}, func(t *testing.T, g guardRig) {
		g.fail()
		g.take("large", 10)
		for i := range flood {
			g.take(fmt.Sprint(i), 1)
		}
		require.NoError(t, g.BlockContext(t.Context(), "banned", time.Hour))
		keys, bytes, dropped := g.Journal()
		assert.InEpsilon(t, bound, bytes, 0.001)
		assert.EqualValues(t, flood+2, keys+dropped)

		g.mend()
		time.Sleep(time.Minute)
		assert.EqualValues(t, 10, g.used("large"))
		assert.EqualValues(t, keys, g.backend.limiter.Len())
		assert.Equal(t, weir.ReasonBlocked, g.take("banned", 1).Reason)
		require.Len(t, told.all(), 1)
		assert.Contains(t, told.all()[0], fmt.Sprint(dropped, " had no room"))
		g.expect(false, 1)
	})
}

func TestJournalThatIsFullOfCorrectionsRefusesMore(t *testing.T) {
	withGuard(t, fleet.GuardConfig{MaxJournal: 1}, func(t *testing.T, g guardRig) {
		g.fail()
		require.NoError(t, g.BlockContext(t.Context(), "first", time.Hour))
		err := g.BlockContext(t.Context(), "second", time.Hour)
		assert.ErrorIs(t, err, fleet.ErrOutage)
		assert.ErrorContains(t, err, "raise MaxJournal")
		assert.Equal(t, weir.ReasonBlocked, g.take("second", 1).Reason, "it holds on this node")
		g.expectJournal(1, 1)
	})
}

func TestWhatHasLapsedLeavesTheJournal(t *testing.T) {
	withGuard(t, fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
		g.setRules("10/s")
		g.fail()
		g.take("k", 10)
		require.NoError(t, g.BlockContext(t.Context(), "banned", time.Second))
		time.Sleep(time.Minute)
		g.expectJournal(0, 0)
	})
}

func TestABackendWithoutIDsGetsNothingTwice(t *testing.T) {
	var told drops
	withGuard(t, fleet.GuardConfig{OnError: told.note}, func(t *testing.T, g guardRig) {
		taken := g.take("k", 5)
		g.backend.refuse.Store(true)
		err := g.SettleContext(t.Context(), "k", taken, -2)
		require.ErrorIs(t, err, errOutageCause)
		require.ErrorIs(t, err, fleet.ErrDropped)
		require.NoError(t, g.SettleContext(t.Context(), "k", taken, -1), "a check has failed, so this one was not sent")
		require.NoError(t, g.BlockContext(t.Context(), "banned", time.Hour))

		g.backend.refuse.Store(false)
		g.take("other", 0)
		g.backend.hang.Store(true) // so the replay fails
		time.Sleep(time.Second)
		g.mend()
		time.Sleep(time.Minute)
		assert.EqualValues(t, 5, g.used("k"))
		assert.Equal(t, weir.ReasonBlocked, g.take("banned", 1).Reason, "twice is the same as once")
		assert.Len(t, told.all(), 1)
		g.expectJournal(0, 2)
	})
}

func TestCloseReportsWhatItCouldNotSend(t *testing.T) {
	withGuard(t, fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
		g.fail()
		for i := range 1000 {
			g.take(fmt.Sprint(i), 1)
		}
		g.backend.hang.Store(true)
		start := time.Now()
		err := g.Close()
		require.ErrorIs(t, err, fleet.ErrDropped)
		assert.ErrorContains(t, err, "1000 keys")
		assert.Less(t, time.Since(start), 2*time.Second)
		assert.NoError(t, g.Close())
		g.expectJournal(0, 1000)
	})
}

func TestALongReplayBeginsNoOutage(t *testing.T) {
	withGuard(t, fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
		g.setRules("1000000/month")
		var held []weir.Decision
		for range 1000 {
			held = append(held, g.take("k", 100))
		}
		g.fail()
		for _, d := range held {
			require.NoError(t, g.SettleContext(t.Context(), "k", d, -50))
		}
		g.backend.delay.Store(int64(time.Millisecond))
		g.mend()
		g.take("other", 0)
		var callers sync.WaitGroup
		for range 5 {
			callers.Go(func() { assert.True(t, g.take("k", 1).Fallback) })
		}
		callers.Wait()
		g.expect(false, 1)
		time.Sleep(time.Minute)
		assert.EqualValues(t, 50_005, g.used("k"))
	})
}

func TestABackendWithoutIDsKeepsNoPlaceFromBeforeAnEdge(t *testing.T) {
	withGuard(t, fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
		g.setRules("20/1h concurrent")
		time.Sleep(time.Hour - time.Second)
		g.fail()
		taken := g.take("k", 20)
		time.Sleep(2 * time.Second)
		g.mend()
		require.NoError(t, g.SettleContext(t.Context(), "k", taken, -20))
		assert.Zero(t, g.used("k"))
		g.expectJournal(0, 0)
	})
}

func TestAFullJournalDeniesPlacesAndDropsNone(t *testing.T) {
	withGuard(t, fleet.GuardConfig{MaxJournal: 100_000}, func(t *testing.T, g guardRig) {
		g.setRules("20/1h concurrent")
		g.fail()
		passed := 0
		for i := range 1000 {
			passed += g.passes(fmt.Sprint(i), 1)
		}
		require.Less(t, passed, 1000)
		g.mend()
		time.Sleep(time.Minute)
		assert.Equal(t, passed, g.backend.limiter.Len())
	})
}

func TestTheRefundOfADroppedChargeGivesBackNoOther(t *testing.T) {
	withGuard(t, fleet.GuardConfig{MaxJournal: 1}, func(t *testing.T, g guardRig) {
		g.take("k", 7)
		g.fail()
		require.NoError(t, g.BlockContext(t.Context(), "fills the journal", 0))
		taken := g.take("k", 5)
		require.True(t, taken.Allowed)
		g.mend()
		time.Sleep(time.Minute)
		assert.ErrorIs(t, g.SettleContext(t.Context(), "k", taken, -5), fleet.ErrDropped)
		assert.EqualValues(t, 7, g.used("k"))
	})
}
