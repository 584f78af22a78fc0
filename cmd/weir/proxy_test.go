package main

import (
	"bufio"
	"context"
	"errors"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func announcedURL(t *testing.T, stdout *bufio.Reader) string {
	t.Helper()
	return announced(t, stdout, "listening")
}

func announced(t *testing.T, stdout *bufio.Reader, label string) string {
	t.Helper()
	line, err := stdout.ReadString('\n')
	require.NoError(t, err)
	base, ok := strings.CutPrefix(strings.TrimSpace(line), "weir proxy: "+label+" on ")
	require.True(t, ok, line)
	return base
}

// startProxy runs the proxy on a free port until stop is called or the test
// ends, and checks that it then exits cleanly.
func startProxy(t *testing.T, args ...string) (base string, stop func()) {
	t.Helper()
	stdout, stop := launchProxy(t, io.Discard, args...)
	return announcedURL(t, stdout), stop
}

func launchProxy(t *testing.T, stderr io.Writer, args ...string) (stdout *bufio.Reader, stop func()) {
	t.Helper()
	ctx, stop := context.WithCancel(t.Context())
	r, w := io.Pipe()
	status := make(chan int, 1)
	go func() {
		status <- run(ctx, append([]string{"proxy", "--listen", "127.0.0.1:0", "--state", "none"}, args...), w, stderr)
		_ = w.Close()
	}()
	t.Cleanup(func() { assert.Zero(t, <-status) })
	return bufio.NewReader(r), stop
}

// captureLog returns a standard error for a proxy, and a function that reads it.
func captureLog(t *testing.T) (stderr io.Writer, logged func() string) {
	t.Helper()
	file, err := os.Create(filepath.Join(t.TempDir(), "stderr"))
	require.NoError(t, err)
	t.Cleanup(func() { _ = file.Close() })
	return file, func() string {
		text, err := os.ReadFile(file.Name())
		require.NoError(t, err)
		return string(text)
	}
}

func startUpstream(t *testing.T, h http.HandlerFunc) string {
	t.Helper()
	server := httptest.NewServer(h)
	t.Cleanup(server.Close)
	return server.URL
}

// fetch gets target while claiming to forward for someone else.
func fetch(t *testing.T, target string) (status int, body string) {
	t.Helper()
	status, _, body = fetchWith(t, target, http.Header{"X-Forwarded-For": {"192.0.2.9"}})
	return status, body
}

// fetcher has its own connections, since a test server that closes cuts the default client's.
var fetcher = &http.Client{Transport: new(http.Transport)}

func fetchWith(t *testing.T, target string, sent http.Header) (status int, header http.Header, body string) {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, target, nil)
	require.NoError(t, err)
	maps.Copy(req.Header, sent)
	req.Host = sent.Get("Host")
	res, err := fetcher.Do(req)
	require.NoError(t, err)
	text, err := io.ReadAll(res.Body)
	require.NoError(t, errors.Join(err, res.Body.Close()))
	return res.StatusCode, res.Header, string(text)
}

// send opens a connection to base and writes request to it.
func send(t *testing.T, base, request string) net.Conn {
	t.Helper()
	conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", strings.TrimPrefix(base, "http://"))
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	_, err = io.WriteString(conn, request)
	require.NoError(t, err)
	return conn
}

// readUntil reads from conn until want has arrived.
func readUntil(t *testing.T, conn net.Conn, want string) {
	t.Helper()
	for got, buf := "", make([]byte, 1); !strings.HasSuffix(got, want); got += string(buf) {
		_, err := conn.Read(buf)
		require.NoError(t, err, "waiting for %q after %q", want, got)
	}
}

const getRoot = "GET / HTTP/1.1\r\nHost: test\r\n\r\n"

func TestProxyListensOnLoopbackByDefault(t *testing.T) {
	o, err := parseProxyFlags([]string{"--rule", "1/s"})
	require.NoError(t, err)
	assert.Equal(t, "127.0.0.1:8080", o.listen)
}

