package caddylimit_test

import (
	"bytes"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
)

// Users have stored these names of files, prefixes, rules and keys, so they must never change.
// The library writes them afresh, since a fixture's usage would expire.

var storedZone = zone(`"a b"`, "key {client_ip}", "rule 9/day token", "rule 7/day log", "rule 5/1h concurrent")

var storedRates = []weir.Rule{
	weir.SlidingLog(7, 24*time.Hour).Named("a b-day-log"),
	weir.TokenBucket(9, 24*time.Hour, 9).Named("a b-day-token"),
}

var storedPlaces = []weir.Rule{weir.Concurrency(5, time.Hour).Named("a b-concurrent")}

func requireStoredUsage(t *testing.T, c *instance) {
	assert.Equal(t, map[string]int{"a b-day-token": 6, "a b-day-log": 4, "a b-concurrent": 5}, c.remaining("a%20b", noisy))
	assert.Equal(t, http.StatusTooManyRequests, c.statusFrom(bystander, "/"))
}

func TestStoredSnapshotsAreRead(t *testing.T) {
	c := start(t, "respond hello")
	require.NoError(t, os.MkdirAll(filepath.Join(c.dataDir(), "weir"), 0o700))
	save := func(name string, rules []weir.Rule, use func(*weir.Limiter)) {
		l, err := weir.New(weir.Config{Rules: rules, SweepInterval: -1})
		require.NoError(t, err)
		use(l)
		var snapshot bytes.Buffer
		require.NoError(t, l.Save(&snapshot))
		require.NoError(t, os.WriteFile(filepath.Join(c.dataDir(), "weir", name), snapshot.Bytes(), 0o600))
	}
	save("a+b.snapshot", storedRates, func(l *weir.Limiter) { l.Take(noisy, 3) })
	save("a+b.bans", storedPlaces, func(l *weir.Limiter) { require.NoError(t, l.Block(bystander, time.Hour)) })
	c.restart(directive(storedZone))
	requireStoredUsage(t, c)
}

func TestStoredRedisKeysAreRead(t *testing.T) {
	url := "redis://" + startRedis(t).Addr
	rates, err := redislimit.Dial(url, redislimit.Config{Prefix: "weir:a+b", Rules: storedRates})
	require.NoError(t, err)
	defer rates.Close()
	places, err := redislimit.Dial(url, redislimit.Config{Prefix: "weir:a+b", Rules: storedPlaces})
	require.NoError(t, err)
	defer places.Close()
	_, err = rates.TakeContext(t.Context(), noisy, 3)
	require.NoError(t, err)
	require.NoError(t, places.BlockContext(t.Context(), bystander, time.Hour))
	requireStoredUsage(t, start(t, directive("redis "+url+" {\ntimeout 10s\n}", storedZone)))
}
