package policy_test

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fair"
	"github.com/weir/weir/monitor"
	"github.com/weir/weir/policy"
)

const benchTenants = 1000

var tenantNames = func() (names []string) {
	for i := range benchTenants {
		names = append(names, "tenant-"+strconv.Itoa(i))
	}
	return names
}()

// benchLimits are a gateway's four limits, with numbers that deny nothing. A request meets all four.
const benchLimits = `
	{"name": "addresses", "key": "ip", "rules": "1000000000/s"},
	{"name": "requests", "match": {"tenant": "*", "path": "/v1/*"}, "key": "tenant", "rules": ["1000000000/min", "5/1m concurrent"],
		"plans": {"pro": ["2000000000/min", "50/1m concurrent"]}},
	{"name": "tokens", "match": {"tenant": "*"}, "key": "tenant", "cost": "tokens", "rules": ["1000000000/s", "100000000000000/month"],
		"plans": {"pro": "200000000000000/month"}, "overrides": [{"key": "acme", "rules": "300000000000000/month"}]},
	{"name": "upstream", "match": {"tenant": "*"}, UPSTREAM, "cost": "tokens", "rules": "9000000000/s", "hidden": true}`

// throughPolicy returns a function that makes one tenant's request, and settles it if told to.
func throughPolicy(b *testing.B, document string, settles bool) func(tenant string) bool {
	p, err := policy.Open(decode(b, document), policy.Options{})
	require.NoError(b, err)
	b.Cleanup(func() { _ = p.Close() })
	ctx := context.Background()
	return func(tenant string) bool {
		ticket, err := p.Acquire(ctx, policy.Attributes{"tenant": tenant, "plan": "pro", "ip": "192.0.2.1", "path": "/v1/completions", "tokens": "900"})
		return err == nil && ticket.Allowed && (!settles || ticket.Settle("tokens", 130) == nil) && ticket.Release() == nil
	}
}

// byHand is throughPolicy for the same claims, on backends that the caller has at hand.
func byHand(b *testing.B, shared, monitored bool) func(tenant string) bool {
	backend := func(own, plan string, isFair bool) weir.Backend {
		parse := func(text string) (rules []weir.Rule) {
			for one := range strings.SplitSeq(text, ",") {
				r, err := weir.ParseRule(one)
				require.NoError(b, err)
				rules = append(rules, r)
			}
			return rules
		}
		var l weir.Backend
		l, err := weir.New(weir.Config{Rules: parse(own)})
		require.NoError(b, err)
		if plan != "" {
			l, err = weir.WithRules(l, parse(plan)...)
		} else if isFair {
			l, err = fair.New(l, fair.Config{})
			require.NoError(b, err)
			l, err = l.(*fair.Limiter).WithWeight(4)
		}
		if require.NoError(b, err); monitored {
			l, err = monitor.New(l, monitor.Config{})
			require.NoError(b, err)
		}
		return l
	}
	addresses, upstream := backend("1000000000/s", "", false), backend("9000000000/s", "", shared)
	places, requests := backend("5/1m concurrent", "50/1m concurrent", false), backend("1000000000/min", "2000000000/min", false)
	tokens := backend("1000000000/s, 100000000000000/month", "200000000000000/month", false)
	ctx := context.Background()
	return func(tenant string) bool {
		upstreamKey := ""
		if shared {
			upstreamKey = tenant
		}
		ticket, err := weir.Acquire(ctx,
			weir.Claim{Backend: addresses, Key: "192.0.2.1", N: 1},
			weir.Claim{Backend: places, Key: tenant, N: 1},
			weir.Claim{Backend: requests, Key: tenant, N: 1},
			weir.Claim{Backend: tokens, Key: tenant, N: 900},
			weir.Claim{Backend: upstream, Key: upstreamKey, N: 900},
		)
		return err == nil && ticket.Allowed && ticket.Settle(3, 130) == nil && ticket.Settle(4, 130) == nil && ticket.Release() == nil
	}
}

// BenchmarkRequest times a request through a policy against the same claims written by hand. The
// policy's time includes making the attributes' map.
func BenchmarkRequest(b *testing.B) {
	for _, shared := range []bool{false, true} {
		for _, monitored := range []bool{true, false} {
			b.Run(fmt.Sprintf("fair=%v/monitors-by-hand=%v", shared, monitored), func(b *testing.B) {
				upstream := map[bool]string{false: `"key": []`, true: `"share": "tenant", "weights": {"pro": 4}`}[shared]
				document := withLimits(strings.Replace(benchLimits, "UPSTREAM", upstream, 1))
				compare(b, throughPolicy(b, document, true), byHand(b, shared, monitored))
			})
		}
	}
}

// BenchmarkOverrides times requests under 100,000 overrides against the same under fewer. If the
// tenants that call have overrides, each has other numbers.
func BenchmarkOverrides(b *testing.B) {
	for _, c := range []struct {
		callersHaveThem bool
		fewer           int
	}{{false, 0}, {true, benchTenants}, {true, 0}} {
		b.Run(fmt.Sprintf("callers-have-them=%v/against=%d", c.callersHaveThem, c.fewer), func(b *testing.B) {
			many := withOverrides(100_000)
			if !c.callersHaveThem {
				many = strings.ReplaceAll(many, `"tenant-`, `"another-`)
			}
			compare(b, throughPolicy(b, many, false), throughPolicy(b, withOverrides(c.fewer), false))
		})
	}
}

// BenchmarkLoad times decoding and opening a policy, for each of its overrides.
func BenchmarkLoad(b *testing.B) {
	for _, n := range []int{10_000, 100_000, 1_000_000} {
		b.Run(fmt.Sprint("overrides=", n), func(b *testing.B) {
			document := withOverrides(n)
			for b.Loop() {
				p, err := policy.Open(decode(b, document), policy.Options{})
				require.NoError(b, err)
				require.NoError(b, p.Close())
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*n), "ns/override")
		})
	}
}

// compare times two kinds of request in turns, so that a change in the machine's speed reaches both.
func compare(b *testing.B, measured, base func(tenant string) bool) {
	var took [2]time.Duration
	done := 0
	for warm := -5; done < b.N; warm++ {
		for i, request := range []func(string) bool{measured, base} {
			start := time.Now()
			for range 20 {
				for _, tenant := range tenantNames {
					if !request(tenant) {
						b.Fatal("a request failed")
					}
				}
			}
			if warm >= 0 {
				took[i] += time.Since(start)
			}
		}
		if warm == -1 {
			b.ResetTimer()
		} else if warm >= 0 {
			done += 20 * benchTenants
		}
	}
	b.ReportMetric(float64(took[0])/float64(done), "ns/op")
	b.ReportMetric(float64(took[1])/float64(done), "base-ns/op")
	b.ReportMetric(float64(took[0])/float64(took[1]), "ratio")
}
