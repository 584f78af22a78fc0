package redislimit_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unicode"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/internal/replay"
	"github.com/weir/weir/weirtest"
)

var errLost = errors.New("lost on the way")

// A loss is what a lossyLink does with one script call.
type loss string

const (
	losesRequest loss = "request lost"
	losesReply   loss = "reply lost"
	holdsRequest loss = "request held up"
)

var losses = []loss{losesRequest, losesReply, holdsRequest}

// A lossyLink fails one chosen call of a go-redis client, and then every call until it is mended.
// A relay could not choose the call so exactly.
type lossyLink struct {
	next    atomic.Pointer[loss]
	down    atomic.Bool
	held    atomic.Pointer[func()] // sends the request that was held up
	deadKey atomic.Pointer[string] // a stored name on which every call fails
}

func (*lossyLink) DialHook(next redis.DialHook) redis.DialHook { return next }

func (*lossyLink) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func (l *lossyLink) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		if dead := l.deadKey.Load(); l.down.Load() || dead != nil && strings.Contains(cmd.String(), *dead) {
			return errLost
		}
		how := l.next.Swap(nil)
		if how == nil {
			return next(ctx, cmd)
		}
		l.down.Store(true)
		send := func() { _ = next(context.Background(), cmd) }
		switch *how {
		case losesReply:
			send()
		case holdsRequest:
			l.held.Store(&send)
		}
		return errLost
	}
}

// A lossyNode is a limiter behind a lossyLink, and another on the same keys that nothing fails.
type lossyNode struct {
	*redislimit.Limiter
	*lossyLink
	t      *testing.T
	server *server
	client *redis.Client
	other  *redislimit.Limiter
	clock  *weirtest.Clock
	prefix string
}

func newLossyNode(t *testing.T, s *server, texts ...string) *lossyNode {
	n := &lossyNode{lossyLink: new(lossyLink), t: t, server: s, clock: new(weirtest.Clock), prefix: newPrefix()}
	n.clock.Set(time.Date(2030, 1, 1, 23, 0, 0, 0, time.UTC))
	client := redis.NewClient(&redis.Options{Addr: s.addr})
	t.Cleanup(func() { _ = client.Close() })
	client.AddHook(n.lossyLink)
	n.client = client
	c := redislimit.Config{Prefix: n.prefix, Rules: rules(t, texts...), Clock: n.clock, DisableMigration: true}
	n.Limiter = opener(func(c redislimit.Config) (*redislimit.Limiter, error) { return redislimit.NewGoRedis(client, c) }).must(t, c)
	n.other = clients["valkey-go"](t, s.addr, false).must(t, c)
	take(t, n, "connects", 0)
	return n
}

func (n *lossyNode) lose(how loss) { n.next.Store(&how) }

// mend lets the node send what it has kept for the key k, and then the request that was held up.
func (n *lossyNode) mend() {
	n.down.Store(false)
	await(n.t, "the node reaches the server", func() bool { // an attempt may have been under way
		d, err := n.PeekContext(n.t.Context(), "k", 0)
		return err == nil && d.Limit > 0
	})
	if send := n.held.Swap(nil); send != nil {
		(*send)()
	}
}

// used returns the units that each rule counts for the key k.
func (n *lossyNode) used() (used []int64) {
	usage, err := n.other.UsageContext(n.t.Context(), "k")
	require.NoError(n.t, err)
	for _, d := range usage {
		used = append(used, d.Limit-d.Remaining+d.Debt)
	}
	return used
}

func (n *lossyNode) guard(onError func(error)) *fleet.Guard {
	g, err := fleet.NewGuard(n.Limiter, fleet.GuardConfig{Failures: 1, Timeout: time.Minute, ProbeInterval: time.Hour, OnError: onError})
	require.NoError(n.t, err)
	n.t.Cleanup(func() { _ = g.Close() })
	return g
}

func eachLoss(t *testing.T, test func(t *testing.T, s *server, how loss)) {
	t.Parallel()
	s := startRedis(t)
	for _, how := range losses {
		t.Run(string(how), func(t *testing.T) { test(t, s, how) })
	}
}

