package caddylimit_test

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

// binary is Caddy as cmd/caddy builds it. Every test runs it as a process.
var binary string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "caddylimit")
	if err != nil {
		log.Fatal(err)
	}
	binary = filepath.Join(dir, "caddy")
	if out, err := exec.Command("go", "build", "-buildvcs=false", "-o", binary, "./cmd/caddy").CombinedOutput(); err != nil {
		log.Fatalf("building Caddy: %v\n%s", err, out)
	}
	defer os.RemoveAll(dir)
	m.Run()
}

// An instance is a Caddy process with one site and an admin endpoint, both on loopback.
type instance struct {
	*program.Server
	t       testing.TB
	home    string // of its configuration and data
	admin   string // HOST:PORT
	options string // global ones, beyond the usual
}

// start runs Caddy with a site of these directives.
func start(t testing.TB, site string, options ...string) *instance {
	t.Helper()
	c := newInstance(t, options...)
	c.Server = program.Serve(t, func(addr, _ string) *exec.Cmd { return c.command("run", "Caddyfile", c.caddyfile(addr, site)) })
	c.AwaitOutput(t, "serving initial configuration")
	return c
}

func newInstance(t testing.TB, options ...string) *instance {
	return &instance{t: t, home: t.TempDir(), admin: program.FreeAddr(t), options: strings.Join(options, "\n")}
}

// caddyfile returns a whole Caddyfile, in which the site's directives begin on line 8 unless
// there are several lines of options.
func (c *instance) caddyfile(addr, site string) string {
	_, port, _ := net.SplitHostPort(addr)
	return fmt.Sprintf("{\nadmin %s\nauto_https off\ndefault_bind 127.0.0.1\n%s\n}\n:%s {\n%s\n}\n", c.admin, c.options, port, site)
}

// command returns a command that reads config, saved under name.
func (c *instance) command(verb, name, config string) *exec.Cmd {
	path := filepath.Join(c.home, name)
	require.NoError(c.t, os.WriteFile(path, []byte(config), 0o600))
	cmd := exec.Command(binary, verb, "--config", path)
	cmd.Env = append(os.Environ(), "HOME="+c.home, "XDG_DATA_HOME="+c.home, "XDG_CONFIG_HOME="+c.home)
	return cmd
}

// restart starts another process in the place of one that has ended, or else kills it first.
func (c *instance) restart(site string) {
	c.t.Helper()
	c.Server = c.Restart(c.t, func() *exec.Cmd { return c.command("run", "Caddyfile", c.caddyfile(c.Addr, site)) })
	c.AwaitOutput(c.t, "serving initial configuration")
}

// reload loads another site, as "caddy reload" does, and returns its error.
func (c *instance) reload(site string) error {
	if out, err := c.command("reload", "Caddyfile", c.caddyfile(c.Addr, site)).CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	return nil
}

type response struct {
	status int
	header http.Header
	body   string
}

// client keeps no connection, since a reload or restart would close it.
var client = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}

// fetch sends a request with these pairs of a header's name and value.
func fetch(t testing.TB, method, url, body string, header ...string) response {
	t.Helper()
	return fetchBy(t, client, method, url, body, header...)
}

func fetchBy(t testing.TB, client *http.Client, method, url, body string, header ...string) response {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
	require.NoError(t, err)
	for i := 0; i < len(header); i += 2 {
		req.Header.Add(header[i], header[i+1])
	}
	req.Host = cmp.Or(req.Header.Get("Host"), req.Host)
	res, err := client.Do(req)
	require.NoError(t, err)
	text, err := io.ReadAll(res.Body)
	require.NoError(t, errors.Join(err, res.Body.Close()))
	return response{res.StatusCode, res.Header, string(text)}
}

func (c *instance) get(path string, header ...string) response {
	c.t.Helper()
	return fetch(c.t, http.MethodGet, c.URL()+path, "", header...)
}

// statusFrom makes a request from another address on loopback, such as 127.0.0.2.
func (c *instance) statusFrom(address, path string, header ...string) int {
	c.t.Helper()
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(address)}}
	other := &http.Client{Transport: &http.Transport{DialContext: dialer.DialContext, DisableKeepAlives: true}}
	return fetchBy(c.t, other, http.MethodGet, c.URL()+path, "", header...).status
}

// isBanned asks the admin endpoint, with a query such as "key=k".
func (c *instance) isBanned(zone, query string) bool {
	c.t.Helper()
	res := c.askAdmin(http.MethodGet, "/weir/zones/"+zone+"?"+query)
	require.Equal(c.t, http.StatusOK, res.status, res.body)
	return strings.Contains(res.body, `"banned":true`)
}

// statuses makes one request n times.
func (c *instance) statuses(n int, path string, header ...string) (all []int) {
	c.t.Helper()
	for range n {
		all = append(all, c.get(path, header...).status)
	}
	return all
}

func (c *instance) askAdmin(method, path string) response {
	c.t.Helper()
	return fetch(c.t, method, "http://"+c.admin+path, "")
}

// remaining returns what a key has left under each rule of a zone.
func (c *instance) remaining(zone, key string) map[string]int {
	c.t.Helper()
	res := c.askAdmin(http.MethodGet, "/weir/zones/"+zone+"?key="+key)
	require.Equal(c.t, http.StatusOK, res.status, res.body)
	var usage struct {
		Rules []struct {
			Rule      string
			Remaining int
		}
	}
	require.NoError(c.t, json.Unmarshal([]byte(res.body), &usage))
	left := map[string]int{}
	for _, r := range usage.Rules {
		left[r.Rule] = r.Remaining
	}
	return left
}

// proxyTo returns a directive that forwards to a new server.
func proxyTo(t testing.TB, h http.HandlerFunc) string {
	upstream := httptest.NewServer(h)
	t.Cleanup(upstream.Close)
	return "reverse_proxy " + upstream.Listener.Addr().String()
}

// directive returns a weir directive of these settings.
func directive(settings ...string) string { return "weir {\n" + strings.Join(settings, "\n") + "\n}\n" }

func zone(name string, settings ...string) string {
	return "zone " + name + " {\n" + strings.Join(settings, "\n") + "\n}"
}

const byKey = "key {header.X-Key}"
