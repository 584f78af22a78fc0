package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"sync"
	"time"
)

// requestsEach is what a client sends to each gateway: alone, its whole limit.
const requestsEach = limit

func demonstrate(ctx context.Context, serverName string) error {
	dir, err := os.MkdirTemp("", "weir-fleet")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	server, err := startServer(ctx, serverName, dir)
	if err != nil {
		return err
	}
	defer server.stop()
	fmt.Println("server ", server)

	var fleet []*process
	for range gateways {
		g, err := startGateway(ctx, server.url)
		if err != nil {
			return err
		}
		defer g.stop()
		fmt.Println("gateway", g)
		fleet = append(fleet, g)
	}

	fmt.Printf("\nThe rule is %v. Each client sends %d requests to every gateway.\n\n", rule, requestsEach)
	if err := round(ctx, fleet, "/direct", "alice", "asking the server each time"); err != nil {
		return err
	}
	if err := round(ctx, fleet, "/leased", "bob", "with leases"); err != nil {
		return err
	}
	server.stop()
	return round(ctx, fleet, "/leased", "carol", "with the server killed")
}

// round sends a client's requests to all the gateways at once, and prints how
// many passed.
func round(ctx context.Context, fleet []*process, path, client, title string) error {
	passed, errs := make([]int, len(fleet)), make([]error, len(fleet))
	var wg sync.WaitGroup
	for i, g := range fleet {
		wg.Go(func() { passed[i], errs[i] = send(ctx, g.url+path, client) })
	}
	wg.Wait()
	if err := errors.Join(errs...); err != nil {
		return err
	}
	total := 0
	for _, n := range passed {
		total += n
	}
	fmt.Printf("%-36s %3d of %d passed, by gateway %v\n", client+", "+title+":", total, len(fleet)*requestsEach, passed)
	if total > limit {
		return fmt.Errorf("%d requests passed, but the limit is %d", total, limit)
	}
	return nil
}

func send(ctx context.Context, url, client string) (passed int, err error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodHead, url, nil)
	if err != nil {
		return 0, err
	}
	req.Header.Set(clientHeader, client)
	for range requestsEach {
		res, err := http.DefaultClient.Do(req)
		if err != nil {
			return 0, err
		}
		res.Body.Close()
		switch res.StatusCode {
		case http.StatusOK:
			passed++
		case http.StatusTooManyRequests:
		default:
			return 0, fmt.Errorf("%s answered %s", url, res.Status)
		}
	}
	return passed, nil
}
