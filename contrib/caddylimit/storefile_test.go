//go:build unix

package caddylimit_test

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

func fiveAMonth(zones ...string) string {
	var all []string
	for _, name := range zones {
		all = append(all, zone(name, "rule 5/month"))
	}
	return directive(all...) + "respond hello"
}

// snapshotIn returns the path of a zone's file in a data directory or a storage.
func snapshotIn(dir, zone string) string { return filepath.Join(dir, "weir", zone+".snapshot") }

func (c *instance) dataDir() string { return filepath.Join(c.home, "caddy") }

// startFailing starts a Caddy that must exit instead of serving. Wait returns its output.
func startFailing(t *testing.T, cmd *exec.Cmd) (wait func() string) {
	t.Helper()
	var out strings.Builder
	cmd.Stdout, cmd.Stderr = &out, &out
	require.NoError(t, cmd.Start())
	giveUp := time.AfterFunc(20*time.Second, func() { _ = cmd.Process.Kill() })
	return func() string {
		t.Helper()
		defer giveUp.Stop()
		require.EqualError(t, cmd.Wait(), "exit status 1", &out)
		return out.String()
	}
}

// run returns a command that serves site on a port of its own.
func (c *instance) run(site string) *exec.Cmd {
	return c.command("run", "Caddyfile", c.caddyfile(program.FreeAddr(c.t), site))
}

// passUnder runs Caddy with site, changed by adapt if that is not nil, for n requests. It
// returns how many passed, and the log.
func (c *instance) passUnder(adapt func(*exec.Cmd) *exec.Cmd, site string, n int) (passed int, log string) {
	c.t.Helper()
	c.Server = program.Serve(c.t, func(addr, _ string) *exec.Cmd {
		cmd := c.command("run", "Caddyfile", c.caddyfile(addr, site))
		if adapt != nil {
			return adapt(cmd)
		}
		return cmd
	})
	c.AwaitOutput(c.t, "serving initial configuration")
	for _, status := range c.statuses(n, "/") {
		if status == http.StatusOK {
			passed++
		}
	}
	c.Terminate(c.t)
	return passed, c.Output()
}

// unprivileged makes a command heed the modes of files. Root does once it has no capabilities.
func unprivileged(t *testing.T) func(*exec.Cmd) *exec.Cmd {
	if os.Getuid() != 0 {
		return func(cmd *exec.Cmd) *exec.Cmd { return cmd }
	}
	setpriv := program.Find(t, "setpriv")
	return func(cmd *exec.Cmd) *exec.Cmd {
		cmd.Path, cmd.Args = setpriv, append([]string{setpriv, "--bounding-set=-all", "--inh-caps=-all"}, cmd.Args...)
		return cmd
	}
}

func setMode(t *testing.T, dir string, mode os.FileMode) {
	t.Helper()
	require.NoError(t, os.MkdirAll(dir, 0o700))
	require.NoError(t, os.Chmod(dir, mode))
	t.Cleanup(func() { _ = os.Chmod(dir, 0o700) })
}

func TestStorageIsUsedWhenTheDataDirectoryIsNot(t *testing.T) {
	for name, spoil := range map[string]func(*testing.T, string){
		"a file":    func(t *testing.T, dir string) { require.NoError(t, os.WriteFile(dir, nil, 0o600)) },
		"forbidden": func(t *testing.T, dir string) { setMode(t, dir, 0) },
		"read-only": func(t *testing.T, dir string) { setMode(t, dir, 0o500) },
	} {
		t.Run(name, func(t *testing.T) {
			storage := t.TempDir()
			c := newInstance(t, "storage file_system "+storage)
			spoil(t, c.dataDir())
			passed, _ := c.passUnder(unprivileged(t), fiveAMonth("api"), 2)
			require.Equal(t, 2, passed)
			assert.FileExists(t, snapshotIn(storage, "api"))

			require.NoError(t, os.Remove(c.dataDir()))
			passed, _ = c.passUnder(nil, fiveAMonth("api"), 2)
			require.Equal(t, 2, passed)

			require.NoError(t, os.RemoveAll(c.dataDir()))
			spoil(t, c.dataDir())
			passed, _ = c.passUnder(unprivileged(t), fiveAMonth("api"), 5)
			assert.Equal(t, 1, passed, "the counts stayed in the storage while the data directory was usable")
		})
	}
}

func TestTheNewestSnapshotIsRead(t *testing.T) {
	storage := t.TempDir()
	c := newInstance(t, "storage file_system "+storage)
	c.passUnder(nil, fiveAMonth("api"), 1)
	passed, _ := c.passUnder(nil, fiveAMonth("api"), 5)
	require.Equal(t, 4, passed)
	require.NoDirExists(t, filepath.Join(storage, "weir"), "other instances may share the storage")

	setMode(t, c.dataDir(), 0)
	_, log := c.passUnder(unprivileged(t), fiveAMonth("api"), 2)
	assert.Contains(t, log, "cannot enter "+c.dataDir()+": permission denied")
	setMode(t, c.dataDir(), 0o700)
	passed, log = c.passUnder(nil, fiveAMonth("api"), 5)
	assert.Equal(t, 3, passed)
	assert.Contains(t, log, `"older":"`+snapshotIn(c.dataDir(), "api"))
}

