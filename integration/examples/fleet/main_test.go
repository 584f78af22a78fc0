package main

import (
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
	"github.com/weir/weir/internal/testrig"
)

func TestExample(t *testing.T) {
	binary := program.Build(t, "github.com/weir/weir/integration/examples/fleet", testrig.RaceFlag)
	run := func(t *testing.T, server string) (string, error) {
		tmp := t.TempDir()
		cmd := exec.CommandContext(t.Context(), binary, "-server", server)
		cmd.Env, cmd.SysProcAttr = append(os.Environ(), "TMPDIR="+tmp), diesWithParent()
		out, err := cmd.CombinedOutput()
		left, _ := os.ReadDir(tmp)
		assert.Empty(t, left, "files left behind")
		return string(out), err
	}

	for _, server := range []string{"redis-server", "valkey-server"} {
		t.Run(server, func(t *testing.T) {
			out, err := run(t, program.Find(t, server))
			require.NoError(t, err, out)
			assert.Equal(t, []int{limit}, numbers(t, out, `alice.*: +(\d+) of 900`), out)
			leased := numbers(t, out, `bob.*: +(\d+) of 900`)[0]
			assert.True(t, limit/2 < leased && leased <= limit, out)
			assert.Regexp(t, `carol.* \[100 100 100\]`, out)

			pids := numbers(t, out, `pid (\d+)`)
			assert.Len(t, pids, 1+gateways)
			for _, pid := range pids {
				if p, err := os.FindProcess(pid); err == nil {
					assert.ErrorIs(t, p.Signal(syscall.Signal(0)), os.ErrProcessDone, "process %d", pid)
				}
			}
		})
	}
	t.Run("a server that does not start", func(t *testing.T) {
		out, err := run(t, program.Find(t, "false"))
		require.Error(t, err)
		assert.Contains(t, out, "ended before it was ready")
	})
}

func numbers(t *testing.T, text, pattern string) (found []int) {
	t.Helper()
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		n, err := strconv.Atoi(match[1])
		require.NoError(t, err)
		found = append(found, n)
	}
	require.NotEmpty(t, found, "%s in:\n%s", pattern, text)
	return found
}
