package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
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

const self = "github.com/weir/weir/integration/examples/gateway"

// The rules refill too slowly to notice, and a log has no edge for a test to cross.
const testPolicy = `
store: STORE
limits:
  - name: requests
    key: [tenant]
    rules: [3/30d token, 1/1m concurrent]
    plans: {pro: [1000/30d token], enterprise: [1000/30d token], suspended: [0/30d token]}
  - name: tokens
    key: [tenant]
    cost: tokens
    rules: [100/30d log]
    plans: {pro: [200/30d log], enterprise: [unlimited/30d log]}
    overrides:
      - {key: [acme], rules: [300/30d log]}
      - {key: [gone], rules: [300/30d log], until: 2020-01-01}
  - name: upstream
    share: [tenant]
    cost: tokens
    rules: [10000/365d token]
    weights: {pro: 4}
    hidden: true
`

var testTenants = map[string]tenant{
	"ann": {"s", ""}, "bob": {"s", "pro"}, "acme": {"s", "pro"}, "gone": {"s", "pro"},
	"mega": {"s", "enterprise"}, "debtor": {"s", "suspended"}, "quiet": {"s", ""}, "slow": {"s", "pro"},
}

// A site is a gateway process in front of a model.
type site struct {
	*testing.T
	*program.Server
	policyFile string
	command    func(addr string) *exec.Cmd
	resume     chan struct{} // ends an answer to the prompt "stall"
}

func newSite(t *testing.T, binary, store string) *site {
	dir := t.TempDir()
	s := &site{T: t, policyFile: filepath.Join(dir, "policy.yaml"), resume: make(chan struct{})}
	model := httptest.NewServer(http.HandlerFunc(s.model))
	t.Cleanup(model.Close)
	tenants, err := json.Marshal(testTenants)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "tenants.json"), tenants, 0o600))
	require.NoError(t, os.WriteFile(s.policyFile, []byte(strings.Replace(testPolicy, "STORE", store, 1)), 0o600))
	s.command = func(addr string) *exec.Cmd {
		return exec.Command(binary, "-policy", s.policyFile, "-tenants", filepath.Join(dir, "tenants.json"), "-listen", addr, "-upstream", model.URL)
	}
	s.Server = program.Serve(t, func(addr, _ string) *exec.Cmd { return s.command(addr) })
	return s
}

// model is echo, apart from three prompts.
func (s *site) model(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	var q question
	_ = json.Unmarshal(body, &q)
	switch q.Prompt {
	case "fail":
		w.WriteHeader(http.StatusInternalServerError)
	case "spend":
		send(w, event{Usage: &usage{q.estimate()}})
	case "stall":
		send(w, event{Text: "first"})
		select {
		case <-s.resume:
			send(w, event{Usage: &usage{7}})
		case <-r.Context().Done():
		}
	default:
		r.Body = io.NopCloser(bytes.NewReader(body))
		echo(w, r)
	}
}

type answer struct {
	status int
	header http.Header
	body   string
}

func (s *site) begin(ctx context.Context, method, path, name, secret, body string) *http.Response {
	s.Helper()
	request, err := http.NewRequestWithContext(ctx, method, s.URL()+path, strings.NewReader(body))
	require.NoError(s, err)
	request.SetBasicAuth(name, secret)
	request.Close = true // so that no connection is kept across a restart
	response, err := http.DefaultClient.Do(request)
	require.NoError(s, err)
	return response
}

func (s *site) call(method, path, name, secret, body string) answer {
	s.Helper()
	response := s.begin(s.Context(), method, path, name, secret, body)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(s, err)
	return answer{response.StatusCode, response.Header, string(text)}
}

func (s *site) ask(name, prompt string, most int) answer {
	s.Helper()
	return s.call(http.MethodPost, "/v1/completions", name, "s", fmt.Sprintf(`{"prompt": %q, "max_tokens": %d}`, prompt, most))
}

// stall begins an answer whose estimate is 50 tokens, and returns the rest of it after its first line.
func (s *site) stall(ctx context.Context, name string) io.Reader {
	s.Helper()
	response := s.begin(ctx, http.MethodPost, "/v1/completions", name, "s", `{"prompt": "stall", "max_tokens": 48}`)
	s.Cleanup(func() { _ = response.Body.Close() })
	rest := bufio.NewReader(response.Body)
	line, err := rest.ReadString('\n')
	require.NoError(s, err)
	require.Equal(s, `data: {"text":"first"}`+"\n", line)
	return rest
}

