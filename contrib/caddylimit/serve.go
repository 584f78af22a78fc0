package caddylimit

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/weir/weir"
)

// A call is one request's way through the middleware, which knows nothing of Caddy's
// next handlers and errors. It travels among the request's variables.
type call struct {
	claims []weir.Claim
	one    [1]weir.Claim // room for claims
	next   caddyhttp.Handler
	err    error
	held   time.Time // since when, if it may wait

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
	var wait time.Duration
	var holdsOnRedis bool
	for _, z := range h.zones {
		matches, err := z.matchers.AnyMatchWithError(r)
		if matches && err == nil {
			err = c.claim(z, r)
		}
		if err != nil && !z.Shadow {
			return err
		}
		if !matches || err != nil {
			continue
		}
		for _, l := range z.limiters {
			if l.store.guard != nil {
				l.store.requests.Add(1)
				defer l.store.requests.Add(-1)
				holdsOnRedis = holdsOnRedis || l.store.id.concurrent
			}
		}
		if !z.Shadow {
			wait = max(wait, time.Duration(z.Wait))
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
	} else if wait > 0 && !h.exceedsShorterWait(r.Context(), c.claims, wait) {
		limited, c.held = h.waiting[wait], time.Now()
	}
	caddyhttp.SetVar(r.Context(), callVar, c)
	limited.ServeHTTP(w, r)
	c.returned = true
	return c.err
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
	for _, l := range z.limiters {
		claim := weir.Claim{Backend: l.backend, Key: key.text, N: cost}
		if key.pooled {
			claim.Backend = l.pooled
		}
		if l.store.id.concurrent {
			claim.N = 1
		}
		if key.byAddress && isEarlyData(r) && !z.Shadow {
			claim.Leave = l.reserve
		}
		if paid := c.paid(l.limiter, key.text); paid == 0 || claim.N > paid {
			claim.N -= paid
			c.claims = append(c.claims, claim)
		}
	}
	return nil
}

// paid returns what the request has paid l for key in earlier directives, and not got back.
func (c *call) paid(l limiter, key string) (n int64) {
	for e := c.earlier; e != nil; e = e.earlier {
		for _, claim := range e.claims {
			if l.has(claim) && claim.Key == key && e.passed && (!e.returned || !l.store.id.concurrent) {
				n += claim.N
			}
		}
	}
	return n
}
