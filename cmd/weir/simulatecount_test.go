package main

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/simulate/replay"
)

// This file checks a replay of a whole policy against a count that uses none of weir.

const countedPolicy = `{"trusted_proxies": ["10.0.0.0/8"], "ipv6_prefix": 48, "limits": [
	{"name": "anonymous", "match": {"tenant": ""}, "key": ["ip"], "rules": ["4/min fixed"], "ban": "90s"},
	{"name": "tokens", "match": {"tenant": "*", "path": "/v1/*"}, "key": ["tenant"], "cost": "tokens",
	 "rules": ["100/min fixed", "2/1m concurrent"], "plans": {"pro": ["250/min fixed", "9/1m concurrent"], "off": ["0/min fixed"]},
	 "overrides": [{"key": ["t1"], "rules": ["900/min fixed"], "until": "2026-01-01T00:10:00Z"}, {"key": ["t2"], "rules": ["1/1m concurrent"]}]},
	{"name": "writes", "match": {"tenant": "*", "method": "POST"}, "rules": ["9999/s", "40/10m fixed"], "hidden": true},
	{"name": "trial", "match": {"ip": "2001:db8:1:2::/64"}, "key": ["ip"], "rules": ["3/min fixed"], "shadow": true}]}`

const countedStart = 1767225600 // 2026-01-01

type countedRequest struct {
	second                             int
	ip, network                        string
	method, path, tenant, plan, tokens string
}

// countedTraffic returns a request a second for half an hour.
func countedTraffic() (all []countedRequest) {
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	for second := range 1800 {
		r := countedRequest{
			second: second, ip: pick("192.0.2.1", "192.0.2.2", "2001:db8:1:1::1", "2001:db8:1:2::1"),
			method: pick("GET", "GET", "POST"), path: pick("/v1/", "/v1/a?q=1", "/v1/%62", "/v1"),
			tenant: pick("", "", "t1", "t2", "t3", "t4"), tokens: pick("10", "20", "30", "40", "50", "60", "70", "80", "90", "many"),
		}
		if r.network, r.plan = r.ip, map[string]string{"t3": "pro", "t4": pick("off", "pro", "pro", "gold")}[r.tenant]; strings.Contains(r.ip, ":") {
			r.network = "2001:db8:1::/48"
		}
		all = append(all, r)
	}
	return all
}

// countByHand returns the totals of countedPolicy by name, and each client's denials.
func countByHand(requests []countedRequest) (totals, byClient map[string]int64) {
	totals, byClient = map[string]int64{}, map[string]int64{}
	used, bannedUntil := map[string]int{}, map[string]int{}
	for _, r := range requests {
		hasCost := r.tenant != "" && r.path != "/v1"
		if r.plan == "gold" || hasCost && r.tokens == "many" {
			totals["invalid"]++
			continue
		}
		charges, denier, longest := map[string]int{}, "", 0
		claim := func(limit, key string, cost, most, period int) (fits bool) {
			window := fmt.Sprint(limit, key, r.second/period)
			if fits = used[window]+cost <= most; fits {
				charges[window] = cost
				return true
			}
			wait := period - r.second%period
			if most == 0 {
				wait = 1e9
			}
			if limit != "trial" && wait > longest {
				denier, longest = limit, wait
			}
			return false
		}
		if r.tenant == "" && r.second < bannedUntil[r.network] {
			denier = "banned"
		} else if r.tenant == "" && !claim("anonymous", r.network, 1, 4, 60) {
			bannedUntil[r.network] = r.second + 90
		}
		if hasCost {
			most := map[string]int{"": 100, "pro": 250, "off": 0}[r.plan]
			if r.tenant == "t1" && r.second < 600 {
				most = 900
			}
			claim("tokens", r.tenant, 10*int(r.tokens[0]-'0'), most, 60)
		}
		if r.tenant != "" && r.method == "POST" {
			claim("writes", "", 1, 40, 600)
		}
		if r.ip == "2001:db8:1:2::1" && !claim("trial", r.network, 1, 3, 60) {
			totals["shadow"]++
		}
		if totals[cmp.Or(denier, "allowed")]++; denier != "" {
			byClient[strings.TrimPrefix("tenant="+cmp.Or(r.tenant, "tenant="+r.network), "tenant=tenant=")]++
			continue
		}
		for window, cost := range charges {
			used[window] += cost
		}
	}
	return totals, byClient
}

func TestSimulatePolicyAgreesWithACountByHand(t *testing.T) {
	t.Chdir(t.TempDir())
	writeLog(t, "p.json", countedPolicy)
	requests := countedTraffic()
	want, wantByClient := countByHand(requests)
	require.Len(t, want, 7, "every outcome occurs")
	for i := 0; i+7 <= len(requests); i += 7 {
		slices.Reverse(requests[i : i+7])
	}
	for name, format := range map[string]struct {
		header, line string // of the second, the time, the ip, method, path, tenant, plan and tokens
		flags        []string
	}{
		"CSV":  {header: "time,ip,method,path,Tenant,plan,tokens\n", line: "%[1]d,%[3]s,%s,%s,%s,%s,%s"},
		"JSON": {line: `{"ts":%[1]d,"request":{"remote_ip":"10.0.0.1","method":%[4]q,"uri":%q,"headers":{"X-Forwarded-For":["1.1.1.1, %[3]s"]}},"tenant":%[6]q,"plan":%q,"tokens":%q}`},
		"combined-xff": {
			line:  `10.0.0.1 - %[6]s [%[2]s] "%[4]s %s HTTP/1.1" 200 5 %[7]q %q %[3]q`,
			flags: []string{"--attribute", "tenant=remote_user", "--attribute", "plan=header:referer", "--attribute", "tokens=user_agent"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			logs := [2]string{format.header, format.header}
			for i, r := range requests {
				at := time.Unix(int64(countedStart+r.second), 0).UTC()
				logs[min(i%3, 1)] += fmt.Sprintf(format.line+"\n", at.Unix(), at.Format("02/Jan/2006:15:04:05 -0700"), r.ip, r.method, r.path, cmp.Or(r.tenant, "-"), r.plan, r.tokens)
			}
			writeLog(t, "a.log", logs[0])
			writeLog(t, "b.log", logs[1])
			r := simulateJSON(t, append(format.flags, "--policy", "p.json", "--show-keys", "a.log", "b.log")...)
			require.Equal(t, name, r.Inputs[0].Format)
			p := r.Policies[0]
			assert.Equal(t, want, totalsOf(p))
			assert.Equal(t, 1800-want["allowed"]-want["invalid"], p.Denied)
			byClient := map[string]int64{}
			for _, c := range p.MostDenied {
				byClient[c.Key] = c.Denied
			}
			assert.Equal(t, wantByClient, byClient)
		})
	}
}

func totalsOf(p replay.Policy) map[string]int64 {
	return map[string]int64{
		"allowed": p.Allowed, "invalid": p.Invalid, "anonymous": p.Limits[0].Rules[0].Denied, "banned": p.Limits[0].Banned,
		"tokens": p.Limits[1].Denied, "writes": p.Limits[2].Rules[1].Denied, "shadow": p.Limits[3].WouldDeny,
	}
}
