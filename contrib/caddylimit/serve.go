package caddylimit

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/admit"
)

// A call is one request's way through the middleware, which knows nothing of Caddy's
// next handlers and errors. It travels among the request's variables.
type call struct {
	claims []weir.Claim
	one    [1]weir.Claim // room for claims
	zones  uint32        // a bit for each of the handler's that the claims are from
	next   caddyhttp.Handler
	err    error

	earlier          *call // the request's call to another directive, if it made one
	passed, returned bool
}

const callVar = "weir.call"

func callOf(ctx context.Context) *call { return caddyhttp.GetVar(ctx, callVar).(*call) }

func replacerOf(r *http.Request) *caddy.Replacer {
	return r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
}

// ServeHTTP implements [caddyhttp.MiddlewareHandler].
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	c := &call{next: next}
	c.claims = c.one[:0]
	c.earlier, _ = caddyhttp.GetVar(r.Context(), callVar).(*call)
	var holdsOnRedis bool
	for i, z := range h.zones {
		matches, err := z.matchers.AnyMatchWithError(r)
		if matches && err == nil {
			if z.store.onRedis {
				z.store.requests.Add(1)
				defer z.store.requests.Add(-1)
				holdsOnRedis = holdsOnRedis || z.hasPlaces
			}
			if err = c.claim(z, r); err == nil {
				c.zones |= 1 << i
			}
		}
		if err != nil && !z.Shadow {
			return err
		}
	}
	if holdsOnRedis {
		ctx, leave := holders.join(r.Context())
		defer leave()
		*r = *r.WithContext(ctx) // in place, since Caddy's placeholders read and change r
	}
	limited := h.limited
	if isEarlyData(r) {
		limited = h.early
	}
	caddyhttp.SetVar(r.Context(), callVar, c)
	limited.ServeHTTP(w, r)
	c.returned = true
	return c.err
}

// claimsOf returns a request's claims, which it makes again if a reload has overtaken them.
func (h *Handler) claimsOf(r *http.Request) ([]weir.Claim, error) {
	c := callOf(r.Context())
	if !admit.IsOutdated(c.claims) {
		return c.claims, nil
	}
	c.claims = nil
	for i, z := range h.zones {
		if c.zones>>i&1 == 0 {
			continue
		}
		if err := c.claim(z, r); err != nil {
			return nil, err
		}
	}
	return c.claims, nil
}

// claim adds the claims of a zone that the request matches.
func (c *call) claim(z *zone, r *http.Request) error {
	key, err := z.keys.of(r)
	cost := z.cost
	if cost < 0 && err == nil {
		cost, err = parseCost(replacerOf(r).ReplaceAll(z.Cost, ""))
	}
	if err != nil {
		return caddyhttp.Error(http.StatusBadRequest, fmt.Errorf("zone %q: %w", z.name, err))
	}
	from := len(c.claims)
	all, err := z.store.policy.AppendClaims(c.claims, z.name, key.text, z.planOf(r), cost)
	if err != nil {
		return err
	}
	c.claims = all[:from] // the new ones are put back, unless they have been paid
	for _, claim := range all[from:] {
		if c.earlier != nil && !c.owes(&claim) {
			continue
		}
		if key.byAddress && isEarlyData(r) && !z.Shadow {
			claim.Leave = reserve(claim.Backend.Rules())
		}
		if key.pooled && z.Ban > 0 {
			claim.Backend = spare(claim.Backend)
		}
		c.claims = append(c.claims, claim)
	}
	return nil
}

// owes takes from a claim what the request has paid for it in earlier directives, and not got
// back. It reports whether the claim must still be made: if something is left to pay, or if
// the request has not been checked under this plan.
func (c *call) owes(claim *weir.Claim) bool {
	own, checked := monitorOf(*claim), false
	for e := c.earlier; e != nil; e = e.earlier {
		for _, paid := range e.claims {
			m := monitorOf(paid)
			if e.passed && m.Name() == own.Name() && paid.Key == claim.Key && (!e.returned || !admit.IsConcurrency(paid)) {
				claim.N, checked = max(claim.N-paid.N, 0), checked || m == own
			}
		}
	}
	return claim.N > 0 || !checked
}

// reserve returns what early data has to leave of an address's budget: half. Someone who forges the
// address then cannot get its owner denied or banned, while most early data is still served.
// Not every browser sends it again if it is refused.
func reserve(rules []weir.Rule) int64 {
	least := slices.MinFunc(rules, func(a, b weir.Rule) int { return cmp.Compare(a.Capacity(), b.Capacity()) }).Capacity()
	return least - least/2
}
