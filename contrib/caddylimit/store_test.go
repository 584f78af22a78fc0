package caddylimit_test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

// sendFreshKeys has wrk send perKey requests at once under each key, and returns its output.
func sendFreshKeys(t *testing.T, c *instance, keys, perKey int) string {
	t.Helper()
	// The script ends the run. The duration is only a limit.
	out, err := exec.CommandContext(t.Context(), program.Find(t, "wrk"), "--threads", "1", "--connections", "32", "--duration", "2m",
		"--script", "../../integration/proxy/testdata/fresh_keys.lua", c.URL(), "--", strconv.Itoa(keys), strconv.Itoa(perKey)).CombinedOutput()
	require.NoError(t, err, "%s", out)
	return string(out)
}

func TestCountsUnderWrkAreExact(t *testing.T) {
	const keys, perKey, budget = 2000, 8, 3
	var mu sync.Mutex
	admitted := map[string]int{}
	// The ceiling has just enough, so a denied request that held some of it would show.
	c := start(t, directive(zone("each", byKey, "rule 3/day log"), zone("ceiling", fmt.Sprintf("rule %d/day log", keys*budget)))+
		proxyTo(t, func(_ http.ResponseWriter, r *http.Request) {
			mu.Lock()
			defer mu.Unlock()
			admitted[r.Header.Get("X-Key")]++
		}))
	assert.Contains(t, sendFreshKeys(t, c, keys, perKey), fmt.Sprintf("sent %d, passed %d, denied %d.", keys*perKey, keys*budget, keys*(perKey-budget)))
	mu.Lock()
	defer mu.Unlock()
	for i := range keys {
		require.Equal(t, budget, admitted["key-"+strconv.Itoa(i)], "key %d", i)
	}
}

func TestFloodOfKeysIsBounded(t *testing.T) {
	c := start(t, directive(zone("api", byKey, "rule 1/day token", "max_keys 1000"))+"respond hello")
	assert.Equal(t, []int{200, 429}, c.statuses(2, "/", "X-Key", "spent"))
	assert.Contains(t, sendFreshKeys(t, c, 20_000, 1), "passed 20000,")
	assert.Regexp(t, `weir_table_keys\{limiter="api"\} (\d{3}|1000)\n`, c.askAdmin(http.MethodGet, "/metrics").body)
	assert.Equal(t, http.StatusTooManyRequests, c.get("/", "X-Key", "spent").status)
}

func TestReloadsUnderLoadKeepUsage(t *testing.T) {
	const budget, reloads = 1800, 6
	var admitted, denied atomic.Int64
	forward := proxyTo(t, func(http.ResponseWriter, *http.Request) { admitted.Add(1) })
	site := func(i int) string { // every other one has a second rule, ahead of the first
		return directive(zone("api", []string{"", "rule 1000000/s"}[i%2], fmt.Sprintf("rule 1/day burst %d", budget))) + forward
	}
	c := start(t, site(0))

	var reloading atomic.Bool
	var load sync.WaitGroup
	reloading.Store(true)
	for range 8 {
		load.Go(func() {
			for denied.Load() < 100 && t.Context().Err() == nil {
				if reloading.Load() {
					time.Sleep(time.Duration(admitted.Load()) * 200 * time.Microsecond) // so that the budget outlasts the reloads
				}
				if res, err := http.Get(c.URL()); err == nil { // a reload closes idle connections
					if _, _ = io.Copy(io.Discard, res.Body); res.Body.Close() == nil && res.StatusCode == http.StatusTooManyRequests {
						denied.Add(1)
					}
				}
			}
		})
	}
	for i := range reloads {
		require.NoError(t, c.reload(site(i+1)))
	}
	during := admitted.Load()
	reloading.Store(false)
	load.Wait()
	assert.EqualValues(t, budget, admitted.Load())
	assert.True(t, during > 0 && during < budget, "%d were admitted during the reloads", during)
}

func TestReloadChangesRulesOnlyIfItSucceeds(t *testing.T) {
	c := start(t, directive(zone("api", "rule 3/day log"))+"respond hello")
	c.statuses(2, "/")
	taken, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer taken.Close()
	_, port, _ := net.SplitHostPort(taken.Addr().String())
	require.ErrorContains(t, c.reload(directive(zone("api", "rule 50/s"))+"}\n:"+port+" {"), "already in use")
	assert.Equal(t, map[string]int{"api": 1}, c.remaining("api", ""))

	require.NoError(t, c.reload(directive(zone("api", "rule 5/day log"), zone("new", "rule 9/day token"))+"respond hello"))
	assert.Equal(t, []int{200, 200, 200, 429}, c.statuses(4, "/"))

	require.NoError(t, c.reload("respond hello"))
	assert.Equal(t, http.StatusNotFound, c.askAdmin(http.MethodGet, "/weir/zones/api?key=").status)
	require.NoError(t, c.reload(directive(zone("api", "rule 5/day log"))+"respond hello"))
	assert.Equal(t, http.StatusTooManyRequests, c.get("/").status, "a zone that comes back finds its usage")
}

