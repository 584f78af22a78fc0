//go:build unix

package proxy

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

// A policyProxy is a proxy with a policy file and a home directory of its own.
type policyProxy struct {
	*program.Server
	file    string
	command func(addr string) *exec.Cmd
}

func startPolicy(t *testing.T, home, text string, flags ...string) *policyProxy {
	t.Helper()
	binary, p := buildWeir(t), &policyProxy{file: filepath.Join(t.TempDir(), "policy.json")}
	require.NoError(t, os.WriteFile(p.file, []byte(text), 0o600))
	p.command = func(addr string) *exec.Cmd {
		return binary.command([]string{"HOME=" + home}, addr, append(flags, "--policy", p.file)...)
	}
	p.Server = program.Serve(t, func(addr, _ string) *exec.Cmd { return p.command(addr) })
	p.AwaitOutput(t, "listening on")
	return p
}

// reload replaces the file, sends SIGHUP and returns the line that the proxy logs.
func (p *policyProxy) reload(t *testing.T, text string) string {
	t.Helper()
	require.NoError(t, os.WriteFile(p.file, []byte(text), 0o600))
	before := len(p.Output())
	require.NoError(t, p.Process.Signal(syscall.SIGHUP))
	require.Eventually(t, func() bool { return strings.Contains(p.Output()[before:], "reload") }, time.Minute, time.Millisecond)
	return p.Output()[before:]
}

func (p *policyProxy) restart(t *testing.T) {
	t.Helper()
	p.Terminate(t)
	p.Server = p.Restart(t, func() *exec.Cmd { return p.command(p.Addr) })
}

// admits sends n requests of a tenant, and returns how many were allowed.
func (p *policyProxy) admits(t *testing.T, n int, from, tenant, plan string) (allowed int) {
	t.Helper()
	for range n {
		if get(t, from, p.URL(), http.Header{"X-Tenant": {tenant}, "X-Plan": {plan}}).status == http.StatusOK {
			allowed++
		}
	}
	return allowed
}

func plansPolicy(t *testing.T) string {
	t.Helper()
	text, err := os.ReadFile("testdata/policy.json")
	require.NoError(t, err)
	return string(text)
}

func TestPlansAndOverridesComeOnlyFromATrustedProxyAndOutlastARestart(t *testing.T) {
	p := startPolicy(t, t.TempDir(), plansPolicy(t))
	assert.Equal(t, 5, p.admits(t, 9, trusted, "small", ""))
	assert.Equal(t, 8, p.admits(t, 9, trusted, "acme", ""))
	assert.Equal(t, 3, p.admits(t, 9, forger, "big", "pro"))
	assert.Equal(t, 9, p.admits(t, 9, trusted, "big", "pro"))

	p.restart(t)
	assert.Equal(t, 11, p.admits(t, 20, trusted, "big", "pro"))
	assert.Zero(t, p.admits(t, 1, trusted, "acme", "")+p.admits(t, 1, forger, "other", ""))
}

func TestAShareLeavesRoomForAQuietTenant(t *testing.T) {
	p := startPolicy(t, t.TempDir(), `{"trusted_proxies": ["127.0.0.1"], "attribute_headers": {"tenant": "X-Tenant"},
		"limits": [{"name": "ceiling", "share": ["tenant"], "rules": ["40/day token"]}]}`)
	greedy := p.admits(t, 60, trusted, "greedy", "")
	assert.Positive(t, greedy)
	quiet := p.admits(t, 60, trusted, "quiet", "")
	assert.Positive(t, quiet)
	assert.LessOrEqual(t, greedy+quiet, 40)
}

func TestReloadsUnderTrafficLoseNoUsageAndNoRequest(t *testing.T) {
	const quota = 1_000_000
	policy := func(rules string) string {
		return fmt.Sprintf(`{"limits": [{"name": "all", "key": ["ip"], "rules": [%s]}]}`, rules)
	}
	p := startPolicy(t, t.TempDir(), policy(`"1000000/1800d token"`), "--header-style=legacy")
	var sent atomic.Int64
	var stop atomic.Bool
	var clients sync.WaitGroup
	defer clients.Wait()
	defer stop.Store(true)
	for range 3 {
		clients.Go(func() {
			for !stop.Load() && assert.Equal(t, http.StatusOK, get(t, trusted, p.URL(), nil).status) {
				sent.Add(1)
			}
		})
	}
	for i := range 20 {
		before := sent.Load()
		rules := []string{`"2000000/s", "2000000/1800d token"`, `"1000000/1800d token"`}[i%2]
		require.Contains(t, p.reload(t, policy(rules)), "reloaded "+p.file)
		require.Eventually(t, func() bool { return sent.Load() > before }, time.Minute, time.Millisecond)
	}
	stop.Store(true)
	clients.Wait()
	assert.Equal(t, fmt.Sprint(quota-sent.Load()-1), get(t, trusted, p.URL(), nil).header.Get("X-RateLimit-Remaining"))
}

