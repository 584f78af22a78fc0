package caddylimit_test

import (
	"fmt"
	"net/http"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
)

const lostUsage = "will not reach Redis"

// stoppedRedis returns the address of a server that is down, and a function that starts it.
func stoppedRedis(t *testing.T) (addr string, resume func()) {
	command := redisCommand(t)
	redis := program.Serve(t, command)
	redis.Stop()
	return redis.Addr, func() { redis.Restart(t, func() *exec.Cmd { return command(redis.Addr, t.TempDir()) }) }
}

func quotaSite(addr string, timeout int) string {
	return directive(fmt.Sprintf("redis redis://%s {\ntimeout %ds\n}", addr, timeout), zone("api", "rule 10/day log")) + "respond hello"
}

func (c *instance) awaitRemaining(want int) {
	c.t.Helper()
	require.Eventually(c.t, func() bool {
		return c.askAdmin(http.MethodGet, "/weir/zones/api?key=").status == http.StatusOK && c.remaining("api", "")["api-day"] == want
	}, time.Minute, 50*time.Millisecond)
}

func TestReloadInAnOutageKeepsTheJournal(t *testing.T) {
	addr, resume := stoppedRedis(t)
	c := start(t, quotaSite(addr, 10))
	c.statuses(3, "/")
	require.NoError(t, c.reload(quotaSite(addr, 10)+"\nheader Reloaded yes"))
	assert.Contains(t, c.askAdmin(http.MethodGet, "/metrics").body, `weir_journal_keys{limiter="api"} 1`)
	c.statuses(2, "/")
	require.NoError(t, c.reload(quotaSite(addr, 11)), "other settings, so another guard")
	c.statuses(1, "/")

	resume()
	c.awaitRemaining(4)
	assert.NotContains(t, c.Output(), lostUsage)
}

func TestExitSendsTheJournal(t *testing.T) {
	addr, resume := stoppedRedis(t)
	c := start(t, quotaSite(addr, 10))
	c.statuses(7, "/")
	resume()
	c.Terminate(t)
	assert.NotContains(t, c.Output(), lostUsage)
	c.restart(quotaSite(addr, 10))
	c.awaitRemaining(3)
}

func TestExitLogsWhatItCouldNotSend(t *testing.T) {
	addr, _ := stoppedRedis(t)
	c := start(t, quotaSite(addr, 1))
	c.statuses(3, "/")
	assert.NotContains(t, c.Output(), lostUsage)
	c.Terminate(t)
	assert.Contains(t, c.Output(), lostUsage)
}

func TestResetInAnOutageReachesEachLimiterOfAZone(t *testing.T) {
	addr, _ := stoppedRedis(t)
	c := start(t, directive("redis redis://"+addr, zone("api", "rule 2/day log", "rule 5/1h concurrent"))+"respond hello")
	require.Equal(t, []int{200, 200, 429}, c.statuses(3, "/"))
	res := c.askAdmin(http.MethodDelete, "/weir/zones/api?key=")
	assert.Equal(t, http.StatusBadGateway, res.status)
	assert.Contains(t, res.body, "the reset holds here")
	assert.Equal(t, http.StatusOK, c.get("/").status)
}
