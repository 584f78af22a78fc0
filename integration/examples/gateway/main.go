// Command gateway meters calls to a language model. Each customer has a plan, and
// perhaps overrides, for requests and tokens a minute and tokens a calendar month.
// Tokens are estimated first and settled afterwards. Usage survives a restart.
//
//	cd integration/examples/gateway && go run . -state /tmp/gateway
//	curl -i -u acme:change-me -d '{"prompt": "hello there", "max_tokens": 50}' 127.0.0.1:8080/v1/complete
//	curl 127.0.0.1:8081/usage/acme
//	curl -X DELETE 127.0.0.1:8081/usage/acme
//
// limits.go is the part to copy, with state.go and lock.go for its files.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"
)

func main() {
	path := flag.String("customers", "customers.json", "the file of plans and customers")
	state := flag.String("state", "state", "the directory that keeps usage across restarts")
	listen := flag.String("listen", "127.0.0.1:8080", "the address for customers")
	admin := flag.String("admin", "127.0.0.1:8081", "the address for operators, which checks no credentials")
	flag.Parse()
	if err := serve(*path, *state, *listen, *admin); err != nil {
		log.Fatal(err)
	}
}

// serve saves every minute, which bounds what a crash forgives, and again once the
// last request has been settled.
func serve(path, state, listen, admin string) error {
	c, err := readConfig(path)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(state, 0o700); err != nil {
		return err
	}
	locked, err := lock(filepath.Join(state, "lock")) // before the usage is read
	if err != nil {
		return err
	}
	defer locked.Close()
	g, err := newGateway(c, state, nil)
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	servers := []*http.Server{
		{Addr: listen, Handler: g.api(), ReadHeaderTimeout: 10 * time.Second},
		{Addr: admin, Handler: g.admin(), ReadHeaderTimeout: 10 * time.Second},
	}
	failed := make(chan error, len(servers))
	for _, server := range servers {
		go func() { failed <- server.ListenAndServe() }()
	}
	for tick := time.Tick(time.Minute); ; {
		select {
		case err := <-failed:
			return err
		case <-tick:
			if err := g.save(state); err != nil {
				log.Printf("saving usage: %v", err)
			}
		case <-ctx.Done():
			grace, cancel := context.WithTimeout(context.Background(), 20*time.Second)
			defer cancel()
			if err := errors.Join(servers[0].Shutdown(grace), servers[1].Shutdown(grace), g.save(state)); err != nil {
				return err
			}
			log.Printf("usage saved in %s", state)
			return nil
		}
	}
}

type config struct {
	Plans     map[string]limits
	Customers map[string]*customer
}

func readConfig(path string) (c config, err error) {
	file, err := os.Open(path)
	if err != nil {
		return c, err
	}
	defer file.Close()
	decoder := json.NewDecoder(file)
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&c); err != nil {
		return c, fmt.Errorf("reading %s: %w", path, err)
	}
	for name, cu := range c.Customers {
		if cu == nil || cu.Secret == "" {
			return c, fmt.Errorf("customer %q has no secret; give it one in %s", name, path)
		}
		if _, ok := c.Plans[cu.Plan]; !ok {
			return c, fmt.Errorf("customer %q has the unknown plan %q; use one of the plans in %s", name, cu.Plan, path)
		}
	}
	return c, nil
}
