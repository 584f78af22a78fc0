package caddylimit_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	noisy     = "127.0.0.2"
	bystander = "127.0.0.3"
	trustsAll = "servers {\ntrusted_proxies static 127.0.0.0/8\n}"
)

// on returns a zone for one path, which has its name.
func on(name string, settings ...string) string {
	return zone(name, append(settings, "match path /"+name)...)
}

func TestClientsThatTheKeyCannotTellApartAreCountedByAddress(t *testing.T) {
	keys := map[string]string{
		"misspelt": "ip-{http.request.remote_ip}",
		"early":    "{http.auth.user.id}",
		"partly":   "{host}-{nonsense}",
		"absent":   "{header.X-Key}",
		"unset":    "{system.os}:{vars.user}:{cookie.id}",
	}
	var zones []string
	for name, key := range keys {
		zones = append(zones, on(name, "key "+key, "rule 1/hour", "ban 1d"))
	}
	c := start(t, directive(zones...)+"respond hello")
	for name := range keys {
		path := "/" + name
		got := []int{c.statusFrom(noisy, path), c.statusFrom(noisy, path), c.statusFrom(bystander, path)}
		assert.Equal(t, []int{200, 429, 200}, got, name)
	}
	for _, name := range []string{"misspelt", "early", "absent", "unset"} {
		assert.True(t, c.isBanned(name, "client="+noisy), name)
		assert.False(t, c.isBanned(name, "client="+bystander), name)
	}
	c.askAdmin(http.MethodDelete, "/weir/zones/partly?key=127.0.0.1-&client="+noisy)
	assert.Equal(t, 200, c.statusFrom(noisy, "/partly"))

	assert.Equal(t, 3, strings.Count(c.Output(), "a placeholder in the key is unknown"))
	assert.Regexp(t, `correct its name, or use a route block.*"zone":"misspelt","placeholder":"\{http.request.remote_ip\}"`, c.Output())
}

func TestNoValueSpendsTheBudgetOfAnAddress(t *testing.T) {
	c := start(t, directive(zone("api", "key {query.key}", "rule 1/hour"))+"respond hello")
	for _, value := range []string{bystander, "~ip:" + bystander + "+", "~~ip:" + bystander + "+"} {
		assert.Equal(t, 200, c.statusFrom(noisy, "/?key="+value), value)
	}
	assert.Equal(t, 200, c.statusFrom(bystander, "/"))
}

func TestUserIsTheKeyOnceAuthenticationHasRun(t *testing.T) {
	const hashOfSecret = "$2a$04$R7xTJPI614aPHKC2dFZDtuO/CSfx2B0tP.ZqhjCO0NUhviJTzosVu"
	c := start(t, "route {\nbasic_auth {\nann "+hashOfSecret+"\n}\n"+directive(zone("api", "key {http.auth.user.id}", "rule 1/hour"))+"respond hello\n}")
	const ann = "Basic YW5uOnNlY3JldA=="
	assert.Equal(t, 200, c.statusFrom(noisy, "/", "Authorization", ann))
	assert.Equal(t, 429, c.statusFrom(bystander, "/", "Authorization", ann))
	assert.Equal(t, map[string]int{"api": 0}, c.remaining("api", "ann"))
}

func TestKeyThatClientsShareIsNotBanned(t *testing.T) {
	c := start(t, directive(
		on("site", "key {host}-{header.X-Key}", "rule 1/hour", "ban 1d"),
		on("common", "key {host}{uri}{header.User-Agent}", "rule 1/hour", "ban 1d"),
		on("proxied", "key {client_ip}|{method}", "rule 1/hour", "ban 1d"),
	)+"respond hello")
	assert.Equal(t, []int{200, 429}, c.statuses(2, "/site"))
	assert.False(t, c.isBanned("site", "key=127.0.0.1-"))
	assert.Equal(t, []int{200, 429}, c.statuses(2, "/site", "X-Key", "k"))
	assert.True(t, c.isBanned("site", "key=127.0.0.1-k"))

	assert.Equal(t, []int{200, 429}, c.statuses(2, "/common"))
	assert.Equal(t, "3600", c.get("/common").header.Get("Retry-After"))
	assert.Equal(t, 1, strings.Count(c.Output(), "nobody is banned"))

	assert.Equal(t, []int{200, 429}, c.statuses(2, "/proxied", "X-Forwarded-For", "192.0.2.1"))
	assert.False(t, c.isBanned("proxied", "key=127.0.0.1%7CGET"))
	assert.Contains(t, c.Output(), "list it as a trusted proxy")
}

// The host is the proxy's address here, as it is behind nginx by default.
func TestClientOfATrustedProxyIsBanned(t *testing.T) {
	c := start(t, directive(zone("api", "key {host}-{client_ip}", "rule 1/hour", "ban 1d"))+"respond hello", trustsAll)
	assert.Equal(t, []int{200, 429}, c.statuses(2, "/", "X-Forwarded-For", "192.0.2.1"))
	assert.True(t, c.isBanned("api", "key=127.0.0.1-192.0.2.1"))
	assert.NotContains(t, c.Output(), "trusted proxy")
}

