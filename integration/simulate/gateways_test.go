package simulate

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

// visitors make a request each, in this order. Under oneVisitTooMany the last is denied.
var visitors = []int{0, 0, 1, 0, 0, 2, 0, 0}

// A bucket, unlike a window, gives the same counts whenever the test runs.
const oneVisitTooMany = "5/day token"

// visit makes the visitors' requests. Each has an address, a path and an X-Forwarded-For
// of its own, and the header begins with a forged entry.
func visit(t *testing.T, url string) {
	for i, visitor := range visitors {
		dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(address(visitor))}}
		client := http.Client{Transport: &http.Transport{DialContext: dialer.DialContext, DisableKeepAlives: true}}
		req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, fmt.Sprintf("%s/page/%d?n=%d", url, visitor, i), nil)
		require.NoError(t, err)
		req.Header.Set("X-Forwarded-For", fmt.Sprintf("198.51.100.%d, 203.0.113.%d", i, visitor))
		req.Header.Set("User-Agent", fmt.Sprintf(`agent "%d" \ {é}`, visitor))
		res, err := client.Do(req)
		require.NoError(t, err)
		require.NoError(t, res.Body.Close())
	}
}

// A collector is a syslog server.
type collector struct{ net.PacketConn }

func newCollector(t *testing.T) collector {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return collector{conn}
}

// save writes the messages, as they were sent, to a file, once every visitor's has come.
func (c collector) save(t *testing.T) (path string) {
	require.NoError(t, c.SetReadDeadline(time.Now().Add(time.Minute)))
	text, message := "", make([]byte, 4096)
	for strings.Count(text, "GET /page/") < len(visitors) {
		n, _, err := c.ReadFrom(message)
		require.NoError(t, err, text)
		text += strings.TrimSuffix(string(message[:n]), "\n") + "\n"
	}
	path = filepath.Join(t.TempDir(), "syslog")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// serveWith runs a server on a file from testdata, in which each pair of words is replaced.
func serveWith(t *testing.T, conf string, command func(dir, path string) *exec.Cmd, pairs ...string) (s *program.Server, dir string) {
	text, err := os.ReadFile(filepath.Join("testdata", conf))
	require.NoError(t, err)
	s = program.Serve(t, func(addr, in string) *exec.Cmd {
		dir = in
		path := filepath.Join(dir, conf)
		require.NoError(t, os.WriteFile(path, []byte(strings.NewReplacer(append(pairs, "ADDRESS", addr)...).Replace(string(text))), 0o600))
		return command(dir, path)
	})
	return s, dir
}

func nginx(t *testing.T) func(dir, path string) *exec.Cmd {
	return func(dir, path string) *exec.Cmd {
		return exec.Command(program.Find(t, "nginx"), "-e", "stderr", "-p", dir, "-c", path)
	}
}

// assertVisits replays a log under each set of flags, all of which tell the visitors apart.
func assertVisits(t *testing.T, weir, path, format string, flags ...[]string) {
	t.Helper()
	for _, f := range append(flags, nil, []string{"--key", "path"}) {
		var r struct {
			Allowed, Denied, Clients int
			Inputs                   []struct{ Format string }
		}
		require.NoError(t, json.Unmarshal(simulateJSON(t, weir, append(f, "--rule", oneVisitTooMany, path)...), &r))
		assert.Equal(t, "7 1 3 "+format, fmt.Sprint(r.Allowed, r.Denied, r.Clients, " ", r.Inputs[0].Format), "%s %v", path, f)
	}
}

func TestLogsOfNginx(t *testing.T) {
	const custom = `$time_iso8601\t$remote_addr "$request" ua="$http_user_agent" xff="$http_x_forwarded_for" $upstream_addr ${request_time}s`
	weir, syslog := buildWeir(t), newCollector(t)
	server, dir := serveWith(t, "gateway-nginx.conf", nginx(t), "CUSTOM", custom, "SYSLOG", syslog.LocalAddr().String())
	visit(t, server.URL())
	collected := syslog.save(t) // which nginx writes last

	agent, forwarded := []string{"--key", "user-agent"}, []string{"--ip-field", "x-forwarded-for"}
	assertVisits(t, weir, filepath.Join(dir, "main.log"), "combined-xff", agent, forwarded, []string{"--trusted-proxy", "127.0.0.0/8"})
	assertVisits(t, weir, collected, "combined", agent)
	for _, flags := range [][]string{nil, agent, forwarded} {
		r := simulate(t, weir, append(flags, "--rule", oneVisitTooMany, "--log-format", custom, filepath.Join(dir, "custom.log"))...)
		assert.Equal(t, []int64{7, 1, 3, 0}, []int64{r.Allowed, r.Denied, r.Clients, r.Unreadable}, flags)
	}
}

func TestLogsOfHAProxy(t *testing.T) {
	weir, bsd, rfc5424 := buildWeir(t), newCollector(t), newCollector(t)
	server, _ := serveWith(t, "gateway-haproxy.conf", func(_, path string) *exec.Cmd {
		return exec.Command(program.Find(t, "haproxy"), "-db", "-f", path)
	}, "BSD", bsd.LocalAddr().String(), "NEWER", rfc5424.LocalAddr().String())
	visit(t, server.URL())
	assertVisits(t, weir, bsd.save(t), "haproxy")
	assertVisits(t, weir, rfc5424.save(t), "haproxy") // which HAProxy writes last

	stdout := filepath.Join(t.TempDir(), "stdout")
	require.NoError(t, os.WriteFile(stdout, []byte(server.Output()), 0o600))
	assertVisits(t, weir, stdout, "haproxy")
}
