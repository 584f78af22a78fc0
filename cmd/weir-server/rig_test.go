package main

import (
	"context"
	"encoding/json"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/weir/weir/internal/program"
	"github.com/weir/weir/weirtest"
)

// noon is far from the edge of any day, week, month or year, whether of the calendar or since the epoch.
var noon = time.Date(2027, 1, 10, 12, 0, 0, 0, time.UTC)

// A client calls one server's HTTP routes.
type client struct {
	t      testing.TB
	url    string
	header http.Header
	http   *http.Client
}

func newClient(t testing.TB, addr string) client {
	transport := &http.Transport{MaxIdleConnsPerHost: 16}
	t.Cleanup(transport.CloseIdleConnections)
	return client{t, "http://" + addr, http.Header{}, &http.Client{Transport: transport}}
}

// with returns a client that also sends a header.
func (c client) with(name, value string) client {
	c.header = c.header.Clone()
	c.header.Set(name, value)
	return c
}

// A reply is a response, with every field that its body may have.
type reply struct {
	status int
	header http.Header
	text   string

	Allowed, Settled bool
	Ticket, Error    string
	Limits           []struct {
		Used     int64
		Fallback bool
	}
}

func (c client) do(method, path, body string) (r reply) {
	request, err := http.NewRequest(method, c.url+path, strings.NewReader(body))
	if !assert.NoError(c.t, err) {
		return r
	}
	request.Header = c.header
	response, err := c.http.Do(request)
	if !assert.NoError(c.t, err) {
		return r
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if assert.NoError(c.t, err); response.Header.Get("Content-Type") == "application/json" && len(text) > 0 {
		assert.NoError(c.t, json.Unmarshal(text, &r), "%s", text)
	}
	r.status, r.header, r.text = response.StatusCode, response.Header, string(text)
	return r
}

func (c client) get(path string) reply        { return c.do(http.MethodGet, path, "") }
func (c client) post(path, body string) reply { return c.do(http.MethodPost, path, body) }

func (c client) take(attributes string) reply {
	return c.post("/v1/take", `{"attributes":`+attributes+`}`)
}

func (c client) settle(ticket, costs string) reply {
	return c.post("/v1/settle", `{"ticket":"`+ticket+`","costs":`+costs+`}`)
}

func (c client) used(attributes string) (used []int64) {
	r := c.post("/v1/usage", `{"attributes":`+attributes+`}`)
	assert.Equal(c.t, http.StatusOK, r.status, r.text)
	for _, rule := range r.Limits {
		used = append(used, rule.Used)
	}
	return used
}

// write makes a file with that text in dir, and returns its path.
func write(t testing.TB, dir, name, text string) string {
	path := filepath.Join(dir, name)
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func file(t testing.TB, text string) string { return write(t, t.TempDir(), "file", text) }

// A rig is a server in this process, on loopback and a fake clock. It does not watch its files.
type rig struct {
	client
	server   *server
	grpcAddr string
}

func newRig(t *testing.T, args ...string) rig {
	o, err := parseOptions(append([]string{"--no-save"}, args...)) // or rigs would share a directory
	require.NoError(t, err)
	o.clock = weirtest.NewClock(noon)
	s, err := openServer(o, slog.New(slog.NewTextHandler(t.Output(), nil)))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, s.close()) })
	addr := startOnLoopback(t, func(ctx context.Context, l net.Listener) error { return s.serveHTTP(ctx, ctx, l, s) })
	grpcAddr := startOnLoopback(t, func(ctx context.Context, l net.Listener) error { return s.serveGRPC(ctx, ctx, l, s.rateLimitService()) })
	return rig{newClient(t, addr), s, grpcAddr}
}

// startOnLoopback runs a server until the test ends, and returns its address.
func startOnLoopback(t testing.TB, serve func(context.Context, net.Listener) error) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var group errgroup.Group
	group.Go(func() error { return serve(t.Context(), listener) })
	t.Cleanup(func() { require.NoError(t, group.Wait()) })
	return listener.Addr().String()
}

func dial(t testing.TB, addr string, options ...grpc.DialOption) *grpc.ClientConn {
	conn, err := grpc.NewClient(addr, append([]grpc.DialOption{grpc.WithTransportCredentials(insecure.NewCredentials())}, options...)...)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func parseCall(t testing.TB, text string) *rls.RateLimitRequest {
	call := new(rls.RateLimitRequest)
	require.NoError(t, protojson.Unmarshal([]byte(text), call))
	return call
}

// startRedis starts one that keeps its data through a crash, and returns the command that starts it again.
func startRedis(t *testing.T) (_ *program.Server, again func() *exec.Cmd) {
	binary, dir := program.Find(t, "redis-server"), t.TempDir()
	redis := program.Serve(t, func(addr, _ string) *exec.Cmd {
		host, port, _ := net.SplitHostPort(addr)
		again = func() *exec.Cmd {
			return exec.Command(binary, "--bind", host, "--port", port, "--save", "", "--appendonly", "yes", "--appendfsync", "no", "--dir", dir)
		}
		return again()
	})
	return redis, again
}