func TestAFailedSettleIsMadeOnce(t *testing.T) {
	eachLoss(t, func(t *testing.T, s *server, how loss) {
		for _, delta := range []int64{30, -30} {
			n := newLossyNode(t, s, "100/day token", "100/day", "100/5h fixed", "100/6h sliding", "100/7h log")
			taken := take(t, n, "k", 40)
			take(t, n, "k", 20)
			n.lose(how)
			err := n.SettleContext(t.Context(), "k", taken, delta)
			require.ErrorIs(t, err, errLost)
			require.ErrorContains(t, err, "will be sent again")
			require.ErrorIs(t, n.SettleContext(t.Context(), "k", taken, 1), errLost)
			n.mend()
			assert.Equal(t, []int64{61 + delta, 61 + delta, 61 + delta, 61 + delta, 61 + delta}, n.used())
		}
	})
}

func TestAFailedBlockOrResetIsMadeOnce(t *testing.T) {
	eachLoss(t, func(t *testing.T, s *server, how loss) {
		n := newLossyNode(t, s, "100/month")
		take(t, n, "k", 40)
		n.lose(how)
		require.ErrorIs(t, n.ResetContext(t.Context(), "k"), errLost)
		n.clock.Advance(time.Second)
		require.ErrorIs(t, n.SettleContext(t.Context(), "k", weir.Decision{Allowed: true}, 3), errLost)
		n.mend()
		assert.Equal(t, []int64{3}, n.used())

		n.lose(how)
		require.ErrorIs(t, n.BlockContext(t.Context(), "k", time.Hour), errLost)
		n.clock.Advance(time.Minute)
		n.mend()
		assert.Equal(t, 59*time.Minute, take(t, n.other, "k", 1).RetryAfter)
	})
}

func TestAFailedCancelIsMadeOnce(t *testing.T) {
	eachLoss(t, func(t *testing.T, s *server, how loss) {
		n := newLossyNode(t, s, "1/hour burst 10")
		take(t, n, "k", 8)
		r, err := n.ReserveContext(t.Context(), "k", 5, weir.Never)
		require.NoError(t, err)
		n.lose(how)
		require.ErrorIs(t, r.CancelContext(t.Context()), errLost)
		n.mend()
		assert.Equal(t, []int64{8}, n.used())
	})
}

func TestNoPlaceIsLostToAFailedCall(t *testing.T) {
	eachLoss(t, func(t *testing.T, s *server, how loss) {
		n, ctx := newLossyNode(t, s, "20/1h concurrent"), t.Context()
		held := take(t, n, "k", 2)
		n.lose(how)
		_, err := n.TakeContext(ctx, "k", 3)
		require.ErrorIs(t, err, errLost)
		n.mend()
		assert.Equal(t, []int64{2}, n.used(), "after a take")

		n.clock.Advance(time.Hour)
		later := take(t, n.other, "k", 5)
		n.lose(how)
		renewal := weir.Call{Op: weir.OpRenew, Claim: weir.Claim{Backend: n.Limiter, Key: "k", N: 2}, Decision: held}
		require.ErrorIs(t, n.Do(ctx, []*weir.Call{&renewal}), errLost)
		n.mend()
		assert.Equal(t, []int64{7}, n.used(), "after a renewal")
		require.NoError(t, n.SettleContext(ctx, "k", renewal.Decision, -2))
		assert.Equal(t, []int64{5}, n.used(), "after its release")

		n.lose(how)
		require.ErrorIs(t, n.SettleContext(ctx, "k", later, -1), errLost)
		n.mend()
		assert.Equal(t, []int64{4}, n.used(), "after a release")
	})
}

func TestWhatIsKeptIsSentWithoutAnotherCall(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	for _, closes := range []bool{false, true} {
		n := newLossyNode(t, s, "100/day")
		n.down.Store(true)
		for range 1000 { // far more than one field has ids for
			require.ErrorIs(t, n.SettleContext(t.Context(), "k", weir.Decision{Allowed: true}, 1), errLost)
		}
		if n.down.Store(false); closes {
			require.NoError(t, n.Close())
			require.Equal(t, []int64{1000}, n.used())
		}
		await(t, "all have arrived", func() bool { return n.used()[0] == 1000 })
	}
}

// idBytes returns how much the key k holds of ids.
func (n *lossyNode) idBytes() (size int) {
	for field, value := range n.server.HGetAll(n.t.Context(), redislimit.StoredName(n.prefix, "k")).Val() {
		if strings.HasPrefix(field, "i") {
			size += len(value)
		}
	}
	return size
}

