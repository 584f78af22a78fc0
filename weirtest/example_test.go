package weirtest_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/weirtest"
)

func ExampleClock() {
	var clock weirtest.Clock
	limiter, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, time.Hour, 1)}, Clock: &clock})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = limiter.Close() }()

	fmt.Println(limiter.Allow("alice"), limiter.Allow("alice"))
	clock.Advance(time.Hour)
	fmt.Println(limiter.Allow("alice"))
	// Output:
	// true false
	// true
}

func ExampleClock_WaitForSleepers() {
	var clock weirtest.Clock
	woke := make(chan time.Time)
	go func() { woke <- <-clock.After(time.Minute) }()

	if err := clock.WaitForSleepers(context.Background(), 1); err != nil {
		log.Fatal(err)
	}
	clock.Advance(time.Minute)
	fmt.Println(<-woke)
	// Output: 2026-01-01 00:01:00 +0000 UTC
}
