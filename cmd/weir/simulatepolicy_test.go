package main

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// writePolicy writes a policy with one limit, and returns its path. Both texts are fields of JSON.
func writePolicy(t *testing.T, top, limit string) string {
	path := filepath.Join(t.TempDir(), "p.json")
	writeLog(t, path, fmt.Sprintf(`{%s "limits": [{"name": "api", %s}]}`, top, limit))
	return path
}

// writeRows moves to a directory with a.csv, whose rows all have one time.
func writeRows(t *testing.T, header string, rows ...string) {
	t.Chdir(t.TempDir())
	writeLog(t, "a.csv", "time,"+header+"\n1767225600,"+strings.Join(rows, "\n1767225600,")+"\n")
}

func TestSimulatePolicyOnGatewayLogs(t *testing.T) {
	t.Chdir("testdata/logs")
	const request = `"method": "GET", "path": "/items"`
	for match, logs := range map[string]string{
		request: `apache-forwarded-first apache-forwarded-parens apache-labelled-forwarded compose-caddy docker-json-file
			haproxy-stdout haproxy-syslog-ip-host iis-forwarded-last nginx-forwarded-list-first w3c-quoted-cookie cloudfront cloudfront-forwarded-escaped`,
		request + `, "user-agent": "curl/*"`: `ingress-nginx`,
		request + `, "host": "shop.example", "header:user-agent": "curl/*"`: `aws-alb aws-classic-elb azure-front-door caddy-console
			envoy-json istio-text kong-file-log`,
	} {
		path := writePolicy(t, `"trusted_proxies": ["192.0.2.0/24"],`, `"match": {`+match+`}, "key": ["ip"], "rules": ["5/min fixed"]`)
		for _, log := range strings.Fields(logs) {
			r := simulateJSON(t, "--policy", path, log+".log")
			text, err := os.ReadFile(log + ".log")
			require.NoError(t, err)
			matching := len(regexp.MustCompile(`/items.*`).FindAll(text, -1))
			assert.Equal(t, fmt.Sprint(7, 1, 3, matching-1), fmt.Sprint(r.Allowed, r.Denied, r.Clients, r.Policies[0].Limits[0].Allowed), log)
			assert.Equal(t, "[{203.0.113.7 5 1}]", fmt.Sprint(r.Policies[0].MostDenied), log)
		}
	}
}

func TestSimulatePolicyReportsLimitsRulesAndBans(t *testing.T) {
	writeRows(t, "tenant,tokens", "s3cret,1", "s3cret,1", "s3cret,1", "s3cret,1", "s3cret,1", "s3cret,t0ken")
	writeLog(t, "p.json", `{"limits": [
		{"name": "api", "key": ["tenant"], "cost": "tokens", "rules": ["9/h", "2/min", "1/1m concurrent"], "ban": "1h", "wait": "1h"},
		{"name": "next", "key": ["tenant"], "rules": ["1/min"], "shadow": true}]}`)
	status, text, _ := simulate(t, "--policy", "p.json", "--html", "r.html", "a.csv")
	require.Zero(t, status)
	page, err := os.ReadFile("r.html")
	require.NoError(t, err)
	for _, want := range []string{
		`\(CSV; key: tenant; ip: none; tenant: tenant; tokens: tokens\)`,
		`2 +3 +api\n +0 +9/h\w*\n +1 +2/m\w*\n +2 +while banned\n +1 +0 +next \(shadow: would deny 4\)`,
		`2 +3 +key:\w{12}\n`,
		`concurrency rules are left out.*\(in api\)`,
		`does not wait.*\(in api\)`,
		`1 of 6 requests are invalid.*limit "api": the cost tokens is \(hidden\)`,
	} {
		assert.Regexp(t, want, text)
	}
	assert.Regexp(t, `(?s)Invalid</dt><dd><b>1<.*while banned</td><td></td><td>2<.*would deny 4`, string(page))
	assert.NotRegexp(t, "s3cret|t0ken", text+string(page)+fmt.Sprint(simulateJSON(t, "--policy", "p.json", "a.csv")))
	_, text, _ = simulate(t, "--policy", "p.json", "--show-keys", "a.csv")
	assert.Regexp(t, `(?s)tenant=s3cret.*is "t0ken"`, text)
}

