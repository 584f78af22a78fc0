package fleet_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/monitor"
)

var (
	_ monitor.OutageReporter = (*fleet.Guard)(nil)

	errOutageCause = errors.New("connection refused")
)

// An outageBackend is a limiter that can refuse or hang. It is no Peeker.
type outageBackend struct {
	limiter     *weir.Limiter
	refuse      atomic.Bool
	hang        atomic.Bool // until the context ends
	delay       atomic.Int64
	calls       atomic.Int64
	settlements atomic.Int64
}

func (b *outageBackend) reach(ctx context.Context) error {
	b.calls.Add(1)
	refuse := b.refuse.Load()
	if b.hang.Load() {
		<-ctx.Done()
		return ctx.Err()
	}
	if time.Sleep(time.Duration(b.delay.Load())); refuse {
		return errOutageCause
	}
	return nil
}

func (b *outageBackend) TakeContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	if err := b.reach(ctx); err != nil {
		return weir.Decision{}, err
	}
	return b.limiter.TakeContext(ctx, key, n)
}

func (b *outageBackend) SettleContext(ctx context.Context, key string, taken weir.Decision, delta int64) error {
	if err := b.reach(ctx); err != nil {
		return err
	}
	b.settlements.Add(1)
	return b.limiter.SettleContext(ctx, key, taken, delta)
}

func (b *outageBackend) BlockContext(ctx context.Context, key string, d time.Duration) error {
	if err := b.reach(ctx); err != nil {
		return err
	}
	return b.limiter.Block(key, d)
}

func (b *outageBackend) ResetContext(ctx context.Context, key string) error {
	if err := b.reach(ctx); err != nil {
		return err
	}
	return b.limiter.ResetContext(ctx, key)
}

func (b *outageBackend) Rules() []weir.Rule { return b.limiter.Rules() }

// A guardRig is a Guard of 12 a day, in fake time.
type guardRig struct {
	*fleet.Guard
	t       *testing.T
	backend *outageBackend
}

func withGuard(t *testing.T, c fleet.GuardConfig, test func(*testing.T, guardRig)) {
	synctest.Test(t, func(t *testing.T) {
		limiter, err := weir.New(weir.Config{Rules: []weir.Rule{weir.FixedWindow(12, 24*time.Hour).Named("day")}})
		require.NoError(t, err)
		defer limiter.Close()
		backend := &outageBackend{limiter: limiter}
		guard, err := fleet.NewGuard(backend, c)
		require.NoError(t, err)
		defer guard.Close()
		test(t, guardRig{guard, t, backend})
	})
}

func (g guardRig) take(key string, n int64) weir.Decision {
	g.t.Helper()
	d, err := g.TakeContext(g.t.Context(), key, n)
	assert.NoError(g.t, err)
	return d
}

func (g guardRig) passes(key string, calls int) (passed int) {
	for range calls {
		if g.take(key, 1).Allowed {
			passed++
		}
	}
	return passed
}

func (g guardRig) expect(active bool, outages int64) {
	g.t.Helper()
	gotActive, gotOutages, _ := g.Outage()
	require.Equal(g.t, active, gotActive, "active")
	require.Equal(g.t, outages, gotOutages, "outages")
}

// fail begins an outage, by calls that leave nothing in the journal.
func (g guardRig) fail() {
	g.backend.refuse.Store(true)
	for active := false; !active; active, _, _ = g.Outage() {
		g.take("other", 0)
	}
}

// used returns what the backend's first rule counts.
func (g guardRig) used(key string) int64 {
	d := g.backend.limiter.Usage(key)[0]
	return d.Limit - d.Remaining + d.Debt
}

// mend brings the backend back, and waits until a probe is due.
func (g guardRig) mend() {
	g.backend.refuse.Store(false)
	g.backend.hang.Store(false)
	time.Sleep(time.Second)
}

