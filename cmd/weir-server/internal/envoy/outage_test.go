//go:build unix

package envoy_test

import (
	"context"
	"syscall"
	"testing"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/cmd/weir-server/internal/envoy"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/policy"
)

// openFailing returns a rig on a store that is going to fail, with limits of 30 for k and bucket.
func openFailing(t *testing.T, store policy.Store) *rig {
	r := newRig(t, store)
	r.options.OnError = func(error) {}
	c := load(t, "{key: k, "+hourly(30)+"}", "{key: bucket, rule: 30/hour}", "{key: shut, "+hourly(0)+"}",
		"{key: trial, shadow_mode: true, "+hourly(30)+"}")
	var err error
	r.Service, err = envoy.Open(c, r.store, r.options)
	require.NoError(t, err)
	t.Cleanup(func() { _ = r.Close() }) // which reports what Redis has missed
	return r
}

func TestACallersDeadlineDoesNotHideAStalledRedis(t *testing.T) {
	t.Parallel()
	server, store := startRedis(t)
	store.Timeout = 0
	r := openFailing(t, store)
	require.NoError(t, server.Process.Signal(syscall.SIGSTOP))
	for range 8 {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		answer, err := r.ShouldRateLimit(ctx, callOf("k=a"))
		cancel()
		require.NoError(t, err)
		require.Equal(t, rls.RateLimitResponse_OK, answer.GetOverallCode())
	}
	require.True(t, r.snapshots()["shop.k fixed 3600s"].Outage.Active)
	require.NoError(t, server.Process.Signal(syscall.SIGCONT))
}

func TestWithoutRedisANodeHasItsShare(t *testing.T) {
	t.Parallel()
	server, store := startRedis(t)
	store.Nodes, store.Timeout = 3, time.Second
	r := openFailing(t, store)
	r.expect("over over", "k=owing cost=45", "bucket=owing cost=45")
	r.expect("15 15", "k=half cost=15", "bucket=half cost=15")
	server.Stop()
	for _, key := range []string{"k", "bucket"} {
		r.expect("5", key+"=half cost=0")
		r.expect("4", key+"=half")
		r.expect("over", key+"=owing cost=0")

		r.expect("10", key+"=new cost=0")
		r.expect("0", key+"=new cost=10")
		r.expect("0", key+"=new cost=0")
		r.expect("over", key+"=new")
		r.expect("over", key+"=new cost=1000")
		r.expect("over", key+"=new cost=0")
		r.expect("2", key+"=new cost=12 refund")
	}
	r.expect("0 0", "shut=a cost=0", "trial=a cost=11")
	r.expect("over", "shut=a")
	r.expect("2", "other=a limit=9/DAY")
	r.reload("{key: k, " + hourly(60) + "}")
	r.expect("11", "k=new")
}

func TestWithoutRedisAFallbackMayAllowOrDenyAll(t *testing.T) {
	t.Parallel()
	server, store := startRedis(t)
	server.Stop()
	store.Timeout, store.Fallback = time.Second, fleet.FallbackAllow
	r := openFailing(t, store)
	for range 2 {
		r.expect("0 30 30 0", "k=a cost=30", "k=b cost=0", "k=c refund", "shut=a cost=0")
	}
	store.Fallback = fleet.FallbackDeny
	r = openFailing(t, store)
	r.expect("over over 0 0 none", "k=a cost=1", "k=b cost=0", "k=c refund", "trial=a", "other=a")
}

func TestRedisLearnsOfTheDebtsAndRefundsThatItMissed(t *testing.T) {
	t.Parallel()
	server, store := startRedis(t)
	r := openFailing(t, store)
	r.expect("10 10", "k=refunded cost=20", "bucket=refunded cost=20")
	require.NoError(t, r.Close())

	store.Timeout = 0
	r = openFailing(t, store)
	require.NoError(t, server.Process.Signal(syscall.SIGSTOP))
	for range 5 { // so that nothing later is sent, and then runs late
		r.ask("k=other", "bucket=other")
	}
	for _, key := range []string{"k", "bucket"} {
		r.expect("over", key+"=owing cost=45")
		r.ask(key + "=refunded cost=5 refund")
	}
	require.NoError(t, server.Process.Signal(syscall.SIGCONT))
	require.NoError(t, r.Close())

	store.Timeout = time.Minute
	r = openFailing(t, store)
	r.expect("15 15", "k=refunded cost=0", "bucket=refunded cost=0")
	r.expect("5 5", "k=owing cost=20 refund", "bucket=owing cost=20 refund")
}
