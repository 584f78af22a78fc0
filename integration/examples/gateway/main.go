// Command gateway meters calls to a language model for several tenants. policy.yaml has their
// limits: plans, an override, and one ceiling for the upstream that they share fairly. Tokens are
// estimated first, and settled once the answer has been streamed. The file also says whether
// the counts are saved in a directory or shared through Redis.
//
//	cd integration/examples/gateway && go build && ./gateway &
//	curl -i -u acme:change-me -d '{"prompt": "hello there", "max_tokens": 50}' 127.0.0.1:8080/v1/completions
//	curl -u acme:change-me 127.0.0.1:8080/usage
//	pkill -HUP gateway   # after editing policy.yaml
//
// limits.go has all the code about limiting.
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"
)

func main() {
	policy := flag.String("policy", "policy.yaml", "the file of limits")
	tenants := flag.String("tenants", "tenants.json", "the file of tenants, with their secrets and plans")
	listen := flag.String("listen", "127.0.0.1:8080", "the address for tenants")
	upstream := flag.String("upstream", "", "the model's URL for streamed completions; without one, a stand-in repeats the prompt")
	flag.Parse()
	if err := run(*policy, *tenants, *listen, *upstream); err != nil {
		log.Fatal(err)
	}
}

func run(policyFile, tenantsFile, listen, upstream string) (err error) {
	g := &gateway{upstream: upstream}
	if g.tenants, err = readTenants(tenantsFile); err != nil {
		return err
	}
	if upstream == "" {
		if g.upstream, err = startStandIn(); err != nil {
			return err
		}
	}
	if g.limits, err = openLimits(policyFile); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, g.limits.Close()) }()
	return serve(listen, g.routes(), g.limits.reload)
}

// serve calls reload at each SIGHUP. After SIGTERM or Ctrl-C it returns once the requests under
// way have ended.
func serve(addr string, handler http.Handler, reload func() error) error {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return err
	}
	server, failed := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second}, make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	for {
		select {
		case err := <-failed:
			return err
		case s := <-signals:
			if s != syscall.SIGHUP {
				grace, cancel := context.WithTimeout(context.Background(), 20*time.Second)
				defer cancel()
				return server.Shutdown(grace)
			}
			if err := reload(); err != nil {
				log.Printf("nothing has changed: %v", err)
			} else {
				log.Print("reloaded")
			}
		}
	}
}
