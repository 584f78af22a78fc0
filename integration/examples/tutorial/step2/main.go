// Step2 is the program of docs/tutorial.md once it has middleware.
package main

import (
	"fmt"
	"log"
	"net/http"
	"os"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

func main() {
	rule := weir.TokenBucket(3, time.Hour, 3)
	limiter, err := weir.New(weir.Config{Rules: []weir.Rule{rule}})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()

	limit, err := httplimit.Middleware(httplimit.Config{
		Backend: limiter,
		Key:     httplimit.Header("X-Tenant", nil),
	})
	if err != nil {
		log.Fatal(err)
	}
	hello := func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "hello") }
	log.Fatal(http.ListenAndServe(os.Args[1], limit(http.HandlerFunc(hello))))
}
