package caddylimit_test

import (
	"fmt"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const byPlan = "plan {query.plan}"

func plans(lines ...string) string { return "plans {\n" + strings.Join(lines, "\n") + "\n}" }

// passes returns how many of n requests under a key get 200. The rest must get 429.
func (c *instance) passes(n int, path, key string) (passed int) {
	c.t.Helper()
	for _, status := range c.statuses(n, path, "X-Key", key) {
		require.Contains(c.t, []int{http.StatusOK, http.StatusTooManyRequests}, status)
		if status == http.StatusOK {
			passed++
		}
	}
	return passed
}

// endlessStream returns a directive that forwards to a server whose /stream never ends.
func endlessStream(t *testing.T) string {
	return proxyTo(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/stream" {
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
		}
	})
}

// open starts a request under a key, which lasts until end is called or the test is over.
func (c *instance) open(path, key string) (status int, end func()) {
	c.t.Helper()
	req, err := http.NewRequestWithContext(c.t.Context(), http.MethodGet, c.URL()+path, nil)
	require.NoError(c.t, err)
	req.Header.Set("X-Key", key)
	res, err := client.Do(req)
	require.NoError(c.t, err)
	end = func() { _ = res.Body.Close() }
	c.t.Cleanup(end)
	return res.StatusCode, end
}

func TestPlansGiveOtherNumbersAndOutlastARestart(t *testing.T) {
	inMemoryAndOnRedis(t, func(t *testing.T, store string) {
		site := directive(store, zone("api", byKey, byPlan, "rule quota=2/day log",
			plans(`pro "5/day log"`, `suspended "0/day log"`, `staff "unlimited/day log"`))) + "respond hello"
		c := start(t, site)
		for plan, want := range map[string]int{"": 2, "unnamed": 2, "pro": 5, "suspended": 0, "staff": 8} {
			assert.Equal(t, want, c.passes(8, "/?plan="+plan, "of-"+plan), plan)
		}
		assert.Equal(t, 3, c.passes(8, "/?plan=pro", "of-"), "an upgrade keeps the usage")
		assert.Equal(t, `"quota";q=5;w=86400`, c.get("/?plan=pro", "X-Key", "k").header.Get("RateLimit-Policy"))
		c.passes(3, "/?plan=pro", "k")
		assert.Contains(t, c.askAdmin(http.MethodGet, "/weir/zones/api?key=k&plan=staff").body, `"limit":null,"remaining":null`)

		c.Terminate(t)
		c.restart(site)
		assert.Equal(t, map[string]int{"quota": 1}, c.remaining("api", "k&plan=pro"))
		assert.Equal(t, map[string]int{"quota": 0}, c.remaining("api", "k"))
		assert.Equal(t, 1, c.passes(8, "/?plan=pro", "k"))
		assert.Equal(t, 0, c.passes(1, "/?plan=pro", "of-staff"), "what is unlimited is still counted")
	})
}

func TestPlansAndSharesInJSON(t *testing.T) {
	c := startJSON(t, `{"handler": "weir", "rate_limits": {
		"api": {"key": "{http.request.header.X-Key}", "plan": "{http.request.uri.query.plan}", "rules": ["1/day log"], "plans": {"pro": ["3/day log"]}},
		"upstream": {"share": "{http.request.header.X-Key}", "plan": "pro", "rules": ["100/day token"], "weights": {"pro": 4}}}}`)
	assert.Equal(t, 3, c.passes(5, "/?plan=pro", "k"))
	assert.Equal(t, 97, c.remaining("upstream", "k&plan=pro")["upstream"])
}

func TestUnknownPlaceholderGivesNoPlanAndIsLoggedOnce(t *testing.T) {
	c := start(t, directive(zone("api", byKey, "plan pro{http.auth.user.id}", "rule 1/day log", plans(`pro "5/day log"`)))+"respond hello")
	assert.Equal(t, 1, c.passes(3, "/", "k"))
	assert.Equal(t, 1, strings.Count(c.Output(), "a placeholder in the plan is unknown"))
}

func TestZoneMetTwiceIsCheckedUnderEachPlan(t *testing.T) {
	limit := func(plan string) string {
		return directive(zone("api", byKey, plan, "rule 9/day log", "rule 1/1h concurrent", plans(`pro "20/day log" "2/1h concurrent"`, `suspended "0/day log"`)))
	}
	c := start(t, "route {\n"+limit("plan free")+limit(byPlan)+"respond hello\n}")
	assert.Equal(t, 1, c.passes(1, "/?plan=pro", "k"))
	assert.Equal(t, map[string]int{"api": 8, "api-concurrent": 1}, c.remaining("api", "k"), "it pays once")
	assert.Equal(t, 0, c.passes(1, "/?plan=suspended", "k"))
}

