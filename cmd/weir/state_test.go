package main

import (
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/savefile"
	"github.com/weir/weir/policy"
)

func runWithState(path string, flags ...string) (status int, stdout, stderr string) {
	return runOnce(append([]string{"proxy", "--listen", "127.0.0.1:0", "--rule", "1/day token", "--state", path}, flags...)...)
}

func TestABadStateFileStopsTheProxyAndIsLeftAsItIs(t *testing.T) {
	path := filepath.Join(t.TempDir(), "state")
	status, _, stderr := runWithState(path)
	require.Zero(t, status, stderr)
	good, err := os.ReadFile(path)
	require.NoError(t, err)
	for want, content := range map[string]string{
		"cut short":      string(good[:50]),
		"after 0 bytes":  "",
		"damaged":        string(good[:len(good)-8]) + "12345678",
		"not a snapshot": "listen: 8080\n",
		"later version":  "weirsnap\x02\x00\x00\x00",
	} {
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		status, stdout, stderr := runWithState(path)
		assert.Equal(t, 1, status)
		assert.Empty(t, stdout)
		assert.Regexp(t, `--state ".*state" was left as it is; .*`+want, stderr)
		after, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, content, string(after))
	}
}

func TestAStateFileThatCannotBeWrittenStopsTheProxy(t *testing.T) {
	status, stdout, stderr := runWithState(filepath.Join(t.TempDir(), "missing", "state"))
	assert.Equal(t, 1, status)
	assert.Empty(t, stdout)
	assert.Contains(t, stderr, "a directory that the proxy can write to")
}

func TestAProxyThatCannotListenSavesNothing(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer taken.Close()
	path := filepath.Join(t.TempDir(), "state")
	status, _, _ := runWithState(path, "--listen", taken.Addr().String())
	assert.Equal(t, 1, status)
	assert.NoFileExists(t, path)
}

func TestStateFileIsPrivateAndKeepsItsLinkAndNeighbours(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows has no such modes")
	}
	path, link := filepath.Join(t.TempDir(), "state"), filepath.Join(t.TempDir(), "link")
	runWithState(path)
	require.NoError(t, os.Chmod(path, 0o644))
	require.NoError(t, os.Symlink(path, link))
	for _, suffix := range []string{".tmp-123", ".tmp-mine"} {
		require.NoError(t, os.WriteFile(path+suffix, nil, 0o600))
	}
	status, _, stderr := runWithState(link)
	require.Zero(t, status, stderr)
	info, err := os.Stat(path)
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o600), info.Mode())
	left, err := filepath.Glob(path + "*")
	require.NoError(t, err)
	assert.Equal(t, []string{path, path + ".lock", path + ".tmp-mine"}, left)
}

func TestStateIsSavedOnATimerThatOutlastsAFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := filepath.Join(t.TempDir(), "dir")
		require.NoError(t, os.Mkdir(dir, 0o700))
		path := filepath.Join(dir, "state")
		o, err := parseProxyFlags([]string{"--rule=1/day token", "--state", path, "--state-interval=1m"})
		require.NoError(t, err)
		stderr, logged := captureLog(t)
		p := &proxy{proxyOptions: o, logger: log.New(stderr, "", 0)}
		require.NoError(t, p.open(o.flagConfig()))
		_, err = p.policy.Acquire(t.Context(), policy.Attributes{"ip": "192.0.2.1"})
		assert.NoError(t, err)

		assert.NoError(t, os.RemoveAll(dir))
		time.Sleep(90 * time.Second)
		assert.NoError(t, os.Mkdir(dir, 0o700))
		time.Sleep(time.Minute)
		if saved, err := (&savefile.File{Path: path}).Read(weir.Config{Rules: o.rules, SweepInterval: -1}); assert.NoError(t, err) {
			assert.False(t, saved.Allow("192.0.2.1"))
		}
		assert.NoError(t, os.RemoveAll(dir))
		assert.ErrorContains(t, p.policy.Close(), "cannot save")
		assert.Equal(t, 1, strings.Count(logged(), "cannot save"))
	})
}

func TestWhatIsSavedByDefault(t *testing.T) {
	const inFlight = "--rule 1/2d,concurrent --upstream http://127.0.0.1:3000"
	for flags, want := range map[string]int{
		"--rule 5/month": 1, "--rule 1/s --rule 9/24h,log": 1, "--rule 5/day --shadow --state-interval 1s": 1,
		"--rule 1/s --ban 24h": 1, inFlight + " --ban 24h": 1, inFlight + " --rule 5/day --ban 1m": 2,
		"--rule 5/23h --ban 23h": 0, "--rule 5/month --state none": 0, inFlight: 0,
	} {
		dir := t.TempDir()
		t.Setenv("STATE_DIRECTORY", dir)
		status, _, stderr := runOnce(strings.Fields("proxy --listen 127.0.0.1:0 " + flags)...)
		require.Zero(t, status, stderr)
		assert.Equal(t, want, strings.Count(stderr, "saving the counts in "+dir), flags)
		files, err := os.ReadDir(dir)
		require.NoError(t, err)
		assert.Len(t, files, 2*want, "%s: each has a lock file", flags)
	}
}

// A name that changed between releases would renew every quota.
func TestDefaultStateIsNamedForTheAddress(t *testing.T) {
	name := func(flags string) string {
		o, err := parseProxyFlags(strings.Fields("--rule 5/month " + flags))
		require.NoError(t, err)
		return o.state.path
	}
	assert.Equal(t, "proxy-127.0.0.1_8080.state", name("--key path --upstream http://127.0.0.1:3000"))
	assert.Equal(t, "proxy-%5B__1%5D_80.state", name("--listen [::1]:80"))
	const anyPort = "--listen 127.0.0.1:0 "
	assert.Equal(t, "proxy-127.0.0.1_0-8a9024e0fa78.state", name(anyPort+"--rule 9/s"))
	for _, other := range []string{"--key path", "--ipv6-prefix 48", "--upstream http://127.0.0.1:3000"} {
		assert.NotEqual(t, name(anyPort), name(anyPort+other))
	}
}

func TestABanUnderAConcurrencyRuleSurvivesARestart(t *testing.T) {
	for _, rates := range [][]string{nil, {"--rule=99/s"}} {
		flags := append(rates, "--rule=1/10m concurrent", "--ban=1h", "--upstream", startStreamer(t), "--state", filepath.Join(t.TempDir(), "state"))
		t.Run("before", func(t *testing.T) { // its end waits for the proxy's last save
			base, _ := startProxy(t, flags...)
			readUntil(t, send(t, base, getStream), "200 OK")
			readUntil(t, send(t, base, getRoot), "Retry-After: 3600")
		})
		base, _ := startProxy(t, flags...)
		status, _, _ := fetchWith(t, base, nil)
		assert.Equal(t, http.StatusTooManyRequests, status, rates)
	}
}

func TestAQuotaSurvivesARestartThatRaisesItAndAddsARule(t *testing.T) {
	state := "--state=" + filepath.Join(t.TempDir(), "state")
	passes := func(name string, flags ...string) (passed int) {
		t.Run(name, func(t *testing.T) { // its end waits for the proxy's last save
			base, _ := startProxy(t, flags...)
			for range 6 {
				if status, _ := fetch(t, base); status == http.StatusOK {
					passed++
				}
			}
		})
		return passed
	}
	require.Equal(t, 3, passes("before", state, "--rule=3/month"))
	assert.Equal(t, 2, passes("after", state, "--rule=1000/s", "--rule=5/month"))
}
