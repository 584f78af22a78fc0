package envoy_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/cmd/weir-server/internal/envoy"
	"github.com/weir/weir/policy"
)

// changes are rules before and after, under which a key that has used 6 then has 14 left.
var changes = map[string][2][]string{
	"a number":           {{"{key: k, " + hourly(10) + "}"}, {"{key: k, " + hourly(20) + "}"}},
	"a name":             {{"{key: k, rule: old=20/hour fixed}"}, {"{key: k, rule: new=20/hour fixed}"}},
	"a node for a value": {{"{key: k, " + hourly(10) + "}"}, {"{key: k, " + hourly(2) + "}", "{key: k, value: a, " + hourly(20) + "}"}},
	"shadow mode on":     {{"{key: k, " + hourly(20) + "}"}, {"{key: k, shadow_mode: true, " + hourly(20) + "}"}},
	"shadow mode off":    {{"{key: k, shadow_mode: true, " + hourly(20) + "}"}, {"{key: k, " + hourly(20) + "}"}},
	"a bucket's period":  {{"{key: k, rule: 10/hour}"}, {"{key: k, rule: 20/5m}"}},
	"a longer period":    {{"{key: k, rule: 10/5m}"}, {"{key: k, rule: 20/day token}"}},
	"the way to write":   {{"{key: k, rate_limit: {unit: day, requests_per_unit: 10}}"}, {"{key: k, rule: 20/day}"}},
}

func TestACountStaysThroughAChange(t *testing.T) {
	_, redis := startRedis(t)
	for name, change := range changes {
		before, after := change[0], change[1]
		begin := func(t *testing.T, store policy.Store) *rig {
			if store.Redis != "" {
				store.Prefix = t.Name()
			}
			r := newRig(t, store).open(before...)
			r.ask("k=a cost=6")
			return r
		}
		for where, store := range map[string]policy.Store{"memory": {}, "redis": redis} {
			t.Run(name+"/reload in "+where, func(t *testing.T) {
				r := begin(t, store)
				r.reload(after...)
				r.expect("13", "k=a")
			})
		}
		t.Run(name+"/restart", func(t *testing.T) {
			r := begin(t, policy.Store{Dir: t.TempDir()})
			require.NoError(t, r.Close())
			r.open(after...).expect("13", "k=a")
		})
		t.Run(name+"/two services", func(t *testing.T) {
			r := begin(t, redis)
			other := *r
			other.open(after...).expect("13", "k=a")
			r.ask("k=a")
			other.expect("11", "k=a")
		})
	}
}

func TestARestartKeepsEachBucketsOwnRate(t *testing.T) {
	nodes := []string{"{key: k, rule: 10/hour}", "{key: k, value: fast, rule: 1000/s}"}
	r := newRig(t, policy.Store{Dir: t.TempDir()}).open(nodes...)
	r.expect("over", "k=a cost=12")
	require.NoError(t, r.Close())
	r.clock.Advance(6 * minute)
	r.open(nodes...)
	r.clock.Advance(12 * minute)
	r.expect("1", "k=a cost=0")
}

func TestARestartKeepsCountsAboveEveryNodesLimit(t *testing.T) {
	r := newRig(t, policy.Store{Dir: t.TempDir()}).open("{key: k, "+hourly(1)+"}", "{key: b, rule: 100/hour}")
	r.expect("1000 1 0", "k=a cost=4000000000 limit=4000001000/HOUR", "spare=a limit=2/DAY", "b=a cost=100")
	require.NoError(t, r.Close())
	r.open("{key: k, "+hourly(1)+"}", "{key: b, rule: 1/hour}").reload("{key: k, "+hourly(1)+"}", "{key: b, rule: 200/hour}")
	r.expect("999 0 99", "k=a limit=4000001000/HOUR", "spare=a limit=2/DAY", "b=a")
}

func TestAPolicyOnTheSameStoreHasOtherCounts(t *testing.T) {
	_, redis := startRedis(t)
	for _, store := range []policy.Store{{Dir: t.TempDir()}, redis} {
		r := newRig(t, store).open("{key: k, " + hourly(1) + "}")
		r.expect("0", "k=a")
		name := r.Monitors()[0].Name()
		require.Equal(t, "shop.k fixed 3600s", name, "users have stored this name")
		limit := policy.Limit{Name: name, Key: []string{"key"}, Rules: []weir.Rule{weir.FixedWindow(1, hour).Named(name)}}
		p, err := policy.Open(policy.Config{Store: store, Limits: []policy.Limit{limit}}, r.options)
		require.NoError(t, err)
		key := weir.JoinKey("shop", "k", "a")
		theirs, err := p.Monitors()[0].TakeContext(t.Context(), key, 1)
		require.NoError(t, err)
		require.True(t, theirs.Allowed)
		require.NoError(t, p.Close())
		ours, err := r.Monitors()[0].TakeContext(t.Context(), key, 1)
		require.NoError(t, err)
		require.False(t, ours.Allowed, "users have stored this key")
	}
}

