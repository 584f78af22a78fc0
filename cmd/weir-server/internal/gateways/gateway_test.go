package gateways

import (
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// This file runs each gateway with its configuration from the manual.

// A gateway is one of the programs that can ask weir.
type gateway struct {
	name    string // its heading in the manual, and in lower case its program
	command func(t *testing.T, binary, config, addr, dir string) *exec.Cmd

	showsQuota bool // on the responses that are allowed
	whenDown   int  // the status that clients get without weir
	wrongToken int  // and when weir refuses the gateway's token
}

var (
	nginx   = gateway{"nginx", nginxCommand, true, http.StatusInternalServerError, http.StatusInternalServerError}
	traefik = gateway{"Traefik", traefikCommand, false, http.StatusInternalServerError, http.StatusUnauthorized}
	caddy   = gateway{"Caddy", caddyCommand, true, http.StatusBadGateway, http.StatusUnauthorized}
)

// documented returns the first block of code under the gateway's heading.
func (g gateway) documented(t *testing.T) string {
	t.Helper()
	page, err := os.ReadFile("../../../../docs/server.md")
	require.NoError(t, err)
	found := regexp.MustCompile("(?ms)^### " + g.name + "$.*?^```\\w+\n(.*?)^```$").FindSubmatch(page)
	require.NotNil(t, found, "docs/server.md has no configuration for %s", g.name)
	return string(found[1])
}

// replace changes text that the configuration must have, so that no test runs with the manual's addresses.
func replace(t *testing.T, config, old, with string) string {
	t.Helper()
	require.Contains(t, config, old)
	return strings.ReplaceAll(config, old, with)
}

func write(t *testing.T, dir, name, text string) (path string) {
	t.Helper()
	path = filepath.Join(dir, name)
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

const nginxPreamble = `
daemon off;
master_process off;
pid nginx.pid;
error_log stderr warn;
events {}
http {
    access_log off;
    client_body_temp_path tmp;
    proxy_temp_path tmp;
    fastcgi_temp_path tmp;
    uwsgi_temp_path tmp;
    scgi_temp_path tmp;
`

func nginxCommand(t *testing.T, binary, config, addr, dir string) *exec.Cmd {
	config = nginxPreamble + replace(t, config, "listen 80;", "listen "+addr+";") + "}\n"
	return exec.Command(binary, "-e", "stderr", "-p", dir, "-c", write(t, dir, "nginx.conf", config))
}

func traefikCommand(t *testing.T, binary, config, addr, dir string) *exec.Cmd {
	// Given a file, Traefik looks for no other, such as one in /etc.
	static := `
global: {checkNewVersion: false, sendAnonymousUsage: false}
entryPoints: {web: {address: "` + addr + `"}}
providers:
  providersThrottleDuration: 1ms
  file: {filename: "` + write(t, dir, "dynamic.yaml", config) + `", watch: false}
`
	return exec.Command(binary, "--configFile", write(t, dir, "static.yaml", static))
}

const caddyPreamble = `{
	admin off
	auto_https off
	persist_config off
	default_bind 127.0.0.1
}
`

func caddyCommand(t *testing.T, binary, config, addr, dir string) *exec.Cmd {
	_, port, err := net.SplitHostPort(addr)
	require.NoError(t, err)
	config = caddyPreamble + replace(t, config, "example.com", "http://:"+port)
	return exec.Command(binary, "run", "--config", write(t, dir, "Caddyfile", config))
}
