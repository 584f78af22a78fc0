package kvlimit

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/weirtest"
)

type formReply struct {
	status           int
	retryAfter, body string
}

// serveForm starts a guarded server, and returns a function that posts to it.
func serveForm(t *testing.T, store Store, c MiddlewareConfig) func(ua string) formReply {
	t.Helper()
	limit, err := limiterFor(t, Config{Store: store, PerMinute: limitOf(1)}).Middleware(c)
	require.NoError(t, err)
	server := httptest.NewServer(limit(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusAccepted)
	})))
	t.Cleanup(server.Close)
	return func(ua string) formReply {
		r, err := http.NewRequestWithContext(t.Context(), http.MethodPost, server.URL, nil)
		require.NoError(t, err)
		r.Header.Set("User-Agent", ua)
		r.Header.Set("CF-Connecting-IP", "2001:db8::1")
		reply, err := server.Client().Do(r)
		require.NoError(t, err)
		defer reply.Body.Close()
		body, err := io.ReadAll(reply.Body)
		require.NoError(t, err)
		return formReply{reply.StatusCode, reply.Header.Get("Retry-After"), string(body)}
	}
}

func TestMiddlewareKeysAndDenies(t *testing.T) {
	proxied, err := httplimit.ClientIP(httplimit.IPConfig{
		TrustedProxies: []string{"127.0.0.1"}, Header: "CF-Connecting-IP", IPv6Prefix: 128,
	})
	require.NoError(t, err)
	for address, ip := range map[string]httplimit.KeyFunc{"127.0.0.1": nil, "2001:db8::1": proxied} {
		store := &mapStore{}
		post := serveForm(t, store, MiddlewareConfig{IP: ip})
		require.Equal(t, formReply{status: 202}, post("a"))
		problem := httplimit.Problem(weir.Decision{RetryAfter: time.Minute})
		require.Equal(t, formReply{429, "60", string(problem)}, post("a"))
		require.Equal(t, "rl:"+address+":e40c292c:m:28333340", store.puts[0].Key)
	}
}

func TestMiddlewareCeiling(t *testing.T) {
	ceiling, err := weir.New(weir.Config{
		Rules: []weir.Rule{weir.FixedWindow(2, 10*time.Minute)}, Clock: weirtest.NewClock(windowStart),
	})
	require.NoError(t, err)
	defer ceiling.Close()
	store := &mapStore{}
	post := serveForm(t, store, MiddlewareConfig{
		Ceiling: ceiling,
		Denied:  func(w http.ResponseWriter, _ *http.Request, _ weir.Decision) { w.WriteHeader(http.StatusTeapot) },
	})
	require.Equal(t, 202, post("a").status)
	require.Equal(t, 202, post("b").status)
	require.Equal(t, formReply{418, "600", ""}, post("c"))
	require.Equal(t, 4, store.gets)
}

func TestMiddlewareWhenTheStoreFails(t *testing.T) {
	broken := errors.New("broken")
	store := &mapStore{before: func(context.Context, string, string) error { return broken }}
	for open, status := range map[bool]int{false: 503, true: 202} {
		told := make(chan error, 2)
		post := serveForm(t, store, MiddlewareConfig{FailOpen: open, OnError: func(_ *http.Request, err error) { told <- err }})
		reply := post("a")
		require.Equal(t, status, reply.status)
		require.NotContains(t, reply.body, "broken")
		require.Len(t, told, 1)
		require.ErrorIs(t, <-told, broken)
		require.Equal(t, 400, post(strings.Repeat("a", maxAgentBytes+1)).status, "bad input never fails open")
	}
}
