package caddylimit_test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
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
	c := start(t, directive(zone("api", byKey, "rule 1/day", "max_keys 1000"))+"respond hello")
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

	require.NoError(t, c.reload(directive(zone("api", "rule 5/day log"), zone("new", "rule 9/day"))+"respond hello"))
	assert.Equal(t, []int{200, 200, 200, 429}, c.statuses(4, "/"))

	require.NoError(t, c.reload("respond hello"))
	assert.Equal(t, http.StatusNotFound, c.askAdmin(http.MethodGet, "/weir/zones/api?key=").status)
	require.NoError(t, c.reload(directive(zone("api", "rule 5/day log"))+"respond hello"))
	assert.Equal(t, http.StatusTooManyRequests, c.get("/").status, "a zone that comes back finds its usage")
}

func TestZonesOfOneNameShareTheirCounts(t *testing.T) {
	limit := directive(zone("api", "rule 2/day"))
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

func TestInstancesShareALimitOnRedisAndOutliveIt(t *testing.T) {
	redisCommand := func(addr, dir string) *exec.Cmd {
		_, port, _ := net.SplitHostPort(addr)
		return exec.Command(program.Find(t, "redis-server"), "--bind", "127.0.0.1", "--port", port, "--dir", dir, "--save", "", "--requirepass", "hunter2")
	}
	redis := program.Serve(t, redisCommand)
	t.Setenv("REDIS_URL", "redis://:hunter2@"+redis.Addr)
	site := func(limit int) string {
		return directive("redis {env.REDIS_URL} {\nnodes 2\ntimeout 10s\n}", zone("api", byKey, fmt.Sprintf("rule %d/day log", limit), "rule 50/1h concurrent")) + "respond hello"
	}
	both := []*instance{start(t, site(10)), start(t, site(10))}
	passes := func(key string) (n int) {
		for i := range 30 {
			res := both[i%2].get("/", "X-Key", key)
			require.Contains(t, []int{http.StatusOK, http.StatusTooManyRequests}, res.status)
			if res.status == http.StatusOK {
				n++
			}
		}
		return n
	}
	assert.Equal(t, 10, passes("a"))
	assert.Equal(t, []int{200, 200, 200, 200, 200, 200}, both[0].statuses(6, "/", "X-Key", "b"), "one may use more than its share")
	assert.Equal(t, map[string]int{"api": 4, "api-concurrent": 50}, both[1].remaining("api", "b"))

	require.NoError(t, both[0].reload(site(12)))
	both[1].restart(site(12))
	assert.Equal(t, 2, passes("a"))
	both[0].askAdmin(http.MethodDelete, "/weir/zones/api?key=a")
	assert.Equal(t, 12, both[1].remaining("api", "a")["api"])

	redis.Stop()
	assert.Equal(t, 12, passes("c"), "each applies its half")
	assert.Contains(t, both[0].askAdmin(http.MethodGet, "/metrics").body, `weir_outage_active{limiter="api"} 1`)
	assert.Equal(t, http.StatusBadGateway, both[0].askAdmin(http.MethodGet, "/weir/zones/api?key=a").status)
	both[1].restart(site(12))
	assert.Equal(t, http.StatusOK, both[1].get("/", "X-Key", "d").status, "it starts without Redis")

	redis.Restart(t, func() *exec.Cmd { return redisCommand(redis.Addr, t.TempDir()) })
	require.Eventually(t, func() bool {
		return both[0].get("/", "X-Key", "e").header.Get("RateLimit-Policy") == `"api";q=12;w=86400`
	}, time.Minute, 50*time.Millisecond)
	assert.NotContains(t, both[0].Output()+both[1].Output(), "hunter2")
}

func TestRequestReleasesItsUnitsAfterTheRedisSettingsChange(t *testing.T) {
	redis := startRedis(t)
	forward := proxyTo(t, func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	})
	site := func(nodes int) string {
		return directive(fmt.Sprintf("redis redis://%s {\nnodes %d\ntimeout 10s\n}", redis.Addr, nodes), zone("streams", "rule 5/1h concurrent")) + forward
	}
	c := start(t, site(1))
	res, err := client.Get(c.URL())
	require.NoError(t, err)
	defer res.Body.Close()
	old := regexp.MustCompile(`id=\d+ addr=\S+`).FindString(redisClients(t, redis.Addr))
	require.Contains(t, redisClients(t, redis.Addr), old, "it is Caddy's connection")
	require.NoError(t, c.reload(site(2)))
	assert.Equal(t, 4, c.remaining("streams", "")["streams"])

	require.NoError(t, res.Body.Close())
	require.Eventually(t, func() bool { return c.remaining("streams", "")["streams"] == 5 }, 10*time.Second, 5*time.Millisecond)
	require.Eventually(t, func() bool { return !strings.Contains(redisClients(t, redis.Addr), old) }, 10*time.Second, 5*time.Millisecond)
}

func TestZonesOnRedisAreChargedInOneCall(t *testing.T) {
	redis := startRedis(t)
	site := func(zones ...string) string {
		return directive(append(zones, "redis redis://"+redis.Addr+" {\ntimeout 10s\n}")...) + "respond hello"
	}
	users, all := zone("users", byKey, "rule 5/day"), zone("all", "rule 3/day")
	c := start(t, site(users, all))
	c.get("/", "X-Key", "loads the script")
	askRedis(t, redis.Addr, "CONFIG RESETSTAT")
	assert.Equal(t, []int{200, 200, 429}, c.statuses(3, "/", "X-Key", "a"))
	assert.Contains(t, askRedis(t, redis.Addr, "INFO commandstats"), "cmdstat_evalsha:calls=3,")

	for _, kept := range []struct {
		zone, name, key string
		left            int
	}{{users, "users", "a", 3}, {all, "all", "", 0}} {
		require.NoError(t, c.reload(site(kept.zone)))
		assert.Equal(t, kept.left, c.remaining(kept.name, kept.key)[kept.name], "the connection outlives the other zone")
	}
}

func startRedis(t *testing.T) *program.Server {
	return program.Serve(t, func(addr, dir string) *exec.Cmd {
		_, port, _ := net.SplitHostPort(addr)
		return exec.Command(program.Find(t, "redis-server"), "--bind", "127.0.0.1", "--port", port, "--dir", dir, "--save", "")
	})
}

// redisClients lists a server's connections, the oldest first.
func redisClients(t *testing.T, addr string) string { return askRedis(t, addr, "CLIENT LIST") }

func askRedis(t *testing.T, addr, command string) string {
	conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", addr)
	require.NoError(t, err)
	defer conn.Close()
	_, err = io.WriteString(conn, command+"\r\nQUIT\r\n")
	require.NoError(t, err)
	list, err := io.ReadAll(conn)
	require.NoError(t, err)
	return string(list)
}

func TestZoneWithALongNameIsSaved(t *testing.T) {
	site := directive(zone(strings.Repeat("é", 50), "rule 1/day log")) + "respond hello"
	c := start(t, site)
	c.get("/")
	c.Terminate(t)
	c.restart(site)
	assert.Equal(t, http.StatusTooManyRequests, c.get("/").status)
}
