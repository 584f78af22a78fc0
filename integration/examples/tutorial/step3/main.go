// Step3 is the program of docs/tutorial.md once it has plans.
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

	pro, err := weir.WithRules(limiter, weir.TokenBucket(10, time.Hour, 10))
	if err != nil {
		log.Fatal(err)
	}
	ownLimit := func(r *http.Request) weir.Claim {
		claim := weir.Claim{Backend: limiter, Key: r.Header.Get("X-Tenant"), N: 1}
		if r.Header.Get("X-Plan") == "pro" {
			claim.Backend = pro
		}
		return claim
	}

	limit, err := httplimit.Middleware(httplimit.Config{
		Claims: func(r *http.Request) ([]weir.Claim, error) {
			return []weir.Claim{ownLimit(r)}, nil
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	hello := func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "hello") }
	log.Fatal(http.ListenAndServe(os.Args[1], limit(http.HandlerFunc(hello))))
}
