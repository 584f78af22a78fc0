package httplimit_test

import (
	"context"
	"errors"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/monitor"
)

const someonesKey = "192.0.2.1"

func unitsOut(l *weir.Limiter, key string) int64 {
	d := l.Usage(key)[0]
	return d.Limit - d.Remaining + d.Debt
}

func streamUntilHangUp(w http.ResponseWriter, r *http.Request) {
	_ = http.NewResponseController(w).Flush()
	<-r.Context().Done()
}

func openStream(t *testing.T, client *http.Client, target string) (*http.Response, error) {
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, target, nil)
	if err != nil {
		return nil, err
	}
	return client.Do(req)
}

func TestTwentyOfFortyFiveStreamsAreServed(t *testing.T) {
	for name, http2 := range map[string]bool{"HTTP/1.1": false, "HTTP/2": true} {
		t.Run(name, func(t *testing.T) {
			l, _ := limiterOf(t, "20/10m concurrent")
			guard, err := fleet.NewGuard(l, fleet.GuardConfig{Timeout: time.Minute}) // it heeds a cancelled context
			require.NoError(t, err)
			defer guard.Close()
			h, ended := guarding(t, httplimit.Config{Backend: guard}, streamUntilHangUp), make(chan struct{}, 100)
			server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				h.ServeHTTP(w, r)
				ended <- struct{}{}
			}))
			server.EnableHTTP2, server.Config.ErrorLog = http2, log.New(io.Discard, "", 0)
			server.StartTLS()
			t.Cleanup(server.Close)
			awaitEnds := func(n int) {
				for range n {
					<-ended
				}
			}
			open := func(n int) (served []io.Closer) {
				var mu sync.Mutex
				var wg sync.WaitGroup
				for range n {
					wg.Go(func() {
						res, err := openStream(t, server.Client(), server.URL)
						if !assert.NoError(t, err) {
							return
						}
						if res.StatusCode != http.StatusOK {
							assert.Equal(t, http.StatusTooManyRequests, res.StatusCode)
							assert.NoError(t, res.Body.Close())
							return
						}
						mu.Lock()
						defer mu.Unlock()
						served = append(served, res.Body)
					})
				}
				wg.Wait()
				awaitEnds(n - len(served))
				return served
			}

			streams := open(45)
			require.Len(t, streams, 20)
			require.NoError(t, streams[0].Close())
			awaitEnds(1)
			streams = append(streams[1:], open(5)...)
			require.Len(t, streams, 20, "the client that left freed one place")
			for _, s := range streams {
				require.NoError(t, s.Close())
			}
			awaitEnds(20)
			assert.Zero(t, unitsOut(l, "127.0.0.1"))
		})
	}
}

func TestPanicReleases(t *testing.T) {
	l, _ := limiterOf(t, "1/10m concurrent")
	server := httptest.NewServer(guarding(t, httplimit.Config{Backend: l}, func(http.ResponseWriter, *http.Request) {
		panic(http.ErrAbortHandler)
	}))
	defer server.Close()
	for range 3 {
		res, err := openStream(t, server.Client(), server.URL)
		if err == nil {
			_ = res.Body.Close()
		}
		require.ErrorIs(t, err, io.EOF, "the request reached the handler")
	}

	h := limited(t, httplimit.Config{Backend: l, Hidden: func(weir.Claim) bool { panic("in a callback") }})
	assert.Panics(t, func() { record(h, someone, "/") })
	assert.Zero(t, unitsOut(l, someonesKey))
}

