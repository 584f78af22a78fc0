package bench

import (
	"context"
	"testing"
	"time"

	"github.com/go-redis/redis_rate/v10"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/fleet"
)

// A remote builds a limiter on the server at addr. It lives until tb ends.
type remote struct {
	name    string
	build   func(tb testing.TB, addr string, q quota) allowFunc
	variant bool // of weir's client or algorithm, which one workload is enough for
}

// redis_rate runs in each way that go-redis offers, and the report takes the best.
var remotes = []remote{
	{"weir", remoteWeir(weir.TokenBucket, onValkeyGo), false},
	{"weir-leases", remoteWeir(weir.TokenBucket, leased), false},
	{"weir-guard", remoteWeir(weir.TokenBucket, guarded), true},
	{"weir-go-redis", remoteWeir(weir.TokenBucket, onGoRedis), true},
	{"weir-unbatched", remoteWeir(weir.TokenBucket, unbatched), true},
	{"weir-leaky", remoteWeir(weir.LeakyBucket, onValkeyGo), true},
	{"weir-fixed", remoteWeir(window(weir.FixedWindow), onValkeyGo), true},
	{"weir-sliding", remoteWeir(window(weir.SlidingWindow), onValkeyGo), true},
	{"weir-log", remoteWeir(window(weir.SlidingLog), onValkeyGo), true},
	{"weir-plans", remotePlans, true},
	{"weir-3-claims", remoteClaims, true},
	{"redis_rate", redisRate(nil), false},
	{"redis_rate-pipelined", redisRate(redis.DefaultBlockingAutoPipelineOptions()), false},
	{"redis_rate-duplex", redisRate(&redis.AutoPipelineOptions{FullDuplex: true}), false},
}

type (
	ruleFunc    func(limit int64, period time.Duration, burst int64) weir.Rule
	backendFunc func(tb testing.TB, addr string, rules []weir.Rule) weir.Backend
)

func window(rule func(int64, time.Duration) weir.Rule) ruleFunc {
	return func(limit int64, period time.Duration, _ int64) weir.Rule { return rule(limit, period) }
}

func remoteWeir(rule ruleFunc, open backendFunc) func(testing.TB, string, quota) allowFunc {
	return func(tb testing.TB, addr string, q quota) allowFunc {
		backend := open(tb, addr, []weir.Rule{rule(int64(q.limit), q.period, int64(q.limit))})
		ctx := context.Background()
		return func(key string) bool {
			d, err := backend.TakeContext(ctx, key, 1)
			if err != nil {
				tb.Error(err)
			}
			return d.Allowed
		}
	}
}

// remotePlans gives each key a plan, with a rate of its own.
func remotePlans(tb testing.TB, addr string, q quota) allowFunc {
	rule := weir.TokenBucket(int64(q.limit), q.period, int64(q.limit)).Named("api")
	parent, plans := onValkeyGo(tb, addr, []weir.Rule{rule}), map[string]weir.Backend{}
	for _, key := range ipv4Keys(q.keys) {
		rule.Limit += int64(q.limit/q.keys + 1)
		plan, err := weir.WithRules(parent, rule)
		require.NoError(tb, err)
		plans[key] = plan
	}
	return func(key string) bool {
		d, err := plans[key].TakeContext(context.Background(), key, 1)
		if err != nil {
			tb.Error(err)
		}
		return d.Allowed
	}
}

// remoteClaims charges three limiters for each call.
func remoteClaims(tb testing.TB, addr string, q quota) allowFunc {
	rules := []weir.Rule{weir.TokenBucket(int64(q.limit), q.period, int64(q.limit))}
	first := dial(tb, addr, redislimit.Config{Prefix: "weir", Rules: rules})
	second, err := first.Sibling("second", rules...)
	require.NoError(tb, err)
	third, err := first.Sibling("third", rules...)
	require.NoError(tb, err)
	return func(key string) bool {
		d, err := weir.TakeAll(context.Background(),
			weir.Claim{Backend: first, Key: key, N: 1}, weir.Claim{Backend: second, Key: key, N: 1}, weir.Claim{Backend: third, Key: key, N: 1})
		if err != nil {
			tb.Error(err)
		}
		return d.Allowed
	}
}

func onValkeyGo(tb testing.TB, addr string, rules []weir.Rule) weir.Backend {
	return dial(tb, addr, redislimit.Config{Prefix: "weir", Rules: rules})
}

// unbatched makes a script call for each decision, as a Cluster's client does.
func unbatched(tb testing.TB, addr string, rules []weir.Rule) weir.Backend {
	return dial(tb, addr, redislimit.Config{Prefix: "weir", Rules: rules, DisableBatching: true})
}

func dial(tb testing.TB, addr string, c redislimit.Config) *redislimit.Limiter {
	l, err := redislimit.Dial("redis://"+addr, c)
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, l.Close()) })
	return l
}

func onGoRedis(tb testing.TB, addr string, rules []weir.Rule) weir.Backend {
	l, err := redislimit.NewGoRedis(openGoRedis(tb, addr), redislimit.Config{Prefix: "weir", Rules: rules})
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, l.Close()) })
	return l
}

func leased(tb testing.TB, addr string, rules []weir.Rule) weir.Backend {
	l, err := fleet.NewLeases(onValkeyGo(tb, addr, rules), fleet.LeaseConfig{})
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, l.Close()) })
	return l
}

// guarded has so long a timeout that the server decides every call.
func guarded(tb testing.TB, addr string, rules []weir.Rule) weir.Backend {
	g, err := fleet.NewGuard(onValkeyGo(tb, addr, rules), fleet.GuardConfig{Timeout: time.Minute, OnError: func(err error) { tb.Error(err) }})
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, g.Close()) })
	return g
}

// openGoRedis returns a client with a connection for every caller.
func openGoRedis(tb testing.TB, addr string) *redis.Client {
	client := redis.NewClient(&redis.Options{Addr: addr, PoolSize: callers})
	tb.Cleanup(func() { require.NoError(tb, client.Close()) })
	return client
}

// redisRate uses go-redis's automatic pipelining, unless the options are nil.
func redisRate(pipelining *redis.AutoPipelineOptions) func(testing.TB, string, quota) allowFunc {
	return func(tb testing.TB, addr string, q quota) allowFunc {
		client := openGoRedis(tb, addr)
		l := redis_rate.NewLimiter(client)
		if pipelining != nil {
			pipeliner, err := client.AutoPipelineWithOptions(pipelining)
			require.NoError(tb, err)
			l = redis_rate.NewLimiter(pipeliner)
		}
		ctx, limit := context.Background(), redis_rate.Limit{Rate: q.limit, Burst: q.limit, Period: q.period}
		return func(key string) bool {
			res, err := l.Allow(ctx, key, limit)
			if err != nil {
				tb.Error(err)
				return false
			}
			return res.Allowed == 1
		}
	}
}
