package proxy

import (
	"errors"
	"io"
	"maps"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

// A weirBinary is the path of the weir command.
type weirBinary string

func buildWeir(t *testing.T) weirBinary {
	t.Helper()
	return weirBinary(program.Build(t, "github.com/weir/weir/cmd/weir"))
}

func (w weirBinary) proxy(t *testing.T, flags ...string) *program.Server {
	t.Helper()
	server := program.Serve(t, func(addr, dir string) *exec.Cmd { return w.command([]string{"HOME=" + dir}, addr, flags...) })
	server.AwaitOutput(t, "listening on") // it accepts connections before it has read its counts
	return server
}

// command returns a proxy that has only this environment, so that it saves nothing in the
// real home directory.
func (w weirBinary) command(env []string, addr string, flags ...string) *exec.Cmd {
	cmd := exec.Command(string(w), append([]string{"proxy", "--listen", addr}, flags...)...)
	cmd.Env = append([]string{}, env...) // nil would mean this process's
	return cmd
}

// A front starts a proxy that forwards to next, connecting from 127.0.0.1.
type front func(t *testing.T, next *program.Server) *program.Server

func nginx(t *testing.T, next *program.Server) *program.Server {
	t.Helper()
	return program.Serve(t, func(addr, dir string) *exec.Cmd {
		return exec.Command(program.Find(t, "nginx"), "-e", "stderr", "-p", dir, "-c", configure(t, "nginx.conf", dir, addr, next))
	})
}

func haproxy(t *testing.T, next *program.Server) *program.Server {
	t.Helper()
	return program.Serve(t, func(addr, dir string) *exec.Cmd {
		return exec.Command(program.Find(t, "haproxy"), "-db", "-f", configure(t, "haproxy.conf", dir, addr, next))
	})
}

// configure copies a file from testdata to dir, with the test's addresses in it.
func configure(t *testing.T, name, dir, addr string, next *program.Server) (path string) {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("testdata", name))
	require.NoError(t, err)
	path = filepath.Join(dir, name)
	filled := strings.NewReplacer("FRONT", addr, "127.0.0.1:8080", next.Addr).Replace(string(text))
	require.NoError(t, os.WriteFile(path, []byte(filled), 0o600))
	return path
}

type reply struct {
	status int
	header http.Header
	body   string
}

// get sends a request from the given loopback address.
func get(t *testing.T, from, url string, header http.Header) reply {
	t.Helper()
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(from)}}
	client := http.Client{Transport: &http.Transport{DialContext: dialer.DialContext, DisableKeepAlives: true}}
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	require.NoError(t, err)
	maps.Copy(req.Header, header)
	req.Host = header.Get("Host")
	res, err := client.Do(req)
	require.NoError(t, err)
	body, err := io.ReadAll(res.Body)
	require.NoError(t, errors.Join(err, res.Body.Close()))
	return reply{res.StatusCode, res.Header, string(body)}
}
