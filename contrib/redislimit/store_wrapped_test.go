package redislimit_test

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/internal/stacks"
	"github.com/weir/weir/monitor"
)

// wrappedClaims returns gatewayClaims on one client, each behind a monitor and a guard.
func wrappedClaims(t *testing.T, s *server) []weir.Claim { return probedClaims(t, s, time.Hour) }

// probedClaims is wrappedClaims with a ProbeInterval.
func probedClaims(t *testing.T, s *server, interval time.Duration) []weir.Claim {
	dialed := s.dial(t, nil, hourly(0, 1))
	take(t, dialed, "loads the script", 1)
	return gatewayClaims(func(prefix string, rule weir.Rule) weir.Backend {
		g, err := fleet.NewGuard(sibling(t, dialed, prefix, rule), fleet.GuardConfig{Timeout: time.Minute, Failures: 1, ProbeInterval: interval})
		require.NoError(t, err)
		t.Cleanup(func() { _ = g.Close() })
		m, err := monitor.New(g, monitor.Config{})
		require.NoError(t, err)
		return m
	})
}

// spendAndSettle makes two calls that pass and one that the last claim denies, and settles the second.
func spendAndSettle(t *testing.T, claims []weir.Claim, fallback bool) {
	each := make([]weir.Decision, len(claims))
	for range 2 {
		d, err := weir.TakeEach(t.Context(), each, claims...)
		require.NoError(t, err)
		require.True(t, d.Allowed)
		require.Equal(t, fallback, d.Fallback)
	}
	d, err := weir.TakeAll(t.Context(), claims...)
	require.NoError(t, err)
	require.Equal(t, weir.ReasonLimited, d.Reason)
	require.EqualValues(t, 2, d.Claim)
	claims[0].N, claims[1].N, claims[2].N = 0, -1, -15
	require.NoError(t, weir.SettleEach(t.Context(), each, claims...))
}

func snapshotOf(c weir.Claim) monitor.Snapshot { return c.Backend.(*monitor.Monitor).Snapshot() }

func TestWrappedClaimsTakeOneCall(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	claims := wrappedClaims(t, s)
	before := s.scriptCalls(t)
	spendAndSettle(t, claims, false)
	assert.Equal(t, before+4, s.scriptCalls(t))
	for i, want := range [][]int64{{2, 0, 0}, {2, 0, 1}, {2, 1, 1}} {
		got := snapshotOf(claims[i])
		assert.Equal(t, want, []int64{got.Rules[0].Allowed, got.Rules[0].Denied.Total(), got.Refunds}, "claim %d", i)
	}
	assert.Equal(t, []int64{8, 9, 35}, remaining(t, claims))
}

func TestWrappedClaimsFallBackTogether(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	claims := wrappedClaims(t, s)
	_ = s.ShutdownNoSave(t.Context()).Err() // the server does not answer
	spendAndSettle(t, claims, true)
	for i, c := range claims {
		active, outages, _ := c.Backend.(*monitor.Monitor).Unwrap().(*fleet.Guard).Outage()
		assert.True(t, active && outages == 1, "claim %d", i)
	}
	assert.Equal(t, []int64{8, 9, 35}, remaining(t, claims))
}

func TestAShadowedClaimDeniesNoOther(t *testing.T) {
	t.Parallel()
	claims := wrappedClaims(t, startRedis(t))
	claims[2].Backend.(*monitor.Monitor).SetShadow(true)
	each := make([]weir.Decision, len(claims))
	for range 3 {
		d, err := weir.TakeEach(t.Context(), each, claims...)
		require.NoError(t, err)
		require.True(t, d.Allowed)
	}
	assert.EqualValues(t, 1, snapshotOf(claims[2]).Rules[0].Shadowed.Total())
	claims[0].N, claims[1].N, claims[2].N = 0, -1, -40
	require.NoError(t, weir.SettleEach(t.Context(), each, claims...))
	assert.Equal(t, []int64{7, 8, 20}, remaining(t, claims))
	assert.Zero(t, snapshotOf(claims[2]).Refunds, "the shadowed claim had no charge to give back")
}

func TestAGuardInAnOutageKeepsNoOtherClaimFromBeingSettled(t *testing.T) {
	t.Parallel()
	claims := wrappedClaims(t, startRedis(t))
	each := make([]weir.Decision, len(claims))
	_, err := weir.TakeEach(t.Context(), each, claims...)
	require.NoError(t, err)
	first := claims[0].Backend.(*monitor.Monitor).Unwrap().(*fleet.Guard)
	require.NoError(t, first.Unwrap().(*redislimit.Limiter).Close())
	require.True(t, take(t, first, "k", 1).Fallback)

	claims[0].N, claims[1].N, claims[2].N = 0, -1, -15
	require.NoError(t, weir.SettleEach(t.Context(), each, claims...))
	assert.Equal(t, []int64{10, 75}, remaining(t, claims[1:]))
}

