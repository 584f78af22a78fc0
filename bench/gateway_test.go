package bench

import (
	"context"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/monitor"
)

// A gateway request claims a request, an estimate of tokens from a bucket and a month, a stream,
// and that estimate from a ceiling that all tenants share. It is charged for all or none. When it
// ends, it gives back the tokens that it has not used, and its stream.
const (
	estimate = 500
	unused   = 370
)

// gatewayLimits are those of one tenant, and the ceiling. The buckets refill in a year.
type gatewayLimits struct{ requests, tokens, month, streams, ceiling int64 }

var ampleLimits = gatewayLimits{requests: 1e9, tokens: 1e12, month: 1e12, streams: 100, ceiling: 1e12}

// A gatewayFunc makes one request, and reports whether it passed. If it did, during is called
// before it ends, unless that is nil.
type gatewayFunc func(key string, during func()) bool

var gateways = []struct {
	name  string
	build func(tb testing.TB, limits gatewayLimits) gatewayFunc
}{
	{"weir", func(tb testing.TB, limits gatewayLimits) gatewayFunc { return newWeirGateway(tb, limits, true).request }},
	{"weir-unmonitored", func(tb testing.TB, limits gatewayLimits) gatewayFunc {
		return newWeirGateway(tb, limits, false).request
	}},
	{"weir-ticket", func(tb testing.TB, limits gatewayLimits) gatewayFunc { return newWeirGateway(tb, limits, true).ticket }},
	{"by-hand", newGatewayByHand},
	{"rate-xsync", newRateGateway},
}

type weirGateway struct{ requests, tokens, streams, ceiling weir.Backend }

func newWeirGateway(tb testing.TB, limits gatewayLimits, monitored bool) *weirGateway {
	plan := func(rules ...weir.Rule) weir.Backend {
		var parent weir.Backend = openWeir(tb, weir.Config{Rules: rules})
		var err error
		if monitored {
			parent, err = monitor.New(parent, monitor.Config{})
			require.NoError(tb, err)
		}
		p, err := weir.WithRules(parent, rules...)
		require.NoError(tb, err)
		return p
	}
	bucket := func(n int64) weir.Rule { return weir.TokenBucket(n, year, n) }
	return &weirGateway{
		requests: plan(bucket(limits.requests)),
		tokens:   plan(bucket(limits.tokens), weir.Calendar(limits.month, weir.Month, nil)),
		streams:  plan(weir.Concurrency(limits.streams, time.Hour)),
		ceiling:  plan(bucket(limits.ceiling)),
	}
}

func (g *weirGateway) request(key string, during func()) bool {
	ctx := context.Background()
	var each [4]weir.Decision
	d, err := weir.TakeEach(ctx, each[:],
		weir.Claim{Backend: g.requests, Key: key, N: 1},
		weir.Claim{Backend: g.tokens, Key: key, N: estimate},
		weir.Claim{Backend: g.streams, Key: key, N: 1},
		weir.Claim{Backend: g.ceiling, N: estimate})
	if err != nil || !d.Allowed {
		return false
	}
	if during != nil {
		during()
	}
	return g.tokens.SettleContext(ctx, key, each[1], -unused) == nil && g.streams.SettleContext(ctx, key, each[2], -1) == nil
}

// ticket is request by way of a ticket, which also renews the stream for as long as it lasts.
func (g *weirGateway) ticket(key string, during func()) bool {
	t, err := weir.Acquire(context.Background(),
		weir.Claim{Backend: g.requests, Key: key, N: 1},
		weir.Claim{Backend: g.tokens, Key: key, N: estimate},
		weir.Claim{Backend: g.streams, Key: key, N: 1},
		weir.Claim{Backend: g.ceiling, N: estimate})
	if err != nil || !t.Allowed {
		return false
	}
	if during != nil {
		during()
	}
	return t.Settle(1, estimate-unused) == nil && t.Release() == nil
}

// BenchmarkGateway times the request for 1,000 tenants, on one core and on all, in alternate turns
// with a plain Allow ("allow"). Run it and read it as BenchmarkPlans says.
func BenchmarkGateway(b *testing.B) {
	cores := runtime.GOMAXPROCS(0)
	defer runtime.GOMAXPROCS(cores)
	c := &comparison{TB: b, cores: slices.Compact([]int{1, cores})}
	w := workload{name: "gateway", quota: thousand.quota, text: thousand.text}
	keys, calls := w.generate()
	entrants := []contestant{{"allow", contestants[0].build}}
	for _, g := range gateways {
		entrants = append(entrants, contestant{g.name, func(tb testing.TB, _ quota) allowFunc {
			request := g.build(tb, ampleLimits)
			return func(key string) bool { return request(key, nil) }
		}})
	}
	for round := 0; b.Loop(); round++ {
		c.round(w, rotated(entrants, round), keys, calls)
	}
	b.ReportMetric(0, "ns/op") // the length of a round is not a result
}

// BenchmarkPlanMemory reports the live heap for each of a million keys under
// a plan of a bucket and a month.
func BenchmarkPlanMemory(b *testing.B) {
	for _, e := range bucketAndMonthContestants {
		b.Run("limiter="+e.name, func(b *testing.B) {
			var perKey float64
			for b.Loop() {
				(&comparison{TB: b}).scoped(func(tb testing.TB) {
					_, perKey = holdMillion(tb, e)
				})
			}
			b.ReportMetric(perKey, "B/key")
			b.ReportMetric(0, "ns/op")
		})
	}
}

var bucketAndMonthContestants = []contestant{
	{"weir", func(tb testing.TB, _ quota) allowFunc {
		free := openWeir(tb, weir.Config{Rules: []weir.Rule{weir.TokenBucket(10, time.Second, 20), weir.Calendar(10_000, weir.Month, nil)}})
		pro, err := free.WithRules(weir.TokenBucket(100, time.Second, 200), weir.Calendar(1_000_000, weir.Month, nil))
		require.NoError(tb, err)
		return pro.Allow
	}},
	{"by-hand", newBucketAndMonthByHand},
	{"rate-xsync", newRateAndMonth},
}

func TestGatewaysEnforceEveryLimit(t *testing.T) {
	const used = estimate - unused
	tight := map[string]func(*gatewayLimits){
		"requests": func(l *gatewayLimits) { l.requests = 3 },
		"tokens":   func(l *gatewayLimits) { l.tokens = estimate + 2*used + 1 },
		"month":    func(l *gatewayLimits) { l.month = estimate + 2*used + 1 },
		"ceiling":  func(l *gatewayLimits) { l.ceiling = 3*estimate + 1 },
	}
	for _, g := range gateways {
		for name, tighten := range tight {
			limits := ampleLimits
			tighten(&limits)
			request := g.build(t, limits)
			allow := func(key string) bool { return request(key, nil) }
			require.Equal(t, 3, pass(allow, slices.Repeat([]string{"a"}, 6)), "%s, %s", g.name, name)
			require.Equal(t, name != "ceiling", allow("b"), "%s, %s", g.name, name)
		}
	}
}

func TestGatewaysChargeADeniedRequestNothing(t *testing.T) {
	for _, g := range gateways {
		request := g.build(t, gatewayLimits{requests: 2, tokens: 2 * estimate, month: 2 * estimate, streams: 1, ceiling: 2 * estimate})
		require.True(t, request("a", func() {
			for range 3 {
				require.False(t, request("a", nil), "%s: the only stream is in use", g.name)
			}
		}), g.name)
		require.True(t, request("a", nil), g.name)
	}
}
