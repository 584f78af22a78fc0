//go:build unix

package proxy

import (
	"bytes"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
)

func TestStateOutlastsASignal(t *testing.T) {
	binary := buildWeir(t)
	for _, signal := range []os.Signal{syscall.SIGTERM, syscall.SIGINT} {
		flags := []string{"--rule", "1/day token", "--state", filepath.Join(t.TempDir(), "state"), "--state-interval", "1h"}
		server := binary.proxy(t, flags...)
		require.Equal(t, http.StatusOK, get(t, "127.0.0.1", server.URL(), nil).status)
		require.NoError(t, server.Process.Signal(signal))
		require.Eventually(t, func() bool { return server.Process.Signal(syscall.Signal(0)) != nil }, time.Minute, time.Millisecond)

		server = binary.proxy(t, flags...)
		require.Equal(t, http.StatusTooManyRequests, get(t, "127.0.0.1", server.URL(), nil).status, signal)
		require.Equal(t, http.StatusOK, get(t, "127.0.0.2", server.URL(), nil).status)
	}
}

// With this many keys and so short an interval, the proxy is nearly always saving.
func TestStateOpensAfterSIGKILL(t *testing.T) {
	const keys = 100_000
	c := weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, 24*time.Hour, 1)}, SweepInterval: -1}
	limiter, err := weir.New(c)
	require.NoError(t, err)
	for i := range keys {
		limiter.Allow(strconv.Itoa(i))
	}
	var first bytes.Buffer
	require.NoError(t, limiter.Save(&first))
	binary, path := buildWeir(t), filepath.Join(t.TempDir(), "state")
	require.NoError(t, os.WriteFile(path, first.Bytes(), 0o600))

	for kills, whileSaving := 0, 0; kills < 20 || whileSaving < 5; kills++ {
		require.Less(t, kills, 500, "too few kills came during a save")
		server := binary.proxy(t, "--rule", "1/day token", "--state", path, "--state-interval", "1ms")
		time.Sleep(rand.N(30 * time.Millisecond)) // picks the moment; any will do
		server.Stop()

		saved, err := os.ReadFile(path)
		require.NoError(t, err)
		limiter, err = weir.Restore(c, bytes.NewReader(saved))
		require.NoError(t, err)
		require.Equal(t, keys, limiter.Len())
		leftovers, err := filepath.Glob(path + ".tmp-*")
		require.NoError(t, err)
		require.LessOrEqual(t, len(leftovers), 1)
		whileSaving += len(leftovers)
	}
}
