package bench

import (
	"runtime"
	"slices"
	"testing"

	"github.com/puzpuzpuz/xsync/v4"
	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"

	"github.com/weir/weir"
)

// A planContestant gives keys[i] the quota that q.ofTenant(i) returns.
type planContestant struct {
	name  string
	build func(tb testing.TB, q quota, keys []string) allowFunc
}

// A server has to find a caller's plan somewhere, so there are two ways to count.
// "weir-plans-xsync" pays for a map of its own, as the peer does. "weir-plans" is
// for a server that has the plan at hand, in a record that it reads anyway; the
// peer's like for like is "rate-at-hand", which then needs no map at all.
var planContestants = []planContestant{
	{"weir-plans", func(tb testing.TB, q quota, _ []string) allowFunc {
		plans := newPlans(tb, q)
		return func(key string) bool { return plans[tenantOf(key)].Allow(key) }
	}},
	{"weir-plans-xsync", func(tb testing.TB, q quota, keys []string) allowFunc {
		plans := xsync.NewMap[string, *weir.Limiter]()
		for i, plan := range newPlans(tb, q) {
			plans.Store(keys[i], plan)
		}
		return func(key string) bool {
			plan, _ := plans.Load(key)
			return plan.Allow(key)
		}
	}},
	{"rate-xsync", func(_ testing.TB, q quota, keys []string) allowFunc {
		limiters := xsync.NewMap[string, *rate.Limiter]()
		for i, key := range keys {
			limiters.Store(key, q.ofTenant(i).newRateLimiter())
		}
		return func(key string) bool {
			l, _ := limiters.Load(key)
			return l.Allow()
		}
	}},
	{"rate-at-hand", func(_ testing.TB, q quota, _ []string) allowFunc {
		limiters := make([]*rate.Limiter, q.keys)
		for i := range limiters {
			limiters[i] = q.ofTenant(i).newRateLimiter()
		}
		return func(key string) bool { return limiters[tenantOf(key)].Allow() }
	}},
}

// ofTenant returns the quota of tenant i, whose rate and burst no other has.
func (q quota) ofTenant(i int) quota { return quota{keys: 1, limit: q.limit + i, period: q.period} }

func newPlans(tb testing.TB, q quota) []*weir.Limiter {
	parent, plans := openWeir(tb, q.config(weir.Config{})), make([]*weir.Limiter, q.keys)
	for i := range plans {
		var err error
		plans[i], err = parent.WithRules(q.ofTenant(i).config(weir.Config{}).Rules...)
		require.NoError(tb, err)
	}
	return plans
}

// tenantKeys returns n keys of 12 bytes, at most 4,096, that end in their own index.
func tenantKeys(n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = "customer::" + string([]byte{byte('0' + i>>6), byte('0' + i&63)})
	}
	return keys
}

// tenantOf returns the index of a key from tenantKeys.
func tenantOf(key string) int { return int(key[10]-'0')<<6 | int(key[11]-'0') }

// BenchmarkPlans times Allow for 1,000 tenants, each with one key and its own limit,
// in alternate turns with a limiter that has no plans ("weir"), on one core and on
// all. Each iteration is one round, and prints its own samples. Run it with
// -benchtime 10x, and read it with `benchstat -col /limiter`.
func BenchmarkPlans(b *testing.B) {
	cores := runtime.GOMAXPROCS(0)
	defer runtime.GOMAXPROCS(cores)
	c := &comparison{TB: b, cores: slices.Compact([]int{1, cores})}
	w := workload{name: "1k-plans", quota: thousand.quota, text: tenantKeys}
	keys, _ := w.generate()
	calls := shuffled(keys) // or else the plans would be read in the order of their addresses
	// "weir-at-hand" has no plans, and shows what it costs just to fetch a tenant's limiter.
	entrants := []contestant{contestants[0], {"weir-at-hand", func(tb testing.TB, q quota) allowFunc {
		limiters := slices.Repeat([]*weir.Limiter{openWeir(tb, q.config(weir.Config{}))}, q.keys)
		return func(key string) bool { return limiters[tenantOf(key)].Allow(key) }
	}}}
	for _, e := range planContestants {
		entrants = append(entrants, contestant{e.name, func(tb testing.TB, q quota) allowFunc { return e.build(tb, q, keys) }})
	}
	for round := 0; b.Loop(); round++ {
		c.round(w, rotated(entrants, round), keys, calls)
	}
	b.ReportMetric(0, "ns/op") // the length of a round is not a result
}

func TestPlanContestantsAdmitEachTenantsOwnLimit(t *testing.T) {
	q := quota{keys: 200, limit: 10, period: year}
	keys := tenantKeys(q.keys)
	for _, c := range planContestants {
		allow := c.build(t, q, keys)
		for i, key := range keys {
			require.Equal(t, q.limit+i, pass(allow, slices.Repeat([]string{key}, 2*q.keys)), "%s, tenant %d", c.name, i)
		}
	}
}
