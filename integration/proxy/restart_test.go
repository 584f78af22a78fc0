//go:build unix

package proxy

import (
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

// passed sends n requests, and returns how many were allowed.
func passed(t *testing.T, server *program.Server, n int) (allowed int) {
	t.Helper()
	for range n {
		if get(t, "127.0.0.1", server.URL(), nil).status == http.StatusOK {
			allowed++
		}
	}
	return allowed
}

// refusal runs a proxy that must exit with status 1 instead of serving, and returns its output.
func refusal(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	var out strings.Builder
	cmd.Stdout, cmd.Stderr = &out, &out
	require.NoError(t, cmd.Start())
	defer time.AfterFunc(20*time.Second, func() { _ = cmd.Process.Kill() }).Stop()
	require.EqualError(t, cmd.Wait(), "exit status 1", &out)
	return out.String()
}

func TestAQuotaIsSavedByDefault(t *testing.T) {
	binary := buildWeir(t)
	inHome := "home/.local/state/weir"
	if runtime.GOOS == "darwin" {
		inHome = "home/Library/Application Support/weir"
	}
	for want, variables := range map[string]string{
		inHome:     "HOME=ROOT/home XDG_STATE_HOME=relative",
		"xdg/weir": "HOME=ROOT/home XDG_STATE_HOME=ROOT/xdg",
		"unit":     "HOME=ROOT/home XDG_STATE_HOME=ROOT/xdg STATE_DIRECTORY=ROOT/unit:ROOT/other",
	} {
		root := t.TempDir()
		env := strings.Fields(strings.ReplaceAll(variables, "ROOT", root))
		server := program.Serve(t, func(addr, _ string) *exec.Cmd { return binary.command(env, addr, "--rule", "5/month") })
		require.Equal(t, 3, passed(t, server, 3))
		server.Terminate(t)
		server = server.Restart(t, func() *exec.Cmd { return binary.command(env, server.Addr, "--rule", "5/month") })
		require.Equal(t, 2, passed(t, server, 7))

		path := filepath.Join(root, want, "proxy-"+strings.ReplaceAll(server.Addr, ":", "_")+".state")
		assert.Contains(t, server.Output(), "saving the counts in "+path)
		info, err := os.Stat(filepath.Dir(path))
		require.NoError(t, err)
		assert.Equal(t, os.FileMode(0o700), info.Mode().Perm())
	}
}

func TestAQuotaWithNowhereToBeSavedStopsTheProxy(t *testing.T) {
	binary := buildWeir(t)
	for _, env := range [][]string{nil, {"HOME=" + string(binary)}} { // no home, and one that is a file
		assert.Regexp(t, "--state FILE.*--state none", refusal(t, binary.command(env, "127.0.0.1:0", "--rule", "5/month")))
		server := program.Serve(t, func(addr, _ string) *exec.Cmd {
			return binary.command(env, addr, "--rule", "5/month", "--state", "none")
		})
		assert.Equal(t, 5, passed(t, server, 6))
	}
}

func TestASecondProxyOnAStateFileIsRefused(t *testing.T) {
	binary, path, link := buildWeir(t), filepath.Join(t.TempDir(), "state"), filepath.Join(t.TempDir(), "link")
	require.NoError(t, os.Symlink(path, link))
	first := binary.proxy(t, "--rule", "5/month", "--state", path, "--state-interval", "1h")
	require.Equal(t, 3, passed(t, first, 3))
	require.NoError(t, os.WriteFile(path+".tmp-1", nil, 0o600)) // as during a save
	before, err := os.Stat(path)
	require.NoError(t, err)

	for _, name := range []string{path, link} {
		assert.Regexp(t, "another process is using .*/state;", refusal(t, binary.command(nil, "127.0.0.1:0", "--rule", "1/s", "--state", name)))
		after, err := os.Stat(path)
		require.NoError(t, err)
		assert.True(t, os.SameFile(before, after))
		assert.FileExists(t, path+".tmp-1")
	}
	first.Terminate(t)
	assert.Equal(t, 2, passed(t, binary.proxy(t, "--rule", "5/month", "--state", link), 5))
}

func TestStateGoesThroughLinksToAFileNotYetMade(t *testing.T) {
	binary, root := buildWeir(t), t.TempDir()
	require.NoError(t, os.MkdirAll(root+"/volume/inner", 0o700))
	links := map[string]string{"state": "next", "next": "mount/../last", "mount": root + "/volume/inner", "volume/last": "target"}
	for name, to := range links {
		require.NoError(t, os.Symlink(to, filepath.Join(root, name)))
	}
	server := binary.proxy(t, "--rule", "5/month", "--state", root+"/state")
	require.Equal(t, 3, passed(t, server, 3))
	server.Terminate(t)
	for name, want := range links {
		to, err := os.Readlink(filepath.Join(root, name))
		require.NoError(t, err)
		assert.Equal(t, want, to)
	}
	assert.Equal(t, 2, passed(t, binary.proxy(t, "--rule", "5/month", "--state", root+"/volume/target"), 5))
}

func TestASecondSignalEndsTheDrainAndStillSaves(t *testing.T) {
	binary := buildWeir(t)
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	}))
	t.Cleanup(upstream.Close)
	for _, signal := range []os.Signal{syscall.SIGTERM, syscall.SIGINT} {
		flags := []string{"--rule", "5/month", "--state", filepath.Join(t.TempDir(), "state"), "--state-interval", "1h"}
		server := binary.proxy(t, append(flags, "--drain", "1h", "--upstream", upstream.URL)...)
		stream, err := http.Get(server.URL())
		require.NoError(t, err)
		defer stream.Body.Close()

		require.NoError(t, server.Process.Signal(signal))
		require.Eventually(t, func() bool {
			conn, err := net.Dial("tcp", server.Addr)
			return err != nil || conn.Close() != nil
		}, time.Minute, time.Millisecond, "the drain begins")
		assert.Contains(t, refusal(t, binary.command(nil, "127.0.0.1:0", flags...)), "another process is using")
		require.NoError(t, server.Process.Signal(signal))
		server.AwaitExit(t)
		assert.Equal(t, 4, passed(t, binary.proxy(t, flags...), 5), signal)
	}
}

func TestSignalsEndAProxyThatIsStuckOnItsFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "state")
	require.NoError(t, syscall.Mkfifo(path, 0o600))
	cmd := buildWeir(t).command(nil, "127.0.0.1:0", "--rule", "5/month", "--state", path)
	require.NoError(t, cmd.Start())
	defer func() { _ = cmd.Process.Kill() }()
	pipe, err := os.OpenFile(path, os.O_WRONLY, 0) // which returns once the proxy is reading
	require.NoError(t, err)
	defer pipe.Close()
	go func() { _ = cmd.Wait() }()
	require.Eventually(t, func() bool { return cmd.Process.Signal(syscall.SIGTERM) != nil }, time.Minute, 10*time.Millisecond)
}