func TestABadReloadChangesNothing(t *testing.T) {
	good := plansPolicy(t)
	p := startPolicy(t, t.TempDir(), good, "--exempt=ip:192.0.2.1")
	require.Equal(t, 5, p.admits(t, 6, trusted, "small", ""))
	raised := strings.NewReplacer("5/month", "7/month", "127.0.0.1", forger).Replace(good)
	for want, text := range map[string]string{
		"line 1":                     "{\n",
		`limit "tenants": plans.pro`: strings.Replace(raised, "20/month", "20/fortnight", 1),
		`the attribute "tenent"`:     strings.Replace(raised, `["tenant"]`, `["tenent"]`, 1),
		"store: it has changed":      strings.Replace(raised, "{", fmt.Sprintf(`{"store": {"dir": %q},`, t.TempDir()), 1),
	} {
		logged := p.reload(t, text)
		assert.Contains(t, logged, "nothing has changed: "+p.file)
		assert.Contains(t, logged, want)
		assert.Zero(t, p.admits(t, 1, trusted, "small", ""))
		exempt := http.Header{"X-Tenant": {"small"}, "X-Forwarded-For": {"192.0.2.1"}}
		assert.Equal(t, http.StatusOK, get(t, trusted, p.URL(), exempt).status)
	}
	p.reload(t, raised)
	assert.Equal(t, 2, p.admits(t, 6, forger, "small", ""))
}

func TestExemptionsAndForwardingFollowAReloadOfTheTrustedProxies(t *testing.T) {
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = fmt.Fprint(w, r.Header["X-Forwarded-For"], r.Header["X-Tenant"])
	}))
	t.Cleanup(upstream.Close)
	p := startPolicy(t, t.TempDir(), plansPolicy(t), "--upstream", upstream.URL, "--exempt=ip:192.0.2.1")
	trustsOnly := func(proxy, other string) {
		sent := http.Header{"X-Forwarded-For": {"192.0.2.1"}, "X-Tenant": {"acme"}}
		believed, doubted := get(t, proxy, p.URL(), sent), get(t, other, p.URL(), sent)
		assert.Equal(t, "[192.0.2.1] [acme]", believed.body)
		assert.Empty(t, believed.header.Get("RateLimit"), "it is exempt")
		assert.Equal(t, "["+other+"] []", doubted.body)
		assert.Contains(t, doubted.header.Get("RateLimit"), "anonymous")
	}
	trustsOnly(trusted, forger)
	p.reload(t, strings.Replace(plansPolicy(t), trusted, forger, 1))
	trustsOnly(forger, trusted)
}

const (
	withoutQuota = `{"limits": [{"name": "all", "key": ["ip"], "rules": ["1000/s"]}]}`
	withQuota    = `{"limits": [{"name": "all", "key": ["ip"], "rules": ["1000/s", "5/month"]}]}`
)

func TestAQuotaThatAReloadAddsIsSaved(t *testing.T) {
	for _, text := range []string{withQuota, strings.Replace(withQuota, "all", "new", 1)} {
		p := startPolicy(t, t.TempDir(), withoutQuota)
		require.Contains(t, p.reload(t, text), "reloaded")
		require.Equal(t, 3, passed(t, p.Server, 3))
		p.restart(t)
		assert.Equal(t, 2, passed(t, p.Server, 5))
	}
}

func TestAQuotaInAPolicyNeedsSomewhereToBeSavedOrStateNone(t *testing.T) {
	const noHome = ""
	p := startPolicy(t, noHome, withoutQuota)
	assert.Contains(t, p.Output(), "in memory alone")
	assert.Regexp(t, `nothing has changed.*limit "all".*store.dir.*--state none`, p.reload(t, withQuota))
	assert.Equal(t, 6, passed(t, p.Server, 6))
	assert.Regexp(t, "store.dir.*--state none", refusal(t, p.command("127.0.0.1:0")))

	p = startPolicy(t, noHome, withoutQuota, "--state=none")
	p.reload(t, withQuota)
	assert.Equal(t, 5, passed(t, p.Server, 6))
}

func TestAReloadChangesTheDebugPageAndWhatIsLogged(t *testing.T) {
	debug := program.FreeAddr(t)
	p := startPolicy(t, t.TempDir(), withQuota, "--debug-listen", debug)
	require.Equal(t, 5, passed(t, p.Server, 6))
	assert.NotContains(t, p.Output(), "denial")

	p.reload(t, strings.Replace(withQuota, `[{`, `[{"name": "added", "rules": ["9/s"]}, {"shadow": true, `, 1))
	assert.Equal(t, 1, passed(t, p.Server, 1))
	assert.Regexp(t, "denial.* limiter=all .*shadow=true", p.Output())
	assert.Contains(t, get(t, trusted, "http://"+debug+"?format=json", nil).body, `"added"`)
}
