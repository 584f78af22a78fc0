package httplimit_test

import (
	"context"
	"io"
	"math"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

func anHour(weir.Claim) time.Duration { return time.Hour }

func TestBanOutlastsTheRuleAndIsNotRenewed(t *testing.T) {
	l, clock := limiterOf(t, "3/min fixed")
	h := limited(t, httplimit.Config{Backend: l, Ban: anHour, Cost: func(*http.Request) int64 { return 2 }})
	require.Equal(t, http.StatusOK, record(h, someone, "/").Code)
	w := record(h, someone, "/")
	assert.Equal(t, "3600", w.Header().Get("Retry-After"))
	assert.Equal(t, `"default";r=0;t=3600`, w.Header().Get("RateLimit"))
	assert.Contains(t, w.Body.String(), `"retry_after":3600`)

	clock.Advance(59 * time.Minute)
	assert.Equal(t, "60", record(h, someone, "/").Header().Get("Retry-After"))
	assert.Equal(t, http.StatusOK, record(h, "192.0.2.2:1", "/").Code)
	clock.Advance(time.Minute)
	assert.Equal(t, http.StatusOK, record(h, someone, "/").Code)
}

func TestShortBanKeepsTheRulesWait(t *testing.T) {
	l, _ := limiterOf(t, "1/day fixed")
	h := limited(t, httplimit.Config{Backend: l, Ban: anHour})
	record(h, someone, "/")
	assert.Equal(t, "86400", record(h, someone, "/").Header().Get("Retry-After"))
}

func TestBanFallsOnlyOnClaimsThatExceedARule(t *testing.T) {
	l, _ := limiterOf(t, "1/min")
	slow, _ := limiterOf(t, "1/day token")
	for _, key := range []string{"spent", "hidden", "spared"} {
		require.True(t, l.Allow(key))
	}
	require.True(t, slow.Allow("spared"))
	claims := []weir.Claim{
		{Backend: slow, Key: "spared", N: 1}, {Backend: l, Key: "spent", N: 1}, {Backend: l, Key: "fresh", N: 1}, {Backend: l, Key: "hidden", N: 1},
		{Backend: l, Key: "spared", N: 1}, {Backend: cannedBackend{Backend: l, decision: weir.Decision{Reason: weir.ReasonLimited, Fallback: true}}, Key: "fallback", N: 1},
		{Backend: l, Key: "too dear", N: 2},
		{Backend: cannedBackend{Backend: l, decision: weir.Decision{Allowed: true, Reason: weir.ReasonLimited}}, Key: "shadowed", N: 1},
		{Backend: cannedBackend{Backend: l, decision: weir.Decision{Allowed: true, Reason: weir.ReasonBlocked}}, Key: "spent", N: 1},
	}
	record(limited(t, httplimit.Config{
		Claims: claiming(claims...),
		Hidden: func(c weir.Claim) bool { return c.Key == "hidden" },
		Ban: func(c weir.Claim) time.Duration {
			if c.Key == "spared" {
				return 0
			}
			return time.Hour
		},
	}), someone, "/")
	for _, c := range claims {
		assert.Equal(t, c.Key == "spent", l.Peek(c.Key, 1).Reason == weir.ReasonBlocked, c.Key)
	}
}

func TestHangingUpDoesNotAvoidABan(t *testing.T) {
	l, _ := limiterOf(t, "1/min")
	require.True(t, l.Allow("192.0.2.1"))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	limited(t, httplimit.Config{Backend: outboundBackend{Backend: l}, Ban: anHour}).
		ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil))
	assert.Equal(t, weir.ReasonBlocked, l.Peek("192.0.2.1", 1).Reason)
}

func TestOnlyARefusedWaitIsBanned(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := outboundLimiter(t, weir.TokenBucket(1, time.Minute, 1))
		require.True(t, l.Allow("192.0.2.1"))
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		limited(t, httplimit.Config{Backend: l, Ban: anHour, MaxWait: 2 * time.Minute}).
			ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil))
		assert.Equal(t, weir.ReasonLimited, l.Peek("192.0.2.1", 1).Reason)

		hurried, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		for _, step := range []struct {
			wait time.Duration
			want string
		}{{2 * time.Minute, "59"}, {time.Second, "3600"}} {
			w := httptest.NewRecorder()
			limited(t, httplimit.Config{Backend: l, Ban: anHour, MaxWait: step.wait}).
				ServeHTTP(w, httptest.NewRequestWithContext(hurried, http.MethodGet, "/", nil))
			assert.Equal(t, step.want, w.Header().Get("Retry-After"), "with a MaxWait of %v", step.wait)
		}
	})
}

