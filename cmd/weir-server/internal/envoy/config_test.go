package envoy_test

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/cmd/weir-server/internal/envoy"
	"github.com/weir/weir/policy"
)

// loadError returns the error for one file, without the path that it must begin with.
func loadError(t *testing.T, text string) string {
	t.Helper()
	dir := writeFiles(t, "shop.yaml", text)
	_, err := envoy.Load(dir)
	require.Error(t, err, "%.200s", text)
	message, ok := strings.CutPrefix(err.Error(), filepath.Join(dir, "shop.yaml")+": ")
	require.True(t, ok, message)
	return message
}

func TestAMistakeInADescriptorIsNamedWithItsLine(t *testing.T) {
	limit := func(fields string) string { return "{key: k, rate_limit: {" + fields + "}}" }
	const k, wholeNumber = `descriptor "k": `, "; write a whole number below 2^32"
	for _, c := range [][2]string{
		{"k", `a descriptor is "k"; write its fields`},
		{"", `a descriptor is ""; write its fields`},
		{"{value: v}", "a descriptor has no key; give it one"},
		{"{key: ''}", "a descriptor has no key"},
		{"{key: [k]}", "key is a list; write one text"},
		{"{key: k, value: {a: b}}", "value is a mapping; write one text"},
		{"{key: k, Value: v}", `"Value" is not a field here; use a descriptor's rule, or one of descriptors, `},
		{"{key: k, key: l}", `"key" is on line 4 too; keep one`},
		{"{key: k, descriptors: {key: l}}", "descriptors is a mapping; write a list"},
		{"{key: k, shadow_mode: 'true'}", `shadow_mode is "true"; write true or false`},
		{"{key: first}", `descriptor "first": an earlier one beside it has the same key and value; keep one`},
		{"{key: k, quota_mode: true}", k + "quota_mode is not supported; remove it"},
		{"{key: k, value: v, share_threshold: true}", k + "share_threshold is for a value with a *"},
		{"{key: k, rule: 5/s, " + hourly(5) + "}", k + "both rate_limit and rule are given; keep one"},
		{"{key: k, rule: [5/s, 50/min]}", "rule is a list; write one text"},
		{"{key: k, rule: 5/fortnight}", k + `weir: rule "5/fortnight": `},
		{"{key: k, rule: 5/1m concurrent}", k + `"5/min concurrent" counts requests in flight, but Envoy does not say when one ends; use a rate limit`},
		{"{key: k, rule: 1/day burst 1000}", k + `"1/day token burst 1000" leaves no room for debt`},
		{"{key: k, rate_limit: 5/s}", `rate_limit is "5/s"; write its fields`},
		{limit("rule: 5/s"), `"rule" is not a field here`},
		{limit("requests_per_unit: 5"), k + `the unit is ""; use second, minute`},
		{limit("unit: hours"), k + `the unit is "hours"; use second, minute`},
		{limit("unit: hour, unlimited: true"), k + "both unlimited and a unit are given; keep one"},
		{limit("unit: hour, requests_per_unit: 1.000"), `requests_per_unit is "1.000"` + wholeNumber},
		{limit("unit: hour, requests_per_unit: 010"), `requests_per_unit is "010"` + wholeNumber},
		{limit("unit: hour, requests_per_unit: -1"), `requests_per_unit is "-1"` + wholeNumber},
		{limit("unit: hour, requests_per_unit: '5'"), `requests_per_unit is "5"` + wholeNumber},
		{limit("unit: hour, requests_per_unit: 4294967296"), `requests_per_unit is "4294967296"` + wholeNumber},
		{limit("unit: hour, requests_per_unit: 1,000"), `"000" is not a field here`},
		{limit("unit: hour, unit_multiplier: [2]"), "unit_multiplier is a list" + wholeNumber},
		{limit("unit: hour, unit_multiplier: 0"), k + "unit_multiplier is 0; use 1 to 43800 with this unit"},
		{limit("unit: year, unit_multiplier: 6"), k + "unit_multiplier is 6; use 1 to 5 with this unit"},
		{limit(`unit: hour, name: "a\nb"`), k + "weir: rule "},
		{limit("unit: hour, replaces: [a]"), `an item of replaces is "a"; write its fields`},
		{limit("unit: hour, replaces: [{title: a}]"), `"title" is not a field here`},
		{limit("unit: hour, replaces: [{}]"), k + `replaces has the name ""; give that of another rate_limit`},
		{limit("unit: hour, name: a, replaces: [{name: a}]"), k + `replaces has the name "a"`},
		{strings.Repeat("{key: k, descriptors: [", 4000) + strings.Repeat("]}", 4000), k + "it is nested 17 deep"},
	} {
		assert.Contains(t, "^"+loadError(t, fileOf("{key: first}", c[0])), "^line 4: "+c[1])
	}
}

