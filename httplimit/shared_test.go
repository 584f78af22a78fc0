package httplimit_test

import (
	"bytes"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

// forward sends h a request from peer, with a header of this name unless that is empty.
func forward(h http.Handler, peer, header, value string) *httptest.ResponseRecorder {
	w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil)
	if r.RemoteAddr = peer; header != "" {
		r.Header.Set(header, value)
	}
	h.ServeHTTP(w, r)
	return w
}

func TestKeyThatClientsShareIsNotBanned(t *testing.T) {
	clientIP := func(c httplimit.IPConfig) httplimit.KeyFunc {
		key, err := httplimit.ClientIP(c)
		require.NoError(t, err)
		return key
	}
	trusting := clientIP(httplimit.IPConfig{TrustedProxies: []string{"10.0.0.1", "unix"}})
	for name, c := range map[string]struct {
		key                 httplimit.KeyFunc
		peer, header, value string
		banned              bool
	}{
		"a Unix socket":                 {peer: "@"},
		"no address":                    {peer: "pipe"},
		"loopback":                      {peer: "127.0.0.1:1", header: xff, value: "192.0.2.1"},
		"IPv6 loopback":                 {peer: "[::1]:1", header: "X-Real-IP", value: "192.0.2.1"},
		"a private network":             {peer: "10.0.0.1:1", header: "Forwarded", value: "for=192.0.2.1"},
		"a cluster's network":           {peer: "100.64.0.9:1", header: "X-Forwarded-Proto", value: "https"},
		"another prefix":                {key: clientIP(httplimit.IPConfig{IPv6Prefix: 48}), peer: "[fd00::1]:1", header: xff, value: "192.0.2.1"},
		"a joined key":                  {key: httplimit.Join(httplimit.RemoteIP, httplimit.Path), peer: "[fd00::1]:1", header: xff, value: "192.0.2.1"},
		"a joined key on a Unix socket": {key: httplimit.Join(httplimit.RemoteIP, httplimit.Path), peer: "@"},
		"a header's fallback":           {key: httplimit.Header("X-Api-Key", nil), peer: "10.0.0.1:1", header: xff, value: "192.0.2.1"},
		"a proxy's own Unix peer":       {key: trusting, peer: "10.0.0.1:1", header: xff, value: "unix:"},
		"the empty key":                 {key: httplimit.Route(nil), peer: someone},
		"a local client":                {peer: "10.0.0.1:1", banned: true},
		"a remote client with a header": {peer: "192.0.2.1:1", header: xff, value: "192.0.2.2", banned: true},
		"the client of a trusted proxy": {key: trusting, peer: "10.0.0.1:1", header: xff, value: "10.0.0.12", banned: true},
		"one whose address ends alike":  {key: trusting, peer: "10.0.0.1:1", header: xff, value: "110.0.0.1", banned: true},
		"the client of a Unix proxy":    {key: trusting, peer: "@", header: xff, value: "192.0.2.1", banned: true},
		"a key that has the proxy's address too": {key: httplimit.Join(func(*http.Request) (string, error) { return "10.0.0.1", nil }, trusting),
			peer: "10.0.0.1:1", header: xff, value: "192.0.2.1", banned: true},
		"a proxy that names itself":      {peer: "[fd00::1]:1", header: xff, value: "fd00::2"},
		"a token sent through any proxy": {key: httplimit.Header("Via", nil), peer: "10.0.0.1:1", header: "Via", value: "token", banned: true},
	} {
		l, _ := limiterOf(t, "1/min")
		h := limited(t, httplimit.Config{Backend: l, Key: c.key, Ban: anHour})
		require.Equal(t, http.StatusOK, forward(h, c.peer, c.header, c.value).Code, name)
		want := map[bool]string{true: "3600", false: "60"}[c.banned]
		assert.Equal(t, want, forward(h, c.peer, c.header, c.value).Header().Get("Retry-After"), name)
	}
}

func TestProxyIsNotBannedForItsOwnHealthCheck(t *testing.T) {
	l, _ := limiterOf(t, "1/min")
	h := limited(t, httplimit.Config{Backend: l, Ban: anHour})
	require.Equal(t, http.StatusOK, forward(h, "10.0.0.1:1", xff, "192.0.2.1").Code)
	require.Equal(t, http.StatusTooManyRequests, forward(h, "10.0.0.1:2", "", "").Code)
	assert.Equal(t, weir.ReasonLimited, l.Peek("10.0.0.1", 1).Reason)
}

func TestDenialUnderAProxysAddressIsLoggedOnce(t *testing.T) {
	var out bytes.Buffer
	defer log.SetOutput(log.Writer())
	log.SetOutput(&out)
	l, _ := limiterOf(t, "1/min")
	h := limited(t, httplimit.Config{Backend: l})
	for range 200 {
		forward(h, "192.0.2.1:1", xff, "192.0.2.2")
		forward(h, "10.0.0.2:1", "", "")
	}
	require.Empty(t, out.String())
	for range 5000 { // only a sample of later denials is looked at
		forward(h, "10.0.0.1:1", xff, "192.0.2.2")
	}
	assert.Equal(t, 1, strings.Count(out.String(), "\n"))
	assert.Contains(t, out.String(), "list it as a trusted proxy, or key by an identity proxy=10.0.0.1")
}

func TestExemptAddressOfAProxyDoesNotExemptItsClients(t *testing.T) {
	exempt := exempting(t, httplimit.ExemptConfig{Addresses: []string{"127.0.0.1", "203.0.113.7"}})
	forwarded := http.Header{xff: {"192.0.2.1"}}
	assert.True(t, exempt(&http.Request{RemoteAddr: "127.0.0.1:1"}))
	assert.False(t, exempt(&http.Request{RemoteAddr: "127.0.0.1:1", Header: forwarded}))
	assert.False(t, exempt(&http.Request{RemoteAddr: "127.0.0.1:1", ProtoMajor: 1, ProtoMinor: 0}), "as nginx sends it")
	assert.True(t, exempt(&http.Request{RemoteAddr: "203.0.113.7:1", Header: forwarded}))
}
