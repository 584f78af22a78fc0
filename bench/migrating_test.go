package bench

import (
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-chi/httprate"
	"github.com/stretchr/testify/require"
	"github.com/throttled/throttled/v2"
	"github.com/throttled/throttled/v2/store/memstore"
	"golang.org/x/time/rate"

	"github.com/weir/weir"
)

// These tests hold the equivalences that docs/migrating.md states.

// inStep calls step at seeded multiples of a pause in fake time, and requires
// that some calls pass and some do not.
func inStep(t *testing.T, rule weir.Rule, pause time.Duration, start func(*testing.T, *weir.Limiter) (step func() bool)) {
	synctest.Test(t, func(t *testing.T) {
		l, err := weir.New(weir.Config{Rules: []weir.Rule{rule}, SweepInterval: -1})
		require.NoError(t, err)
		step, r, verdicts := start(t, l), rand.New(rand.NewPCG(1, 1)), map[bool]int{}
		for range 500 {
			time.Sleep(time.Duration(r.IntN(8)/7) * pause)
			verdicts[step()]++
		}
		require.Len(t, verdicts, 2)
	})
}

func TestMigratingFromRate(t *testing.T) {
	// Half seconds keep the peer's floating point exact.
	inStep(t, weir.TokenBucket(10, time.Second, 20), time.Second/2, func(t *testing.T, l *weir.Limiter) func() bool {
		old := rate.NewLimiter(10, 20)
		return func() bool {
			allowed := old.Allow()
			require.Equal(t, allowed, l.Allow(""))
			require.EqualValues(t, old.Tokens(), l.Peek("", 0).Remaining)
			return allowed
		}
	})
}

func TestMigratingFromThrottled(t *testing.T) {
	inStep(t, weir.TokenBucket(20, time.Minute, 6), 7*time.Second, func(t *testing.T, l *weir.Limiter) func() bool {
		store, err := memstore.NewCtx(0)
		require.NoError(t, err)
		old, err := throttled.NewGCRARateLimiterCtx(store, throttled.RateQuota{MaxRate: throttled.PerMin(20), MaxBurst: 5})
		require.NoError(t, err)
		return func() bool {
			limited, want, err := old.RateLimitCtx(t.Context(), "k", 1)
			require.NoError(t, err)
			d := l.Take("k", 1)
			require.Equal(t, limited, !d.Allowed)
			want.RetryAfter = max(want.RetryAfter, 0)
			require.Equal(t, want, throttled.RateLimitResult{
				Limit: int(d.Limit), Remaining: int(d.Remaining), ResetAfter: d.ResetAfter, RetryAfter: d.RetryAfter,
			})
			return d.Allowed
		}
	})
}

func TestMigratingFromHTTPRate(t *testing.T) {
	inStep(t, weir.SlidingWindow(10, time.Minute), 13*time.Second, func(t *testing.T, l *weir.Limiter) func() bool {
		old := httprate.NewRateLimiter(10, time.Minute)
		return func() bool {
			allowed := !old.OnLimit(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil), "k")
			if d := l.Take("k", 1); d.Allowed != allowed {
				// The peer rounded down. Charge weir too, to keep them in step.
				require.True(t, allowed)
				require.Zero(t, d.Remaining)
				l.Settle("k", l.Take("k", 0), 1)
			}
			return allowed
		}
	})
}
