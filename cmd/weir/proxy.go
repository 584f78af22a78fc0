package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/monitor"
)

func runProxy(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	o, err := parseProxyFlags(args)
	if err != nil {
		return usageError{err}
	}
	logger := log.New(stderr, "weir proxy: ", log.LstdFlags|log.Lmsgprefix)
	limiter, err := o.state.open(weir.Config{Rules: o.rules})
	if err != nil {
		return err
	}
	defer func() { _ = limiter.Close() }()
	watched, err := monitor.New(limiter, o.monitorConfig(stderr))
	if err != nil {
		return err
	}
	limit, err := httplimit.Middleware(httplimit.Config{Backend: watched, Key: o.clients.key, Headers: o.style})
	if err != nil {
		return err
	}
	var next http.Handler = http.HandlerFunc(answerOK)
	if o.upstream != nil {
		next = forwardTo(o.upstream, o.clients.addresses, logger)
	}

	sites := []site{{"--listen", o.listen, "listening", limit(next)}}
	if o.debugListen != "" {
		sites = append(sites, site{"--debug-listen", o.debugListen, "debug page", loopbackHostsOnly(monitor.Handler(watched))})
	}
	// Open every address or none. A proxy that cannot start leaves the state file alone.
	listeners := make([]net.Listener, len(sites))
	for i, s := range sites {
		if listeners[i], err = new(net.ListenConfig).Listen(ctx, "tcp", s.addr); err != nil {
			return fmt.Errorf("%w; choose another address with %s", err, s.flag)
		}
		defer listeners[i].Close()
	}
	return o.state.keep(limiter, logger, func() error { return serveSites(ctx, sites, listeners, stdout, logger) })
}

func (o proxyOptions) monitorConfig(stderr io.Writer) monitor.Config {
	c := monitor.Config{Name: "proxy", Shadow: o.shadow, Redact: o.clients.redact}
	if o.shadow {
		c.Logger = slog.New(slog.NewTextHandler(stderr, nil))
	}
	if o.debugListen == "" {
		c.TopKeys = -1
	}
	return c
}

// A site is a handler, the address that a flag gave it, and its announcement.
type site struct {
	flag, addr, label string
	handler           http.Handler
}

// serveSites serves each site on its listener, until ctx is done or one fails.
func serveSites(ctx context.Context, sites []site, listeners []net.Listener, stdout io.Writer, logger *log.Logger) (err error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	ended := make(chan error)
	for i, s := range sites {
		printf(stdout, "weir proxy: %s on http://%s\n", s.label, listeners[i].Addr())
		go func() { ended <- serve(ctx, listeners[i], s.handler, defaultTimeouts, logger) }()
	}
	for range sites {
		err = errors.Join(err, <-ended)
		stop()
	}
	return err
}

func answerOK(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	_, _ = io.WriteString(w, "OK\n")
}
