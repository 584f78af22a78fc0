package policy_test

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/policy"
	"github.com/weir/weir/weirtest"
)

func TestForwardAuthBelievesOnlyATrustedProxy(t *testing.T) {
	var told []error
	p, err := policy.Open(decode(t, `{"trusted_proxies": "10.0.0.1", "limits": [
		{"name": "login", "match": {"method": "POST", "host": "shop.test", "path": "/login"}, "key": "ip", "rules": ["1/day", "0/1m concurrent"]}]}`),
		policy.Options{Clock: weirtest.NewClock(start), OnError: func(err error) { told = append(told, err) }})
	require.NoError(t, err)
	defer p.Close()
	auth, err := p.ForwardAuth(httplimit.Config{})
	require.NoError(t, err)
	ask := func(peer, client, uri string) *httptest.ResponseRecorder {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/auth", nil)
		r.RemoteAddr, r.Header = peer+":1", http.Header{
			"X-Forwarded-For": {client}, "X-Forwarded-Method": {"GET", "POST"}, "X-Forwarded-Host": {"Shop.test:443"}, "X-Forwarded-Uri": {"/forged", uri},
		}
		auth.ServeHTTP(w, r)
		return w
	}

	first := ask("10.0.0.1", "192.0.2.1", "/login")
	assert.Equal(t, http.StatusOK, first.Code, "the concurrency rule does not apply")
	assert.Equal(t, []string{`"login";r=0;t=43200`}, first.Header().Values("RateLimit"))
	for _, uri := range []string{"/login?next=/", "//login", "/a/../%6cogin/", "http://other/login"} {
		assert.Equal(t, http.StatusTooManyRequests, ask("10.0.0.1", "192.0.2.1", uri).Code, uri)
	}
	assert.Equal(t, http.StatusOK, ask("10.0.0.1", "192.0.2.2", "/login").Code)
	assert.Empty(t, told)

	for range 2 {
		assert.Empty(t, ask("192.0.2.9", "192.0.2.3", "/login").Header(), "it asks about /auth itself")
	}
	require.Len(t, told, 1)
	assert.ErrorContains(t, told[0], "add it to trusted_proxies")

	for _, uri := range []string{"/login%zz", "/free#/../login"} {
		assert.Equal(t, http.StatusBadRequest, ask("10.0.0.1", "192.0.2.3", uri).Code, uri)
	}
	assert.Equal(t, http.StatusOK, ask("10.0.0.1", "192.0.2.3", "/login").Code, "nobody has spent this client's quota")
}
