package replay

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/policy"
)

// A PolicyFile is a policy that has been made fit for a replay: it has no store, no
// concurrency rule and no wait.
type PolicyFile struct {
	Name string
	// Attributes are those that it needs of each request, beginning with the ip.
	Attributes []Attribute
	// IP says how it finds a client's address.
	IP httplimit.IPConfig

	config policy.Config
	plans  []string // all that the file names
	notes  []string // on what has been left out
}

// An Attribute is one that a policy uses.
type Attribute struct {
	Name string
	// Header is where a trusted proxy gives it, if anywhere.
	Header string
	// Optional is set for an ip that no limit names, which only stands in for a missing key.
	Optional bool
	IsKey    bool // of a key or a share
	IsCost   bool
}

// AttributeName returns the one spelling that a [PolicyFile] has for an attribute's name.
func AttributeName(name string) string {
	if header, ok := strings.CutPrefix(strings.ToLower(name), "header:"); ok {
		return "header:" + http.CanonicalHeaderKey(header)
	}
	return name
}

// NewPolicyFile checks c as it is, and takes out what cannot be replayed. It takes over c's memory.
func NewPolicyFile(name string, c policy.Config) (*PolicyFile, error) {
	if err := c.Validate(); err != nil {
		return nil, err
	}
	f := &PolicyFile{
		Name: name, plans: planNames(c.Limits), Attributes: []Attribute{{Name: "ip", Optional: true}},
		IP: httplimit.IPConfig{TrustedProxies: c.TrustedProxies, Header: c.ClientIPHeader, IPv6Prefix: c.IPv6Prefix},
	}
	var concurrent, waiting []string
	for _, l := range c.Limits {
		if slices.ContainsFunc(l.Rules, isConcurrency) {
			concurrent = append(concurrent, l.Name)
		}
		if l = withRatesAlone(l); len(l.Rules) == 0 {
			continue
		}
		if l.Wait > 0 && !l.Shadow {
			waiting = append(waiting, l.Name)
		}
		l.Wait = 0
		f.addAttributes(&l)
		f.config.Limits = append(f.config.Limits, l)
	}
	if len(f.config.Limits) == 0 {
		return nil, errors.New("every rule limits requests in flight, and a replay does not know when each ended; try them on live traffic, in shadow mode")
	}
	f.config.IPv6Prefix = c.IPv6Prefix
	f.keepPlans()
	for name, header := range c.AttributeHeaders {
		if i := f.indexOf(name); i >= 0 {
			f.Attributes[i].Header = header
		}
	}
	f.note("concurrency rules are left out, since a replay does not know when each request ended", concurrent)
	f.note("a replay does not wait, so a request that would have been held counts as denied", waiting)
	return f, nil
}

// note says something of some limits, if there are any.
func (f *PolicyFile) note(text string, limits []string) {
	if len(limits) > 0 {
		f.notes = append(f.notes, fmt.Sprintf("%s: %s (in %s).", f.Name, text, strings.Join(limits, ", ")))
	}
}

func isConcurrency(r weir.Rule) bool { return r.Algorithm == weir.AlgorithmConcurrency }

// withRatesAlone returns l without its concurrency rule, in its plans and overrides too.
func withRatesAlone(l policy.Limit) policy.Limit {
	l.Rules = slices.DeleteFunc(l.Rules, isConcurrency)
	rates := func(rules []weir.Rule) []weir.Rule {
		rules = slices.DeleteFunc(rules, isConcurrency)
		if len(l.Rules) == 1 && len(rules) == 1 {
			rules[0].Name = "" // a lone rule has another name in memory than on Redis
		}
		return rules
	}
	for name, rules := range l.Plans {
		l.Plans[name] = rates(rules)
	}
	for i := range l.Overrides {
		l.Overrides[i].Rules = rates(l.Overrides[i].Rules)
	}
	l.Overrides = slices.DeleteFunc(l.Overrides, func(o policy.Override) bool { return len(o.Rules) == 0 })
	return l
}

// planNames returns, sorted, the plans that a request may have under some limits.
func planNames(limits []policy.Limit) (names []string) {
	for _, l := range limits {
		names = slices.AppendSeq(slices.AppendSeq(names, maps.Keys(l.Plans)), maps.Keys(l.Weights))
		for _, value := range l.Match["plan"] {
			if value != "" && !strings.Contains(value, "*") {
				names = append(names, value)
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// keepPlans has the first limit name the plans that only limits now left out did, with no
// numbers of their own. The policy would otherwise refuse their requests.
func (f *PolicyFile) keepPlans() {
	named, first := planNames(f.config.Limits), &f.config.Limits[0]
	plans, weights := map[string][]weir.Rule{}, map[string]float64{}
	for _, name := range f.plans {
		if _, found := slices.BinarySearch(named, name); !found {
			plans[name], weights[name] = nil, 1
		}
	}
	maps.Copy(plans, first.Plans)
	maps.Copy(weights, first.Weights)
	if len(first.Share) > 0 {
		first.Weights = weights
	} else {
		first.Plans = plans
	}
}

func (f *PolicyFile) addAttributes(l *policy.Limit) {
	for _, name := range slices.Concat(l.Key, l.Share) {
		f.use(name).IsKey = true
	}
	for _, name := range slices.Sorted(maps.Keys(l.Match)) {
		f.use(name)
	}
	if isNumber := strings.Trim(l.Cost, "0123456789") == ""; !isNumber {
		f.use(l.Cost).IsCost = true
	}
	if len(l.Plans)+len(l.Weights) > 0 {
		f.use("plan")
	}
}

// use returns the attribute of that name, which it adds if it is new.
func (f *PolicyFile) use(name string) *Attribute {
	i := f.indexOf(name)
	if i < 0 {
		i, f.Attributes = len(f.Attributes), append(f.Attributes, Attribute{Name: AttributeName(name)})
	}
	f.Attributes[i].Optional = false
	return &f.Attributes[i]
}

func (f *PolicyFile) indexOf(name string) int {
	name = AttributeName(name)
	return slices.IndexFunc(f.Attributes, func(a Attribute) bool { return a.Name == name })
}
