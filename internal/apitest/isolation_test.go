package apitest

// These tests check that work on one key does not hold up calls on another.

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testrig"
)

// ctxOf returns a context with no deadline that is cancelled after d.
func ctxOf(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithCancel(t.Context())
	time.AfterFunc(d, cancel)
	return ctx
}

func TestWaitIsNotHeldUpByOtherKeys(t *testing.T) {
	for name, call := range map[string]func(r *testrig.Rig) error{
		"Wait":     func(r *testrig.Rig) error { return r.Wait(t.Context(), "busy", 1) },
		"SetRules": func(r *testrig.Rig) error { return r.SetRules(weir.LeakyBucket(9, time.Second, 9)) },
	} {
		t.Run(name, func(t *testing.T) {
			r := testrig.Path(weir.New).Rules(t, weir.LeakyBucket(5, time.Second, 5))
			require.True(t, r.Allow("known"))
			var group sync.WaitGroup
			defer group.Wait()
			r.Stall(t, func() { assert.NoError(t, call(r)) }, func() {
				// SetRules holds up one key in 64 while it rebuilds a shard.
				done := make(chan error, 32)
				for i := range cap(done) {
					group.Go(func() { done <- r.Wait(t.Context(), testrig.Key("other", i), 1) })
				}
				for range cap(done) / 2 {
					select {
					case err := <-done:
						assert.NoError(t, err)
					case <-time.After(20 * time.Second):
						t.Error("waits on other keys did not return")
						return
					}
				}
			})
		})
	}
}

// An endingContext is cancelled just after it is first found to be live.
type endingContext struct {
	context.Context
	cancel func()
}

func (c endingContext) Err() error {
	defer c.cancel()
	return c.Context.Err()
}

func TestWaitWhoseContextEndsAtTheLockIsNotCharged(t *testing.T) {
	r := testrig.Path(weir.New).Rules(t, weir.LeakyBucket(5, time.Second, 5))
	ctx, cancel := context.WithCancel(t.Context())
	require.ErrorIs(t, r.Wait(endingContext{ctx, cancel}, "k", 1), context.Canceled)
	testrig.RequireCharged(t, r.Limiter, "k", 0)
}

// Units held for waiters must be given back before their key changes rules, so
// a shard that merely grows has to keep its rules until SetRules reaches it.
func TestGrowthDuringSetRulesLosesNoCharge(t *testing.T) {
	testrig.OnBothPaths(t, func(t *testing.T, p testrig.Path) {
		const keys = 8000
		r := p.Config(t, weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, 1000*time.Hour, 5)}, MaxKeys: 16 << 10})
		changed := func(upTo int) (n int) {
			for i := range upTo {
				if r.Take(testrig.Key("k", i), 1).Limit == 9 {
					n++
				}
			}
			return n
		}
		require.Zero(t, changed(400))
		// The first reading of the clock dates the new rules, and the second is the first shard's.
		grow := func() {
			assert.InDelta(t, keys/2, changed(keys), keys/2-1, "shards take the new rules as they grow")
		}
		r.Stall(t, func() { require.NoError(t, r.SetRules(weir.TokenBucket(1, 1000*time.Hour, 9))) }, func() { r.Clock.Overtake.Store(&grow) })
		require.Equal(t, keys, changed(keys))
		testrig.RequireCharged(t, r.Limiter, "k0", 3)
		testrig.RequireCharged(t, r.Limiter, "k400", 2)
	})
}

func TestSetRulesWithTheSameRulesRebuildsNothing(t *testing.T) {
	r := testrig.Path(weir.New).Rules(t, weir.TokenBucket(1, time.Hour, 5), weir.FixedWindow(9, time.Hour))
	require.True(t, r.Allow("k"))
	reads := r.Clock.Reads.Load()
	require.NoError(t, r.SetRules(r.Rules()...))
	require.Equal(t, reads, r.Clock.Reads.Load(), "a rebuild reads the clock")
}

// waitsThrough reports whether a Wait that begins while call is under way
// returns once call has, with no time passing. Call is given a function that
// starts the Wait and returns when it is asleep.
func waitsThrough(t *testing.T, r *testrig.Rig, call func(wait func())) bool {
	done := make(chan error, 1)
	call(func() {
		go func() { done <- r.Wait(t.Context(), "k", 1) }()
		synctest.Wait()
		require.Empty(t, done, "the Wait did not sleep")
	})
	synctest.Wait()
	return len(done) == 1 && <-done == nil
}

func TestWaitThatOverlapsAResetOrAnUndoIsWoken(t *testing.T) {
	for name, call := range map[string]func(t *testing.T, r *testrig.Rig, wait func()){
		"Reset": func(t *testing.T, r *testrig.Rig, wait func()) {
			require.True(t, r.Allow("k"))
			r.Stall(t, func() { r.Reset("k") }, wait)
		},
		"lifted block": func(t *testing.T, r *testrig.Rig, wait func()) {
			require.NoError(t, r.Block("k", time.Hour))
			r.Stall(t, func() { require.NoError(t, r.Block("k", 0)) }, wait)
		},
		"undo": func(t *testing.T, r *testrig.Rig, wait func()) {
			// The second claim passes its check, and is spent once the first is charged.
			other := testrig.Path(weir.New).Rules(t, r.Rules()...)
			other.Allow("k")
			other.Reset("k")
			atCharge := func() { other.Allow("k"); wait() }
			other.Stall(t, func() {
				d, err := weir.TakeAll(t.Context(), weir.Claim{Backend: r.Limiter, Key: "k", N: 1}, weir.Claim{Backend: other.Limiter, Key: "k", N: 1})
				require.NoError(t, err)
				require.False(t, d.Allowed)
			}, func() { other.Clock.Overtake.Store(&atCharge) })
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := testrig.Path(weir.New).Rules(t, weir.TokenBucket(1, time.Hour, 1))
				require.True(t, waitsThrough(t, r, func(wait func()) { call(t, r, wait) }))
				testrig.RequireCharged(t, r.Limiter, "k", 1)
			})
		})
	}
}

func TestSleepersKeepNoOldTableAlive(t *testing.T) {
	inLobbyWith(t, weir.Config{Rules: rulesOf(t, "1/h"), MaxKeys: 2000}, func(t *testing.T, b *lobby) {
		const waiters = 100
		before := liveHeapBytes()
		for i := range waiters {
			key := testrig.Key("asleep", i)
			b.Allow(key)
			go func() { _ = b.Wait(ctxOf(t, time.Minute), key, 1) }()
			synctest.Wait()
			for j := range 1000 { // which replaces the array
				b.Allow(testrig.Key(key+"/", j))
			}
		}
		require.Less(t, liveHeapBytes()-before, waiters*b.Stats().Bytes/4)
		time.Sleep(time.Minute)
	})
}
