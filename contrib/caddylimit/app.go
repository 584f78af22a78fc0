package caddylimit

import (
	"errors"
	"fmt"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/weir/weir"
	"github.com/weir/weir/contrib/promlimit"
	"github.com/weir/weir/monitor"
)

const appID = "weir"

// An app has the limiters of one configuration, for its handlers to share. It has no
// settings, and the first handler loads it.
type app struct {
	ctx         caddy.Context
	definitions definitions
	zones       map[string]*limiters // by name
	holds       []*hold
}

// limiters are those of every zone with one name.
type limiters struct {
	all   []limiter // that of the concurrency rule first
	first *Zone     // which says how a key is spelt
}

type limiter struct {
	*monitor.Monitor
	store *store
	rules []weir.Rule // of this configuration; the store has them once it has loaded
}

// has reports whether a claim is on l.
func (l limiter) has(c weir.Claim) bool {
	if w, ok := c.Backend.(*weir.Wrapper); ok {
		return w.Unwrap() == l.Monitor
	}
	return c.Backend == l.Monitor
}

func (*app) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: appID, New: func() caddy.Module { return new(app) }}
}

func (a *app) Provision(ctx caddy.Context) error {
	*a = app{ctx: ctx, definitions: definitions{}, zones: map[string]*limiters{}}
	return nil
}

func (a *app) Start() error { return startSaving(a.holds) }

// Stop does nothing, since requests may go on until Cleanup.
func (*app) Stop() error { return nil }

func (a *app) Cleanup() (err error) {
	for _, h := range a.holds {
		err = errors.Join(err, h.release())
	}
	a.holds = nil
	return err
}

// limitersOf returns the limiters of one of h's zones.
func (a *app) limitersOf(h *Handler, name string) (*limiters, error) {
	def, err := a.definitions.add(name, h.Zones[name], h.Redis)
	if err != nil {
		return nil, err
	}
	ls := a.zones[name]
	if ls == nil {
		ls = &limiters{first: h.Zones[name]}
		// On a Cluster a claim is undone if a later one is denied. A release always
		// succeeds, where a refund can miss its window.
		for _, rules := range [][]weir.Rule{def.concurrent, def.rates} {
			if err := a.addLimiter(ls, h, def, rules); err != nil {
				return nil, fmt.Errorf("zone %q: %w", name, err)
			}
		}
		a.zones[name] = ls
	}
	return ls, nil
}

func (a *app) addLimiter(ls *limiters, h *Handler, def definition, rules []weir.Rule) error {
	if len(rules) == 0 {
		return nil
	}
	id := storeID{def.name, rules[0].Algorithm == weir.AlgorithmConcurrency, def.redis}
	held, err := acquire(id, weir.Config{Rules: rules, MaxKeys: def.maxKeys, SweepInterval: time.Duration(h.SweepInterval)}, storageDir(a.ctx))
	if err != nil {
		return err
	}
	a.holds = append(a.holds, held)
	c := monitor.Config{Name: def.name, Shadow: def.shadow, Logger: a.ctx.Slogger(), ShowKeys: h.LogKey}
	if id.concurrent && len(def.rates) > 0 {
		c.Name += " (concurrent)"
	}
	m, err := monitor.New(held.backend, c)
	if err != nil {
		return err
	}
	ls.all = append(ls.all, limiter{m, held.store, rules})
	if h.DisableMetrics {
		return nil
	}
	return a.ctx.GetMetricsRegistry().Register(promlimit.NewCollector(m))
}
