package caddylimit_test

import (
	"bufio"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/monitor"
)

func TestDenialIsAHandlerErrorWithHeadersAndAnEvent(t *testing.T) {
	c := start(t, directive(zone("api", "key {client_ip}", `rule "1/hour burst 2"`))+`
		respond hello
		handle_errors 429 {
			respond "over {http.rate_limit.exceeded.name}"
		}`, "debug")
	res := c.get("/")
	assert.Equal(t, "hello", res.body)
	assert.Equal(t, `"api";r=1;t=3600`, res.header.Get("RateLimit"))
	assert.Equal(t, `"api";q=2;w=7200`, res.header.Get("RateLimit-Policy"))

	c.get("/")
	res = c.get("/")
	assert.Equal(t, response{http.StatusTooManyRequests, res.header, "over api"}, res)
	assert.Equal(t, `"api";r=0;t=`+res.header.Get("Retry-After"), res.header.Get("RateLimit"))
	assert.Regexp(t, `"name":"rate_limit_exceeded".*"data":\{"remote_ip":"127.0.0.1","wait":\d+,"zone":"api"\}`, c.Output())
	assert.Regexp(t, `"msg":"rate limit denial","limiter":"api","key":"127.0.0.1"`, c.Output())
}

func TestZonesAreChargedAllOrNothing(t *testing.T) {
	c := start(t, directive(
		zone("a", byKey, "rule 10/day log"),
		zone("login", "match {\npath /login\n}", "match path /signin", byKey, "rule 1/day token", "rule 5/hour log"),
		zone("all", "rule 100/day log", "hidden"),
	)+"respond hello")
	res := c.get("/login", "X-Key", "k")
	assert.Regexp(t, `^\["login-day";r=0;t=\d+ "a";r=9;t=\d+\]$`, fmt.Sprint(res.header.Values("RateLimit")))
	assert.Equal(t, []int{429, 429, 429}, c.statuses(3, "/signin", "X-Key", "k"))
	assert.Equal(t, []int{200, 200}, c.statuses(2, "/other", "X-Key", "k"))
	assert.Equal(t, map[string]int{"a": 7}, c.remaining("a", "k"))
	assert.Equal(t, map[string]int{"login-day": 0, "login-hour": 4}, c.remaining("login", "k"))
	assert.Equal(t, map[string]int{"all": 97}, c.remaining("all", ""))
	assert.Regexp(t, `weir_decisions_total\{limiter="all",outcome="allowed".*\} 3\n`, c.askAdmin(http.MethodGet, "/metrics").body,
		"the zone that all share is charged last, so no denied request holds its quota")
}

func TestCosts(t *testing.T) {
	c := start(t, directive(zone("fixed", "rule 100/day log", "rule 5/1h concurrent", "cost 7"), zone("asked", "rule 10/day log", "cost {query.n}"))+"respond hello")
	for _, step := range []struct {
		n    string
		want int
	}{{"6", 200}, {"6", 429}, {"11", 429}, {"-1", 400}, {"x", 400}, {"99999999999999999999", 400}, {"", 200}, {"0", 200}} {
		assert.Equal(t, step.want, c.get("/?n="+step.n).status, step.n)
	}
	assert.Equal(t, map[string]int{"asked": 3}, c.remaining("asked", ""))
	assert.Equal(t, 79, c.remaining("fixed", "")["fixed"])
}

