package gateways

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// This file has the scenes for what only nginx's configuration has to see to.

var nginxScenes = map[string]scene{
	"try_files charges once":  redirectChargesOnce(`try_files $uri /fallback;`, "/pages/a", "/fallback"),
	"a name charges once":     redirectChargesOnce(`try_files $uri @named;`, "/pages/a", "/named"),
	"index charges once":      redirectChargesOnce(`index /fallback;`, "/pages/", "/fallback"),
	"error_page charges once": redirectChargesOnce(`error_page 403 = @weir; error_page 404 = /fallback;`, "/pages/a", "/fallback"),
	"two redirects charge once": redirectChargesOnce(`try_files $uri /pages/b; location = /pages/b { try_files $uri /fallback; }`,
		"/pages/a", "/fallback"),

	"its own 403 stays one":                         nginxsOwn403StaysOne,
	"the server's proxy settings leave weir alone":  proxySettingsLeaveWeirAlone,
	"one connection to weir serves, without a body": oneConnectionServesWithoutABody,
}

// addToServer puts directives in nginx's server block.
func (s *site) addToServer(t *testing.T, directives string) {
	t.Helper()
	s.config = replace(t, s.config, "location / {", directives+"\nlocation / {")
}

// redirectChargesOnce returns a scene in which only a redirect by the directives can take target to
// the application, which then sees the path landing.
func redirectChargesOnce(directives, target, landing string) scene {
	return func(t *testing.T, s *site) {
		s.addToServer(t, `
			location /pages/ { root .; `+directives+` }
			location @named { rewrite ^ /named break; proxy_pass http://127.0.0.1:3000; }`)
		s.open(t)
		for used := 1; used <= 3; used++ {
			r := s.get(t, alice, target)
			require.Equal(t, http.StatusOK, r.status)
			assert.Equal(t, landing, r.body)
			assert.Equal(t, used, s.used(t, alice, target))
			assert.Regexp(t, fmt.Sprintf(`^"pages";r=%d;t=\d+$`, 3-used), r.list("RateLimit"))
			assert.Equal(t, `"pages";q=3;w=86400`, r.list("RateLimit-Policy"))
		}
		assert.Equal(t, http.StatusTooManyRequests, s.get(t, alice, target).status)
		assert.Len(t, s.app.take(), 3)
		assert.NotContains(t, s.front.Output(), "[warn]")
	}
}

func nginxsOwn403StaysOne(t *testing.T, s *site) {
	// One is refused before weir is asked, and the other after, as a directory without an index.
	s.addToServer(t, `location /pages/denied { deny all; } location /pages/ { alias ./; }`)
	s.open(t)
	for target, used := range map[string]bool{"/pages/denied": false, "/pages/": true} {
		r := s.get(t, alice, target)
		assert.Equal(t, http.StatusForbidden, r.status, target)
		assert.Empty(t, r.header.Values("Retry-After"), target)
		assert.Equal(t, used, r.list("RateLimit") != "", target)
	}
	assert.Equal(t, http.StatusNotFound, s.get(t, alice, "/_weir").status, "clients cannot ask weir themselves")
}

func proxySettingsLeaveWeirAlone(t *testing.T, s *site) {
	s.config = "proxy_cache_path cache keys_zone=pages:1m;\n" + s.config
	s.addToServer(t, `proxy_cache pages; proxy_cache_valid 1h; proxy_intercept_errors on;`)
	s.open(t)
	assert.Equal(t, http.StatusForbidden, s.get(t, bob, "/pages/private").status)
	s.app.take()

	for range 3 {
		require.Equal(t, http.StatusOK, s.get(t, alice, "/pages/a").status)
	}
	assert.Len(t, s.app.take(), 1, "the rest come from the cache")
	r := s.get(t, alice, "/pages/a")
	assert.Equal(t, http.StatusTooManyRequests, r.status)
	assert.NotEmpty(t, r.list("Retry-After"))
}

func oneConnectionServesWithoutABody(t *testing.T, s *site) {
	var connections, questions atomic.Int32
	relay := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: s.weir.Addr})
	tap := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		questions.Add(1)
		if !assert.Zero(t, r.ContentLength, "the length of a body sent to weir") {
			panic(http.ErrAbortHandler) // or both sides would wait for it
		}
		relay.ServeHTTP(w, r)
	}))
	tap.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			connections.Add(1)
		}
	}
	tap.Start()
	defer tap.Close()
	s.weirAddr = tap.Listener.Addr().String()
	s.config = replace(t, s.config, "location / {", "location / { client_max_body_size 4m;")
	s.open(t)

	large := strings.Repeat("a", 2<<20) // over nginx's default limit
	sized, chunked := login(alice), login(alice)
	sized.headers, sized.body = []string{"Content-Length: " + strconv.Itoa(len(large))}, large
	chunked.headers, chunked.body = []string{"Transfer-Encoding: chunked"}, "5\r\nhello\r\n0\r\n\r\n"
	require.Equal(t, http.StatusOK, s.send(t, sized).status)
	require.Equal(t, http.StatusOK, s.send(t, chunked).status)
	visits := s.app.take()
	require.Len(t, visits, 2)
	assert.True(t, visits[0].body == large, "the application got %d bytes", len(visits[0].body))
	assert.Equal(t, "hello", visits[1].body)

	for range 3 {
		require.Equal(t, http.StatusTooManyRequests, s.send(t, chunked).status)
	}
	assert.EqualValues(t, 6, questions.Load(), "with the one that found the site open")
	assert.EqualValues(t, 1, connections.Load())
}
