package main

import (
	"cmp"
	"errors"
	"fmt"
	"log"
	"net/http"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
)

// limits are the numbers of a plan, or one customer's overrides.
type limits struct{ Requests, Tokens, Quota weir.Rule }

type customer struct {
	Secret, Plan string
	limits
	requests, tokens *weir.Limiter
}

// Every rule of a limiter is charged the same cost, so requests and tokens have a
// limiter each. These rules give their names and kinds to every customer's.
var (
	requestRules = []weir.Rule{weir.PerSecond(1, 1).Named("requests")}
	tokenRules   = []weir.Rule{weir.PerSecond(1, 1).Named("tokens"), weir.Calendar(1, weir.Month, nil).Named("quota")}
)

type gateway struct {
	customers        map[string]*customer // by name, which is also the limiters' key
	requests, tokens *weir.Limiter
	reporter         httplimit.Reporter
}

// newGateway carries on from the usage that save left in dir, if any.
func newGateway(c config, dir string, clock weir.Clock) (g *gateway, err error) {
	g = &gateway{customers: c.Customers}
	if g.requests, err = restore(dir, "requests", weir.Config{Rules: requestRules, Clock: clock}); err != nil {
		return nil, err
	}
	if g.tokens, err = restore(dir, "tokens", weir.Config{Rules: tokenRules, Clock: clock}); err != nil {
		return nil, err
	}
	for name, cu := range c.Customers {
		plan := c.Plans[cu.Plan]
		if cu.requests, err = g.requests.WithRules(cmp.Or(cu.Requests, plan.Requests)); err == nil {
			cu.tokens, err = g.tokens.WithRules(cmp.Or(cu.Tokens, plan.Tokens), cmp.Or(cu.Quota, plan.Quota))
		}
		if err != nil {
			return nil, fmt.Errorf("customer %q: %w", name, err)
		}
	}
	return g, nil
}

// spend runs work if the customer can afford a request of estimate tokens, and then
// corrects the charge to the tokens that work used. Otherwise it answers 429.
func (g *gateway) spend(w http.ResponseWriter, r *http.Request, name string, estimate int64, work func() (used int64)) {
	c := g.customers[name]
	claims := []weir.Claim{{Backend: c.requests, Key: name, N: 1}, {Backend: c.tokens, Key: name, N: estimate}}
	ticket, _ := weir.Acquire(r.Context(), claims...) // local limiters do not fail
	g.reporter.Headers(claims[ticket.Claim].Backend, ticket.Decision, w.Header().Set)
	if !ticket.Allowed {
		httplimit.Deny(w, ticket.Decision)
		return
	}
	if err := ticket.Settle(1, work()); err != nil { // claim 1 is the tokens
		log.Print(err)
	}
}

type usage struct{ Limit, Used, Debt int64 }

// usage returns how a customer stands under each rule.
func (g *gateway) usage(name string) map[string]usage {
	c, byRule := g.customers[name], map[string]usage{}
	for _, d := range append(c.requests.Usage(name), c.tokens.Usage(name)...) {
		byRule[d.Rule] = usage{d.Limit, d.Limit - d.Remaining + d.Debt, d.Debt}
	}
	return byRule
}

func (g *gateway) reset(name string) {
	g.requests.Reset(name)
	g.tokens.Reset(name)
}

func (g *gateway) save(dir string) error {
	return errors.Join(saveFile(dir, "requests", g.requests), saveFile(dir, "tokens", g.tokens))
}
