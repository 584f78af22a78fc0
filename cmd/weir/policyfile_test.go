package main

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// policyFlag writes a policy with one limit, "api", that has these fields, and returns its flag.
// The fields of the policy itself end with a comma.
func policyFlag(t *testing.T, own, fields string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "policy.json")
	require.NoError(t, os.WriteFile(path, fmt.Appendf(nil, `{%s "limits": [{"name": "api", %s}]}`, own, fields), 0o600))
	return "--policy=" + path
}

func trusting(proxy string) string {
	return `"trusted_proxies": ["` + proxy + `"], "attribute_headers": {"tenant": "x-tenant", "plan": "X-Plan", "units": "X-Units"},`
}

func TestFlagsThatAPolicyFileReplacesAreRefusedBesideIt(t *testing.T) {
	for flag, want := range map[string]string{
		"--rule=1/s": "rules", "--key=ip": "key", "--ban=1h": "ban", "--trusted-proxy=::1": "trusted_proxies",
		"--client-ip-header=X-Real-IP": "client_ip_header", "--ipv6-prefix=64": "ipv6_prefix",
		"--state-interval=1s": "store.save_interval", "--state=file": "store.dir", "--state=": "store.dir", "--policy=": "policy.json",
	} {
		status, _, stderr := runOnce("proxy", "--listen=127.0.0.1:0", "--policy=absent.json", flag)
		assert.Equal(t, 2, status, flag)
		name, _, _ := strings.Cut(flag, "=")
		assert.Regexp(t, name+" .*"+want+"\n", stderr)
	}
}

func TestAPolicyThatTheProxyCannotApplyIsRefusedWithItsRemedy(t *testing.T) {
	const rule = `"rules": ["9/s"], `
	for _, c := range []struct{ own, fields, want string }{
		{"", `"rules": ["5/year"]`, `limit "api": rules.*unit "year" varies`},
		{"", rule + `"kee": ["ip"]`, `limit "api": .*"kee"`},
		{"", rule + `"ban": "1h"`, `limit "api": ban: .*give it a key`},
		{`"store": {"redis": "redis://:secret@127.0.0.1:1"},`, rule + `"key": ["ip"]`, "store: redis: .*Caddy"},
		{"", `"rules": ["2/1m concurrent"]`, `limit "api": rules: .*add --upstream`},
		{"", rule + `"key": ["ip", "tenant"]`, `limit "api": key: .*"tenant".*attribute_headers`},
		{"", rule + `"share": ["tenant"]`, `limit "api": share: .*"tenant".*attribute_headers`},
		{"", rule + `"match": {"tenant": "*"}`, `limit "api": match: .*"tenant".*attribute_headers`},
		{"", rule + `"cost": "units"`, `limit "api": cost: .*"units".*default_cost`},
		{"", rule + `"plans": {"pro": []}`, `limit "api": plans: .*"plan".*attribute_headers`},
		{"", rule + `"share": ["ip"], "weights": {"pro": 2}`, `limit "api": weights: .*"plan".*attribute_headers`},
		// These are accepted.
		{"", rule + `"cost": "units", "default_cost": 1`, ""},
		{"", rule + `"cost": 2, "key": ["ip", "method", "host", "path", "user-agent", "Header:X-Key"]`, ""},
		{trusting("::1"), rule + `"cost": "units", "key": ["tenant"], "match": {"tenant": "*"}, "plans": {"pro": []}`, ""},
	} {
		flag := policyFlag(t, c.own, c.fields)
		status, stdout, stderr := runOnce("proxy", "--listen=127.0.0.1:0", flag)
		if c.want == "" {
			assert.Zero(t, status, stderr)
			continue
		}
		assert.Equal(t, 1, status, c)
		assert.Empty(t, stdout)
		assert.Regexp(t, `policy\.json: `+c.want, stderr)
		assert.NotContains(t, stderr, "secret")
	}
}

