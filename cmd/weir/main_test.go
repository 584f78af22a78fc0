package main

import (
	"bufio"
	"context"
	"log"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// TestMain lets a test run this binary as the weir command.
func TestMain(m *testing.M) {
	if os.Getenv("WEIR_TEST_RUN_MAIN") != "" {
		main()
	}
	// A proxy with a quota would otherwise save in the home directory.
	dir, err := os.MkdirTemp("", "weir-state")
	if err == nil {
		err = os.Setenv("STATE_DIRECTORY", dir)
	}
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)
	m.Run()
}

// runOnce runs a command line whose context is already done.
func runOnce(args ...string) (status int, stdout, stderr string) {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	var out, errs strings.Builder
	status = run(ctx, args, &out, &errs)
	return status, out.String(), errs.String()
}

func TestHelp(t *testing.T) {
	for line, want := range map[string]string{
		"help": overview(), "--help": overview(), "-h": overview(),
		"help proxy": proxyHelp, "proxy --help": proxyHelp, "proxy --rule 1/s -h": proxyHelp,
	} {
		status, stdout, stderr := runOnce(strings.Fields(line)...)
		assert.Zero(t, status, line)
		assert.Equal(t, want, stdout, line)
		assert.Empty(t, stderr, line)
	}
}

func TestUsageErrors(t *testing.T) {
	const proxy = "proxy --rule 1/s "
	for line, want := range map[string]string{
		"":                                     "Usage: weir COMMAND",
		"prox":                                 `unknown command "prox"`,
		"help prox":                            `unknown command "prox"`,
		"proxy":                                "no rule; give at least one",
		"proxy --rule":                         "needs an argument",
		"proxy --rule 5/year":                  `weir proxy: rule "5/year": unit "year" varies`,
		"proxy --rule a=1/s --rule a=2/s":      `duplicate name "a"`,
		proxy + "burst 20":                     `unexpected argument "burst"; put a rule that has spaces in quotes`,
		proxy + "--port 80":                    "not defined: -port",
		proxy + "--listen 8080":                `--listen is "8080"; write HOST:PORT`,
		proxy + "--listen=":                    `--listen is ""`,
		proxy + "--listen 127.0.0.1:65536":     "write HOST:PORT",
		proxy + "--upstream=":                  `--upstream is ""`,
		proxy + "--upstream localhost:3000":    "write an http or https URL",
		proxy + "--upstream 127.0.0.1:3000":    "write an http or https URL",
		proxy + "--upstream http://":           "write an http or https URL",
		proxy + "--upstream http://u:pw@[::1]": `has a user name before "[::1]"`,
		proxy + "--key cookie":                 `--key has the part "cookie"; use ip,`,
		proxy + "--key=":                       `--key has the part ""`,
		proxy + "--key header:":                `--key has the part "header:"`,
		proxy + "--key header:a:b":             `--key has the part "header:a:b"`,
		proxy + "--key ip --key path":          "--key is given twice",
		proxy + "--key " + strings.Repeat("ip,", 8) + "ip":   "--key has 9 parts; use at most 8",
		proxy + "--trusted-proxy ::1,10.0.0.0/33":            `--trusted-proxy has "10.0.0.0/33"`,
		proxy + "--trusted-proxy unix":                       `--trusted-proxy has "unix"`,
		proxy + "--trusted-proxy=":                           `--trusted-proxy has ""`,
		proxy + "--client-ip-header X-Real-IP":               "add --trusted-proxy",
		proxy + "--trusted-proxy ::1 --client-ip-header a:b": `--client-ip-header is "a:b"`,
		proxy + "--ipv6-prefix 0":                            "--ipv6-prefix is 0; use 1 to 128",
		proxy + "--ipv6-prefix 129":                          "--ipv6-prefix is 129",
		proxy + "--header-style github":                      `--header-style is "github"`,
		proxy + "--exempt health":                            `--exempt is "health"; write preflight, path:PREFIX or ip:NET`,
		proxy + "--exempt path:health":                       `--exempt is "path:health"`,
		proxy + "--exempt ip:10.0.0.0/33":                    `--exempt is "ip:10.0.0.0/33"`,
		proxy + "--exempt path:/a,/b":                        "repeat the flag",
		proxy + "--ban 10":                                   `--ban is "10"; write a time`,
		proxy + "--drain -1s":                                `--drain is "-1s"; write a time`,
		proxy + "--max-connections 0":                        "--max-connections is 0",
		proxy + "--max-header-bytes 100":                     "--max-header-bytes is 100",
		"version now":                                        `unexpected argument "now"`,
		proxy + "--state=":                                   `--state is ""`,
		proxy + "--state-interval 1s":                        "add --state",
		proxy + "--state s --state-interval 5":               `--state-interval is "5"`,
		proxy + "--state s --state-interval 0s":              `--state-interval is "0s"`,
		proxy + "--debug-listen 8081":                        `--debug-listen is "8081"`,
	} {
		status, stdout, stderr := runOnce(strings.Fields(line)...)
		assert.Equal(t, 2, status, line)
		assert.Empty(t, stdout, line)
		assert.Contains(t, stderr, want, line)
	}
}

func TestVersion(t *testing.T) {
	for _, arg := range []string{"version", "--version"} {
		status, stdout, _ := runOnce(arg)
		assert.Zero(t, status)
		assert.Regexp(t, `^weir \S+ `+regexp.QuoteMeta(runtime.Version()+" "+runtime.GOOS+"/"+runtime.GOARCH)+"\n$", stdout)
	}
}

func TestProxySurvivesSIGHUPAndEndsWellOnSIGTERM(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows cannot send SIGTERM")
	}
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), self, "proxy", "--listen", "127.0.0.1:0", "--rule", "1/day token")
	cmd.Env = append(os.Environ(), "WEIR_TEST_RUN_MAIN=1", "STATE_DIRECTORY="+t.TempDir())
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())

	base := announcedURL(t, bufio.NewReader(stdout))
	require.NoError(t, cmd.Process.Signal(syscall.SIGHUP))
	status, _ := fetch(t, base)
	assert.Equal(t, http.StatusOK, status)
	require.NoError(t, cmd.Process.Signal(syscall.SIGTERM))
	require.NoError(t, cmd.Wait())
}
