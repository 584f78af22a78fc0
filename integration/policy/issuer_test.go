package policy_test

import (
	"context"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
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
	a, b = withIssuer(newNode(t, server, time.Second, sealedLimits), sharedKey), withIssuer(newNode(t, server, time.Second, sealedLimits), sharedKey)
	a.awaitRedis()
	b.awaitRedis()
	return a, b, newNode(t, server, time.Minute, sealedLimits)
}

func as(tenant string, n int) policy.Attributes {
	return policy.Attributes{"tenant": tenant, "n": fmt.Sprint(n)}
}

func (r replica) awaitRedis() {
	require.Eventually(r.t, func() bool {
		usage, err := r.Usage(r.t.Context(), as("nobody", 0))
		return err == nil && !usage[0].Fallback && !usage[1].Fallback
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

func (r replica) renew(ticket string) string {
	answer, err := r.issuer.Renew(r.t.Context(), ticket)
	require.NoError(r.t, err)
	return answer.Ticket
}

func (n *node) awaitUsed(tenant string, want ...int64) {
	n.t.Helper()
	require.EventuallyWithT(n.t, func(c *assert.CollectT) { assert.Equal(c, want, n.used(as(tenant, 0))) }, patience, poll)
}

func TestATicketNeedsItsKeyAndItsPrefix(t *testing.T) {
	server := program.Redis(t)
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
	server := program.Redis(t)
	a, b, witness := newReplicas(t, server)
	// Each tenant has another request under way, whose units a second refund or release would take.
	tenants := []string{"settled", "open", "late", "elsewhere"}
	for _, tenant := range tenants {
		a.ticket(as(tenant, 1000))
	}
	settled, open := a.ticket(as("settled", 900)), a.ticket(as("open", 900))
	require.True(t, a.settle(settled, 130))

	setUser(t, server, "default", "-@scripting") // unlike a pause, this leaves no take to run later
	late, elsewhere := a.ticket(as("late", 900)), a.ticket(as("elsewhere", 900))
	assert.False(t, a.settle(settled, 2000))
	b.settle(settled, 2000)
	for ticket, cost := range map[string]int64{open: 1500, late: 130} {
		b.settle(ticket, cost)
		assert.True(t, a.settle(ticket, cost))
		assert.False(t, a.settle(ticket, cost))
	}
	assert.True(t, b.settle(a.renew(elsewhere), 130))
	_, err := b.issuer.Renew(t.Context(), elsewhere)
	assert.ErrorIs(t, err, policy.ErrSettled)
	assert.Equal(t, []int64{2500, 1}, a.used(as("open", 0)), "the mirror follows")
	assert.Equal(t, []int64{1130, 1}, a.used(as("late", 0)), "likewise")

	setUser(t, server, "default", "+@all")
	witness.awaitUsed("elsewhere", 1130, 1)
	require.NoError(t, a.issuer.Close())
	require.NoError(t, b.issuer.Close())
	for i, want := range []int64{1130, 2500, 1130, 1130} {
		witness.awaitUsed(tenants[i], want, 1)
	}
}

func setUser(t *testing.T, server *program.Server, name string, rules ...string) {
	admin := redis.NewClient(&redis.Options{Addr: server.Addr})
	defer admin.Close()
	require.NoError(t, admin.ACLSetUser(t.Context(), name, rules...).Err())
}

// cutOff returns a replica that cannot reach the server until mend is called.
func cutOff(t *testing.T, server *program.Server) (_ replica, mend func()) {
	n := newNode(t, &program.Server{Addr: "late:secret@" + server.Addr}, time.Minute, sealedLimits)
	return withIssuer(n, sharedKey), func() { setUser(t, server, "late", "on", ">secret", "~*", "+@all") }
}

func TestOthersWaitForAReplicaThatIsCutOff(t *testing.T) {
	t.Parallel()
	server := program.Redis(t)
	a, mend := cutOff(t, server)
	b := withIssuer(newNode(t, server, time.Minute, sealedLimits), sharedKey)
	twice, once, renewed := a.ticket(as("twice", 900)), a.ticket(as("once", 900)), a.ticket(as("renewed", 900))
	assert.True(t, a.settle(twice, 1000))
	b.settle(twice, 1000)
	assert.True(t, b.settle(once, 130))
	renewed = b.renew(renewed)
	for _, tenant := range []string{"twice", "once", "renewed"} {
		assert.Equal(t, []int64{0, 0}, b.used(as(tenant, 0)), tenant)
	}

	mend()
	b.awaitUsed("once", 130, 0)
	require.NoError(t, a.issuer.Close())
	assert.True(t, b.settle(b.renew(renewed), 130))
	require.NoError(t, b.issuer.Close())
	assert.Equal(t, []int64{1000, 0}, b.used(as("twice", 0)))
	assert.Equal(t, []int64{130, 0}, b.used(as("renewed", 0)))
}

// onClock returns a replica on a fake clock, and what it reports.
func onClock(t *testing.T, server *program.Server, clock *weirtest.Clock, limits string) (_ replica, told func() string) {
	var mu sync.Mutex
	var all string
	store := fmt.Sprintf("store: {redis: 'redis://%s', timeout: 1s}", server.Addr)
	p, err := policy.Open(decode(t, store+limits),
		policy.Options{Redis: redislimit.Connect, Clock: clock, OnError: func(err error) { mu.Lock(); defer mu.Unlock(); all += err.Error() }})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, p.Close()) })
	r := withIssuer(&node{Policy: p, t: t, store: store}, sharedKey)
	r.awaitRedis()
	return r, func() string { mu.Lock(); defer mu.Unlock(); return all }
}

