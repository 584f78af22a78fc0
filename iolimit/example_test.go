package iolimit_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/iolimit"
)

func ExampleNewReader() {
	// Each user may upload 1 MiB a second, in bursts of 64 KiB.
	limiter, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1<<20, time.Second, 64<<10)}})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()

	upload := strings.NewReader(strings.Repeat("x", 100_000))
	fmt.Println(io.Copy(io.Discard, iolimit.NewReader(context.Background(), upload, limiter, "user-7")))
	// Output: 100000 <nil>
}

func ExampleNewWriter() {
	limiter, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1000, time.Second, 8)}})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()

	w := iolimit.NewWriter(context.Background(), os.Stdout, limiter, "user-7")
	fmt.Fprintln(w, "a write may be longer than the burst")
	// Output: a write may be longer than the burst
}
