package gateways

import (
	"fmt"
	"maps"
	"net"
	"net/http"
	"os/exec"
	"path"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

// A scene is a test of a site of its own, which it opens.
type scene func(*testing.T, *site)

var everyGatewaysScenes = map[string]scene{
	"exactly the quota passes under load":    exactlyTheQuotaPassesUnderLoad,
	"clients are told of their own budgets":  clientsAreToldOfTheirOwnBudgets,
	"forged headers gain nothing":            forgedHeadersGainNothing,
	"odd spellings gain nothing":             oddSpellingsGainNothing,
	"only weir sees the token":               onlyWeirSeesTheToken,
	"nothing passes with the wrong token":    nothingPassesWithTheWrongToken,
	"nothing passes while weir is down":      nothingPassesWhileWeirIsDown,
	"each status reaches the client as such": eachStatusReachesTheClient,
}

// The scenes are one test, so that weir is built once.
func TestBehindAGateway(t *testing.T) {
	listener, err := net.Listen("tcp", alice+":0")
	if err != nil {
		program.Missing(t, "this test needs "+alice+" and "+bob+" as loopback addresses: "+err.Error())
	}
	require.NoError(t, listener.Close())
	weir := program.Build(t, "github.com/weir/weir/cmd/weir-server")

	for _, g := range []gateway{nginx, traefik, caddy} {
		scenes := maps.Clone(everyGatewaysScenes)
		if g.name == nginx.name {
			maps.Copy(scenes, nginxScenes)
		}
		for name, play := range scenes {
			t.Run(g.name+"/"+name, func(t *testing.T) {
				t.Parallel()
				play(t, newSite(t, weir, g))
			})
		}
	}
}

func exactlyTheQuotaPassesUnderLoad(t *testing.T, s *site) {
	const answers, quota = 2000, 300
	s.open(t)
	// The script ends the run. The duration is only a limit.
	out, err := exec.CommandContext(t.Context(), program.Find(t, "wrk"), "--threads", "1", "--connections", "32", "--duration", "30s",
		"--script", "testdata/load.lua", s.front.URL()+"/load", "--", strconv.Itoa(answers), strconv.Itoa(quota)).CombinedOutput()
	require.NoError(t, err, "%s", out)
	assert.Contains(t, string(out), fmt.Sprintf("passed %d, failed 0.", quota))
	assert.Equal(t, quota, len(s.app.take()), "requests that reached the application")
	assert.Equal(t, quota, s.used(t, "127.0.0.1", "/load"))
}

func clientsAreToldOfTheirOwnBudgets(t *testing.T, s *site) {
	s.open(t)
	for _, client := range []string{alice, bob} {
		for left := 1; left >= 0; left-- {
			r := s.get(t, client, "/pages/report") // which is under two limits
			require.Equal(t, http.StatusOK, r.status, client)
			assert.Empty(t, r.list("Retry-After")+r.list("Cache-Control"))
			if s.showsQuota {
				assert.Regexp(t, fmt.Sprintf(`^"reports";r=%d;t=\d+,"pages";r=%d;t=\d+$`, left, left+1), r.list("RateLimit"))
				assert.ElementsMatch(t, []string{`"reports";q=2;w=86400`, `"pages";q=3;w=86400`}, strings.Split(r.list("RateLimit-Policy"), ","))
			} else {
				assert.Empty(t, r.list("RateLimit"), "the manual says that there is none")
			}
		}
		r := s.get(t, client, "/pages/report")
		require.Equal(t, http.StatusTooManyRequests, r.status, client)
		assert.Regexp(t, `^86\d\d\d$`, r.list("Retry-After"))
		assert.Equal(t, "no-store", r.list("Cache-Control"))
		assert.Equal(t, `"reports";r=0;t=`+r.list("Retry-After"), r.list("RateLimit"))
		assert.Contains(t, r.list("RateLimit-Policy"), `"reports";q=2;w=86400`)
		assert.Len(t, s.app.take(), 2)
	}

	r := s.get(t, alice, "/free", `RateLimit: "forged";r=1`)
	assert.Equal(t, http.StatusOK, r.status)
	assert.Empty(t, append(r.header.Values("RateLimit"), r.header.Values("RateLimit-Policy")...), "where no limit applies")
}

func login(from string, headers ...string) request {
	return request{from: from, method: http.MethodPost, target: "/login", host: "shop.test", headers: append(headers, "Content-Length: 0")}
}

// spendLogins checks that a client has its whole budget, and uses it.
func spendLogins(t *testing.T, s *site, r request) {
	t.Helper()
	for _, want := range []int{http.StatusOK, http.StatusOK, http.StatusTooManyRequests} {
		require.Equal(t, want, s.send(t, r).status, r)
	}
	require.Len(t, s.app.take(), 2)
}

func forgedHeadersGainNothing(t *testing.T, s *site) {
	s.open(t)
	spendLogins(t, s, login(alice, "X-Forwarded-For: "+bob))
	for _, line := range []string{
		"X-Forwarded-For: " + bob, "X-Forwarded-For: 192.0.2.1, 127.0.0.1", "X-Real-Ip: " + bob, "Forwarded: for=" + bob,
		"X-Forwarded-Uri: /free", "X-Forwarded-Method: GET", "X-Forwarded-Host: other.test",
		"X-Tenant: acme", "x-tenant: acme", "X_Tenant: acme",
		"Weir-Token: wrong", "Weir-Gateway: other", "Weir-Status: 200", "Weir-Asked: 1",
		// A proxy drops the headers that Connection names.
		"Connection: X-Forwarded-For", "Connection: X-Forwarded-Uri", "Connection: X-Forwarded-Method", "Connection: X-Forwarded-Host",
		"Connection: Weir-Token",
	} {
		assert.Equal(t, http.StatusTooManyRequests, s.send(t, login(alice, line)).status, line)
		assert.Equal(t, http.StatusTooManyRequests, s.send(t, login(alice, line, line)).status, "%s, twice", line)
	}
	// This one can change how the client is refused.
	assert.Contains(t, []int{http.StatusTooManyRequests, http.StatusForbidden}, s.send(t, login(alice, "Weir-Gateway: nginx")).status)
	assert.Empty(t, s.app.take())
	spendLogins(t, s, login(bob))
}

func oddSpellingsGainNothing(t *testing.T, s *site) {
	s.open(t)
	spendLogins(t, s, login(alice))
	status := func(target, host string) int {
		r := login(alice)
		r.target, r.host = target, host
		return s.send(t, r).status
	}
	for _, target := range []string{
		"/login?a=1", "/login?", "/login?a=/../free", "/login?a=%zz", "/login?a#b", "/login/", "//login", "///login//", "/./login", "/free/../login",
		"/%6cogin", "/%6C%6F%67%69%6E", "/free/%2e%2e/login", "http://shop.test/login",
	} {
		assert.Equal(t, http.StatusTooManyRequests, status(target, "shop.test"), target)
	}
	for _, host := range []string{"SHOP.Test", "shop.test:80", "shop.test:1", "shop.test:", "shop.test.", "shop.test.:80"} {
		assert.Equal(t, http.StatusTooManyRequests, status("/login", host), host)
	}
	assert.Equal(t, http.StatusTooManyRequests, status("http://shop.test/login", "other.test"), "a host in the target counts")
	assert.Empty(t, s.app.take())

	// Gateways differ on these. Each may be refused, or passed on as another path.
	for _, target := range []string{"/login#a", "/login#", "/login#/../free", "/free#/../login", "/free/..%2flogin", "/%2flogin", "/../login", "/login%"} {
		code := status(target, "shop.test")
		for _, v := range s.app.take() {
			assert.NotEqual(t, "/login", path.Clean(v.path), "%s got %d", target, code)
			if s.name == nginx.name { // which leaves # unescaped, for the application to take as a fragment
				assert.False(t, strings.HasPrefix(v.path, "/login#"), "%s got %d", target, code)
			}
		}
	}

	assert.Equal(t, http.StatusOK, status("/logins", "shop.test"), "another path is free")
	assert.Equal(t, http.StatusOK, status("/login", "other.test"), "another host is free")
	assert.Equal(t, http.StatusOK, s.get(t, alice, "/login").status, "another method is free")
}

func onlyWeirSeesTheToken(t *testing.T, s *site) {
	s.open(t)
	for _, want := range []int{http.StatusOK, http.StatusOK, http.StatusTooManyRequests} {
		r := s.send(t, login(alice, "Authorization: Bearer of-the-client"))
		assert.Equal(t, want, r.status)
		assert.NotContains(t, fmt.Sprint(r), token)
	}
	visits := s.app.take()
	require.Len(t, visits, 2)
	assert.NotContains(t, fmt.Sprint(visits), token)
	assert.Equal(t, "Bearer of-the-client", visits[0].header.Get("Authorization"))
}

func nothingPassesWithTheWrongToken(t *testing.T, s *site) {
	s.token = "wrong"
	s.open(t)
	assert.Equal(t, s.wrongToken, s.get(t, alice, "/pages/a").status)
	assert.Empty(t, s.app.take())
	assert.Zero(t, s.used(t, alice, "/pages/a"))
}

func nothingPassesWhileWeirIsDown(t *testing.T, s *site) {
	s.open(t)
	s.weir.Stop()
	assert.Equal(t, s.whenDown, s.get(t, alice, "/free").status)
	assert.Empty(t, s.app.take())
}

func eachStatusReachesTheClient(t *testing.T, s *site) {
	s.open(t)
	unsuitable := s.get(t, alice, "/upload", "X-Size: large")
	assert.Equal(t, http.StatusBadRequest, unsuitable.status)
	assert.Equal(t, "no-store", unsuitable.list("Cache-Control"))

	hopeless := s.get(t, alice, "/upload", "X-Size: 11")
	assert.Equal(t, http.StatusTooManyRequests, hopeless.status)
	assert.Empty(t, hopeless.header.Values("Retry-After"))
	assert.Empty(t, s.app.take())

	private := s.get(t, alice, "/pages/private")
	assert.Equal(t, http.StatusForbidden, private.status)
	assert.Equal(t, "/pages/private", private.body, "the application's own")
}