func TestNowhereToSaveIsBlamedOnTheDirectories(t *testing.T) {
	file, readOnly := filepath.Join(t.TempDir(), "file"), t.TempDir()
	require.NoError(t, os.WriteFile(file, nil, 0o600))
	setMode(t, readOnly, 0o500)
	for option, want := range map[string]string{
		"":                                     "storage file_system",
		"storage file_system " + file + "/sub": "cannot enter " + file + ": not a directory",
		"storage file_system " + readOnly:      readOnly + "/weir: permission denied",
	} {
		c := newInstance(t, option)
		setMode(t, c.dataDir(), 0)
		out := startFailing(t, unprivileged(t)(c.run(fiveAMonth("api"))))()
		failure := out[strings.LastIndex(out, "nowhere to save")+1:]
		assert.Contains(t, failure, "cannot enter "+c.dataDir()+": permission denied")
		assert.Contains(t, failure, want)
		assert.NotContains(t, failure, "api.snapshot")
	}
}

func TestAReadOnlyDataDirectoryIsReadAndItsSavesAreLogged(t *testing.T) {
	c := newInstance(t)
	c.passUnder(nil, fiveAMonth("api"), 3)
	require.NoError(t, os.RemoveAll(snapshotIn(c.dataDir(), "api")+".lock"))
	setMode(t, filepath.Join(c.dataDir(), "weir"), 0o500)
	passed, log := c.passUnder(unprivileged(t), fiveAMonth("api"), 5)
	assert.Equal(t, 2, passed)
	assert.Contains(t, log, "cannot save the counts")
}

func TestASecondCaddyOnAZonesFileIsRefused(t *testing.T) {
	first := start(t, fiveAMonth("shared"))
	first.statuses(3, "/")
	second := newInstance(t)
	second.home = first.home
	assert.Regexp(t, `another process is using \S*/shared.snapshot`, startFailing(t, second.run(fiveAMonth("own", "shared")))())
	assert.NoFileExists(t, snapshotIn(first.dataDir(), "own"), "a start that fails saves nothing")
	out, err := second.command("validate", "Caddyfile", second.caddyfile(first.Addr, fiveAMonth("shared", "unused"))).CombinedOutput()
	require.NoError(t, err, "%s", out)
	assert.NoFileExists(t, snapshotIn(first.dataDir(), "unused")+".lock")

	// A reload that fails gives up the locks that it took.
	second.Server = program.Serve(t, func(addr, _ string) *exec.Cmd {
		return second.command("run", "Caddyfile", second.caddyfile(addr, "respond hello"))
	})
	second.AwaitOutput(t, "serving initial configuration")
	require.ErrorContains(t, second.reload(fiveAMonth("own", "shared")), "another process is using")
	require.NoError(t, first.reload(fiveAMonth("own", "shared")))
	first.Terminate(t)
	require.NoError(t, second.reload(fiveAMonth("shared")))
	assert.Equal(t, []int{200, 200, 429}, second.statuses(3, "/"))
}

// Zones are read in order of name, so a pipe in the place of the second one's file holds
// Caddy between reading the first and locking it.
func TestASnapshotThatIsSavedWhileCaddyLoadsIsNotOverwritten(t *testing.T) {
	old := start(t, fiveAMonth("a"))
	old.statuses(3, "/")
	late := newInstance(t)
	late.home = old.home
	require.NoError(t, os.MkdirAll(filepath.Join(old.dataDir(), "weir"), 0o700))
	require.NoError(t, syscall.Mkfifo(snapshotIn(old.dataDir(), "b"), 0o600))
	wait := startFailing(t, late.run(fiveAMonth("a", "b")))
	pipe, err := os.OpenFile(snapshotIn(old.dataDir(), "b"), os.O_WRONLY, 0)
	require.NoError(t, err)

	old.Terminate(t)
	saved, err := os.ReadFile(snapshotIn(old.dataDir(), "a"))
	require.NoError(t, err)
	_, err = pipe.Write(saved)
	require.NoError(t, err)
	require.NoError(t, pipe.Close())
	assert.Contains(t, wait(), "a.snapshot since this one read it")
	passed, _ := late.passUnder(nil, fiveAMonth("a"), 5)
	assert.Equal(t, 2, passed)
}

func TestAZonesFileThatIsALinkStaysOne(t *testing.T) {
	c, target := newInstance(t), filepath.Join(t.TempDir(), "target")
	link := snapshotIn(c.dataDir(), "api")
	require.NoError(t, os.MkdirAll(filepath.Dir(link), 0o700))
	require.NoError(t, os.Symlink(target, link))
	for _, want := range []int{3, 2} {
		passed, _ := c.passUnder(nil, fiveAMonth("api"), 3)
		assert.Equal(t, want, passed)
		_, err := os.Readlink(link)
		require.NoError(t, err)
		assert.FileExists(t, target)
	}
}

func TestABanUnderAConcurrencyRuleSurvivesARestart(t *testing.T) {
	site := directive(zone("api", "key {client_ip}", "rule 1/1h concurrent", "ban 30d")) + proxyTo(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/stream" {
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
		}
	})
	c := start(t, site)
	stream, err := client.Get(c.URL() + "/stream")
	require.NoError(t, err)
	assert.Equal(t, http.StatusTooManyRequests, c.get("/").status)
	require.NoError(t, stream.Body.Close())
	c.Terminate(t)
	c.restart(site)
	assert.Equal(t, http.StatusTooManyRequests, c.get("/").status)
}
