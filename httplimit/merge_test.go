package httplimit_test

import (
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/weirtest"
)

// throughProxy sends a request through the middleware and a real reverse proxy to upstream,
// and returns the quota's headers of the final response.
func throughProxy(t *testing.T, style httplimit.HeaderStyle, sent http.Header, upstream http.HandlerFunc) http.Header {
	t.Helper()
	back := httptest.NewServer(upstream)
	defer back.Close()
	target, err := url.Parse(back.URL)
	require.NoError(t, err)
	l, _ := limiterOf(t, "100/hour fixed")
	front := httptest.NewServer(guarding(t, httplimit.Config{Backend: l, Headers: style, ReverseProxy: true}, httputil.NewSingleHostReverseProxy(target).ServeHTTP))
	defer front.Close()

	req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, front.URL, strings.NewReader("body"))
	require.NoError(t, err)
	maps.Copy(req.Header, sent)
	res, err := front.Client().Do(req)
	require.NoError(t, err)
	require.NoError(t, res.Body.Close())
	maps.DeleteFunc(res.Header, func(name string, _ []string) bool { return !strings.Contains(name, "Ratelimit") })
	return res.Header
}

const ownItem, ownPolicy = `"default";r=99;t=3600`, `"default";q=100;w=3600`

func TestHeadersOutlastAnInterimResponse(t *testing.T) {
	want := http.Header{"Ratelimit": {ownItem}, "Ratelimit-Policy": {ownPolicy}}
	assert.Equal(t, want, throughProxy(t, httplimit.HeadersIETF, http.Header{"Expect": {"100-continue"}}, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
	}))
	assert.Equal(t, want, throughProxy(t, httplimit.HeadersIETF, nil, func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusEarlyHints)
	}))
}

func TestHeadersAreMergedWithAnUpstreams(t *testing.T) {
	legacy := func(values ...string) http.Header {
		h := http.Header{}
		for i, value := range values {
			h.Set([]string{"X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset"}[i], value)
		}
		return h
	}
	own := legacy("100", "99", "1893459600")
	ietf := func(items []string, policies ...string) http.Header {
		return http.Header{"Ratelimit": items, "Ratelimit-Policy": policies}
	}
	for _, c := range []struct {
		style          httplimit.HeaderStyle
		upstream, want http.Header
	}{
		{httplimit.HeadersLegacy, legacy("1", "0", "7"), legacy("1", "0", "7")},
		{httplimit.HeadersLegacy, legacy("1", "0"), legacy("1", "0")},
		{httplimit.HeadersLegacy, legacy("5000", "4999", "7"), own},
		{httplimit.HeadersLegacy, legacy("5", "few"), own},
		{httplimit.HeadersIETF, ietf([]string{`"DEFAULT";r=0;t=9`}, `"DEFAULT";q=1;w=9`), ietf([]string{`"DEFAULT";r=0;t=9`}, `"DEFAULT";q=1;w=9`)},
		{httplimit.HeadersIETF, ietf([]string{`default; a=500`}, `default;q=900`), ietf([]string{ownItem}, ownPolicy)},
		{
			httplimit.HeadersIETF, ietf([]string{`"a,\";r=0";r=1, "default";r=500, "b";r=900`}, `"default";q=900, "b";q=999`),
			ietf([]string{`"a,\";r=0";r=1`, ownItem, `"b";r=900`}, `"b";q=999`, ownPolicy),
		},
		{httplimit.HeadersIETF, ietf([]string{`"b";a=1`}, `"b";q=9`), ietf([]string{`"b";a=1`, ownItem}, `"b";q=9`, ownPolicy)},
		{httplimit.HeadersIETF, ietf([]string{`"default";t=9`}, `"default";q=9`), ietf([]string{ownItem}, ownPolicy)},
		{httplimit.HeadersIETF, ietf([]string{`"default";r=500`}, `"default";q=900, "b";q=999`), ietf([]string{ownItem}, ownPolicy)},
		{httplimit.HeadersIETF, http.Header{"Ratelimit-Policy": {`"b";q=9`}}, ietf([]string{ownItem}, ownPolicy, `"b";q=9`)},
	} {
		assert.Equal(t, c.want, throughProxy(t, c.style, nil, func(w http.ResponseWriter, _ *http.Request) { maps.Copy(w.Header(), c.upstream) }))
	}
}

