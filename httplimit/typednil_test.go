package httplimit_test

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/httplimit"
)

func TestMiddlewareRefusesATypedNilBackend(t *testing.T) {
	_, err := httplimit.Middleware(httplimit.Config{Backend: (*fleet.Guard)(nil)})
	require.ErrorContains(t, err, "Backend is a nil *fleet.Guard; give a limiter")
}

func TestClaimOnATypedNilBackendDoesNotFailOpen(t *testing.T) {
	var reported error
	limit, err := httplimit.Middleware(httplimit.Config{
		Claims: func(*http.Request) ([]weir.Claim, error) {
			return []weir.Claim{{Backend: (*fleet.Guard)(nil), Key: "k", N: 1}}, nil
		},
		FailOpen: true,
		OnError:  func(_ *http.Request, err error) { reported = err },
	})
	require.NoError(t, err)
	w := httptest.NewRecorder()
	limit(http.NotFoundHandler()).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
	assert.Equal(t, http.StatusInternalServerError, w.Code)
	assert.ErrorContains(t, reported, "claim 0 has a nil Backend (*fleet.Guard); give it one")
}

func TestNewTransportRefusesTypedNils(t *testing.T) {
	_, err := httplimit.NewTransport(httplimit.TransportConfig{Backend: (*fleet.Guard)(nil)})
	assert.ErrorContains(t, err, "TransportConfig.Backend is a nil *fleet.Guard; give it a limiter")

	l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.FixedWindow(1, time.Hour)}})
	require.NoError(t, err)
	defer l.Close()
	_, err = httplimit.NewTransport(httplimit.TransportConfig{Backend: l, Base: (*http.Transport)(nil)})
	assert.ErrorContains(t, err, "TransportConfig.Base is a nil *http.Transport; give a transport, or leave the field unset")
}

func TestReporterTakesATypedNilBackendForNone(t *testing.T) {
	headers := func(b weir.Backend) http.Header {
		h := http.Header{}
		new(httplimit.Reporter).Headers(b, weir.Decision{Allowed: true, Limit: 5, Remaining: 4}, h.Set)
		return h
	}
	want := headers(nil)
	require.NotEmpty(t, want.Get("RateLimit-Policy"))
	require.Equal(t, want, headers((*fleet.Guard)(nil)))
}
