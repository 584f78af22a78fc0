// Step5 is the program of docs/tutorial.md once it has Redis.
package main

import (
	"fmt"
	"log"
	"net/http"
	"os"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/fair"
	"github.com/weir/weir/httplimit"
)

func main() {
	rule := weir.TokenBucket(3, time.Hour, 3)
	limiter, err := redislimit.Dial(os.Getenv("REDIS_URL"), redislimit.Config{Prefix: "tenants", Rules: []weir.Rule{rule}})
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

	ceiling, err := limiter.Sibling("upstream", weir.TokenBucket(10, time.Hour, 10))
	if err != nil {
		log.Fatal(err)
	}
	defer ceiling.Close()
	upstream, err := fair.New(ceiling, fair.Config{})
	if err != nil {
		log.Fatal(err)
	}

	limit, err := httplimit.Middleware(httplimit.Config{
		Claims: func(r *http.Request) ([]weir.Claim, error) {
			own := ownLimit(r)
			return []weir.Claim{own, {Backend: upstream, Key: own.Key, N: 1}}, nil
		},
		Hidden: func(c weir.Claim) bool { return c.Backend == upstream },
	})
	if err != nil {
		log.Fatal(err)
	}
	hello := func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "hello") }
	log.Fatal(http.ListenAndServe(os.Args[1], limit(http.HandlerFunc(hello))))
}
