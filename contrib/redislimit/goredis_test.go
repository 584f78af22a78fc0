package redislimit_test

import (
	"context"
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
