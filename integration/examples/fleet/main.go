// Command fleet shows one limit holding across three gateways. It starts a
// Redis or Valkey server and three gateway processes on loopback, sends them
// traffic, prints what each let through, and stops them all.
//
//	go -C integration run ./examples/fleet
//
// gateway.go is the part to copy.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
)

func main() {
	server := flag.String("server", "", "`program` to run as the server (default redis-server, else valkey-server)")
	url := flag.String("gateway", "", "only run one gateway, on the server at this `URL`")
	flag.Parse()
	if err := run(*server, *url); err != nil {
		fmt.Fprintln(os.Stderr, "fleet:", err)
		os.Exit(1)
	}
}

func run(server, url string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	signal.Ignore(syscall.SIGPIPE) // a closed standard output must not skip the cleaning up
	if url != "" {
		return gateway(ctx, url)
	}
	return demonstrate(ctx, server)
}
