package policy_test

import (
	"context"
	"fmt"
	"net/http"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/internal/program"
	"github.com/weir/weir/policy"
	"github.com/weir/weir/weirtest"
)

const sealedLimits = `
limits:
  - {name: words, key: tenant, cost: n, rules: [5000/30d log, 3/1h concurrent]}
`

const patience, poll = 30 * time.Second, 20 * time.Millisecond

// A replica is a node with an Issuer.
type replica struct {
	*node
	issuer *policy.Issuer
}

func withIssuer(n *node, key string) replica {
	issuer, err := policy.NewIssuer(n.Policy, policy.IssuerConfig{Key: []byte(key)})
	require.NoError(n.t, err)
	n.t.Cleanup(func() { assert.NoError(n.t, issuer.Close()) })
	return replica{n, issuer}
}

const sharedKey = "0123456789abcdef"

// newReplicas returns two that give up on Redis soon, and a witness that waits for it.
func newReplicas(t *testing.T, server *program.Server) (a, b replica, witness *node) {
	a, b = withIssuer(newNode(t, server, 300*time.Millisecond, sealedLimits), sharedKey), withIssuer(newNode(t, server, 300*time.Millisecond, sealedLimits), sharedKey)
	a.awaitRedis()
	b.awaitRedis()
	return a, b, newNode(t, server, time.Minute, sealedLimits)
}

func as(tenant string, n int) policy.Attributes {
	return policy.Attributes{"tenant": tenant, "n": fmt.Sprint(n)}
}

func (r replica) awaitRedis() { r.awaitFallback(false) }

func (r replica) awaitFallback(want bool) {
	require.Eventually(r.t, func() bool {
		usage, err := r.Usage(r.t.Context(), as("nobody", 0))
		return err == nil && usage[0].Fallback == want && usage[1].Fallback == want
	}, patience, poll)
}

func (r replica) ticket(a policy.Attributes) string {
	answer, err := r.issuer.Take(r.t.Context(), a, http.Header{})
	require.NoError(r.t, err)
	require.True(r.t, answer.Allowed)
	return answer.Ticket
}

func (r replica) settle(ticket string, n int64) bool {
	first, err := r.issuer.Settle(r.t.Context(), ticket, map[string]int64{"n": n})
	require.NoError(r.t, err)
	return first
}

func (n *node) awaitUsed(tenant string, want ...int64) {
	n.t.Helper()
	require.EventuallyWithT(n.t, func(c *assert.CollectT) { assert.Equal(c, want, n.used(as(tenant, 0))) }, patience, poll)
}

func TestATicketNeedsItsKeyAndItsPrefix(t *testing.T) {
	server := startRedis(t)
	n := newNode(t, server, time.Minute, sealedLimits)
	_, err := policy.NewIssuer(n.Policy, policy.IssuerConfig{Key: []byte("short")})
	require.ErrorContains(t, err, "has 5 bytes")
	ticket := withIssuer(n, sharedKey).ticket(as("ann", 900))

	apart, err := policy.Open(decode(t, fmt.Sprintf("store: {redis: 'redis://%s', prefix: other}", server.Addr)+sealedLimits), policy.Options{Redis: redislimit.Connect})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, apart.Close()) })
	for _, r := range []replica{withIssuer(n, sharedKey+"x"), withIssuer(&node{Policy: apart, t: t}, sharedKey)} {
		_, err := r.issuer.Settle(t.Context(), ticket, nil)
		assert.ErrorIs(t, err, policy.ErrTicket)
	}
	assert.True(t, withIssuer(n, sharedKey).settle(ticket, 1))
}

func TestAnOutageSettlesNoTicketTwice(t *testing.T) {
	t.Parallel()
	server := startRedis(t)
	a, b, witness := newReplicas(t, server)
	// Each tenant has another request under way, whose units a second refund or release would take.
	for _, tenant := range []string{"settled", "open", "late"} {
		a.ticket(as(tenant, 1000))
	}
	settled, open := a.ticket(as("settled", 900)), a.ticket(as("open", 900))
	require.True(t, a.settle(settled, 130))

	require.NoError(t, server.Process.Signal(syscall.SIGSTOP))
	a.awaitFallback(true)
	late, elsewhere := a.ticket(as("late", 900)), a.ticket(as("elsewhere", 900))
	b.settle(settled, 2000)
	for _, ticket := range []string{open, late} {
		assert.True(t, a.settle(ticket, 1500))
		assert.False(t, a.settle(ticket, 1500))
		b.settle(ticket, 1500)
	}
	assert.True(t, b.settle(elsewhere, 130))
	_, err := b.issuer.Renew(t.Context(), elsewhere)
	assert.ErrorIs(t, err, policy.ErrSettled)
	for _, tenant := range []string{"open", "late"} {
		assert.Equal(t, []int64{2500, 1}, a.used(as(tenant, 0)), "the mirror of %q follows", tenant)
	}

	require.NoError(t, server.Process.Signal(syscall.SIGCONT))
	witness.awaitUsed("elsewhere", 130, 1) // only a could have released its place
	require.NoError(t, a.issuer.Close())
	require.NoError(t, b.issuer.Close())
	witness.awaitUsed("settled", 1130, 1)
	witness.awaitUsed("open", 2500, 1)
	witness.awaitUsed("late", 2500, 1)
}