func TestHeldBackHeadersAreSentHoweverTheHandlerAnswers(t *testing.T) {
	for name, answer := range map[string]func(http.ResponseWriter){
		"nothing": func(http.ResponseWriter) {},
		"status":  func(w http.ResponseWriter) { w.WriteHeader(http.StatusNotFound) },
		"bytes":   func(w http.ResponseWriter) { _, _ = w.Write([]byte("a")) },
		"string":  func(w http.ResponseWriter) { _, _ = io.WriteString(w, "a") },
		"copy":    func(w http.ResponseWriter) { _, _ = w.(io.ReaderFrom).ReadFrom(strings.NewReader("a")) },
		"flush":   func(w http.ResponseWriter) { w.(http.Flusher).Flush() },
	} {
		l, _ := limiterOf(t, "100/hour fixed")
		server := httptest.NewServer(guarding(t, httplimit.Config{Backend: l, ReverseProxy: true}, func(w http.ResponseWriter, _ *http.Request) { answer(w) }))
		res, err := server.Client().Get(server.URL)
		require.NoError(t, err)
		require.NoError(t, res.Body.Close())
		server.Close()
		assert.Equal(t, []string{ownItem}, res.Header.Values("RateLimit"), name)
	}
}

func TestHeldBackHeadersAreWorkedOutOnce(t *testing.T) {
	l, _ := limiterOf(t, "100/hour fixed")
	asked := 0
	record(guarding(t, httplimit.Config{Backend: l, ReverseProxy: true, Hidden: func(weir.Claim) bool { asked++; return false }},
		func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusOK)
			w.(http.Flusher).Flush()
		}), someone, "/")
	assert.Equal(t, 1, asked)
}

func TestLegacyHeadersDescribeTheDenialThoughAnOuterLimitHasLessLeft(t *testing.T) {
	outer, _ := limiterOf(t, "1/hour fixed")
	inner, _ := limiterOf(t, "5/hour fixed")
	require.True(t, inner.Take("192.0.2.1", 3).Allowed)
	h := limited(t, httplimit.Config{Backend: inner, Headers: httplimit.HeadersLegacy, Cost: func(*http.Request) int64 { return 3 }})
	w := record(guarding(t, httplimit.Config{Backend: outer, Headers: httplimit.HeadersLegacy}, h.ServeHTTP), someone, "/")
	assert.Equal(t, http.StatusTooManyRequests, w.Code)
	assert.Equal(t, "5", w.Header().Get("X-RateLimit-Limit"))
}

// Whatever an upstream sends, the client is told of no more than the middleware has left.
func FuzzUpstreamHeaders(f *testing.F) {
	f.Add(`"a";r=1, "default";r=500`, `"default";q=1;qu="concurrent-requests"`)
	f.Add(`"\`, `,;"`)
	f.Fuzz(func(t *testing.T, items, policies string) {
		l, _ := limiterOf(t, "1/hour fixed")
		w := record(guarding(t, httplimit.Config{Backend: l, ReverseProxy: true}, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("RateLimit", items)
			w.Header().Set("RateLimit-Policy", policies)
		}), someone, "/")
		assert.Regexp(t, `(?is)default.*;\s*[ra]=[-+]?0|[ra]=-`, strings.Join(w.Header().Values("RateLimit"), "\n"))
	})
}

func TestAnnouncingClaimsTogetherIsMergingThemInTurn(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	names := []string{"", "a", "A", "b", "c", "d", "e", "f", `q"a`, "a-concurrent", "é", "a,b"}
	for range 3000 {
		claims := make([]weir.Claim, 2+random.IntN(5))
		for i := range claims {
			first := random.IntN(len(names))
			rules := []weir.Rule{weir.FixedWindow(random.Int64N(4)+1, time.Hour).Named(names[first])}
			if kind := random.IntN(4); kind == 0 {
				rules[0].Algorithm = weir.AlgorithmConcurrency
			} else if kind == 1 {
				rules = append(rules, weir.FixedWindow(9, time.Minute).Named(names[(first+3)%len(names)]))
			}
			l, err := weir.New(weir.Config{Rules: rules, MaxKeys: 1, SweepInterval: -1, Clock: new(weirtest.Clock)})
			require.NoError(t, err)
			claims[i] = weir.Claim{Backend: l, N: 1}
		}
		each := make([]weir.Decision, len(claims))
		_, err := weir.TakeEach(t.Context(), each, claims...)
		require.NoError(t, err)

		together, inTurn := http.Header{}, http.Header{}
		new(httplimit.Reporter).Announce(t.Context(), together, claims, each, nil)
		for i := range claims {
			new(httplimit.Reporter).Announce(t.Context(), inTurn, claims[i:i+1], each[i:], nil)
		}
		require.NotEmpty(t, together)
		require.Equal(t, inTurn, together)
	}
}
