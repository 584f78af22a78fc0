package replay

import (
	"fmt"
	"slices"
	"time"

	"github.com/weir/weir"
)

// KeyNote returns a warning if the keys are unlikely to tell clients apart, or else "".
// Its advice depends on whether the user has named any trusted proxies.
func (r *Report) KeyNote(trustsProxies bool) string {
	const least, nearlyAll = 5, 0.9
	advice := "give --trusted-proxy or --ip-field x-forwarded-for"
	if r.Policies[0].Limits != nil {
		advice = "add it to the policy's trusted_proxies"
	}
	if trustsProxies {
		advice = "check that it is among the trusted ones, and that its X-Forwarded-For is logged"
	}
	switch all := nearlyAll * float64(r.Requests); {
	case r.Requests < least || len(r.Inputs[0].KeyFields) == 0:
	case float64(r.mostRequests) >= all:
		return fmt.Sprintf("%d of %d requests have the same key. If it is a proxy's address, %s.", r.mostRequests, r.Requests, advice)
	case float64(r.Clients) >= all:
		return fmt.Sprintf("%d requests have %d keys, nearly one each. Check that the key's fields name a client, not a request.", r.Requests, r.Clients)
	}
	return ""
}

// PrecisionNote returns a warning if a rule denied requests that finer times might have
// let through, or else "".
func (r *Report) PrecisionNote() string {
	for _, p := range r.Policies {
		rules := slices.Clone(p.Rules)
		for _, l := range p.Limits {
			rules = append(rules, l.Rules...)
		}
		for _, rule := range rules {
			if !r.fractions && rule.subsecond && rule.Denied+rule.WouldDeny > 0 {
				return fmt.Sprintf("The times are whole seconds, so a second's requests arrive at one instant, and %q may deny more than it would live. Log milliseconds to test it.", rule.Rule)
			}
		}
	}
	return ""
}

// isSubsecond reports whether a rule admits more in a second than it does at one instant.
func isSubsecond(rule weir.Rule) bool {
	if rule.Limit == 0 {
		return false
	}
	if rule.Burst == 0 {
		return rule.Period < time.Second
	}
	return float64(rule.Burst) < float64(rule.Limit)/rule.Period.Seconds()
}
