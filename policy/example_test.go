package policy_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/policy"
)

func mustParse(document string) (c policy.Config) {
	if err := json.Unmarshal([]byte(document), &c); err != nil {
		log.Fatal(err)
	}
	return c
}

const tenantLimits = `{"limits": [
	{"name": "requests", "key": ["tenant"], "rules": ["60/min", "5/1m concurrent"], "plans": {"pro": ["600/min"]}},
	{"name": "tokens", "key": ["tenant"], "cost": "tokens", "rules": ["1000/30d log"], "plans": {"pro": ["unlimited/30d log"]}}
]}`

func ExamplePolicy_Acquire() {
	p, err := policy.Open(mustParse(tenantLimits), policy.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer p.Close()

	for _, plan := range []string{"", "", "pro"} {
		ticket, err := p.Acquire(context.Background(), policy.Attributes{"tenant": "acme", "plan": plan, "tokens": "900"})
		if err != nil {
			log.Fatal(err)
		}
		fmt.Printf("allowed: %v, denied by: %q\n", ticket.Allowed, ticket.DeniedBy)
		_ = ticket.Settle("tokens", 130) // in memory these cannot fail
		_ = ticket.Release()
	}
	// Output:
	// allowed: true, denied by: ""
	// allowed: false, denied by: "tokens"
	// allowed: true, denied by: ""
}

func ExamplePolicy_Middleware() {
	p, err := policy.Open(mustParse(tenantLimits), policy.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer p.Close()
	acme := policy.Attributes{"tenant": "acme", "tokens": "900"} // as authentication would find
	limit, err := p.Middleware(httplimit.Config{}, func(*http.Request) (policy.Attributes, error) { return acme, nil })
	if err != nil {
		log.Fatal(err)
	}
	handler := limit(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if err := p.Settle(r.Context(), "tokens", 130); err != nil {
			log.Print(err)
		}
	}))

	handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/v1/completions", nil))
	usage, err := p.Usage(context.Background(), acme, "tokens")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(usage[0].Used, "of", usage[0].Limit)
	// Output: 130 of 1000
}

func ExamplePolicy_Reload() {
	p, err := policy.Open(mustParse(`{"limits": [{"name": "api", "key": ["ip"], "rules": ["10/s"]}]}`), policy.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer p.Close()

	fmt.Println(p.Reload(mustParse(`{"limits": [{"name": "api", "key": ["ip"], "rules": ["20/s", "1000/day"]}]}`)))
	fmt.Println(p.Reload(mustParse(`{"limits": [{"name": "api", "key": ["ip"], "rules": ["20/s"], "cost": 50}]}`)))
	// Output:
	// <nil>
	// policy: limit "api": a cost of 50 can never fit rule "api=20/s"; lower the cost, or raise the limit
}

func ExampleIssuer() {
	p, err := policy.Open(mustParse(tenantLimits), policy.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer p.Close()
	issuer, err := policy.NewIssuer(p, policy.IssuerConfig{})
	if err != nil {
		log.Fatal(err)
	}
	defer issuer.Close()

	ctx := context.Background()
	answer, err := issuer.Take(ctx, policy.Attributes{"tenant": "acme", "tokens": "900"}, http.Header{})
	if err != nil {
		log.Fatal(err)
	}
	// The ticket is text, which another process can keep and send back, even twice.
	for range 2 {
		fmt.Println(issuer.Settle(ctx, answer.Ticket, map[string]int64{"tokens": 130}))
	}
	// Output:
	// true <nil>
	// false <nil>
}
