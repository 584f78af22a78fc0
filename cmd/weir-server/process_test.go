package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

// These tests run the program as users build it, on the real clock. Their windows are four years long.

const patience, pause = 30 * time.Second, 20 * time.Millisecond

const serverPackage = "github.com/weir/weir/cmd/weir-server"

type process struct {
	*program.Server
	client
	envoy rls.RateLimitServiceClient
}

func startProcess(t testing.TB, binary string, args ...string) process {
	return connect(t, program.Serve(t, func(addr, dir string) *exec.Cmd { return command(binary, addr, dir, args...) }))
}

func command(binary, addr, stateDir string, args ...string) *exec.Cmd {
	cmd := exec.Command(binary, append([]string{"--http", addr, "--grpc", "127.0.0.1:0"}, args...)...)
	cmd.Env = append(cmd.Environ(), "STATE_DIRECTORY="+stateDir)
	return cmd
}

func connect(t testing.TB, s *program.Server) process {
	s.AwaitOutput(t, "grpc=")
	grpcAddr := regexp.MustCompile(`grpc=(\S+)`).FindStringSubmatch(s.Output())[1]
	return process{s, newClient(t, s.Addr), rls.NewRateLimitServiceClient(dial(t, grpcAddr))}
}

// hit sends Envoy's call for a cost, and returns what is then in use.
func (p process) hit(ctx context.Context, cost int) (int64, error) {
	answer, err := p.envoy.ShouldRateLimit(ctx, parseCall(p.t, fmt.Sprintf(`{"domain": "edge", "descriptors": [{"entries": [{"key": "k"}], "hitsAddend": %d}]}`, cost)))
	if err != nil {
		return 0, err
	}
	own := answer.GetStatuses()[0]
	assert.Equal(p.t, rls.RateLimitResponse_OK, own.GetCode())
	return int64(own.GetCurrentLimit().GetRequestsPerUnit()) - int64(own.GetLimitRemaining()), nil
}

func (p process) hits() int64 {
	used, err := p.hit(context.Background(), 0)
	assert.NoError(p.t, err)
	return used
}

func longPolicy(store string, limit int) string {
	return fmt.Sprintf("store: %s\nlimits: [{name: tokens, key: tenant, cost: tokens, rules: [%d/1500d, 50/1h concurrent]}]", store, limit)
}

func longRules(limit int) string {
	return fmt.Sprintf("{domain: edge, descriptors: [{key: k, rule: %d/1500d}]}", limit)
}

func TestAsAProcess(t *testing.T) {
	binary := program.Build(t, serverPackage)
	for name, test := range map[string]func(*testing.T, string){
		"TwoShareARedisAndOutliveIt":     testTwoShareARedisAndOutliveIt,
		"AReloadUnderLoadLosesNoCount":   testAReloadUnderLoadLosesNoCount,
		"QuotasOutlastARestartByDefault": testQuotasOutlastARestartByDefault,
		"NoQuotaRunsUnsavedUnasked":      testNoQuotaRunsUnsavedUnasked,
		"SIGTERMDrainsAndSaves":          testSIGTERMDrainsAndSaves,
		"ASecondSignalCutsTheDrainShort": testASecondSignalCutsTheDrainShort,
	} {
		t.Run(name, func(t *testing.T) { t.Parallel(); test(t, binary) })
	}
}