// Another caller holds units throughout, so a release too many would show.
func TestEveryClaimIsReleasedOnce(t *testing.T) {
	for name, c := range map[string]httplimit.Config{
		"plain": {}, "refund": {Refund: succeeded}, "wait": {MaxWait: time.Minute},
		"unreported": {Headers: httplimit.HeadersNone, Hidden: func(weir.Claim) bool { return true }},
	} {
		t.Run(name, func(t *testing.T) {
			rate, _ := limiterOf(t, "9/min fixed")
			user, _ := limiterOf(t, "9/10m concurrent")
			all, clock := limiterOf(t, "4/1m concurrent")
			clock.Advance(time.Hour) // so that no claim's decision can release another's units
			user.Take("k", 4)
			all.Take("", 4)
			c.Claims = claiming(
				weir.Claim{Backend: user, Key: "k", N: 1}, weir.Claim{Backend: rate, Key: "k", N: 1},
				weir.Claim{Backend: user, Key: "k", N: 2}, weir.Claim{Backend: user, Key: "free"},
				weir.Claim{Backend: planOf(t, all, weir.Concurrency(9, time.Minute)), N: 2})
			w := record(guarding(t, c, func(w http.ResponseWriter, _ *http.Request) {
				w.WriteHeader(http.StatusOK)
				assert.EqualValues(t, 7, unitsOut(user, "k"))
				assert.EqualValues(t, 6, unitsOut(all, ""))
			}), someone, "/")
			require.Equal(t, http.StatusOK, w.Code)
			assert.EqualValues(t, 4, unitsOut(user, "k"))
			assert.EqualValues(t, 4, unitsOut(all, ""))
			assert.Equal(t, c.Refund != nil, unitsOut(rate, "k") == 0)
		})
	}
}

// A flaky backend fails the calls that it has an error for.
type flaky struct {
	weir.Backend
	take, settle error
}

func (b flaky) TakeContext(ctx context.Context, key string, n int64) (weir.Decision, error) {
	if b.take != nil {
		return weir.Decision{}, b.take
	}
	return b.Backend.TakeContext(ctx, key, n)
}

func (b flaky) SettleContext(ctx context.Context, key string, d weir.Decision, delta int64) error {
	if b.settle != nil {
		return b.settle
	}
	return b.Backend.SettleContext(ctx, key, d, delta)
}

func TestNothingIsReleasedThatWasNotTaken(t *testing.T) {
	l, _ := limiterOf(t, "1/10m concurrent")
	down := flaky{Backend: l, take: errors.New("down")}
	shadow := func(b weir.Backend) weir.Backend {
		m, err := monitor.New(b, monitor.Config{Shadow: true})
		require.NoError(t, err)
		return m
	}
	require.Equal(t, http.StatusOK, record(limited(t, httplimit.Config{Backend: shadow(l)}), someone, "/").Code)
	require.True(t, l.Allow(someonesKey), "what shadow mode did take is released")
	for name, c := range map[string]httplimit.Config{
		"shadow": {Backend: shadow(l)}, "shadow of a failure": {Backend: shadow(down)}, "fail open": {Backend: down, FailOpen: true},
	} {
		assert.Equal(t, http.StatusOK, record(limited(t, c), someone, "/").Code, name)
		assert.EqualValues(t, 1, unitsOut(l, someonesKey), name)
	}
}

func TestFailedReleaseIsReportedAndTheRestGoOn(t *testing.T) {
	l, _ := limiterOf(t, "1/10m concurrent")
	down := errors.New("down")
	var reported error
	record(limited(t, httplimit.Config{
		Claims:  claiming(weir.Claim{Backend: flaky{Backend: l, settle: down}, Key: "a", N: 1}, weir.Claim{Backend: l, Key: "b", N: 1}),
		OnError: func(_ *http.Request, err error) { reported = err },
	}), someone, "/")
	require.ErrorIs(t, reported, down)
	assert.Zero(t, unitsOut(l, "b"))
}

