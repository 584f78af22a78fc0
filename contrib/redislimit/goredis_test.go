package redislimit_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/contrib/redislimit"
)

func goRedisOpener(t *testing.T, client redis.UniversalClient) opener {
	t.Cleanup(func() { _ = client.Close() })
	return func(c redislimit.Config) (*redislimit.Limiter, error) { return redislimit.NewGoRedis(client, c) }
}

func TestNoCallFailsOnMaxActiveConns(t *testing.T) {
	t.Parallel()
	one, other, nodes := startRedis(t), startRedis(t), startCluster(t, 2, nil)
	single := func() redis.UniversalClient {
		return redis.NewClient(&redis.Options{Addr: one.addr, PoolSize: 20, MaxActiveConns: 4})
	}
	for name, client := range map[string]redis.UniversalClient{
		"batched":   single(),
		"unbatched": single(),
		"Cluster":   redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{nodes[0].addr}, PoolSize: 20, MaxActiveConns: 4}),
		"Ring":      redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": one.addr, "b": other.addr}, PoolSize: 20, MaxActiveConns: 4}),
	} {
		t.Run(name, func(t *testing.T) {
			c := threePerMinute()
			c.DisableBatching = name == "unbatched"
			l := goRedisOpener(t, client).must(t, c)
			for range 3 {
				takeTogether(t, l, 1000)
			}
		})
	}
}

func TestCallWaitsForAConnectionThatAnotherUserHolds(t *testing.T) {
	t.Parallel()
	client := redis.NewClient(&redis.Options{Addr: startRedis(t).addr, PoolSize: 20, MaxActiveConns: 1})
	l := onGoRedis(t, client)
	take(t, l, "a", 1)
	held := client.Conn()
	require.NoError(t, held.Ping(t.Context()).Err())

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	_, err := l.PeekContext(ctx, "a", 1)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	time.AfterFunc(20*time.Millisecond, func() { _ = held.Close() })
	require.EqualValues(t, 1, take(t, l, "a", 1).Remaining)
}

// A Ring moves the keys of a shard whose heartbeat finds no connection, which forgets their usage.
func TestCallsLeaveARingAConnectionForItsHeartbeat(t *testing.T) {
	t.Parallel()
	const callers, most = 20, 4
	p := startProxy(t, startRedis(t))
	ring := redis.NewRing(&redis.RingOptions{
		Addrs:    map[string]string{"a": p.addr},
		PoolSize: callers, MaxActiveConns: most,
		ReadTimeout: -1, HeartbeatFrequency: time.Millisecond,
	})
	l := goRedisOpener(t, ring).must(t, threePerMinute())
	take(t, l, "a", 1)

	var calls sync.WaitGroup
	defer calls.Wait()
	p.hold.Lock()
	defer p.hold.Unlock()
	calls.Go(func() { takeTogether(t, l, callers) })
	await(t, "the calls hold their connections", func() bool {
		stats := ring.PoolStats()
		return stats.TotalConns-stats.IdleConns >= most-1
	})
	before := ring.PoolStats().Hits
	await(t, "many heartbeats have got a connection", func() bool {
		require.Equal(t, 1, ring.Len(), "shards that are up")
		return ring.PoolStats().Hits > before+50
	})
}
