package main

import (
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/weir/weir/monitor"
	"github.com/weir/weir/policy"
)

// parseDebugListen returns the address to listen on, which must be loopback.
// It looks up no name, since one could resolve to anything.
func parseDebugListen(addr string) (string, error) {
	host, port, err := net.SplitHostPort(addr)
	if err != nil || !isPort(port) || !isLoopback(host) {
		return "", fmt.Errorf("--debug-listen is %q; the page shows clients' keys to anyone who can reach it, so write a loopback HOST:PORT, such as 127.0.0.1:8081", addr)
	}
	if strings.EqualFold(host, "localhost") {
		host = "127.0.0.1"
	}
	return net.JoinHostPort(host, port), nil
}

// debugPage serves the figures of the limits in force, by name, but not where a scraper would
// take them for metrics.
func debugPage(p *policy.Policy) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		monitors := p.Monitors()
		slices.SortFunc(monitors, func(a, b *monitor.Monitor) int { return strings.Compare(a.Name(), b.Name()) })
		monitor.Handler(monitors...).ServeHTTP(w, r)
	})
	mux.HandleFunc("/metrics", func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "the proxy has no Prometheus metrics; its counts are at /?format=json", http.StatusNotFound)
	})
	return loopbackHostsOnly(mux)
}

// loopbackHostsOnly refuses a request addressed to any other host. A web page
// could otherwise point its own name at loopback and read the answer (DNS
// rebinding). Any port will do, so that tunnels work.
func loopbackHostsOnly(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !isLoopback((&url.URL{Host: r.Host}).Hostname()) {
			http.Error(w, "ask for this page as localhost or by a loopback address", http.StatusForbidden)
			return
		}
		next.ServeHTTP(w, r)
	})
}

func isLoopback(host string) bool {
	addr, err := netip.ParseAddr(host)
	return err == nil && addr.IsLoopback() || strings.EqualFold(host, "localhost")
}