func TestSimulatePolicyNotesACostThatTheDefaultReplaces(t *testing.T) {
	writeRows(t, "tokens,status", "1 200,200", ",200", `"1,200",200`, "1.0,200")
	r := simulateJSON(t, "--policy", writePolicy(t, "", `"cost": "tokens", "default_cost": 5, "rules": ["1210/day"]`), "a.csv")
	assert.Equal(t, []int64{3, 1}, []int64{r.Allowed, r.Denied})
	assert.Contains(t, strings.Join(r.Notes, ""), "tokens is not always plainly a whole number, first on line 4")
}

func TestSimulatePolicyLeavesItsStoreAlone(t *testing.T) {
	writeRows(t, "tenant,plan", "a,pro", "a,pro", "a,pro")
	assert.EqualValues(t, 2, simulateJSON(t, "--policy", writePolicy(t, `"store": {"dir": "state"},`, `"rules": ["1/day"]`), "a.csv").Denied)
	assert.NoDirExists(t, "state")

	server, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer server.Close()
	// Only on Redis does the rule have the name that the plan gives.
	path := writePolicy(t, fmt.Sprintf(`"store": {"redis": "redis://%s"},`, server.Addr()), `"rules": ["1/day"], "plans": {"pro": ["api-day=2/day"]}`)
	assert.EqualValues(t, 1, simulateJSON(t, "--policy", path, "a.csv").Denied)
	own, err := net.Dial("tcp", server.Addr().String())
	require.NoError(t, err)
	defer own.Close()
	first, err := server.Accept()
	require.NoError(t, err)
	defer first.Close()
	assert.Equal(t, own.LocalAddr().String(), first.RemoteAddr().String(), "the replay connected before the test did")
}

func TestSimulatePolicyNeedsAFieldForEachAttribute(t *testing.T) {
	inLogDir(t)
	writeLog(t, "a.csv", "time,ip,status\n1767225600,192.0.2.1,200\n")
	writeLog(t, "a.json", `{"ts":1767225600,"ip":"192.0.2.1","status":200}`+"\n")
	for attribute, limit := range map[string]string{
		"tenant": `"key": ["tenant"]`, "plan": `"plans": {"pro": []}`, "host": `"match": {"host": ""}`,
		"tokens": `"cost": "tokens", "default_cost": 1`, "header:X-Key": `"share": ["header:x-key"]`,
	} {
		path := writePolicy(t, "", limit+`, "rules": ["9/min"]`)
		for _, log := range []string{"b.log", "a.csv", "a.json"} {
			status, _, stderr := simulate(t, "--policy", path, log)
			assert.Equal(t, 1, status, log)
			assert.Regexp(t, "--attribute "+attribute+"=FIELD.*=none. Its fields are .*status", stderr, log)
			r := simulateJSON(t, "--policy", path, log, "--attribute", strings.ToLower(attribute)+"=none")
			assert.Equal(t, r.Requests, r.Policies[0].Limits[0].Allowed, log)
		}
	}
	writeRows(t, "user", "ann")
	_, _, stderr := simulate(t, "--policy", writePolicy(t, "", `"key": ["ip"], "rules": ["9/min"]`), "a.csv")
	assert.Contains(t, stderr, "no field for the attribute ip")
}

