package caddylimit_test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

func TestInstancesShareALimitOnRedisAndOutliveIt(t *testing.T) {
	command := redisCommand(t, "--requirepass", "hunter2")
	redis := program.Serve(t, command)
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
	assert.Equal(t, map[string]int{"api-day": 4, "api-concurrent": 50}, both[1].remaining("api", "b"))

	require.NoError(t, both[0].reload(site(12)))
	both[1].restart(site(12))
	assert.Equal(t, 2, passes("a"))
	both[0].askAdmin(http.MethodDelete, "/weir/zones/api?key=a")
	assert.Equal(t, 12, both[1].remaining("api", "a")["api-day"])

	redis.Stop()
	assert.Equal(t, 12, passes("c"), "each applies its half")
	assert.Contains(t, both[0].askAdmin(http.MethodGet, "/metrics").body, `weir_outage_active{limiter="api"} 1`)
	assert.Equal(t, http.StatusBadGateway, both[0].askAdmin(http.MethodGet, "/weir/zones/api?key=a").status)
	both[1].restart(site(12))
	assert.Equal(t, http.StatusOK, both[1].get("/", "X-Key", "d").status, "it starts without Redis")

	redis.Restart(t, func() *exec.Cmd { return command(redis.Addr, t.TempDir()) })
	require.Eventually(t, func() bool {
		return both[0].get("/", "X-Key", "e").header.Get("RateLimit-Policy") == `"api-day";q=12;w=86400`
	}, time.Minute, 50*time.Millisecond)
	assert.NotContains(t, both[0].Output()+both[1].Output(), "hunter2")
}

func TestAdminRouteDoesNotPassOffAFallbackAsAKeysUsage(t *testing.T) {
	redis, site := startRedis(t), ""
	redis.Stop()
	fallbacks := []string{"local", "allow", "deny"}
	for _, fallback := range fallbacks {
		site += directive("redis redis://"+redis.Addr+" {\nfallback "+fallback+"\n}", zone(fallback, "rule 5/day token"))
	}
	c := start(t, site)
	for _, fallback := range fallbacks {
		res := c.askAdmin(http.MethodGet, "/weir/zones/"+fallback+"?key=a")
		assert.Equal(t, http.StatusBadGateway, res.status, fallback)
		assert.Contains(t, res.body, "no answer came from Redis", fallback)
	}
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
	assert.Equal(t, 4, c.remaining("streams", "")["streams-concurrent"])

	require.NoError(t, res.Body.Close())
	require.Eventually(t, func() bool { return c.remaining("streams", "")["streams-concurrent"] == 5 }, 10*time.Second, 5*time.Millisecond)
	require.Eventually(t, func() bool { return !strings.Contains(redisClients(t, redis.Addr), old) }, 10*time.Second, 5*time.Millisecond)
}

func TestZonesOnRedisAreChargedInOneCall(t *testing.T) {
	redis := startRedis(t)
	site := func(zones ...string) string {
		return directive(append(zones, "redis redis://"+redis.Addr+" {\ntimeout 10s\n}")...) + "respond hello"
	}
	users, all := zone("users", byKey, "rule 5/day token"), zone("all", "rule 3/day token")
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
		assert.Equal(t, kept.left, c.remaining(kept.name, kept.key)[kept.name+"-day"], "the connection outlives the other zone")
	}
}

func TestAddingARuleKeepsTheUsageOnRedis(t *testing.T) {
	redis := startRedis(t)
	t.Setenv("STAGE", "test")
	site := func(rules ...string) string {
		return directive("redis redis://"+redis.Addr+" {\ntimeout 10s\nprefix {env.STAGE}\n}", zone("api", rules...)) + "respond hello"
	}
	c := start(t, site("rule 3/day token"))
	c.statuses(2, "/")
	c.restart(site("rule 100/s", "rule 3/day token"))
	assert.Equal(t, []int{200, 429}, c.statuses(2, "/"))
	assert.Contains(t, askRedis(t, redis.Addr, "KEYS *"), "\ntest:api:")
}

func TestQuotaOnAServerThatEvictsNeedsAllowEviction(t *testing.T) {
	redis := program.Serve(t, redisCommand(t, "--maxmemory", "100mb", "--maxmemory-policy", "volatile-lru"))
	site := func(setting string) string {
		return directive("redis redis://"+redis.Addr+" {\ntimeout 10s\n"+setting+"\n}", zone("api", "rule 5/day log")) + "respond hello"
	}
	c := start(t, site(""))
	assert.Equal(t, http.StatusBadGateway, c.askAdmin(http.MethodGet, "/weir/zones/api?key=").status)
	c.AwaitOutput(t, "maxmemory-policy is volatile-lru")

	require.NoError(t, c.reload(site("allow_eviction")))
	c.statuses(2, "/")
	assert.Equal(t, 3, c.remaining("api", "")["api-day"])

	fromJSON := startJSON(t, `{"handler": "weir", "rate_limits": {"api": {"rules": ["5/day log"]}},
		"redis": {"url": "redis://`+redis.Addr+`", "timeout": "10s", "allow_eviction": true}}`)
	assert.Equal(t, 3, fromJSON.remaining("api", "")["api-day"])
}

func TestExitReleasesTheUnitsOnRedis(t *testing.T) {
	site := directive("redis redis://"+startRedis(t).Addr+" {\ntimeout 10s\n}", zone("streams", "rule 5/1h concurrent")) +
		proxyTo(t, func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Upgrade") == "" {
				_ = http.NewResponseController(w).Flush()
				<-r.Context().Done()
			} else if conn, err := websocket.Accept(w, r, nil); assert.NoError(t, err) {
				<-conn.CloseRead(t.Context()).Done()
			}
		})
	c := start(t, site, "grace_period 10ms")
	res, err := client.Get(c.URL())
	require.NoError(t, err)
	defer res.Body.Close()
	conn, _, err := websocket.Dial(t.Context(), c.URL(), nil) //nolint:bodyclose // the connection has taken the body
	require.NoError(t, err)
	defer func() { _ = conn.CloseNow() }()
	require.Equal(t, map[string]int{"streams-concurrent": 3}, c.remaining("streams", ""))

	c.Terminate(t)
	c.restart(site)
	assert.Equal(t, map[string]int{"streams-concurrent": 5}, c.remaining("streams", ""))
}

// Caddy binds its placeholders to one request, so a copy of it would lose its body.
func TestRequestThatHoldsUnitsOnRedisKeepsItsBody(t *testing.T) {
	c := start(t, directive("redis redis://"+startRedis(t).Addr, zone("streams", "rule 5/1h concurrent"))+
		"route {\nrequest_header Echo {http.request.body}\n"+proxyTo(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(w, io.MultiReader(r.Body, strings.NewReader(" "+r.Header.Get("Echo"))))
	})+"\n}")
	assert.Equal(t, "hello hello", fetch(t, http.MethodPost, c.URL(), "hello").body)
}

func startRedis(t *testing.T) *program.Server { return program.Serve(t, redisCommand(t)) }

func redisCommand(t *testing.T, options ...string) func(addr, dir string) *exec.Cmd {
	return func(addr, dir string) *exec.Cmd {
		_, port, _ := net.SplitHostPort(addr)
		return exec.Command(program.Find(t, "redis-server"), append([]string{"--bind", "127.0.0.1", "--port", port, "--dir", dir, "--save", ""}, options...)...)
	}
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
