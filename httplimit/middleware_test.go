package httplimit_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
	"testing/synctest"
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
		assert.Equal(t, "application/problem+json", res.Header.Get("Content-Type"))
		assert.Equal(t, `"default";r=0;t=`+step.retry, res.Header.Get("RateLimit"))
		assert.Contains(t, string(body), `"retry_after":`+step.retry)
	}
}

func TestDefaultKey(t *testing.T) {
	l, _ := oneEveryTwoSeconds(t)
	h := limited(t, httplimit.Config{Backend: l})
	for peer, key := range map[string]string{
		"192.0.2.1:1000": "192.0.2.1", "[2001:db8::1]:443": "2001:db8::/64",
		"192.0.2.2": "192.0.2.2", "2001:db8:1::2": "2001:db8:1::/64", "@": "unix", "pipe": "unknown",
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
	assert.JSONEq(t, `{"type":"about:blank","title":"Bad Request","status":400}`, w.Body.String())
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
		assert.Contains(t, w.Body.String(), http.StatusText(c.status), name)
		assert.NotContains(t, w.Body.String(), "private", name)
	}
}

func TestBadConfig(t *testing.T) {
	l, _ := oneEveryTwoSeconds(t)
	for want, c := range map[string]httplimit.Config{
		"Backend is nil":   {},
		"give a limiter":   {Backend: (*weir.Limiter)(nil)},
		"together with":    {Backend: l, Claims: claiming()},
		"MaxWait is -1ns":  {Backend: l, MaxWait: -1},
		"HeaderStyle(200)": {Backend: l, Headers: 200},
	} {
		_, err := httplimit.Middleware(c)
		require.ErrorContains(t, err, want)
	}
}

// A tickingClock gains a nanosecond at each reading.
type tickingClock struct{ nanos int64 }

func (c *tickingClock) Now() time.Time {
	c.nanos++
	return time.Unix(1e9, c.nanos)
}

func TestAllowedRequestAllocatesLittle(t *testing.T) {
	l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.FixedWindow(1000, time.Hour)}, Clock: new(tickingClock), SweepInterval: -1})
	require.NoError(t, err)
	for style, most := range map[httplimit.HeaderStyle]float64{httplimit.HeadersIETF: 1, httplimit.HeadersLegacy: 1, httplimit.HeadersNone: 0} {
		limit, err := httplimit.Middleware(httplimit.Config{Backend: l, Headers: style})
		require.NoError(t, err)
		served := 0
		h := limit(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { served++ }))
		w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/", nil)
		assert.LessOrEqual(t, testing.AllocsPerRun(100, func() {
			clear(w.Header())
			h.ServeHTTP(w, r)
		}), most, style)
		assert.Equal(t, 101, served)
	}
}

const someone = "192.0.2.1:1"

// limiterOf returns a limiter with those rules, and its clock, at midnight.
func limiterOf(t *testing.T, texts ...string) (*weir.Limiter, *weirtest.Clock) {
	t.Helper()
	clock := new(weirtest.Clock)
	clock.Set(time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC))
	rules := make([]weir.Rule, len(texts))
	for i, text := range texts {
		require.NoError(t, rules[i].UnmarshalText([]byte(text)))
	}
	l, err := weir.New(weir.Config{Rules: rules, Clock: clock, SweepInterval: -1})
	require.NoError(t, err)
	return l, clock
}

func claiming(claims ...weir.Claim) func(*http.Request) ([]weir.Claim, error) {
	return func(*http.Request) ([]weir.Claim, error) { return claims, nil }
}

func TestCost(t *testing.T) {
	l, _ := limiterOf(t, "5/min fixed")
	h := limited(t, httplimit.Config{Backend: l, Cost: func(r *http.Request) int64 { return int64(len(r.URL.Path)) }})
	assert.Equal(t, `"default";r=2;t=60`, record(h, someone, "/ab").Header().Get("RateLimit"))
	assert.Equal(t, http.StatusTooManyRequests, record(h, someone, "/ab").Code)
	w := record(h, someone, "/too-dear")
	assert.Empty(t, w.Header().Get("Retry-After"))
	assert.Equal(t, `"default";r=2;t=60`, w.Header().Get("RateLimit"))
	assert.Contains(t, w.Body.String(), "never fit")
	assert.Equal(t, http.StatusOK, record(h, someone, "/a").Code)
}

func TestHiddenCeiling(t *testing.T) {
	plan, _ := limiterOf(t, "plan=10/min fixed")
	ceiling, _ := limiterOf(t, "secret=1/hour fixed")
	c := httplimit.Config{
		Claims: claiming(weir.Claim{Backend: ceiling, N: 1}, weir.Claim{Backend: plan, Key: "a", N: 1}),
		Hidden: func(c weir.Claim) bool { return c.Backend == ceiling },
	}
	w := record(limited(t, c), someone, "/")
	assert.Equal(t, `"plan";r=9;t=60`, w.Header().Get("RateLimit"))
	assert.Equal(t, `"plan";q=10;w=60`, w.Header().Get("RateLimit-Policy"))

	for _, c.Denied = range []func(http.ResponseWriter, *http.Request, weir.Decision){
		nil, func(w http.ResponseWriter, _ *http.Request, d weir.Decision) { httplimit.Deny(w, d) },
	} {
		w = record(limited(t, c), someone, "/")
		assert.Equal(t, http.StatusTooManyRequests, w.Code)
		assert.Equal(t, "3600", w.Header().Get("Retry-After"))
		assert.NotRegexp(t, "secret|Ratelimit|violated", fmt.Sprint(w.Header(), w.Body))
	}
	assert.EqualValues(t, 9, plan.Peek("a", 1).Remaining)
}

