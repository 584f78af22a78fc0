package redislimit_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/weirtest"
)

func sibling(t *testing.T, l *redislimit.Limiter, prefix string, rules ...weir.Rule) *redislimit.Limiter {
	t.Helper()
	other, err := l.Sibling(prefix, rules...)
	require.NoError(t, err)
	return other
}

func remaining(t *testing.T, claims []weir.Claim) (left []int64) {
	t.Helper()
	for _, c := range claims {
		left = append(left, take(t, c.Backend, c.Key, 0).Remaining)
	}
	return left
}

// gatewayClaims returns claims on three limiters, of which the last has room for two calls.
func gatewayClaims(open func(prefix string, rule weir.Rule) weir.Backend) []weir.Claim {
	return []weir.Claim{
		{Backend: open("requests", weir.TokenBucket(1, time.Hour, 10)), Key: "k", N: 1},
		{Backend: open("running", weir.Concurrency(10, time.Hour)), Key: "k", N: 1},
		{Backend: open("tokens", weir.SlidingLog(100, time.Hour)), Key: "k", N: 40},
	}
}

func TestClaimsOnOneClientTakeOneCall(t *testing.T) {
	t.Parallel()
	s, ctx := startRedis(t), t.Context()
	dialed := s.dial(t, nil, hourly(0, 1))
	take(t, dialed, "loads the script", 1)
	opens := map[string]func(string, weir.Rule) weir.Backend{
		"Sibling": func(prefix string, rule weir.Rule) weir.Backend { return sibling(t, dialed, prefix, rule) },
	}
	for name, connect := range clients {
		open := connect(t, s.addr, false)
		opens[name] = func(prefix string, rule weir.Rule) weir.Backend {
			return open.must(t, redislimit.Config{Prefix: name + prefix, Rules: []weir.Rule{rule}})
		}
	}
	for name, open := range opens {
		claims, each, before := gatewayClaims(open), make([]weir.Decision, 3), s.scriptCalls(t)
		for range 2 {
			d, err := weir.WaitEach(ctx, each, claims...)
			require.NoError(t, err)
			require.True(t, d.Allowed)
		}
		d, err := weir.TakeAll(ctx, claims...)
		require.NoError(t, err)
		require.Equal(t, weir.ReasonLimited, d.Reason)
		require.EqualValues(t, 2, d.Claim)
		claims[0].N, claims[1].N, claims[2].N = 0, -1, -15
		require.NoError(t, weir.SettleEach(ctx, each, claims...))
		require.Equal(t, before+4, s.scriptCalls(t), name)
		require.Equal(t, []int64{8, 9, 35}, remaining(t, claims), name)
	}
}

func TestNobodySeesAPartialCharge(t *testing.T) {
	t.Parallel()
	users := startRedis(t).dial(t, nil, weir.TokenBucket(1, time.Hour, 1))
	spent := sibling(t, users, "spent", weir.TokenBucket(1, time.Hour, 1))
	take(t, spent, "k", 1)
	var wg sync.WaitGroup
	var stop atomic.Bool
	for range 8 {
		wg.Go(func() {
			for !stop.Load() {
				d, err := weir.TakeAll(t.Context(), weir.Claim{Backend: users, Key: "k", N: 1}, weir.Claim{Backend: spent, Key: "k", N: 1})
				assert.NoError(t, err)
				assert.False(t, d.Allowed)
			}
		})
	}
	defer wg.Wait()
	defer stop.Store(true)
	for range 300 {
		require.EqualValues(t, 1, take(t, users, "k", 0).Remaining)
	}
}

func TestClaimsOnTwoPlansOfOneKeyAreSummed(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	for a := range weir.AlgorithmSlidingLog + 1 {
		parent := s.dial(t, new(weirtest.Clock), hourly(a, 10))
		plan, err := parent.WithRules(hourly(a, 12))
		require.NoError(t, err)
		claims := []weir.Claim{{Backend: parent, Key: a.String(), N: 2}, {Backend: plan, Key: a.String(), N: 5}}
		for _, want := range []bool{true, false} {
			before := s.scriptCalls(t)
			d, err := weir.TakeAll(t.Context(), claims...)
			require.NoError(t, err)
			require.Equal(t, before+1, s.scriptCalls(t), "nothing had to be given back")
			require.Equal(t, want, d.Allowed, a)
			require.Equal(t, []int64{3, 5}, remaining(t, claims), a)
		}
	}
}

func TestClaimsOnAClusterGoSideBySide(t *testing.T) {
	t.Parallel()
	nodes := startCluster(t, 3, nil)
	calls := func() (n int) {
		for _, node := range nodes {
			n += node.scriptCalls(t)
		}
		return n
	}
	for name, connect := range clients {
		open := connect(t, nodes[0].addr, true)
		for tag, want := range map[string]int{"": 3, "{tenant}": 1} {
			claims := gatewayClaims(func(prefix string, rule weir.Rule) weir.Backend {
				return open.must(t, redislimit.Config{Prefix: name + tag + prefix, Rules: []weir.Rule{rule}})
			})
			for i := range 3 {
				before := calls()
				d, err := weir.TakeAll(t.Context(), claims...)
				require.NoError(t, err)
				require.Equal(t, i < 2, d.Allowed)
				if d.Allowed {
					require.Equal(t, want, calls()-before, "%s %s", name, tag)
				}
			}
			require.Equal(t, []int64{8, 8, 20}, remaining(t, claims))
		}
	}
}

