package caddylimit

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/weir/weir/contrib/promlimit"
)

const appID = "weir"

// An app has the zones of one configuration, for its handlers to share. It has no
// settings, and the first handler loads it.
type app struct {
	ctx         caddy.Context
	definitions definitions
	zones       map[string]*sharedZone // by name
	holds       []*hold
}

// A sharedZone is what all the zones of one name have in common.
type sharedZone struct {
	store     *store
	hasPlaces bool  // it has a concurrency rule
	first     *Zone // which says how a key is spelt
}

func (*app) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: appID, New: func() caddy.Module { return new(app) }}
}

func (a *app) Provision(ctx caddy.Context) error {
	*a = app{ctx: ctx, definitions: definitions{}, zones: map[string]*sharedZone{}}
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

// share checks one of h's zones, and returns what it has in common with others of its name.
func (a *app) share(h *Handler, name string) (*sharedZone, error) {
	d, err := a.definitions.add(name, h.Zones[name], h.Redis)
	if err != nil || a.zones[name] != nil {
		return a.zones[name], err
	}
	d.ShowKeys = h.LogKey
	held, err := acquire(d, time.Duration(h.SweepInterval), storageDir(a.ctx), a.ctx.Slogger())
	if err != nil {
		return nil, fmt.Errorf("zone %q: %w", name, err)
	}
	a.holds = append(a.holds, held)
	a.zones[name] = &sharedZone{held.store, slices.ContainsFunc(d.parts, part.isConcurrent), h.Zones[name]}
	if !h.DisableMetrics {
		err = a.ctx.GetMetricsRegistry().Register(promlimit.NewCollectorFunc(held.store.policy.Monitors))
	}
	return a.zones[name], err
}