func TestWhereAPolicyIsSaved(t *testing.T) {
	for _, c := range []struct {
		hasDir bool
		flags  []string
		want   string
	}{
		{false, nil, "default/proxy-127.0.0.1_0-*.limits/api.snapshot"},
		{true, nil, "own/limits/api.snapshot"},
		{true, []string{"--state=none"}, ""},
		{false, []string{"--state=none"}, ""},
	} {
		root, own := t.TempDir(), ""
		t.Setenv("STATE_DIRECTORY", filepath.Join(root, "default"))
		if c.hasDir {
			own = fmt.Sprintf(`"store": {"dir": %q},`, filepath.Join(root, "own", "limits"))
		}
		status, _, stderr := runOnce(append([]string{"proxy", "--listen=127.0.0.1:0", policyFlag(t, own, `"rules": ["5/month"]`)}, c.flags...)...)
		require.Zero(t, status, stderr)
		all, _ := filepath.Glob(filepath.Join(root, "*", "*", "*.snapshot"))
		if c.want == "" {
			assert.Empty(t, all)
			continue
		}
		wanted, _ := filepath.Glob(filepath.Join(root, c.want))
		assert.Len(t, wanted, 1, c)
		assert.Equal(t, wanted, all)
	}
}

func TestOnlyAPolicyWithLastingUsageNeedsADirectory(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(file, nil, 0o600))
	t.Setenv("STATE_DIRECTORY", file)
	for fields, want := range map[string]int{
		`"ban": "23h"`: 0, `"ban": "24h"`: 1, `"plans": {"free": ["5/day token"]}`: 1,
		`"overrides": [{"key": ["192.0.2.1"], "rules": ["5/day token"]}]`: 1,
	} {
		status, _, stderr := runOnce("proxy", "--listen=127.0.0.1:0", policyFlag(t, trusting("::1"), `"key": ["ip"], "rules": ["9/s"], `+fields))
		assert.Equal(t, want, status, fields)
		assert.Contains(t, stderr, "no directory to save the counts in")
	}
}

func TestUpstreamGetsOnlyTheAttributesThatThePolicyBelieved(t *testing.T) {
	upstream := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		printf(w, "%s %s %s %s.", r.Header["X-Tenant"], r.Header["X_tenant"], r.Header["X-Other"], r.Trailer)
	})
	for proxy, want := range map[string]string{"127.0.0.1": "[last] [] [kept] map[Sum:[1]].", "10.0.0.1": "[] [] [kept] map[Sum:[1]]."} {
		base, _ := startProxy(t, policyFlag(t, trusting(proxy), `"rules": ["9/s"]`), "--upstream", upstream)
		answer, err := io.ReadAll(send(t, base, "POST / HTTP/1.1\r\nHost: test\r\nConnection: close\r\n"+
			"X-Tenant: first\r\nX-Tenant: last\r\nX_Tenant: alias\r\nX-Other: kept\r\n"+
			"Transfer-Encoding: chunked\r\nTrailer: Sum, X-Plan\r\n\r\n1\r\na\r\n0\r\nSum: 1\r\nX-Plan: pro\r\n\r\n"))
		require.NoError(t, err)
		assert.Contains(t, string(answer), want)
	}
}

func TestShadowBesideAPolicyRefusesNothingAndLogs(t *testing.T) {
	flag := policyFlag(t, trusting("127.0.0.1"), `"key": ["ip"], "cost": "units", "rules": ["1/month"], "plans": {"pro": []}`)
	requests := []http.Header{{"X-Units": {"1"}}, {"X-Units": {"1"}}, {"X-Units": {"many"}}, {"X-Units": {"0"}, "X-Plan": {"unknown"}}}
	for shadow, want := range map[bool][]int{false: {200, 429, 400, 400}, true: {200, 200, 200, 200}} {
		stderr, logged := captureLog(t)
		stdout, _ := launchProxy(t, stderr, flag, fmt.Sprint("--shadow=", shadow))
		base := announcedURL(t, stdout)
		for i, sent := range requests {
			status, _, _ := fetchWith(t, base, sent)
			assert.Equal(t, want[i], status, sent)
		}
		assert.Equal(t, shadow, strings.Contains(logged(), "limiter=api"))
		assert.Equal(t, !shadow, strings.Contains(logged(), `no limit names the plan "unknown"`))
	}
}

func TestRulesFromFlagsKeepTheirNamesInHeaders(t *testing.T) {
	base, _ := startProxy(t, "--rule=9/s", "--rule=99/min", "--rule=hourly=999/hour")
	_, header, _ := fetchWith(t, base, nil)
	assert.Equal(t, `"default";q=9;w=1, "rule-2";q=99;w=60, "hourly";q=999;w=3600`, header.Get("RateLimit-Policy"))
}