func TestProxyAppliesEveryRule(t *testing.T) {
	base, _ := startProxy(t, "--rule", "100/s", "--rule", "1/day burst 2")
	for _, want := range []int{http.StatusOK, http.StatusOK, http.StatusTooManyRequests} {
		status, body := fetch(t, base)
		assert.Equal(t, want, status)
		assert.Contains(t, body, http.StatusText(want))
	}
	readUntil(t, send(t, base, getRoot), "Retry-After: 86")
}

func TestProxyForwardsOnlyAllowedRequests(t *testing.T) {
	var calls atomic.Int32
	upstream := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		calls.Add(1)
		w.WriteHeader(http.StatusTeapot)
		printf(w, "%s for %s", r.RequestURI, r.Header["X-Forwarded-For"])
	})
	base, _ := startProxy(t, "--rule", "1/day token", "--upstream", upstream+"/v1")
	status, body := fetch(t, base+"/a%2Fb?q=1")
	assert.Equal(t, http.StatusTeapot, status)
	assert.Equal(t, "/v1/a%2Fb?q=1 for [127.0.0.1]", body)
	status, _ = fetch(t, base)
	assert.Equal(t, http.StatusTooManyRequests, status)
	assert.EqualValues(t, 1, calls.Load())
}

func TestProxyReportsBrokenUpstream(t *testing.T) {
	upstream := startUpstream(t, func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	base, _ := startProxy(t, "--rule", "1/day token", "--upstream", upstream)
	status, _ := fetch(t, base)
	assert.Equal(t, http.StatusBadGateway, status)
}

func TestErrorsShowNoToken(t *testing.T) {
	upstream := startUpstream(t, func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	stderr, logged := captureLog(t)
	stdout, _ := launchProxy(t, stderr, "--rule", "9/s", "--key", "header:X-Key", "--upstream", upstream+"?a=secret")
	fetchWith(t, announcedURL(t, stdout)+"/secret?b=secret", http.Header{"X-Key": {"secret"}})
	assert.Contains(t, logged(), "proxy error")
	assert.NotContains(t, logged(), "secret")

	for _, bad := range []string{"http://secret@[::1]", "http://u:pw@[::1]?a=secret", "u:secret@[::1]", "http://u:secret/@[::1]", "htp://[::1]?a=secret"} {
		status, _, stderr := runOnce("proxy", "--rule", "1/s", "--upstream", bad)
		assert.Equal(t, 2, status, bad)
		assert.NotContains(t, stderr, "secret")
	}
}

func TestProxyReportsAddressInUse(t *testing.T) {
	base, _ := startProxy(t, "--rule", "1/s")
	for _, name := range []string{"--listen", "--debug-listen"} {
		status, stdout, stderr := runOnce("proxy", "--rule", "1/s", "--listen", "127.0.0.1:0", name, strings.TrimPrefix(base, "http://"))
		assert.Equal(t, 1, status)
		assert.Empty(t, stdout)
		assert.Contains(t, stderr, "choose another address with "+name)
	}
}

func TestProxyStreamsThroughShutdown(t *testing.T) {
	finish := make(chan struct{})
	upstream := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodHead {
			return
		}
		printf(w, "first")
		assert.NoError(t, http.NewResponseController(w).Flush())
		select {
		case <-finish:
			printf(w, "second")
		case <-r.Context().Done():
		}
	})
	base, stop := startProxy(t, "--rule", "2/day token", "--upstream", upstream)
	stream, idle := send(t, base, getRoot), send(t, base, "HEAD / HTTP/1.1\r\nHost: test\r\n\r\n")
	readUntil(t, stream, "first")
	readUntil(t, idle, "200 OK")

	stop()
	_, err := io.ReadAll(idle) // ends once shutdown has begun
	require.NoError(t, err)
	close(finish)
	readUntil(t, stream, "second")
}

