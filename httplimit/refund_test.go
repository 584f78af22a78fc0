package httplimit_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

func guarding(t *testing.T, c httplimit.Config, next http.HandlerFunc) http.Handler {
	t.Helper()
	limit, err := httplimit.Middleware(c)
	require.NoError(t, err)
	return limit(next)
}

func succeeded(status int) bool { return status < 400 }

// Each way of answering works on a real connection, and gives Refund the status
// that the client sees.
func TestRefundByStatus(t *testing.T) {
	for name, answer := range map[string]func(http.ResponseWriter){
		"failure": func(w http.ResponseWriter) { http.Error(w, "no", http.StatusUnauthorized) },
		"hints":   func(w http.ResponseWriter) { w.WriteHeader(103); w.WriteHeader(403) },
		"string":  func(w http.ResponseWriter) { _, _ = io.WriteString(w, "a") },
		"copy":    func(w http.ResponseWriter) { _, _ = w.(io.ReaderFrom).ReadFrom(strings.NewReader("a")) },
		"no copy": func(w http.ResponseWriter) {
			_, _ = w.(io.ReaderFrom).ReadFrom(strings.NewReader(""))
			w.WriteHeader(502)
		},
		"deadline": func(w http.ResponseWriter) {
			assert.NoError(t, http.NewResponseController(w).SetWriteDeadline(time.Time{}))
			w.WriteHeader(http.StatusNoContent)
		},
		"hijack": func(w http.ResponseWriter) {
			if conn, _, err := w.(http.Hijacker).Hijack(); assert.NoError(t, err) {
				_, err = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\n\r\n")
				assert.NoError(t, errors.Join(err, conn.Close()))
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			l, _ := limiterOf(t, "1/min log")
			seen := make(chan int, 9)
			c := httplimit.Config{Backend: l, Refund: func(status int) bool { seen <- status; return succeeded(status) }}
			server := httptest.NewServer(guarding(t, c, func(w http.ResponseWriter, _ *http.Request) { answer(w) }))
			defer server.Close()
			res, err := server.Client().Get(server.URL)
			require.NoError(t, err)
			require.NoError(t, res.Body.Close())
			assert.Equal(t, res.StatusCode, <-seen)
			assert.Empty(t, seen)
			assert.Equal(t, succeeded(res.StatusCode), l.Allow("127.0.0.1"))
		})
	}
}

func TestStreamIsRefundedWhenItStarts(t *testing.T) {
	l, _ := limiterOf(t, "1/min")
	w := record(guarding(t, httplimit.Config{Backend: l, Refund: succeeded}, func(w http.ResponseWriter, _ *http.Request) {
		assert.False(t, l.Allow("192.0.2.1"))
		w.(http.Flusher).Flush()
		assert.True(t, l.Allow("192.0.2.1"))
	}), someone, "/")
	assert.True(t, w.Flushed)
	assert.False(t, l.Allow("192.0.2.1"), "it was refunded twice")
}

func TestHandlerThatWritesNothingKeepsTheCharge(t *testing.T) {
	l, _ := limiterOf(t, "1/min")
	w := record(guarding(t, httplimit.Config{Backend: l, Refund: succeeded, ReverseProxy: true}, func(http.ResponseWriter, *http.Request) {}), someone, "/")
	assert.False(t, l.Allow("192.0.2.1"))
	assert.NotEmpty(t, w.Header().Get("RateLimit"))
}

func TestPanicKeepsTheCharge(t *testing.T) {
	l, _ := limiterOf(t, "1/min")
	h := guarding(t, httplimit.Config{Backend: l, Refund: succeeded}, func(http.ResponseWriter, *http.Request) { panic("oops") })
	assert.Panics(t, func() { record(h, someone, "/") })
	assert.False(t, l.Allow("192.0.2.1"))
}

// A settleLog honours contexts as a remote backend would, and records refunds.
type settleLog struct {
	weir.Backend
	deltas []int64
	err    error
}