func TestAQuotaSurvivesBeingRaisedBesideANewRule(t *testing.T) {
	site := func(rules ...string) string { return directive(zone("api", rules...)) + "respond hello" }
	c := start(t, site("rule 3/month"))
	require.Equal(t, []int{200, 200, 200, 429}, c.statuses(4, "/"))
	require.NoError(t, c.reload(site("rule 1000/s", "rule 5/month")))
	assert.Equal(t, []int{200, 200, 429}, c.statuses(3, "/"), "after a reload")
	c.Terminate(t)
	c.restart(site("rule 6/month"))
	assert.Equal(t, []int{200, 429}, c.statuses(2, "/"), "after a restart")
}

func TestZonesOfOneNameShareTheirCounts(t *testing.T) {
	limit := directive(zone("api", "rule 2/day token"))
	c := start(t, "handle /a {\n"+limit+"}\nhandle /b {\n"+limit+"}")
	assert.Equal(t, []int{200, 200, 429}, []int{c.get("/a").status, c.get("/b").status, c.get("/a").status})
}

func TestRestartKeepsUsageAndBans(t *testing.T) {
	site := directive(zone("../a/b", byKey, "rule 2/day log", "rule 5/1h concurrent", "ban 30d")) + "respond hello"
	c := start(t, site)
	c.get("/", "X-Key", "half")
	c.statuses(3, "/", "X-Key", "banned")
	c.Terminate(t)
	c.restart(site)
	assert.Equal(t, []int{200, 429}, c.statuses(2, "/", "X-Key", "half"))
	assert.Contains(t, c.askAdmin(http.MethodGet, "/weir/zones/..%2Fa%2Fb?key=banned").body, `"banned":true`)

	// After a crash it has what was saved on the timer.
	path := filepath.Join(c.home, "caddy", "weir", "..%2Fa%2Fb.snapshot")
	c.statuses(2, "/", "X-Key", "later")
	require.NoError(t, os.Remove(path))
	out, err := c.command("validate", "Caddyfile", c.caddyfile(c.Addr, site)).CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.NoFileExists(t, path, "validating writes nothing")
	require.Eventually(t, func() bool { _, err := os.Stat(path); return err == nil }, time.Minute, 10*time.Millisecond)
	c.restart(site)
	assert.Equal(t, http.StatusTooManyRequests, c.get("/", "X-Key", "later").status)

	c.Stop()
	require.NoError(t, os.Truncate(path, 40))
	out, err = c.command("run", "Caddyfile", c.caddyfile(c.Addr, site)).CombinedOutput()
	require.Error(t, err)
	assert.Contains(t, string(out), path+" was left as it is")
	damaged, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Len(t, damaged, 40)
}

func TestZoneWithALongNameIsSaved(t *testing.T) {
	site := directive(zone(strings.Repeat("é", 50), "rule 1/day log")) + "respond hello"
	c := start(t, site)
	c.get("/")
	c.Terminate(t)
	c.restart(site)
	assert.Equal(t, http.StatusTooManyRequests, c.get("/").status)
}

func TestReloadThatAddsARuleIsRefusedIfItsFileIsDamaged(t *testing.T) {
	site := func(rules ...string) string { return directive(zone("api", rules...)) + "respond hello" }
	c := start(t, site("rule 3/day log"))
	c.get("/")
	bans := filepath.Join(c.home, "caddy", "weir", "api.bans")
	require.NoError(t, os.WriteFile(bans, []byte("not a snapshot"), 0o600))
	require.ErrorContains(t, c.reload(site("rule 5/day log", "rule 1/1h concurrent")), "api.bans was left as it is")
	assert.Equal(t, map[string]int{"api": 2}, c.remaining("api", ""))

	require.NoError(t, os.Remove(bans))
	require.NoError(t, c.reload(site("rule 5/day log", "rule 1/1h concurrent")))
	assert.Equal(t, map[string]int{"api": 4, "api-concurrent": 1}, c.remaining("api", ""))
	assert.Contains(t, c.askAdmin(http.MethodGet, "/metrics").body, `limiter="api (concurrent)"`)
	require.NoError(t, c.reload(site("rule 5/day log")))
	assert.FileExists(t, bans, "it is saved when its rule goes")
}

func TestReloadKeepsCountsAndMaxKeysAndFollowsTheNewLog(t *testing.T) {
	c := start(t, directive(zone("api", "rule 1/day log", "max_keys 100"))+"respond hello")
	c.get("/")
	path := filepath.Join(t.TempDir(), "new.log")
	c.options = "log {\noutput file " + path + "\n}"
	require.NoError(t, c.reload(directive(zone("api", "rule 2/day log", "max_keys 200"))+"respond hello"))
	assert.Equal(t, []int{200, 429}, c.statuses(2, "/"))
	assert.Contains(t, c.askAdmin(http.MethodGet, "/metrics").body, `weir_decisions_total{limiter="api",outcome="allowed",reason="none",rule="api"} 2`)
	log, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Contains(t, string(log), `"msg":"rate limit denial","limiter":"api"`)
	assert.Contains(t, string(log), "takes effect at the next restart")
}
