package policy_test

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/policy"
)

func (r *rig) handler(attributes func(*http.Request) (attrs, error), next http.HandlerFunc) http.Handler {
	r.t.Helper()
	limit, err := r.Middleware(httplimit.Config{OnError: func(*http.Request, error) {}}, attributes)
	require.NoError(r.t, err)
	if next == nil {
		next = func(http.ResponseWriter, *http.Request) {}
	}
	return limit(next)
}

// send makes a request such as "GET /a" from a peer, with headers such as "Name: value".
func send(h http.Handler, line, peer string, headers ...string) *httptest.ResponseRecorder {
	method, target, _ := strings.Cut(line, " ")
	r, w := httptest.NewRequest(method, target, nil), httptest.NewRecorder()
	r.RemoteAddr = peer + ":1234"
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		r.Header.Add(name, value)
	}
	h.ServeHTTP(w, r)
	return w
}

func TestAnHTTPRequestHasItsAttributes(t *testing.T) {
	r := open(t, `{"name": "l", "match": {"method": "POST", "host": "api.example.com", "path": "/v1/*", "header:x-tier": "b*"},
		"key": ["ip", "path", "user-agent", "header:X-Key", "header:host"], "rules": "9/day"}`)
	h := r.handler(nil, nil)
	for _, path := range []string{"/v1/a", "/x/../v1/%61/?q=1"} {
		send(h, "POST http://API.example.com:81"+path, "[2001:db8::1]", "X-Tier: beta", "X-Tier: c", "User-Agent: curl", "X-Key: k")
	}
	assert.Equal(t, []string{"l 9/day calendar: 2"}, r.usage(attrs{
		"method": "POST", "host": "api.example.com", "path": "/v1/a", "header:X-Tier": "b", "ip": "2001:db8::2",
		"user-agent": "curl", "header:x-key": "k", "header:Host": "api.example.com:81",
	}))
}

func TestOnlyATrustedProxySetsAnAttribute(t *testing.T) {
	r := openDocument(t, `{"trusted_proxies": "10.0.0.0/8", "attribute_headers": {"tenant": "x-tenant", "plan": "X-Plan"},
		"limits": [{"name": "l", "key": "tenant", "rules": "1/day", "plans": {"pro": "9/day"}}]}`)
	h := r.handler(nil, nil)
	forged := []string{"X-Tenant: acme", "X-Plan: pro", "Tenant: acme", "X-Forwarded-For: 10.0.0.1"}
	assert.Equal(t, http.StatusOK, send(h, "GET /", "192.0.2.1", forged...).Code)
	assert.Equal(t, http.StatusTooManyRequests, send(h, "GET /?plan=pro", "192.0.2.1", forged...).Code)
	assert.Equal(t, http.StatusTooManyRequests, send(h, "GET /", "10.0.0.1", "X-Forwarded-For: 198.51.100.1, 192.0.2.1").Code)
	for range 2 {
		assert.Equal(t, http.StatusOK, send(h, "GET /", "10.0.0.1", "X-Tenant: forged", "X-Tenant: acme", "X-Plan: pro").Code)
	}
	assert.Equal(t, http.StatusBadRequest, send(h, "GET /", "10.0.0.1", "X-Plan: gold").Code)
	assert.Equal(t, []string{"l 1/day calendar: 2"}, r.usage(attrs{"tenant": "acme"}))

	own := r.handler(func(*http.Request) (attrs, error) { return attrs{"tenant": "own", "plan": ""}, nil }, nil)
	assert.Equal(t, http.StatusOK, send(own, "GET /", "10.0.0.1", forged...).Code)
	assert.Equal(t, http.StatusTooManyRequests, send(own, "GET /", "10.0.0.1", forged...).Code, "the program's attributes come last")
	failing := r.handler(func(*http.Request) (attrs, error) { return nil, errors.New("no") }, nil)
	assert.Equal(t, http.StatusBadRequest, send(failing, "GET /", "198.51.100.9").Code)
}

