//go:build unix

package outage

import (
	"context"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
)

func TestSlowAnswerDoesNotRenewASpentQuota(t *testing.T) {
	onEverySetup(t, 0, func(t *testing.T, r *rig) {
		take(t, r.direct(monthly(1000)), "k", 1000)
		g := r.guard(r.relayed(monthly(1000)), fleet.GuardConfig{})
		eventually(t, "the guard has seen the quota spent", func() bool {
			d, err := g.PeekContext(t.Context(), "k", 1)
			return err == nil && !d.Fallback
		})
		eventually(t, "an answer has been too slow", func() bool {
			defer pause(r.server, 500*time.Millisecond)()
			d := take(t, g, "k", 1)
			assert.False(t, d.Allowed)
			return d.Fallback
		})
	})
}

func TestNodesInAnOutageShareWhatWasLeft(t *testing.T) {
	onEverySetup(t, 0, func(t *testing.T, r *rig) {
		direct := r.direct(monthly(1000))
		take(t, direct, "spent", 1000)
		take(t, direct, "nearly", 700)
		c := patient
		c.Nodes = 3
		var guards []*guard
		for range c.Nodes {
			g := r.guard(r.relayed(monthly(1000)), c)
			require.False(t, take(t, g, "spent", 1).Allowed)
			require.False(t, take(t, g, "nearly", 301).Allowed)
			guards = append(guards, g)
		}
		r.down()
		for _, g := range guards {
			assert.Zero(t, passes(t, g, "spent", 1000))
			assert.Equal(t, 100, passes(t, g, "nearly", 1000))
		}
		r.up()
		for _, g := range guards {
			g.awaitReplay()
		}
		assert.EqualValues(t, 1000, used(t, direct, "nearly"))
	})
}

func TestBlockHoldsInAnOutage(t *testing.T) {
	onEverySetup(t, 0, func(t *testing.T, r *rig) {
		g := r.guard(r.relayed(monthly(1000)), patient)
		require.NoError(t, g.BlockContext(t.Context(), "ours", time.Hour))
		require.NoError(t, r.direct(monthly(1000)).BlockContext(t.Context(), "theirs", time.Hour))
		require.False(t, take(t, g, "theirs", 1).Allowed)
		r.down()
		for _, key := range []string{"ours", "theirs"} {
			d := take(t, g, key, 1)
			assert.True(t, d.Fallback, key)
			assert.Equal(t, weir.ReasonBlocked, d.Reason, key)
		}
	})
}

func TestWhatTheFallbackAdmitsIsCharged(t *testing.T) {
	onEverySetup(t, 0, func(t *testing.T, r *rig) {
		g := r.guard(r.relayed(monthly(1000)), patient)
		r.down()
		require.Equal(t, 600, passes(t, g, "k", 600))
		r.up()
		g.awaitReplay()
		assert.EqualValues(t, 600, used(t, r.direct(monthly(1000)), "k"))
	})
}

func TestCorrectionsInAnOutageArriveOnce(t *testing.T) {
	onEverySetup(t, 0, func(t *testing.T, r *rig) {
		g, direct := r.guard(r.relayed(monthly(1e5)), patient), r.direct(monthly(1e5))
		take(t, direct, "down", 50_000) // so that a second refund would show
		down, up := take(t, g, "down", 8000), take(t, g, "up", 100)
		r.down()
		assert.NoError(t, g.SettleContext(t.Context(), "down", down, 100-8000))
		assert.NoError(t, g.SettleContext(t.Context(), "up", up, 8000-100))
		assert.NoError(t, g.BlockContext(t.Context(), "banned", time.Hour))
		r.up()
		g.awaitReplay()
		assert.EqualValues(t, 50_100, used(t, direct, "down"))
		assert.EqualValues(t, 8000, used(t, direct, "up"))
		assert.Equal(t, weir.ReasonBlocked, take(t, direct, "banned", 1).Reason)
	})
}

func TestStallLeavesNoPlaceOut(t *testing.T) {
	var all sync.WaitGroup
	for how, stall := range map[string]stall{"paused": pause, "frozen": freeze} {
		for _, layer := range []string{"bare", "guarded"} {
			all.Go(func() {
				t.Run(how+"/"+layer, func(t *testing.T) {
					onEverySetup(t, 0, func(t *testing.T, r *rig) { stallRequests(t, r, stall, layer == "guarded") })
				})
			})
		}
	}
	all.Wait()
}

// stallRequests stalls the server while requests begin, and again while others end.
func stallRequests(t *testing.T, r *rig, stall stall, guarded bool) {
	const places, lasts = 20, 1500 * time.Millisecond
	rule := weir.Concurrency(2*places, time.Hour)
	bare, direct := r.direct(rule), r.direct(rule)
	var backend weir.Backend = bare
	if guarded {
		backend = r.guard(bare, fleet.GuardConfig{})
	}
	acquire := func(ctx context.Context, key string) *weir.Ticket {
		ticket, err := weir.Acquire(ctx, weir.Claim{Backend: backend, Key: key, N: 1})
		assert.True(t, err == nil || !guarded, "%v", err)
		return ticket
	}
	// The places of other requests stay out, so that a second release would show.
	during := func(key string, request func(i int)) {
		take(t, direct, key, places)
		wait := stall(r.server, lasts)
		var requests sync.WaitGroup
		for i := range places {
			requests.Go(func() { request(i) })
		}
		requests.Wait()
		wait()
		var since time.Time
		eventually(t, "the places of the requests that "+key+" stay free", func() bool {
			if since.IsZero() || used(t, direct, key) != places {
				since = time.Now()
			}
			return time.Since(since) > lasts
		})
	}

	var open []*weir.Ticket
	for range places {
		open = append(open, acquire(t.Context(), "end"))
		require.True(t, open[len(open)-1].Allowed)
	}
	during("end", func(i int) {
		err := open[i].Release()
		assert.True(t, err == nil || !guarded, "%v", err)
	})
	during("begin", func(int) {
		ctx, cancel := context.WithCancel(t.Context())
		if !guarded {
			ctx, cancel = context.WithTimeout(ctx, 200*time.Millisecond)
		}
		defer cancel()
		err := acquire(ctx, "begin").Release()
		assert.True(t, err == nil || !guarded, "%v", err)
	})
}

