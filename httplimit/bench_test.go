package httplimit_test

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

func BenchmarkMiddleware(b *testing.B) {
	open := func(rule weir.Rule) *weir.Limiter {
		l, err := weir.New(weir.Config{Rules: []weir.Rule{rule}, SweepInterval: -1})
		require.NoError(b, err)
		return l
	}
	bucket, window := open(weir.PerSecond(1e8, 1e9)), open(weir.FixedWindow(1e9, time.Minute))
	for _, c := range []struct {
		name   string
		config httplimit.Config
	}{
		{"bucket", httplimit.Config{Backend: bucket}},
		{"window", httplimit.Config{Backend: window}},
		{"legacy", httplimit.Config{Backend: bucket, Headers: httplimit.HeadersLegacy}},
		{"claims", httplimit.Config{Claims: claiming(weir.Claim{Backend: bucket, N: 1}, weir.Claim{Backend: window, N: 1})}},
		{"concurrent", httplimit.Config{Backend: open(weir.Concurrency(1e9, time.Minute))}},
	} {
		b.Run(c.name, func(b *testing.B) {
			limit, err := httplimit.Middleware(c.config)
			require.NoError(b, err)
			h := limit(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
			w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(b.Context(), http.MethodGet, "/", nil)
			b.ReportAllocs()
			for b.Loop() {
				clear(w.Header())
				h.ServeHTTP(w, r)
			}
		})
	}
}