func TestAJointReleaseInAnOutageIsSentAfterIt(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	claims := probedClaims(t, s, 10*time.Millisecond)
	each := make([]weir.Decision, len(claims))
	_, err := weir.TakeEach(t.Context(), each, claims...)
	require.NoError(t, err)
	require.NoError(t, s.Do(t.Context(), "ACL", "SETUSER", "default", "-evalsha", "-eval").Err())
	d, err := weir.TakeAll(t.Context(), claims...)
	require.NoError(t, err)
	require.True(t, d.Fallback)

	claims[0].N, claims[1].N, claims[2].N = 0, -1, 0
	require.NoError(t, weir.SettleEach(t.Context(), each, claims...))
	require.NoError(t, s.Do(t.Context(), "ACL", "SETUSER", "default", "+evalsha", "+eval").Err())
	guard := claims[1].Backend.(*monitor.Monitor).Unwrap().(*fleet.Guard)
	await(t, "the journal is sent", func() bool {
		keys, _, _ := guard.Journal()
		return keys == 0
	})
	assert.EqualValues(t, 10-1, take(t, guard.Unwrap(), claims[1].Key, 0).Remaining, "only the fallback's unit is out")
}

func monitored(t *testing.T, b weir.Backend) weir.Backend {
	return stacks.Stack{stacks.Monitor}.Wrap(t, b, fleet.LeaseConfig{})
}

func TestClaimsThatAreWrappedDifferentlyTakeOneCall(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	dialed := s.dial(t, nil, hourly(0, 1))
	take(t, dialed, "loads the script", 1)
	for _, wrapping := range [][]stacks.Stack{
		{{stacks.Guard}, nil, nil},
		{nil, {stacks.Guard}, {stacks.Guard}},
		{{stacks.Monitor, stacks.Guard}, {stacks.Monitor}, {stacks.Monitor}},
		{nil, {stacks.Monitor}, {stacks.Guard, stacks.Monitor}},
	} {
		claims := gatewayClaims(func(_ string, rule weir.Rule) weir.Backend { return sibling(t, dialed, newPrefix(), rule) })
		for i, stack := range wrapping {
			claims[i].Backend = stack.Wrap(t, claims[i].Backend, fleet.LeaseConfig{})
		}
		before := s.scriptCalls(t)
		spendAndSettle(t, claims, false)
		assert.Equal(t, before+4, s.scriptCalls(t), wrapping)
		assert.Equal(t, []int64{8, 9, 35}, remaining(t, claims), wrapping)
	}
}

func TestDeniedCallsBehindMonitorsLeaveNoTrace(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	users := s.dial(t, nil, weir.TokenBucket(1, time.Hour, 1))
	first, spent := monitored(t, users), monitored(t, sibling(t, users, "spent", users.Rules()...))
	take(t, spent, "k", 1)
	var wg sync.WaitGroup
	for i := range 50 {
		key := fmt.Sprint(i)
		wg.Go(func() {
			d, err := weir.TakeAll(t.Context(), weir.Claim{Backend: first, Key: key, N: 1}, weir.Claim{Backend: spent, Key: "k", N: 1})
			assert.NoError(t, err)
			assert.False(t, d.Allowed)
		})
		wg.Go(func() {
			for range 10 {
				d, err := users.PeekContext(t.Context(), key, 1)
				assert.NoError(t, err)
				assert.True(t, d.Allowed)
			}
		})
	}
	wg.Wait()
	assert.EqualValues(t, 1, s.DBSize(t.Context()).Val())
}

func TestAMonitorCountsOnlyTheCallsThatPassed(t *testing.T) {
	t.Parallel()
	wide := startRedis(t).dial(t, nil, weir.TokenBucket(1, time.Hour, 1000))
	narrow := sibling(t, wide, "narrow", weir.TokenBucket(1, time.Hour, 5))
	claims := []weir.Claim{{Backend: monitored(t, wide), Key: "k", N: 1}, {Backend: monitored(t, narrow), Key: "k", N: 1}}
	for range 100 {
		_, err := weir.TakeAll(t.Context(), claims...)
		require.NoError(t, err)
	}
	for i, denied := range []int64{0, 95} {
		got := snapshotOf(claims[i])
		assert.Equal(t, []int64{5, denied, 0}, []int64{got.Rules[0].Allowed, got.Rules[0].Denied.Total(), got.Refunds}, "claim %d", i)
	}
}

func TestAPeekThroughWrappersFindsAnUnusedKeyUnused(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	stack := stacks.Stack{stacks.Guard, stacks.Leases}.Wrap(t, s.dial(t, nil, weir.TokenBucket(1, 3*time.Hour, 1000)), fleet.LeaseConfig{})
	d, err := stack.(weir.Peeker).PeekContext(t.Context(), "k", 1)
	require.NoError(t, err)
	assert.True(t, d.Allowed)
	assert.Zero(t, d.ResetAfter)
	assert.EqualValues(t, 1000, d.Remaining)
	assert.Zero(t, s.DBSize(t.Context()).Val())
}
