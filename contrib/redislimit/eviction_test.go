package redislimit_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
)

func (s *server) evict(t *testing.T, policy string) {
	s.must(t, "CONFIG", "SET", "maxmemory", "1gb", "maxmemory-policy", policy)
}

func dailyQuota() redislimit.Config {
	return redislimit.Config{Prefix: newPrefix(), Rules: []weir.Rule{weir.FixedWindow(100, time.Minute), weir.FixedWindow(1000, 24*time.Hour)}}
}

func TestQuotaIsRefusedWhereItMayBeEvicted(t *testing.T) {
	t.Parallel()
	for name, launch := range map[string]func(*testing.T) []*server{
		"Redis":   func(t *testing.T) []*server { return []*server{startRedis(t)} },
		"Valkey":  func(t *testing.T) []*server { return []*server{start(t, "valkey-server")} },
		"Cluster": func(t *testing.T) []*server { return startCluster(t, 3, nil) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			nodes := launch(t)
			open, last := dialURL("redis://"+nodes[0].addr), nodes[len(nodes)-1]
			last.evict(t, "volatile-lru")
			_, err := open(dailyQuota())
			require.ErrorContains(t, err, "maxmemory-policy is volatile-lru")

			lazily, owner, changed := dailyQuota(), open.must(t, threePerMinute()), open.must(t, threePerMinute())
			lazily.LazyConnect = true
			take(t, changed, "a", 1)
			require.NoError(t, changed.SetRules(dailyQuota().Rules...))
			limiters := []*redislimit.Limiter{open.must(t, lazily), sibling(t, owner, "quota", dailyQuota().Rules...), changed}
			for _, connect := range clients {
				limiters = append(limiters, connect(t, nodes[0].addr, len(nodes) > 1).must(t, dailyQuota()))
			}
			for _, l := range limiters {
				_, err := l.TakeContext(t.Context(), "a", 1)
				require.ErrorContains(t, err, "set maxmemory-policy to noeviction, or set AllowEviction")
			}
			take(t, owner, "a", 1)

			last.evict(t, "noeviction")
			for _, l := range limiters {
				await(t, "calls pass again", func() bool { return charges(l) })
			}
		})
	}
}

func TestEvictionIsNoErrorOtherwise(t *testing.T) {
	t.Parallel()
	s := startRedis(t, "--maxmemory-policy", "allkeys-lru")
	open := dialURL("redis://" + s.addr)
	take(t, open.must(t, dailyQuota()), "there is no maxmemory", 1)

	s.evict(t, "allkeys-lru")
	running := redislimit.Config{Prefix: "running", Rules: []weir.Rule{weir.Concurrency(1, 24*time.Hour)}}
	take(t, open.must(t, running), "it is no quota", 1)

	accepting := dailyQuota()
	accepting.AllowEviction = true
	for _, open := range []opener{open, clients["go-redis"](t, s.addr, false), clients["valkey-go"](t, s.addr, false)} {
		l := open.must(t, accepting)
		take(t, l, "it is accepted", 1)
		take(t, sibling(t, l, "other", l.Rules()...), "and by a sibling", 1)
	}

	s.must(t, "ACL", "SETUSER", "default", "-info")
	take(t, open.must(t, dailyQuota()), "the setting cannot be read", 1)
}

func TestReplicasMayEvict(t *testing.T) {
	t.Parallel()
	primary := startCluster(t, 1, func(s *server) { s.must(t, "CONFIG", "SET", "repl-diskless-sync-delay", "0") })[0]
	replica, ctx := startRedis(t, "--cluster-enabled", "yes", "--cluster-announce-ip", "127.0.0.1"), t.Context()
	replica.evict(t, "allkeys-lru")
	replica.must(t, "CLUSTER", "MEET", "127.0.0.1", primary.port(), primary.bus)
	await(t, "the replica follows", func() bool { return replica.ClusterReplicate(ctx, primary.ClusterMyID(ctx).Val()).Err() == nil })
	await(t, "the replica is listed", func() bool {
		primary.must(t, "INCR", "written")
		return strings.Contains(fmt.Sprint(primary.Do(ctx, "CLUSTER", "SLOTS").Val()), replica.ClusterMyID(ctx).Val())
	})
	for _, connect := range clients {
		take(t, connect(t, primary.addr, true).must(t, dailyQuota()), "a", 1)
	}
}

func TestLaterChangeOfPolicyIsNoticed(t *testing.T) {
	t.Parallel()
	s := startRedis(t)
	l := dialURL("redis://"+s.addr).must(t, dailyQuota())
	take(t, l, "a", 1)
	s.evict(t, "allkeys-lfu")
	require.Equal(t, 1, s.stat(t, "cmdstat_info:calls="), "calls do not ask")
	redislimit.OutdateEviction(l)
	await(t, "calls fail", func() bool {
		_, err := l.PeekContext(t.Context(), "a", 1)
		return err != nil
	})
}
