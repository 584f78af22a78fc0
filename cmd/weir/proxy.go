package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"

	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/monitor"
	"github.com/weir/weir/policy"
)

func runProxy(ctx context.Context, args []string, stdout, stderr io.Writer) (err error) {
	o, err := parseProxyFlags(args)
	if err != nil {
		return usageError{err}
	}
	logger := log.New(stderr, "weir proxy: ", log.LstdFlags|log.Lmsgprefix)
	errorLog, err := newBoundedLog(logger)
	if err != nil {
		return err
	}
	// Losing a terminal or a log's reader is no reason to stop.
	signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE)
	hurry, release := onSecondSignal()
	defer release()
	hangups := make(chan os.Signal, 1)
	if o.policyFile != "" {
		signal.Notify(hangups, syscall.SIGHUP)
		defer close(hangups)
		defer signal.Stop(hangups)
	}
	config, err := o.config()
	if err != nil {
		return err
	}

	// Open every address or none, and first, so that a proxy that cannot listen leaves its files alone.
	sites := []site{{flag: "--listen", addr: o.listen, label: "listening"}}
	if o.debugListen != "" {
		sites = append(sites, site{flag: "--debug-listen", addr: o.debugListen, label: "debug page"})
	}
	for i, s := range sites {
		if sites[i].listener, err = new(net.ListenConfig).Listen(ctx, "tcp", s.addr); err != nil {
			return fmt.Errorf("%w; choose another address with %s", err, s.flag)
		}
		defer sites[i].listener.Close()
	}
	p := &proxy{proxyOptions: o, logger: logger}
	if err := p.open(config); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, p.policy.Close()) }()
	if sites[0].handler, err = p.handler(errorLog); err != nil {
		return err
	}
	if o.debugListen != "" {
		sites[1].handler = debugPage(p.policy)
	}
	if o.policyFile != "" {
		go p.reloadAtEach(hangups)
	}
	return serveSites(ctx, hurry, sites, o.limits, stdout, errorLog)
}

// A proxy is the policy in force, and what goes with it.
type proxy struct {
	proxyOptions
	logger *log.Logger

	policy *policy.Policy
	trust  atomic.Pointer[trust] // replaced by each reload
	// written is the store that a policy file had at the start, and store is the one in use.
	written, store policy.Store
}

// config returns the policy that the flags describe, or that is in the file.
func (o *proxyOptions) config() (policy.Config, error) {
	if o.policyFile == "" {
		return o.flagConfig(), nil
	}
	c, err := o.fileConfig()
	return c, o.inFile(err)
}

// open puts c in force, with the counts that were saved.
func (p *proxy) open(c policy.Config) error {
	t, err := newTrust(c, p.exempt)
	if err != nil {
		return err
	}
	p.trust.Store(t)
	options := policy.Options{
		Monitor: monitor.Config{ShowKeys: p.showKeys, Logger: newShadowLog(p.logger.Writer())},
		OnError: func(err error) { p.logger.Print(err) },
	}
	if p.debugListen == "" {
		options.Monitor.TopKeys = -1
	}
	if p.policyFile == "" {
		return p.openFlags(c, options)
	}
	return p.inFile(p.openFile(c, options))
}

// handler limits requests, and forwards or answers those that pass.
func (p *proxy) handler(errorLog *log.Logger) (http.Handler, error) {
	limit, err := p.policy.Middleware(httplimit.Config{
		Headers:      p.style,
		Exempt:       func(r *http.Request) bool { return p.trust.Load().exempts(r) },
		ReverseProxy: p.upstream != nil,
	}, nil)
	if err != nil {
		return nil, err
	}
	if p.upstream == nil {
		return limit(http.HandlerFunc(answerOK)), nil
	}
	return limit(forwardTo(p.upstream, p.trust.Load, errorLog)), nil
}

// A site is a handler, the address that a flag gave it, and its announcement.
type site struct {
	flag, addr, label string
	listener          net.Listener
	handler           http.Handler
}

// serveSites serves each site on its listener, until ctx is done or one fails. Requests
// under way are then cut short once hurry is done.
func serveSites(ctx, hurry context.Context, sites []site, l limits, stdout io.Writer, logger *log.Logger) (err error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	ended := make(chan error)
	for _, s := range sites {
		printf(stdout, "weir proxy: %s on http://%s\n", s.label, s.listener.Addr())
		go func() { ended <- serve(ctx, hurry, s.listener, s.handler, l, logger) }()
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
