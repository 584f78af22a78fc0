package main

import (
	"errors"
	"log/slog"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/cmd/weir-server/internal/envoy"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/monitor"
	"github.com/weir/weir/policy"
)

// A server is the rules in force, and all that answers by them.
type server struct {
	*options
	logger      *slog.Logger
	errorBudget *weir.Limiter
	store       policy.Store // the one in use
	written     policy.Store // the one in the policy's file
	credentials atomic.Pointer[credentials]
	sources     []*source

	// These three are nil if the policy has no limits.
	policy *policy.Policy
	issuer *policy.Issuer
	auth   http.Handler

	envoy   *envoy.Service // nil without --envoy-config
	metrics *metrics

	// ballast is never touched. With only a few keys the heap would be so small that the garbage
	// collector ran after every thousand requests or so.
	ballast []byte
}

// openServer reads the files and opens the store. Close the server when done.
func openServer(o *options, logger *slog.Logger) (_ *server, err error) {
	s := &server{options: o, logger: logger, ballast: make([]byte, 32<<20)}
	s.sources = s.newSources() // first, so that no change is missed
	f, err := o.readFiles(logger)
	if err != nil {
		return nil, err
	}
	s.metrics = newMetrics(s)
	s.credentials.Store(f.credentials)
	s.errorBudget, err = weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, time.Second, 10)}, MaxKeys: 1, SweepInterval: -1})
	if err == nil {
		err = s.openStore(f)
	}
	if err != nil {
		return nil, err
	}
	return s, nil
}

// open puts the rules in force on a store. If it fails, it leaves nothing open.
func (s *server) open(f files, store policy.Store) (err error) {
	defer func() {
		if err != nil {
			err = errors.Join(err, s.close())
			s.envoy, s.policy, s.issuer = nil, nil, nil
		}
	}()
	s.store, f.policy.Store = store, store
	o := policy.Options{Redis: redislimit.Connect, Monitor: monitor.Config{TopKeys: -1}, Clock: s.clock, OnError: s.report}
	if f.envoy != nil {
		if s.envoy, err = envoy.Open(f.envoy, s.store, o); err != nil {
			return err
		}
	}
	if len(f.policy.Limits) == 0 {
		return nil
	}
	if s.policy, err = policy.Open(f.policy, o); err != nil {
		return s.inPolicy(err)
	}
	if s.issuer, err = policy.NewIssuer(s.policy, policy.IssuerConfig{Key: f.ticketKey, Headers: s.headers}); err != nil {
		return err
	}
	s.auth, err = s.policy.ForwardAuth(httplimit.Config{Headers: s.headers})
	return err
}

// report logs an error that every request could cause: ten at once, and then one a second.
func (s *server) report(err error) {
	if s.errorBudget.Allow("") {
		s.logger.Error(err.Error())
	}
}

func (s *server) monitors() (all []*monitor.Monitor) {
	if s.policy != nil {
		all = s.policy.Monitors()
	}
	if s.envoy != nil {
		all = append(all, s.envoy.Monitors()...)
	}
	return all
}

// close saves the counts, or sends Redis what it has missed.
func (s *server) close() (err error) {
	if s.issuer != nil {
		err = s.issuer.Close()
	}
	if s.policy != nil {
		err = errors.Join(err, s.policy.Close())
	}
	if s.envoy != nil {
		err = errors.Join(err, s.envoy.Close())
	}
	return err
}
