package policy_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/policy"
)

// mistakeIn returns the error of decoding a document, or else of checking it.
func mistakeIn(document string) error {
	var c policy.Config
	if err := json.Unmarshal([]byte(document), &c); err != nil {
		return err
	}
	return c.Validate()
}

func TestEveryFieldDecodes(t *testing.T) {
	got, err := policy.ReadFile("testdata/every-field.json")
	require.NoError(t, err)
	minute, zero := weir.TokenBucket(60, time.Minute, 60), int64(0)
	assert.Equal(t, policy.Config{
		Store: policy.Store{
			Dir: "d", SaveInterval: time.Second, Redis: "redis://h", Prefix: "api", Fallback: fleet.FallbackDeny, Nodes: 3,
			Timeout: 50 * time.Millisecond, AllowEviction: true,
		},
		TrustedProxies: []string{"10.0.0.0/8"}, ClientIPHeader: "X-Real-IP", IPv6Prefix: 56, AttributeHeaders: map[string]string{"tenant": "X-Tenant"},
		Limits: []policy.Limit{{
			Name: "a", Match: map[string][]string{"tenant": {""}, "path": {"/a", "/b"}}, Key: []string{"tenant"}, Share: []string{"x"},
			Cost: "5", DefaultCost: &zero, Rules: []weir.Rule{minute}, Plans: map[string][]weir.Rule{"pro": {minute}, "free": nil},
			Overrides: []policy.Override{{Key: []string{"007"}, Rules: []weir.Rule{minute}, Until: time.Date(2027, 2, 1, 0, 0, 0, 0, time.UTC)}},
			Weights:   map[string]float64{"pro": 0.5}, Ban: time.Hour, Wait: time.Second, Shadow: true, Hidden: true, ShowKeys: true, MaxKeys: 10,
		}},
	}, got)
}

