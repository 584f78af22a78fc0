package proxy

import (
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

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/internal/program"
	"github.com/weir/weir/weirtest"
)

// nginxBefore starts an nginx that forwards to upstream, as proxy_pass writes that.
func nginxBefore(t *testing.T, upstream string) *program.Server {
	t.Helper()
	return program.Serve(t, func(addr, dir string) *exec.Cmd {
		config := configure(t, "nginx-shared.conf", dir, addr, &program.Server{Addr: upstream})
		return exec.Command(program.Find(t, "nginx"), "-e", "stderr", "-p", dir, "-c", config)
	})
}

func TestOneClientBehindNginxCannotGetAllBanned(t *testing.T) {
	sockets, err := os.MkdirTemp("", "weir") // a socket's path must be short
	require.NoError(t, err)
	defer os.RemoveAll(sockets)
	for name, c := range map[string]struct{ network, address, path string }{
		"with a header":    {"tcp", "127.0.0.1:0", "/forwarded"},
		"with no header":   {"tcp", "127.0.0.1:0", "/bare"},
		"on a Unix socket": {"unix", filepath.Join(sockets, "s"), "/forwarded"},
	} {
		t.Run(name, func(t *testing.T) {
			clock := new(weirtest.Clock)
			limiter, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, time.Minute, 1)}, Clock: clock})
			require.NoError(t, err)
			defer limiter.Close()
			limit, err := httplimit.Middleware(httplimit.Config{Backend: limiter, Ban: func(weir.Claim) time.Duration { return time.Hour }})
			require.NoError(t, err)
			listener, err := net.Listen(c.network, c.address)
			require.NoError(t, err)
			server := &http.Server{Handler: limit(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))}
			go func() { _ = server.Serve(listener) }()
			defer server.Close()

			upstream := listener.Addr().String()
			if c.network == "unix" {
				upstream = "unix:" + upstream
			}
			url := nginxBefore(t, upstream).URL() + c.path
			assert.Equal(t, http.StatusOK, get(t, forger, url, nil).status)
			assert.Equal(t, http.StatusTooManyRequests, get(t, forger, url, nil).status)
			clock.Advance(time.Minute)
			assert.Equal(t, http.StatusOK, get(t, bystander, url, nil).status)
		})
	}
}

func TestProxyBansAClientButNotTheNginxBeforeIt(t *testing.T) {
	proxy := buildWeir(t).proxy(t, "--rule", "1/min", "--ban", "1h")
	for from, c := range map[string]struct {
		url    string
		banned bool
	}{forger: {nginxBefore(t, proxy.Addr).URL() + "/forwarded", false}, bystander: {proxy.URL(), true}} {
		require.Equal(t, http.StatusOK, get(t, from, c.url, nil).status)
		denial := get(t, from, c.url, nil)
		require.Equal(t, http.StatusTooManyRequests, denial.status)
		assert.Equal(t, c.banned, denial.header.Get("Retry-After") == "3600", from)
	}
	assert.Equal(t, 1, strings.Count(proxy.Output(), "list it as a trusted proxy"))
}
