package grpclimit_test

import (
	"context"
	"log"
	"strings"
	"time"

	"google.golang.org/grpc"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/grpclimit"
)

func Example() {
	limiter, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(10, time.Second, 20)}})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()

	// Each client has a budget for each method. Streamed messages are paced.
	config := grpclimit.Config{
		Backend:  limiter,
		Key:      grpclimit.Join(grpclimit.Peer, grpclimit.Method),
		Messages: grpclimit.MessagesWait,
	}
	unary, err := grpclimit.UnaryServerInterceptor(config)
	if err != nil {
		log.Fatal(err)
	}
	stream, err := grpclimit.StreamServerInterceptor(config)
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(unary), grpc.ChainStreamInterceptor(stream))
	defer server.Stop()
	// Output:
}

func ExampleConfig_claims() {
	plan, err := weir.New(weir.Config{Rules: []weir.Rule{weir.FixedWindow(1000, time.Hour).Named("plan")}})
	if err != nil {
		log.Fatal(err)
	}
	ceiling, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(500, time.Second, 500).Named("server")}})
	if err != nil {
		log.Fatal(err)
	}
	apiKey := grpclimit.Metadata("x-api-key")
	unary, err := grpclimit.UnaryServerInterceptor(grpclimit.Config{
		Claims: func(ctx context.Context, call grpclimit.Call) ([]weir.Claim, error) {
			if strings.HasPrefix(call.Method, "/grpc.health.v1.Health/") {
				return nil, nil // exempt
			}
			key, err := apiKey(ctx, call)
			return []weir.Claim{{Backend: plan, Key: key, N: 1}, {Backend: ceiling, N: 1}}, err
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(unary))
	defer server.Stop()
}
