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
	"os/signal"
	"syscall"
	"time"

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
	errorLog, err := newBoundedLog(logger)
	if err != nil {
		return err
	}
	// There is nothing to reload, and losing a terminal or a log's reader is no reason to stop.
	signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE)
	hurry, release := onSecondSignal()
	defer release()
	if err := o.state.locate(); err != nil {
		return err
	}
	var monitors []*monitor.Monitor
	if len(o.rules) > 0 {
		rates, err := o.state.open(weir.Config{Rules: o.rules}, "")
		if err != nil {
			return err
		}
		defer func() { _ = rates.Close() }()
		watched, err := monitor.New(rates, o.monitorConfig("proxy", stderr))
		if err != nil {
			return err
		}
		monitors = append(monitors, watched)
	}
	if len(o.concurrent) > 0 {
		inFlight, err := o.openInFlight()
		if err != nil {
			return err
		}
		defer func() { _ = inFlight.Close() }()
		watched, err := monitor.New(inFlight, o.monitorConfig("proxy-concurrent", stderr))
		if err != nil {
			return err
		}
		monitors = append(monitors, watched)
	}
	limit, err := httplimit.Middleware(o.middlewareConfig(monitors))
	if err != nil {
		return err
	}
	var next http.Handler = http.HandlerFunc(answerOK)
	if o.upstream != nil {
		next = forwardTo(o.upstream, o.clients.addresses, errorLog)
	}

	sites := []site{{"--listen", o.listen, "listening", limit(next)}}
	if o.debugListen != "" {
		sites = append(sites, site{"--debug-listen", o.debugListen, "debug page", debugPage(monitors)})
	}
	// Open every address or none. A proxy that cannot start leaves the state file alone.
	listeners := make([]net.Listener, len(sites))
	for i, s := range sites {
		if listeners[i], err = new(net.ListenConfig).Listen(ctx, "tcp", s.addr); err != nil {
			return fmt.Errorf("%w; choose another address with %s", err, s.flag)
		}
		defer listeners[i].Close()
	}
	return o.state.keep(logger, func() error { return serveSites(ctx, hurry, sites, listeners, o.limits, stdout, errorLog) })
}

// openInFlight returns the limiter of the concurrency rule, which has only bans to save.
func (o *proxyOptions) openInFlight() (*weir.Limiter, error) {
	c := weir.Config{Rules: o.concurrent}
	if o.ban == 0 {
		return weir.New(c)
	}
	return o.state.open(c, bansSuffix)
}

// middlewareConfig charges a request to one monitor, or to that of the rate limits and
// that of the concurrency rule.
func (o proxyOptions) middlewareConfig(monitors []*monitor.Monitor) httplimit.Config {
	c := httplimit.Config{Headers: o.style, Exempt: o.exempt, ReverseProxy: o.upstream != nil}
	if o.ban > 0 {
		c.Ban = func(weir.Claim) time.Duration { return o.ban }
	}
	if len(monitors) == 1 {
		c.Backend, c.Key = monitors[0], o.clients.key
		return c
	}
	rates, inFlight := monitors[0], monitors[1]
	c.Claims = func(r *http.Request) ([]weir.Claim, error) {
		key, err := o.clients.key(r)
		// The first claim is undone if the second is denied. A release always succeeds,
		// where a refund can miss its window.
		return []weir.Claim{{Backend: inFlight, Key: key, N: 1}, {Backend: rates, Key: key, N: 1}}, err
	}
	return c
}

func (o proxyOptions) monitorConfig(name string, stderr io.Writer) monitor.Config {
	c := monitor.Config{Name: name, Shadow: o.shadow, ShowKeys: o.showKeys}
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

// serveSites serves each site on its listener, until ctx is done or one fails. Requests
// under way are then cut short once hurry is done.
func serveSites(ctx, hurry context.Context, sites []site, listeners []net.Listener, l limits, stdout io.Writer, logger *log.Logger) (err error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	ended := make(chan error)
	for i, s := range sites {
		printf(stdout, "weir proxy: %s on http://%s\n", s.label, listeners[i].Addr())
		go func() { ended <- serve(ctx, hurry, listeners[i], s.handler, l, logger) }()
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