// used returns what /usage says is used of each rule.
func (s *site) used(name string) map[string]int64 {
	s.Helper()
	var list []struct {
		Name, Rule string
		Used       int64
		Fallback   bool
	}
	require.NoError(s, json.Unmarshal([]byte(s.call(http.MethodGet, "/usage", name, "s", "").body), &list))
	used := map[string]int64{}
	for _, u := range list {
		require.False(s, u.Fallback)
		used[u.Name+" "+u.Rule] = u.Used
	}
	return used
}

// reload edits the policy's file, and waits for the gateway to say what became of it.
func (s *site) reload(from, to, outcome string) {
	s.Helper()
	text, err := os.ReadFile(s.policyFile)
	require.NoError(s, err)
	require.Contains(s, string(text), from)
	require.NoError(s, os.WriteFile(s.policyFile, bytes.Replace(text, []byte(from), []byte(to), 1), 0o600))
	require.NoError(s, s.Process.Signal(syscall.SIGHUP))
	s.AwaitOutput(s.T, outcome)
}

func TestEveryFeatureOnBothStores(t *testing.T) {
	binary := program.Build(t, self)
	for name, store := range map[string]func(*testing.T) string{
		"memory": func(t *testing.T) string { return fmt.Sprintf("{dir: %q}", t.TempDir()) },
		"redis": func(t *testing.T) string {
			server := program.Redis(t)
			return fmt.Sprintf(`{redis: "redis://%s", timeout: 30s}`, server.Addr)
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t, binary, store(t))
			for _, scene := range []func(){s.refusesStrangers, s.settlesEstimates, s.followsPlans, s.reloadsUnderAStream, s.sharesTheUpstream, s.restarts} {
				scene()
			}
		})
	}
}

func (s *site) refusesStrangers() {
	assert.Equal(s, http.StatusUnauthorized, s.call(http.MethodGet, "/usage", "ann", "wrong", "").status)
	assert.Equal(s, http.StatusUnauthorized, s.call(http.MethodGet, "/usage", "nobody", "", "").status)
	assert.Equal(s, http.StatusBadRequest, s.ask("ann", "hello", 0).status)
}

func (s *site) settlesEstimates() {
	got := s.ask("ann", "one two three", 80)
	require.Equal(s, http.StatusOK, got.status)
	assert.Contains(s, got.body, `data: {"text":"three"}`)
	assert.Contains(s, got.header.Get("RateLimit-Policy"), "q=3;")
	assert.NotContains(s, fmt.Sprint(got.header), "upstream")
	assert.Equal(s, map[string]int64{"requests 3/30d token": 1, "requests 1/min concurrent": 0, "tokens 100/30d log": 6}, s.used("ann"))

	assert.Equal(s, http.StatusTooManyRequests, s.ask("ann", "one", 94).status, "an estimate of 95, with 94 left")
	assert.Equal(s, http.StatusBadGateway, s.ask("ann", "fail", 90).status)
	assert.Equal(s, map[string]int64{"requests 3/30d token": 2, "requests 1/min concurrent": 0, "tokens 100/30d log": 6}, s.used("ann"))

	ctx, hangUp := context.WithCancel(s.Context())
	s.stall(ctx, "ann")
	hangUp()
	require.Eventually(s, func() bool { return s.used("ann")["requests 1/min concurrent"] == 0 }, 20*time.Second, time.Millisecond)
	assert.EqualValues(s, 56, s.used("ann")["tokens 100/30d log"], "a client that hangs up pays its estimate")
	got = s.ask("ann", "one", 1)
	assert.Equal(s, http.StatusTooManyRequests, got.status, "its fourth request")
	assert.NotEmpty(s, got.header.Get("Retry-After"))
}

func (s *site) followsPlans() {
	for name, most := range map[string]int{"bob": 200, "acme": 300, "gone": 200} {
		assert.Equal(s, http.StatusTooManyRequests, s.ask(name, "spend", most-1).status, name)
		assert.Equal(s, http.StatusOK, s.ask(name, "spend", most-2).status, name)
	}
	assert.Equal(s, http.StatusOK, s.ask("mega", "spend", 998).status)
	assert.EqualValues(s, 1000, s.used("mega")["tokens unlimited/30d log"])
	assert.Equal(s, http.StatusTooManyRequests, s.ask("debtor", "one", 1).status)
}

