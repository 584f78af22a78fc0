package httplimit_test

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/weirtest"
)

// These tests are about how long a request keeps its place under a concurrency rule.

const (
	loopback = "127.0.0.1"
	upgrade  = "GET / HTTP/1.1\r\nHost: test\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n"
	switched = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n"
)

// outlast lets ten holds of a minute go by. The clock runs each renewal as it falls due.
func outlast(clock *weirtest.Clock) {
	for range 40 {
		clock.Advance(15 * time.Second)
		runtime.GC()
	}
}

func awaitUnits(t *testing.T, l *weir.Limiter, key string, want int64) {
	t.Helper()
	require.Eventually(t, func() bool { return unitsOut(l, key) == want }, 10*time.Second, time.Millisecond)
}

// awaitLapse moves the clock until renewal has stopped and the units have lapsed.
func awaitLapse(t *testing.T, l *weir.Limiter, clock *weirtest.Clock, key string) {
	t.Helper()
	quiet := 0
	require.Eventually(t, func() bool {
		if quiet++; clock.Sleepers() > 0 || unitsOut(l, key) > 0 {
			quiet = 0
		}
		runtime.GC()
		clock.Advance(15 * time.Second)
		return quiet == 10
	}, 10*time.Second, time.Millisecond)
}

// onBothProtocols runs a test with a way to start servers of HTTP/1.1, and then of HTTP/2.
func onBothProtocols(t *testing.T, test func(t *testing.T, start func(http.Handler) *httptest.Server)) {
	for name, http2 := range map[string]bool{"HTTP/1.1": false, "HTTP/2": true} {
		t.Run(name, func(t *testing.T) {
			test(t, func(h http.Handler) *httptest.Server {
				server := httptest.NewUnstartedServer(h)
				server.EnableHTTP2 = http2
				server.StartTLS()
				t.Cleanup(server.Close)
				return server
			})
		})
	}
}

func TestStreamKeepsItsPlaceBeyondTheHold(t *testing.T) {
	onBothProtocols(t, func(t *testing.T, start func(http.Handler) *httptest.Server) {
		l, clock := limiterOf(t, "1/1m concurrent")
		server := start(guarding(t, httplimit.Config{Backend: l}, streamUntilHangUp))
		first, err := openStream(t, server.Client(), server.URL)
		require.NoError(t, err)
		outlast(clock)

		second, err := openStream(t, server.Client(), server.URL)
		require.NoError(t, err)
		assert.Equal(t, http.StatusTooManyRequests, second.StatusCode)
		require.NoError(t, errors.Join(second.Body.Close(), first.Body.Close()))
		awaitUnits(t, l, loopback, 0)
	})
}

// serveHijacking runs a server that hijacks each connection, gives it to use, and returns. The
// function that it returns sends a request, and gives the status once the middleware has returned.
func serveHijacking(t *testing.T, use func(net.Conn), stack ...httplimit.Config) func() (int, *bufio.Reader, net.Conn) {
	var h http.Handler = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if conn, _, err := http.NewResponseController(w).Hijack(); assert.NoError(t, err) {
			_, _ = io.WriteString(conn, switched)
			use(conn)
		}
	})
	for _, c := range stack {
		h = guarding(t, c, h.ServeHTTP)
	}
	returned := make(chan struct{}, 1)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h.ServeHTTP(w, r)
		returned <- struct{}{}
	}))
	t.Cleanup(server.Close)
	return func() (int, *bufio.Reader, net.Conn) {
		conn := dialAndSend(t, server, upgrade)
		<-returned
		answer := bufio.NewReader(conn)
		res, err := http.ReadResponse(answer, nil)
		require.NoError(t, err)
		require.NoError(t, res.Body.Close())
		return res.StatusCode, answer, conn
	}
}

