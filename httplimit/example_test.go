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
