package policy_test

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/internal/program"
	"github.com/weir/weir/internal/reloads"
	"github.com/weir/weir/policy"
)

// A node is one process's policy on a server.
type node struct {
	*policy.Policy
	t     *testing.T
	store string
}

func newNode(t *testing.T, server *program.Server, timeout time.Duration, limits string) *node {
	n := &node{t: t, store: fmt.Sprintf("store: {redis: 'redis://%s', timeout: %v}\n", server.Addr, timeout)}
	var err error
	n.Policy, err = policy.Open(decode(t, n.store+limits), policy.Options{Redis: redislimit.Connect, OnError: func(error) {}})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, n.Close()) })
	return n
}

func (n *node) reload(limits string) error { return n.Reload(decode(n.t, n.store+limits)) }

func (n *node) acquire(a policy.Attributes) *policy.Ticket {
	ticket, err := n.Acquire(n.t.Context(), a)
	require.NoError(n.t, err)
	return ticket
}

func (n *node) used(a policy.Attributes) (used []int64) {
	usage, err := n.Usage(n.t.Context(), a)
	assert.NoError(n.t, err)
	for _, u := range usage {
		used = append(used, u.Used)
	}
	return used
}

func TestAThousandReloadsOnRedisLoseNothing(t *testing.T) {
	store := policy.Store{Redis: "redis://" + program.Redis(t).Addr, Timeout: time.Minute}
	reloads.Run(t, store, policy.Options{Redis: redislimit.Connect}, 1000)
}

const tenantLimits = `
limits:
  - name: api
    key: [tenant]
    cost: n
    ban: 1h
    rules: [10/30d log, 5/1m concurrent]
    plans: {pro: [100/30d log], open: [unlimited/30d log], suspended: [0/30d log]}
    overrides: [{key: [acme], rules: [200/30d log]}]
`

func TestNodesShareUsageBansAndResets(t *testing.T) {
	server := program.Redis(t)
	a, b := newNode(t, server, time.Minute, tenantLimits), newNode(t, server, time.Minute, tenantLimits)
	as := func(plan, n string) policy.Attributes {
		return policy.Attributes{"tenant": "acme", "plan": plan, "n": n}
	}
	ticket := a.acquire(as("pro", "180"))
	assert.Equal(t, []int64{180, 1}, b.used(as("", "")))
	require.NoError(t, ticket.Settle("n", 150))
	require.NoError(t, ticket.Release())
	assert.Equal(t, weir.ReasonImpossible, b.acquire(as("suspended", "0")).Reason)
	assert.True(t, b.acquire(as("pro", "50")).Allowed)
	assert.Equal(t, weir.ReasonLimited, a.acquire(as("pro", "1")).Reason)
	assert.Equal(t, weir.ReasonBlocked, b.acquire(as("open", "1")).Reason)
	require.NoError(t, a.Reset(t.Context(), as("", "")))
	assert.True(t, b.acquire(as("", "200")).Allowed)

	mega := policy.Attributes{"tenant": "mega", "plan": "open", "n": "5000"}
	assert.True(t, a.acquire(mega).Allowed)
	assert.Equal(t, []int64{5000, 1}, b.used(mega))
}

func TestARuleThatRedisCannotKeepChangesNothing(t *testing.T) {
	n := newNode(t, program.Redis(t), time.Minute, "limits: [{name: a, key: t, rules: 1/30d token}]")
	err := n.reload("limits: [{name: a, key: t, rules: 5/30d token, overrides: {key: x, rules: 1000000000/s burst 2000000000000000}}]")
	assert.ErrorContains(t, err, `limit "a": rules: redislimit:`)
	assert.True(t, n.acquire(policy.Attributes{"t": "x"}).Allowed)
	assert.False(t, n.acquire(policy.Attributes{"t": "x"}).Allowed)
}

func TestAChangeOfShapeKeepsUsageAndOpenTickets(t *testing.T) {
	n := newNode(t, program.Redis(t), time.Minute, tenantLimits)
	ann := policy.Attributes{"tenant": "ann", "plan": "pro", "n": "40"}
	ticket := n.acquire(ann)
	require.NoError(t, n.reload(strings.NewReplacer("30d log", "30d sliding", "1m concurrent", "2m concurrent").Replace(tenantLimits)))
	assert.Equal(t, []int64{40, 1}, n.used(ann))
	second := n.acquire(ann)
	require.NoError(t, second.Release())
	require.NoError(t, ticket.Settle("n", 45))
	require.NoError(t, ticket.Release())
	assert.Equal(t, []int64{85, 0}, n.used(ann))
}

func TestAReloadInAnOutageLosesNoCharge(t *testing.T) {
	server := program.Redis(t)
	n, witness := newNode(t, server, 50*time.Millisecond, tenantLimits), newNode(t, server, time.Minute, tenantLimits)
	ann := policy.Attributes{"tenant": "ann", "plan": "pro", "n": "7"}
	require.Equal(t, []int64{0, 0}, witness.used(ann))
	require.NoError(t, server.Process.Signal(syscall.SIGSTOP))
	for range 3 {
		ticket := n.acquire(ann)
		require.True(t, ticket.Allowed && ticket.Fallback)
		require.NoError(t, ticket.Release())
	}
	require.NoError(t, n.reload("limits: [{name: another, rules: 1/s}]"))
	require.NoError(t, server.Process.Signal(syscall.SIGCONT))
	assert.Eventually(t, func() bool { return witness.used(ann)[0] == 21 }, 30*time.Second, 10*time.Millisecond)
}

func TestARequestIsOneScriptCall(t *testing.T) {
	server := program.Redis(t)
	n := newNode(t, server, time.Minute, tenantLimits+"  - {name: upstream, share: tenant, cost: n, rules: 1000/s}")
	client := redis.NewClient(&redis.Options{Addr: server.Addr})
	defer client.Close()
	ann := policy.Attributes{"tenant": "ann", "plan": "pro", "n": "1"}
	require.Eventually(t, func() bool { // the first calls also look for keys to migrate
		require.NoError(t, client.ConfigResetStat(t.Context()).Err())
		ticket := n.acquire(ann)
		stats := client.Info(t.Context(), "commandstats").Val()
		require.NoError(t, ticket.Cancel())
		return len(ticket.Decisions()) == 3 && ticket.Allowed && strings.Count(stats, "cmdstat_eval") == 1 && strings.Contains(stats, "cmdstat_evalsha:calls=1,")
	}, 20*time.Second, 10*time.Millisecond)
}

// Both parts of a limit are in one key, where the record that is written second begins after the first.
func TestWhatAnOutageAdmitsCanBeGivenBackInBothPartsOfALimit(t *testing.T) {
	server := program.Redis(t)
	n := newNode(t, server, time.Minute, "limits: [{name: api, key: tenant, cost: n, rules: [5000/1500d, 1000/1000d token, 5/1h concurrent]}]")
	setUser(t, server, "default", "-@scripting")
	tickets := make([]*policy.Ticket, 30)
	for i := range tickets {
		tickets[i] = n.acquire(as(fmt.Sprint(i), 900))
		require.True(t, tickets[i].Fallback)
	}
	setUser(t, server, "default", "+@all")
	replica{node: n}.awaitRedis()
	for i, ticket := range tickets {
		n.awaitUsed(fmt.Sprint(i), 900, 900, 1)
		require.NoError(t, ticket.Cancel())
		used := n.used(as(fmt.Sprint(i), 0))
		assert.Equal(t, []int64{0, 0}, []int64{used[0], used[2]})
		assert.LessOrEqual(t, used[1], int64(1), "a journal rounds a bucket's level up")
	}
}