func TestHijackedConnectionKeepsItsPlaceUntilItIsClosed(t *testing.T) {
	for name, c := range map[string]httplimit.Config{
		"plain": {}, "refund": {Refund: succeeded}, "receipts": {Receipts: true}, "proxy": {ReverseProxy: true},
	} {
		t.Run(name, func(t *testing.T) {
			l, clock := limiterOf(t, "2/1m concurrent")
			outer, _ := limiterOf(t, "9/1m concurrent")
			c.Backend = l
			open := make(chan net.Conn, 20)
			connect := serveHijacking(t, func(conn net.Conn) { open <- conn }, c, httplimit.Config{Backend: outer})
			for range 10 {
				connect()
			}
			require.Len(t, open, 2)
			assert.EqualValues(t, 2, unitsOut(outer, loopback))
			outlast(clock)
			status, _, _ := connect()
			require.Equal(t, http.StatusTooManyRequests, status)

			conn := <-open
			require.NoError(t, conn.Close())
			require.ErrorIs(t, conn.Close(), net.ErrClosed)
			assert.EqualValues(t, 1, unitsOut(l, loopback))
			assert.EqualValues(t, 1, unitsOut(outer, loopback))
			connect()
			connect()
			require.Len(t, open, 2)
			require.NoError(t, errors.Join((<-open).Close(), (<-open).Close()))
			assert.Zero(t, unitsOut(l, loopback))
		})
	}
}

// Another caller holds units throughout, so a release too many would show.
func TestHandlerThatClosesItsHijackedConnectionReleasesOnceAsItReturns(t *testing.T) {
	l, _ := limiterOf(t, "9/1m concurrent")
	l.Take(loopback, 4)
	status, _, _ := serveHijacking(t, func(conn net.Conn) {
		assert.NoError(t, conn.Close())
		assert.Error(t, conn.Close())
		assert.EqualValues(t, 5, unitsOut(l, loopback))
	}, httplimit.Config{Backend: l})()
	require.Equal(t, http.StatusSwitchingProtocols, status)
	assert.EqualValues(t, 4, unitsOut(l, loopback))
}

func TestDroppedHijackedConnectionLapses(t *testing.T) {
	l, clock := limiterOf(t, "1/1m concurrent")
	serveHijacking(t, func(net.Conn) {}, httplimit.Config{Backend: l, Receipts: true})()
	require.EqualValues(t, 1, unitsOut(l, loopback))
	awaitLapse(t, l, clock, loopback)
}

func TestHijackedConnectionKeepsItsAbilities(t *testing.T) {
	l, _ := limiterOf(t, "1/1m concurrent")
	open := make(chan net.Conn, 1)
	_, answer, client := serveHijacking(t, func(conn net.Conn) { open <- conn }, httplimit.Config{Backend: l})()
	conn, ok := (<-open).(interface {
		io.Closer
		io.ReaderFrom
		io.WriterTo
		syscall.Conn
		CloseWrite() error
		NetConn() net.Conn
	})
	require.True(t, ok)
	defer conn.Close()
	assert.IsType(t, new(net.TCPConn), conn.NetConn())
	_, err := conn.SyscallConn()
	require.NoError(t, err)

	_, err = conn.ReadFrom(strings.NewReader("ping"))
	require.NoError(t, errors.Join(err, conn.CloseWrite()))
	sent, err := io.ReadAll(answer)
	require.NoError(t, err)
	_, err = client.Write(sent)
	require.NoError(t, errors.Join(err, client.Close()))
	var echo strings.Builder
	_, err = conn.WriteTo(&echo)
	require.NoError(t, err)
	assert.Equal(t, "ping", echo.String())
	assert.EqualValues(t, 1, unitsOut(l, loopback), "it has not been closed")
}

// answerAfterEOF switches protocols, and repeats what it was sent once that has ended.
func answerAfterEOF(w http.ResponseWriter, _ *http.Request) {
	if conn, buffered, err := http.NewResponseController(w).Hijack(); err == nil {
		defer conn.Close()
		_, _ = io.WriteString(conn, switched)
		sent, _ := io.ReadAll(buffered)
		_, _ = conn.Write(sent)
	}
}

