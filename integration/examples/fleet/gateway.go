package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/fleet"
	"github.com/weir/weir/httplimit"
)

const (
	gateways     = 3
	limit        = 300
	clientHeader = "X-Client" // a real gateway would authenticate it
	listening    = "listening on "
)

// A log has no window to end, and refills nothing, while the example runs.
var rule = weir.SlidingLog(limit, time.Hour)

// gateway serves until ctx ends. Its two paths draw on the same limit: /direct
// asks the server about every request, and /leased decides most in memory.
func gateway(ctx context.Context, url string) error {
	shared, err := redislimit.Dial(url, redislimit.Config{Prefix: "api", Rules: []weir.Rule{rule}})
	if err != nil {
		return err
	}
	defer shared.Close()

	guard, err := fleet.NewGuard(shared, fleet.GuardConfig{Nodes: gateways, Timeout: 500 * time.Millisecond})
	if err != nil {
		return err
	}
	defer guard.Close()

	leases, err := fleet.NewLeases(guard, fleet.LeaseConfig{})
	if err != nil {
		return err
	}
	defer leases.Close()

	mux := http.NewServeMux()
	for path, backend := range map[string]weir.Backend{"/direct": guard, "/leased": leases} {
		limited, err := httplimit.Middleware(httplimit.Config{Backend: backend, Key: client})
		if err != nil {
			return err
		}
		mux.Handle(path, limited(http.HandlerFunc(hello)))
	}
	return serve(ctx, mux)
}

func client(r *http.Request) (string, error) { return r.Header.Get(clientHeader), nil }

func hello(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "hello") }

func serve(ctx context.Context, h http.Handler) error {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	fmt.Printf("%shttp://%s\n", listening, listener.Addr())
	server := &http.Server{Handler: h, ReadHeaderTimeout: 10 * time.Second}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
