package caddylimit

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"net/http"
	"strconv"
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

	earlier          *call // the request's call to another directive, if it made one
	passed, returned bool
}

const callVar = "weir.call"

func callOf(r *http.Request) *call { return caddyhttp.GetVar(r.Context(), callVar).(*call) }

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
		if err != nil {
			return err
		}
		if !matches {
			continue
		}
		if err := c.claim(z, r); err != nil {
			return err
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
	if wait > 0 && !h.exceedsShorterWait(r.Context(), c.claims, wait) {
		limited = h.waiting[wait]
	}
	caddyhttp.SetVar(r.Context(), callVar, c)
	limited.ServeHTTP(w, r)
	c.returned = true
	return c.err
}

// claim adds the claims of a zone that the request matches.
func (c *call) claim(z *zone, r *http.Request) error {
	cost := z.cost
	if cost < 0 {
		var err error
		if cost, err = parseCost(replacerOf(r).ReplaceAll(z.Cost, "")); err != nil && z.Shadow {
			return nil
		} else if err != nil {
			return caddyhttp.Error(http.StatusBadRequest, fmt.Errorf("zone %q: %w", z.name, err))
		}
	}
	key := z.key(r)
	for _, l := range z.limiters {
		claim := weir.Claim{Backend: l.Monitor, Key: key, N: cost}
		if z.unpaced {
			claim.Backend = l.unpaced
		}
		if l.store.id.concurrent {
			claim.N = 1
		}
		if paid := c.paid(l, key); paid == 0 || claim.N > paid {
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

// exceedsShorterWait reports whether a zone that waits less than the longest would have to
// hold the request for more than its own wait.
func (h *Handler) exceedsShorterWait(ctx context.Context, claims []weir.Claim, longest time.Duration) bool {
	for _, c := range claims {
		if own := time.Duration(h.zoneOf(c).Wait); own < longest && exceedsWait(ctx, c, own) {
			return true
		}
	}
	return false
}

// exceedsWait reports whether a claim would have to be held for more than wait.
func exceedsWait(ctx context.Context, c weir.Claim, wait time.Duration) bool {
	d, err := c.Backend.(weir.Peeker).PeekContext(ctx, c.Key, c.N)
	return err == nil && !d.Allowed && d.RetryAfter > wait
}

// ban returns the length of the ban for a claim that was denied when its request could be
// held for wait. There is none if the claim's own zone would have held it until it passed,
// nor for the empty key, which is that of every client if a placeholder is misspelt.
func (h *Handler) ban(c weir.Claim, wait time.Duration) time.Duration {
	z := h.zoneOf(c)
	if own := time.Duration(z.Wait); c.Key == "" || z.Ban > 0 && own > wait && !exceedsWait(context.Background(), c, own) {
		return 0
	}
	return time.Duration(z.Ban)
}

// deny makes a denial a handler error, so that handle_errors answers it.
func (h *Handler) deny(w http.ResponseWriter, r *http.Request, d weir.Decision) {
	c := callOf(r)
	name, wait := h.zoneOf(c.claims[d.Claim]).name, d.RetryAfter
	if h.Jitter > 0 && wait < weir.Never {
		wait += time.Duration(min(float64(wait)*h.Jitter*rand.Float64(), float64(weir.Never-wait)))
		w.Header().Set("Retry-After", strconv.FormatFloat(max(math.Ceil(wait.Seconds()), 1), 'f', 0, 64))
	}
	replacerOf(r).Set("http.rate_limit.exceeded.name", name)
	const event = "rate_limit_exceeded"
	if h.events.ShouldEmit(event) {
		remote, _, _ := net.SplitHostPort(r.RemoteAddr)
		h.events.Emit(h.ctx, event, map[string]any{"zone": name, "wait": wait, "remote_ip": remote})
	}
	c.err = caddyhttp.Error(http.StatusTooManyRequests, fmt.Errorf("the limit of zone %q was exceeded", name))
}
