package httplimit_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/weirtest"
)

// oneEveryTwoSeconds returns a limiter of that rate, and its clock.
func oneEveryTwoSeconds(t *testing.T) (*weir.Limiter, *weirtest.Clock) {
	t.Helper()
	clock := new(weirtest.Clock)
	l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, 2*time.Second, 1)}, Clock: clock})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, l.Close()) })
	return l, clock
}

// limited returns a handler that says "served" to the requests that c lets through.
func limited(t *testing.T, c httplimit.Config) http.Handler {
	t.Helper()
	limit, err := httplimit.Middleware(c)
	require.NoError(t, err)
	return limit(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, "served")
		assert.NoError(t, http.NewResponseController(w).Flush())
	}))
}

func record(h http.Handler, peer, target string) *httptest.ResponseRecorder {
	w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(context.Background(), http.MethodGet, target, nil)
	r.RemoteAddr = peer
	h.ServeHTTP(w, r)
	return w
}

func TestRetryAfterIsRoundedUp(t *testing.T) {
	l, clock := oneEveryTwoSeconds(t)
	server := httptest.NewServer(limited(t, httplimit.Config{Backend: l}))
	defer server.Close()
	start := clock.Now()
	for _, step := range []struct {
		at    time.Duration
		retry string // empty if allowed
	}{{0, ""}, {0, "2"}, {100 * time.Millisecond, "2"}, {time.Second, "1"}, {1800 * time.Millisecond, "1"}, {2*time.Second - 1, "1"}, {2 * time.Second, ""}} {
		clock.Set(start.Add(step.at))
		req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, server.URL, nil)
		require.NoError(t, err)
		// Neither a new port nor a forwarding header earns a new budget.
		req.Close = true
		req.Header.Set("X-Forwarded-For", step.at.String())
		res, err := server.Client().Do(req)
		require.NoError(t, err)
		body, err := io.ReadAll(res.Body)
		require.NoError(t, errors.Join(err, res.Body.Close()))

		assert.Equal(t, step.retry, res.Header.Get("Retry-After"), "at %v", step.at)
		if step.retry == "" {
			assert.Equal(t, "served", string(body))
			continue
		}
		assert.Equal(t, http.StatusTooManyRequests, res.StatusCode)
		assert.Equal(t, "no-store", res.Header.Get("Cache-Control"))
		assert.Equal(t, "Too Many Requests\n", string(body))
	}
}

func TestDefaultKey(t *testing.T) {
	l, _ := oneEveryTwoSeconds(t)
	h := limited(t, httplimit.Config{Backend: l})
	for peer, key := range map[string]string{
		"192.0.2.1:1000": "192.0.2.1", "[2001:db8::1]:443": "2001:db8::1",
		"192.0.2.2": "192.0.2.2", "2001:db8::2": "2001:db8::2", "@": "@", "": "",
	} {
		assert.Equal(t, http.StatusOK, record(h, peer, "/").Code, peer)
		assert.False(t, l.Allow(key), "%q was not charged to %q", peer, key)
	}
}

func TestCustomKey(t *testing.T) {
	l, _ := oneEveryTwoSeconds(t)
	h := limited(t, httplimit.Config{Backend: l, Key: func(r *http.Request) (string, error) {
		if r.URL.Path == "/bad" {
			return "/b", errors.New("private detail")
		}
		return r.URL.Path, nil
	}})
	w := record(h, "192.0.2.1:1", "/bad")
	assert.Equal(t, http.StatusBadRequest, w.Code)
	assert.Equal(t, "Bad Request\n", w.Body.String())
	assert.Equal(t, http.StatusOK, record(h, "192.0.2.1:1", "/a").Code)
	assert.Equal(t, http.StatusOK, record(h, "192.0.2.1:1", "/b").Code)
	assert.Equal(t, http.StatusTooManyRequests, record(h, "192.0.2.2:1", "/a").Code)
}

// cannedBackend gives answers that a local limiter would not.
type cannedBackend struct {
	weir.Backend
	decision weir.Decision
	err      error
}

func (b cannedBackend) TakeContext(context.Context, string, int64) (weir.Decision, error) {
	return b.decision, b.err
}

func TestUnusualAnswers(t *testing.T) {
	for name, c := range map[string]struct {
		backend cannedBackend
		status  int
		retry   string
	}{
		"failure": {cannedBackend{decision: weir.Decision{Allowed: true}, err: errors.New("private detail")}, http.StatusServiceUnavailable, ""},
		"no wait": {cannedBackend{}, http.StatusTooManyRequests, "1"},
		"never":   {cannedBackend{decision: weir.Decision{RetryAfter: weir.Never}}, http.StatusTooManyRequests, ""},
	} {
		w := record(limited(t, httplimit.Config{Backend: c.backend}), "192.0.2.1:1", "/")
		assert.Equal(t, c.status, w.Code, name)
		assert.Equal(t, c.retry, w.Header().Get("Retry-After"), name)
		assert.Equal(t, http.StatusText(c.status)+"\n", w.Body.String(), name)
	}
}

func TestBackendIsRequired(t *testing.T) {
	for _, backend := range []weir.Backend{nil, (*weir.Limiter)(nil)} {
		_, err := httplimit.Middleware(httplimit.Config{Backend: backend})
		require.ErrorContains(t, err, "Backend is nil")
	}
}

func TestAllowedRequestDoesNotAllocate(t *testing.T) {
	l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1000, time.Hour, 1000)}, SweepInterval: -1})
	require.NoError(t, err)
	limit, err := httplimit.Middleware(httplimit.Config{Backend: l})
	require.NoError(t, err)
	served := 0
	h := limit(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { served++ }))
	w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/", nil)
	assert.Zero(t, testing.AllocsPerRun(100, func() { h.ServeHTTP(w, r) }))
	assert.Equal(t, 101, served)
}