func TestARefundWaitsForTheChargeThatAnotherReplicaHasYetToSend(t *testing.T) {
	t.Parallel()
	server := startRedis(t)
	a, b, witness := newReplicas(t, server)
	require.NoError(t, server.Process.Signal(syscall.SIGSTOP))
	for range 6 { // after which a leaves Redis alone for a second at a time
		a.used(as("nobody", 0))
	}
	ticket := a.ticket(as("ann", 900))
	require.NoError(t, server.Process.Signal(syscall.SIGCONT))
	assert.True(t, b.settle(ticket, 130))
	witness.awaitUsed("ann", 130, 1)
}

func TestCallersThatGiveUpDoNotHideAStall(t *testing.T) {
	t.Parallel()
	server := startRedis(t)
	a, _, _ := newReplicas(t, server)
	require.NoError(t, server.Process.Signal(syscall.SIGSTOP))
	defer func() { require.NoError(t, server.Process.Signal(syscall.SIGCONT)) }()
	require.Eventually(t, func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		defer cancel()
		answer, _ := a.issuer.Take(ctx, as("ann", 1), http.Header{})
		return answer.Allowed
	}, patience, poll)
	assert.Equal(t, []int64{1, 1}, a.used(as("ann", 0)), "those that gave up were not charged")
}

func TestALongOutageChargesOnlyWhatStillCounts(t *testing.T) {
	t.Parallel()
	server, clock := startRedis(t), weirtest.NewClock(time.Now().Truncate(time.Hour).Add(time.Minute))
	told := make(chan error, 1000)
	p, err := policy.Open(decode(t, fmt.Sprintf("store: {redis: 'redis://%s', timeout: 300ms}", server.Addr)+`
limits:
  - {name: words, key: tenant, cost: n, rules: [5000/min, 90000/1h fixed]}`),
		policy.Options{Redis: redislimit.Connect, Clock: clock, OnError: func(err error) { told <- err }})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, p.Close()) })
	r := withIssuer(&node{Policy: p, t: t}, sharedKey)
	r.awaitRedis()
	before := r.ticket(as("before", 10))

	require.NoError(t, server.Process.Signal(syscall.SIGSTOP))
	clock.Advance(10 * time.Minute)
	renewed, err := r.issuer.Renew(t.Context(), before)
	require.NoError(t, err)
	assert.Equal(t, 150*time.Second, renewed.RenewAfter, "it may have been settled, so it lasts no longer")
	r.settle(renewed.Ticket, 4000)
	r.settle(r.ticket(as("during", 10)), 4000)
	clock.Advance(30 * time.Minute)
	require.NoError(t, server.Process.Signal(syscall.SIGCONT))
	r.awaitRedis()

	require.NoError(t, r.issuer.Close())
	r.awaitUsed("during", 0, 4000)
	r.awaitUsed("before", 0, 10)
	var all []string
	for len(told) > 0 {
		all = append(all, (<-told).Error())
	}
	assert.Contains(t, fmt.Sprint(all), "a settlement was dropped")
}

func TestSettlementsThatWaitAreBoundedAndCounted(t *testing.T) {
	t.Parallel()
	server := startRedis(t)
	server.Stop()
	p, err := policy.Open(decode(t, fmt.Sprintf("store: {redis: 'redis://%s', fallback: allow}", server.Addr)+sealedLimits),
		policy.Options{Redis: redislimit.Connect, OnError: func(error) {}})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, p.Close()) })
	issuer, err := policy.NewIssuer(p, policy.IssuerConfig{Key: []byte(sharedKey)})
	require.NoError(t, err)
	r, long, held := replica{&node{Policy: p, t: t}, issuer}, as(fmt.Sprintf("%12000d", 1), 1), 0
	for ; err == nil; held++ {
		require.Less(t, held, 6000)
		_, err = issuer.Settle(t.Context(), r.ticket(long), nil)
	}
	assert.ErrorIs(t, err, fleet.ErrOutage)
	assert.ErrorContains(t, issuer.Close(), fmt.Sprintf("%d settlements could not be sent", held-1))
}