func TestSimulatePolicyBelievesHeadersOfTrustedProxiesAlone(t *testing.T) {
	path := writePolicy(t, `"trusted_proxies": ["10.0.0.0/8"], "client_ip_header": "X-Real-IP", "attribute_headers": {"tenant": "X-Tenant"},`,
		`"key": ["tenant"], "rules": ["0/min"]`)
	t.Chdir(t.TempDir())
	const line = `{"ts":1767225600,"request":{"remote_ip":%q,"headers":{"X-Real-Ip":["192.0.2.7"],%q:["acme"]}}%s}` + "\n"
	writeLog(t, "a.log", fmt.Sprintf(line+line+line+line, "10.0.0.1", "X-Tenant", "", "192.0.2.1", "X-Tenant", "",
		"10.0.0.1", "X_tenant", "", "10.0.0.1", "X-Tenant", `,"tenant":"own"`))
	r := simulateJSON(t, "--policy", path, "--show-keys", "a.log")
	assert.Equal(t, "[{192.0.2.1 0 1} {192.0.2.7 0 1} {tenant=acme 0 1} {tenant=own 0 1}]", fmt.Sprint(r.Policies[0].MostDenied))
	assert.Contains(t, strings.Join(r.Notes, ""), "--attribute tenant=header:X-Tenant")
	r = simulateJSON(t, "--policy", path, "--show-keys", "a.log", "--attribute", "tenant=header:X-Tenant")
	assert.Equal(t, "[{tenant=acme 0 3} {192.0.2.7 0 1}]", fmt.Sprint(r.Policies[0].MostDenied))
}

func TestSimulatePolicyKnowsThePlansOfALimitThatIsLeftOut(t *testing.T) {
	writeRows(t, "tenant,plan", "a,pro", "a,team", "a,vip", "a,gold")
	for _, limit := range []string{`"key": ["tenant"], "plans": {"pro": []}`, `"share": ["tenant"], "weights": {"pro": 2}`} {
		writeLog(t, "p.json", `{"limits": [{"name": "rate", "rules": ["99/min"], `+limit+`},
			{"name": "places", "key": ["session"], "match": {"plan": "vip"}, "rules": ["1/1m concurrent"], "plans": {"team": ["2/1m concurrent"]}}]}`)
		r := simulateJSON(t, "--policy", "p.json", "a.csv")
		assert.Equal(t, []int64{3, 1}, []int64{r.Allowed, r.Policies[0].Invalid}, limit)
	}
}

func TestSimulatePolicySharesACeilingFairly(t *testing.T) {
	t.Chdir(t.TempDir())
	var b strings.Builder
	for tick := range 6000 { // for five minutes, 19 requests a second from one tenant and 1 from another
		printf(&b, "%d,%s\n", countedStart*1000+int64(tick)*50, map[bool]string{false: "big", true: "small"}[tick%20 == 7])
	}
	writeLog(t, "a.csv", "time,tenant\n"+b.String())
	r := simulateJSON(t, "a.csv", "--show-keys",
		"--policy", writePolicy(t, "", `"share": ["tenant"], "rules": ["5/s burst 20"]`), "--policy", writePolicy(t, "", `"rules": ["5/s burst 20"]`))
	assert.InDelta(t, 1520, r.Allowed, 20)
	assert.Equal(t, []int64{1, 2}, []int64{r.Policies[0].ClientsAffected, r.Policies[1].ClientsAffected})
	assert.Equal(t, "tenant=big", r.Policies[0].MostDenied[0].Key)
}

func TestSimulateComparesPoliciesAndRules(t *testing.T) {
	inLogDir(t)
	byIP := writePolicy(t, "", `"key": ["ip"], "rules": ["2/min fixed"]`)
	byAgent := writePolicy(t, "", `"match": {"path": "/"}, "key": ["user-agent"], "rules": ["1/min fixed"]`)
	r := simulateJSON(t, "--rule", "3/min fixed", "--policy", byAgent, "--policy", byIP, "--suggest", "1m fixed", "a.log", "b.log")
	require.Len(t, r.Policies, 3)
	assert.Equal(t, []int64{5, 2, 1, 4}, []int64{r.Policies[0].Denied, r.Policies[1].Denied, r.Policies[2].Denied, r.Suggestion.Limit})
	assert.Equal(t, []int64{2, 1, 0}, r.Timeline.Points[2].Denied)
	assert.Equal(t, []int64{1, 1, 1}, r.Timeline.Points[3].Denied)
}

