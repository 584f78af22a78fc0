package manual

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fair"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/iolimit"
	"github.com/weir/weir/kvlimit"
	"github.com/weir/weir/monitor"
	"github.com/weir/weir/statefile"
	"github.com/weir/weir/weirtest"
)

var errBusy = errors.New("busy")

func newLimiter(t *testing.T, rule weir.Rule) *weir.Limiter {
	limiter, err := weir.New(weir.Config{Rules: []weir.Rule{rule}})
	require.NoError(t, err)
	t.Cleanup(func() { _ = limiter.Close() })
	return limiter
}

func call(h http.Handler, method, target string) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	h.ServeHTTP(w, httptest.NewRequest(method, target, nil))
	return w
}

func TestReadme(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter, err := weir.New(weir.Config{
			Rules: []weir.Rule{weir.TokenBucket(10, time.Second, 20)}, // 10 a second, in bursts of 20
		})
		require.NoError(t, err)
		defer limiter.Close()
		const userID = "alice"
		handler := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			if !limiter.Allow(userID) {
				http.Error(w, "slow down", http.StatusTooManyRequests)
				return
			}
		})
		for range 20 {
			require.Equal(t, http.StatusOK, call(handler, http.MethodGet, "/").Code)
		}
		assert.Equal(t, http.StatusTooManyRequests, call(handler, http.MethodGet, "/").Code)
	})
}

func TestFairShares(t *testing.T) {
	ceiling, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(90_000, time.Minute, 90_000)}})
	require.NoError(t, err)
	defer ceiling.Close()
	upstream, err := fair.New(ceiling, fair.Config{})
	require.NoError(t, err)
	paying, err := upstream.WithWeight(2)
	require.NoError(t, err)

	d, err := paying.TakeContext(t.Context(), "acme", 20_000)
	require.NoError(t, err)
	assert.True(t, d.Allowed)
	assert.Less(t, ceiling.Peek("", 0).Remaining, int64(90_000))
}

//nolint:errcheck // Release cannot fail in memory, and the manual quotes these lines
func TestWorkInProgress(t *testing.T) {
	ctx, user, uploads := t.Context(), "alice", newLimiter(t, weir.Concurrency(1, time.Minute))
	upload := func(work func() error) error {
		ticket, err := weir.Acquire(ctx, weir.Claim{Backend: uploads, Key: user, N: 1})
		if err != nil || !ticket.Allowed {
			return errBusy
		}
		defer ticket.Release()
		return work()
	}
	nothing := func() error { return nil }
	assert.ErrorIs(t, upload(func() error { return upload(nothing) }), errBusy)
	assert.NoError(t, upload(nothing))
}

func TestLoginGuard(t *testing.T) {
	ctx, account, failures := t.Context(), "alice", newLimiter(t, weir.SlidingLog(3, 10*time.Minute))
	login := func(passwordIsRight func() bool) (bool, error) {
		ticket, err := weir.Acquire(ctx, weir.Claim{Backend: failures, Key: account, N: 1})
		switch {
		case !ticket.Allowed: // refuse, without checking the password
			return false, err
		case passwordIsRight():
			return true, ticket.Cancel()
		case ticket.Remaining == 0: // the third failure
			return false, failures.Block(account, time.Hour)
		}
		return false, nil
	}
	for i, isRight := range []bool{false, true, false, true, false, true} {
		ok, err := login(func() bool { return isRight })
		require.NoError(t, err)
		assert.Equal(t, isRight && i < 5, ok, "attempt %d", i)
	}
	assert.Equal(t, weir.ReasonBlocked, failures.Peek(account, 1).Reason)
}

func TestRestarts(t *testing.T) {
	path := filepath.Join(t.TempDir(), "limits")
	config := weir.Config{Rules: []weir.Rule{weir.SlidingLog(1, 24*time.Hour)}}
	serve := func(limiter *weir.Limiter) error {
		if !limiter.Allow("alice") {
			return errBusy
		}
		return nil
	}
	run := func() error {
		limiter, closeFile, err := statefile.Open(path, config, statefile.Options{})
		if err != nil {
			return err
		}
		return errors.Join(serve(limiter), closeFile())
	}
	require.NoError(t, run())
	assert.ErrorIs(t, run(), errBusy)
}