func (s *site) reloadsUnderAStream() {
	rest := s.stall(s.Context(), "slow")
	assert.Equal(s, http.StatusTooManyRequests, s.ask("slow", "one", 1).status, "a second request at once")
	s.reload("pro: [200/30d log]", "pro: [250/fortnight]", `nothing has changed: policy: limit "tokens": plans.pro[0]`)
	assert.Equal(s, map[string]int64{"requests 1000/30d token": 1, "requests 1/min concurrent": 1, "tokens 200/30d log": 50}, s.used("slow"))
	s.reload("250/fortnight", "250/30d log", "reloaded")
	s.resume <- struct{}{}
	_, err := io.Copy(io.Discard, rest)
	require.NoError(s, err)
	assert.Equal(s, map[string]int64{"requests 1000/30d token": 1, "requests 1/min concurrent": 0, "tokens 250/30d log": 7}, s.used("slow"))
	assert.Equal(s, http.StatusOK, s.ask("bob", "spend", 48).status)
	assert.Equal(s, http.StatusTooManyRequests, s.ask("bob", "one", 1).status)
}

func (s *site) sharesTheUpstream() {
	var got answer
	passed := -1
	for ; passed < 0 || got.status == http.StatusOK; passed++ {
		require.Less(s, passed, 100, "the ceiling does not hold")
		got = s.ask("mega", "spend", 98)
	}
	assert.Equal(s, http.StatusTooManyRequests, got.status)
	assert.Positive(s, passed)
	assert.NotContains(s, fmt.Sprint(got.header, got.body), "upstream")
	assert.Equal(s, http.StatusOK, s.ask("quiet", "spend", 98).status, "the loud tenant has had to leave room")
}

func (s *site) restarts() {
	before := map[string]map[string]int64{}
	for name := range testTenants {
		before[name] = s.used(name)
	}
	s.Terminate(s.T)
	s.Server = s.Restart(s.T, func() *exec.Cmd { return s.command(s.Addr) })
	for name := range testTenants {
		assert.Equal(s, before[name], s.used(name), name)
	}
	assert.Equal(s, http.StatusTooManyRequests, s.ask("bob", "one", 1).status)
}

func TestTheFilesBesideItWork(t *testing.T) {
	binary := program.Build(t, self)
	here, err := os.Getwd()
	require.NoError(t, err)
	s := &site{T: t, Server: program.Serve(t, func(addr, _ string) *exec.Cmd {
		return exec.Command(binary, "-policy", filepath.Join(here, "policy.yaml"), "-tenants", filepath.Join(here, "tenants.json"), "-listen", addr)
	})}
	for _, name := range []string{"hobbyist", "startup", "acme", "megacorp"} {
		got := s.call(http.MethodPost, "/v1/completions", name, "change-me", `{"prompt": "hello there", "max_tokens": 50}`)
		assert.Equal(t, http.StatusOK, got.status, name)
		assert.Contains(t, got.body, `"total_tokens":4`)
	}
	assert.Contains(t, s.call(http.MethodGet, "/usage", "acme", "change-me", "").body, `"rule":"900000000/month","limit":900000000,`)
}

// The lines that count are those of limits.go after its imports, and those elsewhere that use it.
func TestAtMostFortyLinesAreAboutLimiting(t *testing.T) {
	files, err := filepath.Glob("*.go")
	require.NoError(t, err)
	count := 0
	for _, file := range files {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		imports, code, _ := strings.Cut(string(text), "\n)\n")
		if file == "main_test.go" {
			continue
		}
		assert.Equal(t, file == "limits.go", strings.Contains(imports, "/weir"), file)
		for line := range strings.Lines(code) {
			line = strings.TrimSpace(line)
			if line != "" && !strings.HasPrefix(line, "//") && (file == "limits.go" || strings.Contains(line, "g.limits")) {
				count++
			}
		}
	}
	t.Log(count)
	assert.Greater(t, count, 20)
	assert.LessOrEqual(t, count, 40)
}