func TestAMistakeInALimitNamesItTheFieldAndTheRemedy(t *testing.T) {
	const keyed = `"key": "t", "rules": ["10/s", "9/day"], `
	for fields, want := range map[string]string{
		`"rule": "1/s"`:                                                                     `"rule" is not a field here; use one of name, match,`,
		`"rules": "1/s", "rules": "2/s"`:                                                    `rules is given twice; keep one`,
		`"rules": ["1/s", "1/fortnight"]`:                                                   `rules[1]: weir: rule "1/fortnight"`,
		`"rules": [{"limit": 1}]`:                                                           `rules[0]: it is an object; write a rule as text`,
		`"rules": []`:                                                                       `rules: there is no rule; add one`,
		`"rules": ["n=1/s", "n=1/s concurrent"]`:                                            `rules: rule "n=1/s" has the duplicate name "n"; give each`,
		`"rules": ["1/s concurrent", "2/s concurrent"]`:                                     `rules: "1/s concurrent" and "2/s concurrent" both limit requests in flight; keep one`,
		`"rules": "1/s", "ban": 60`:                                                         `ban: it is "60"; write a time, such as`,
		`"rules": "1/s", "wait": "-1s"`:                                                     `ban is 0s and wait is -1s; neither may be negative`,
		`"rules": "1/s", "shadow": "maybe"`:                                                 `shadow: it is "maybe"; write true or false`,
		`"rules": "1/s", "max_keys": 1e6`:                                                   `max_keys: it is "1e6"; write a whole number`,
		`"rules": "1/s", "max_keys": -1`:                                                    `max_keys is -1; use 1 to`,
		`"rules": "1/s", "match": ["a"]`:                                                    `match: it is a list; write an object`,
		`"rules": "1/s", "match": {"t": null}`:                                              `match.t: there is no value; write one`,
		`"rules": "1/s", "match": {"t": "a", "t": "b"}`:                                     `match: t is given twice; keep one`,
		`"rules": "1/s", "match": {"ip": "10.*"}`:                                           `match.ip: "10.*" is not valid; write an address, or a network`,
		`"rules": "1/s", "match": {"path": "v1/*"}`:                                         `match.path: "v1/*" would match no path; begin it with /`,
		`"rules": "1/s", "key": "IP"`:                                                       `key: the attribute "IP" would never be set; write ip`,
		`"rules": "1/s", "key": "ip,path"`:                                                  `key: "ip,path" is not an attribute's name; use one word`,
		`"rules": "1/s", "key": "header:a b"`:                                               `key: "header:a b" does not name a header; write one`,
		`"rules": "1/s", "key": [null]`:                                                     `key[0]: it is empty; write text`,
		`"rules": "1/s", "ban": "1h"`:                                                       `ban: in a limit that is hidden, or whose budget clients share, one client could shut out the rest; give it a key`,
		`"rules": "1/s", "ban": "1h", "key": "path"`:                                        `ban: in a limit`,
		`"rules": "1/s", "cost": -1`:                                                        `cost is "-1"; use a whole number`,
		`"rules": "1/s", "cost": 2`:                                                         `a cost of 2 can never fit rule "api=1/s"; lower the cost`,
		`"rules": "1/s concurrent", "cost": "n"`:                                            `cost: a concurrency rule counts requests, whatever their cost; remove`,
		`"rules": "1/s", "default_cost": 1`:                                                 `default_cost stands in for an attribute; name that in cost`,
		`"rules": "1/s", "cost": "n", "default_cost": -1`:                                   `default_cost is -1; use a whole number`,
		`"rules": "9/s", "share": "t", "key": "t"`:                                          `both key and share are given; keep`,
		`"rules": "9/day", "share": "t"`:                                                    `rules: only a bucket or a concurrency rule can be shared; add one`,
		`"rules": "1/s", "share": "t"`:                                                      `rules: "1/s" holds one unit, which cannot be shared; raise`,
		`"rules": "9/s", "share": "t", "weights": {"p": 0}`:                                 `weights.p: the weight is 0; use a positive number`,
		`"rules": "9/s", "share": "t", "plans": {"p": []}`:                                  `a share is one ceiling, which has no plans or overrides; give each plan a number in weights`,
		keyed + `"weights": {"p": 2}`:                                                       `weights are for a share; write`,
		keyed + `"plans": {"pro": "9/month"}`:                                               `plans.pro: "9/month" replaces none of ["api-s=10/s" "api-day=9/day calendar"]; give one of those`,
		keyed + `"plans": {"pro": "typo=90/s"}`:                                             `plans.pro: "typo=90/s" replaces none of`,
		keyed + `"plans": {"a\nb": []}`:                                                     `plans."a\nb": the plan's name is not valid; use`,
		keyed + `"overrides": [{"key": ["a", "b"]}]`:                                        `overrides[0]: key: there are 2 values; give 1`,
		keyed + `"overrides": [{"key": "a"}]`:                                               `overrides[0]: rules: there is none; give`,
		keyed + `"overrides": [{"key": "a", "untl": 1}]`:                                    `overrides[0]: "untl" is not a field here; use one of key, rules, until`,
		keyed + `"overrides": [{"until": "1/2/2027"}]`:                                      `overrides[0].until: it is "1/2/2027"; write a time such as`,
		keyed + `"overrides": [{"key": "a", "rules": "1/s"}, {"key": "a", "rules": "2/s"}]`: `overrides[1]: key: an earlier override has the same; join the two`,
	} {
		err := mistakeIn(withLimits(`{"name": "fine", "rules": "1/s"}, {` + fields + `, "name": "api"}`))
		assert.ErrorContains(t, err, `policy: limit "api": `+want)
	}
}