func TestIDsAreBoundedAndExpire(t *testing.T) {
	t.Parallel()
	const callers, header, entry = 8, 7, 26
	n := newLossyNode(t, startRedis(t), "1000000/month")
	settle := func(l weir.Backend) {
		assert.NoError(t, l.SettleContext(t.Context(), "k", weir.Decision{Allowed: true}, 1))
	}
	var wg sync.WaitGroup
	for range callers {
		wg.Go(func() {
			for range 500 {
				settle(n)
			}
		})
	}
	wg.Wait()
	assert.LessOrEqual(t, n.idBytes(), callers*(header+entry), "one for each call at a time")
	assert.Positive(t, n.server.PTTL(t.Context(), redislimit.StoredName(n.prefix, "k")).Val())
	require.NoError(t, n.ResetContext(t.Context(), "k"))

	// A correction whose id has been crowded out may have been made, so it is not made again.
	n.lose(losesReply)
	var pending *replay.Pending
	require.ErrorAs(t, n.SettleContext(t.Context(), "k", weir.Decision{Allowed: true}, 1), &pending)
	for range 300 {
		l, err := redislimit.NewGoRedis(n.server.Client, redislimit.Config{Prefix: n.prefix, Rules: n.Rules(), Clock: n.clock, DisableMigration: true})
		require.NoError(t, err)
		settle(l)
	}
	assert.Equal(t, header+256*entry, n.idBytes())
	n.mend()
	assert.ErrorIs(t, pending.Await(t.Context()), replay.ErrTooLate)
	assert.Equal(t, []int64{301}, n.used())

	n.clock.Advance(25 * time.Hour)
	settle(n)
	assert.Equal(t, header+entry, n.idBytes())
}

func TestReplayChargesEachRuleWhatItStillCounts(t *testing.T) {
	t.Parallel()
	n := newLossyNode(t, startRedis(t), "1/2min burst 100", "900/day", "901/month", "902/10m fixed", "903/20m sliding", "904/16m log")
	g := n.guard(nil)
	n.down.Store(true)
	for range 85 { // from 23:00, and so until 00:25 on the next day
		require.True(t, take(t, g, "k", 1).Fallback)
		n.clock.Advance(time.Minute)
	}
	take(t, n.other, "k", 2)
	n.down.Store(false)
	require.NoError(t, g.Close())
	assert.Equal(t, []int64{2 + 43, 2 + 25, 2 + 85, 2 + 5, 2 + 5 + 15, 2 + 15}, n.used())
}

func TestWhatTheFallbackAdmittedCanBeSettledAfterTheReplay(t *testing.T) {
	t.Parallel()
	n := newLossyNode(t, startRedis(t), "1/day burst 100", "100/day", "100/1h log")
	g := n.guard(nil)
	n.down.Store(true)
	taken := take(t, g, "k", 50)
	n.clock.Advance(time.Minute)
	take(t, n.other, "k", 2)
	n.down.Store(false)
	require.NoError(t, g.Close())
	require.Equal(t, []int64{52, 52, 52}, n.used())
	require.NoError(t, n.SettleContext(t.Context(), "k", taken, -40))
	assert.Equal(t, []int64{12, 12, 12}, n.used())
}

func TestMirrorHasEveryRulesUsage(t *testing.T) {
	t.Parallel()
	n := newLossyNode(t, startRedis(t), "5/s", "100/month")
	g := n.guard(nil)
	require.NoError(t, n.other.SettleContext(t.Context(), "k", weir.Decision{Allowed: true}, 80))
	n.clock.Advance(time.Minute)
	taken := take(t, g, "k", 1)
	require.Zero(t, taken.RuleIndex)
	require.NoError(t, n.other.SettleContext(t.Context(), "k", weir.Decision{Allowed: true}, 10))
	require.NoError(t, g.SettleContext(t.Context(), "k", taken, 2))

	n.down.Store(true)
	passed := 0
	for range 50 {
		if n.clock.Advance(time.Second); take(t, g, "k", 1).Allowed {
			passed++
		}
	}
	assert.Equal(t, 100-80-1-10-2, passed)
}

// callByLetter takes or settles one unit, resets, blocks or lifts.
func callByLetter(ctx context.Context, b weir.Backend, key string, letter rune) error {
	switch letter {
	case 't':
		_, err := b.TakeContext(ctx, key, 1)
		return err
	case 's':
		return b.SettleContext(ctx, key, weir.Decision{Allowed: true}, 1)
	case 'r':
		return b.ResetContext(ctx, key)
	case 'b':
		return b.BlockContext(ctx, key, time.Hour)
	}
	return b.BlockContext(ctx, key, 0)
}