func TestAMistakeInAFileIsNamed(t *testing.T) {
	for _, c := range [][2]string{
		{"descriptors: []", "there is no domain; add the one that Envoy's filter names"},
		{"\n- domain: shop", "line 2: the file is a list; write its fields"},
		{"domain: shop\n\nlimits:\n  - name: a", `line 3: "limits" is not a field here`},
		{"domain: shop\ndescriptors:\n- key: k\n  rate_limit:\n    unit: day\n    requests_per_unit: many", `line 6: requests_per_unit is "many"`},
		{"domain: shop\ndescriptors: [" + strings.Repeat("k,", 100_001) + "]", "line 2: the lists have more than 100000 items in all"},
		{"# nothing", "the file is empty"},
	} {
		assert.Contains(t, "^"+loadError(t, c[0]), "^"+c[1])
	}
}

func TestTooManyCountersAreRefused(t *testing.T) {
	var nodes []string
	for i := range envoy.MaxCounters + 1 {
		nodes = append(nodes, fmt.Sprintf("{key: k%d, rule: 5/s}", i))
	}
	dir := writeFiles(t, "shop.yaml", fileOf(nodes...))
	_, err := envoy.Load(dir)
	require.ErrorContains(t, err, dir+": there are 401 different pairs of a list of keys and a unit or algorithm; use at most 400")
}

func TestLikelyMistakesAreWarnedOfAndReadAsEnvoysServiceReadsThem(t *testing.T) {
	dir := writeFiles(t, "shop.yaml", `domain: shop
descriptors:
  - key: inside
    rate_limit: {unit: hour, requests_per_unit: 0, shadow_mode: true}
  - key: beside
    rate_limit:
    unit: hour
    replaces:
      - name: a
  - key: above
    shadow_mode: true
    descriptors:
      - key: below
        value:
        rate_limit: {unit: hour, replaces: [{name: free}, {name: fre}]}
  - {key: free, rule: free=unlimited}
`)
	c, err := envoy.Load(dir)
	require.NoError(t, err)
	require.Equal(t, `line 4: shadow_mode is ignored where it stands; check its indentation
line 6: rate_limit is empty; give it a value, or remove it
line 8: replaces is ignored where it stands; check its indentation
line 7: unit is ignored where it stands; check its indentation
line 10: shadow_mode does not reach the descriptors below; put it beside each rate_limit or rule
line 14: value is empty; give it a value, or remove it
line 15: there is no requests_per_unit, so every request is denied; add it
line 15: no limit in this file has the name "fre", so nothing is replaced; check its spelling`,
		strings.ReplaceAll(strings.Join(c.Warnings, "\n"), filepath.Join(dir, "shop.yaml")+": ", ""))
	newRig(t, policy.Store{}).openConfig(c).expect("over none over", "inside=a", "beside=a", "above=a,below=b")

	var nodes []string
	for i := range 150 {
		nodes = append(nodes, fmt.Sprintf("{key: k%d, unit: hour}", i))
	}
	require.Len(t, load(t, nodes...).Warnings, 100)
}

func TestAliasesMergesAndOtherSpellingsAreRead(t *testing.T) {
	c := load(t,
		"{key: &key a, rate_limit: &limit {unit: hour, requests_per_unit: &n 1_000}, metadata: {any: [thing]}, quota_mode: false}",
		"{key: b, value: *key, rate_limit: *limit, detailed_metric: true, value_to_metric: true}",
		"&node {key: c, value: 1.10, shadow_mode: yes, rate_limit: {<<: *limit, requests_per_unit: 0}}",
		"{key: d, descriptors: &list [*node, {key: e, value: true, rate_limit: {unit: day, requests_per_unit: *n}}]}",
		"{key: f, descriptors: *list}",
	)
	require.Empty(t, c.Warnings)
	newRig(t, policy.Store{}).openConfig(c).expect("999 999 0 0 999", "a=x", "b=a", "c=1.10", "d=x,c=1.10", "f=x,e=true")
}

func TestAQuotaIsAPeriodOfADayOrMore(t *testing.T) {
	require.False(t, load(t, "{key: a, rule: 5/23h}", "{key: b, rule: unlimited/month}").HasQuota())
	require.True(t, load(t, "{key: a, rule: 5/23h}", "{key: b, rule: 5/day}").HasQuota())
}

func TestAStoreIsCheckedWithoutBeingOpened(t *testing.T) {
	require.NoError(t, envoy.CheckStore(policy.Store{Dir: "rules"}))
	require.NoDirExists(t, "rules")
	require.ErrorContains(t, envoy.CheckStore(policy.Store{Nodes: 3}), "are for Redis")
}