func TestBanAndItsReset(t *testing.T) {
	c := start(t, directive(zone("api", byKey, "rule 1/hour", "ban 2d"))+"respond hello")
	const key, route = "2001:db8::1", "/weir/zones/api?key=2001:db8::2"
	c.get("/", "X-Key", key)
	assert.Equal(t, "172800", c.get("/", "X-Key", key).header.Get("Retry-After"))
	assert.Equal(t, http.StatusOK, c.get("/", "X-Key", "other").status)
	assert.Contains(t, c.askAdmin(http.MethodGet, route).body, `"key":"2001:db8::/64","banned":true`)

	assert.JSONEq(t, `{"zone":"api","key":"2001:db8::/64","banned":false,"rules":[{"rule":"api","limit":1,"remaining":1,"retry_after":0,"reset_after":0}]}`,
		c.askAdmin(http.MethodDelete, route).body)
	assert.Equal(t, http.StatusOK, c.get("/", "X-Key", key).status)

	assert.Equal(t, http.StatusBadRequest, c.askAdmin(http.MethodDelete, "/weir/zones/api").status)
	assert.Equal(t, http.StatusMethodNotAllowed, c.askAdmin(http.MethodPost, route).status)
	assert.Contains(t, c.askAdmin(http.MethodGet, "/weir/zones/ap?key=").body, `the zones are [\"api\"]`)
	assert.Equal(t, "hello", c.get(route, "X-Key", "third").body, "the site has no admin routes")
}

func TestEachZoneWaitsAsLongAsItSays(t *testing.T) {
	c := start(t, directive(
		zone("paced", "rule 5/s burst 1", "wait 1h"),
		zone("strict", "match path /strict", "rule 1/30m"),
	)+"respond hello")
	began := time.Now()
	assert.Equal(t, []int{200, 200, 200}, c.statuses(3, "/"))
	assert.GreaterOrEqual(t, time.Since(began), 390*time.Millisecond)
	assert.Equal(t, []int{200, 429}, c.statuses(2, "/strict"))
}

func TestShadowZoneCountsButDeniesNothing(t *testing.T) {
	c := start(t, directive(zone("trial", byKey, "rule 1/day token", "shadow", "ban 1h", "cost {query.n}"), zone("real", "rule 4/day token"), "log_key")+"respond hello")
	assert.NotContains(t, fmt.Sprint(c.get("/", "X-Key", "someone").header), "trial")
	assert.Equal(t, http.StatusOK, c.get("/?n=x").status, "a cost that is not a number")
	assert.Equal(t, []int{200, 200, 429}, c.statuses(3, "/", "X-Key", "someone"))
	assert.Regexp(t, `"limiter":"trial","key":"someone".*"shadow":true`, c.Output())
	assert.Contains(t, c.askAdmin(http.MethodGet, "/weir/zones?format=json").body, `{"key":"someone","denials":3}`)

	metrics := c.askAdmin(http.MethodGet, "/metrics").body
	assert.Contains(t, metrics, `weir_decisions_total{limiter="trial",outcome="shadowed",reason="limited",rule="trial"} 3`)
	assert.Contains(t, metrics, `weir_decisions_total{limiter="real",outcome="denied",reason="limited",rule="real"} 1`)
	assert.NotContains(t, metrics, "someone")
}

func TestForgedForwardedForGainsNothing(t *testing.T) {
	site := directive(zone("plain", "key {client_ip}", "rule 2/day token"), zone("joined", "key {client_ip}|{method}", "rule 9/day token")) + "respond hello"
	t.Run("from a client", func(t *testing.T) {
		c := start(t, site)
		for i, want := range []int{200, 200, 429} {
			assert.Equal(t, want, c.get("/", "X-Forwarded-For", "192.0.2."+strconv.Itoa(i)).status)
		}
	})
	// Caddy's own default believes the first entry.
	for _, strict := range []string{"", "trusted_proxies_strict"} {
		t.Run("through a proxy "+strict, func(t *testing.T) {
			c := start(t, site, "servers {\ntrusted_proxies static 127.0.0.1/32 10.0.0.0/8\n"+strict+"\n}")
			const name = "X-Forwarded-For"
			assert.Equal(t, 200, c.get("/", name, "203.0.113.7").status)
			assert.Equal(t, 200, c.get("/", name, "192.0.2.1, 203.0.113.7").status)
			assert.Equal(t, 429, c.get("/", name, "192.0.2.2", name, "203.0.113.7:4000, 10.1.1.1").status)
			assert.Equal(t, 429, c.get("/", name, "junk, 10.0.0.9, 64:ff9b::203.0.113.7").status)
			assert.Equal(t, 200, c.get("/", name, "203.0.113.7, 203.0.113.8").status)
			assert.Equal(t, map[string]int{"joined": 7}, c.remaining("joined", "203.0.113.7%7CGET"))
		})
	}
}

