package kvlimit

import (
	"encoding/json"
	"maps"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir/weirtest"
)

func TestVectors(t *testing.T) {
	var vectors []struct {
		Name   string
		Minute *int `json:"per_minute"`
		Ten    *int `json:"per_10_minutes"`
		Stored map[string]string
		Calls  []struct {
			At      int64 `json:"unix_ms"`
			IP, UA  string
			Allowed bool
			Wait    int `json:"retry_after_s"`
			Puts    []recordedPut
		}
	}
	text, err := os.ReadFile("testdata/vectors.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &vectors))
	require.Len(t, vectors, 12)
	for _, v := range vectors {
		t.Run(v.Name, func(t *testing.T) {
			clock := weirtest.NewClock(time.UnixMilli(v.Calls[0].At))
			store := &mapStore{values: maps.Clone(v.Stored)}
			c := Config{PerMinute: v.Minute, Per10Minutes: v.Ten, Clock: clock}
			limiters := map[string]*Limiter{}
			if len(v.Stored) == 0 {
				limiters["in process"] = limiterFor(t, c)
			}
			c.Store = store
			limiters["on a Store"] = limiterFor(t, c)
			for i, call := range v.Calls {
				clock.Set(time.UnixMilli(call.At))
				store.puts = []recordedPut{}
				for where, l := range limiters {
					got, err := l.Check(t.Context(), call.IP, call.UA)
					require.NoError(t, err)
					require.Equal(t, Result{call.Allowed, call.Wait}, got, "call %d %s", i, where)
				}
				require.Equal(t, call.Puts, store.puts, "call %d", i)
			}
		})
	}
}

// A Limiter made anew for each call remembers nothing, so gives the Store's answer.
func TestMemoryAndProcessAgreeWithTheStore(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	waits := map[int]int{}
	for range 40 {
		clock := weirtest.NewClock(windowStart)
		c := Config{PerMinute: limitOf(random.IntN(5)), Per10Minutes: limitOf(random.IntN(14)), Clock: clock}
		local, store := limiterFor(t, c), &mapStore{}
		c.Store = store
		remembering := limiterFor(t, c)
		c.Store = &mapStore{}
		for range 200 {
			clock.Advance(time.Duration(random.IntN(4)) * 5 * time.Second)
			ua, gets := string(rune('a'+random.IntN(2))), store.gets
			want := waitOf(t, limiterFor(t, c), ua)
			require.Equal(t, want, waitOf(t, local, ua))
			require.Equal(t, want, waitOf(t, remembering, ua))
			require.Equal(t, want == 0, store.gets > gets, "only a pass asks the Store")
			waits[want]++
		}
	}
	require.Len(t, waits, 3)
}

func TestExactInProcess(t *testing.T) {
	for _, c := range []struct {
		minute, ten int
		want        map[int]int
	}{
		{5, 20, map[int]int{0: 5, 60: 27}},
		{5, 5, map[int]int{0: 5, 60: 27}},
		{5, 4, map[int]int{0: 4, 600: 28}},
	} {
		l := limiterFor(t, Config{PerMinute: &c.minute, Per10Minutes: &c.ten})
		for round := range 100 {
			var waits [8][4]int
			var callers sync.WaitGroup
			for i := range waits {
				callers.Go(func() {
					for j := range waits[i] {
						r, err := l.Check(t.Context(), sampleIP, string(rune(round)))
						assert.NoError(t, err)
						waits[i][j] = r.RetryAfterSeconds
					}
				})
			}
			callers.Wait()
			got := map[int]int{}
			for _, some := range waits {
				for _, wait := range some {
					got[wait]++
				}
			}
			require.Equal(t, c.want, got)
		}
	}
}

// tickingClock moves on a millisecond at each reading.
type tickingClock struct{ *weirtest.Clock }

func (c tickingClock) Now() time.Time {
	defer c.Advance(time.Millisecond)
	return c.Clock.Now()
}

func TestWindowEndsDuringADenial(t *testing.T) {
	clock := weirtest.NewClock(windowStart)
	l := limiterFor(t, Config{PerMinute: limitOf(1), Clock: tickingClock{clock}})
	require.Zero(t, waitOf(t, l, "a"))
	clock.Set(windowStart.Add(time.Minute - time.Millisecond))
	require.Zero(t, waitOf(t, l, "a"))
	require.Equal(t, 60, waitOf(t, l, "a"), "the pass was counted")
}

func TestAgentsWithOneHashShareABudget(t *testing.T) {
	for _, store := range []Store{nil, &mapStore{}} {
		l := limiterFor(t, Config{Store: store, PerMinute: limitOf(1)})
		require.Zero(t, waitOf(t, l, "costarring"))
		require.Equal(t, 60, waitOf(t, l, "liquid"))
	}
}

func TestBadInput(t *testing.T) {
	store := &mapStore{}
	l := limiterFor(t, Config{Store: store})
	ip, ua := strings.Repeat("1", 256), strings.Repeat("a", 32<<10)
	for want, in := range map[string][2]string{"257 bytes": {ip + "1", ""}, "not UTF-8": {"\xff", ""}, "32769 bytes": {"", ua + "a"}} {
		_, err := l.Check(t.Context(), in[0], in[1])
		require.ErrorContains(t, err, want)
	}
	require.Zero(t, store.gets)
	_, err := l.Check(t.Context(), ip, ua)
	require.NoError(t, err)

	_, err = new(Limiter).Check(t.Context(), "", "")
	require.ErrorIs(t, err, errNotMade)
}
