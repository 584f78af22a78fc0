package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/simulate/replay"
)

func simulate(t *testing.T, args ...string) (status int, stdout, stderr string) {
	var out, errs strings.Builder
	status = run(t.Context(), append([]string{"simulate"}, args...), &out, &errs)
	return status, out.String(), errs.String()
}

func simulateJSON(t *testing.T, args ...string) (r replay.Report) {
	t.Helper()
	status, stdout, stderr := simulate(t, append([]string{"--json"}, args...)...)
	require.Zero(t, status, stderr)
	require.NoError(t, json.Unmarshal([]byte(stdout), &r))
	return r
}

func logLines(ip string, seconds ...int) string {
	var b strings.Builder
	for _, s := range seconds {
		printf(&b, "%s - - [01/Jan/2026:00:%02d:%02d +0000] \"GET / HTTP/1.1\" 200 5 \"-\" \"curl\"\n", ip, s/60, s%60)
	}
	return b.String()
}

// inLogDir moves to a directory of two logs. Under "2/min fixed" they have 5
// requests allowed and 2 denied, both of 192.0.2.1.
func inLogDir(t *testing.T) {
	t.Chdir(t.TempDir())
	writeLog(t, "a.log", logLines("192.0.2.1", 61, 1, 3)+"rubbish \x1b[2J\n"+logLines("192.0.2.2", 3))
	writeLog(t, "b.log", logLines("192.0.2.1", 2, 4, 62))
}

func writeLog(t *testing.T, name, text string) {
	require.NoError(t, os.WriteFile(name, []byte(text), 0o600))
}

func TestSimulateText(t *testing.T) {
	inLogDir(t)
	status, stdout, stderr := simulate(t, "b.log", "--rule", "2/min fixed", "a.log", "--suggest", "1m", "--share", "100", "--show-keys")
	assert.Zero(t, status)
	assert.Empty(t, stderr)
	for _, want := range []string{
		`Replayed 7 requests from 2 clients, 2026-01-01 00:00:01 to 2026-01-01 00:01:02 UTC`,
		`Suggestion: --rule "4/\w+ log"`,
		`5 +2 \(28.6%\) +1 \(50.0%\) +2/\w+ fixed`,
		`4 +2 +192.0.2.1\n`,
		`2 +1 +2026-01-01 00:00:03`,
		`a.log: skipped 1 unreadable line\n  line 4: .*rubbish \\x1b\[2J`,
	} {
		assert.Regexp(t, want, stdout)
	}
}

func TestSimulatePolicies(t *testing.T) {
	inLogDir(t)
	r := simulateJSON(t, "--rule", "2/min fixed", "--compare", "9/s", "--compare", "2/min fixed + 3/h log", "--", "a.log", "b.log")
	require.Len(t, r.Policies, 3)
	assert.Equal(t, []int64{5, 2, 0, 3}, []int64{r.Allowed, r.Denied, r.Policies[1].Denied, r.Policies[2].Denied})
	assert.Equal(t, r.Policies[2], simulateJSON(t, "--rule", "2/min fixed", "--rule", "3/h log", "a.log", "b.log").Policies[0])

	r = simulateJSON(t, "--suggest", "1m fixed", "--share", "0.5", "a.log", "b.log")
	assert.Equal(t, []int64{1, 3, 4}, []int64{r.Suggestion.Limit, r.Allowed, r.Denied})

	r = simulateJSON(t, "--generate", "edge", "--rule", "100/min fixed", "--compare", "100/min log")
	assert.Equal(t, []int64{200, 100}, []int64{r.Allowed, r.Policies[1].Allowed})
}

func TestSimulateStandardInput(t *testing.T) {
	self, err := os.Executable()
	require.NoError(t, err)
	inLogDir(t)
	for args, want := range map[string]string{
		"--json":         `{"allowed":1,"denied":2,`,
		"- a.log --json": `{"allowed":2,"denied":5,`,
		"--html b.log":   "would overwrite an input",
		"- -":            "the same file",
	} {
		in, err := os.Open("b.log")
		require.NoError(t, err)
		cmd := exec.CommandContext(t.Context(), self, strings.Fields("simulate --rule 1/h "+args)...)
		cmd.Env, cmd.Stdin = append(os.Environ(), "WEIR_TEST_RUN_MAIN=1", "GORACE=atexit_sleep_ms=0"), in
		out, err := cmd.CombinedOutput()
		assert.Equal(t, strings.HasPrefix(want, "{"), err == nil, args)
		assert.Contains(t, string(out), want, args)
		require.NoError(t, in.Close())
	}
}

