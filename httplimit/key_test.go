package httplimit_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

func TestKeys(t *testing.T) {
	mux := http.NewServeMux()
	mux.Handle("GET /users/{id}", http.NotFoundHandler())
	r := httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/users/%37", nil)
	r.Pattern = "routed"
	r.Header.Set("X-Api-Key", "k")
	r.Header.Set("X-Empty", "")
	r.Header.Set("User-Agent", "curl")
	for want, key := range map[string]httplimit.KeyFunc{
		"X-Api-Key=k":                     httplimit.Header("x-api-key", nil),
		"192.0.2.1":                       httplimit.Header("X-Empty", nil),
		"Host=example.com":                httplimit.Header("Host", nil),
		"/users/7":                        httplimit.Header("X-Absent", httplimit.Path),
		"GET /users/{id}":                 httplimit.Route(mux),
		"routed":                          httplimit.Route(nil),
		weir.JoinKey("192.0.2.1", "curl"): httplimit.Join(httplimit.RemoteIP, httplimit.UserAgent),
	} {
		got, err := key(r)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}

	got, _ := httplimit.Path(httptest.NewRequestWithContext(t.Context(), http.MethodGet, "//b/../a/?q", nil))
	assert.Equal(t, "/a", got)
	_, err := httplimit.Join(httplimit.Path, func(*http.Request) (string, error) { return "", io.EOF })(r)
	require.ErrorIs(t, err, io.EOF)
	_, err = httplimit.Join(nil)(r)
	require.ErrorContains(t, err, "nil KeyFunc")
}

func TestHeaderKeysNeverMeetFallbackKeys(t *testing.T) {
	key, seen := httplimit.Header("K", httplimit.UserAgent), map[string]bool{}
	for _, name := range []string{"K", "User-Agent"} {
		for _, value := range []string{"a", "K=a", "K!K=a", "K", "=a", "192.0.2.1"} {
			got, err := key(&http.Request{Header: http.Header{name: {value}}})
			require.NoError(t, err)
			assert.False(t, seen[got], "%s: %s gives %q again", name, value, got)
			seen[got] = true
		}
	}
}

func TestSpellingsOfOneHostShareAKey(t *testing.T) {
	for host, want := range map[string]string{"Example.COM": "example.com", "example.com.": "example.com", "EXAMPLE.com.:8080": "example.com:8080"} {
		got, err := httplimit.Header("Host", nil)(&http.Request{Host: host})
		require.NoError(t, err)
		assert.Equal(t, "Host="+want, got)
	}
}

func TestSpellingsOfOneCredentialShareAKey(t *testing.T) {
	for _, name := range []string{"Authorization", "Proxy-Authorization"} {
		for value, want := range map[string]string{
			"Bearer abc": "Bearer abc", "bearer abc": "Bearer abc", "BEARER   abc": "Bearer abc", "Bearer\tabc": "Bearer abc",
			"Bearer ABC": "Bearer ABC", "basic YQ==": "Basic YQ==", "dpop a": "DPoP a", "TOKEN a b": "Token a b", "sk-Abc": "sk-Abc",
		} {
			got, err := httplimit.Header(name, nil)(&http.Request{Header: http.Header{name: {value}}})
			require.NoError(t, err)
			assert.Equal(t, name+"="+want, got)
		}
	}
	got, _ := httplimit.Header("X-Name", nil)(&http.Request{Header: http.Header{"X-Name": {"bearer  abc"}}})
	assert.Equal(t, "X-Name=bearer  abc", got)
}
