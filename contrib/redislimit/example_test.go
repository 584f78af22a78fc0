package redislimit_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
)

func ExampleDial() {
	limiter, err := redislimit.Dial("redis://localhost:6379", redislimit.Config{
		Rules:  []weir.Rule{weir.FixedWindow(1000, 24*time.Hour).Named("daily")},
		Prefix: "api",
	})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()

	ctx, cancel := context.WithTimeout(context.Background(), 50*time.Millisecond)
	defer cancel()
	d, err := limiter.TakeContext(ctx, "customer-42", 1)
	fmt.Println(d.Allowed, d.Remaining, err)
}

func ExampleNewGoRedis() {
	client := redis.NewClient(&redis.Options{Addr: "localhost:6379"})
	defer client.Close()

	limiter, err := redislimit.NewGoRedis(client, redislimit.Config{
		Rules:  []weir.Rule{weir.TokenBucket(10, time.Second, 20)},
		Prefix: "api",
	})
	if err != nil {
		log.Print(err)
		return
	}
	defer limiter.Close()
	fmt.Println(limiter.Rules())
}
