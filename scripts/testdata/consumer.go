// Command consumer uses weir from another module, for install-check.sh.
package main

import (
	"log"
	"time"

	"github.com/weir/weir"
)

func main() {
	l, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, time.Hour, 1)}})
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	if first, second := l.Allow("key"), l.Allow("key"); !first || second {
		log.Fatalf("a burst of 1 answered %v then %v; want true then false", first, second)
	}
}
