package caddylimit

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/redislimit"
	"github.com/weir/weir/policy"
)

// A definition is a zone as package policy knows it. That leaves out what may differ between
// handlers for one zone: matchers, templates, bans, waits and hiding.
type definition struct {
	policy.Limit
	store policy.Store
	parts []part
}

// A part is a zone's rate limits, or its concurrency rule. Each has its own limiter and monitor.
type part struct {
	monitor string
	rules   []weir.Rule // with their names
}

func (p part) isConcurrent() bool { return isConcurrency(p.rules[0]) }

func isConcurrency(r weir.Rule) bool { return r.Algorithm == weir.AlgorithmConcurrency }

func (d definition) config() policy.Config {
	return policy.Config{Store: d.store, Limits: []policy.Limit{d.Limit}}
}

// definitions are those of one configuration, by the names of their monitors in lower case. A
// zone's name is also that of a file, and in a header, and there case may make no difference.
type definitions map[string]definition

// add checks a zone, by itself and against the others.
func (all definitions) add(name string, z *Zone, redis *Redis) (definition, error) {
	d, err := define(name, cmp.Or(z, new(Zone)), redis)
	if err != nil {
		return d, fmt.Errorf("zone %.100q: %w", name, err)
	}
	for _, p := range d.parts {
		if old, ok := all[strings.ToLower(p.monitor)]; ok && !d.agreesWith(old) {
			return d, fmt.Errorf("zone %q shares its counts with zone %q elsewhere; give both the same name, rules, plans, weights, "+
				"shadow, max_keys and redis, and both a share or neither, or rename one", name, old.Name)
		}
		all[strings.ToLower(p.monitor)] = d
	}
	return d, nil
}

func (d definition) agreesWith(o definition) bool {
	return d.Name == o.Name && d.store == o.store && d.Shadow == o.Shadow && d.MaxKeys == o.MaxKeys &&
		slices.Equal(d.Share, o.Share) && maps.Equal(d.Weights, o.Weights) && maps.EqualFunc(d.Plans, o.Plans, slices.Equal) &&
		slices.EqualFunc(d.parts, o.parts, func(a, b part) bool { return slices.Equal(a.rules, b.rules) })
}

func define(name string, z *Zone, redis *Redis) (d definition, err error) {
	if err := z.validate(); err != nil {
		return d, err
	}
	d.Limit = policy.Limit{Name: name, Rules: z.Rules, Plans: z.Plans, Weights: z.Weights, Cost: z.Cost, Shadow: z.Shadow, MaxKeys: z.MaxKeys}
	if z.Window != 0 {
		d.Rules = append(slices.Clip(d.Rules), weir.SlidingLog(z.MaxEvents, time.Duration(z.Window)))
	}
	// These attributes stand in for the templates. No request has them.
	if z.Key != "" {
		d.Key = []string{"key"}
	}
	if z.Share != "" {
		d.Share = []string{"share"}
	}
	if hasPlaceholder(z.Cost) {
		d.Cost = "cost"
	}
	if d.store, err = redis.store(); err != nil {
		return d, err
	}
	// A policy on Redis wants names for rules of one period. Zones have stored theirs under the names
	// that they would have in memory.
	if rates := slices.DeleteFunc(slices.Clone(d.Rules), isConcurrency); d.store.Redis != "" && len(rates) > 1 {
		if d.parts, err = rehearse(policy.Config{Limits: []policy.Limit{{Name: name, Rules: d.Rules}}}); err != nil {
			return d, reworded(name, err)
		}
		d.Rules = nil
		for _, p := range d.parts {
			d.Rules = append(d.Rules, p.rules...)
		}
	}
	d.parts, err = rehearse(d.config())
	return d, reworded(name, err)
}

// rehearse opens a small policy like c, with no file or server, and returns its parts. A policy that
// is in use gets a new Config only once Caddy's reload has succeeded, which is too late to refuse it.
func rehearse(c policy.Config) (parts []part, err error) {
	if hasPlaceholder(c.Store.Redis) { // as it may in a Caddyfile, until the handler is provisioned
		c.Store.Redis = "redis://"
	}
	if err := c.Validate(); err != nil {
		return nil, err
	}
	c.Limits[0].MaxKeys = 1
	p, err := policy.Open(c, policy.Options{Redis: func(policy.Store, weir.Clock) (policy.Redis, error) { return noServer{}, nil }})
	if err != nil {
		return nil, err
	}
	for _, m := range p.Monitors() {
		parts = append(parts, part{m.Name(), m.Rules()})
	}
	return parts, p.Close()
}

// noServer refuses what Redis cannot keep, and keeps the rest in memory.
type noServer struct{}

func (noServer) Limiter(prefix string, rules []weir.Rule) (weir.Backend, error) {
	if err := (redislimit.Config{Prefix: prefix, Rules: rules}).Validate(); err != nil {
		return nil, err
	}
	return weir.New(weir.Config{Rules: rules, MaxKeys: 1, SweepInterval: -1})
}

func (noServer) Close() error { return nil }

// reworded returns an error of a zone's policy, which may be nil, in Caddy's terms.
func reworded(zone string, err error) error {
	if err == nil {
		return nil
	}
	return errors.New(strings.NewReplacer(
		"policy: ", "", "store: ", "", "limits[0]: ", "", fmt.Sprintf("limit %.100q: ", zone), "",
		"the limit has", "the zone has", "a policy has", "a zone has",
	).Replace(err.Error()))
}