func TestClaims(t *testing.T) {
	l, _ := limiterOf(t, "100/min fixed")
	claim := weir.Claim{Backend: l, N: 1}
	for _, c := range []struct {
		claims []weir.Claim
		status int
		header string
	}{
		{nil, http.StatusOK, ""},
		{slices.Repeat([]weir.Claim{claim}, 64), http.StatusOK, `"default";r=36;t=60`},
		{slices.Repeat([]weir.Claim{claim}, 65), http.StatusInternalServerError, ""},
		{[]weir.Claim{claim, {N: 1}}, http.StatusInternalServerError, ""},
	} {
		w := record(limited(t, httplimit.Config{Claims: claiming(c.claims...), FailOpen: true}), someone, "/")
		assert.Equal(t, c.status, w.Code)
		assert.Equal(t, c.header, w.Header().Get("RateLimit"))
	}
}

func TestCustomDenial(t *testing.T) {
	l, _ := limiterOf(t, "api=1/min")
	h := limited(t, httplimit.Config{Backend: l, Denied: func(w http.ResponseWriter, _ *http.Request, d weir.Decision) {
		http.Error(w, d.Rule, http.StatusForbidden)
	}})
	record(h, someone, "/")
	w := record(h, someone, "/")
	assert.Equal(t, http.StatusForbidden, w.Code)
	assert.Equal(t, "api\n", w.Body.String())
	assert.Equal(t, "60", w.Header().Get("Retry-After"))
	assert.Equal(t, `"api";r=0;t=60`, w.Header().Get("RateLimit"))
}

func TestFailOpen(t *testing.T) {
	var seen []error
	h := limited(t, httplimit.Config{
		Backend: cannedBackend{err: io.EOF}, FailOpen: true,
		OnError: func(_ *http.Request, err error) { seen = append(seen, err) },
	})
	assert.Equal(t, "served", record(h, someone, "/").Body.String())

	// Hanging up is no way round the limit, and no fault of the backend's.
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	w := httptest.NewRecorder()
	h.ServeHTTP(w, httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil))
	assert.Equal(t, http.StatusServiceUnavailable, w.Code)
	require.Len(t, seen, 1)
	assert.ErrorIs(t, seen[0], io.EOF)
}

func TestBoundedWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, time.Second, 1)}, SweepInterval: -1})
		require.NoError(t, err)
		h := limited(t, httplimit.Config{Backend: l, MaxWait: 2500 * time.Millisecond})
		start, answers := time.Now(), make(chan string)
		for range 4 {
			go func() {
				w := record(h, someone, "/")
				answers <- fmt.Sprintf("%d at %v, retry %q", w.Code, time.Since(start), w.Header().Get("Retry-After"))
			}()
		}
		assert.ElementsMatch(t,
			[]string{`200 at 0s, retry ""`, `200 at 1s, retry ""`, `200 at 2s, retry ""`, `429 at 0s, retry "3"`},
			[]string{<-answers, <-answers, <-answers, <-answers})
	})
}

// A slowBackend denies after a second, unless the context ends first.
type slowBackend struct{ weir.Backend }

func (slowBackend) TakeContext(ctx context.Context, _ string, _ int64) (weir.Decision, error) {
	select {
	case <-time.After(time.Second):
		return weir.Decision{Reason: weir.ReasonLimited, RetryAfter: time.Hour}, nil
	case <-ctx.Done():
		return weir.Decision{}, ctx.Err()
	}
}

func TestShortWaitDoesNotFailOpen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := limited(t, httplimit.Config{Backend: slowBackend{}, MaxWait: time.Millisecond, FailOpen: true})
		assert.Equal(t, http.StatusTooManyRequests, record(h, someone, "/").Code)
	})
}

func TestInvalidClaimsNeverFailOpen(t *testing.T) {
	l, _ := limiterOf(t, "100/min fixed")
	for _, claim := range []weir.Claim{{N: 1}, {Backend: (*weir.Limiter)(nil), N: 1}, {Backend: l, N: 1, Leave: -1}} {
		for _, wait := range []time.Duration{0, time.Second} {
			var seen error
			w := record(limited(t, httplimit.Config{
				Claims: claiming(claim), FailOpen: true, MaxWait: wait, OnError: func(_ *http.Request, err error) { seen = err },
			}), someone, "/")
			assert.Equal(t, http.StatusInternalServerError, w.Code)
			assert.ErrorIs(t, seen, weir.ErrInvalidClaims)
		}
	}
}

func TestLoneClaimLeavesWhatItIsToldTo(t *testing.T) {
	l, _ := limiterOf(t, "3/min")
	h := limited(t, httplimit.Config{Claims: claiming(weir.Claim{Backend: l, N: 1, Leave: 2})})
	assert.Equal(t, http.StatusOK, record(h, someone, "/").Code)
	assert.Equal(t, http.StatusTooManyRequests, record(h, someone, "/").Code)
}

// An overdue context is past its deadline but has not noticed, as when a socket times out first.
type overdue struct{ context.Context }

func (overdue) Deadline() (time.Time, bool) { return time.Unix(1, 0), true }

func TestRequestPastItsDeadlineDoesNotFailOpen(t *testing.T) {
	w := httptest.NewRecorder()
	limited(t, httplimit.Config{Backend: cannedBackend{err: io.EOF}, FailOpen: true}).
		ServeHTTP(w, httptest.NewRequestWithContext(overdue{t.Context()}, http.MethodGet, "/", nil))
	assert.Equal(t, http.StatusServiceUnavailable, w.Code)
}
