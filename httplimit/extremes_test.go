package httplimit_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/weirtest"
)

func TestHeadersOfZeroAndUnlimited(t *testing.T) {
	for _, c := range []struct {
		rules  string
		config httplimit.Config
		status int
		want   http.Header
	}{
		{"unlimited/month", httplimit.Config{}, 200, http.Header{}},
		{"unlimited", httplimit.Config{Headers: httplimit.HeadersLegacy}, 200, http.Header{}},
		{"a=unlimited/month; b=9/min fixed", httplimit.Config{}, 200, http.Header{"Ratelimit": {`"b";r=5;t=60`}, "Ratelimit-Policy": {`"b";q=9;w=60`}}},
		{"a=unlimited; b=0/min fixed", httplimit.Config{}, 429, http.Header{"Ratelimit": {`"b";r=0`}, "Ratelimit-Policy": {`"b";q=0;w=60`}}},
		{"0/min", httplimit.Config{Headers: httplimit.HeadersLegacy}, 429, http.Header{"X-Ratelimit-Limit": {"0"}, "X-Ratelimit-Remaining": {"0"}}},
		{"0/min", httplimit.Config{Hidden: func(weir.Claim) bool { return true }}, 429, http.Header{}},
	} {
		var rules []weir.Rule
		for text := range strings.SplitSeq(c.rules, ";") {
			rule, err := weir.ParseRule(text)
			require.NoError(t, err)
			rules = append(rules, rule)
		}
		l, err := weir.New(weir.Config{Rules: rules, Clock: new(weirtest.Clock)})
		require.NoError(t, err)
		l.SetUsage("k", 3, 3)
		c.config.Backend, c.config.Key = l, func(*http.Request) (string, error) { return "k", nil }
		limit, err := httplimit.Middleware(c.config)
		require.NoError(t, err)
		w := httptest.NewRecorder()
		limit(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})).ServeHTTP(w, httptest.NewRequestWithContext(t.Context(), "GET", "/", nil))

		require.Equal(t, c.status, w.Code, c.rules)
		for _, name := range []string{"Cache-Control", "Content-Type", "X-Content-Type-Options"} {
			w.Header().Del(name)
		}
		require.Equal(t, c.want, w.Header(), c.rules)
		if c.status != 200 {
			require.Contains(t, w.Body.String(), "does not admit this request. Waiting will not help.")
		}
	}
}
