package caddylimit

import (
	"cmp"
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

func init() {
	caddy.RegisterModule(new(Handler))
	caddy.RegisterModule(new(app))
	caddy.RegisterModule(new(admin))
	caddy.OnExit(holders.end)
	caddy.OnExit(retirees.end) // after the holders, whose releases it may have to send
	httpcaddyfile.RegisterHandlerDirective("weir", parseDirective)
	httpcaddyfile.RegisterDirectiveOrder("weir", httpcaddyfile.Before, "basic_auth")
}

// Handler limits requests. A request is charged to every zone that it matches, or to none.
//
// A denial is a handler error of status 429, with Retry-After. It sets the placeholder
// {http.rate_limit.exceeded.name} to the zone's name, and emits the event
// rate_limit_exceeded.
type Handler struct {
	// Zones are the limits, by name. Zones of one name share their counts, in all
	// handlers and across reloads and restarts.
	Zones map[string]*Zone `json:"rate_limits,omitempty"`
	// Redis, if set, shares the zones with other instances.
	Redis *Redis `json:"redis,omitempty"`
	// Headers is the style of the quota headers: "ietf" (the default), "ietf-12", "legacy"
	// or "none".
	Headers httplimit.HeaderStyle `json:"headers,omitempty"`
	// Jitter lengthens Retry-After by a random share of up to this much: 0.2 is 20%.
	Jitter float64 `json:"jitter,omitempty"`
	// SweepInterval is how often idle keys are dropped. The default is 10 s.
	SweepInterval caddy.Duration `json:"sweep_interval,omitempty"`
	// LogKey shows every key in the log and among the most denied. Without it, one that is
	// not an address appears as a digest.
	LogKey bool `json:"log_key,omitempty"`
	// DisableMetrics keeps the zones out of Caddy's metrics.
	DisableMetrics bool `json:"disable_metrics,omitempty"`

	// Distributed is caddy-ratelimit's setting, and an error here. Use Redis.
	Distributed json.RawMessage `json:"distributed,omitempty"`
	// Storage is ignored. In caddy-ratelimit it serves only Distributed.
	Storage json.RawMessage `json:"storage,omitempty"`

	ctx     caddy.Context
	events  *caddyevents.App
	denials *denialLog
	zones   []*zone      // in the order in which they are charged
	limited http.Handler // the middleware
	early   http.Handler // the same for early data, which never waits and earns no ban
}

// CaddyModule implements [caddy.Module].
func (*Handler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.weir", New: func() caddy.Module { return new(Handler) }}
}

// Provision implements [caddy.Provisioner].
func (h *Handler) Provision(ctx caddy.Context) error {
	if err := h.Redis.expand(); err != nil {
		return err
	}
	if err := h.validate(); err != nil {
		return err
	}
	shared, err := ctx.App(appID)
	if err != nil {
		return err
	}
	events, err := ctx.App("events")
	if err != nil {
		return err
	}
	h.ctx, h.events = ctx, events.(*caddyevents.App)
	if h.denials, err = newDenialLog(ctx); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(h.Zones)) {
		z, err := h.newZone(shared.(*app), name)
		if err != nil {
			return err
		}
		h.zones = append(h.zones, z)
	}
	// On a Cluster zones are charged in turn, and refunded if a later one denies. Those that all
	// clients share come last, so that one client's denied requests never hold the others' quota.
	rank := map[bool]int{true: 1}
	slices.SortStableFunc(h.zones, func(a, b *zone) int { return cmp.Compare(rank[a.isCommon()], rank[b.isCommon()]) })
	if h.early, err = h.middleware(true); err != nil {
		return err
	}
	h.limited, err = h.middleware(false)
	return err
}

func (h *Handler) middleware(early bool) (http.Handler, error) {
	config := httplimit.Config{
		Claims:       h.claimsOf,
		Headers:      h.Headers,
		ReverseProxy: h.Headers != httplimit.HeadersNone,
		Denied:       h.deny,
	}
	if !early && slices.ContainsFunc(h.zones, func(z *zone) bool { return z.wait() > 0 }) {
		config.Wait = func(c weir.Claim) time.Duration { return h.zoneOf(c).wait() }
	}
	if !early && slices.ContainsFunc(h.zones, func(z *zone) bool { return z.Ban > 0 }) {
		config.Ban = h.ban
	}
	if slices.ContainsFunc(h.zones, (*zone).isHidden) {
		config.Hidden = func(c weir.Claim) bool { return h.zoneOf(c).isHidden() }
	}
	limit, err := httplimit.Middleware(config)
	if err != nil {
		return nil, err
	}
	return limit(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		c := callOf(r.Context())
		c.passed = true
		c.err = c.next.ServeHTTP(w, r)
	})), nil
}
