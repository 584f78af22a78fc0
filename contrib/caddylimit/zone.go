package caddylimit

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/weir/weir"
	"github.com/weir/weir/monitor"
	"github.com/weir/weir/policy"
)

// A zone is a Zone that is ready for requests.
type zone struct {
	*Zone
	*sharedZone
	name        string
	matchers    caddyhttp.MatcherSets
	keys        *keyMaker
	cost        int64 // negative if it depends on the request
	unknownPlan sync.Once
}

func (h *Handler) newZone(a *app, name string) (*zone, error) {
	shared, err := a.share(h, name)
	if err != nil {
		return nil, err
	}
	z := &zone{Zone: h.Zones[name], sharedZone: shared, name: name}
	logger := h.ctx.Logger().With(zap.String("zone", name))
	z.keys = newKeyMaker(z.Zone, logger)
	if z.Ban > 0 && !slices.ContainsFunc(z.keys.placeholders, placeholder.tellsClientsApart) {
		logger.Warn("nobody is banned, since clients share each key and one could shut out the rest; add {client_ip} to the key")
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
	if z.cost, err = parseCost(z.Cost); err != nil { // it has placeholders
		z.cost = -1
	}
	return z, nil
}

// planOf returns the name of a request's plan, or "" if a placeholder in it is unknown.
func (z *zone) planOf(r *http.Request) string {
	if z.Plan == "" {
		return ""
	}
	plan, err := replacerOf(r).ReplaceOrErr(z.Plan, false, true)
	if err != nil {
		z.unknownPlan.Do(func() {
			z.keys.logger.Warn("a placeholder in the plan is unknown, so such requests have the zone's own rules; "+unknownRemedy, zap.Error(err))
		})
	}
	return plan
}

func (z *zone) isHidden() bool { return z.Hidden || z.Shadow }

func (z *zone) wait() time.Duration {
	if z.Shadow {
		return 0
	}
	return time.Duration(z.Wait)
}

// monitorOf returns the monitor that a policy gave a claim.
func monitorOf(c weir.Claim) *monitor.Monitor {
	if spared, ok := c.Backend.(*weir.Wrapper); ok {
		c.Backend = spared.Unwrap()
	}
	return c.Backend.(*policy.Backend).Monitor
}

// zoneOf returns the zone that made a claim.
func (h *Handler) zoneOf(c weir.Claim) *zone {
	name := monitorOf(c).Name()
	for _, name := range [...]string{name, strings.TrimSuffix(name, " (concurrent)")} {
		for _, z := range h.zones {
			if z.name == name {
				return z
			}
		}
	}
	panic("caddylimit: a claim belongs to no zone")
}