func TestSpellingsOfOneCredentialShareABudget(t *testing.T) {
	c := start(t, directive(zone("api", "key {header.Authorization}", "rule 1/day token"))+"respond hello")
	assert.Equal(t, 200, c.get("/", "Authorization", "Bearer abc").status)
	assert.Equal(t, 429, c.get("/", "Authorization", "bearer abc", "Authorization", "padding").status)
	c.askAdmin(http.MethodDelete, "/weir/zones/api?key=bearer+abc")
	assert.Equal(t, 200, c.get("/", "Authorization", "Bearer abc").status)
}

func TestUploadPassesIntact(t *testing.T) {
	c := start(t, directive(zone("api", "rule 5/s burst 1", "wait 1m"), "headers legacy")+proxyTo(t, func(w http.ResponseWriter, r *http.Request) {
		sum := sha256.New()
		_, err := io.Copy(sum, r.Body)
		assert.NoError(t, err)
		w.Header().Set("X-RateLimit-Remaining", "500")
		_, _ = fmt.Fprintf(w, "%x", sum.Sum(nil))
	}))
	for _, size := range []int{1 << 20, 10, 5000, 1 << 20} { // all but the first are held
		var body strings.Builder
		for i := 0; body.Len() < size; i++ {
			body.WriteString(strconv.Itoa(i))
		}
		res := fetch(t, http.MethodPost, c.URL(), body.String(), "Expect", "100-continue")
		assert.Equal(t, fmt.Sprintf("%x", sha256.Sum256([]byte(body.String()))), res.body)
		assert.Equal(t, []string{"0"}, res.header.Values("X-RateLimit-Remaining"))
	}
}

func TestEventsArriveOneByOneAndHoldTheirPlace(t *testing.T) {
	next := make(chan struct{})
	site := directive(zone("api", "rule 100/day token", "rule 1/1h concurrent")) + "encode gzip\n" + proxyTo(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		for i := 0; r.URL.Path == "/events"; i++ {
			_, _ = fmt.Fprintf(w, "data: %d\n\n", i)
			_ = http.NewResponseController(w).Flush()
			select {
			case <-next:
			case <-r.Context().Done():
				return
			}
		}
	})
	c := start(t, site)
	res, err := client.Get(c.URL() + "/events")
	require.NoError(t, err)
	defer res.Body.Close()
	assert.Equal(t, `"api-concurrent";r=0`, res.Header.Values("RateLimit")[1])
	events := bufio.NewReader(res.Body)
	for i := range 3 {
		want := fmt.Sprintf("data: %d\n\n", i)
		got := make([]byte, len(want))
		_, err := io.ReadFull(events, got)
		require.NoError(t, err)
		assert.Equal(t, want, string(got))
		next <- struct{}{}
	}
	require.NoError(t, c.reload(site+"\nheader Reloaded yes"))
	assert.Equal(t, http.StatusTooManyRequests, c.get("/").status)

	require.NoError(t, res.Body.Close())
	require.Eventually(t, func() bool { return c.remaining("api", "")["api-concurrent"] == 1 }, time.Minute, 5*time.Millisecond)
	assert.Equal(t, 99, c.remaining("api", "")["api"])
}

// inMemoryAndOnRedis runs test with each setting for where a directive keeps its counts.
func inMemoryAndOnRedis(t *testing.T, test func(t *testing.T, store string)) {
	t.Run("memory", func(t *testing.T) { test(t, "") })
	t.Run("redis", func(t *testing.T) { test(t, "redis redis://"+startRedis(t).Addr+" {\ntimeout 10s\n}") })
}

