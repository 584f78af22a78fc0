package caddylimit_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

// startHTTP3 runs a site over TLS, whose handler says whether a request came as early data.
func startHTTP3(t *testing.T, weir string) *instance {
	c := newInstance(t)
	c.Server = program.Serve(t, func(addr, _ string) *exec.Cmd {
		_, port, _ := net.SplitHostPort(addr)
		return c.command("run", "Caddyfile", fmt.Sprintf(`{
			admin %s
			auto_https disable_redirects
			skip_install_trust
			default_bind 127.0.0.1
		}
		localhost:%s {
			tls internal
			@early tls early_data
			header @early Early yes
			%s
			respond hello
		}`, c.admin, port, weir))
	})
	c.AwaitOutput(t, "certificate obtained successfully")
	return c
}

// An h3Client has one address, and resumes its sessions.
type h3Client struct {
	*instance
	address string
	tls     *tls.Config
}

// newH3Client returns a client that has the ticket for a session.
func newH3Client(c *instance, address string) h3Client {
	sessions := tls.NewLRUClientSessionCache(1)
	h := h3Client{c, address, &tls.Config{ServerName: "localhost", InsecureSkipVerify: true, ClientSessionCache: sessions}}
	require.Eventually(c.t, func() bool {
		_, _ = h.send(http.MethodGet, "/")
		_, ok := sessions.Get("localhost")
		return ok
	}, time.Minute, 10*time.Millisecond)
	return h
}

// send makes a request on a new connection, and returns its status and whether it was early.
func (h h3Client) send(method, path string) (status int, early bool) {
	udp, err := net.ListenPacket("udp", h.address+":0")
	require.NoError(h.t, err)
	defer udp.Close()
	server, err := net.ResolveUDPAddr("udp", h.Addr)
	require.NoError(h.t, err)
	transport := &http3.Transport{TLSClientConfig: h.tls, Dial: func(ctx context.Context, _ string, t *tls.Config, q *quic.Config) (*quic.Conn, error) {
		return quic.DialEarly(ctx, &distantConn{PacketConn: udp}, server, t, q)
	}}
	defer transport.Close()
	req, err := http.NewRequestWithContext(h.t.Context(), method, fmt.Sprint("https://localhost:", server.Port, path), nil)
	require.NoError(h.t, err)
	res, err := transport.RoundTrip(req)
	if err != nil {
		return 0, false
	}
	defer res.Body.Close()
	return res.StatusCode, res.Header.Get("Early") != ""
}

// A distantConn hears from the server late, so that the handshake does not overtake a request.
type distantConn struct {
	net.PacketConn
	heard atomic.Bool
}

func (c *distantConn) ReadFrom(p []byte) (int, net.Addr, error) {
	n, from, err := c.PacketConn.ReadFrom(p)
	if !c.heard.Swap(true) {
		time.Sleep(150 * time.Millisecond)
	}
	return n, from, err
}

// statuses makes n requests after their handshakes, or else as early data.
func (h h3Client) statuses(n int, path string, early bool) (all []int) {
	h.t.Helper()
	for range n {
		status, wasEarly := h.send(map[bool]string{false: http.MethodGet, true: http3.MethodGet0RTT}[early], path)
		require.Equal(h.t, early, wasEarly, "whether the request came as early data")
		all = append(all, status)
	}
	return all
}

func TestEarlyDataSharesNoKeyAndEarnsNoBan(t *testing.T) {
	limit := "rule 4/hour\nban 1d"
	c := startHTTP3(t, directive(
		on("peer", "key {remote_host}", limit),
		on("client", "key {client_ip}", limit),
		on("keyless", byKey, limit),
		on("token", "key {query.key}", "rule 1/hour", "ban 1d"),
		zone("trial", "match {\npath /trial\nclient_ip 127.0.0.0/8\n}", "key {client_ip}", "rule 1/hour", "shadow"),
		on("last", "key {client_ip}", "rule 1/1h concurrent"),
		on("spare", "key {client_ip}", "rule 2/1h concurrent"),
		on("counted", "key {remote_host}", "rule 1/hour", "shadow"),
	))
	const early, verified = true, false
	first, second := newH3Client(c, noisy), newH3Client(c, bystander)
	for name, query := range map[string]string{"peer": "key=", "client": "key=", "keyless": "client="} {
		path, logged := "/"+name, `"msg":"rate limit exceeded","zone":"`+name+`"`
		assert.Equal(t, []int{200, 200, 425, 425}, first.statuses(4, path, early), name)
		assert.Equal(t, []int{200}, second.statuses(1, path, early), name)
		assert.Equal(t, []int{200, 200}, first.statuses(2, path, verified), "%s: early data has left half", name)
		assert.Equal(t, []int{425}, first.statuses(1, path, early), name)
		assert.False(t, c.isBanned(name, query+noisy), name)

		assert.Equal(t, []int{429}, first.statuses(1, path, verified), name)
		assert.True(t, c.isBanned(name, query+noisy), name)
		assert.Equal(t, []int{429}, first.statuses(1, path, early), name)
		assert.Equal(t, 1, strings.Count(c.Output(), logged), name)
	}
	assert.Equal(t, []int{200, 425}, first.statuses(2, "/token?key=k", early))
	assert.False(t, c.isBanned("token", "key=k"))
	assert.Equal(t, []int{425}, first.statuses(1, "/last", early), "an address's last place is left for its owner")
	assert.Equal(t, []int{200}, first.statuses(1, "/spare", early))
	assert.Equal(t, []int{200, 200}, first.statuses(2, "/trial", early))
	assert.Equal(t, []int{200, 200}, first.statuses(2, "/counted", early))
	assert.Equal(t, map[string]int{"counted": 0}, c.remaining("counted", noisy))
}

func TestEarlyDataLeavesHalfOfItsPlan(t *testing.T) {
	inMemoryAndOnRedis(t, func(t *testing.T, store string) {
		c := startHTTP3(t, directive(store, zone("api", "match path /api", "key {client_ip}{query.plan}", byPlan, "rule 2/day log", "rule 9/hour",
			plans(`pro "6/day log"`, `staff "unlimited/day log" unlimited/hour`, `suspended "0/day log"`))))
		h := newH3Client(c, noisy)
		assert.Equal(t, []int{200, 425}, h.statuses(2, "/api", true))
		assert.Equal(t, []int{200, 200, 200, 425}, h.statuses(4, "/api?plan=pro", true))
		assert.Equal(t, []int{200, 200}, h.statuses(2, "/api?plan=staff", true))
		assert.Equal(t, []int{425}, h.statuses(1, "/api?plan=suspended", true))
		assert.Equal(t, []int{429}, h.statuses(1, "/api?plan=suspended", false))
	})
}
