package redislimit

import (
	"context"
	"reflect"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
)

// NewGoRedis returns a Limiter on a go-redis client, which Close leaves open.
// Whatever the client's options, a command that may have run is not sent again,
// and calls return when their context ends.
//
// A call that finds the client at its MaxActiveConns waits up to 10 seconds for a connection.
// On a Ring the limiter leaves one of them to the heartbeat, so allow at least two. If others
// use the Ring too, set PoolSize instead: go-redis takes a shard with no free connection for dead.
//
// It needs go-redis 9.22 or later. For Sentinel, use NewFailoverClient. After a primary is
// demoted the client resumes within 5 s, unless that server has replica-serve-stale-data
// off. If connections go silent, each one in the pool fails one call, after ReadTimeout. On
// a Cluster, set ClusterStateReloadInterval, ReadTimeout and DialTimeout to 1 s, and
// DialerRetries to 1. A silent primary is then replaced in 3 s, where it could take a
// minute.
func NewGoRedis(client redis.UniversalClient, c Config) (*Limiter, error) {
	if client == nil {
		return nil, errNoClient
	}
	if err := c.Validate(); err != nil {
		return nil, err
	}
	var pool *connPool
	ctx, stop := context.WithCancel(context.Background())
	room := waitingRoom{freed: make(chan struct{}), closed: ctx.Done(), gate: newRingGate(client)}
	one, single := client.(*redis.Client)
	if single {
		pool = &connPool{client: one, ctx: ctx}
	}
	_, cluster := client.(*redis.ClusterClient)
	conn := conn{
		sharded: !single,
		ring:    !single && !cluster,
		close:   stop,
		closed:  ctx.Done(),
		pool:    pool,
		client:  addressOf(reflect.ValueOf(client)),
		eval: func(ctx context.Context, command, body string, keys []string, rules, calls string) (string, error) {
			reply, err := evalGoRedis(ctx, client, room, command, body, keys, rules, calls)
			if single && isReadOnly(err) {
				// go-redis closes a connection that answers READONLY, but the rest of
				// its pool leads to the same server. Use those up, and try a new one.
				for left := client.PoolStats().IdleConns + 1; left > 0 && isReadOnly(err); left-- {
					reply, err = evalGoRedis(ctx, client, room, command, body, keys, rules, calls)
				}
			}
			return reply, err
		},
		eachPrimary: goRedisPrimaries(client, room),
	}
	conn.watchEviction(c)
	return newLimiter(conn, c), nil
}

// A connPool keeps calls from waiting for a go-redis client to open a connection. That
// takes from two to five round trips, which to a distant server is a Guard's whole
// timeout. It does not see the client's other users, so a call may still have to wait.
type connPool struct {
	client  *redis.Client
	ctx     context.Context // of the pings; Close ends it
	opening atomic.Int32    // pings under way, each of which found no idle connection
}

// hasRoom reports whether a command should be sent while busy others are in flight. If it
// would need a new connection, hasRoom starts to open up to wanted of them instead.
//
// settled means that each busy command has had time to take a connection, so an idle one
// is spare. The totals may not show that, since they leave out a dial that hangs.
func (p *connPool) hasRoom(busy, wanted int, settled bool) bool {
	if p == nil || busy == 0 || p.ctx.Err() != nil { // after Close, a call fails without I/O
		return true
	}
	opening, stats := int(p.opening.Load()), p.client.PoolStats()
	open, size := int(stats.TotalConns)-opening, p.client.Options().PoolSize
	if most := p.client.Options().MaxActiveConns; most > 0 {
		size = min(size, most)
	}
	if open > busy || busy >= size || settled && stats.IdleConns > 0 {
		return true
	}
	for ; stats.IdleConns == 0 && opening < min(wanted, size-busy); opening++ {
		p.opening.Add(1)
		go func() {
			defer p.opening.Add(-1)
			p.client.Ping(p.ctx) // a failure will show in the calls
		}()
	}
	return false
}

func (p *connPool) isOpening() bool { return p != nil && p.opening.Load() > 0 }

func evalGoRedis(ctx context.Context, client redis.UniversalClient, room waitingRoom, command, body string, keys []string, rules, calls string) (string, error) {
	args := append(make([]any, 0, len(keys)+5), command, body, len(keys))
	for _, key := range keys {
		args = append(args, key)
	}
	cmd := redis.NewCmd(ctx, append(args, rules, calls)...)
	cmd.SetFirstKeyPos(3)
	send := func() error { return client.Process(ctx, sentOnce{cmd}) }
	if err := room.do(ctx, room.gate.shardOf(keys[0]), send); err != nil {
		return "", err
	}
	return cmd.Text()
}

// sentOnce is a command that go-redis does not retry.
type sentOnce struct{ *redis.Cmd }

func (sentOnce) NoRetry() bool { return true }