func TestMaxWaitWaitsForARelease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rate, l := outboundLimiter(t, weir.PerSecond(100, 100)), outboundLimiter(t, weir.Concurrency(1, time.Hour))
		for _, c := range []httplimit.Config{
			{Backend: l},
			{Claims: claiming(weir.Claim{Backend: rate, N: 1}, weir.Claim{Backend: l, Key: someonesKey, N: 1})},
		} {
			c.MaxWait = 250 * time.Millisecond
			h := guarding(t, c, func(http.ResponseWriter, *http.Request) { time.Sleep(100 * time.Millisecond) })
			start, codes, took := time.Now(), make([]int, 4), make([]int64, 4)
			var wg sync.WaitGroup
			for i := range codes {
				wg.Go(func() {
					codes[i] = record(h, someone, "/").Code
					took[i] = time.Since(start).Milliseconds()
				})
				synctest.Wait()
			}
			wg.Wait()
			assert.Equal(t, []int{200, 200, 200, 429}, codes)
			assert.Equal(t, []int64{100, 200, 300, 250}, took)
			assert.Zero(t, unitsOut(l, someonesKey))
		}
	})
}

// The name and capacity stay, and the requests come fast enough for the rules to be cached.
func TestReleaseFollowsSetRules(t *testing.T) {
	for _, rate := range []weir.Rule{weir.TokenBucket(100, time.Hour, 100), weir.FixedWindow(100, time.Hour), weir.SlidingWindow(100, time.Hour), weir.SlidingLog(100, time.Hour)} {
		l, err := weir.New(weir.Config{Rules: []weir.Rule{rate}, Clock: new(tickingClock), SweepInterval: -1})
		require.NoError(t, err)
		h := limited(t, httplimit.Config{Backend: l})
		for range 50 {
			record(h, someone, "/")
		}
		require.NoError(t, l.SetRules(weir.Concurrency(100, time.Hour)))
		record(h, someone, "/")
		assert.Zero(t, unitsOut(l, someonesKey), rate)

		record(guarding(t, httplimit.Config{Backend: l}, func(http.ResponseWriter, *http.Request) {
			assert.NoError(t, l.SetRules(rate))
			l.Take(someonesKey, 5)
		}), someone, "/")
		assert.EqualValues(t, 5, unitsOut(l, someonesKey), "a release is no refund of %v", rate)
	}
}

func TestConcurrencyHeaders(t *testing.T) {
	const unit = `;qu="concurrent-requests"`
	const rate, streams, fewer = "api=9/min fixed", "streams=3/10m concurrent", "fewer=2/10m concurrent"
	both := http.Header{
		"Ratelimit":        {`"api";r=8;t=60`, `"streams";r=2`},
		"Ratelimit-Policy": {`"api";q=9;w=60`, `"streams";q=3` + unit},
	}
	legacyRate := http.Header{"X-Ratelimit-Limit": {"9"}, "X-Ratelimit-Remaining": {"8"}, "X-Ratelimit-Reset": {"1893456060"}}
	for _, c := range []struct {
		style httplimit.HeaderStyle
		rules []string
		full  bool // the first rule has nothing left
		want  http.Header
	}{
		{httplimit.HeadersIETF, []string{streams}, false, http.Header{"Ratelimit": {`"streams";r=2`}, "Ratelimit-Policy": {`"streams";q=3` + unit}}},
		{httplimit.HeadersIETF12, []string{streams}, false, http.Header{"Ratelimit": {`"streams";a=2`}, "Ratelimit-Policy": {`"streams";q=3` + unit}}},
		{httplimit.HeadersIETF, []string{streams, rate}, true, http.Header{"Ratelimit": {`"streams";r=0`}, "Ratelimit-Policy": {`"streams";q=3` + unit}, "Retry-After": {"1"}}},
		{httplimit.HeadersIETF, []string{rate, streams}, false, both},
		{httplimit.HeadersIETF, []string{streams, "api=99/min", rate, "api=50/min", "streams=8/1m concurrent"}, false, both},
		{httplimit.HeadersIETF, []string{streams, "9/min fixed", fewer}, false, http.Header{
			"Ratelimit":        {`"default";r=8;t=60`, `"fewer";r=1`, `"streams";r=2`},
			"Ratelimit-Policy": {`"default";q=9;w=60`, `"fewer";q=2` + unit, `"streams";q=3` + unit},
		}},
		{httplimit.HeadersIETF, []string{"3/10m concurrent", "Default=9/min fixed"}, false, http.Header{
			"Ratelimit": {`"Default";r=8;t=60`, `"default-concurrent";r=2`}, "Ratelimit-Policy": {`"Default";q=9;w=60`, `"default-concurrent";q=3` + unit},
		}},
		{httplimit.HeadersLegacy, []string{streams, fewer}, false, http.Header{"X-Ratelimit-Limit": {"2"}, "X-Ratelimit-Remaining": {"1"}}},
		{httplimit.HeadersLegacy, []string{streams}, true, http.Header{"X-Ratelimit-Limit": {"3"}, "X-Ratelimit-Remaining": {"0"}, "Retry-After": {"1"}}},
		{httplimit.HeadersLegacy, []string{streams, rate}, false, legacyRate},
		{httplimit.HeadersLegacy, []string{rate, streams}, false, legacyRate},
	} {
		for _, stacked := range []bool{false, true} {
			var claims []weir.Claim
			for i, text := range c.rules {
				l, _ := limiterOf(t, text)
				if claims = append(claims, weir.Claim{Backend: l, N: 1}); c.full && i == 0 {
					l.Take("", 3)
				}
			}
			h := limited(t, httplimit.Config{Headers: c.style, Claims: claiming(claims...)})
			if stacked {
				h = http.NotFoundHandler()
				for i := len(claims) - 1; i >= 0; i-- {
					h = guarding(t, httplimit.Config{Headers: c.style, Claims: claiming(claims[i])}, h.ServeHTTP)
				}
			}
			assert.Equal(t, c.want, quotaHeaders(record(h, someone, "/")), "%v of %q, stacked: %v", c.style, c.rules, stacked)
		}
	}
}

