package kvlimit_test

import (
	"net/http"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/kvlimit"
)

func TestCloudflare429PausesTheStore(t *testing.T) {
	for _, c := range []struct {
		header string
		write  bool
		pause  time.Duration
	}{
		{"30", false, 30 * time.Second},
		{"30", true, 30 * time.Second},
		{"Thu, 01 Jan 2026 00:00:45 GMT", false, 45 * time.Second},
		{"86400", false, 5 * time.Minute},
		{"99999999999999999999", false, 5 * time.Minute},
		{"", false, time.Minute},
		{"-3", false, time.Minute},
	} {
		t.Run(c.header, func(t *testing.T) {
			rig := newCFRig(t, kvlimit.CloudflareConfig{}, cfAnswer(429, cfRefusal(971), "Retry-After", c.header))
			call := rig.get
			if c.write {
				call = rig.put
			}
			refusal := cfError(t, call(t, "a"))
			assert.Equal(t, 429, refusal.Status)
			assert.Equal(t, c.pause, refusal.RetryAfter)

			rig.clock.Advance(c.pause - 2*time.Second)
			assert.ErrorContains(t, rig.get(t, "b"), "paused after a 429; try again in 2s")
			assert.ErrorContains(t, rig.put(t, "b"), "paused after a 429; try again in 2s")
			assert.EqualValues(t, 1, rig.calls.Load())

			rig.clock.Advance(2 * time.Second)
			assert.Equal(t, 429, cfError(t, rig.get(t, "b")).Status)
		})
	}
}

func TestCloudflare429OnAHotKeyPausesOnlyItsWrites(t *testing.T) {
	for _, header := range []string{"", "1"} {
		kv := newCFStaleKV()
		rig := newCFRig(t, kvlimit.CloudflareConfig{}, func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodPut && r.URL.Path == cfValues+"hot" {
				cfAnswer(429, "", "Retry-After", header)(w, r)
				return
			}
			kv.serve(w, r)
		})
		assert.Equal(t, time.Second, cfError(t, rig.put(t, "hot")).RetryAfter)
		assert.ErrorContains(t, rig.put(t, "hot"), "writes to this key are paused")
		assert.EqualValues(t, 1, rig.calls.Load())
		assert.NoError(t, rig.get(t, "hot"))
		assert.NoError(t, rig.put(t, "other"))
		rig.clock.Advance(time.Second)
		assert.Equal(t, 429, cfError(t, rig.put(t, "hot")).Status)
	}
}

func TestCloudflareSpentDailyQuotaPausesEveryWrite(t *testing.T) {
	for _, header := range []string{"", "1", "3600"} {
		kv := newCFStaleKV()
		rig := newCFRig(t, kvlimit.CloudflareConfig{}, func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodPut {
				cfAnswer(429, cfRefusal(10048), "Retry-After", header)(w, r)
				return
			}
			kv.serve(w, r)
		})
		const spent = "the day's write quota is spent; wait for the next day, or raise the account's plan"
		assert.EqualError(t, rig.put(t, "a"), "kvlimit: Cloudflare KV: status 429, code 10048: "+spent+"; try again in 5m0s")
		rig.clock.Advance(5*time.Minute - time.Second)
		held := cfError(t, rig.put(t, "b"))
		assert.EqualError(t, held, "kvlimit: Cloudflare KV: code 10048: "+spent+"; try again in 1s")
		assert.EqualValues(t, 1, rig.calls.Load())
		assert.NoError(t, rig.get(t, "a"))
		rig.clock.Advance(time.Second)
		assert.Equal(t, 429, cfError(t, rig.put(t, "b")).Status)
	}
}

func TestCloudflareBudgetIsExactUnderConcurrency(t *testing.T) {
	rig := newCFRig(t, kvlimit.CloudflareConfig{CallsPer5Minutes: 10}, newCFStaleKV().serve)
	var wg sync.WaitGroup
	for range 20 {
		wg.Go(func() { _ = rig.get(t, "k") })
		wg.Go(func() { _ = rig.put(t, "k") })
	}
	wg.Wait()
	assert.EqualValues(t, 10, rig.calls.Load())
	assert.ErrorContains(t, rig.get(t, "k"), "CallsPer5Minutes is spent; try again in 5m0s")
	rig.clock.Advance(5 * time.Minute)
	assert.NoError(t, rig.get(t, "k"))
}

func TestCloudflareDefaultPaceKeepsToTheAPIsLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var arrivals []time.Time
		store := newCFInMemory(t, func(w http.ResponseWriter, r *http.Request) {
			arrivals = append(arrivals, time.Now())
			cfAnswer(200, "1")(w, r)
		})
		time.Sleep(290 * time.Second) // so that the first burst meets a window's edge
		refusals := 0
		for end := time.Now().Add(14 * time.Minute); time.Now().Before(end); {
			start := time.Now()
			_, _, err := store.Get(t.Context(), "k")
			require.LessOrEqual(t, time.Since(start), 1250*time.Millisecond)
			if err != nil {
				require.ErrorContains(t, err, "is spent")
				require.Zero(t, time.Since(start))
				refusals++
				time.Sleep(time.Second)
			}
		}
		assert.Positive(t, refusals)
		require.Len(t, arrivals, 3000)
		for calls, span := range map[int]time.Duration{1000: 5 * time.Minute, 150: time.Second} {
			for i, later := range arrivals[calls:] {
				require.GreaterOrEqual(t, later.Sub(arrivals[i]), span)
			}
		}
	})
}
