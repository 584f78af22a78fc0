package policy

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

// Middleware returns an [httplimit.Middleware] that charges each request as [Policy.Acquire] does,
// and releases it when it ends. Handlers can call [Policy.Settle].
//
// A request has the attributes ip, method, host, path, user-agent and header:NAME, then those of
// AttributeHeaders if its peer is a trusted proxy, and then those that the function returns, which
// may be nil. The later replace the earlier. If the function fails, or the attributes do not suit the
// policy, the answer is 400 Bad Request.
//
// The policy sets c's Backend, Key, Cost, Claims, Hidden, Ban and waits, so leave those out. Without
// c.OnError, errors go to that of the [Options], ten at once and then one a second.
func (p *Policy) Middleware(c httplimit.Config, attributes func(*http.Request) (Attributes, error)) (func(http.Handler) http.Handler, error) {
	c.Receipts = true
	return p.middleware(c, func(r *http.Request) (_ []weir.Claim, err error) {
		var own Attributes
		if attributes != nil {
			if own, err = attributes(r); err != nil {
				return nil, err
			}
		}
		return p.claimHTTP(r, own)
	})
}

// middleware completes c with the claims, and with the policy's bans, waits and hiding.
func (p *Policy) middleware(c httplimit.Config, claims func(*http.Request) ([]weir.Claim, error)) (func(http.Handler) http.Handler, error) {
	if c.Backend != nil || c.Key != nil || c.Cost != nil || c.Claims != nil || c.Hidden != nil || c.Ban != nil || c.MaxWait != 0 || c.Wait != nil {
		return nil, errors.New("policy: the httplimit.Config has a Backend, Key, Cost, Claims, Hidden, Ban, MaxWait or Wait; leave those to the policy")
	}
	c.Claims, c.Hidden, c.Ban, c.Wait = claims, isSilent, banOf, waitOf
	if c.OnError == nil {
		budget, err := weir.New(weir.Config{Rules: []weir.Rule{weir.TokenBucket(1, time.Second, 10)}, MaxKeys: 1, SweepInterval: -1})
		if err != nil {
			return nil, err
		}
		c.OnError = func(_ *http.Request, err error) {
			if budget.Allow("") {
				p.options.report(err)
			}
		}
	}
	return httplimit.Middleware(c)
}

func (p *Policy) claimHTTP(r *http.Request, own Attributes) ([]weir.Claim, error) {
	for {
		var v values
		t := p.table.Load()
		for i := range t.attributes {
			a := &t.attributes[i]
			value, given := a.in(own)
			if !given {
				value = t.valueIn(r, a)
			}
			v[i] = a.spelt(value)
		}
		claims, err := t.claim(make([]weir.Claim, 0, min(len(t.byMonitor), fewClaims)), new(owners), &v)
		if !p.isOutdated(t, err) {
			return claims, err
		}
	}
}

// valueIn returns the value that an HTTP request has for an attribute.
func (t *table) valueIn(r *http.Request, a *attribute) string {
	// A proxy that adds its line to the client's puts it last.
	if lines := r.Header[a.trustedHeader]; len(lines) > 0 && a.trustedHeader != "" && t.addresses.Trusts(r.RemoteAddr) {
		return lines[len(lines)-1]
	}
	switch {
	case a.kind == kindIP:
		return t.addresses.Key(r.RemoteAddr, r.Header[t.addresses.Header()])
	case a.kind == kindMethod:
		return r.Method
	case a.kind == kindHost || a.header == "Host": // which the server takes out of the map
		return r.Host
	case a.kind == kindPath && r.URL.Path == "":
		return "/"
	case a.kind == kindPath:
		return r.URL.Path
	case a.kind == kindAgent:
		return r.UserAgent()
	case a.kind == kindHeader && len(r.Header[a.header]) > 0:
		return r.Header[a.header][0]
	}
	return ""
}

// Settle is [Ticket.Settle] for the request whose context is ctx, in a handler under
// [Policy.Middleware]. It works even if the client has gone. A second call for one limit is an error.
func (p *Policy) Settle(ctx context.Context, name string, cost int64) (err error) {
	claims, each := httplimit.Claims(ctx), httplimit.Decisions(ctx)
	if claims == nil {
		return errors.New("policy: the context is not that of a limited request; pass the request's context, in a handler under Middleware")
	}
	found := false
	for i, c := range claims {
		if b, ok := c.Backend.(*Backend); ok && !each[i].Concurrent && b.part.limit.isSettledAs(name) {
			found, err = true, errors.Join(err, httplimit.Settle(ctx, i, cost))
		}
	}
	if !found {
		return p.table.Load().checkSettled(name)
	}
	return err
}