func TestFakeTime(t *testing.T) {
	rules := []weir.Rule{weir.Calendar(1, weir.Month, nil)}
	clock := new(weirtest.Clock)
	limiter, err := weir.New(weir.Config{Rules: rules, Clock: clock})
	require.NoError(t, err)
	defer limiter.Close()
	require.True(t, limiter.Allow("alice"))

	d := limiter.Take("alice", 1)
	clock.Advance(d.RetryAfter)
	assert.False(t, d.Allowed)
	assert.True(t, limiter.Allow("alice"))
}

func TestReservations(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		key, limiter, start := "alice", newLimiter(t, weir.TokenBucket(1, 4*time.Second, 1)), time.Now()
		started := make(chan time.Duration, 2)
		work := func() { started <- time.Since(start) }
		schedule := func() error {
			r := limiter.Reserve(key, 1, 5*time.Second)
			if !r.OK() {
				return errBusy
			}
			time.AfterFunc(r.Delay(), work)
			return nil
		}
		assert.Equal(t, []error{nil, nil, errBusy}, []error{schedule(), schedule(), schedule()})
		assert.Equal(t, []time.Duration{0, 4 * time.Second}, []time.Duration{<-started, <-started})
	})
}

func TestBandwidth(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, user, start := t.Context(), "alice", time.Now()
		file, upload := new(bytes.Buffer), strings.NewReader(strings.Repeat("x", 1<<20+64<<10))
		// Each user may upload 1 MiB a second, in bursts of 64 KiB.
		limiter, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1<<20, time.Second, 64<<10)}})
		require.NoError(t, err)
		defer limiter.Close()
		_, err = io.Copy(file, iolimit.NewReader(ctx, upload, limiter, user))
		require.NoError(t, err)
		assert.InDelta(t, time.Second, time.Since(start), float64(time.Millisecond))
	})
}

func TestMonitoring(t *testing.T) {
	limiter, admin := newLimiter(t, weir.SlidingLog(1, time.Hour)), http.NewServeMux()
	m, err := monitor.New(limiter, monitor.Config{Name: "api", Logger: slog.Default()})
	require.NoError(t, err)
	limit, err := httplimit.Middleware(httplimit.Config{Backend: m})
	require.NoError(t, err)
	admin.Handle("/limits", monitor.Handler(m))

	for range 2 {
		call(limit(http.NotFoundHandler()), http.MethodGet, "/")
	}
	assert.Contains(t, call(admin, http.MethodGet, "/limits?format=json").Body.String(), "192.0.2.1")
}

// A mapStore is a kvlimit.Store for one goroutine that writes.
type mapStore map[string]string

func (s mapStore) Get(_ context.Context, key string) (string, bool, error) {
	value, found := s[key]
	return value, found, nil
}

func (s mapStore) Put(_ context.Context, key, value string, _ time.Duration) error {
	s[key] = value
	return nil
}

func TestForms(t *testing.T) {
	t.Setenv("RATE_PER_MINUTE", "1")
	synctest.Test(t, func(t *testing.T) {
		store, mux, contact := mapStore{}, http.NewServeMux(), http.RedirectHandler("/thanks", http.StatusSeeOther)
		config, err := kvlimit.ConfigFromEnv()
		require.NoError(t, err)
		config.Store = store // leave it out to count in this process
		limiter, err := kvlimit.New(config)
		require.NoError(t, err)
		defer limiter.Close()
		limit, err := limiter.Middleware(kvlimit.MiddlewareConfig{})
		require.NoError(t, err)
		mux.Handle("POST /contact", limit(contact))

		assert.Equal(t, http.StatusSeeOther, call(mux, http.MethodPost, "/contact").Code)
		assert.Equal(t, http.StatusTooManyRequests, call(mux, http.MethodPost, "/contact").Code)
		assert.Len(t, store, 2)
	})
}
