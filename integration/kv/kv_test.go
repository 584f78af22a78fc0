// Package kv tests kvlimit against Workers KV as Miniflare runs it.
package kv

import (
	"encoding/json"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/internal/program"
	"github.com/weir/weir/kvlimit"
	"github.com/weir/weir/weirtest"
)

// A worker is the URL of a running worker.js.
type worker string

func startWorker(t *testing.T) worker {
	node := program.Find(t, "node")
	if _, err := os.Stat("node_modules/miniflare/package.json"); err != nil {
		program.Missing(t, "Miniflare is not installed; run `npm ci --ignore-scripts` in integration/kv to run this test")
	}
	// The test cache sees only the files that this process looks at.
	for _, file := range []string{"serve.js", "worker.js"} {
		require.FileExists(t, file)
	}
	script, err := filepath.Abs("serve.js")
	require.NoError(t, err)
	server := program.Serve(t, func(addr, dir string) *exec.Cmd {
		cmd := exec.Command(node, script, addr)
		cmd.Env = append(os.Environ(), "TMPDIR="+dir)
		return cmd
	})
	server.AwaitOutput(t, "worker ready")
	return worker(server.URL())
}

func (w worker) store(t *testing.T, namespace, token string) kvlimit.Store {
	store, err := kvlimit.NewCloudflareStore(kvlimit.CloudflareConfig{
		BaseURL: string(w) + "/client/v4", AccountID: "account", NamespaceID: namespace, Token: token,
		Timeout: time.Minute,
	})
	require.NoError(t, err)
	return store
}

func get[T any](t *testing.T, url string, header http.Header) (reply T) {
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	require.NoError(t, err)
	req.Header = header
	resp, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	require.Equal(t, http.StatusOK, resp.StatusCode)
	require.NoError(t, json.NewDecoder(resp.Body).Decode(&reply))
	return reply
}

// expiries returns each key's expiry in Unix seconds, as the binding lists it.
func (w worker) expiries(t *testing.T) map[string]int64 {
	type key struct {
		Name       string
		Expiration int64
	}
	expiries := map[string]int64{}
	for _, k := range get[[]key](t, string(w)+"/keys", nil) {
		expiries[k.Name] = k.Expiration
	}
	return expiries
}

// A checker decides on one submission of a form.
type checker func(ip, ua string) kvlimit.Result

// checkers returns the Go limiter and the Worker's, both on one fake clock.
func (w worker) checkers(t *testing.T) (inGo, inWorker checker, clock *weirtest.Clock) {
	clock = new(weirtest.Clock)
	limiter, err := kvlimit.New(kvlimit.Config{Store: w.store(t, "forms", "test-token"), Clock: clock})
	require.NoError(t, err)
	inGo = func(ip, ua string) kvlimit.Result {
		result, err := limiter.Check(t.Context(), ip, ua)
		require.NoError(t, err)
		return result
	}
	inWorker = func(ip, ua string) kvlimit.Result {
		return get[kvlimit.Result](t, string(w)+"/form", http.Header{
			"Cf-Connecting-Ip": {ip},
			"User-Agent":       {ua},
			"X-Unix-Ms":        {strconv.FormatInt(clock.Now().UnixMilli(), 10)},
		})
	}
	return inGo, inWorker, clock
}

var (
	pass       = kvlimit.Result{Allowed: true}
	minuteFull = kvlimit.Result{RetryAfterSeconds: 60}
	tenFull    = kvlimit.Result{RetryAfterSeconds: 600}
)

func TestMiniflare(t *testing.T) {
	w := startWorker(t)
	for name, test := range map[string]func(*testing.T, worker){
		"one minute is shared":   testMinuteShared,
		"ten minutes are shared": testTenMinutesShared,
		"overlaps are exact":     testOverlaps,
		"TTLs arrive":            testTTLs,
		"odd keys arrive":        testOddKeys,
		"mistakes are errors":    testMistakes,
	} {
		t.Run(name, func(t *testing.T) { test(t, w) })
	}
}