func quotaHeaders(w *httptest.ResponseRecorder) http.Header {
	h := http.Header{}
	for name, values := range w.Header() {
		if strings.Contains(name, "Ratelimit") || name == "Retry-After" {
			h[name] = values
		}
	}
	return h
}

func TestLegacyHeadersDoNotPassADenialOffAsTheRates(t *testing.T) {
	rate, _ := limiterOf(t, "9/min fixed")
	l, _ := limiterOf(t, "1/10m concurrent")
	l.Take(someonesKey, 1)
	joined := limited(t, httplimit.Config{
		Headers: httplimit.HeadersLegacy,
		Claims:  claiming(weir.Claim{Backend: rate, N: 1}, weir.Claim{Backend: l, Key: someonesKey, N: 1}),
	})
	assert.Equal(t, http.Header{"Retry-After": {"1"}}, quotaHeaders(record(joined, someone, "/")))

	inner := limited(t, httplimit.Config{Backend: l, Headers: httplimit.HeadersLegacy})
	w := record(guarding(t, httplimit.Config{Backend: rate, Headers: httplimit.HeadersLegacy}, inner.ServeHTTP), someone, "/")
	assert.Equal(t, http.StatusTooManyRequests, w.Code)
	assert.Equal(t, "9", w.Header().Get("X-RateLimit-Limit"))
}

// A Guard's fallback decides by a share of the rule, so the rule does not describe its decisions.
func TestFallbackUnitsAreReleased(t *testing.T) {
	l, _ := limiterOf(t, "2/10m concurrent")
	guard, err := fleet.NewGuard(flaky{Backend: l, take: errors.New("down")}, fleet.GuardConfig{Nodes: 2})
	require.NoError(t, err)
	defer guard.Close()
	h := limited(t, httplimit.Config{Backend: guard})
	for range 3 {
		w := record(h, someone, "/")
		require.Equal(t, http.StatusOK, w.Code)
		assert.Equal(t, `"default";q=1;qu="concurrent-requests"`, w.Header().Get("RateLimit-Policy"))
	}
}