func TestGuardFallbacks(t *testing.T) {
	for fallback, want := range map[fleet.Fallback]struct {
		passed, left int
		headers      map[string]string
	}{
		fleet.FallbackLocal: {2, 4, map[string]string{"Ratelimit": `"day";r=0;t=1`, "Ratelimit-Policy": `"day";q=4`, "Retry-After": "1"}},
		fleet.FallbackAllow: {20, 6, map[string]string{"Ratelimit": `"day";r=11;t=0`, "Ratelimit-Policy": `"day";q=12;w=86400`}},
		fleet.FallbackDeny:  {0, 6, map[string]string{"Ratelimit": `"day";r=0;t=1`, "Ratelimit-Policy": `"day";q=12;w=86400`, "Retry-After": "1"}},
	} {
		t.Run(fallback.String(), func(t *testing.T) {
			withGuard(t, fleet.GuardConfig{Fallback: fallback, Nodes: 3}, func(t *testing.T, g guardRig) {
				require.Equal(t, 6, g.passes("k", 6))
				g.backend.refuse.Store(true)
				peeked, err := g.PeekContext(t.Context(), "k", 1)
				require.NoError(t, err)
				assert.Equal(t, want.passed > 0, peeked.Allowed)
				assert.Equal(t, want.passed, g.passes("k", 20))

				headers := map[string]string{}
				new(httplimit.Reporter).Headers(g, g.take("k", 1), func(name, value string) { headers[name] = value })
				assert.Equal(t, want.headers, headers)
				for _, n := range []int64{-1, 13} {
					d := g.take("k", n)
					assert.Equal(t, weir.ReasonImpossible, d.Reason)
					assert.Equal(t, weir.Never, d.RetryAfter)
				}
				m, err := monitor.New(g.Guard, monitor.Config{})
				require.NoError(t, err)
				assert.Equal(t, &monitor.Outage{Active: true, Outages: 1, Fallbacks: 24}, m.Snapshot().Outage)

				g.mend()
				assert.Equal(t, want.left, g.passes("k", 20), "once the backend is back")
				assert.Equal(t, &monitor.Outage{Outages: 1, Fallbacks: 24}, m.Snapshot().Outage)
			})
		})
	}
}

func TestGuardOpensOnFailuresInARow(t *testing.T) {
	var causes []error
	withGuard(t, fleet.GuardConfig{Failures: 3, OnError: func(err error) { causes = append(causes, err) }}, func(t *testing.T, g guardRig) {
		for _, refuse := range []bool{true, true, false, true, true} {
			g.backend.refuse.Store(refuse)
			g.take("k", 1)
			g.expect(false, 0)
		}
		g.passes("k", 100)
		g.expect(true, 1)
		assert.EqualValues(t, 6+2, g.backend.calls.Load(), "the third take follows a check and a replay")
		require.Len(t, causes, 5)
		assert.Equal(t, errOutageCause, causes[0])
	})
}

func TestGuardBoundsCallsAndProbesOneAtATime(t *testing.T) {
	withGuard(t, fleet.GuardConfig{Failures: 1}, func(t *testing.T, g guardRig) {
		g.backend.hang.Store(true)
		delayed := func() int64 {
			var count atomic.Int64
			var callers sync.WaitGroup
			for range 50 {
				callers.Go(func() {
					start := time.Now()
					g.take("k", 1)
					if took := time.Since(start); took > 0 {
						assert.Equal(t, 100*time.Millisecond, took)
						count.Add(1)
					}
				})
			}
			callers.Wait()
			return count.Load()
		}
		assert.EqualValues(t, 50, delayed())
		for range 3 {
			time.Sleep(time.Second - time.Nanosecond)
			assert.Zero(t, delayed())
			time.Sleep(time.Nanosecond)
			assert.EqualValues(t, 1, delayed())
			g.expect(true, 1)
		}
		g.mend()
		assert.Zero(t, delayed())
		g.expect(false, 1)
	})
}

func TestGuardIgnoresStragglers(t *testing.T) {
	for name, refuse := range map[string]bool{"late success": false, "late failure": true} {
		t.Run(name, func(t *testing.T) {
			withGuard(t, fleet.GuardConfig{Failures: 1, Timeout: time.Hour}, func(_ *testing.T, g guardRig) {
				g.backend.refuse.Store(refuse)
				g.backend.delay.Store(int64(time.Minute))
				var straggler sync.WaitGroup
				straggler.Go(func() { g.take("k", 1) })
				synctest.Wait()
				g.backend.delay.Store(0)
				g.backend.refuse.Store(true)
				g.take("k", 1)
				if refuse {
					g.mend()
					g.take("k", 1)
				}
				straggler.Wait()
				g.expect(!refuse, 1)
			})
		})
	}
}

// A lateContext is past its deadline but does not know it yet.
type lateContext struct{ context.Context }

func (lateContext) Deadline() (time.Time, bool) { return time.Now(), true }

