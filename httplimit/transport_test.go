package httplimit_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

// outboundStub answers without a network, so that time can be faked. A request
// with the query "429=7" gets a 429 with that Retry-After; likewise 403, 500 and 503.
type outboundStub struct {
	sent, idleClosed atomic.Int32
	after            func()
}

func (s *outboundStub) RoundTrip(r *http.Request) (*http.Response, error) {
	s.sent.Add(1)
	resp := &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: http.NoBody}
	for name, code := range map[string]int{"403": 403, "429": 429, "500": 500, "503": 503} {
		if v, ok := r.URL.Query()[name]; ok {
			resp.StatusCode, resp.Header["Retry-After"] = code, v
		}
	}
	if s.after != nil {
		s.after()
	}
	return resp, nil
}

func (s *outboundStub) CloseIdleConnections() { s.idleClosed.Add(1) }

// outboundBackend has no queue, heeds its context, and fails on demand.
type outboundBackend struct {
	weir.Backend
	takeErr, blockErr error
}

func (b outboundBackend) TakeContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	if b.takeErr != nil {
		return weir.Decision{}, b.takeErr
	}
	return b.Backend.TakeContext(ctx, key, n)
}

func (b outboundBackend) BlockContext(ctx context.Context, key string, d time.Duration) error {
	if err := errors.Join(ctx.Err(), b.blockErr); err != nil {
		return err
	}
	return b.Backend.BlockContext(ctx, key, d)
}

type outboundBody struct {
	io.Reader
	closed int
}

func (b *outboundBody) Close() error { b.closed++; return nil }

func outboundLimiter(t *testing.T, rule weir.Rule) *weir.Limiter {
	l, err := weir.New(weir.Config{Rules: []weir.Rule{rule}, SweepInterval: -1})
	require.NoError(t, err)
	return l
}

func outboundClient(t *testing.T, c httplimit.TransportConfig) *http.Client {
	transport, err := httplimit.NewTransport(c)
	require.NoError(t, err)
	return &http.Client{Transport: transport}
}

func outboundGet(t *testing.T, client *http.Client, target string) int {
	resp, err := client.Get(target)
	if !assert.NoError(t, err) {
		return 0
	}
	defer resp.Body.Close()
	return resp.StatusCode
}

func TestTransportPacesEachHost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stub, start := &outboundStub{}, time.Now()
		client := outboundClient(t, httplimit.TransportConfig{Backend: outboundLimiter(t, weir.TokenBucket(1, time.Second, 1)), Base: stub})
		for _, target := range []string{"https://a.test", "https://b.test", "https://A.test:443", "http://a.test"} {
			outboundGet(t, client, target)
		}
		assert.Equal(t, 2*time.Second, time.Since(start))
		client.CloseIdleConnections()
		assert.EqualValues(t, 1, stub.idleClosed.Load())
	})
}

func TestTransportPausesSleepers(t *testing.T) {
	for _, queued := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			var backend weir.Backend = outboundLimiter(t, weir.TokenBucket(1, time.Second, 1))
			if !queued {
				backend = outboundBackend{Backend: backend}
			}
			answer, start := make(chan struct{}), time.Now()
			stub := &outboundStub{after: func() { <-answer }}
			client := outboundClient(t, httplimit.TransportConfig{Backend: backend, Base: stub})
			var wg sync.WaitGroup
			for _, query := range []string{"429=30", "", "", ""} {
				wg.Go(func() { outboundGet(t, client, "http://a.test?"+query) })
				synctest.Wait()
			}
			close(answer)
			time.Sleep(30*time.Second - time.Millisecond)
			assert.EqualValues(t, 1, stub.sent.Load())
			wg.Wait()
			assert.InDelta(t, 32, time.Since(start).Seconds(), 0.001, "they leave still paced")
		})
	}
}

func TestTransportPauseLength(t *testing.T) {
	for _, c := range []struct {
		query          string
		maxPause, want time.Duration
	}{
		{query: "429=7", want: 7 * time.Second},
		{query: "503=" + url.QueryEscape("Sat, 01 Jan 2000 00:01:00 GMT"), want: time.Minute},
		{query: "429=99999999999999999999", want: 5 * time.Minute},
		{query: "429=7", maxPause: 2 * time.Second, want: 2 * time.Second},
		{query: "429=7", maxPause: -1}, {query: "500=7"}, {query: "429=soon"},
	} {
		synctest.Test(t, func(t *testing.T) {
			l := outboundLimiter(t, weir.TokenBucket(9, time.Second, 9))
			outboundGet(t, outboundClient(t, httplimit.TransportConfig{Backend: l, Base: &outboundStub{}, MaxPause: c.maxPause}), "http://a.test?"+c.query)
			assert.InDelta(t, c.want, l.Peek("a.test", 1).RetryAfter, 2, c.query)
			assert.True(t, l.Peek("b.test", 1).Allowed)
		})
	}
}