func TestAHandlerSettlesAcrossAReload(t *testing.T) {
	const tokens, places = `{"name": "tokens", "cost": "n", "rules": "100/day"}`, `{"name": "places", "rules": "1/1m concurrent"}`
	const ceiling = `{"name": "ceiling", "cost": "n", "rules": "60/day", "hidden": true}, {"name": "trial", "rules": "1/day", "shadow": true}`
	r := open(t, places+","+tokens+","+ceiling)
	h := r.handler(func(*http.Request) (attrs, error) { return attrs{"n": "50"}, nil }, func(_ http.ResponseWriter, request *http.Request) {
		r.reload(ceiling + "," + strings.Replace(tokens, `"n"`, `"renamed", "default_cost": 1`, 1) + "," + places)
		r.deny(attrs{"n": "1"}, "places")
		assert.NoError(t, r.Settle(request.Context(), "n", 20))
		assert.ErrorContains(t, r.Settle(request.Context(), "tokens", 1), "settled already")
		assert.ErrorContains(t, r.Settle(request.Context(), "m", 1), "nothing to settle")
	})
	passed := send(h, "GET /", "192.0.2.1")
	assert.Equal(t, http.StatusOK, passed.Code)
	assert.Contains(t, passed.Header().Get("RateLimit-Policy"), `"tokens";q=100`)
	assert.Equal(t, []string{"ceiling 60/day calendar: 20", "tokens 100/day calendar: 20", "places 1/min concurrent: 0"}, r.usage(nil, "ceiling", "tokens", "places"))

	denied := send(h, "GET /", "192.0.2.1")
	assert.Equal(t, http.StatusTooManyRequests, denied.Code)
	assert.Equal(t, "43200", denied.Header().Get("Retry-After"))
	for _, silent := range []string{"ceiling", "trial"} {
		assert.NotContains(t, fmt.Sprint(passed.Header(), denied.Header(), denied.Body), silent)
	}
	assert.ErrorContains(t, r.Settle(t.Context(), "n", 1), "pass the request's context")
}

func TestTheMiddlewareBansButNotALocalProxy(t *testing.T) {
	r := open(t, `{"name": "l", "key": "ip", "rules": "1/s", "ban": "1h"}`)
	h := r.handler(nil, nil)
	for peer, wait := range map[string]string{"192.0.2.1": "3600", "10.0.0.1": "1"} {
		send(h, "GET /", peer, "X-Forwarded-For: 198.51.100.1")
		assert.Equal(t, wait, send(h, "GET /", peer, "X-Forwarded-For: 198.51.100.1").Header().Get("Retry-After"), peer)
	}
}

func TestTheMiddlewareWaits(t *testing.T) {
	r := open(t, `{"name": "l", "rules": "1/s"}`)
	h := r.handler(nil, nil)
	r.reload(`{"name": "l", "rules": "1/s", "wait": "1m"}`)
	send(h, "GET /", "192.0.2.1")
	status := make(chan int)
	go func() { status <- send(h, "GET /", "192.0.2.1").Code }()
	require.NoError(t, r.clock.WaitForSleepers(t.Context(), 1))
	r.clock.Advance(time.Second)
	assert.Equal(t, http.StatusOK, <-status)
}

func TestTheMiddlewareReportsRefusalsAtABoundedRate(t *testing.T) {
	var errs []error
	p, err := policy.Open(decode(t, withLimits(`{"name": "l", "cost": "n", "rules": "1/s"}`)), policy.Options{OnError: func(err error) { errs = append(errs, err) }})
	require.NoError(t, err)
	defer p.Close()
	limit, err := p.Middleware(httplimit.Config{}, nil)
	require.NoError(t, err)
	for range 1000 {
		require.Equal(t, http.StatusBadRequest, send(limit(nil), "GET /", "192.0.2.1").Code)
	}
	require.NotEmpty(t, errs)
	assert.ErrorIs(t, errs[0], policy.ErrAttributes)
	assert.Less(t, len(errs), 100)

	_, err = p.Middleware(httplimit.Config{MaxWait: time.Second}, nil)
	assert.ErrorContains(t, err, "leave those to the policy")
}

func TestClaimsThatAreKeptAcrossAReloadAreAnError(t *testing.T) {
	r := open(t, `{"name": "l", "rules": "9/day"}`)
	kept, err := r.AppendClaims(nil, "l", "", "", 1)
	require.NoError(t, err)
	limit, err := httplimit.Middleware(httplimit.Config{Claims: func(*http.Request) ([]weir.Claim, error) { return kept, nil }})
	require.NoError(t, err)
	r.reload(`{"name": "l", "rules": ["9/day", "9/s"]}`)
	assert.Equal(t, http.StatusInternalServerError, send(limit(http.NotFoundHandler()), "GET /", "192.0.2.1").Code)
	assert.Equal(t, []string{"l 9/day calendar: 0", "l 9/s: 0"}, r.usage(nil))
}
