package gateways

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

// This file puts weir, a gateway and an application together, and is their client.

const (
	token    = "the-secret-of-the-gateway"
	patience = 30 * time.Second // long, since the machine may be loaded

	// The gateways connect from 127.0.0.1, which the policy trusts. These two it does not.
	alice = "127.0.0.2"
	bob   = "127.0.0.3"
)

// A site is weir and an application, and once it is open a gateway in front of them.
type site struct {
	gateway
	weir, front *program.Server
	app         *application

	// A test may change these before it opens the site.
	config, weirAddr, token string
}

func newSite(t *testing.T, weirBinary string, g gateway) *site {
	t.Helper()
	policy, err := filepath.Abs("testdata/policy.yaml")
	require.NoError(t, err)
	weir := program.Serve(t, func(addr, dir string) *exec.Cmd {
		return exec.Command(weirBinary, "--no-save", "--policy", policy, "--http", addr, "--token-file", write(t, dir, "token", token))
	})
	return &site{gateway: g, weir: weir, app: newApplication(t), config: g.documented(t), weirAddr: weir.Addr, token: token}
}

// open starts the gateway.
func (s *site) open(t *testing.T) {
	t.Helper()
	config := replace(t, s.config, "127.0.0.1:8080", s.weirAddr)
	config = replace(t, config, "127.0.0.1:3000", s.app.addr)
	config = replace(t, config, "TOKEN", s.token)
	binary := program.Find(t, strings.ToLower(s.name))
	s.front = program.Serve(t, func(addr, dir string) *exec.Cmd {
		cmd := s.command(t, binary, config, addr, dir)
		cmd.Env = []string{"HOME=" + dir} // so it has no proxy, and saves nothing elsewhere
		return cmd
	})
	// Traefik listens before it has its routes.
	for deadline := time.Now().Add(patience); s.get(t, alice, "/").status == http.StatusNotFound; time.Sleep(10 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "the gateway has no route")
	}
	s.app.take()
}

// A request is sent as it is spelt, which net/http would not do.
type request struct {
	from, method, target, host string
	headers                    []string // whole lines
	body                       string
}

type reply struct {
	status int
	header http.Header
	body   string
}

// list returns all the lines of a header as one, without spaces.
func (r reply) list(name string) string {
	return strings.ReplaceAll(strings.Join(r.header.Values(name), ","), " ", "")
}

func (s *site) send(t *testing.T, r request) reply {
	t.Helper()
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(r.from)}}
	conn, err := dialer.DialContext(t.Context(), "tcp", s.front.Addr)
	require.NoError(t, err)
	defer conn.Close()
	require.NoError(t, conn.SetDeadline(time.Now().Add(patience)))
	lines := slices.Concat([]string{r.method + " " + r.target + " HTTP/1.1", "Host: " + r.host}, r.headers, []string{"", r.body})
	_, err = io.WriteString(conn, strings.Join(lines, "\r\n"))
	require.NoError(t, err)
	res, err := http.ReadResponse(bufio.NewReader(conn), nil)
	require.NoError(t, err)
	body, err := io.ReadAll(res.Body)
	require.NoError(t, errors.Join(err, res.Body.Close()))
	return reply{res.StatusCode, res.Header, string(body)}
}

func (s *site) get(t *testing.T, from, target string, headers ...string) reply {
	t.Helper()
	return s.send(t, request{from: from, method: http.MethodGet, target: target, host: "shop.test", headers: headers})
}

// used returns what /v1/usage says that a client has used of the first limit on a path.
func (s *site) used(t *testing.T, ip, path string) int {
	t.Helper()
	question := fmt.Sprintf(`{"attributes": {"ip": %q, "path": %q}}`, ip, path)
	req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, s.weir.URL()+"/v1/usage", strings.NewReader(question))
	require.NoError(t, err)
	req.Header = http.Header{"Content-Type": {"application/json"}, "Weir-Token": {token}}
	res, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	defer res.Body.Close()
	var usage struct{ Limits []struct{ Used int } }
	require.NoError(t, json.NewDecoder(res.Body).Decode(&usage))
	require.NotEmpty(t, usage.Limits, "the status is %s", res.Status)
	return usage.Limits[0].Used
}

// An application records what reaches it. It answers with the path, and with 403 if that ends in /private.
type application struct {
	addr string

	mu     sync.Mutex
	visits []visit
}

type visit struct {
	path   string
	header http.Header
	body   string
}

func newApplication(t *testing.T) *application {
	a := new(application)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		assert.NoError(t, err)
		a.mu.Lock()
		a.visits = append(a.visits, visit{r.URL.Path, r.Header, string(body)})
		a.mu.Unlock()
		if strings.HasSuffix(r.URL.Path, "/private") {
			w.WriteHeader(http.StatusForbidden)
		}
		_, _ = io.WriteString(w, r.URL.Path)
	}))
	t.Cleanup(server.Close)
	a.addr = server.Listener.Addr().String()
	return a
}

// take returns the visits since it was last called.
func (a *application) take() (visits []visit) {
	a.mu.Lock()
	defer a.mu.Unlock()
	visits, a.visits = a.visits, nil
	return visits
}
