package frameworks_test

import (
	"net/http"

	"github.com/go-chi/chi/v5"
)

func Example_chi() {
	limiter := newLimiter()
	defer limiter.Close()
	limit, err := newMiddleware(limiter)
	check(err)

	router := chi.NewRouter()
	router.Use(limit)
	router.Get("/", func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte("hello")) })

	visit(router)
	// Output:
	// 192.0.2.1 200 "api";r=1;t=30 hello
	// 192.0.2.1 200 "api";r=0;t=30 hello
	// 192.0.2.1 429 "api";r=0;t=30 application/problem+json retry 30
	// 192.0.2.2 200 "api";r=1;t=30 hello
}