func TestEntriesAndResetsKeepTheirOrderInTime(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	// Each letter is one second's call: capitals by a node that is cut off, and the rest by another.
	for calls, want := range map[string]struct {
		used             int64
		blocked, dropped bool
	}{
		"TTrT": {used: 1}, "tTBr": {}, "rB": {blocked: true}, "ttRT": {used: 1}, "tRt": {used: 2, dropped: true},
		"Rb": {blocked: true, dropped: true}, "Bl": {}, "lB": {blocked: true}, "bL": {}, "bLb": {blocked: true}, "tSR": {},
	} {
		n, ctx := newLossyNode(t, s, "100/month"), t.Context()
		var dropped atomic.Bool
		g := n.guard(func(err error) { dropped.Store(dropped.Load() || errors.Is(err, fleet.ErrDropped)) })
		n.down.Store(true)
		for _, call := range calls {
			var node weir.Backend = g
			if unicode.IsLower(call) {
				node = n.other
			}
			n.clock.Advance(time.Second)
			require.NoError(t, callByLetter(ctx, node, "k", unicode.ToLower(call)))
		}
		n.clock.Advance(time.Second)
		n.down.Store(false)
		require.NoError(t, g.Close(), calls)
		got := fmt.Sprint(n.used()[0], take(t, n.other, "k", 0).Reason == weir.ReasonBlocked, dropped.Load())
		assert.Equal(t, fmt.Sprint(want.used, want.blocked, want.dropped), got, "%s: used, blocked and dropped", calls)
	}
}

func TestAGuardedTakeWhoseAnswerIsLateCountsOnce(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	l := s.dial(t, nil, rules(t, "100/1000h log")...)
	g, err := fleet.NewGuard(l, fleet.GuardConfig{})
	require.NoError(t, err)
	take(t, l, "k", 1)
	before := s.scriptCalls(t)
	require.NoError(t, s.Do(t.Context(), "CLIENT", "PAUSE", 60_000, "WRITE").Err())
	require.True(t, take(t, g, "k", 10).Fallback)
	require.NoError(t, s.ClientUnpause(t.Context()).Err())
	require.NoError(t, g.Close())
	await(t, "the take, its undoing and the replay have run", func() bool {
		return s.scriptCalls(t) >= before+3 && take(t, l, "k", 0).Remaining == 100-1-10
	})
}

// A real pause, since with a supplied clock a call has the time at which it was sent.
func TestCallsThatAreHeldUpKeepTheirOrder(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	for calls, want := range map[string]struct {
		used    int64
		blocked bool
	}{"rtb": {1, true}, "bl": {5, false}, "lb": {5, true}, "tr": {0, false}, "sr": {0, false}} {
		l, ctx := s.dial(t, nil, rules(t, "1000/1000h token")...), t.Context()
		g, err := fleet.NewGuard(l, fleet.GuardConfig{})
		require.NoError(t, err)
		take(t, l, calls, 5)
		require.NoError(t, s.Do(ctx, "CLIENT", "PAUSE", 60_000, "WRITE").Err())
		for _, call := range calls {
			require.NoError(t, callByLetter(ctx, g, calls, call))
		}
		require.NoError(t, s.ClientUnpause(ctx).Err())
		require.NoError(t, g.Close())
		_, _, dropped := g.Journal()
		d := take(t, l, calls, 0)
		assert.Equal(t, fmt.Sprint(want.used, want.blocked, 0), fmt.Sprint(d.Limit-d.Remaining, d.Reason == weir.ReasonBlocked, dropped),
			"%s: used, blocked and dropped", calls)
	}
}

func TestReplayOfABucketFollowsARefundOfAnEarlierCharge(t *testing.T) {
	t.Parallel()
	n := newLossyNode(t, startRedis(t), "1/s burst 100")
	g := n.guard(nil)
	taken := take(t, g, "k", 90)
	n.down.Store(true)
	take(t, g, "k", 1)
	require.NoError(t, g.SettleContext(t.Context(), "k", taken, -89))
	require.True(t, take(t, g, "k", 98).Allowed)
	for range 600 {
		n.clock.Advance(time.Second)
		require.True(t, take(t, g, "k", 1).Allowed)
	}
	n.down.Store(false)
	require.NoError(t, g.Close())
	assert.Equal(t, []int64{100}, n.used())
}

