package httplimit_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/httplimit"
)

func exempting(t *testing.T, c httplimit.ExemptConfig) func(*http.Request) bool {
	t.Helper()
	exempt, err := httplimit.Exempt(c)
	require.NoError(t, err)
	return exempt
}

func TestExemptRequestIsNeitherChargedNorToldOfAQuota(t *testing.T) {
	l, _ := limiterOf(t, "1/min")
	h := limited(t, httplimit.Config{Backend: l, Exempt: exempting(t, httplimit.ExemptConfig{Paths: []string{"/health"}})})
	for _, want := range []int{http.StatusOK, http.StatusTooManyRequests} {
		w := record(h, someone, "/health")
		assert.Equal(t, "served", w.Body.String())
		assert.Empty(t, w.Header().Get("RateLimit"))
		assert.Equal(t, want, record(h, someone, "/").Code)
	}
}

func TestExemptPathsLeadNowhereElse(t *testing.T) {
	exempt := exempting(t, httplimit.ExemptConfig{Paths: []string{"/health", "/static/", "/café"}})
	for want, targets := range map[bool][]string{
		true: {"/health", "/health/", "/health/db?x=../", "/static/a.css", "/caf%C3%A9/menu", "http://example.com/health"},
		false: {
			"/", "/healthy", "/Health", "/static", "/api/health", "/api?/health", "/api/../health", "//health", "/health%2Fdb", "/health%2fdb|",
			"/health/../api", "/health/%2e%2e/api", "/health/..%2fapi", "/health/..;/api", "/health/%252e%252e/api", `/health/.%5c..%5capi`,
		},
	} {
		for _, target := range targets {
			assert.Equal(t, want, exempt(httptest.NewRequest(http.MethodGet, target, nil)), target)
		}
	}
}

func TestOnlyARealPreflightIsExempt(t *testing.T) {
	exempt := exempting(t, httplimit.ExemptConfig{Preflights: true})
	request := func(method, body string, names ...string) *http.Request {
		r := httptest.NewRequest(method, "/", strings.NewReader(body))
		for _, name := range names {
			r.Header.Set(name, "x")
		}
		return r
	}
	const origin, asked = "Origin", "Access-Control-Request-Method"
	assert.True(t, exempt(request(http.MethodOptions, "", origin, asked)))
	assert.False(t, exempt(request(http.MethodOptions, "", origin)))
	assert.False(t, exempt(request(http.MethodOptions, "", asked)))
	assert.False(t, exempt(request(http.MethodOptions, "body", origin, asked)))
	chunked := request(http.MethodOptions, "body", origin, asked)
	chunked.ContentLength = -1
	assert.False(t, exempt(chunked))
	assert.False(t, exempt(request(http.MethodPut, "", origin, asked)))
	assert.False(t, exempting(t, httplimit.ExemptConfig{})(request(http.MethodOptions, "", origin, asked)))
}

func TestExemptAddressesCannotBeForged(t *testing.T) {
	exempt := exempting(t, httplimit.ExemptConfig{
		Addresses: []string{"10.0.0.0/8", " 203.0.113.7", "2001:db8::1", "64:ff9b::198.51.100.0/120"},
		IP:        httplimit.IPConfig{TrustedProxies: []string{"10.0.0.1", "unix"}},
	})
	for _, c := range []struct {
		peer      string
		forwarded []string
		want      bool
	}{
		{"10.9.9.9:1", nil, true},
		{"10.0.0.1:1", nil, true},
		{"10.0.0.1:1", []string{"192.0.2.1, 203.0.113.7"}, true},
		{"[2001:db8::1]:1", nil, true},
		{"[64:ff9b::203.0.113.7]:1", nil, true},
		{"[64:ff9b::198.51.100.7]:1", nil, true},
		{"[2001:db8::2]:1", nil, false},
		{"192.0.2.1:1", []string{"10.9.9.9"}, false},
		{"10.0.0.1:1", []string{"10.9.9.9, 192.0.2.1"}, false},
		{"10.0.0.1:1", []string{"unknown"}, false},
		{"10.0.0.1:1", []string{"192.0.2.1" + strings.Repeat(",10.0.0.1", 64)}, false},
		{"@", nil, false},
	} {
		assert.Equal(t, c.want, exempt(&http.Request{RemoteAddr: c.peer, Header: http.Header{xff: c.forwarded}}), "%+v", c)
	}
}

func TestBadExemptConfig(t *testing.T) {
	for _, path := range []string{"", "health", "http://a/b", "/a?b", "/a/*", "/a/../b", "/%zz"} {
		_, err := httplimit.Exempt(httplimit.ExemptConfig{Paths: []string{path}})
		assert.ErrorContains(t, err, "such as /health", path)
	}
	_, err := httplimit.Exempt(httplimit.ExemptConfig{Addresses: []string{"office"}})
	require.ErrorContains(t, err, `"office" is not valid`)
	_, err = httplimit.Exempt(httplimit.ExemptConfig{IP: httplimit.IPConfig{IPv6Prefix: 200}})
	require.ErrorContains(t, err, "IPv6Prefix")
}