func TestBanThatFailsIsReportedAndNotAnnounced(t *testing.T) {
	l, _ := limiterOf(t, "1/min")
	require.True(t, l.Allow("192.0.2.1"))
	var seen error
	w := record(limited(t, httplimit.Config{
		Backend: outboundBackend{Backend: l, blockErr: io.EOF}, Ban: anHour, OnError: func(_ *http.Request, err error) { seen = err },
	}), someone, "/")
	assert.Equal(t, "60", w.Header().Get("Retry-After"))
	assert.ErrorIs(t, seen, io.EOF)
}

func TestBanOnOneClaimIsNotLengthenedByAnotherOfItsKey(t *testing.T) {
	rate, clock := limiterOf(t, "1/min")
	streams, _ := limiterOf(t, "1/day concurrent")
	h := limited(t, httplimit.Config{Claims: claiming(weir.Claim{Backend: streams, Key: "k", N: 1}, weir.Claim{Backend: rate, Key: "k", N: 1}), Ban: anHour})
	require.NoError(t, rate.Block("k", time.Hour))
	require.True(t, streams.Allow("k"))
	clock.Advance(59 * time.Minute)
	assert.Equal(t, "60", record(h, someone, "/").Header().Get("Retry-After"))
	assert.Equal(t, weir.ReasonLimited, streams.Peek("k", 1).Reason)

	h = limited(t, httplimit.Config{Claims: claiming(weir.Claim{Backend: streams, Key: "k", N: 1}, weir.Claim{Backend: rate, Key: "other", N: 1}), Ban: anHour})
	require.NoError(t, rate.Block("other", time.Minute))
	assert.Equal(t, "3600", record(h, someone, "/").Header().Get("Retry-After"), "the ban of another key is no shelter")
}

func TestClaimThatWouldOnlyHaveWaitedIsNotBanned(t *testing.T) {
	paced, _ := limiterOf(t, "1/s")
	hourly, _ := limiterOf(t, "1/hour")
	daily, _ := limiterOf(t, "1/day token")
	claims := []weir.Claim{{Backend: paced, Key: "a", N: 1}, {Backend: hourly, Key: "b", N: 1}, {Backend: daily, Key: "c", N: 1}}
	h := limited(t, httplimit.Config{Claims: claiming(claims...), Ban: anHour, MaxWait: time.Minute})
	require.Equal(t, http.StatusOK, record(h, someone, "/").Code)
	require.Equal(t, http.StatusTooManyRequests, record(h, someone, "/").Code)
	assert.Equal(t, weir.ReasonLimited, paced.Peek("a", 1).Reason)
	assert.Equal(t, weir.ReasonBlocked, hourly.Peek("b", 1).Reason)
	assert.Equal(t, weir.ReasonBlocked, daily.Peek("c", 1).Reason)
}

func TestWaitForUnitsThatRunsOutIsBanned(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := outboundLimiter(t, weir.Concurrency(1, 24*time.Hour))
		require.True(t, l.Allow("192.0.2.1"))
		w := record(limited(t, httplimit.Config{Backend: l, Ban: anHour, MaxWait: time.Minute}), someone, "/")
		assert.Equal(t, "3600", w.Header().Get("Retry-After"))
	})
}

// A refusingWaiter gives its denial only in the error.
type refusingWaiter struct{ weir.Backend }

func (refusingWaiter) WaitContext(context.Context, string, int64) (weir.Decision, error) {
	return weir.Decision{}, &weir.WaitError{Decision: weir.Decision{Reason: weir.ReasonLimited, RetryAfter: time.Minute}}
}

func TestDenialInAWaitErrorIsBanned(t *testing.T) {
	l, _ := limiterOf(t, "1/min")
	w := record(limited(t, httplimit.Config{Backend: refusingWaiter{l}, Ban: anHour, MaxWait: time.Second}), someone, "/")
	assert.Equal(t, "3600", w.Header().Get("Retry-After"))
}

func TestLongestBanIsNever(t *testing.T) {
	l, _ := limiterOf(t, "1/min")
	require.True(t, l.Allow("192.0.2.1"))
	var got weir.Decision
	record(limited(t, httplimit.Config{
		Backend: l,
		Ban:     func(weir.Claim) time.Duration { return math.MaxInt64 },
		Denied:  func(_ http.ResponseWriter, _ *http.Request, d weir.Decision) { got = d },
	}), someone, "/")
	assert.Equal(t, weir.Never, got.RetryAfter)
}
