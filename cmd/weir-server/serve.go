package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"strings"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/sync/errgroup"
)

// These bound what callers can make the server hold. No timeout bounds an answer, since a limit may wait.
const (
	maxConnections = 16384 // on each address; further ones wait
	maxHeaderBytes = 64 << 10
	readTimeout    = 10 * time.Second
	idleTimeout    = 2 * time.Minute // longer than gateways keep theirs, so that they are the ones to close
	drainTimeout   = 10 * time.Second
)

// serve answers until stopping ends. Then it lets the calls under way finish, unless hurrying ends too.
func (s *server) serve(stopping, hurrying context.Context, hangUps <-chan os.Signal) error {
	httpListener, err := s.listen("http", s.httpAddr)
	if err != nil {
		return err
	}
	defer httpListener.Close()
	group, stopping := errgroup.WithContext(stopping)
	if s.grpcAddr != "" {
		grpcListener, err := s.listen("grpc", s.grpcAddr)
		if err != nil {
			return err
		}
		group.Go(func() error { return s.serveGRPC(stopping, hurrying, grpcListener, s.rateLimitService()) })
	}
	group.Go(func() error { return s.serveHTTP(stopping, hurrying, httpListener, s) })
	group.Go(func() error { s.watch(stopping, hangUps); return nil })
	return group.Wait()
}

// listen opens the address that a flag has given.
func (s *server) listen(flag, addr string) (net.Listener, error) {
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, fmt.Errorf("%w; give another address in --%s", err, flag)
	}
	s.logger.Info("listening", flag, listener.Addr().String())
	if !listener.Addr().(*net.TCPAddr).IP.IsLoopback() && s.tokenFile == "" {
		s.logger.Warn("whoever can reach this address can spend any client's quota; keep it private, or give --token-file", flag, listener.Addr().String())
	}
	return netutil.LimitListener(listener, maxConnections), nil
}

// tlsConfig returns one that follows reloads, or nil if there is no TLS.
func (s *server) tlsConfig() *tls.Config {
	if s.tlsCert == "" {
		return nil
	}
	return &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return s.credentials.Load().certificate, nil }}
}

func (s *server) serveHTTP(stopping, hurrying context.Context, listener net.Listener, h http.Handler) error {
	requests, endRequests := context.WithCancel(context.Background())
	defer endRequests()
	web := &http.Server{
		BaseContext: func(net.Listener) context.Context { return requests },
		Handler:     h, TLSConfig: s.tlsConfig(), ErrorLog: log.New((*errorWriter)(s), "", 0),
		ReadTimeout: readTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeaderBytes,
	}
	return s.serveAndDrain(stopping, hurrying, lifecycle{
		serve: func() error {
			if web.TLSConfig != nil {
				return web.ServeTLS(listener, "", "")
			}
			return web.Serve(listener)
		},
		drain: func(ctx context.Context) { _ = web.Shutdown(ctx) }, // it fails only when ctx ends
		close: func() {
			// Those that are still waiting are denied, and are undone before the counts are saved.
			endRequests()
			ctx, cancel := context.WithTimeout(context.Background(), time.Second)
			defer cancel()
			_, _ = web.Shutdown(ctx), web.Close()
		},
	})
}

// A lifecycle is the steps of an HTTP or gRPC server. drain returns once the calls under way or its context have ended.
type lifecycle struct {
	serve func() error
	drain func(context.Context)
	close func()
}

func (s *server) serveAndDrain(stopping, hurrying context.Context, l lifecycle) error {
	defer l.close()
	failed := make(chan error, 1)
	go func() { failed <- l.serve() }()
	select {
	case err := <-failed:
		return err
	case <-stopping.Done():
	}
	ctx, cancel := context.WithTimeout(hurrying, drainTimeout)
	defer cancel()
	if l.drain(ctx); ctx.Err() != nil {
		s.logger.Warn("closing the connections that are still busy", "cause", ctx.Err())
	}
	return nil
}

// An errorWriter is a server as the log of net/http, which writes a line at a time.
type errorWriter server

func (w *errorWriter) Write(line []byte) (int, error) {
	(*server)(w).report(errors.New(strings.TrimSpace(string(line))))
	return len(line), nil
}
