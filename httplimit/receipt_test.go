package httplimit_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

func TestSettledClaimCostsWhatTheHandlerSays(t *testing.T) {
	for _, rule := range []string{"100/min", "100/min fixed", "100/min log"} {
		for _, cost := range []int64{0, 15, 40, 70} {
			for _, order := range []string{"no refund", "settle first", "refund first"} {
				requests, _ := limiterOf(t, "10/min")
				tokens, _ := limiterOf(t, rule)
				ctx, cancel := context.WithCancel(t.Context())
				guarding(t, httplimit.Config{
					Claims:   claiming(weir.Claim{Backend: requests, N: 1}, weir.Claim{Backend: &settleLog{Backend: tokens}, N: 40}),
					Receipts: true,
					Refund:   func(int) bool { return order != "no refund" },
				}, func(w http.ResponseWriter, r *http.Request) {
					cancel() // the client has gone
					if order == "refund first" {
						w.WriteHeader(http.StatusBadGateway)
					}
					assert.NoError(t, httplimit.Settle(r.Context(), 1, cost))
					assert.ErrorContains(t, httplimit.Settle(r.Context(), 1, 0), "settled already")
					_, _ = w.Write(nil)
				}).ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil))

				assert.Equal(t, 100-cost, tokens.Peek("", 1).Remaining, "%s, %s", rule, order)
				assert.Equal(t, order != "no refund", requests.Peek("", 10).Allowed, order)
			}
		}
	}
}

func TestHandlerReadsItsDecisions(t *testing.T) {
	a, _ := limiterOf(t, "a=10/min log")
	b, _ := limiterOf(t, "b=1/min log")
	var got []weir.Decision
	record(guarding(t, httplimit.Config{Claims: claiming(weir.Claim{Backend: a, N: 3}, weir.Claim{Backend: b, N: 1}), Receipts: true},
		func(_ http.ResponseWriter, r *http.Request) {
			clear(httplimit.Decisions(r.Context()))
			got = httplimit.Decisions(r.Context())
		}), someone, "/")
	require.Len(t, got, 2)
	assert.Equal(t, []string{"a", "b"}, []string{got[0].Rule, got[1].Rule})
	assert.EqualValues(t, 7, got[0].Remaining)
	assert.Zero(t, got[1].RetryAfter)
}

func TestUnchargedRequestHasNothingToSettle(t *testing.T) {
	l, _ := limiterOf(t, "1/min")
	shadowed := &settleLog{Backend: cannedBackend{decision: weir.Decision{Allowed: true, Reason: weir.ReasonLimited}}}
	for name, c := range map[string]httplimit.Config{
		"exempt":      {Backend: l, Exempt: func(*http.Request) bool { return true }},
		"no claims":   {Claims: claiming()},
		"failed open": {Backend: cannedBackend{err: io.EOF}, FailOpen: true},
		"shadow":      {Backend: shadowed},
	} {
		c.Receipts = true
		err := io.ErrNoProgress
		record(guarding(t, c, func(_ http.ResponseWriter, r *http.Request) { err = httplimit.Settle(r.Context(), 0, 5) }), someone, "/")
		assert.NoError(t, err, name)
	}
	assert.True(t, l.Allow("192.0.2.1"))
	assert.Empty(t, shadowed.deltas)
}

func TestBadSettleChangesNothing(t *testing.T) {
	rate, _ := limiterOf(t, "10/min")
	streams, _ := limiterOf(t, "2/min concurrent")
	claims := claiming(weir.Claim{Backend: rate, N: 4}, weir.Claim{Backend: streams, N: 1}, weir.Claim{Backend: &settleLog{Backend: rate, err: io.EOF}, Key: "k", N: 1})
	w := record(guarding(t, httplimit.Config{Claims: claims, Receipts: true}, func(w http.ResponseWriter, r *http.Request) {
		assert.ErrorContains(t, httplimit.Settle(t.Context(), 0, 1), "set Config.Receipts")
		assert.ErrorContains(t, httplimit.Settle(r.Context(), 0, -1), "not the difference")
		assert.ErrorContains(t, httplimit.Settle(r.Context(), 3, 1), "from 0 to 2")
		assert.ErrorContains(t, httplimit.Settle(r.Context(), -1, 1), "no claim -1")
		assert.ErrorContains(t, httplimit.Settle(r.Context(), 1, 0), "concurrency rule")
		assert.ErrorIs(t, httplimit.Settle(r.Context(), 2, 0), io.EOF)
		assert.EqualValues(t, 1, streams.Peek("", 1).Remaining)
		w.WriteHeader(http.StatusNoContent)
	}), someone, "/")
	assert.Equal(t, http.StatusNoContent, w.Code)
	assert.EqualValues(t, 6, rate.Peek("", 1).Remaining)
	assert.Nil(t, httplimit.Decisions(t.Context()))
}

func TestEachClaimIsSettledOnceByItsOwnDecision(t *testing.T) {
	a, _ := limiterOf(t, "10/min fixed")
	b, clock := limiterOf(t, "10/min fixed")
	clock.Advance(time.Hour) // only its own Decision finds b's window
	record(guarding(t, httplimit.Config{Claims: claiming(weir.Claim{Backend: a, N: 5}, weir.Claim{Backend: b, N: 5}), Receipts: true, Refund: succeeded},
		func(_ http.ResponseWriter, r *http.Request) {
			assert.NoError(t, httplimit.Settle(r.Context(), 0, 2))
			assert.NoError(t, httplimit.Settle(r.Context(), 1, 3))
			assert.ErrorContains(t, httplimit.Settle(r.Context(), 0, 2), "settled already")
		}), someone, "/")
	assert.EqualValues(t, 8, a.Peek("", 1).Remaining)
	assert.EqualValues(t, 7, b.Peek("", 1).Remaining)
}

func TestReceiptsLeaveNoUploadedFileAndShowThePattern(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	files := func() int {
		all, err := os.ReadDir(dir)
		assert.NoError(t, err)
		return len(all)
	}
	mux := http.NewServeMux()
	mux.HandleFunc("/{name}", func(_ http.ResponseWriter, r *http.Request) {
		assert.NoError(t, r.ParseMultipartForm(0))
		assert.Equal(t, 1, files())
	})
	l, _ := limiterOf(t, "10/min")
	h := guarding(t, httplimit.Config{Backend: l, Receipts: true}, mux.ServeHTTP)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h.ServeHTTP(w, r)
		assert.Equal(t, "/{name}", r.Pattern)
	}))
	res, err := server.Client().Post(server.URL+"/a", "multipart/form-data; boundary=b",
		strings.NewReader("--b\r\nContent-Disposition: form-data; name=f; filename=f\r\n\r\nhello\r\n--b--\r\n"))
	require.NoError(t, err)
	require.NoError(t, res.Body.Close())
	server.Close() // waits for the request to be cleaned up
	assert.Zero(t, files())
}
