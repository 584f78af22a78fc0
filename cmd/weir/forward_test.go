package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestProxyLeavesTheQueryAsItIs(t *testing.T) {
	const query = "z=1&a=1;b=2&q=100%&c=3"
	upstream := startUpstream(t, func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, r.URL.RawQuery) })
	for own, want := range map[string]string{"": query, "/?v=2": "v=2&" + query} {
		base, _ := startProxy(t, "--rule", "9/s", "--upstream", upstream+own)
		_, got := fetch(t, base+"/?"+query)
		assert.Equal(t, want, got)
	}
}

// The client sends the second half of its body only once the answer has begun.
func TestProxyForwardsAnUploadThatOutlastsTheStartOfItsAnswer(t *testing.T) {
	upstream := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		conn := http.NewResponseController(w)
		assert.NoError(t, conn.EnableFullDuplex())
		_, _ = io.WriteString(w, "begun")
		assert.NoError(t, conn.Flush())
		n, err := io.Copy(io.Discard, r.Body)
		_, _ = fmt.Fprintf(w, "got %d bytes, %v", n, err)
	})
	base, _ := startProxy(t, "--rule", "9/s", "--upstream", upstream)
	half := strings.Repeat("x", 100_000)
	conn := send(t, base, "POST / HTTP/1.1\r\nHost: test\r\nContent-Length: 200000\r\n\r\n"+half)
	readUntil(t, conn, "begun")
	_, err := io.WriteString(conn, half)
	require.NoError(t, err)
	readUntil(t, conn, "got 200000 bytes, <nil>")
}

// brokenUpstream returns an https URL of a server that speaks only http.
func brokenUpstream(t *testing.T) string {
	return strings.Replace(startUpstream(t, func(http.ResponseWriter, *http.Request) {}), "http:", "https:", 1)
}

// In full duplex, the server does not read the rest of a body before it answers.
func TestProxyKeepsAConnectionWhoseUploadNobodyRead(t *testing.T) {
	base, _ := startProxy(t, "--rule", "99/s", "--upstream", brokenUpstream(t))
	conn := send(t, base, "")
	answers := bufio.NewReader(conn)
	for range 20 {
		_, err := io.WriteString(conn, "POST / HTTP/1.1\r\nHost: test\r\nContent-Length: 20000\r\n\r\n"+strings.Repeat("x", 20_000))
		require.NoError(t, err)
		res, err := http.ReadResponse(answers, nil)
		require.NoError(t, err)
		require.NoError(t, res.Body.Close())
		require.Equal(t, http.StatusBadGateway, res.StatusCode)
	}
}

func TestProxyGivesAnEarlyAnswerBeforeTheUploadEnds(t *testing.T) {
	refusing := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Connection", "close")
		http.Error(w, "who?", http.StatusUnauthorized)
	})
	for upstream, want := range map[string]int{refusing: http.StatusUnauthorized, brokenUpstream(t): http.StatusBadGateway} {
		base, _ := startProxy(t, "--rule", "9/s", "--upstream", upstream)
		conn := send(t, base, "POST / HTTP/1.1\r\nHost: test\r\nContent-Length: 100000\r\n\r\n"+strings.Repeat("x", 5000))
		require.NoError(t, conn.SetDeadline(time.Now().Add(defaultLimits.stall/4)))
		res, err := http.ReadResponse(bufio.NewReader(conn), nil)
		require.NoError(t, err)
		_, err = io.ReadAll(res.Body)
		require.NoError(t, errors.Join(err, res.Body.Close(), conn.Close()))
		assert.Equal(t, want, res.StatusCode)
	}
}

func TestProxyForwardsAnUploadsTrailer(t *testing.T) {
	upstream := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		_, _ = fmt.Fprintf(w, "%s %v %v", body, r.Trailer, err)
	})
	base, _ := startProxy(t, "--rule", "9/s", "--upstream", upstream)
	answer, err := io.ReadAll(send(t, base, "POST / HTTP/1.1\r\nHost: test\r\nConnection: close\r\nTransfer-Encoding: chunked\r\nTrailer: X-Sum\r\n\r\n"+
		"2\r\nhi\r\n0\r\nX-Sum: abc\r\n\r\n"))
	require.NoError(t, err)
	assert.Contains(t, string(answer), "hi map[X-Sum:[abc]] <nil>")
}

func TestProxyAnswersWithoutAnUploadThatWaitsToBeAskedFor(t *testing.T) {
	base, _ := startProxy(t, "--rule", "9/s", "--upstream", brokenUpstream(t))
	conn := send(t, base, "POST / HTTP/1.1\r\nHost: test\r\nExpect: 100-continue\r\nContent-Length: 5\r\n\r\n")
	require.NoError(t, conn.SetDeadline(time.Now().Add(defaultLimits.stall/2)))
	readUntil(t, conn, "502 Bad Gateway")
}