func TestAFailedReloadChangesNothing(t *testing.T) {
	_, redis := startRedis(t)
	// Redis cannot keep the first at all, nor the second with its room for debt.
	for i, rule := range []string{"5/1500ns fixed", "1000000000/s burst 900000000000000"} {
		redis.Prefix = fmt.Sprint(i)
		r := newRig(t, redis).open("{key: k, "+hourly(5)+"}", "{key: trial, shadow_mode: true, "+hourly(5)+"}")
		r.expect("4", "k=a")
		before := r.snapshots()
		err := r.Reload(load(t, "{key: k, shadow_mode: true, "+hourly(50)+"}", "{key: new, "+hourly(1)+"}", "{key: bad, rule: "+rule+"}"))
		require.ErrorContains(t, err, "redislimit")
		require.Equal(t, before, r.snapshots())
		r.expect("3 none 4", "k=a", "new=a", "trial=a")

		_, err = envoy.Open(load(t, "{key: bad, rule: "+rule+"}"), redis, r.options)
		require.ErrorContains(t, err, "redislimit")
	}
}

func TestAReloadCanReplaceTheMostCounters(t *testing.T) {
	nodes := func(prefix string) (all []string) {
		for i := range envoy.MaxCounters {
			all = append(all, fmt.Sprintf("{key: %s%d, %s}", prefix, i, hourly(5)))
		}
		return all
	}
	r := newRig(t, policy.Store{}).open("{key: k, " + hourly(1) + "}")
	for i := range envoy.MaxSpare {
		r.expect("4", fmt.Sprintf("k=a limit=5/MINUTE*%d", i+1))
	}
	r.reload(nodes("old")...)
	r.reload(nodes("new")...)
	r.expect("none 4", "old7=a", "new7=a")
	require.Len(t, r.Monitors(), envoy.MaxCounters+envoy.MaxSpare)
}

func TestReloadsUnderTrafficLoseNoCount(t *testing.T) {
	test := func(t *testing.T, r *rig) {
		const limit, reloads = 100_000, 24
		version := func(i int) []string {
			// The windows are long and the bucket slow, so that the real clock will do.
			nodes := []string{
				fmt.Sprintf("{key: window, shadow_mode: %t, rule: %d/1800d fixed}", i%3 == 1, limit+i),
				fmt.Sprintf("{key: bucket, rule: %d/%dd burst %d}", limit/2, 400+i, limit+i),
				fmt.Sprintf("{key: brief%d, %s}", i%3, hourly(limit)),
			}
			if i%2 == 1 {
				nodes = append(nodes, fmt.Sprintf("{key: window, value: a, rule: %d/1800d fixed}", limit<<i))
			}
			return nodes
		}
		r.open(version(0)...)
		var callers sync.WaitGroup
		var calls atomic.Int64
		var isDone atomic.Bool
		progress := make(chan struct{})
		for range 4 {
			callers.Go(func() {
				for i := 0; !isDone.Load() && i < limit/10; i++ {
					r.ask("window=a", "bucket=a", "brief0=a", fmt.Sprintf("window=b limit=%d/DAY*1800", limit+i%7))
					calls.Add(1)
					select {
					case progress <- struct{}{}:
					default:
					}
				}
			})
		}
		go func() { callers.Wait(); close(progress) }()
		for i := reloads; i >= 0; i-- {
			<-progress
			r.reload(version(i)...)
		}
		isDone.Store(true)
		callers.Wait()
		left := fmt.Sprint(limit - calls.Load())
		r.expect(left+" "+left+" "+left, "window=a cost=0", "bucket=a cost=0", "window=b cost=0")
	}
	onBothStores(t, test)
	t.Run("built-in clock", func(t *testing.T) {
		r := newRig(t, policy.Store{})
		r.options.Clock = nil
		test(t, r)
	})
}

func TestMonitorsCountCallsAndHoldNoValue(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		nodes := []string{
			"{key: k, rate_limit: {name: each, unit: hour, requests_per_unit: 1}}",
			"{key: k, value: secret-trial, detailed_metric: true, shadow_mode: true, " + hourly(1) + "}",
		}
		r.open(nodes...)
		for range 3 {
			r.ask("k=secret cost=1")
			r.ask("k=secret-trial cost=1")
			r.ask("spare=secret limit=2/DAY")
			r.reload(nodes...)
		}
		r.ask("k=secret refund")
		got, all := map[string]string{}, r.snapshots()
		for name, s := range all {
			var allowed, denied, shadowed int64
			for _, rule := range s.Rules {
				allowed, denied, shadowed = allowed+rule.Allowed, denied+rule.Denied.Total(), shadowed+rule.Shadowed.Total()
			}
			got[name] = fmt.Sprintf("%d allowed, %d denied, %d shadowed, %d refunded", allowed, denied, shadowed, s.Refunds)
		}
		require.Equal(t, map[string]string{
			"shop.k fixed 3600s":          "1 allowed, 2 denied, 0 shadowed, 1 refunded",
			"shop.k fixed 3600s (shadow)": "1 allowed, 0 denied, 2 shadowed, 0 refunded",
			"shop.spare fixed 86400s":     "2 allowed, 1 denied, 0 shadowed, 0 refunded",
		}, got)
		text, err := json.Marshal(all)
		require.NoError(t, err)
		require.Contains(t, string(text), `"each"`)
		require.NotContains(t, string(text), "secret")

		r.reload(nodes[0])
		require.Equal(t, "shop.k fixed 3600s, shop.spare fixed 86400s", strings.Join(slices.Sorted(maps.Keys(r.snapshots())), ", "))
	})
}
