package kvlimit_test

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/kvlimit"
)

func TestCloudflareRequests(t *testing.T) {
	seen := make(chan string, 1)
	rig := newCFRig(t, kvlimit.CloudflareConfig{}, func(w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, "Bearer "+cfToken, r.Header.Get("Authorization"))
		body, _ := io.ReadAll(r.Body)
		seen <- fmt.Sprintf("%s %s %s", r.Method, r.RequestURI, body)
		cfAnswer(200, `{"success":true}`, "Content-Type", "application/octet-stream")(w, r)
	})
	for key, escaped := range map[string]string{
		"rl:::1:m":               "rl%3A%3A%3A1%3Am",
		"../a/.":                 "..%2Fa%2F.",
		"%2F?a#b +\n":            "%252F%3Fa%23b%20%2B%0A",
		strings.Repeat("é", 256): strings.Repeat("%C3%A9", 256),
	} {
		require.NoError(t, rig.get(t, key))
		assert.Equal(t, "GET "+cfValues+escaped+" ", <-seen)
	}
	for ttl, seconds := range map[time.Duration]int{
		-1: 60, 0: 60, time.Second: 60, time.Minute + 1: 61, 700 * time.Second: 700, math.MaxInt64: math.MaxInt32,
	} {
		require.NoError(t, rig.Put(t.Context(), "k", "7", ttl))
		assert.Equal(t, fmt.Sprintf("PUT %sk?expiration_ttl=%d 7", cfValues, seconds), <-seen)
	}
}

func TestCloudflareRefusesBadInputWithoutACall(t *testing.T) {
	rig := newCFRig(t, kvlimit.CloudflareConfig{}, newCFStaleKV().serve)
	for _, key := range []string{"", ".", "..", "\xff", strings.Repeat("k", 513)} {
		assert.ErrorContains(t, rig.get(t, key), "cannot use the key")
		assert.ErrorContains(t, rig.put(t, key), "cannot use the key")
	}
	assert.ErrorContains(t, rig.Put(t.Context(), "k", strings.Repeat("1", 64<<10+1), 0), "65537 bytes")
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	assert.ErrorIs(t, rig.Put(ctx, "k", "1", 0), context.Canceled)
	assert.Zero(t, rig.calls.Load())
}

func TestCloudflareFailuresAreErrors(t *testing.T) {
	for name, c := range map[string]struct {
		handler http.HandlerFunc
		want    string
	}{
		"no namespace":     {cfAnswer(404, cfRefusal(10013)), "status 404, code 10013: no such namespace"},
		"no route":         {cfAnswer(404, cfRefusal(7003)), "code 7003"},
		"stranger's 404":   {http.NotFound, "check BaseURL"},
		"bad token":        {cfAnswer(401, cfRefusal(10000)), "access refused"},
		"weak token":       {cfAnswer(403, cfRefusal(10000)), "access refused"},
		"200 that failed":  {cfAnswer(200, cfRefusal(10001), "Content-Type", "application/json"), "status 200, code 10001"},
		"web page":         {cfAnswer(200, "<html>Sign in"), "check BaseURL"},
		"no content":       {cfAnswer(204, ""), "status 204"},
		"500, missing key": {cfAnswer(500, cfRefusal(10009)), "the server failed"},
		"502":              {cfAnswer(502, cfToken), "the server failed"},
		"cut short":        {cfAnswer(200, "1", "Content-Length", "2"), "unexpected EOF"},
		"bad Location":     {cfAnswer(302, "", "Location", "/%zz"+cfToken), "[hidden]"},
		"endless": {func(w http.ResponseWriter, _ *http.Request) {
			for err := error(nil); err == nil; {
				_, err = w.Write(make([]byte, 4096))
			}
		}, "longer than 64 KiB"},
	} {
		t.Run(name, func(t *testing.T) {
			rig := newCFRig(t, kvlimit.CloudflareConfig{}, c.handler)
			limiter, err := kvlimit.New(kvlimit.Config{Store: rig})
			require.NoError(t, err)
			_, checkErr := limiter.Check(t.Context(), "203.0.113.9", "curl")
			for _, err := range []error{rig.get(t, "k"), rig.put(t, "k"), checkErr} {
				assert.ErrorContains(t, err, c.want)
				assert.NotContains(t, fmt.Sprintf("%v %#v", err, err), cfToken)
			}
		})
	}
}