func TestSecondValueEarnsNoBudget(t *testing.T) {
	c := start(t, directive(
		on("header", byKey, "rule 1/hour"),
		on("query", "key {query.key}", "rule 1/hour"),
		on("cookie", "key {cookie.id}", "rule 1/hour"),
		on("trial", "key {query.key}", "rule 1/hour", "shadow"),
		on("connection", "key {remote}", "rule 1/hour"),
		on("hops", "key {header.X-Forwarded-For}", "rule 1/hour"),
	)+"respond hello")
	for _, step := range []struct {
		path   string
		header []string
		want   int
	}{
		{"/header", []string{"X-Key", "paid"}, 200},
		{"/header", []string{"X-Key", "paid", "X-Key", "padding"}, 429},
		{"/query?key=paid", nil, 200},
		{"/query?key=paid&key=paid", nil, 429},
		{"/query?key=paid&key=padding", nil, 400},
		{"/query?key=padding&x;key=paid", nil, 400},
		{"/query?key=paid&x=1;2", nil, 429},
		{"/connection", nil, 200},
		{"/connection", nil, 429},
		{"/query?key=&key=paid", nil, 400},
		{"/cookie", []string{"Cookie", "id=paid"}, 200},
		{"/cookie", []string{"Cookie", "ID=padding; id=paid"}, 429},
		{"/trial?key=paid&key=padding", nil, 200},
		{"/hops", []string{"X-Forwarded-For", "192.0.2.1", "X-Forwarded-For", "192.0.2.9"}, 200},
		{"/hops", []string{"X-Forwarded-For", "192.0.2.1"}, 200},
	} {
		assert.Equal(t, step.want, c.get(step.path, step.header...).status, step)
	}
}

func TestOneClientHasOneBudgetHoweverItIsSpelt(t *testing.T) {
	c := start(t, directive(
		on("joined", "key {client_ip}-{host}", "rule 2/hour"),
		on("events", "key {client_ip}", "events 2", "window 1h"),
		on("each", "key {client_ip}-{host}", "events 2", "window 1h", "ipv6_prefix 128"),
		on("path", "key {client_ip}{path}", "rule 1/hour"),
	)+"respond hello", trustsAll)
	for path, want := range map[string]int{"/joined": 2, "/events": 2, "/each": 50} {
		passed := 0
		for i := range 50 {
			host := []string{"example.com", "EXAMPLE.com", "example.com."}[i%3]
			if c.get(path, "X-Forwarded-For", fmt.Sprintf("2001:db8::%x", i+1), "Host", host).status == http.StatusOK {
				passed++
			}
		}
		assert.Equal(t, want, passed, path)
	}
	assert.Equal(t, map[string]int{"joined": 0}, c.remaining("joined", "2001:db8::/64-example.com"))
	assert.Equal(t, []int{200, 429, 429}, []int{c.get("/path").status, c.get("//path").status, c.get("/a/../path").status})
}

// These are the keys that the released version stored for such requests.
func TestOrdinaryKeysKeepTheirSpelling(t *testing.T) {
	for key, want := range map[string]string{
		"{client_ip}-{host}":             "127.0.0.1-example.com",
		"{remote_host}{path}":            "127.0.0.1/a/b/",
		"{client_ip}:{nonsense}":         "127.0.0.1:",
		"{header.X-Key}:{header.X-None}": "Abc:",
		"{query.q}/{cookie.ID}/{method}": "1/c/GET",
		`a\{b`:                           "a{b",
		"{env.WEIR_TEST_UNSET}":          "",
	} {
		c := start(t, directive(zone("api", "key "+key, "rule 5/hour"))+"respond hello")
		require.Equal(t, 200, c.get("/a/b/?q=1", "Host", "example.com:80", "X-Key", "Abc", "Cookie", "id=c").status, key)
		assert.Equal(t, map[string]int{"api": 4}, c.remaining("api", strings.ReplaceAll(want, "{", "%7B")), key)
	}
}

func TestTokenIsShownOnlyIfAskedFor(t *testing.T) {
	for setting, shown := range map[string]bool{"": false, "log_key": true} {
		c := start(t, directive(zone("api", byKey, "rule 1/hour"), setting)+"respond hello")
		require.Equal(t, []int{200, 429}, c.statuses(2, "/", "X-Key", "hunter2"))
		route := "http://" + c.admin + "/weir/zones/api"
		assert.Contains(t, fetch(t, http.MethodPost, route, "key=hunter2").body, `"remaining":0`)
		assert.Contains(t, fetch(t, http.MethodDelete, route, "key=hunter2").body, `"remaining":1`)
		assert.Equal(t, http.StatusBadRequest, fetch(t, http.MethodDelete, route, "key=hunter2%").status)
		assert.Equal(t, shown, strings.Contains(c.Output(), "hunter2"))
		assert.Equal(t, shown, strings.Contains(c.askAdmin(http.MethodGet, "/weir/zones").body, "hunter2"))
	}
}
