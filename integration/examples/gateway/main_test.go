package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
	"github.com/weir/weir/weirtest"
)

const testCustomers = `{
	"plans": {"free": {"requests": "3/min", "tokens": "600/min", "quota": "1000/month"}},
	"customers": {
		"ann": {"secret": "s", "plan": "free"},
		"bob": {"secret": "s", "plan": "free", "requests": "60/min", "quota": "130/month"},
		"eve": {"secret": "s", "plan": "free", "requests": "1/week token"}
	}
}`

func writeConfig(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "customers.json")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// A site is the two addresses of a gateway.
type site struct {
	*testing.T
	api, admin string
}

func start(t *testing.T, dir string, clock *weirtest.Clock) (site, *gateway) {
	c, err := readConfig(writeConfig(t, testCustomers))
	require.NoError(t, err)
	g, err := newGateway(c, dir, clock)
	require.NoError(t, err)
	api, admin := httptest.NewServer(g.api()), httptest.NewServer(g.admin())
	t.Cleanup(api.Close)
	t.Cleanup(admin.Close)
	return site{t, api.URL, admin.URL}, g
}

type reply struct {
	status int
	header http.Header
	body   string
}

func (s site) call(method, url, name, secret, body string) reply {
	req, err := http.NewRequestWithContext(s.Context(), method, url, strings.NewReader(body))
	require.NoError(s, err)
	req.SetBasicAuth(name, secret)
	req.Close = true
	res, err := http.DefaultClient.Do(req)
	require.NoError(s, err)
	defer res.Body.Close()
	text, err := io.ReadAll(res.Body)
	require.NoError(s, err)
	return reply{res.StatusCode, res.Header, string(text)}
}

// ask sends a prompt of so many words, which is estimated at half as many tokens.
func (s site) ask(name string, words, most int) reply {
	body := fmt.Sprintf(`{"prompt": %q, "max_tokens": %d}`, strings.Repeat("a ", words), most)
	return s.call(http.MethodPost, s.api+"/v1/complete", name, "s", body)
}

func (s site) usage(method, name string) (byRule map[string]usage) {
	require.NoError(s, json.Unmarshal([]byte(s.call(method, s.admin+"/usage/"+name, "", "", "").body), &byRule))
	return byRule
}

func lastDayOfJanuary() *weirtest.Clock {
	return weirtest.NewClock(time.Date(2030, time.January, 31, 0, 0, 0, 0, time.UTC))
}

func TestEachCustomerHasItsOwnLimits(t *testing.T) {
	s, _ := start(t, t.TempDir(), lastDayOfJanuary())
	for range 3 {
		require.Equal(t, "a a\n", s.ask("ann", 2, 100).body)
	}
	denied := s.ask("ann", 2, 100)
	assert.Equal(t, http.StatusTooManyRequests, denied.status)
	assert.Equal(t, "20", denied.header.Get("Retry-After"))
	assert.Equal(t, `"requests";q=3;w=60`, denied.header.Get("RateLimit-Policy"))
	assert.Equal(t, map[string]usage{"requests": {3, 3, 0}, "tokens": {600, 12, 0}, "quota": {1000, 12, 0}},
		s.usage(http.MethodGet, "ann"), "the estimates were settled, and the denial cost nothing")
	assert.Equal(t, `"requests";q=60;w=60`, s.ask("bob", 2, 2).header.Get("RateLimit-Policy"))
}

func TestTokensAMinute(t *testing.T) {
	clock := lastDayOfJanuary()
	s, _ := start(t, t.TempDir(), clock)
	require.Equal(t, http.StatusOK, s.ask("ann", 200, 200).status)
	denied := s.ask("ann", 200, 200)
	assert.Equal(t, `"tokens";r=200;t=10`, denied.header.Get("RateLimit"))
	assert.Equal(t, `"tokens";q=600;w=60, "quota";q=1000;w=2678400`, denied.header.Get("RateLimit-Policy"))
	clock.Advance(10 * time.Second)
	assert.Equal(t, http.StatusOK, s.ask("ann", 200, 200).status)
}