func TestASettlementIsGivenUpIfItsReplicaNeverReturns(t *testing.T) {
	t.Parallel()
	server, clock := program.Redis(t), weirtest.NewClock(time.Now())
	a, mend := cutOff(t, server)
	defer func() { mend(); a.awaitRedis() }()
	b, told := onClock(t, server, clock, sealedLimits)
	b.ticket(as("ann", 1000))
	assert.True(t, b.settle(a.ticket(as("ann", 900)), 130))
	clock.Advance(16 * time.Minute)
	require.Eventually(t, func() bool { return strings.Contains(told(), "has not handed that over") }, patience, poll)
	assert.Equal(t, []int64{1000, 1}, b.used(as("ann", 0)))
}

func TestARenewalThatIsRepeatedElsewhereMovesOnePlace(t *testing.T) {
	t.Parallel()
	server, clock := program.Redis(t), weirtest.NewClock(time.Now().Truncate(time.Hour))
	limits := strings.Replace(sealedLimits, "1h concurrent", "1m concurrent", 1)
	a, _ := onClock(t, server, clock, limits)
	b, _ := onClock(t, server, clock, limits)
	ticket := a.ticket(as("ann", 1))
	for range 3 {
		clock.Advance(time.Minute)
		a.renew(ticket)
		b.renew(ticket)
		require.Equal(t, []int64{1, 1}, a.used(as("ann", 0)))
	}
	b.settle(ticket, 1)
	assert.Equal(t, []int64{1, 0}, a.used(as("ann", 0)))

	for i := range int64(50) {
		ticket, other := a.ticket(as("bob", 1)), a.ticket(as("bob", 1))
		clock.Advance(time.Minute)
		var renewing sync.WaitGroup
		renewing.Go(func() { _, _ = a.issuer.Renew(t.Context(), ticket) }) // it fails if it comes second
		b.settle(ticket, 1)
		renewing.Wait()
		require.Equal(t, []int64{2 * (i + 1), 1}, a.used(as("bob", 0)))
		b.settle(other, 1)
	}
}

func TestARedisThatIsOutOfMemoryIsAnOutage(t *testing.T) {
	t.Parallel()
	server := program.Redis(t)
	a, b, witness := newReplicas(t, server)
	admin := redis.NewClient(&redis.Options{Addr: server.Addr})
	defer admin.Close()
	require.NoError(t, admin.ConfigSet(t.Context(), "maxmemory", "1").Err())
	ticket, elsewhere := a.ticket(as("ann", 4000)), a.ticket(as("bob", 900))
	b.settle(elsewhere, 130)
	refusals := func() string {
		return regexp.MustCompile(`OOM:count=\d+`).FindString(admin.Info(t.Context(), "errorstats").Val())
	}
	for range 6 { // in which time a has tried Redis again
		before := refusals()
		require.Eventually(t, func() bool { return refusals() != before }, patience, poll)
	}
	a.settle(ticket, 10)
	a.settle(a.ticket(as("ann", 4000)), 10) // which passes only after the first one's refund

	require.NoError(t, admin.ConfigSet(t.Context(), "maxmemory", "0").Err())
	witness.awaitUsed("ann", 20, 0)
	witness.awaitUsed("bob", 130, 0)
}