func TestReloadChangesPlansAndAnAlgorithmUnderAnOpenRequest(t *testing.T) {
	inMemoryAndOnRedis(t, func(t *testing.T, store string) {
		forward := endlessStream(t)
		site := func(rule string, lines ...string) string {
			return directive(store, zone("api", byKey, byPlan, "rule places=1/1h concurrent", "rule month=4/month", "rule "+rule, plans(lines...))) + forward
		}
		c := start(t, site("day=50/day token", `pro "2/1h concurrent" 6/month`, `gone 9/month`))
		status, end := c.open("/stream?plan=pro", "k")
		require.Equal(t, http.StatusOK, status)
		require.Equal(t, 2, c.passes(2, "/?plan=pro", "k"))

		require.NoError(t, c.reload(site("day=3/day log", `pro "3/1h concurrent" 8/month "70/day log"`, `new 0/month`)))
		left := c.remaining("api", "k&plan=pro")
		assert.Equal(t, []int{2, 5}, []int{left["places"], left["month"]})
		assert.Equal(t, 0, c.passes(1, "/", "k"), "the stream has the one place of no plan")
		assert.Equal(t, 5, c.passes(9, "/?plan=pro", "k"))
		assert.Equal(t, 3, c.passes(9, "/?plan=gone", "other"))
		assert.Equal(t, 0, c.passes(1, "/?plan=new", "third"))

		end()
		require.Eventually(t, func() bool { return c.remaining("api", "k")["places"] == 1 }, time.Minute, 5*time.Millisecond)
		assert.NotContains(t, c.Output(), `"level":"error"`)
	})
}

func TestSharesFollowTheirWeightsAcrossAReload(t *testing.T) {
	inMemoryAndOnRedis(t, func(t *testing.T, store string) {
		const ceiling = 30
		forward := endlessStream(t)
		site := func(heavy string) string {
			return directive(store, zone("upstream", "share {header.X-Key}", "plan {header.X-Key}", "rule places=30/1h concurrent",
				"weight "+heavy+" 4", "weight light 0.5")) + forward
		}
		c, held := start(t, site("a")), map[string][]func(){}
		// In each round each key ends its oldest stream, and then asks for two.
		compete := func() {
			for range ceiling {
				for _, key := range []string{"a", "b"} {
					if len(held[key]) > 0 {
						held[key][0]()
						held[key] = held[key][1:]
					}
					require.Eventually(t, func() bool { return c.remaining("upstream", key)["places"] == ceiling-len(held[key]) }, 10*time.Second, time.Millisecond)
					for range 2 {
						if status, end := c.open("/stream", key); status == http.StatusOK {
							held[key] = append(held[key], end)
						}
					}
					require.LessOrEqual(t, len(held["a"])+len(held["b"]), ceiling)
				}
			}
			require.NotEmpty(t, held["a"])
			require.NotEmpty(t, held["b"])
		}
		compete()
		assert.Greater(t, len(held["a"]), 2*len(held["b"]))
		require.NoError(t, c.reload(site("b")))
		compete()
		assert.Greater(t, len(held["b"]), 2*len(held["a"]))
	})
}

func TestRequestsWithNoShareHaveOneBetweenThem(t *testing.T) {
	c := start(t, directive(
		on("empty", "share tenant:{header.X-Key}", "rule 100/day token"),
		on("unknown", "share {http.auth.user.id}", "rule 100/day token"),
	)+"respond hello")
	for _, name := range []string{"empty", "unknown"} {
		for _, address := range []string{noisy, bystander} {
			require.Equal(t, http.StatusOK, c.statusFrom(address, "/"+name))
		}
		assert.Equal(t, map[string]int{name: 98}, c.remaining(name, ""))
	}
	assert.Contains(t, c.Output(), "a placeholder in the share is unknown")
	assert.Contains(t, c.askAdmin(http.MethodGet, "/weir/zones/empty?client="+noisy).body, "no address joins a share")
}

func TestSharedCeilingOutlastsARestart(t *testing.T) {
	inMemoryAndOnRedis(t, func(t *testing.T, store string) {
		site := directive(store, zone("upstream", "share {header.X-Key}", "rule 20/day token")) + "respond hello"
		passed, c := 0, start(t, site)
		for i := range 40 {
			if i == 10 {
				c.Terminate(t)
				c.restart(site)
			}
			passed += c.passes(1, "/", fmt.Sprint(i))
		}
		assert.True(t, passed > 10 && passed <= 20, "%d passed", passed)
	})
}

func TestPlanExampleInTheManualIgnoresWhatAClientClaims(t *testing.T) {
	page, err := os.ReadFile("../../docs/caddy.md")
	require.NoError(t, err)
	snippet := regexp.MustCompile("(?s)```caddyfile\n(route.*?)```").FindSubmatch(page)
	require.NotNil(t, snippet)
	auth := proxyTo(t, func(w http.ResponseWriter, r *http.Request) {
		if w.Header().Set("X-Tenant", r.URL.Query().Get("token")); r.URL.Query().Get("token") == "acme" {
			w.Header().Set("X-Plan", "pro")
		}
	})
	c := start(t, strings.NewReplacer(
		"127.0.0.1:9000", strings.TrimPrefix(auth, "reverse_proxy "), "reverse_proxy 127.0.0.1:8000", "respond hello",
	).Replace(string(snippet[1])))
	assert.Contains(t, c.get("/?token=acme").header.Get("RateLimit-Policy"), "q=600;")
	assert.Contains(t, c.get("/?token=other", "X-Plan", "pro").header.Get("RateLimit-Policy"), "q=60;")
}