func TestDebtOutlivesARestartUntilTheMonthEnds(t *testing.T) {
	dir, clock := t.TempDir(), lastDayOfJanuary()
	s, g := start(t, dir, clock)
	require.Equal(t, http.StatusOK, s.ask("bob", 80, 80).status, "estimated at 120, and 160 used")
	require.NoError(t, g.save(dir))

	clock.Advance(time.Second)
	s, _ = start(t, dir, clock)
	assert.Equal(t, map[string]usage{"requests": {60, 0, 0}, "tokens": {600, 150, 0}, "quota": {130, 160, 30}}, s.usage(http.MethodGet, "bob"))
	assert.Equal(t, `"quota";r=0;t=86399`, s.ask("bob", 1, 1).header.Get("RateLimit"))
	clock.Advance(86399 * time.Second)
	assert.Equal(t, http.StatusOK, s.ask("bob", 1, 1).status)
}

func TestReset(t *testing.T) {
	s, _ := start(t, t.TempDir(), lastDayOfJanuary())
	s.ask("ann", 1, 1)
	s.ask("bob", 80, 80)
	require.Equal(t, http.StatusTooManyRequests, s.ask("bob", 1, 1).status)
	assert.Equal(t, map[string]usage{"requests": {Limit: 60}, "tokens": {Limit: 600}, "quota": {Limit: 130}}, s.usage(http.MethodDelete, "bob"))
	assert.Equal(t, http.StatusOK, s.ask("bob", 1, 1).status)
	assert.EqualValues(t, 2, s.usage(http.MethodGet, "ann")["quota"].Used)
}

func TestBadRequestsCostNothing(t *testing.T) {
	s, _ := start(t, t.TempDir(), lastDayOfJanuary())
	assert.Equal(t, http.StatusUnauthorized, s.ask("nobody", 1, 1).status)
	assert.Equal(t, http.StatusUnauthorized, s.call(http.MethodPost, s.api+"/v1/complete", "ann", "wrong", `{"max_tokens": 1}`).status)
	assert.Equal(t, http.StatusBadRequest, s.ask("ann", 1, -1).status)
	assert.Equal(t, http.StatusBadRequest, s.ask("ann", 1, maxTokens+1).status)
	assert.Contains(t, s.ask("ann", 1, 601).body, "can never fit")
	assert.Equal(t, http.StatusNotFound, s.call(http.MethodGet, s.admin+"/usage/nobody", "", "", "").status)
	assert.Zero(t, s.usage(http.MethodGet, "ann")["requests"].Used)
}

func TestBadFilesStopTheGateway(t *testing.T) {
	open := func(path, dir string) error {
		c, err := readConfig(path)
		if err == nil {
			_, err = newGateway(c, dir, nil)
		}
		return err
	}
	dir := t.TempDir()
	require.NoError(t, open("customers.json", dir))
	for want, change := range map[string][2]string{
		`unknown plan "gold"`:    {`"plan": "free"`, `"plan": "gold"`},
		`"ann" has no secret`:    {`"secret": "s"`, `"secret": ""`},
		`unknown field "quotas"`: {`"quota"`, `"quotas"`},
		`customer "bob": weir: rule 2 ("130/day calendar") pairs with none`: {"130/month", "130/day"},
	} {
		assert.ErrorContains(t, open(writeConfig(t, strings.Replace(testCustomers, change[0], change[1], 1)), dir), want)
	}
	damaged := filepath.Join(dir, "tokens")
	require.NoError(t, os.WriteFile(damaged, []byte("not a snapshot"), 0o600))
	assert.ErrorContains(t, open("customers.json", dir), damaged)
}

func TestSIGTERMSavesUsage(t *testing.T) {
	binary := program.Build(t, "github.com/weir/weir/integration/examples/gateway")
	path, state := writeConfig(t, testCustomers), filepath.Join(t.TempDir(), "state")
	command := func(addr, _ string) *exec.Cmd {
		return exec.Command(binary, "-customers", path, "-state", state, "-listen", addr, "-admin", "127.0.0.1:0")
	}
	first := program.Serve(t, command)
	require.Equal(t, http.StatusOK, site{T: t, api: first.URL()}.ask("eve", 1, 1).status)
	// Its address is the first one's, so that it would end even without the lock.
	out, err := command(first.Addr, "").CombinedOutput()
	require.Error(t, err)
	assert.Contains(t, string(out), "cannot lock")
	first.Terminate(t)
	first.AwaitOutput(t, "usage saved")

	second := site{T: t, api: program.Serve(t, command).URL()}
	assert.Equal(t, http.StatusTooManyRequests, second.ask("eve", 1, 1).status)
	assert.Equal(t, http.StatusOK, second.ask("ann", 1, 1).status)
}