func TestPlacesFromBeforeAnEdgeOrAResetAreReleasedInAnOutage(t *testing.T) {
	t.Parallel()
	n, ctx := newLossyNode(t, startRedis(t), "20/1h concurrent"), t.Context()
	g := n.guard(nil)
	forgiven := take(t, g, "k", 1)
	n.clock.Advance(time.Second)
	require.NoError(t, g.ResetContext(ctx, "k"))
	held := take(t, g, "k", 20)
	n.clock.Advance(time.Hour)
	require.False(t, take(t, g, "k", 1).Allowed)

	n.down.Store(true)
	take(t, g, "other", 0)
	require.NoError(t, errors.Join(g.SettleContext(ctx, "k", forgiven, -1), g.SettleContext(ctx, "k", held, -20)))
	assert.EqualValues(t, 20, take(t, g, "k", 0).Remaining)
	n.down.Store(false)
	require.NoError(t, g.Close())
	assert.Equal(t, []int64{0}, n.used())
}

// losesCharges is a wrapper with only the methods of a Backend.
type losesCharges struct {
	weir.Backend
	node *lossyNode
}

func (l losesCharges) SettleContext(ctx context.Context, key string, d weir.Decision, delta int64) error {
	if delta > 0 {
		l.node.lose(losesReply)
	}
	return l.Backend.SettleContext(ctx, key, d, delta)
}

func TestARenewalThroughAPlainWrapperLeavesNoPlaceOut(t *testing.T) {
	t.Parallel()
	n := newLossyNode(t, startRedis(t), "20/1s concurrent")
	ticket, err := weir.Acquire(t.Context(), weir.Claim{Backend: losesCharges{n.Limiter, n}, Key: "k", N: 5})
	require.NoError(t, err)
	await(t, "a renewal has failed", n.down.Load)
	require.ErrorIs(t, ticket.Release(), errLost)
	n.mend()
	assert.Equal(t, []int64{0}, n.used())
}

func TestAKeyDoesNotWaitForAnotherServersCorrections(t *testing.T) {
	t.Parallel()
	n := newLossyNode(t, startRedis(t), "1000/month")
	l, err := redislimit.NewGoRedis(n.client, redislimit.Config{Prefix: n.prefix, Rules: n.Rules(), DisableBatching: true, DisableMigration: true})
	require.NoError(t, err)
	defer l.Close()
	g, err := fleet.NewGuard(l, fleet.GuardConfig{Timeout: time.Minute})
	require.NoError(t, err)
	defer g.Close()
	ticket, err := weir.Acquire(t.Context(), weir.Claim{Backend: g, Key: "global", N: 5}, weir.Claim{Backend: g, Key: "tenant", N: 5})
	require.NoError(t, err)
	name := redislimit.StoredName(n.prefix, "tenant")
	n.deadKey.Store(&name)
	defer n.deadKey.Store(nil)
	require.NoError(t, ticket.Cancel())
	keys, _, _ := g.Journal()
	assert.EqualValues(t, 1, keys)
	d := take(t, g, "global", 0)
	assert.False(t, d.Fallback)
	assert.EqualValues(t, 1000, d.Remaining)
}

func TestALateSettleChangesOnlyWhatStillCounts(t *testing.T) {
	t.Parallel()
	n, ctx := newLossyNode(t, startRedis(t), "1/s burst 100", "100/1h fixed"), t.Context()
	taken := take(t, n, "k", 10)
	n.down.Store(true)
	require.ErrorIs(t, n.SettleContext(ctx, "k", taken, 50), errLost)
	n.clock.Advance(20 * time.Second)
	n.mend()
	assert.Equal(t, []int64{30, 60}, n.used())

	n.down.Store(true)
	require.ErrorIs(t, n.SettleContext(ctx, "k", taken, -10), errLost)
	require.NoError(t, n.other.ResetContext(ctx, "k"))
	take(t, n.other, "k", 40)
	n.mend()
	assert.Equal(t, []int64{40, 40}, n.used(), "its charge has been forgiven")
}

// A caller that is held up, as by the collector, can reach the limiter after its timeout.
func TestACorrectionIsKeptIfItsTimeHasRunOutButNotIfItIsCancelled(t *testing.T) {
	t.Parallel()
	n := newLossyNode(t, startRedis(t), "100/day")
	late, cancel := context.WithTimeout(t.Context(), 0)
	defer cancel()
	require.ErrorIs(t, n.SettleContext(late, "k", weir.Decision{Allowed: true}, 1), context.DeadlineExceeded)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, n.SettleContext(cancelled, "k", weir.Decision{Allowed: true}, 10), context.Canceled)
	n.mend()
	assert.Equal(t, []int64{1}, n.used())
}
