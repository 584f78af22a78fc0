package main

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/program"
)

func TestSampleFile(t *testing.T) {
	rules, err := readRules("rules.yaml")
	require.NoError(t, err)
	require.NoError(t, weir.Config{Rules: rules}.Validate())
}

func TestReload(t *testing.T) {
	binary := program.Build(t, "github.com/weir/weir/integration/examples/reload")
	path := filepath.Join(t.TempDir(), "rules.yaml")
	write := func(text string) { require.NoError(t, os.WriteFile(path, []byte(text), 0o600)) }
	write("rules: [api=2/day log]")
	server := program.Serve(t, func(addr, _ string) *exec.Cmd {
		return exec.Command(binary, "-rules", path, "-listen", addr)
	})
	reload := func(logged string) {
		require.NotContains(t, server.Output(), logged)
		require.NoError(t, server.Process.Signal(syscall.SIGHUP))
		server.AwaitOutput(t, logged)
	}
	passes := func() (n int) {
		for range 10 {
			res, err := http.Get(server.URL())
			require.NoError(t, err)
			require.NoError(t, res.Body.Close())
			if res.StatusCode != http.StatusTooManyRequests {
				n++
			}
		}
		return n
	}
	require.Equal(t, 2, passes())

	for text, logged := range map[string]string{
		"":                                "EOF",
		"rules: [":                        "yaml: line 1",
		"rules: []":                       "no rules",
		"rule: [api=9/day log]":           "field rule not found",
		"rules: [api=9/day log, 5/year]":  `unit "year"`,
		"rules: [api=9/day log, api=9/s]": `duplicate name "api"`,
	} {
		write(text)
		reload(logged)
		assert.Zero(t, passes(), text)
	}
	require.NoError(t, os.Remove(path))
	reload("no such file")
	assert.Zero(t, passes())

	write("rules: [api=5/day log]")
	reload("now applying")
	assert.Equal(t, 3, passes(), "the two units in use carry over")
}