func TestAMistakeOutsideALimitNamesTheFieldAndTheRemedy(t *testing.T) {
	const limits = `, "limits": [{"name": "a", "rules": "1/s"}]}`
	for document, want := range map[string]string{
		`{}`:                      `limits: there is none; add one`,
		`[]`:                      `it is a list; write an object, with some of store, limits,`,
		`{"limits": {"a": {}}}`:   `limits: it is an object; write a list`,
		`{"limit": []}`:           `"limit" is not a field here; use one of store, limits,`,
		withLimits(`{}`):          `limits[0]: name: there is none; add one`,
		withLimits(`{"key": {}}`): `limits[0]: key: it is an object; write text`,
		withLimits(`{"name": "a", "rules": "1/s"}, {"name": "A", "rules": "1/s"}`):                        `limit "A": the name is that of another limit; rename one`,
		`{"store": "redis://:secret@h"` + limits:                                                          `store: it is text; write an object`,
		`{"store": {"redis": "h:secret"}` + limits:                                                        `store: redis is not valid; write redis://`,
		`{"store": {"redis": "redis://h", "dir": "d"}` + limits:                                           `store: both dir and redis are given`,
		`{"store": {"redis": "redis://h", "fallback": "open"}` + limits:                                   `store.fallback: it is "open"; write local, allow or deny`,
		`{"store": {"nodes": 3}` + limits:                                                                 `store: prefix, fallback, nodes, timeout and allow_eviction are for Redis; add`,
		`{"trusted_proxies": ["lb"]` + limits:                                                             `trusted_proxies: httplimit: trusted proxy "lb" is not valid; use an address`,
		`{"attribute_headers": {"plan": "X-Plan"}` + limits:                                               `client_ip_header and attribute_headers are read only from trusted proxies; add`,
		`{"store": {"redis": "redis://h"}, "limits": [{"name": "a", "rules": ["9/day", "5/day token"]}]}`: `limit "a": rules: on Redis nothing would tell`,
		`{"ipv6_prefix": 129` + limits:                                                                    `ipv6_prefix is 129; use 1 to 128`,
	} {
		err := mistakeIn(document)
		if assert.ErrorContains(t, err, "policy: "+want) {
			assert.NotContains(t, err.Error(), "secret")
		}
	}
	_, err := policy.Open(decode(t, `{"store": {"redis": "redis://127.0.0.1:1"}`+limits), policy.Options{})
	assert.ErrorContains(t, err, "set Options.Redis to redislimit.Connect")
}

func TestAConfigThatFailsToDecodeIsUnchanged(t *testing.T) {
	c := policy.Config{IPv6Prefix: 48}
	require.Error(t, json.Unmarshal([]byte(`{"ipv6_prefix": 56, "limits": 1}`), &c))
	assert.Equal(t, policy.Config{IPv6Prefix: 48}, c)
}

func TestAFileAsPeopleSaveIt(t *testing.T) {
	const clean = "{\n\"limits\": [\n{\"name\": \"a\", \"rules\": \"1/s\"}\n]\n}\n"
	read := func(text string) (policy.Config, error) {
		path := filepath.Join(t.TempDir(), "policy.json")
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		return policy.ReadFile(path)
	}
	got, err := read("\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"))
	require.NoError(t, err)
	assert.Equal(t, decode(t, clean), got)
	for text, want := range map[string]string{
		strings.Replace(clean, "}\n]", "},\n]", 1): "line 4: invalid character ']'",
		"# limits\nlimits: []":                     "line 1: invalid character '#' looking for beginning of value; write JSON",
		clean[:20]:                                 "unexpected end of JSON input",
		"\n":                                       "the file is empty",
		clean + clean:                              "line 6: invalid character '{' after top-level value",
		"\xff\xfe{\x00}\x00":                       "not UTF-8",
		strings.Repeat("[", 20) + strings.Repeat("]", 20): "nested too deeply",
		clean + strings.Repeat(" ", 64<<20):               "at most 64 MiB",
	} {
		_, err := read(text)
		assert.ErrorContains(t, err, want)
	}
}