func TestUpgradeThroughAReverseProxyKeepsItsPlace(t *testing.T) {
	upstream := httptest.NewServer(http.HandlerFunc(answerAfterEOF))
	defer upstream.Close()
	target, err := url.Parse(upstream.URL)
	require.NoError(t, err)
	l, clock := limiterOf(t, "1/1m concurrent")
	server := httptest.NewServer(guarding(t, httplimit.Config{Backend: l, ReverseProxy: true}, httputil.NewSingleHostReverseProxy(target).ServeHTTP))
	defer server.Close()

	conn := dialAndSend(t, server, upgrade)
	answer := bufio.NewReader(conn)
	res, err := http.ReadResponse(answer, nil)
	require.NoError(t, err)
	require.NoError(t, res.Body.Close())
	require.Equal(t, http.StatusSwitchingProtocols, res.StatusCode)
	outlast(clock)
	assert.EqualValues(t, 1, unitsOut(l, loopback))

	_, err = io.WriteString(conn, "ping")
	require.NoError(t, errors.Join(err, conn.(*net.TCPConn).CloseWrite()))
	echo, err := io.ReadAll(answer)
	require.NoError(t, err)
	assert.Equal(t, "ping", string(echo))
	awaitUnits(t, l, loopback, 0)
}

// fetch sends a request to server through a Transport over l.
func fetch(ctx context.Context, t *testing.T, l *weir.Limiter, server *httptest.Server) *http.Response {
	t.Helper()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, server.URL, nil)
	require.NoError(t, err)
	res, err := outboundClient(t, httplimit.TransportConfig{Backend: l, Base: server.Client().Transport}).Do(req)
	require.NoError(t, err)
	return res
}

func TestResponseKeepsItsPlaceBeyondTheHold(t *testing.T) {
	onBothProtocols(t, func(t *testing.T, start func(http.Handler) *httptest.Server) {
		l, clock := limiterOf(t, "1/1m concurrent")
		server := start(http.HandlerFunc(streamUntilHangUp))
		res := fetch(t.Context(), t, l, server)
		outlast(clock)
		assert.EqualValues(t, 1, unitsOut(l, server.Listener.Addr().String()))
		require.NoError(t, res.Body.Close())
		assert.Zero(t, unitsOut(l, server.Listener.Addr().String()))
	})
}

func TestCancelledRequestFreesItsPlaceThoughItsBodyIsNotClosed(t *testing.T) {
	onBothProtocols(t, func(t *testing.T, start func(http.Handler) *httptest.Server) {
		l, _ := limiterOf(t, "1/1h concurrent")
		server := start(http.HandlerFunc(streamUntilHangUp))
		ctx, cancel := context.WithCancel(t.Context())
		first := fetch(ctx, t, l, server)
		cancel()

		ctx, cancel = context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		second := fetch(ctx, t, l, server)
		defer second.Body.Close()
		_ = first.Body.Close()
		assert.EqualValues(t, 1, unitsOut(l, server.Listener.Addr().String()), "the first released twice")
	})
}

// The request's context lives on, as an application's does.
func TestDroppedResponseLapses(t *testing.T) {
	onBothProtocols(t, func(t *testing.T, start func(http.Handler) *httptest.Server) {
		l, clock := limiterOf(t, "1/1m concurrent")
		server := start(http.HandlerFunc(streamUntilHangUp))
		fetch(t.Context(), t, l, server) //nolint:bodyclose // That is the mistake under test.
		require.EqualValues(t, 1, unitsOut(l, server.Listener.Addr().String()))
		awaitLapse(t, l, clock, server.Listener.Addr().String())
	})
}

// WebSocket clients cancel the handshake's context, and go on using the connection.
func TestUpgradedResponseOutlivesItsContext(t *testing.T) {
	l, clock := limiterOf(t, "1/1m concurrent")
	server := httptest.NewServer(http.HandlerFunc(answerAfterEOF))
	defer server.Close()
	ctx, cancel := context.WithCancel(t.Context())
	res := fetch(ctx, t, l, server)
	cancel()
	outlast(clock)
	assert.EqualValues(t, 1, unitsOut(l, server.Listener.Addr().String()))
	require.NoError(t, res.Body.Close())
	assert.Zero(t, unitsOut(l, server.Listener.Addr().String()))
}

func TestHeldResponseGetsItsTrailer(t *testing.T) {
	onBothProtocols(t, func(t *testing.T, start func(http.Handler) *httptest.Server) {
		l, _ := limiterOf(t, "1/1m concurrent")
		res := fetch(t.Context(), t, l, start(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			assert.NoError(t, http.NewResponseController(w).Flush())
			w.Header().Set(http.TrailerPrefix+"Sum", "7")
		})))
		defer res.Body.Close()
		_, err := io.ReadAll(res.Body)
		require.NoError(t, err)
		assert.Equal(t, "7", res.Trailer.Get("Sum"))
	})
}