func TestSleepersShareOneHealthCheck(t *testing.T) {
	const sleepers, intervals = 1000, 10
	onEverySetup(t, 0, func(t *testing.T, r *rig) {
		g := r.guard(r.relayed(weir.TokenBucket(1, time.Hour, 1)), patient)
		ctx, cancel := context.WithCancel(t.Context())
		var asleep sync.WaitGroup
		defer func() { cancel(); asleep.Wait() }()
		for i := range sleepers {
			key := strconv.Itoa(i)
			asleep.Go(func() {
				_, err := g.TakeContext(t.Context(), key, 1)
				assert.NoError(t, err)
				_, err = g.WaitContext(ctx, key, 1)
				assert.ErrorIs(t, err, context.Canceled)
			})
		}
		var before int
		eventually(t, "all are asleep", func() bool {
			var turns int
			turns, before = r.relay.passed(opReserve)
			return turns >= sleepers
		})
		start := time.Now()
		time.Sleep(intervals * patient.ProbeInterval)
		_, after := r.relay.passed(opReserve)
		assert.LessOrEqual(t, after-before, 2+int(time.Since(start)/patient.ProbeInterval))
		eventually(t, "the server is checked", func() bool { _, all := r.relay.passed(opReserve); return all > before })
		_, outages, _ := g.Outage()
		assert.Zero(t, outages)
	})
}

func TestLateResetIsDroppedIfTheKeyHasBeenWritten(t *testing.T) {
	onEverySetup(t, 0, func(t *testing.T, r *rig) {
		g, other := r.guard(r.relayed(monthly(1000)), patient), r.direct(monthly(1000))
		take(t, g, "written", 300)
		take(t, g, "idle", 300)
		r.down()
		assert.NoError(t, g.ResetContext(t.Context(), "written"))
		assert.NoError(t, g.ResetContext(t.Context(), "idle"))
		time.Sleep(apart)
		take(t, other, "written", 5)
		r.up()
		g.awaitReplay()
		assert.EqualValues(t, 305, used(t, other, "written"))
		assert.Zero(t, used(t, other, "idle"))
		_, _, dropped := g.Journal()
		require.EqualValues(t, 1, dropped)
		eventually(t, "the drop is reported", func() bool { return g.drops.Load() == 1 })
	})
}

// apart separates two nodes' calls by more than a replay's travel can blur.
const apart = 500 * time.Millisecond

func TestEntriesFromBeforeAResetAreIgnored(t *testing.T) {
	onEverySetup(t, 0, func(t *testing.T, r *rig) {
		g, other := r.guard(r.relayed(monthly(1000)), patient), r.direct(monthly(1000))
		keys := []string{"stored", "new to the server"}
		taken := take(t, g, keys[0], 100)
		r.down()
		assert.NoError(t, g.SettleContext(t.Context(), keys[0], taken, -40))
		for _, key := range keys {
			require.True(t, take(t, g, key, 600).Allowed)
			assert.NoError(t, g.BlockContext(t.Context(), key, time.Hour))
		}
		require.True(t, take(t, g, "not reset", 600).Allowed)
		time.Sleep(apart)
		for _, key := range keys {
			require.NoError(t, other.ResetContext(t.Context(), key))
			take(t, other, key, 50)
		}
		r.up()
		g.awaitReplay()
		for _, key := range keys {
			assert.EqualValues(t, 50, used(t, other, key), key)
			assert.True(t, take(t, other, key, 1).Allowed, key)
		}
		assert.EqualValues(t, 600, used(t, other, "not reset"))
	})
}

func TestWindowThatEndedInAnOutageIsNotCharged(t *testing.T) {
	const period = 2 * time.Second
	rules := []weir.Rule{weir.FixedWindow(100, period), monthly(1000)}
	onEverySetup(t, 0, func(t *testing.T, r *rig) {
		g, direct := r.guard(r.relayed(rules...), patient), r.direct(rules...)
		attempts := 0
		eventually(t, "a replay ends in the window in which it began", func() bool {
			attempts++
			key := strconv.Itoa(attempts)
			r.down()
			require.True(t, take(t, g, key, 60).Allowed)
			edge := nextEdge(time.Now(), period)
			time.Sleep(time.Until(edge) + 50*time.Millisecond)
			require.True(t, take(t, g, key, 7).Allowed)
			r.up()
			g.awaitReplay()
			each := usage(t, direct, key)
			assert.EqualValues(t, 67, inUse(each[1]), "the month")
			if time.Since(edge) >= period {
				return false
			}
			assert.EqualValues(t, 7, inUse(each[0]), "the short window")
			return true
		})
	})
}