func TestSimulateKeepsTextAsText(t *testing.T) {
	t.Chdir(t.TempDir())
	const key = "k\x1b[2J\u009b\u202e\x7f\U000e0041é"
	writeLog(t, "a.csv", fmt.Sprintf("time,key\n1767225600,%s\n1767225600,%[1]s\n", key))
	_, text, _ := simulate(t, "--rule", "1/h", "--show-keys", "a.csv")
	assert.Contains(t, text, `k\x1b[2J\u009b\u202e\x7f\U000e0041é`)
	_, text, _ = simulate(t, "--rule", "1/h", "--show-keys", "a.csv", "--json")
	assert.Contains(t, text, `k\u001b[2J\u009b\u202e\u007f\udb40\udc41é`)
	assert.Equal(t, key, simulateJSON(t, "--rule", "1/h", "--show-keys", "a.csv").Policies[0].MostDenied[0].Key)
	_, _, text = simulate(t, "--rule", "1/h", "no\x1b\xff")
	assert.Contains(t, text, `no\x1b\xff`)
}

func TestSimulatePage(t *testing.T) {
	inLogDir(t)
	writeLog(t, "empty", "")
	writeLog(t, "old.html", "old")
	for _, name := range []string{"old.html", "new.html"} {
		status, _, _ := simulate(t, "--rule", "1/h", "--html", name, "empty")
		assert.Equal(t, 1, status)
	}
	entries, err := os.ReadDir(".")
	require.NoError(t, err)
	assert.Len(t, entries, 4, "a failed run leaves no file")
	text, err := os.ReadFile("old.html")
	require.NoError(t, err)
	assert.Equal(t, "old", string(text))

	simulateJSON(t, "--rule", "1/h", "--html", "old.html", "a.log")
	text, err = os.ReadFile("old.html")
	require.NoError(t, err)
	assert.Contains(t, string(text), "192.0.2.1")
}

func TestSimulateErrors(t *testing.T) {
	inLogDir(t)
	writeLog(t, "prose", "no log here\n")
	const rule = "--rule 1/s "
	for status, cases := range map[int]map[string]string{
		1: {
			rule + "missing":                "missing: ",
			rule + ".":                      "is a directory",
			rule + "a.log prose":            "prose",
			rule + "a.log --html no/r.html": "--html no/r.html: ",
		},
		2: {
			"a.log":                               "no rule",
			rule + "burst 20 a.log":               "in quotes",
			rule + "a.log ./a.log":                "the same file",
			rule + "a.log --html ./a.log":         "would overwrite an input",
			rule + "--html a.log b.log":           "not an .html file",
			rule + "--html --json a.log":          "name a file",
			rule + "--horizon -1s":                "--horizon is",
			rule + "--horizon 5":                  "--horizon is",
			rule + "--share 5":                    "add --suggest",
			rule + "--compare 1/s+":               "rule",
			rule + "--key cookie":                 "--key",
			rule + "--key ip --key path":          "one key",
			rule + "--key ,,,,,,,,":               "at most 8",
			rule + "--ipv6-prefix 0":              "1 to 128",
			rule + "--time-zone Mars":             "--time-zone",
			rule + "--date-order x":               "dmy or mdy",
			rule + "--trusted-proxy x":            "--trusted-proxy has",
			rule + "--format apache":              "json, csv, w3c, common",
			rule + "--log-format x":               "single quotes",
			rule + "--log-format $a --format csv": "give one",
			rule + "--max-clients 0":              "--max-clients is",
			rule + "--generate waves":             "waves",
			rule + "--generate edge a.log":        "takes the place of logs",
			"--suggest 1m --generate edge":        "add one",
			"--suggest month":                     "--suggest is",
			"--suggest 5":                         "--suggest is",
			"--suggest 1m --share 101":            "--share is",
			"--suggest 1m --share NaN":            "--share is",
			strings.Repeat("--compare 1/s ", 9):   "at most 8",
			rule + strings.Repeat("file ", 1001):  "at most 1000",
		},
	} {
		for line, want := range cases {
			got, stdout, stderr := simulate(t, strings.Fields(line)...)
			assert.Equal(t, status, got, line)
			assert.Empty(t, stdout, line)
			assert.Contains(t, stderr, want, line)
		}
	}
	status, _, stderr := runOnce("simulate", "--rule", "1/s", "--generate", "edge")
	assert.Equal(t, 1, status)
	assert.Contains(t, stderr, "interrupted")
}

func TestSimulateProgress(t *testing.T) {
	inLogDir(t)
	log, err := findLog("a.log")
	require.NoError(t, err)
	var b strings.Builder
	assert.Nil(t, newProgress(&b, isTerminal(&b), []logFile{log}).ticks)

	p := newProgress(&b, true, []logFile{log, log})
	assert.NotNil(t, p.ticks)
	p.read.Store(log.info.Size())
	p.show()
	p.stop()
	assert.Equal(t, "\rRead 0 MB (50%)\r               \r", b.String())
}
