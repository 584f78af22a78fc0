package proxy

import (
	"debug/buildinfo"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"runtime/debug"
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

// There are more connections than requests for a key, so a key's first calls
// are in flight together. The upstream counts what reaches it.
func TestFreshKeysUnderWrkGetExactlyTheirBudget(t *testing.T) {
	const (
		keys, perKey = 3000, 8
		script       = "testdata/fresh_keys.lua"
	)
	wrk := program.Find(t, "wrk")
	_, err := os.Stat(script) // so that a change to it reruns a cached test
	require.NoError(t, err)
	weir := buildWeir(t)
	build, err := buildinfo.ReadFile(string(weir))
	require.NoError(t, err)
	require.NotContains(t, build.Settings, debug.BuildSetting{Key: "-race", Value: "true"},
		"the race detector replaces the assembly that users run; take -race out of GOFLAGS")

	for rule, budget := range map[string]int{"1/day token": 1, "3/day log": 3} {
		t.Run(rule, func(t *testing.T) {
			var mu sync.Mutex
			admitted := map[string]int{}
			upstream := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				mu.Lock()
				defer mu.Unlock()
				admitted[r.Header.Get("X-Key")]++
			}))
			defer upstream.Close()
			proxy := weir.proxy(t, "--rule", rule, "--key", "header:X-Key", "--upstream", upstream.URL)

			// The script ends the run. The duration is only a limit.
			out, err := exec.CommandContext(t.Context(), wrk, "--threads", "1", "--connections", "32", "--duration", "2m",
				"--script", script, proxy.URL(), "--", strconv.Itoa(keys), strconv.Itoa(perKey)).CombinedOutput()
			require.NoError(t, err, "%s", out)
			t.Logf("%s", out)
			assert.Contains(t, string(out), fmt.Sprintf("sent %d, passed %d, denied %d.", keys*perKey, keys*budget, keys*(perKey-budget)))

			mu.Lock()
			defer mu.Unlock()
			for i := range keys {
				key := "key-" + strconv.Itoa(i)
				require.Equal(t, budget, admitted[key], "requests admitted for %s", key)
			}
			require.Equal(t, keys, len(admitted), "keys admitted")
		})
	}
}
