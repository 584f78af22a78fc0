package main

import (
	"encoding/json"
	"io"
	"net/http"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/monitor"
)

func TestConcurrencyRuleIsRefusedWhereItCannotWork(t *testing.T) {
	const rule, upstream = "--rule=20/10m concurrent", "--upstream=http://127.0.0.1:3000"
	for want, args := range map[string][]string{
		"add --upstream":              {"proxy", rule, "--rule=1/s"},
		"in flight; keep one":         {"proxy", rule, "--rule=5/1h concurrent", upstream},
		"--state has nothing to keep": {"proxy", rule, upstream, "--state", filepath.Join(t.TempDir(), "state")},
		`duplicate name "concurrent"`: {"proxy", rule, "--rule=concurrent=1/s", upstream},
		`rule "20/10m concurrent" limits requests in flight, and a replay`: {"simulate", rule, "--generate=edge"},
		`rule "5/10m concurrent" limits requests in flight, and a replay`:  {"simulate", "--rule=1/s", "--compare=1/s+5/10m concurrent", "--generate=edge"},
	} {
		status, _, stderr := runOnce(args...)
		assert.Equal(t, 2, status, args)
		assert.Contains(t, stderr, want)
	}
}

// startStreamer starts an upstream that keeps each response to /stream open.
func startStreamer(t *testing.T) string {
	return startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/stream" {
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
		}
	})
}

const getStream = "GET /stream HTTP/1.1\r\nHost: test\r\n\r\n"

func TestConcurrencyRuleBesideARate(t *testing.T) {
	for _, shadow := range []bool{false, true} {
		args := []string{"--rule=1/10m concurrent", "--rule=5/day token", "--header-style=ietf", "--upstream", startStreamer(t), "--state", filepath.Join(t.TempDir(), "state")}
		want := http.StatusTooManyRequests
		if shadow {
			args, want = append(args, "--shadow"), http.StatusOK
		}
		base, debug := startWithDebugPage(t, io.Discard, args...)
		readUntil(t, send(t, base, getStream), "200 OK")
		for range 2 {
			status, header, _ := fetchWith(t, base, nil)
			assert.Equal(t, want, status)
			assert.Contains(t, header.Values("RateLimit-Policy"), `"concurrent";q=1;qu="concurrent-requests"`)
		}

		_, body := fetch(t, debug+"?format=json")
		var page struct{ Limiters []monitor.Snapshot }
		require.NoError(t, json.Unmarshal([]byte(body), &page))
		require.Len(t, page.Limiters, 2)
		rates, inFlight := page.Limiters[0], page.Limiters[1]
		assert.Equal(t, []string{"proxy", "proxy-concurrent"}, []string{rates.Name, inFlight.Name})
		assert.EqualValues(t, 2, inFlight.Rules[0].Denied.Total()+inFlight.Rules[0].Shadowed.Total())
		assert.Equal(t, shadow, rates.Rules[0].Allowed > 1, "a request that is turned away spends none of the rate")
	}
}

// This takes real time, since the proxy has real connections. A place lapses within two holds.
func TestStreamThatOutlivesItsHoldKeepsItsPlace(t *testing.T) {
	const hold = time.Second
	for name, rules := range map[string][]string{
		"alone":         {"--rule=1/1s concurrent"},
		"beside a rate": {"--rule=1/1s concurrent", "--rule=5/day token"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			base, _ := startProxy(t, append(rules, "--upstream", startStreamer(t))...)
			stream := send(t, base, getStream)
			readUntil(t, stream, "200 OK")
			for began := time.Now(); time.Since(began) < 3*hold; time.Sleep(hold / 10) {
				status, _ := fetch(t, base)
				require.Equal(t, http.StatusTooManyRequests, status, "after %v", time.Since(began))
			}
			require.NoError(t, stream.Close())
			require.Eventually(t, func() bool {
				status, _ := fetch(t, base)
				return status == http.StatusOK
			}, time.Minute, 5*time.Millisecond)
		})
	}
}

func TestRequestThatTheRateDeniesIsNotCountedInFlight(t *testing.T) {
	base, debug := startWithDebugPage(t, io.Discard, "--rule=9/10m concurrent", "--rule=2/day token", "--upstream", startStreamer(t))
	for range 20 {
		fetch(t, base)
	}
	_, body := fetch(t, debug+"?format=json")
	var page struct{ Limiters []monitor.Snapshot }
	require.NoError(t, json.Unmarshal([]byte(body), &page))
	rates, inFlight := page.Limiters[0], page.Limiters[1]
	assert.EqualValues(t, 2, rates.Rules[0].Allowed)
	assert.EqualValues(t, 18, rates.Rules[0].Denied.Total())
	assert.EqualValues(t, 2, inFlight.Rules[0].Allowed)
	assert.Zero(t, inFlight.Rules[0].Denied.Total())
	assert.LessOrEqual(t, int(inFlight.Refunds), 2, "only a request that passed has a place to release")
}