func TestTransportReleases(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/stream":
			streamUntilHangUp(w, r)
		case "/whole":
			_, _ = io.WriteString(w, "text")
		case "/cut":
			w.Header().Set("Content-Length", "9")
		case "/empty":
			w.WriteHeader(http.StatusNoContent)
		case "/upgrade":
			conn, buffered, err := http.NewResponseController(w).Hijack()
			if assert.NoError(t, err) {
				defer conn.Close()
				_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
				_, _ = io.Copy(conn, buffered)
			}
		default:
			panic(http.ErrAbortHandler)
		}
	}))
	t.Cleanup(server.Close)
	for path, finish := range map[string]func(*testing.T, io.ReadCloser){
		"/empty": nil, "/abort": nil,
		"/stream": func(t *testing.T, body io.ReadCloser) { require.NoError(t, body.Close()) },
		"/whole": func(t *testing.T, body io.ReadCloser) {
			assert.NotImplements(t, (*io.Writer)(nil), body)
			_, err := io.ReadAll(body)
			require.NoError(t, err)
		},
		"/cut": func(t *testing.T, body io.ReadCloser) {
			_, err := io.ReadAll(body)
			require.ErrorIs(t, err, io.ErrUnexpectedEOF)
		},
		"/upgrade": func(t *testing.T, body io.ReadCloser) {
			conn, ok := body.(interface {
				io.Writer
				CloseWrite() error
			})
			require.True(t, ok)
			_, err := io.WriteString(conn, "ping")
			require.NoError(t, errors.Join(err, conn.CloseWrite()))
			echo, err := io.ReadAll(body)
			require.NoError(t, err)
			assert.Equal(t, "ping", string(echo))
		},
	} {
		t.Run(path, func(t *testing.T) {
			rate, _ := limiterOf(t, "1/s")
			l, _ := limiterOf(t, "9/10m concurrent")
			host := server.Listener.Addr().String()
			l.Take(host, 4)
			res, err := openStream(t, outboundClient(t, httplimit.TransportConfig{
				Backend: rate, Base: server.Client().Transport,
				Plan: func(*http.Request) weir.Backend { return l }, Cost: func(*http.Request) int64 { return 2 },
			}), server.URL+path)
			require.Equal(t, path == "/abort", err != nil, err)
			if finish != nil {
				assert.EqualValues(t, 6, unitsOut(l, host))
				finish(t, res.Body)
			}
			assert.EqualValues(t, 4, unitsOut(l, host))
			if err == nil {
				_ = res.Body.Close()
				assert.EqualValues(t, 4, unitsOut(l, host), "it releases once")
			}
		})
	}
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func TestTransportPausesBeforeItReleases(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var sent atomic.Int32
		client := outboundClient(t, httplimit.TransportConfig{
			Backend: outboundLimiter(t, weir.Concurrency(1, time.Hour)),
			Base: roundTripFunc(func(*http.Request) (*http.Response, error) {
				if sent.Add(1) > 1 {
					return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
				}
				time.Sleep(time.Second)
				return &http.Response{StatusCode: http.StatusTooManyRequests, Header: http.Header{"Retry-After": {"30"}}, Body: http.NoBody}, nil
			}),
		})
		start := time.Now()
		var wg sync.WaitGroup
		for range 2 {
			wg.Go(func() { outboundGet(t, client, "http://example.com") })
		}
		wg.Wait()
		assert.Equal(t, 31*time.Second, time.Since(start))
	})
}

func TestTransportReleasesOnPanicAndReportsAFailure(t *testing.T) {
	l, _ := limiterOf(t, "1/10m concurrent")
	down := errors.New("down")
	var reported error
	client := outboundClient(t, httplimit.TransportConfig{
		Backend:      flaky{Backend: l, settle: down},
		Base:         roundTripFunc(func(*http.Request) (*http.Response, error) { panic("in the base") }),
		OnPauseError: func(_ *http.Request, err error) { reported = err },
	})
	assert.Panics(t, func() { outboundGet(t, client, "http://example.com") })
	assert.ErrorIs(t, reported, down)
}
