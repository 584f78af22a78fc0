// Step1 is the program of docs/tutorial.md once it has one limit.
package main

import (
	"fmt"
	"log"
	"time"

	"github.com/weir/weir"
)

func main() {
	rule := weir.TokenBucket(3, time.Hour, 3)
	limiter, err := weir.New(weir.Config{Rules: []weir.Rule{rule}})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()

	for _, tenant := range []string{"acme", "acme", "acme", "acme", "zenith"} {
		fmt.Println(tenant, limiter.Allow(tenant))
	}
}
