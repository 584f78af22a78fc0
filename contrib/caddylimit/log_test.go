package caddylimit_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

// The simulator's test is here because this module has a Caddy to write the log.
func TestSimulateReadsCaddysLog(t *testing.T) {
	weir := program.Build(t, "github.com/weir/weir/cmd/weir")
	c := start(t, "log\n"+directive(zone("api", "key {path}", "rule 5/day token"))+"respond ok")
	denied := 0
	for i, visitor := range []int{0, 0, 1, 0, 0, 2, 0, 0} {
		res := c.get(fmt.Sprint("/page/", visitor), "Authorization", fmt.Sprint("Bearer ", visitor),
			"X-Forwarded-For", fmt.Sprint("198.51.100.", i), "X-Forwarded-For", fmt.Sprint("203.0.113.", visitor))
		denied += res.status / 429
	}
	require.Equal(t, 1, denied)
	c.Terminate(t)
	path := filepath.Join(t.TempDir(), "caddy.log") // with Caddy's other messages
	require.NoError(t, os.WriteFile(path, []byte(c.Output()), 0o600))

	for _, c := range []struct{ flag, value, want string }{
		{"--key", "path", `{"allowed":7,"denied":1,"requests":8,"clients":3,`},
		{"--trusted-proxy", "127.0.0.1", `{"allowed":7,"denied":1,"requests":8,"clients":3,`},
		{"--key", "ip", "8 of 8 requests have the same key"},
		{"--key", "header:Authorization", "log_credentials"},
	} {
		out, err := exec.CommandContext(t.Context(), weir, "simulate", "--json", "--rule", "5/day token", c.flag, c.value, path).CombinedOutput()
		assert.Equal(t, c.want == "log_credentials", err != nil, c.value)
		assert.Contains(t, string(out), c.want)
	}
}

func TestSimulateReadsCaddysConsoleLog(t *testing.T) {
	weir := program.Build(t, "github.com/weir/weir/cmd/weir")
	path := filepath.Join(t.TempDir(), "access.log")
	c := start(t, "log {\noutput file "+path+"\nformat console\n}\nrespond ok")
	for _, from := range []string{noisy, noisy, bystander, noisy} {
		c.statusFrom(from, "/")
	}
	c.Terminate(t)
	out, err := exec.CommandContext(t.Context(), weir, "simulate", "--json", "--rule", "2/day token", path).CombinedOutput()
	require.NoError(t, err, "%s", out)
	assert.Contains(t, string(out), `{"allowed":3,"denied":1,"requests":4,"clients":2,`)
}
