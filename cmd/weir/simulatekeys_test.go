package main

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	loggedToken   = "sk_live_4eC39HqLyjWDarjtT1zdp7dc"
	digestPattern = `key:[0-9a-f]{12}`
)

func tokenLines(seconds ...int) (lines []string) {
	for _, s := range seconds {
		lines = append(lines, fmt.Sprintf(`{"ts":%d,"api_key":%q,"peer":"2001:db8::1","path":"/a|b"}`+"\n", 1767225600+s, loggedToken))
	}
	return lines
}

// everyOutput returns what a replay prints as text and as JSON, and its page.
func everyOutput(t *testing.T, args ...string) []string {
	args = append(args, "--rule", "1/h", "--html", "page.html")
	_, text, textErrors := simulate(t, args...)
	_, object, warnings := simulate(t, append(args, "--json")...)
	page, err := os.ReadFile("page.html")
	require.NoError(t, err)
	return []string{text + textErrors, object + warnings, string(page)}
}

func TestSimulateHidesKeysUnlessAsked(t *testing.T) {
	t.Chdir(t.TempDir())
	writeLog(t, "a.log", strings.Join(tokenLines(1, 2), "")+`{"ts":"never","api_key":"other-secret","peer":"192.0.2.9"}`)
	for _, output := range everyOutput(t, "a.log") {
		assert.NotContains(t, output, loggedToken)
		assert.NotContains(t, output, "other-secret")
		assert.Regexp(t, digestPattern, output)
		assert.Contains(t, output, "192.0.2.9")
	}
	assert.Contains(t, everyOutput(t, "a.log")[0], "--show-keys")
	for _, output := range everyOutput(t, "a.log", "--show-keys") {
		assert.NotContains(t, output, "--show-keys")
		assert.Contains(t, output, loggedToken)
		assert.Contains(t, output, "other-secret")
	}
}

func TestSimulateShowsOnlyTheAddressesOfAJoinedKey(t *testing.T) {
	t.Chdir(t.TempDir())
	writeLog(t, "a.log", strings.Join(tokenLines(1, 2), ""))
	for key, want := range map[string]string{
		"ip":                    `2001:db8::/64`,
		"ip,path":               `2001:db8::/64\|` + digestPattern,
		"path,ip,field:api_key": digestPattern + `\|2001:db8::/64\|` + digestPattern,
		"header:Api-Key,ip":     digestPattern + `\|2001:db8::/64`,
		"path":                  digestPattern,
	} {
		r := simulateJSON(t, "--rule", "1/h", "--ip-field", "peer", "--key", key, "a.log")
		assert.Regexp(t, "^"+want+"$", r.Policies[0].MostDenied[0].Key, key)
	}
}

func TestSimulateDigestsDependOnTheRequestsAlone(t *testing.T) {
	t.Chdir(t.TempDir())
	digest := func(files ...string) string {
		return simulateJSON(t, append(files, "--rule", "1/h")...).Policies[0].MostDenied[0].Key
	}
	lines := tokenLines(1, 2, 3, 4)
	writeLog(t, "whole.log", strings.Join(lines, ""))
	writeLog(t, "other.log", strings.Join(tokenLines(1, 2, 3, 5), ""))
	slices.Reverse(lines)
	writeLog(t, "b.log", lines[0]+lines[2])
	writeLog(t, "a.log", strings.ReplaceAll(lines[1]+lines[3], "\n", "\r\n"))
	assert.Equal(t, digest("whole.log"), digest("b.log", "a.log"))
	assert.NotEqual(t, digest("whole.log"), digest("other.log"))
}

func TestSimulateErrorsHoldNoToken(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, text := range []string{
		"token " + loggedToken,
		`{"ts":"never","api_key":"` + loggedToken + `"}`,
		`{"ts":1767225600,"query":{"` + loggedToken + `":true}}`,
		loggedToken + ",a,b\n1767225600,a,b\n",
		"time,key\n03/04/2026 10:00:00 " + loggedToken[:16] + ",a\n",
	} {
		writeLog(t, "a.log", text)
		status, _, stderr := simulate(t, "--rule", "1/h", "a.log")
		assert.Equal(t, 1, status, text)
		assert.NotContains(t, stderr, loggedToken[:16])
	}
}
