package httplimit_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

func dialAndSend(t *testing.T, server *httptest.Server, request string) net.Conn {
	t.Helper()
	conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", server.Listener.Addr().String())
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	_, err = io.WriteString(conn, request)
	require.NoError(t, err)
	return conn
}

func TestClientThatHangsUpWhileHeldFreesItsPlace(t *testing.T) {
	for name, rest := range map[string]string{
		"no body":     "\r\n",
		"small body":  "Content-Length: 2\r\n\r\nhi",
		"half a body": "Content-Length: 4\r\n\r\nhi",
		"expectation": "Expect: 100-continue\r\nContent-Length: 2\r\n\r\n",
		"64 KiB":      "Content-Length: 65536\r\n\r\n" + strings.Repeat("x", 65536),
	} {
		t.Run(name, func(t *testing.T) {
			l, clock := limiterOf(t, "1/min")
			require.True(t, l.Allow("127.0.0.1"))
			h := guarding(t, httplimit.Config{Backend: l, MaxWait: time.Hour}, func(http.ResponseWriter, *http.Request) { t.Error("it was handled") })
			ended := make(chan struct{})
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				defer close(ended)
				h.ServeHTTP(w, r)
			}))
			defer server.Close()
			conn := dialAndSend(t, server, "POST / HTTP/1.1\r\nHost: test\r\n"+rest)
			require.NoError(t, clock.WaitForSleepers(t.Context(), 1))
			require.NoError(t, conn.Close())
			select {
			case <-ended:
			case <-time.After(10 * time.Second):
				t.Error("it is still held")
			}
			clock.Advance(time.Minute)
			assert.True(t, l.Allow("127.0.0.1"), "it was charged")
		})
	}
}

// The client sends the rest of its body only once the handler has answered the start.
func TestHeldRequestKeepsItsBodyAndItsConnection(t *testing.T) {
	l, clock := limiterOf(t, "1/min")
	require.True(t, l.Allow("127.0.0.1"))
	server := httptest.NewServer(guarding(t, httplimit.Config{Backend: l, MaxWait: time.Hour}, func(w http.ResponseWriter, r *http.Request) {
		conn := http.NewResponseController(w)
		assert.NoError(t, conn.EnableFullDuplex())
		_, err := io.CopyN(w, r.Body, 5)
		assert.NoError(t, err)
		assert.NoError(t, conn.Flush())
		_, err = io.Copy(w, r.Body)
		assert.NoError(t, err)
	}))
	defer server.Close()
	defer clock.Advance(time.Hour) // so that a failure leaves no request held
	conn := dialAndSend(t, server, "")
	answers := bufio.NewReader(conn)
	for range 2 {
		_, _ = io.WriteString(conn, "POST / HTTP/1.1\r\nHost: test\r\nExpect: 100-continue\r\nContent-Length: 11\r\n\r\nfirst")
		res, err := http.ReadResponse(answers, nil)
		require.NoError(t, err)
		require.NoError(t, res.Body.Close())
		require.Equal(t, http.StatusContinue, res.StatusCode, "the body is being read ahead")
		require.NoError(t, clock.WaitForSleepers(t.Context(), 1))
		clock.Advance(time.Minute)

		res, err = http.ReadResponse(answers, nil)
		require.NoError(t, err)
		_, _ = io.WriteString(conn, "second")
		body, err := io.ReadAll(res.Body)
		require.NoError(t, err)
		require.NoError(t, res.Body.Close())
		assert.Equal(t, "firstsecond", string(body))
		if res.Close { // net/http does not reuse a connection whose expectation is open when the answer begins
			conn = dialAndSend(t, server, "")
			answers = bufio.NewReader(conn)
		}
	}
}

func TestReadingAheadIsBoundedAndChangesNoBody(t *testing.T) {
	for _, size := range []int{1, 5000, 64 << 10, 64<<10 + 1, 1 << 20} {
		for _, failure := range []error{nil, io.ErrUnexpectedEOF} {
			synctest.Test(t, func(t *testing.T) {
				l := outboundLimiter(t, weir.PerSecond(1, 1))
				require.True(t, l.Allow("192.0.2.1"))
				var text strings.Builder
				for i := 0; text.Len() < size; i++ {
					fmt.Fprint(&text, i)
				}
				want := text.String()[:size]
				source := strings.NewReader(want)
				body := io.MultiReader(iotest.HalfReader(source))
				if failure != nil {
					body = io.MultiReader(body, iotest.ErrReader(failure))
				}
				w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(context.Background(), http.MethodPost, "/", body)
				r.ContentLength = min(int64(size), 64<<10) // an outer middleware may have decompressed the body
				guarding(t, httplimit.Config{Backend: l, MaxWait: time.Hour}, func(w http.ResponseWriter, r *http.Request) {
					assert.InDelta(t, min(size, 64<<10), size-source.Len(), 4096, "bytes read ahead")
					_, err := io.Copy(w, r.Body)
					assert.Equal(t, failure, err)
				}).ServeHTTP(w, r)
				assert.True(t, want == w.Body.String(), "the body of %d bytes changed", size)
			})
		}
	}
}

// A pipeListener accepts the connections that are sent on it.
type pipeListener chan net.Conn

func (l pipeListener) Accept() (net.Conn, error) {
	if conn, ok := <-l; ok {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func (l pipeListener) Close() error { close(l); return nil }
func (pipeListener) Addr() net.Addr { return new(net.UnixAddr) }

func TestRestOfAHeldUploadIsNotTakenForARequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := outboundLimiter(t, weir.PerSecond(1, 1))
		require.True(t, l.Allow("unknown"))
		server := &http.Server{Handler: guarding(t, httplimit.Config{Backend: l, MaxWait: time.Hour}, func(_ http.ResponseWriter, r *http.Request) {
			assert.NoError(t, r.Body.Close())
		})}
		listener, start := make(pipeListener), time.Now()
		go func() { _ = server.Serve(listener) }()
		conn, accepted := net.Pipe()
		listener <- accepted
		defer server.Close()
		go func() {
			_, _ = io.WriteString(conn, "POST / HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\n100000\r\n"+strings.Repeat("x\n", 1<<19))
		}()
		answers, err := io.ReadAll(conn)
		require.NoError(t, err)
		assert.GreaterOrEqual(t, time.Since(start), time.Second, "it was not held")
		assert.Equal(t, 1, strings.Count(string(answers), "HTTP/1.1 "), "%s", answers)
	})
}

// The read that ends a chunked body writes to the request's Trailer, which the handler may
// read at any time that it is not itself reading the body.
func TestTrailerOfAHeldRequestDoesNotChangeUnderTheHandler(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := outboundLimiter(t, weir.PerSecond(1, 1))
		require.True(t, l.Allow("unknown"))
		sent, client := io.Pipe()
		go func() {
			_, _ = io.WriteString(client, "POST / HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\nTrailer: Sum\r\n\r\n")
		}()
		r, err := http.ReadRequest(bufio.NewReader(sent))
		require.NoError(t, err)
		r.RemoteAddr = "pipe"
		guarding(t, httplimit.Config{Backend: l, MaxWait: time.Hour}, func(_ http.ResponseWriter, r *http.Request) {
			go func() { _, _ = io.WriteString(client, "0\r\nSum: 7\r\n\r\n") }()
			synctest.Wait()
			assert.Empty(t, r.Trailer.Get("Sum"))
			_, err := io.Copy(io.Discard, r.Body)
			assert.NoError(t, err)
			assert.Equal(t, "7", r.Trailer.Get("Sum"))
		}).ServeHTTP(httptest.NewRecorder(), r)
	})
}