func testTwoShareARedisAndOutliveIt(t *testing.T, binary string) {
	redis, again := startRedis(t)
	args := []string{
		"--policy", file(t, longPolicy("{redis: 'redis://"+redis.Addr+"', nodes: 2, timeout: 5s}", 100_000)),
		"--envoy-config", filepath.Dir(file(t, longRules(1000))), "--ticket-key-file", file(t, "0123456789abcdef\n"),
	}
	a, b := startProcess(t, binary, args...), startProcess(t, binary, args...)
	a.take(acme) // which a second refund or release would take from
	ticket := a.take(acme).Ticket
	require.Equal(t, []int64{1800, 2}, b.used(acme))
	var firsts atomic.Int64
	var settlers sync.WaitGroup
	require.Equal(t, http.StatusOK, b.post("/v1/renew", `{"ticket": "`+ticket+`"}`).status)
	for range 8 {
		settlers.Go(func() {
			if b.settle(ticket, `{"tokens": 100}`).Settled {
				firsts.Add(1)
			}
		})
	}
	settlers.Wait()
	assert.EqualValues(t, 1, firsts.Load())
	assert.JSONEq(t, `{"settled": false}`, a.settle(ticket, `{"tokens": 100}`).text)
	assert.Equal(t, []int64{1000, 1}, a.used(acme))

	redis.Stop()
	const rounds = 10
	for range rounds {
		for _, p := range []process{a, b} {
			taken := p.take(acme)
			require.True(t, taken.Allowed, taken.text)
			for _, settler := range []process{p, a, b} {
				require.Equal(t, http.StatusOK, settler.settle(taken.Ticket, `{"tokens": 100}`).status)
				require.Equal(t, http.StatusOK, settler.settle(ticket, `{"tokens": 100}`).status)
			}
			_, err := p.hit(t.Context(), 1)
			require.NoError(t, err)
		}
	}
	assert.True(t, a.post("/v1/usage", `{"attributes":`+acme+`}`).Limits[0].Fallback)
	assert.Equal(t, http.StatusOK, b.get("/healthcheck").status)
	assert.Contains(t, b.get("/metrics").text, `weir_outage_active{limiter="tokens"} 1`)

	redis.Restart(t, again)
	witness := startProcess(t, binary, args...)
	isExact := func(c *assert.CollectT) {
		assert.Equal(c, []int64{1000 + 2*rounds*100, 1}, witness.used(acme))
		assert.EqualValues(c, 2*rounds, witness.hits())
	}
	require.EventuallyWithT(t, isExact, patience, pause)
	a.Terminate(t) // so that nothing more is on its way
	b.Terminate(t)
	require.EventuallyWithT(t, isExact, patience, pause)
	assert.NotContains(t, a.Output()+b.Output(), "dropped")
}

func testAReloadUnderLoadLosesNoCount(t *testing.T, binary string) {
	redis, _ := startRedis(t)
	for _, store := range []string{"{}", "{redis: 'redis://" + redis.Addr + "', timeout: 1m}"} {
		policies, rules := configMap{t, t.TempDir()}, configMap{t, t.TempDir()}
		const limit, reloads = 1_000_000_000, 20
		rules.set("edge", longRules(limit))
		p := startProcess(t, binary, "--policy", policies.set("p", longPolicy(store, limit)), "--envoy-config", rules.dir, "--ticket-key-file", file(t, "0123456789abcdef"))
		var sent atomic.Int64
		var callers sync.WaitGroup
		loading, stop := context.WithCancel(t.Context())
		for range 4 {
			callers.Go(func() {
				for ; loading.Err() == nil; sent.Add(1) {
					assert.True(t, p.settle(p.take(acme).Ticket, `{"tokens": 3}`).Settled)
					_, err := p.hit(context.Background(), 1)
					assert.NoError(t, err)
				}
			})
		}
		for i := 1; i <= reloads; i++ {
			before := sent.Load()
			policies.set("p", longPolicy(store, limit+i))
			rules.set("edge", longRules(limit+i))
			if i < reloads { // the last is found by looking
				require.NoError(t, p.Process.Signal(syscall.SIGHUP))
			}
			shown := regexp.MustCompile(`":` + strconv.Itoa(limit+i))
			require.Eventually(t, func() bool {
				return sent.Load() > before && shown.MatchString(p.post("/v1/usage", `{"attributes":`+acme+`}`).text) &&
					shown.MatchString(p.post("/json", `{"domain": "edge", "descriptors": [{"entries": [{"key": "k", "value": "other"}]}]}`).text)
			}, patience, time.Millisecond)
		}
		stop()
		callers.Wait()
		assert.Equal(t, []int64{3 * sent.Load(), 0}, p.used(acme))
		assert.Equal(t, sent.Load(), p.hits())
	}
}