func TestAHeldSettlementOutlastsItsLimitAndKeepsItsWindow(t *testing.T) {
	t.Parallel()
	const limits = "\nlimits: [{name: words, key: tenant, cost: n, rules: [5000/1m fixed, 90000/1h fixed]}]"
	server, clock := program.Redis(t), weirtest.NewClock(time.Now().Truncate(time.Hour))
	r, _ := onClock(t, server, clock, limits)
	ticket := r.ticket(as("ann", 10))
	setUser(t, server, "default", "-@scripting")
	r.settle(ticket, 900)
	require.NoError(t, r.reload("\nlimits: [{name: other, rules: 1/s}]"))
	require.NoError(t, r.reload(limits))
	for range 6 { // so the limit's guard is in an outage still when the ledger's is not
		r.used(as("nobody", 0))
	}
	clock.Advance(time.Minute)
	setUser(t, server, "default", "+@all")
	require.NoError(t, r.issuer.Close())
	r.awaitRedis()
	r.awaitUsed("ann", 0, 900)
}

func TestAnIssuerOnRedisRefusesAShareOfPlaces(t *testing.T) {
	const shared = "limits: [{name: a, share: tenant, rules: 9/1m concurrent}]"
	server := program.Redis(t)
	n := newNode(t, server, time.Minute, shared)
	_, err := policy.NewIssuer(n.Policy, policy.IssuerConfig{Key: []byte(sharedKey)})
	assert.ErrorContains(t, err, `limit "a": a share counts`)
	require.NoError(t, n.reload(sealedLimits))
	assert.ErrorContains(t, withIssuer(n, sharedKey).reload(shared), `limit "a": a share counts`)
}

func TestCallersThatGiveUpDoNotHideAStall(t *testing.T) {
	t.Parallel()
	server := program.Redis(t)
	a, _, _ := newReplicas(t, server)
	require.NoError(t, server.Process.Signal(syscall.SIGSTOP))
	defer func() { require.NoError(t, server.Process.Signal(syscall.SIGCONT)) }()
	require.Eventually(t, func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		defer cancel()
		answer, _ := a.issuer.Take(ctx, as("ann", 1), http.Header{})
		return answer.Allowed
	}, patience, poll)
	for _, m := range a.Monitors() {
		assert.Zero(t, m.Snapshot().Errors, "no call has ended with its caller")
	}
	assert.Equal(t, []int64{1, 1}, a.used(as("ann", 0)), "those that gave up were not charged")
}

func TestALongOutageChargesOnlyWhatStillCounts(t *testing.T) {
	t.Parallel()
	server, clock := program.Redis(t), weirtest.NewClock(time.Now().Truncate(time.Hour).Add(time.Minute))
	r, told := onClock(t, server, clock, "\nlimits: [{name: words, key: tenant, cost: n, rules: [5000/min, 90000/1h fixed]}]")
	before := r.ticket(as("before", 10))
	clock.Advance(9 * time.Minute)
	recent := r.ticket(as("recent", 10))

	require.NoError(t, server.Process.Signal(syscall.SIGSTOP))
	clock.Advance(time.Minute)
	renewed, err := r.issuer.Renew(t.Context(), before)
	require.NoError(t, err)
	assert.Equal(t, 150*time.Second, renewed.RenewAfter, "it may have been settled, so it lasts no longer")
	r.settle(renewed.Ticket, 4000)
	r.settle(recent, 4000)
	clock.Advance(14*time.Minute + 30*time.Second) // which is just past its expiry
	require.NoError(t, server.Process.Signal(syscall.SIGCONT))
	r.awaitRedis()

	require.NoError(t, r.issuer.Close())
	r.awaitUsed("recent", 0, 4000)
	r.awaitUsed("before", 0, 10)
	assert.Contains(t, told(), "may have forgotten")
}

func TestSettlementsThatWaitAreBoundedAndCounted(t *testing.T) {
	t.Parallel()
	server := program.Redis(t)
	server.Stop()
	p, err := policy.Open(decode(t, fmt.Sprintf("store: {redis: 'redis://%s', fallback: allow}", server.Addr)+sealedLimits),
		policy.Options{Redis: redislimit.Connect, OnError: func(error) {}})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, p.Close()) })
	issuer, err := policy.NewIssuer(p, policy.IssuerConfig{Key: []byte(sharedKey)})
	require.NoError(t, err)
	other, long, held := withIssuer(&node{Policy: p, t: t}, sharedKey), as(fmt.Sprintf("%12000d", 1), 1), 0
	for ; err == nil; held++ {
		require.Less(t, held, 6000)
		_, err = issuer.Settle(t.Context(), other.ticket(long), nil)
	}
	assert.ErrorIs(t, err, fleet.ErrOutage)
	assert.ErrorContains(t, issuer.Close(), fmt.Sprintf("%d settlements could not be sent", held-1))
}