func testMinuteShared(t *testing.T, w worker) {
	inGo, inWorker, clock := w.checkers(t)
	for _, order := range [][2]checker{{inGo, inWorker}, {inWorker, inGo}} {
		for _, c := range []struct{ ip, ua string }{
			{"203.0.113.9", "curl/8.5.0"},
			{"2001:db8::1", "Bücher/1.0 (日本語; 🦊)"},
		} {
			for _, check := range []checker{order[0], order[0], order[0], order[1], order[1]} {
				require.Equal(t, pass, check(c.ip, c.ua), c)
			}
			require.Equal(t, minuteFull, order[1](c.ip, c.ua), c)
			require.Equal(t, minuteFull, order[0](c.ip, c.ua), c)
		}
		clock.Advance(time.Minute)
	}
}

func testTenMinutesShared(t *testing.T, w worker) {
	inGo, inWorker, clock := w.checkers(t)
	const ip, ua = "2001:db8::2", "Señor/2"
	for i := range 20 {
		require.Equal(t, pass, []checker{inGo, inWorker}[i%2](ip, ua), "call %d", i)
		clock.Advance(15 * time.Second)
	}
	clock.Advance(5*time.Minute - time.Millisecond)
	assert.Equal(t, tenFull, inGo(ip, ua))
	assert.Equal(t, tenFull, inWorker(ip, ua))
	clock.Advance(time.Millisecond)
	assert.Equal(t, pass, inGo(ip, ua))
	assert.Equal(t, pass, inWorker(ip, ua))
}

func testOverlaps(t *testing.T, w worker) {
	inGo, inWorker, _ := w.checkers(t)
	const ip, ua = "198.51.100.8", "curl/8.5.0"
	var passed atomic.Int64
	var callers sync.WaitGroup
	for range 50 {
		callers.Go(func() {
			if inGo(ip, ua) == pass {
				passed.Add(1)
			}
		})
	}
	callers.Wait()
	assert.EqualValues(t, 5, passed.Load())
	assert.Equal(t, minuteFull, inWorker(ip, ua), "all five were stored")
}

func testTTLs(t *testing.T, w worker) {
	inGo, _, _ := w.checkers(t)
	before := time.Now().Unix()
	require.Equal(t, pass, inGo("198.51.100.7", "curl/8.5.0"))
	require.NoError(t, w.store(t, "forms", "test-token").Put(t.Context(), "brief", "1", time.Second))
	after := time.Now().Unix()

	expiries := w.expiries(t)
	for key, ttl := range map[string]int64{
		"rl:198.51.100.7:03e317ef:m:29453760": 90,
		"rl:198.51.100.7:03e317ef:t:2945376":  700,
		"brief":                               60,
	} {
		assert.GreaterOrEqual(t, expiries[key], before+ttl, key)
		assert.LessOrEqual(t, expiries[key], after+ttl, key)
	}
}

func testOddKeys(t *testing.T, w worker) {
	store := w.store(t, "forms", "test-token")
	for _, key := range []string{"a/b", "../up", "%2e%2e", "100%", "a?b=c#d", "a b+c", "...", strings.Repeat("é", 256)} {
		_, found, err := store.Get(t.Context(), key)
		require.NoError(t, err, key)
		require.False(t, found, key)
		require.NoError(t, store.Put(t.Context(), key, key, time.Hour), key)
		value, _, err := store.Get(t.Context(), key)
		require.NoError(t, err, key)
		assert.Equal(t, key, value)
		assert.Contains(t, w.expiries(t), key)
	}
}

func testMistakes(t *testing.T, w worker) {
	_, _, err := w.store(t, "other", "test-token").Get(t.Context(), "k")
	assert.ErrorContains(t, err, "no such namespace")
	_, _, err = w.store(t, "forms", "wrong-token").Get(t.Context(), "k")
	assert.ErrorContains(t, err, "access refused")
}