func TestProxyUpgradesConnections(t *testing.T) {
	const upgrade = "Connection: Upgrade\r\nUpgrade: echo\r\n\r\n"
	upstream := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		if conn, _, err := http.NewResponseController(w).Hijack(); assert.NoError(t, err) {
			printf(conn, "HTTP/1.1 101 Switching Protocols\r\n"+upgrade)
			_, _ = io.CopyN(conn, conn, 4)
			_ = conn.Close()
		}
	})
	base, _ := startProxy(t, "--rule", "1/day token", "--upstream", upstream)
	conn := send(t, base, "GET / HTTP/1.1\r\nHost: test\r\n"+upgrade)
	readUntil(t, conn, "\r\n\r\n")
	printf(conn, "ping")
	readUntil(t, conn, "ping")
}

func TestExemptPreflightsLeaveTheQuotaToRealRequests(t *testing.T) {
	base, _ := startProxy(t, "--rule", "2/hour log", "--exempt", "preflight")
	for _, want := range []string{"200", "200", "429"} {
		conn := send(t, base, "OPTIONS / HTTP/1.1\r\nHost: test\r\nOrigin: https://a.test\r\nAccess-Control-Request-Method: PUT\r\n\r\n"+
			"PUT / HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n")
		answers, err := io.ReadAll(conn)
		require.NoError(t, err)
		assert.Regexp(t, `(?s)^HTTP/1.1 200.*HTTP/1.1 `+want, string(answers))
	}
}

func TestProxyBansAllButTheExempt(t *testing.T) {
	base, _ := startProxy(t, "--rule", "1/hour", "--ban", "48h", "--trusted-proxy", "127.0.0.1", "--exempt", "path:/health", "--exempt", "ip:203.0.113.0/24")
	for _, c := range []struct{ client, path, retry string }{
		{"192.0.2.1", "/", ""}, {"192.0.2.1", "/", "172800"}, {"192.0.2.1", "/health", ""}, {"203.0.113.7", "/", ""}, {"203.0.113.7", "/", ""},
	} {
		_, header, _ := fetchWith(t, base+c.path, http.Header{"X-Forwarded-For": {c.client}})
		assert.Equal(t, c.retry, header.Get("Retry-After"), "%+v", c)
	}
}

func TestProxyRefusesLongHeaders(t *testing.T) {
	long := http.Header{"Cookie": {strings.Repeat("a", 40<<10)}}
	for want, flags := range map[int][]string{http.StatusRequestHeaderFieldsTooLarge: nil, http.StatusOK: {"--max-header-bytes", "65536"}} {
		base, _ := startProxy(t, append(flags, "--rule", "9/s")...)
		status, _, _ := fetchWith(t, base, long)
		assert.Equal(t, want, status)
	}
}

func TestProxyRefusesConnectionsBeyondItsCap(t *testing.T) {
	base, _ := startProxy(t, "--rule", "999/s", "--max-connections", "2")
	open := []net.Conn{send(t, base, getRoot), send(t, base, getRoot)}
	for _, conn := range open {
		readUntil(t, conn, "OK\n")
	}
	readUntil(t, send(t, base, ""), "503 Service Unavailable")

	printf(open[0], "GET / HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n")
	_, err := io.ReadAll(open[0])
	require.NoError(t, err)
	readUntil(t, send(t, base, getRoot), "200 OK")
	readUntil(t, send(t, base, ""), "503 Service Unavailable")
}

func TestDrainTimeBoundsShutdown(t *testing.T) {
	upstream := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		assert.NoError(t, http.NewResponseController(w).Flush())
		<-r.Context().Done()
	})
	base, stop := startProxy(t, "--rule", "9/s", "--upstream", upstream, "--drain", "0")
	conn := send(t, base, getRoot)
	readUntil(t, conn, "200 OK")
	require.NoError(t, conn.SetDeadline(time.Now().Add(defaultLimits.drain/2)))
	stop()
	_, err := io.ReadAll(conn)
	require.NoError(t, err)
}