func TestFullServerFailsOnlyTheCallsThatWrite(t *testing.T) {
	t.Parallel()
	s, ctx := startRedis(t), t.Context()
	for a := range weir.AlgorithmSlidingLog + 1 {
		require.NoError(t, s.ConfigSet(ctx, "maxmemory", "0").Err())
		l := sibling(t, s.dial(t, nil, hourly(0, 1)), a.String(), weir.Rule{Algorithm: a, Limit: 1, Period: 300 * 24 * time.Hour, Burst: hourly(a, 1).Burst})
		take(t, l, "spent", 1)
		require.NoError(t, s.ConfigSet(ctx, "maxmemory", "1").Err())
		before := s.scriptCalls(t)
		var wg sync.WaitGroup
		for range 200 {
			wg.Go(func() {
				d, err := l.TakeContext(ctx, "spent", 1)
				assert.NoError(t, err)
				assert.Equal(t, weir.ReasonLimited, d.Reason)
			})
			wg.Go(func() {
				_, err := weir.TakeAll(ctx, weir.Claim{Backend: l, Key: "new", N: 1}, weir.Claim{Backend: l, Key: "newer", N: 1})
				assert.ErrorContains(t, err, "out of memory")
			})
		}
		wg.Wait()
		require.Less(t, s.scriptCalls(t)-before, 400, "some calls shared a batch")
	}
	require.EqualValues(t, 5, s.DBSize(ctx).Val())
}

func TestCallerThatLeavesHoldsNoUnitsAndNoTurn(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	// The pause may outlast the default timeout on a busy machine.
	running, err := redislimit.Dial("redis://"+s.addr+"?write_timeout=1m", redislimit.Config{Prefix: "weir", Rules: []weir.Rule{weir.Concurrency(5, time.Hour)}})
	require.NoError(t, err)
	defer running.Close()
	paced := sibling(t, running, "paced", weir.TokenBucket(1, time.Hour, 1))
	take(t, paced, "k", 1)
	for _, call := range []func(context.Context) error{
		func(ctx context.Context) error { _, err := running.TakeContext(ctx, "k", 1); return err },
		func(ctx context.Context) error { _, err := paced.ReserveContext(ctx, "k", 1, weir.Never); return err },
	} {
		before := s.scriptCalls(t)
		require.NoError(t, s.Do(t.Context(), "CLIENT", "PAUSE", 60_000, "WRITE").Err())
		ctx, cancel := context.WithCancel(t.Context())
		left := make(chan error)
		go func() { left <- call(ctx) }()
		require.Eventually(t, func() bool { return s.stat(t, "blocked_clients:") == 1 }, time.Minute, time.Millisecond)
		cancel()
		require.ErrorIs(t, <-left, context.Canceled)
		require.NoError(t, s.ClientUnpause(t.Context()).Err())
		require.Eventually(t, func() bool { return s.scriptCalls(t) == before+2 }, time.Minute, time.Millisecond)
	}
	require.EqualValues(t, 5, take(t, running, "k", 0).Remaining)
	require.LessOrEqual(t, take(t, paced, "k", 1).RetryAfter, time.Hour)
}

func TestAbandonedReservationOfNothingIsNotCancelled(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	l, err := redislimit.Dial("redis://"+s.addr+"?write_timeout=1m", redislimit.Config{Prefix: "weir", Rules: []weir.Rule{weir.LeakyBucket(1, time.Hour, 5)}})
	require.NoError(t, err)
	defer l.Close()
	take(t, l, "k", 1)
	require.NoError(t, s.ConfigResetStat(t.Context()).Err())

	// The second is cancelled after the first would have been, which shows when to look.
	for _, n := range []int64{0, 1} {
		require.NoError(t, s.Do(t.Context(), "CLIENT", "PAUSE", 60_000, "WRITE").Err())
		ctx, cancel := context.WithCancel(t.Context())
		left := make(chan error)
		go func() { _, err := l.ReserveContext(ctx, "k", n, weir.Never); left <- err }()
		require.Eventually(t, func() bool { return s.stat(t, "blocked_clients:") == 1 }, time.Minute, time.Millisecond)
		cancel()
		require.ErrorIs(t, <-left, context.Canceled)
		require.NoError(t, s.ClientUnpause(t.Context()).Err())
		require.Eventually(t, func() bool { return s.scriptCalls(t) >= 1+2*int(n) }, time.Minute, time.Millisecond)
	}
	require.Eventually(t, func() bool { return take(t, l, "k", 0).Remaining == 4 }, time.Minute, time.Millisecond)
	require.Contains(t, s.InfoMap(t.Context(), "commandstats").Item("Commandstats", "cmdstat_evalsha"), "failed_calls=0")
}