func TestEverySizeHasALimit(t *testing.T) {
	rules := []weir.Rule{weir.PerSecond(1, 1)}
	numbered := func(n int) (names []string) {
		for i := range n {
			names = append(names, fmt.Sprint("n", i))
		}
		return names
	}
	for want, grow := range map[string]func(*policy.Config, *policy.Limit){
		"1001 limits; a policy has at most 1000":            func(c *policy.Config, _ *policy.Limit) { c.Limits = make([]policy.Limit, 1001) },
		"1000001 overrides; a policy has at most 1000000":   func(_ *policy.Config, l *policy.Limit) { l.Overrides = make([]policy.Override, 1_000_001) },
		"100001 values to match; a policy has at most":      func(_ *policy.Config, l *policy.Limit) { l.Match["a"] = make([]string, 100_001) },
		"1001 trusted_proxies; a policy has at most":        func(c *policy.Config, _ *policy.Limit) { c.TrustedProxies = make([]string, 1001) },
		"key has 9 attributes; use at most 8":               func(_ *policy.Config, l *policy.Limit) { l.Key = numbered(9) },
		"the name is not valid; use 1 to 100 bytes":         func(_ *policy.Config, l *policy.Limit) { l.Name = strings.Repeat("n", 101) },
		"match.a: a value has 4097 bytes; use at most 4096": func(_ *policy.Config, l *policy.Limit) { l.Match["a"] = []string{strings.Repeat("v", 4097)} },
		"10001 plans and weights; a policy has at most": func(_ *policy.Config, l *policy.Limit) {
			for _, name := range numbered(10_001) {
				l.Plans[name] = nil
			}
		},
		"one attribute too many; a policy uses at most 32": func(_ *policy.Config, l *policy.Limit) {
			for _, name := range numbered(31) {
				l.Match[name] = []string{"*"}
			}
		},
	} {
		c := policy.Config{Limits: []policy.Limit{{Name: "a", Rules: rules, Match: map[string][]string{}, Plans: map[string][]weir.Rule{}}}}
		require.NoError(t, c.Validate())
		grow(&c, &c.Limits[0])
		assert.ErrorContains(t, c.Validate(), want)
	}
}

// withOverrides returns a policy in which each of n tenants has a quota of its own.
func withOverrides(n int) string {
	var b strings.Builder
	for i := range n {
		fmt.Fprintf(&b, `,{"key": ["tenant-%d"], "rules": ["%d/month"]}`, i, 1_000_000_000_000+int64(i))
	}
	return withLimits(`{"name": "l", "key": "tenant", "rules": ["1000000000/s", "1000000000000/month"], "plans": {"pro": "2000000000/s"},
		"overrides": [` + strings.TrimPrefix(b.String(), ",") + `]}`)
}

// Bytes that are allocated stand for work too. BenchmarkLoad has the time.
func TestOverridesLoadInLinearMemory(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes long under emulation")
	}
	perOverride := func(n int) (allocated, kept float64) {
		document := withOverrides(n)
		var before, after runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&before)
		r := openDocument(t, document)
		runtime.GC()
		runtime.ReadMemStats(&after)
		runtime.KeepAlive(document)
		last := attrs{"tenant": fmt.Sprint("tenant-", n-1), "plan": "pro"}
		r.pass(last)
		assert.Equal(t, []string{"l 2000000000/s: 1", fmt.Sprintf("l %d/month: 1", 1_000_000_000_000+int64(n)-1)}, r.usage(last))
		return float64(after.TotalAlloc-before.TotalAlloc) / float64(n), (float64(after.HeapAlloc) - float64(before.HeapAlloc)) / float64(n)
	}
	fewAllocated, fewKept := perOverride(10_000)
	allocated, kept := perOverride(100_000)
	t.Logf("for each override, %.0f and then %.0f B allocated, and %.0f and then %.0f B kept", fewAllocated, allocated, fewKept, kept)
	assert.Less(t, allocated, 1.3*fewAllocated)
	assert.Less(t, kept, 500.0)
}

func FuzzDocument(f *testing.F) {
	seed, err := os.ReadFile("testdata/every-field.json")
	require.NoError(f, err)
	f.Add(string(seed))
	f.Add(withOverrides(2))
	f.Add(withLimits(`{"name": "a", "match": {"path": "/a*/"}, "share": "tenant", "cost": "n", "rules": ["9/s", "9/s concurrent"], "weights": {"pro": 2}}`))
	f.Fuzz(func(t *testing.T, document string) {
		var c policy.Config
		if json.Unmarshal([]byte(document), &c) != nil || c.Store != (policy.Store{}) || c.Validate() != nil {
			return
		}
		for i := range c.Limits {
			c.Limits[i].Wait, c.Limits[i].MaxKeys = 0, 10
		}
		p, err := policy.Open(c, policy.Options{})
		require.NoError(t, err, "Validate accepted it")
		defer p.Close()
		require.NoError(t, p.Reload(c))
		ticket, _ := p.Acquire(t.Context(), attrs{"tenant": "tenant-0", "plan": "pro", "ip": "192.0.2.1", "path": "/a", "n": "1"})
		require.NoError(t, ticket.Cancel())
	})
}