func (b *settleLog) SettleContext(ctx context.Context, key string, d weir.Decision, delta int64) error {
	if err := errors.Join(ctx.Err(), b.err); err != nil {
		return err
	}
	b.deltas = append(b.deltas, delta)
	return b.Backend.SettleContext(ctx, key, d, delta)
}

func TestRefundOfClaimsAfterTheClientHasGone(t *testing.T) {
	a, _ := limiterOf(t, "10/min log")
	b, clock := limiterOf(t, "10/min fixed")
	clock.Advance(time.Hour) // only its own Decision finds b's window
	twice, broken := &settleLog{Backend: a}, &settleLog{Backend: a, err: io.EOF}
	shadowed := &settleLog{Backend: cannedBackend{decision: weir.Decision{Allowed: true, Reason: weir.ReasonLimited}}}
	var seen error
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	guarding(t, httplimit.Config{
		Claims: claiming(
			weir.Claim{Backend: twice, Key: "k", N: 2}, weir.Claim{Backend: broken, Key: "other", N: 1},
			weir.Claim{Backend: shadowed, N: 1}, weir.Claim{Backend: b, Key: "k", N: 1}, weir.Claim{Backend: twice, Key: "k", N: 3}),
		Refund:  succeeded,
		OnError: func(_ *http.Request, err error) { seen = err },
	}, func(w http.ResponseWriter, _ *http.Request) {
		assert.EqualValues(t, 5, a.Peek("k", 1).Remaining)
		cancel()
		w.WriteHeader(http.StatusOK)
	}).ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil))

	assert.Equal(t, []int64{-5}, twice.deltas)
	assert.Empty(t, shadowed.deltas)
	assert.True(t, a.Take("k", 10).Allowed)
	assert.True(t, b.Take("k", 10).Allowed)
	assert.ErrorIs(t, seen, io.EOF)
}

type pushRecorder struct {
	http.ResponseWriter
	target  string
	options *http.PushOptions
}

func (w *pushRecorder) Push(target string, options *http.PushOptions) error {
	w.target, w.options = target, options
	return io.EOF
}

func TestPushReachesTheUnderlyingWriter(t *testing.T) {
	l, _ := limiterOf(t, "1/min")
	options := &http.PushOptions{Method: http.MethodHead}
	var err error
	h := guarding(t, httplimit.Config{Backend: l, Refund: succeeded}, func(w http.ResponseWriter, _ *http.Request) {
		err = w.(http.Pusher).Push("/a.css", options)
		w.WriteHeader(http.StatusOK)
	})
	w := &pushRecorder{ResponseWriter: httptest.NewRecorder()}
	h.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
	assert.ErrorIs(t, err, io.EOF)
	assert.Equal(t, "/a.css", w.target)
	assert.Same(t, options, w.options)

	record(h, someone, "/")
	assert.ErrorIs(t, err, http.ErrNotSupported)
}

func TestRefundComesWithTheFirstByteOfACopy(t *testing.T) {
	l, _ := limiterOf(t, "1/min")
	source, feed := io.Pipe()
	server := httptest.NewServer(guarding(t, httplimit.Config{Claims: claiming(weir.Claim{Backend: l, N: 1}), Refund: succeeded},
		func(w http.ResponseWriter, _ *http.Request) {
			n, err := io.Copy(w, source)
			assert.NoError(t, err)
			assert.EqualValues(t, 2, n)
		}))
	defer server.Close()
	go func() {
		_, _ = io.WriteString(feed, "a")
		_, _ = io.WriteString(feed, "b") // is read once "a" has been written
		assert.True(t, l.Peek("", 1).Allowed)
		_ = feed.Close()
	}()
	res, err := server.Client().Get(server.URL)
	require.NoError(t, err)
	defer res.Body.Close()
	body, err := io.ReadAll(res.Body)
	require.NoError(t, err)
	assert.Equal(t, "ab", string(body))
}