func TestRefundedRequestTakesTwoCalls(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	dialed := s.dial(t, nil, hourly(0, 1))
	claims := gatewayClaims(func(prefix string, rule weir.Rule) weir.Backend { return sibling(t, dialed, prefix, rule) })
	limit, err := httplimit.Middleware(httplimit.Config{
		Claims: func(*http.Request) ([]weir.Claim, error) { return slices.Delete(slices.Clone(claims), 1, 2), nil },
		Refund: func(status int) bool { return status == http.StatusNotFound },
	})
	require.NoError(t, err)
	full, before := remaining(t, claims), s.scriptCalls(t)
	limit(http.NotFoundHandler()).ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/", nil))
	require.Equal(t, before+2, s.scriptCalls(t))
	require.Equal(t, full, remaining(t, claims))
}

func TestClosedSiblingKeepsNoOtherClaimFromBeingSettled(t *testing.T) {
	t.Parallel()
	running := startRedis(t).dial(t, nil, weir.Concurrency(1, time.Hour))
	for closedAt := range 2 {
		closed := sibling(t, running, newPrefix(), weir.TokenBucket(1, time.Hour, 1))
		claims, each := []weir.Claim{{Backend: running, Key: "k", N: 1}}, make([]weir.Decision, 2)
		claims = slices.Insert(claims, closedAt, weir.Claim{Backend: closed, Key: "k", N: 1})
		_, err := weir.TakeEach(t.Context(), each, claims...)
		require.NoError(t, err)
		require.NoError(t, closed.Close())
		claims[0].N, claims[1].N = -1, -1
		require.ErrorIs(t, weir.SettleEach(t.Context(), each, claims...), redislimit.ErrClosed)
		require.EqualValues(t, 1, take(t, running, "k", 0).Remaining)
	}
}

func TestClaimsOnARuleAndItsReplacementAreAllOrNothing(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	open := clients["go-redis"](t, s.addr, false)
	config := redislimit.Config{Prefix: "weir", Rules: []weir.Rule{weir.TokenBucket(1, time.Hour, 10)}}
	old, next := open.must(t, config), open.must(t, config)
	require.NoError(t, next.SetRules(weir.TokenBucket(1, time.Hour, 11)))
	claims := []weir.Claim{{Backend: old, Key: "k", N: 6}, {Backend: next, Key: "k", N: 6}}
	d, err := weir.TakeAll(t.Context(), claims...)
	require.NoError(t, err)
	require.False(t, d.Allowed)
	require.Equal(t, []int64{10, 11}, remaining(t, claims))
}

func TestDoRefusesCallsThatItCannotDoTogether(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	l, stranger := s.dial(t, nil, hourly(0, 5)), s.dial(t, nil, hourly(0, 5))
	closed := sibling(t, l, "closed", hourly(0, 5))
	require.NoError(t, closed.Close())
	call := func(op weir.Op, b weir.Backend) *weir.Call {
		return &weir.Call{Op: op, Claim: weir.Claim{Backend: b, Key: "k", N: 1}}
	}
	own := call(weir.OpTake, l)
	for _, b := range []weir.Backend{stranger, struct{ *redislimit.Limiter }{l}, nil} {
		require.False(t, l.Shares(b))
		require.ErrorContains(t, l.Do(t.Context(), []*weir.Call{own, call(weir.OpTake, b)}), "calls[1] has another client")
	}
	require.ErrorContains(t, l.Do(t.Context(), []*weir.Call{own, call(weir.OpPeek, l)}), "calls[1] has another client or operation")
	require.ErrorIs(t, l.Do(t.Context(), []*weir.Call{own, call(weir.OpTake, closed)}), redislimit.ErrClosed)
	require.ErrorContains(t, l.Do(t.Context(), []*weir.Call{call(weir.OpBlock, l)}), "Do cannot block")
	require.ErrorContains(t, l.Do(t.Context(), slices.Repeat([]*weir.Call{own}, 65)), "65 calls; give at most 64")
	require.NoError(t, l.Do(t.Context(), nil))
	require.Zero(t, s.DBSize(t.Context()).Val())
}

// A listClock cannot be compared.
type listClock []time.Time

func (c listClock) Now() time.Time { return c[0] }

func TestLimitersOnOneClientShareOnlyUnderOneClock(t *testing.T) {
	t.Parallel()
	open := clients["valkey-go"](t, startRedis(t).addr, false)
	on := func(clock weir.Clock) *redislimit.Limiter {
		return open.must(t, redislimit.Config{Prefix: newPrefix(), Rules: []weir.Rule{hourly(0, 1)}, Clock: clock})
	}
	clock, list := new(weirtest.Clock), listClock{time.Now()}
	require.True(t, on(clock).Shares(on(clock)))
	require.False(t, on(clock).Shares(on(new(weirtest.Clock))))
	require.False(t, on(nil).Shares(on(clock)))
	require.False(t, on(list).Shares(on(list)))
}
