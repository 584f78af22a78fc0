package caddylimit

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/weir/weir"
)

// A zone is a Zone that is ready for requests.
type zone struct {
	*Zone
	name     string
	matchers caddyhttp.MatcherSets
	keys     *keyMaker
	cost     int64 // negative if it depends on the request
	limiters []zoneLimiter
}

// A zoneLimiter is a limiter as one handler's zone uses it.
type zoneLimiter struct {
	limiter
	// A claim is made on pooled if its key must not be banned, and otherwise on backend.
	backend, pooled weir.Backend
	// reserve is what early data has to leave of an address's budget: half. Someone who forges the
	// address then cannot get its owner denied or banned, while most early data is still served.
	// Not every browser sends it again if it is refused.
	reserve int64
}

func (h *Handler) newZone(shared *app, name string) (*zone, error) {
	ls, err := shared.limitersOf(h, name)
	if err != nil {
		return nil, err
	}
	z := &zone{Zone: h.Zones[name], name: name}
	logger := h.ctx.Logger().With(zap.String("zone", name))
	z.keys = newKeyMaker(z.Zone, logger)
	if z.Ban > 0 && !slices.ContainsFunc(z.keys.placeholders, placeholder.tellsClientsApart) {
		logger.Warn("nobody is banned, since clients share each key and one could shut out the rest; add {client_ip} to the key")
	}
	for _, l := range ls.all {
		z.limiters = append(z.limiters, h.newZoneLimiter(z, l))
	}
	if len(z.Match) > 0 {
		sets, err := h.ctx.LoadModule(z.Zone, "Match")
		if err == nil {
			err = z.matchers.FromInterface(sets)
		}
		if err != nil {
			return nil, fmt.Errorf("zone %q: %w", name, err)
		}
	}
	switch cost, err := parseCost(z.Cost); {
	case z.Window != 0 && z.MaxEvents == 0:
		z.cost = math.MaxInt64 // no rule has a limit of 0, but this fits none
	case err != nil: // it has placeholders
		z.cost = -1
	default:
		z.cost = cost
	}
	return z, nil
}

func (h *Handler) newZoneLimiter(z *zone, l limiter) zoneLimiter {
	zl := zoneLimiter{limiter: l, backend: l.Monitor, reserve: math.MaxInt64}
	zl.pooled = weir.Wrap(l.Monitor, func(ctx context.Context, c *weir.Call) { c.Next(ctx) })
	for _, other := range h.Zones {
		if other.Wait > z.Wait && !z.Shadow {
			intercept := impatient(time.Duration(z.Wait), l.store.id.concurrent)
			zl.backend, zl.pooled = weir.Wrap(l.Monitor, intercept), weir.Wrap(l.Monitor, intercept)
		}
	}
	for _, r := range l.rules {
		zl.reserve = min(zl.reserve, r.Capacity()-r.Capacity()/2)
	}
	return zl
}

func (z *zone) isHidden() bool { return z.Hidden || z.Shadow }

// zoneOf returns the zone that made a claim.
func (h *Handler) zoneOf(c weir.Claim) *zone {
	for _, z := range h.zones {
		for _, l := range z.limiters {
			if l.has(c) {
				return z
			}
		}
	}
	panic("caddylimit: a claim belongs to no zone")
}
