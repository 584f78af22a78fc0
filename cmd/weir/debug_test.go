package main

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/monitor"
)

func startWithDebugPage(t *testing.T, stderr io.Writer, args ...string) (base, debug string) {
	t.Helper()
	stdout, _ := launchProxy(t, stderr, append(args, "--debug-listen", "localhost:0")...)
	return announcedURL(t, stdout), announced(t, stdout, "debug page")
}

func snapshot(t *testing.T, debug string) monitor.Snapshot {
	t.Helper()
	_, body := fetch(t, debug+"?format=json")
	var page struct{ Limiters []monitor.Snapshot }
	require.NoError(t, json.Unmarshal([]byte(body), &page))
	require.Len(t, page.Limiters, 1)
	return page.Limiters[0]
}

func TestDebugAddressMustBeLoopback(t *testing.T) {
	for addr, want := range map[string]string{
		"127.0.0.2:1": "127.0.0.2:1", "[::1]:1": "[::1]:1", "LocalHost:1": "127.0.0.1:1",
		"": "", ":1": "", "0.0.0.0:1": "", "[::]:1": "", "192.0.2.1:1": "", "localhost.example:1": "",
		"127.0.0.1": "", "127.0.0.1:http": "",
	} {
		o, err := parseProxyFlags([]string{"--rule", "1/s", "--debug-listen", addr})
		if want == "" {
			assert.ErrorContains(t, err, "write a loopback HOST:PORT", addr)
		} else if assert.NoError(t, err) {
			assert.Equal(t, want, o.debugListen)
		}
	}
}

func TestDebugPageRefusesForeignHosts(t *testing.T) {
	_, debug := startWithDebugPage(t, io.Discard, "--rule", "1/day token")
	for want, hosts := range map[int][]string{
		http.StatusOK:        {"localhost", "localhost:9", "127.0.0.1:9", "[::1]", "[::1]:9"},
		http.StatusForbidden: {"evil.example", "localhost.evil.example", "127.0.0.1.evil.example:9", "0.0.0.0:9", "192.0.2.1"},
	} {
		for _, host := range hosts {
			status, _, _ := fetchWith(t, debug, http.Header{"Host": {host}})
			assert.Equal(t, want, status, host)
		}
	}
}

func TestDebugPageCountsDenials(t *testing.T) {
	base, debug := startWithDebugPage(t, io.Discard, "--rule", "1/day token")
	for range 3 {
		_, body := fetch(t, base+"?format=json")
		assert.NotContains(t, body, "limiters", "the page is not on the public address")
	}
	s := snapshot(t, debug)
	assert.EqualValues(t, 1, s.Rules[0].Allowed)
	assert.Equal(t, []monitor.KeyCount{{Key: "127.0.0.1", Denials: 2}}, s.Top.Keys)
}

func TestShadowCountsAndLogsButDeniesNothing(t *testing.T) {
	stderr, logged := captureLog(t)
	base, debug := startWithDebugPage(t, stderr, "--rule", "1/day token", "--shadow", "--key", "header:X-Api-Key")
	for range 3 {
		status, header, _ := fetchWith(t, base, http.Header{"X-Api-Key": {"secret"}})
		assert.Equal(t, http.StatusOK, status)
		assert.Empty(t, header.Get("RateLimit")+header.Get("Retry-After"))
	}
	s := snapshot(t, debug)
	assert.EqualValues(t, 2, s.Rules[0].Shadowed.Limited)
	require.Len(t, s.Top.Keys, 1)
	assert.Regexp(t, `^key:[0-9a-f]{12}$`, s.Top.Keys[0].Key)
	assert.Contains(t, logged(), s.Top.Keys[0].Key)
	assert.NotContains(t, logged(), "secret")
}

func TestAKeyIsHiddenUnlessAskedForAndCanBeLookedUp(t *testing.T) {
	const key = "/reset/secret"
	for flag, shown := range map[string]bool{"--show-keys": true, "--show-keys=false": false} {
		stderr, logged := captureLog(t)
		base, debug := startWithDebugPage(t, stderr, "--rule", "1/day token", "--shadow", "--key", "path", flag)
		for range 2 {
			fetch(t, base+key)
		}
		listed := snapshot(t, debug).Top.Keys[0].Key
		assert.Equal(t, shown, listed == key, listed)
		assert.Equal(t, shown, strings.Contains(logged(), key))

		res, err := http.PostForm(debug, url.Values{"key": {key}})
		require.NoError(t, err)
		page, err := io.ReadAll(res.Body)
		require.NoError(t, errors.Join(err, res.Body.Close()))
		assert.Equal(t, http.StatusOK, res.StatusCode)
		_, plain := fetch(t, debug)
		assert.Greater(t, strings.Count(string(page), listed), strings.Count(plain, listed))
	}
}

func TestShadowSendsHeadersOnRequest(t *testing.T) {
	base, _ := startProxy(t, "--rule", "1/day token", "--shadow", "--header-style", "legacy")
	_, header, _ := fetchWith(t, base, nil)
	assert.Equal(t, "1", header.Get("X-RateLimit-Limit"))
}

// A scraper would take a 200 for success.
func TestDebugPageDoesNotPassForMetrics(t *testing.T) {
	_, debug := startWithDebugPage(t, io.Discard, "--rule", "1/day token")
	status, body := fetch(t, debug+"/metrics")
	assert.Equal(t, http.StatusNotFound, status)
	assert.Contains(t, body, "format=json")
}