func testQuotasOutlastARestartByDefault(t *testing.T, binary string) {
	stateDir := t.TempDir()
	args := []string{"--policy", file(t, longPolicy("{}", 100_000)), "--envoy-config", filepath.Dir(file(t, longRules(1000)))}
	p := connect(t, program.Serve(t, func(addr, _ string) *exec.Cmd { return command(binary, addr, stateDir, args...) }))
	require.True(t, p.take(acme).Allowed)
	_, err := p.hit(t.Context(), 7)
	require.NoError(t, err)
	p.Terminate(t)

	p = connect(t, p.Restart(t, func() *exec.Cmd { return command(binary, p.Addr, stateDir, args...) }))
	assert.Equal(t, []int64{900, 0}, p.used(acme))
	assert.EqualValues(t, 7, p.hits())
}

func testNoQuotaRunsUnsavedUnasked(t *testing.T, binary string) {
	notADir := file(t, "")
	start := func(args ...string) *program.Server {
		return program.Serve(t, func(addr, _ string) *exec.Cmd { return command(binary, addr, notADir, args...) })
	}
	const briefPolicy, briefRules = "limits: [{name: a, rules: 5/s}]", "{domain: edge, descriptors: [{key: k, rule: 5/s}]}"
	for _, texts := range [][2]string{{longPolicy("{}", 5), briefRules}, {briefPolicy, longRules(5)}} {
		policies, rules := configMap{t, t.TempDir()}, configMap{t, t.TempDir()}
		rules.set("edge", briefRules)
		args := []string{"--policy", policies.set("p", briefPolicy), "--envoy-config", rules.dir}
		unsaved := start(args...)
		unsaved.AwaitOutput(t, "in memory alone")

		policies.set("p", texts[0])
		rules.set("edge", texts[1])
		unsaved.AwaitOutput(t, "the counts are not being saved")

		out, err := command(binary, "127.0.0.1:0", notADir, args...).CombinedOutput()
		require.Error(t, err)
		assert.Contains(t, string(out), "give --no-save")
		start(append(args, "--no-save")...).Terminate(t)
	}
}

// startWaiting starts a server that saves its counts, and sends it a request that has to wait for its turn.
func startWaiting(t *testing.T, binary, turn string) (_ process, args []string, answers *bufio.Reader) {
	args = []string{"--envoy-config", filepath.Dir(file(t, longRules(1000))), "--policy", file(t, `
store: {dir: `+t.TempDir()+`, save_interval: 1h}
limits:
  - {name: quota, key: tenant, rules: 10/1500d}
  - {name: pace, key: tenant, rules: 1/`+turn+` leaky burst 5, wait: 1h, hidden: true}`)}
	p := startProcess(t, binary, args...)
	_, err := p.hit(t.Context(), 7)
	require.NoError(t, err)
	require.True(t, p.take(acme).Allowed)

	conn, err := net.Dial("tcp", p.Addr)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	_, err = io.WriteString(conn, strings.Replace(post("/v1/take", `{"attributes":`+acme+`}`), "\r\n", "\r\nExpect: 100-continue\r\n", 1))
	require.NoError(t, err)
	answers = bufio.NewReader(conn)
	require.Equal(t, http.StatusContinue, nextStatus(answers), "which shows that its handler has begun")
	return p, args, answers
}

// nextStatus returns that of the next response, or 0 if there is none.
func nextStatus(answers *bufio.Reader) int {
	response, err := http.ReadResponse(answers, nil)
	if err != nil {
		return 0
	}
	defer response.Body.Close()
	return response.StatusCode
}

func testSIGTERMDrainsAndSaves(t *testing.T, binary string) {
	p, args, answers := startWaiting(t, binary, "2s")
	p.Terminate(t)
	assert.Equal(t, http.StatusOK, nextStatus(answers))

	p = startProcess(t, binary, args...)
	assert.Equal(t, []int64{2}, p.used(acme))
	assert.EqualValues(t, 7, p.hits())
}

func testASecondSignalCutsTheDrainShort(t *testing.T, binary string) {
	p, args, answers := startWaiting(t, binary, "30m")
	require.NoError(t, p.Process.Signal(syscall.SIGINT))
	p.Terminate(t)
	assert.Equal(t, http.StatusTooManyRequests, nextStatus(answers))
	assert.Contains(t, p.Output(), `still busy" cause="context canceled"`)
	assert.Equal(t, []int64{1}, startProcess(t, binary, args...).used(acme))
}
