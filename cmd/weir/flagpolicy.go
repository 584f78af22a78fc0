package main

import (
	"errors"

	"github.com/weir/weir"
	"github.com/weir/weir/policy"
)

// This file makes a policy of the proxy's flags.

// The names of its limits, which are those of their monitors.
const (
	rateLimit       = "proxy"
	concurrentLimit = "proxy-concurrent"
)

// bansSuffix follows the state file's name in that of the file for a concurrency rule's
// limiter. Only its bans outlast the proxy.
const bansSuffix = ".bans"

func (o *proxyOptions) flagConfig() policy.Config {
	c := policy.Config{TrustedProxies: o.ip.TrustedProxies, ClientIPHeader: o.ip.Header, IPv6Prefix: o.ip.IPv6Prefix}
	// The first claim is undone if the second is denied. A release always succeeds,
	// where a refund can miss its window.
	if len(o.concurrent) > 0 {
		c.Limits = append(c.Limits, policy.Limit{Name: concurrentLimit, Key: o.key, Rules: o.concurrent, Ban: o.ban})
	}
	if len(o.rules) > 0 {
		c.Limits = append(c.Limits, policy.Limit{Name: rateLimit, Key: o.key, Rules: o.rules, Ban: o.ban})
	}
	return c
}

// openFlags opens the policy that flagConfig has returned.
func (p *proxy) openFlags(c policy.Config, options policy.Options) (err error) {
	options.Local = p.openFlagLimiter
	if p.policy, err = policy.Open(c, options); err != nil {
		if plain := new(stateError); errors.As(err, plain) {
			return plain.error
		}
		return err
	}
	// A limit's own Shadow would keep it out of the headers that --header-style asks for.
	for _, m := range p.policy.Monitors() {
		m.SetShadow(p.shadow)
	}
	return nil
}

// openFlagLimiter gives a limiter its rules as the flags have them. The policy would name those
// that have no name, and headers and state files would show that.
func (p *proxy) openFlagLimiter(limit string, c weir.Config) (*weir.Limiter, func() error, error) {
	suffix, isSaved := "", p.state.path != ""
	if c.Rules = p.rules; limit == concurrentLimit {
		c.Rules, suffix, isSaved = p.concurrent, bansSuffix, isSaved && p.ban > 0
	}
	if isSaved {
		return p.state.open(c, suffix, p.logger)
	}
	limiter, err := weir.New(c)
	return limiter, limiter.Close, err
}
