package httplimit

import (
	"math/big"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir"
)

// A policy is the header text for decisions that describe one rule.
type policy struct {
	name string // quoted
	list string // the value of RateLimit-Policy
}

// policyName returns a rule's name in printable ASCII, as headers need it.
func policyName(name string, index int) string {
	switch {
	case name == "" && index == 0:
		return "default"
	case name == "":
		return "rule-" + strconv.Itoa(index+1)
	case strings.ContainsFunc(name, func(r rune) bool { return r < ' ' || r > '~' }):
		return url.PathEscape(name)
	}
	return name
}

// quotedName returns policyName as a structured-field string. strconv.Quote will
// do, because in printable ASCII both syntaxes escape only the quote and the
// backslash.
func quotedName(name string, index int) string { return strconv.Quote(policyName(name, index)) }

// barePolicy describes a decision whose rule is not known.
func barePolicy(d *weir.Decision) policy {
	name := quotedName(d.Rule, int(d.RuleIndex))
	return policy{name, name + ";q=" + strconv.FormatInt(min(d.Limit, maxInteger), 10)}
}

// newPolicy returns the policy for decisions that describe rules[binding]; it
// lists all the rules. Names in the header must differ by more than case, so a
// rule whose name clashes with an earlier one, or with that of rules[binding], is
// left out. rules[binding] is always listed.
func newPolicy(rules []weir.Rule, binding int) policy {
	own := quotedName(rules[binding].Name, binding)
	seen := []string{strings.ToLower(own)}
	var items []string
	for i, r := range rules {
		name := quotedName(r.Name, i)
		if folded := strings.ToLower(name); i == binding || !slices.Contains(seen, folded) {
			seen, items = append(seen, folded), append(items, name+policyParameters(r))
		}
	}
	return policy{own, strings.Join(items, ", ")}
}

// policyParameters formats a rule's capacity (q) and the time it takes to refill
// (w). The time is rounded up to whole seconds, and the quota is scaled to match
// and rounded down, so the stated rate is never above the real one. A
// calendar rule's time is its nominal Period, so every month is given as 30 days.
func policyParameters(r weir.Rule) string {
	quota, window := big.NewInt(max(r.Capacity(), 0)), ""
	if r.Limit > 0 && r.Period > 0 && quota.Sign() > 0 {
		period := big.NewInt(int64(r.Period))
		scale := new(big.Int).Mul(big.NewInt(r.Limit), big.NewInt(int64(time.Second)))
		w := new(big.Int).Mul(quota, period)
		w.Sub(w, big.NewInt(1)).Div(w, scale).Add(w, big.NewInt(1))
		quota.Mul(w, scale).Div(quota, period)
		window = ";w=" + integerText(w)
	}
	return ";q=" + integerText(quota) + window
}

func integerText(n *big.Int) string {
	if !n.IsInt64() || n.Int64() > maxInteger {
		return strconv.FormatInt(maxInteger, 10)
	}
	return n.String()
}