func TestProxyDecodesNoEscapeInThePath(t *testing.T) {
	upstream := startUpstream(t, func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, "<"+r.RequestURI+">") })
	base, _ := startProxy(t, "--rule", "9/hour", "--upstream", upstream)
	for sent, want := range map[string]string{
		"/a%2Fb(c)":        "/a%2Fb(c)",
		"/a%2Fb|c":         "/a%2Fb%7Cc",
		"/a%2f..%252F/{é}": "/a%2f..%252F/%7B%C3%A9%7D",
	} {
		answer, err := io.ReadAll(send(t, base, "GET "+sent+" HTTP/1.0\r\n\r\n"))
		require.NoError(t, err)
		assert.Contains(t, string(answer), "<"+want+">")
	}
}

func TestProxyGuessesNoContentType(t *testing.T) {
	upstream := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(http.StatusEarlyHints)
		w.Header()["Content-Type"] = r.URL.Query()["type"]
		_, _ = io.WriteString(w, "<html>")
	})
	base, _ := startProxy(t, "--rule", "9/hour", "--upstream", upstream)
	for query, want := range map[string][]string{"": nil, "type=text/plain": {"text/plain"}} {
		_, header, _ := fetchWith(t, base+"/?"+query, nil)
		assert.Equal(t, want, header["Content-Type"])
	}
}

func TestProxyStatesTheTighterOfTwoQuotas(t *testing.T) {
	upstream, _ := startProxy(t, "--rule", "1/hour", "--header-style", "legacy")
	base, _ := startProxy(t, "--rule", "100/hour", "--header-style", "legacy", "--upstream", upstream)
	_, header, _ := fetchWith(t, base, nil)
	assert.Equal(t, []string{"0"}, header.Values("X-RateLimit-Remaining"))
	assert.Equal(t, []string{"1"}, header.Values("X-RateLimit-Limit"))
}

func TestProxyStatesTheTighterOfTwoQuotasOnAnUpgrade(t *testing.T) {
	const upgrade = "Connection: Upgrade\r\nUpgrade: echo\r\n\r\n"
	upstream := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) {
		if conn, _, err := http.NewResponseController(w).Hijack(); assert.NoError(t, err) {
			printf(conn, "HTTP/1.1 101 Switching Protocols\r\nX-RateLimit-Limit: 9\r\nX-RateLimit-Remaining: 5\r\n"+upgrade)
			_ = conn.Close()
		}
	})
	for rule, remaining := range map[string]string{"100/hour": "5", "2/hour": "1"} {
		base, _ := startProxy(t, "--rule", rule, "--header-style", "legacy", "--upstream", upstream)
		res, err := http.ReadResponse(bufio.NewReader(send(t, base, "GET / HTTP/1.1\r\nHost: test\r\n"+upgrade)), nil)
		require.NoError(t, err)
		require.NoError(t, res.Body.Close())
		assert.Equal(t, http.StatusSwitchingProtocols, res.StatusCode)
		assert.Equal(t, []string{remaining}, res.Header.Values("X-RateLimit-Remaining"), rule)
	}
}

func TestProxyStatesTheQuotaAfterAContinue(t *testing.T) {
	upstream := startUpstream(t, func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) })
	base, _ := startProxy(t, "--rule", "9/hour", "--upstream", upstream)
	conn := send(t, base, "POST / HTTP/1.1\r\nHost: test\r\nConnection: close\r\nExpect: 100-continue\r\nContent-Length: 5\r\n\r\n")
	readUntil(t, conn, "100 Continue")
	printf(conn, "hello")
	readUntil(t, conn, "200 OK")
	readUntil(t, conn, `Ratelimit: "default";r=8`)
}

func TestDeadUpstreamDoesNotFloodTheLog(t *testing.T) {
	stderr, err := os.Create(filepath.Join(t.TempDir(), "stderr"))
	require.NoError(t, err)
	defer stderr.Close()
	stdout, _ := launchProxy(t, stderr, "--rule", "999/s", "--upstream", brokenUpstream(t))
	base, start := announcedURL(t, stdout), time.Now()
	for range 100 {
		status, _ := fetch(t, base)
		require.Equal(t, http.StatusBadGateway, status)
	}
	logged, err := os.ReadFile(stderr.Name())
	require.NoError(t, err)
	lines := strings.Count(string(logged), "proxy error")
	assert.GreaterOrEqual(t, lines, 10)
	assert.LessOrEqual(t, lines, 11+int(time.Since(start).Seconds()))
}