func TestGuardDoesNotBlameTheBackendForTheCaller(t *testing.T) {
	withGuard(t, fleet.GuardConfig{Failures: 1}, func(t *testing.T, g guardRig) {
		g.backend.hang.Store(true)
		short, cancelShort := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancelShort()
		_, err := g.TakeContext(short, "k", 1)
		require.ErrorIs(t, err, context.DeadlineExceeded)

		cancelled, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Millisecond, cancel)
		for range 2 {
			_, err = g.TakeContext(cancelled, "k", 1)
			require.ErrorIs(t, err, context.Canceled)
		}

		g.mend()
		g.backend.refuse.Store(true)
		_, err = g.TakeContext(lateContext{t.Context()}, "k", 1)
		require.ErrorIs(t, err, context.DeadlineExceeded)

		assert.EqualValues(t, 3, g.backend.calls.Load())
		g.expect(false, 0)
	})
}

func TestGuardTakesAFullTableAsAnAnswer(t *testing.T) {
	withGuard(t, fleet.GuardConfig{Failures: 1}, func(t *testing.T, g guardRig) {
		full, err := weir.New(weir.Config{Rules: g.Rules(), MaxKeys: 1, WhenFull: weir.DenyNewKeys})
		require.NoError(t, err)
		defer full.Close()
		g.backend.limiter = full
		g.take("first", 1)
		require.Equal(t, weir.ErrFull, g.BlockContext(t.Context(), "second", time.Hour))
		g.expect(false, 0)
	})
}

func TestGuardShareFollowsTheBackendsRules(t *testing.T) {
	withGuard(t, fleet.GuardConfig{Nodes: 3, Node: 1}, func(t *testing.T, g guardRig) {
		g.backend.refuse.Store(true)
		d := g.take("k", 5)
		assert.Equal(t, weir.ReasonLimited, d.Reason, "above the share, but not impossible")
		assert.Equal(t, time.Second, d.RetryAfter)
		assert.Equal(t, 4, g.passes("k", 20))
		require.NoError(t, g.backend.limiter.SetRules(weir.FixedWindow(31, 24*time.Hour).Named("day")))
		assert.Equal(t, 11-4, g.passes("k", 20))
	})
}

func TestGuardPeeksAtABackendThatCannot(t *testing.T) {
	withGuard(t, fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
		d, err := g.PeekContext(t.Context(), "k", 5)
		require.NoError(t, err)
		assert.True(t, d.Allowed)
		assert.EqualValues(t, 12, d.Remaining)
		assert.Equal(t, 12, g.passes("k", 20))
	})
}

func TestNewGuardRefusesBadInput(t *testing.T) {
	withGuard(t, fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
		for want, c := range map[string]fleet.GuardConfig{
			"Fallback is 3":         {Fallback: 3},
			"Nodes is -1":           {Nodes: -1},
			"Nodes is 1000001":      {Nodes: 1_000_001},
			"Node is 4":             {Nodes: 3, Node: 4},
			"MaxKeys is -1":         {MaxKeys: -1},
			"MaxJournal is -1":      {MaxJournal: -1},
			"Timeout is -1s":        {Timeout: -time.Second},
			"Failures is -1":        {Failures: -1},
			"ProbeInterval is 2h0m": {ProbeInterval: 2 * time.Hour},
		} {
			_, err := fleet.NewGuard(g.backend, c)
			assert.ErrorContains(t, err, want)
		}
		watched, err := monitor.New(g.Guard, monitor.Config{})
		require.NoError(t, err)
		for backend, want := range map[weir.Backend]string{nil: "is nil", (*weir.Limiter)(nil): "is nil", watched: "Guard already"} {
			_, err := fleet.NewGuard(backend, fleet.GuardConfig{})
			assert.ErrorContains(t, err, want)
		}
	})
}

func TestGuardTimeoutIsNotTheCallersDeadline(t *testing.T) {
	withGuard(t, fleet.GuardConfig{}, func(t *testing.T, g guardRig) {
		g.backend.hang.Store(true)
		err := g.ResetContext(t.Context(), "k")
		require.ErrorIs(t, err, fleet.ErrOutage)
		assert.NotErrorIs(t, err, context.DeadlineExceeded)
	})
}

func TestANodeLeavesItsShareAlsoBeforeAnOutageHasBegun(t *testing.T) {
	withGuard(t, fleet.GuardConfig{Nodes: 3}, func(t *testing.T, g guardRig) {
		g.backend.refuse.Store(true)
		for _, want := range []bool{true, true, false} { // of a share of 4, it leaves 2
			d, err := weir.TakeAll(t.Context(), weir.Claim{Backend: g.Guard, Key: "k", N: 1, Leave: 6})
			require.NoError(t, err)
			assert.True(t, d.Fallback)
			assert.Equal(t, want, d.Allowed)
		}
		g.expect(false, 0)
	})
}
