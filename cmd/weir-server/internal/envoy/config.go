package envoy

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/weir/weir"
	"github.com/weir/weir/cmd/weir-server/internal/configfile"
)

// This file reads envoyproxy/ratelimit's YAML into a tree.

// A Config is the rules in a directory, once they have been checked. Give it to one Service, once.
type Config struct {
	// Warnings name what is accepted, as envoyproxy/ratelimit accepts it, but is likely a mistake.
	Warnings []string

	domains map[string]*node
	files   map[string]string // by domain
	limits  []*limit
	items   int // in all lists
}

func newConfig() *Config { return &Config{domains: map[string]*node{}, files: map[string]string{}} }

// HasQuota reports whether some rule has a period of a day or more.
func (c *Config) HasQuota() bool {
	return slices.ContainsFunc(c.limits, func(l *limit) bool { return l.rule.Period >= day })
}

func (c *Config) addFile(path string, data []byte) error {
	document, err := configfile.ParseYAML(data)
	if err != nil {
		return err
	}
	r := &fileReader{Config: c, path: path, names: map[string]bool{}, replaced: map[string]int{}}
	f := r.fieldsOf("the file", document)
	r.domain = f.text("domain")
	children := f.list("descriptors")
	switch err := f.finish(); {
	case err != nil:
		return err
	case r.domain == "":
		return errors.New("there is no domain; add the one that Envoy's filter names")
	case c.domains[r.domain] != nil:
		return fmt.Errorf("%s has the domain %.100q too; keep each domain in one file", c.files[r.domain], r.domain)
	}
	c.domains[r.domain], c.files[r.domain] = new(node), path
	if err := r.addAll(c.domains[r.domain], nil, children); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(r.replaced)) {
		if !r.names[name] {
			r.warn(r.replaced[name], fmt.Sprintf("no limit in this file has the name %.100q, so nothing is replaced; check its spelling", name))
		}
	}
	return nil
}

// A descriptor is the fields of one in a file.
type descriptor struct {
	line                        int
	key, value, rule            string
	rateLimit                   *rateLimit
	children                    []*yaml.Node
	isShadow, isQuota, isShared bool
}

// A rateLimit is the fields of a rate_limit.
type rateLimit struct {
	name, unit           string
	requests, multiplier uint32
	isUnlimited          bool
	replaces             []string
}

func (r *fileReader) readDescriptor(n *yaml.Node) (descriptor, error) {
	f := r.fieldsOf("a descriptor", n)
	d := descriptor{
		line: n.Line, key: f.text("key"), value: f.text("value"), rule: f.text("rule"), children: f.list("descriptors"),
		isShadow: f.flag("shadow_mode"), isQuota: f.flag("quota_mode"), isShared: f.flag("share_threshold"),
	}
	if limit := f.take("rate_limit"); limit != nil {
		d.rateLimit = r.readRateLimit(limit)
	} else if d.isShadow && d.rule == "" {
		r.warn(d.line, "shadow_mode does not reach the descriptors below; put it beside each rate_limit or rule")
	}
	// These are about that service's metrics and metadata.
	for _, name := range []string{"detailed_metric", "value_to_metric", "metadata"} {
		f.take(name)
	}
	return d, f.finish()
}

func (r *fileReader) readRateLimit(n *yaml.Node) *rateLimit {
	f := r.fieldsOf("rate_limit", n)
	l := &rateLimit{name: f.text("name"), unit: f.text("unit"), isUnlimited: f.flag("unlimited")}
	if _, ok := f.byName["requests_per_unit"]; !ok && !l.isUnlimited {
		r.warn(n.Line, "there is no requests_per_unit, so every request is denied; add it")
	}
	l.requests, l.multiplier = f.number("requests_per_unit", 0), f.number("unit_multiplier", 1)
	for _, item := range f.list("replaces") {
		other := r.fieldsOf("an item of replaces", item)
		name := other.text("name")
		l.replaces, r.replaced[name] = append(l.replaces, name), item.Line
		other.checkRest()
	}
	f.checkRest()
	return l
}

// addAll gives children to a parent, which has these keys on the way to it.
func (r *fileReader) addAll(parent *node, keys []string, children []*yaml.Node) error {
	for _, item := range children {
		d, err := r.readDescriptor(item)
		if err != nil {
			return err
		}
		if d.key == "" {
			return fmt.Errorf("line %d: a descriptor has no key; give it one", d.line)
		}
		keys := append(slices.Clip(keys), d.key)
		child, err := r.newNode(&d, keys)
		if err == nil {
			err = parent.add(d.key, d.value, child)
		}
		if err != nil {
			return fmt.Errorf("line %d: descriptor %.100q: %w", d.line, d.key, err)
		}
		if err := r.addAll(child, keys, d.children); err != nil {
			return err
		}
	}
	return nil
}

func (r *fileReader) newNode(d *descriptor, keys []string) (n *node, err error) {
	n = new(node)
	if d.isShared {
		n.shared = d.value
	}
	switch {
	case len(keys) > MaxEntries:
		return nil, fmt.Errorf("it is nested %d deep, and a call's descriptor has at most %d entries; remove a level", len(keys), MaxEntries)
	case d.isQuota:
		return nil, errors.New("quota_mode is not supported; remove it, and a request must be within all its limits")
	case d.isShared && !strings.Contains(d.value, "*"):
		return nil, errors.New("share_threshold is for a value with a *; add one, or remove share_threshold")
	case d.rateLimit != nil && d.rule != "":
		return nil, errors.New("both rate_limit and rule are given; keep one")
	case d.rateLimit != nil:
		n.limit, err = d.rateLimit.newLimit()
	case d.rule != "":
		n.limit, err = parseLimit(d.rule)
	default:
		return n, nil
	}
	if err != nil {
		return nil, err
	}
	r.names[n.limit.rule.Name] = true
	if l := n.limit; !l.isUnlimited() {
		l.counter, l.shadow, r.limits = counterName(r.domain, keys, l.rule), d.isShadow, append(r.limits, l)
		err = checkRule(l.rule)
	}
	return n, err
}

// newLimit returns the limit of a rate_limit, which is a fixed window.
func (f *rateLimit) newLimit() (_ *limit, err error) {
	for _, name := range f.replaces {
		if name == "" || name == f.name {
			return nil, fmt.Errorf("replaces has the name %.100q; give that of another rate_limit", name)
		}
	}
	rule := weir.Rule{Limit: weir.Unlimited}
	switch length := unitLength(strings.ToUpper(f.unit)); {
	case f.isUnlimited && length > 0:
		return nil, errors.New("both unlimited and a unit are given; keep one")
	case f.isUnlimited:
	case length == 0:
		return nil, fmt.Errorf("the unit is %.100q; use second, minute, hour, day, week, month or year", f.unit)
	default:
		rule, err = fixedWindow(f.requests, length, f.multiplier)
	}
	return &limit{terms: terms{rule: rule.Named(f.name)}, replaces: f.replaces}, err
}

// parseLimit returns the limit of a rule's text.
func parseLimit(text string) (*limit, error) {
	rule, err := weir.ParseRule(text)
	switch {
	case err != nil:
		return nil, err
	case rule.Algorithm == weir.AlgorithmConcurrency:
		return nil, fmt.Errorf("%q counts requests in flight, but Envoy does not say when one ends; use a rate limit", rule)
	case rule.Algorithm == weir.AlgorithmCalendar && rule.Period == day && rule.Zone == "":
		rule.Algorithm = weir.AlgorithmFixedWindow // which counts alike, and shares the counts of "unit: day"
	}
	return &limit{terms: terms{rule: rule}}, nil
}
