// Package policy turns one description of a service's limits into limiters, plans, stores,
// guards and monitors, and keeps them through reloads and restarts.
//
// A [Config] is data, from JSON, YAML or Go:
//
//	store: {dir: /var/lib/weir}
//	limits:
//	  - name: requests
//	    key: [tenant]
//	    rules: [60/min, 5/1m concurrent]
//	    plans: {pro: [600/min]}
//	  - name: tokens
//	    key: [tenant]
//	    cost: tokens
//	    rules: [5000000/month]
//
// A request is a set of [Attributes]. It is charged to every limit that it matches, or to none:
//
//	ticket, err := p.Acquire(ctx, policy.Attributes{"tenant": "acme", "plan": "pro", "tokens": "900"})
//	if err != nil || !ticket.Allowed {
//		return errBusy
//	}
//	defer ticket.Release()
//	return ticket.Settle("tokens", doWork())
//
// [Policy.Middleware] does the same for HTTP requests, [Policy.ForwardAuth] for a gateway's questions, and
// an [Issuer] for callers in other processes. docs/policy.md in the repository is the guide.
package policy