// This takes real time, since Caddy is another process. A place lapses within two holds.
func TestStreamThatOutlivesItsHoldKeepsItsPlace(t *testing.T) {
	const hold = time.Second
	inMemoryAndOnRedis(t, func(t *testing.T, store string) {
		t.Parallel()
		site := directive(store, zone("api", byKey, "rule streams=1/1s concurrent", "rule daily=100/day token")) +
			proxyTo(t, func(w http.ResponseWriter, r *http.Request) {
				if r.Header.Get("Upgrade") != "" {
					if conn, err := websocket.Accept(w, r, nil); assert.NoError(t, err) {
						<-conn.CloseRead(t.Context()).Done()
					}
				} else if r.URL.Path == "/stream" {
					_ = http.NewResponseController(w).Flush()
					<-r.Context().Done()
				}
			})
		c := start(t, site)
		req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, c.URL()+"/stream", nil)
		require.NoError(t, err)
		req.Header.Set("X-Key", "stream")
		res, err := client.Do(req)
		require.NoError(t, err)
		defer res.Body.Close()
		require.NoError(t, c.reload(site+"\nheader Reloaded yes"))
		conn, _, err := websocket.Dial(t.Context(), c.URL(), &websocket.DialOptions{HTTPHeader: http.Header{"X-Key": {"socket"}}}) //nolint:bodyclose // the connection has taken the body
		require.NoError(t, err)

		for began := time.Now(); time.Since(began) < 3*hold; time.Sleep(hold / 10) {
			require.Equal(t, http.StatusTooManyRequests, c.get("/", "X-Key", "stream").status, "the stream, after %v", time.Since(began))
			require.Equal(t, http.StatusTooManyRequests, c.get("/", "X-Key", "socket").status, "the WebSocket, after %v", time.Since(began))
		}
		require.NoError(t, errors.Join(res.Body.Close(), conn.Close(websocket.StatusNormalClosure, "")))
		for _, key := range []string{"stream", "socket"} {
			require.Eventually(t, func() bool { return c.remaining("api", key)["streams"] == 1 }, time.Minute, 5*time.Millisecond)
			assert.Equal(t, 99, c.remaining("api", key)["daily"])
		}
	})
}

func TestRequestThatOneZoneDeniesIsNotCountedByAnother(t *testing.T) {
	inMemoryAndOnRedis(t, func(t *testing.T, store string) {
		c := start(t, directive(store,
			zone("ample", byKey, "rule ample=100/day token", "rule places=9/1h concurrent"),
			zone("strict", "rule strict=2/day token"),
		)+"respond hello")
		assert.Equal(t, []int{200, 200}, c.statuses(2, "/", "X-Key", "first"))
		for i := range 20 {
			require.Equal(t, http.StatusTooManyRequests, c.get("/", "X-Key", fmt.Sprint(i)).status)
		}

		var page struct{ Limiters []monitor.Snapshot }
		require.NoError(t, json.Unmarshal([]byte(c.askAdmin(http.MethodGet, "/weir/zones?format=json").body), &page))
		require.Len(t, page.Limiters, 3)
		for _, l := range page.Limiters {
			assert.EqualValues(t, 2, l.Rules[0].Allowed, l.Name)
			assert.EqualValues(t, map[string]int{"strict": 20}[l.Name], l.Rules[0].Denied.Total(), l.Name)
			assert.EqualValues(t, map[string]int{"ample (concurrent)": 2}[l.Name], l.Refunds, l.Name)
		}
		assert.Equal(t, map[string]int{"ample": 100, "places": 9}, c.remaining("ample", "0"))
	})
}

