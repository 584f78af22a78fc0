package policy_test

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/weir/weir/policy"
)

func decode(t *testing.T, document string) (c policy.Config) {
	t.Helper()
	require.NoError(t, yaml.Unmarshal([]byte(document), &c))
	return c
}

func TestYAMLDecodesAsJSONDoes(t *testing.T) {
	const path = "../../policy/testdata/every-field.json"
	want, err := policy.ReadFile(path)
	require.NoError(t, err)
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, want, decode(t, string(text)))
	assert.Equal(t, want, decode(t, "\ufeff"+strings.ReplaceAll(strings.NewReplacer(`""`, `''`, `"`, "").Replace(string(text)), "\n", "\r\n")),
		"without quotes, where 007 and the time are still text")
}

func TestYAMLAnchorsAndMerges(t *testing.T) {
	c := decode(t, `
limits:
  - &first
    name: a
    match: {tier: 1.10, country: NO}
    rules: &rules
      - 10/s burst 20
  - <<: *first
    name: b
    plans:
      pro: *rules
      free:
`)
	require.NoError(t, c.Validate())
	assert.Equal(t, map[string][]string{"tier": {"1.10"}, "country": {"NO"}}, c.Limits[1].Match)
	assert.Equal(t, c.Limits[0].Rules, c.Limits[1].Plans["pro"])
	assert.Contains(t, c.Limits[1].Plans, "free")
}

func TestAMistakeInYAML(t *testing.T) {
	for document, want := range map[string]string{
		"limits:\n- name: a\n  rule: 1/s":                `limit "a": "rule" is not a field here; use one of`,
		"limits:\n- name: a\n  plans: {pro: [1/moon]}":   `limit "a": plans.pro[0]: weir: rule "1/moon"`,
		"limits:\n- name: a\n  rules: 1/s\n  rules: 2/s": `line 4: mapping key "rules" already defined`,
		"limits:\n- name: a\n  rules: [api: 1/s]":        `limit "a": rules[0]: it is an object; write a rule as text`,
		"just text": "write an object",
	} {
		assert.ErrorContains(t, yaml.Unmarshal([]byte(document), new(policy.Config)), want)
	}
}

func TestTheManualsPoliciesAreValid(t *testing.T) {
	page, err := os.ReadFile("../../docs/policy.md")
	require.NoError(t, err)
	blocks := regexp.MustCompile("(?s)```(?:yaml|json)\n(.*?)```").FindAllSubmatch(page, -1)
	require.NotEmpty(t, blocks)
	for _, block := range blocks {
		assert.NoError(t, decode(t, string(block[1])).Validate())
	}
}
