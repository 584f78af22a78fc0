package weir_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/weirtest"
)

func newStillLimiter(rules ...weir.Rule) *weir.Limiter {
	l, err := weir.New(weir.Config{Rules: rules, Clock: new(weirtest.Clock)})
	if err != nil {
		log.Fatal(err)
	}
	return l
}

// A ticket holds an estimate of a call's cost, and its place among the calls in progress.
func ExampleAcquire() {
	tokens := newStillLimiter(weir.TokenBucket(10_000, time.Minute, 10_000))
	defer tokens.Close()
	streams := newStillLimiter(weir.Concurrency(5, time.Minute))
	defer streams.Close()

	ticket, err := weir.Acquire(context.Background(),
		weir.Claim{Backend: tokens, Key: "acme", N: 4000},
		weir.Claim{Backend: streams, Key: "acme", N: 1},
	)
	if err != nil || !ticket.Allowed {
		return
	}
	defer func() {
		if err := ticket.Release(); err != nil {
			log.Print(err)
		}
	}()

	const used = 1250 // by the call, which may run for longer than the hold
	if err := ticket.Settle(0, used); err != nil {
		log.Print(err)
	}
	fmt.Println(tokens.Peek("acme", 0).Remaining, "tokens and", streams.Peek("acme", 0).Remaining, "streams left")
	// Output: 8750 tokens and 4 streams left
}

// Work that can wait leaves part of a bucket for work that cannot.
func ExampleClaim_leave() {
	upstream := newStillLimiter(weir.TokenBucket(10, time.Second, 10))
	defer upstream.Close()

	for _, claim := range []weir.Claim{
		{Backend: upstream, Key: "api", N: 1, Leave: 7}, // a batch job
		{Backend: upstream, Key: "api", N: 1},           // a customer
	} {
		passed := 0
		for range 100 {
			if d, err := weir.TakeAll(context.Background(), claim); err == nil && d.Allowed {
				passed++
			}
		}
		fmt.Println(passed, "passed")
	}
	// Output:
	// 3 passed
	// 7 passed
}

// This wrapper gives keys a prefix and logs denials. It can wait, reserve and report usage,
// and its claims are decided together with others, with no code for any of that.
func ExampleWrap() {
	limiter := newStillLimiter(weir.FixedWindow(1, time.Hour))
	defer limiter.Close()

	europe := weir.Wrap(limiter, func(ctx context.Context, c *weir.Call) {
		key := c.Key
		c.Key = "eu/" + key
		c.Next(ctx)
		if c.Op == weir.OpTake && c.Err == nil && !c.Decision.Allowed {
			fmt.Println(key, "was denied")
		}
	})

	ctx := context.Background()
	for range 2 {
		if _, err := europe.TakeContext(ctx, "alice", 1); err != nil {
			log.Fatal(err)
		}
	}
	usage, err := europe.UsageContext(ctx, "alice")
	fmt.Println(usage[0].Remaining, limiter.Peek("eu/alice", 0).Remaining, err)
	// Output:
	// alice was denied
	// 0 0 <nil>
}
