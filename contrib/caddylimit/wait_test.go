package caddylimit_test

import (
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// streaming starts Caddy with these zones before an upstream whose /stream never ends, and opens that.
func streaming(t *testing.T, store string, zones ...string) (c *instance, end func()) {
	c = start(t, directive(append(zones, store)...)+endlessStream(t))
	_, end = c.open("/stream", "")
	return c, end
}

// If the zone of the concurrency rule waited as long as the other, the client would give up.
func TestWaitForAPlaceEndsAtItsOwnZonesTime(t *testing.T) {
	patient := &http.Client{Transport: client.Transport, Timeout: 30 * time.Second}
	inMemoryAndOnRedis(t, func(t *testing.T, store string) {
		c, _ := streaming(t, store, zone("places", "rule 1/1h concurrent", "wait 1s"), zone("rate", "rule 100/hour", "wait 1h"))
		began := time.Now()
		res := fetchBy(t, patient, http.MethodGet, c.URL(), "")
		assert.Equal(t, http.StatusTooManyRequests, res.status)
		assert.GreaterOrEqual(t, time.Since(began), time.Second)
		assert.Equal(t, 99, c.remaining("rate", "")[map[bool]string{true: "rate", false: "rate-hour"}[store == ""]])
		assert.Contains(t, c.askAdmin(http.MethodGet, "/metrics").body, `limiter="places",outcome="denied",reason="limited",rule="places`)
	})
}

func TestWaitForAPlaceEndsAtItsOwnZonesTimeInAnOutage(t *testing.T) {
	patient := &http.Client{Transport: client.Transport, Timeout: 30 * time.Second}
	redis := startRedis(t)
	redis.Stop()
	c, _ := streaming(t, "redis redis://"+redis.Addr, zone("places", "rule 1/1h concurrent", "wait 1s"), zone("rate", "rule 100/hour", "wait 1h"))
	assert.Equal(t, http.StatusTooManyRequests, fetchBy(t, patient, http.MethodGet, c.URL(), "").status)
}

func TestPlaceThatComesFreeInTimeLeavesTheOtherZoneItsWait(t *testing.T) {
	c, end := streaming(t, "", zone("places", "rule 1/1h concurrent", "wait 2s"), zone("rate", "rule 1/3s", "wait 1h"))
	time.AfterFunc(100*time.Millisecond, end)
	assert.Equal(t, http.StatusOK, c.get("/").status)
}

func TestRequestThatIsHeldAcrossAReloadDoesNotGetAnotherPlansNumbers(t *testing.T) {
	site := func(own, pro string) string {
		return directive(zone("api", "rule "+own, "wait 2h", "plan {header.X-Plan}", "plans {\npro "+pro+"\n}")) + "respond 200\n"
	}
	c := start(t, site("1/hour", "1000/hour"))
	require.Equal(t, http.StatusOK, c.get("/").status)
	status := make(chan int, 1)
	go func() {
		defer close(status)
		status <- fetchBy(t, &http.Client{Transport: client.Transport, Timeout: 30 * time.Second}, http.MethodGet, c.URL(), "").status
	}()
	require.NoError(t, c.reload(site(`"0/hour log"`, `"1000/hour log"`)))
	assert.Equal(t, http.StatusTooManyRequests, <-status)
}