func TestTransportNeverShortensAPause(t *testing.T) {
	for _, text := range []string{"0", "1", "junk"} {
		l := outboundLimiter(t, weir.TokenBucket(9, time.Second, 9))
		stub := &outboundStub{after: func() { assert.NoError(t, l.Block("a.test", time.Hour)) }}
		outboundGet(t, outboundClient(t, httplimit.TransportConfig{Backend: l, Base: stub}), "http://a.test?429="+text)
		assert.Greater(t, l.Peek("a.test", 1).RetryAfter, 30*time.Minute, text)
	}
}

func TestTransportPauseOutlivesItsRequest(t *testing.T) {
	l := outboundLimiter(t, weir.TokenBucket(9, time.Second, 9))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	client := outboundClient(t, httplimit.TransportConfig{Backend: outboundBackend{Backend: l}, Base: &outboundStub{after: cancel}})
	r := httptest.NewRequestWithContext(ctx, http.MethodGet, "http://a.test?429=60", nil)
	before := r.Clone(ctx)
	resp, err := client.Transport.RoundTrip(r)
	require.NoError(t, err)
	defer resp.Body.Close()
	assert.Equal(t, before, r)
	assert.Equal(t, weir.ReasonBlocked, l.Peek("a.test", 1).Reason)
}

func TestTransportReportsALostPause(t *testing.T) {
	var got error
	client := outboundClient(t, httplimit.TransportConfig{
		Backend:      outboundBackend{Backend: outboundLimiter(t, weir.TokenBucket(9, time.Second, 9)), blockErr: weir.ErrFull},
		Base:         &outboundStub{},
		OnPauseError: func(_ *http.Request, err error) { got = err },
	})
	assert.Equal(t, 429, outboundGet(t, client, "http://a.test?429=60"))
	assert.ErrorIs(t, got, weir.ErrFull)
}

func TestTransportClosesAnUnsentBody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, broken := outboundLimiter(t, weir.TokenBucket(1, time.Hour, 1)), errors.New("broken")
		l.Allow("a.test")
		for _, c := range []struct {
			config httplimit.TransportConfig
			want   error
		}{
			{httplimit.TransportConfig{Backend: l}, context.Canceled},
			{httplimit.TransportConfig{Backend: l, Cost: func(*http.Request) int64 { return 2 }}, weir.ErrImpossible},
			{httplimit.TransportConfig{Backend: l, Key: func(*http.Request) (string, error) { return "", broken }}, broken},
			{httplimit.TransportConfig{Backend: outboundBackend{Backend: l, takeErr: broken}}, broken},
		} {
			ctx, cancel := context.WithCancel(t.Context())
			defer time.AfterFunc(time.Second, cancel).Stop()
			stub, body := &outboundStub{}, &outboundBody{Reader: strings.NewReader("x")}
			c.config.Base = stub
			_, err := outboundClient(t, c.config).Transport.RoundTrip(httptest.NewRequestWithContext(ctx, http.MethodPost, "http://a.test", body)) //nolint:bodyclose // there is no response
			assert.ErrorIs(t, err, c.want)
			assert.Equal(t, 1, body.closed)
			assert.Zero(t, stub.sent.Load())
		}
	})
}

func TestTransportNeedsABackend(t *testing.T) {
	for _, b := range []weir.Backend{nil, (*weir.Limiter)(nil)} {
		_, err := httplimit.NewTransport(httplimit.TransportConfig{Backend: b})
		assert.ErrorContains(t, err, "Backend is nil")
	}
	_, err := new(httplimit.Transport).RoundTrip(&http.Request{}) //nolint:bodyclose // there is no response
	assert.ErrorContains(t, err, "NewTransport")
}

func TestTransportAgainstAServer(t *testing.T) {
	var hits atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		hits.Add(1)
		w.Header().Set("Retry-After", time.Now().Add(4*time.Minute).UTC().Format(http.TimeFormat))
		w.WriteHeader(http.StatusServiceUnavailable)
	}))
	defer server.Close()
	client := outboundClient(t, httplimit.TransportConfig{Backend: outboundLimiter(t, weir.TokenBucket(9, time.Second, 9))})
	client.Timeout = time.Minute
	assert.Equal(t, 503, outboundGet(t, client, server.URL))

	_, err := client.Get(server.URL) //nolint:bodyclose // there is no response
	var wait *weir.WaitError
	require.ErrorAs(t, err, &wait)
	assert.Equal(t, weir.ReasonBlocked, wait.Decision.Reason)
	var failed *url.Error
	require.ErrorAs(t, err, &failed)
	assert.True(t, failed.Timeout())
	assert.EqualValues(t, 1, hits.Load())
}

func TestTransportPausesAfterAForbiddenThatSaysWhenToReturn(t *testing.T) {
	for query, want := range map[string]time.Duration{"403=60": time.Minute, "403=": 0} {
		synctest.Test(t, func(t *testing.T) {
			l := outboundLimiter(t, weir.PerSecond(10, 10))
			outboundGet(t, outboundClient(t, httplimit.TransportConfig{Backend: l, Base: new(outboundStub)}), "http://a.test?"+query)
			assert.InDelta(t, want, l.Peek("a.test", 1).RetryAfter, float64(time.Millisecond), query)
		})
	}
}
