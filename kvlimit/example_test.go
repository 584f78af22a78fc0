package kvlimit_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/weir/weir/kvlimit"
	"github.com/weir/weir/weirtest"
)

func ExampleLimiter_Check() {
	perMinute := 2
	limiter, err := kvlimit.New(kvlimit.Config{
		PerMinute: &perMinute,
		Clock:     weirtest.NewClock(time.Now()), // stopped, for a steady output
	})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()

	for range 3 {
		result, err := limiter.Check(context.Background(), "203.0.113.9", "curl/8.5.0")
		if err != nil {
			log.Fatal(err)
		}
		fmt.Printf("%+v\n", result)
	}
	// Output:
	// {Allowed:true RetryAfterSeconds:0}
	// {Allowed:true RetryAfterSeconds:0}
	// {Allowed:false RetryAfterSeconds:60}
}

func ExampleConfigFromEnv() {
	config, err := kvlimit.ConfigFromEnv()
	if err != nil {
		log.Fatal(err)
	}
	limiter, err := kvlimit.New(config) // set config.Store first, to share the counts
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()
}

// One address gets the budgets of four clients, however it varies its User-Agent.
func ExampleLimiter_Middleware() {
	perMinute := 1
	limiter, err := kvlimit.New(kvlimit.Config{
		PerMinute: &perMinute,
		Clock:     weirtest.NewClock(time.Now()), // stopped, for a steady output
	})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()
	limit, err := limiter.Middleware(kvlimit.MiddlewareConfig{})
	if err != nil {
		log.Fatal(err)
	}

	mux := http.NewServeMux()
	mux.Handle("POST /contact", limit(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintln(w, "Thank you.")
	})))

	for _, ua := range []string{"one", "two", "three", "four", "five"} {
		r, w := httptest.NewRequest(http.MethodPost, "/contact", nil), httptest.NewRecorder()
		r.Header.Set("User-Agent", ua)
		mux.ServeHTTP(w, r)
		fmt.Println(ua, w.Code)
	}
	// Output:
	// one 200
	// two 200
	// three 200
	// four 200
	// five 429
}