func TestCloudflareFollowsNoRedirect(t *testing.T) {
	other := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		t.Error("the redirect was followed")
	}))
	defer other.Close()
	client := new(http.Client)
	rig := newCFRig(t, kvlimit.CloudflareConfig{Client: client}, cfAnswer(307, "", "Location", other.URL))
	assert.Equal(t, 307, cfError(t, rig.get(t, "k")).Status)
	assert.Equal(t, 307, cfError(t, rig.put(t, "k")).Status)
	assert.Nil(t, client.CheckRedirect, "the caller's client was changed")
}

func TestCloudflareTimeout(t *testing.T) {
	hang := func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }
	hangInBody := func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).Flush()
		hang(w, r)
	}
	for _, handler := range []http.HandlerFunc{hang, hangInBody} {
		rig := newCFRig(t, kvlimit.CloudflareConfig{Timeout: 50 * time.Millisecond}, handler)
		assert.ErrorIs(t, rig.get(t, "k"), context.DeadlineExceeded)
	}
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		_, _, err := newCFInMemory(t, hang).Get(t.Context(), "k")
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.Equal(t, 5*time.Second, time.Since(start))
	})
}

func TestCloudflareStaleReadsUnderCount(t *testing.T) {
	kv := newCFStaleKV()
	rig := newCFRig(t, kvlimit.CloudflareConfig{}, kv.serve)
	one := 1
	// Each call is on a new limiter, which remembers nothing.
	allowed := func() bool {
		limiter, err := kvlimit.New(kvlimit.Config{Store: rig, PerMinute: &one, Clock: &rig.clock})
		require.NoError(t, err)
		result, err := limiter.Check(t.Context(), "203.0.113.9", "curl")
		require.NoError(t, err)
		return result.Allowed
	}
	assert.True(t, allowed())
	assert.True(t, allowed(), "the first write is not visible yet")
	kv.propagate()
	assert.False(t, allowed())
}

func TestCloudflareConfigErrors(t *testing.T) {
	type config = kvlimit.CloudflareConfig
	for _, c := range []struct {
		field string
		spoil func(*config)
	}{
		{"AccountID", func(c *config) { c.AccountID = "" }},
		{"NamespaceID", func(c *config) { c.NamespaceID = "../" + cfToken }},
		{"Token", func(c *config) { c.Token = "" }},
		{"Token", func(c *config) { c.Token = "Bearer " + cfToken }},
		{"BaseURL", func(c *config) { c.BaseURL = "127.0.0.1" }},
		{"BaseURL", func(c *config) { c.BaseURL = "http://" + cfToken + "@127.0.0.1" }},
		{"BaseURL", func(c *config) { c.BaseURL += "?" + cfToken }},
		{"Timeout", func(c *config) { c.Timeout = -1 }},
		{"CallsPer5Minutes", func(c *config) { c.CallsPer5Minutes = -1 }},
		{"CallsPer5Minutes", func(c *config) { c.CallsPer5Minutes = 1_000_001 }},
	} {
		config := cfConfig("http://127.0.0.1")
		c.spoil(&config)
		_, err := kvlimit.NewCloudflareStore(config)
		require.ErrorContains(t, err, "CloudflareConfig."+c.field)
		assert.NotContains(t, err.Error(), cfToken)
	}
}

func TestCloudflareTokenIsNeverPrinted(t *testing.T) {
	config := cfConfig("http://127.0.0.1")
	config.Client = new(http.Client)
	store, err := kvlimit.NewCloudflareStore(config)
	require.NoError(t, err)
	var out strings.Builder
	for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%q", "%d"} {
		fmt.Fprintf(&out, strings.Repeat(verb, 3), config, &config, store)
	}
	slog.New(slog.NewTextHandler(&out, nil)).Info("", "config", config, "store", store)
	slog.New(slog.NewJSONHandler(&out, nil)).Info("", "config", config, "store", store)
	assert.NotContains(t, out.String(), cfToken)
	assert.Equal(t, 14, strings.Count(out.String(), "[hidden]"))
}