func TestWebSocketPassesIntact(t *testing.T) {
	c := start(t, directive(zone("sockets", "rule 1/1h concurrent"))+proxyTo(t, func(w http.ResponseWriter, r *http.Request) {
		conn, err := websocket.Accept(w, r, nil)
		if !assert.NoError(t, err) {
			return
		}
		socket := websocket.NetConn(t.Context(), conn, websocket.MessageBinary)
		_, _ = io.Copy(socket, socket)
		_ = socket.Close()
	}))
	conn, res, err := websocket.Dial(t.Context(), c.URL(), nil) //nolint:bodyclose // the connection has taken the body
	require.NoError(t, err)
	assert.Equal(t, `"sockets";r=0`, res.Header.Get("RateLimit"))
	for _, sent := range []string{"ping", strings.Repeat("\x00\xff", 2000)} {
		require.NoError(t, conn.Write(t.Context(), websocket.MessageBinary, []byte(sent)))
		_, got, err := conn.Read(t.Context())
		require.NoError(t, err)
		assert.Equal(t, sent, string(got))
	}
	assert.Equal(t, http.StatusTooManyRequests, c.get("/").status)
	require.NoError(t, conn.Close(websocket.StatusNormalClosure, ""))
	require.Eventually(t, func() bool { return c.remaining("sockets", "")["sockets"] == 1 }, time.Minute, 5*time.Millisecond)
}

func TestErrorOfALaterHandlerIsKept(t *testing.T) {
	c := start(t, directive(zone("outer", "rule 5/day token"))+"route {\n"+directive(zone("inner", "rule 1/day token"))+"error 418\n}")
	res := c.get("/")
	assert.Equal(t, http.StatusTeapot, res.status)
	assert.Len(t, res.header.Values("RateLimit"), 2)
	assert.Equal(t, http.StatusTooManyRequests, c.get("/").status)
}

func TestZoneThatWouldOnlyHaveWaitedBansNoOne(t *testing.T) {
	c := start(t, directive(
		zone("paced", byKey, "rule 1/10m", "wait 1h", "ban 2d"),
		zone("spent", byKey, "rule 1/day token", "wait 1h", "ban 2d"),
		zone("strict", "rule 1/day token"),
	)+"respond hello")
	assert.Equal(t, []int{200, 429}, c.statuses(2, "/", "X-Key", "k"))
	assert.Contains(t, c.askAdmin(http.MethodGet, "/weir/zones/paced?key=k").body, `"banned":false`)
	assert.Contains(t, c.askAdmin(http.MethodGet, "/weir/zones/spent?key=k").body, `"banned":true`)
}

func TestLeakyZoneThatDoesNotWaitIsNotPacedBesideOneThatDoes(t *testing.T) {
	c := start(t, directive(
		zone("patient", byKey, "rule 1000/s", "wait 1s"),
		zone("strict", byKey, "rule 1/hour leaky burst 3", "ban 2d"),
	)+"respond hello")
	assert.Equal(t, []int{200, 200, 200, 429}, c.statuses(4, "/", "X-Key", "k"))
}

func TestZoneMetTwiceChargesItsHighestCostOnce(t *testing.T) {
	limit := func(cost string) string {
		return directive(zone("api", byKey, "rule 20/day log", "rule 1/1h concurrent", "ban 1h", "cost "+cost))
	}
	c := start(t, limit("2")+"handle /same {\n"+limit("2")+"}\nhandle /dear {\n"+limit("5")+"}\nhandle /fails {\nerror 500\n}\n"+
		"handle_errors {\n"+limit("1")+"respond {err.status_code} 418\n}")
	for path, want := range map[string]struct{ status, left int }{"/same": {200, 18}, "/dear": {200, 15}, "/fails": {418, 18}} {
		res := c.get(path, "X-Key", path)
		assert.Equal(t, want.status, res.status, path)
		assert.Regexp(t, fmt.Sprintf(`^\["api";r=%d;t=\d+ "api-concurrent";r=0\]$`, want.left), fmt.Sprint(res.header.Values("RateLimit")), path)
		assert.Equal(t, map[string]int{"api": want.left, "api-concurrent": 1}, c.remaining("api", path), path)
	}
	c.statuses(10, "/", "X-Key", "spent")
	assert.Equal(t, http.StatusTooManyRequests, c.get("/", "X-Key", "spent").status, "a denied request has not paid for its error route")
}
