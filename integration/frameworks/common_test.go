package frameworks_test

import (
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/weirtest"
)

// newLimiter allows two requests a minute, on a clock that stands still.
func newLimiter() *weir.Limiter {
	limiter, err := weir.New(weir.Config{
		Rules: []weir.Rule{weir.TokenBucket(2, time.Minute, 2).Named("api")},
		Clock: weirtest.NewClock(time.Unix(1_800_000_000, 0)),
	})
	check(err)
	return limiter
}

func newMiddleware(limiter *weir.Limiter) (func(http.Handler) http.Handler, error) {
	clientIP, err := httplimit.ClientIP(httplimit.IPConfig{TrustedProxies: []string{"127.0.0.1"}})
	if err != nil {
		return nil, err
	}
	limit, err := httplimit.Middleware(httplimit.Config{Backend: limiter, Key: clientIP})
	return limit, err
}

// visit serves h for visitURL.
func visit(h http.Handler) {
	server := httptest.NewServer(h)
	defer server.Close()
	visitURL(server.URL)
}

// visitURL acts as a proxy for two clients. The first makes three requests,
// forging a different address before its own in each.
func visitURL(url string) {
	for i, client := range []string{"192.0.2.1", "192.0.2.1", "192.0.2.1", "192.0.2.2"} {
		req, err := http.NewRequest(http.MethodGet, url, nil)
		check(err)
		req.Close = true
		req.Header["X-Forwarded-For"] = []string{fmt.Sprint("198.51.100.", i), client}
		res, err := http.DefaultClient.Do(req)
		check(err)
		body, err := io.ReadAll(res.Body)
		check(err)
		check(res.Body.Close())
		if res.StatusCode == http.StatusTooManyRequests && json.Valid(body) {
			body = []byte(res.Header.Get("Content-Type") + " retry " + res.Header.Get("Retry-After"))
		}
		fmt.Println(client, res.StatusCode, res.Header.Get("RateLimit"), string(body))
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
