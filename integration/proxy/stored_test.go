//go:build unix

package proxy

import (
	"archive/zip"
	"bytes"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

// buildEarlierWeir builds the command as it was when it made its keys with package httplimit.
// A state file from it would be no use as a fixture, since its usage would lapse.
func buildEarlierWeir(t *testing.T) weirBinary {
	t.Helper()
	const commit = "a685882"
	archive, err := exec.Command(program.Find(t, "git"), "-C", "../..", "archive", "--format=zip", commit).Output()
	if err != nil {
		program.Missing(t, "this checkout lacks commit "+commit+"; fetch the whole history to run this test")
	}
	source, err := zip.NewReader(bytes.NewReader(archive), int64(len(archive)))
	require.NoError(t, err)
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, source))
	binary := filepath.Join(t.TempDir(), "weir")
	out, err := exec.Command(program.Find(t, "go"), "build", "-C", dir, "-trimpath", "-buildvcs=false", "-o", binary, "./cmd/weir").CombinedOutput()
	require.NoError(t, err, "%s", out)
	return weirBinary(binary)
}

// storedRequests are a path, and then headers' names and values.
var storedRequests = [][]string{
	{"/"},
	{"/a/", "X-Forwarded-For", "192.0.2.1", "X-Api-Key", "secret", "User-Agent", "curl/8", "Host", "Shop.Example.:8080"},
	{"/b//../%63%2Fd/.?q", "X-Forwarded-For", "2001:db8:1:2::3", "Authorization", "bearer  abc", "User-Agent", ""},
	{"/10.0.0.1", "X-Forwarded-For", "64:ff9b::c000:202", "X-Api-Key", "192.0.2.9", "User-Agent", "192.0.2.9", "Host", "192.0.2.9"},
	{"/=e%20%C3%A9", "X-Forwarded-For", "::ffff:192.0.2.3", "X-Api-Key", "", "User-Agent", "=f|g", "Authorization", "token"},
	{"/unix", "X-Forwarded-For", "unix:", "X-Api-Key", "first", "X-Api-Key", "second", "User-Agent", "unix"},
}

func statusOf(t *testing.T, base string, request []string) int {
	t.Helper()
	header := http.Header{}
	for i := 1; i < len(request); i += 2 {
		header.Add(request[i], request[i+1])
	}
	if header.Get("Host") == "" {
		header.Set("Host", "test") // and not the port of this run
	}
	return get(t, "127.0.0.1", base+request[0], header).status
}

func TestStoredKeysAreStillThoseOfTheSameRequests(t *testing.T) {
	earlier, binary := buildEarlierWeir(t), buildWeir(t)
	for name, key := range map[string]string{
		"ip": "--key=ip", "ip-48": "--ipv6-prefix=48", "ip-128": "--ipv6-prefix=128", "path": "--key=path", "agent": "--key=User-Agent",
		"header": "--key=header:x-api-key", "authorization": "--key=header:Authorization", "host": "--key=header:host",
		"digit-header": "--key=header:1", "agent-header": "--key=header:user-agent", "ip-path": "--key=ip,path",
		"all": "--key=header:X-API-KEY, path,ip,user-agent,header:authorization,header:Host,ip,header:Absent",
	} {
		t.Run(name, func(t *testing.T) {
			flags := []string{"--rule=1/day token", "--trusted-proxy=127.0.0.1", "--state", filepath.Join(t.TempDir(), "state"), key}
			old := earlier.proxy(t, flags...)
			for _, request := range storedRequests {
				statusOf(t, old.URL(), request)
			}
			old.Terminate(t)

			server := binary.proxy(t, flags...)
			for _, request := range storedRequests {
				assert.Equal(t, http.StatusTooManyRequests, statusOf(t, server.URL(), request), request)
			}
			stranger := strings.Fields("/new X-Forwarded-For 192.0.2.200 User-Agent new Host new")
			assert.Equal(t, http.StatusOK, statusOf(t, server.URL(), stranger))
		})
	}
}