func TestSimulatePolicyEvictsNoKey(t *testing.T) {
	var rows []string
	for i := range 6000 {
		rows = append(rows, fmt.Sprint("/", i%3000))
	}
	writeRows(t, "path", rows...)
	const limit = `"key": ["path"], "rules": ["1/min"], "max_keys": 10`
	assert.EqualValues(t, 3000, simulateJSON(t, "--policy", writePolicy(t, "", limit), "--max-clients", "3000", "a.csv").Denied)
	for _, mode := range []string{"", `, "shadow": true`} {
		status, _, stderr := simulate(t, "--policy", writePolicy(t, "", limit+mode), "--max-clients", "100", "a.csv")
		assert.Equal(t, 1, status)
		assert.Contains(t, stderr, `limit "api" has more than 100 keys in use`)
	}
	r := simulateJSON(t, "--policy", writePolicy(t, "", `"share": ["path"], "rules": ["9999/min"], "max_keys": 10`), "--key", "path", "a.csv")
	assert.Contains(t, strings.Join(r.Notes, ""), "forgets its least used keys beyond 10")
}

func TestSimulatePolicyErrors(t *testing.T) {
	inLogDir(t)
	writeLog(t, "p", `{"limits": [{"name": "api", "key": ["user"], "rules": ["1/s"]}]}`)
	writeLog(t, "places", `{"limits": [{"name": "api", "rules": ["1/1m concurrent"]}]}`)
	writeLog(t, "store", `{"store": {"nodes": 2}, "limits": [{"name": "api", "rules": ["1/s"]}]}`)
	for status, cases := range map[int]map[string]string{
		1: {
			"--policy missing": "--policy missing: open",
			"--policy b.log":   "--policy b.log: line 1",
			"--policy places":  "every rule limits requests in flight",
			"--policy store":   "are for Redis",
		},
		2: {
			"--policy --json":                                  "name a file",
			"--policy p --generate edge":                       "no attributes",
			"--policy p --trusted-proxy 10.0.0.1":              "write trusted_proxies",
			"--policy p --ipv6-prefix 48":                      "ipv6_prefix",
			"--policy p --cost-field bytes":                    "--attribute tokens=bytes",
			"--policy p --attribute user":                      "NAME=FIELD",
			"--policy p --attribute user=a --attribute user=b": "has a field already",
			"--policy p --attribute usr=a":                     "name one of ip, user",
			"--policy p --attribute ip=a --ip-field b":         "give one",
			"--rule 1/s --attribute user=a":                    "add --policy",
			"--rule 1/s" + strings.Repeat(" --policy p", 8):    "at most 8",
		},
	} {
		for line, want := range cases {
			got, stdout, stderr := simulate(t, strings.Fields(line+" a.log")...)
			assert.Equal(t, status, got, line)
			assert.Empty(t, stdout, line)
			assert.Contains(t, stderr, want, line)
		}
	}
}

func TestSimulateLimitsOfZeroAndUnlimited(t *testing.T) {
	inLogDir(t)
	for _, shape := range []string{"/s", "/100ms fixed", "/min log", "/min sliding", "/s leaky", "/month"} {
		r := simulateJSON(t, "--rule", "0"+shape, "--compare", "unlimited"+shape, "--compare", "unlimited"+shape+" + 2/min fixed", "a.log", "b.log")
		assert.Equal(t, []int64{7, 0, 2}, []int64{r.Denied, r.Policies[1].Denied, r.Policies[2].Denied}, shape)
		assert.Empty(t, r.Notes, shape)
		for limit, denied := range map[string]int64{"0": 20, "unlimited": 0} {
			status, _, stderr := simulate(t, "--generate", "edge", "--rule", limit+shape)
			assert.Equal(t, 2, status)
			assert.Contains(t, stderr, "has no rate")
			assert.Equal(t, denied, simulateJSON(t, "--generate", "edge", "--rule", "10/min", "--compare", limit+shape).Policies[1].Denied)
		}
	}
}
