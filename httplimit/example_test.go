package httplimit_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

func ExampleMiddleware() {
	limiter, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(2, time.Hour, 2)}})
	if err != nil {
		log.Fatal(err)
	}
	limit, err := httplimit.Middleware(httplimit.Config{Backend: limiter})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = limiter.Close() }()

	handler := limit(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusNoContent)
	}))

	for range 3 {
		w := httptest.NewRecorder()
		handler.ServeHTTP(w, httptest.NewRequestWithContext(context.Background(), http.MethodGet, "/", nil))
		fmt.Println(w.Code)
	}
	// Output:
	// 204
	// 204
	// 429
}

func perMinute(name string, limit int64) *weir.Limiter {
	rule := weir.TokenBucket(limit, time.Minute, limit).Named(name)
	limiter, err := weir.New(weir.Config{Rules: []weir.Rule{rule}})
	if err != nil {
		log.Fatal(err)
	}
	return limiter
}

// Each customer has a plan, and all share a ceiling that they are not told of.
func ExampleMiddleware_plans() {
	plan, ceiling := perMinute("free", 60), perMinute("ceiling", 10)
	customer := httplimit.Header("X-Api-Key", nil)
	limit, err := httplimit.Middleware(httplimit.Config{
		Claims: func(r *http.Request) ([]weir.Claim, error) {
			key, err := customer(r)
			return []weir.Claim{{Backend: plan, Key: key, N: 1}, {Backend: ceiling, N: 1}}, err
		},
		Hidden: func(c weir.Claim) bool { return c.Backend == ceiling },
	})
	if err != nil {
		log.Fatal(err)
	}

	w := httptest.NewRecorder()
	limit(http.NotFoundHandler()).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
	fmt.Println(w.Header().Get("RateLimit"))
	fmt.Println(w.Header().Get("RateLimit-Policy"))
	// Output:
	// "free";r=59;t=1
	// "free";q=60;w=60
}

// Only failed logins count.
func ExampleMiddleware_failures() {
	limit, err := httplimit.Middleware(httplimit.Config{
		Backend: perMinute("login", 1),
		Refund:  func(status int) bool { return status < 400 },
	})
	if err != nil {
		log.Fatal(err)
	}
	login := limit(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/right" {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		fmt.Fprintln(w, "welcome")
	}))

	for _, attempt := range []string{"/right", "/right", "/wrong", "/right"} {
		w := httptest.NewRecorder()
		login.ServeHTTP(w, httptest.NewRequest(http.MethodPost, attempt, nil))
		fmt.Println(w.Code)
	}
	// Output:
	// 200
	// 200
	// 401
	// 429
}

func ExampleClientIP() {
	key, err := httplimit.ClientIP(httplimit.IPConfig{TrustedProxies: []string{"10.0.0.0/8"}})
	if err != nil {
		log.Fatal(err)
	}
	// The client wrote the first entry, and the proxy added the second.
	fmt.Println(key(&http.Request{RemoteAddr: "10.0.0.1:4000", Header: http.Header{"X-Forwarded-For": {"192.0.2.9, 203.0.113.7"}}}))
	// Output: 203.0.113.7 <nil>
}

// A server without net/http's types uses the parts of the middleware.
func ExampleReporter() {
	var (
		limiter  = perMinute("api", 20)
		resolver httplimit.IPResolver
		reporter httplimit.Reporter
	)
	d := limiter.Take(resolver.Key("[2001:db8::1]:4000", nil), 1)
	reporter.Headers(limiter, d, func(name, value string) { fmt.Printf("%s: %s\n", name, value) })
	// Output:
	// Ratelimit: "api";r=19;t=3
	// Ratelimit-Policy: "api";q=20;w=60
}

func ExampleDeny() {
	w := httptest.NewRecorder()
	httplimit.Deny(w, weir.Decision{RetryAfter: time.Minute})
	fmt.Println(w.Code, w.Header().Get("Retry-After"))
	// Output: 429 60
}

// A request is charged an estimate of its tokens, and the handler then gives the real number.
func ExampleSettle() {
	requests, tokens := perMinute("requests", 60), perMinute("tokens", 6000)
	limit, err := httplimit.Middleware(httplimit.Config{
		Claims: func(r *http.Request) ([]weir.Claim, error) {
			user := r.Header.Get("X-User")
			return []weir.Claim{{Backend: requests, Key: user, N: 1}, {Backend: tokens, Key: user, N: 4000}}, nil
		},
		Receipts: true,
	})
	if err != nil {
		log.Fatal(err)
	}
	handler := limit(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		fmt.Println(httplimit.Decisions(r.Context())[1].Limit, "tokens a minute")
		used := int64(1500) // as the model reports
		if err := httplimit.Settle(r.Context(), 1, used); err != nil {
			log.Print(err)
		}
	}))

	w := httptest.NewRecorder()
	handler.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
	fmt.Println(w.Header().Values("RateLimit"))
	fmt.Println("room for another:", tokens.Peek("", 4000).Allowed)
	// Output:
	// 6000 tokens a minute
	// ["requests";r=59;t=1 "tokens";r=2000;t=1]
	// room for another: true
}

// Health checks are never limited, and a client that exceeds the limit is shut out for an hour.
func ExampleExempt() {
	exempt, err := httplimit.Exempt(httplimit.ExemptConfig{Preflights: true, Paths: []string{"/health"}})
	if err != nil {
		log.Fatal(err)
	}
	limit, err := httplimit.Middleware(httplimit.Config{
		Backend: perMinute("api", 1),
		Exempt:  exempt,
		Ban:     func(weir.Claim) time.Duration { return time.Hour },
	})
	if err != nil {
		log.Fatal(err)
	}

	for _, path := range []string{"/api", "/api", "/health"} {
		w := httptest.NewRecorder()
		limit(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})).ServeHTTP(w, httptest.NewRequest(http.MethodGet, path, nil))
		fmt.Println(path, w.Code, w.Header().Values("Retry-After"))
	}
	// Output:
	// /api 200 []
	// /api 429 [3600]
	// /health 200 []
}
