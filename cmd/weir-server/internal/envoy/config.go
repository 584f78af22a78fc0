package envoy

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/weir/weir"
	"github.com/weir/weir/cmd/weir-server/internal/configfile"
)

// This file reads envoyproxy/ratelimit's YAML into a tree.

// A Config is the rules in a directory, once they have been checked. Give it to one Service, once.
type Config struct {
	// Warnings name the fields that are ignored because of where they stand.
	Warnings []string

	domains map[string]*node
	files   map[string]string // by domain
	limits  []*limit
}

func newConfig() *Config { return &Config{domains: map[string]*node{}, files: map[string]string{}} }

// These have the fields of a file. Where a field is a yaml.Node, that is for its line or its tag.
type (
	fileFields struct {
		Domain      string
		Descriptors []nodeFields
		Rest        otherFields `yaml:",inline"`
	}
	nodeFields struct {
		Key            yaml.Node
		Value          string
		RateLimit      *limitFields `yaml:"rate_limit"`
		Rule           string
		Descriptors    []nodeFields
		ShadowMode     bool `yaml:"shadow_mode"`
		QuotaMode      bool `yaml:"quota_mode"`
		ShareThreshold bool `yaml:"share_threshold"`
		// These three are about that service's metrics and metadata.
		DetailedMetric bool `yaml:"detailed_metric"`
		ValueToMetric  bool `yaml:"value_to_metric"`
		Metadata       yaml.Node
		Rest           otherFields `yaml:",inline"`
	}
	limitFields struct {
		Name            string
		Unit            string
		UnitMultiplier  yaml.Node `yaml:"unit_multiplier"`
		RequestsPerUnit yaml.Node `yaml:"requests_per_unit"`
		Unlimited       bool
		Replaces        []replacedFields
		Rest            otherFields `yaml:",inline"`
	}
	replacedFields struct {
		Name string
		Rest otherFields `yaml:",inline"`
	}
	otherFields map[string]yaml.Node
)

// knownFields are those that envoyproxy/ratelimit accepts anywhere in a file, and ignores where they do not belong.
var knownFields = []string{
	"descriptors", "detailed_metric", "domain", "key", "metadata", "name", "quota_mode", "rate_limit", "replaces", "requests_per_unit",
	"shadow_mode", "share_threshold", "unit", "unit_multiplier", "unlimited", "value", "value_to_metric",
}

// A fileReader adds one file to a Config.
type fileReader struct {
	*Config
	path, domain string
}

func (c *Config) addFile(path string, data []byte) error {
	document, err := configfile.ParseYAML(data)
	if err != nil {
		return err
	}
	var f fileFields
	if err := document.Decode(&f); err != nil {
		return fmt.Errorf("%.2000w", err)
	}
	r := fileReader{c, path, f.Domain}
	switch err := r.checkOthers(f.Rest); {
	case err != nil:
		return err
	case f.Domain == "":
		return errors.New("there is no domain; add the one that Envoy's filter names")
	case c.domains[f.Domain] != nil:
		return fmt.Errorf("%s has the domain %.100q too; keep each domain in one file", c.files[f.Domain], f.Domain)
	}
	c.domains[f.Domain], c.files[f.Domain] = new(node), path
	return r.addAll(c.domains[f.Domain], nil, document.Line, f.Descriptors)
}

func (r fileReader) checkOthers(fields otherFields) error {
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		line := fields[name].Line
		if !slices.Contains(knownFields, name) {
			return fmt.Errorf("line %d: %.100q is not a field here; use a descriptor's rule, or one of %s", line, name, strings.Join(knownFields, ", "))
		}
		r.Warnings = append(r.Warnings, fmt.Sprintf("%s: line %d: %s is ignored where it stands; check its indentation", r.path, line, name))
	}
	return nil
}

// addAll gives children to a parent, which has these keys on the way to it and stands at that line.
func (r fileReader) addAll(parent *node, keys []string, line int, children []nodeFields) error {
	for i := range children {
		f := &children[i]
		if err := r.checkOthers(f.Rest); err != nil {
			return err
		}
		var key string
		if f.Key.Decode(&key) != nil || key == "" {
			return fmt.Errorf("line %d: a descriptor here or below has no key; give it one, as text", cmp.Or(f.Key.Line, line))
		}
		keys, line := append(slices.Clip(keys), key), f.Key.Line
		child, err := r.newNode(f, keys)
		if err == nil {
			err = parent.add(key, f.Value, child)
		}
		if err != nil {
			return fmt.Errorf("line %d: descriptor %.100q: %w", line, key, err)
		}
		if err := r.addAll(child, keys, line, f.Descriptors); err != nil {
			return err
		}
	}
	return nil
}

func (r fileReader) newNode(f *nodeFields, keys []string) (n *node, err error) {
	n = new(node)
	if f.ShareThreshold {
		n.shared = f.Value
	}
	switch {
	case len(keys) > MaxEntries:
		return nil, fmt.Errorf("it is nested %d deep, and a call's descriptor has at most %d entries; remove a level", len(keys), MaxEntries)
	case f.QuotaMode:
		return nil, errors.New("quota_mode is not supported; remove it, and a request must be within all its limits")
	case f.ShareThreshold && !strings.Contains(f.Value, "*"):
		return nil, errors.New("share_threshold is for a value with a *; add one, or remove share_threshold")
	case f.RateLimit != nil && f.Rule != "":
		return nil, errors.New("both rate_limit and rule are given; keep one")
	case f.RateLimit != nil:
		n.limit, err = r.newLimit(f.RateLimit)
	case f.Rule != "":
		n.limit, err = parseLimit(f.Rule)
	default:
		return n, nil
	}
	if err != nil {
		return nil, err
	}
	if l := n.limit; !l.isUnlimited() {
		l.counter, l.shadow, r.limits = counterName(r.domain, keys, l.rule), f.ShadowMode, append(r.limits, l)
		err = checkRule(l.rule)
	}
	return n, err
}

// newLimit returns the limit of a rate_limit, which is a fixed window.
func (r fileReader) newLimit(f *limitFields) (*limit, error) {
	l := &limit{terms: terms{rule: weir.Rule{Name: f.Name, Limit: weir.Unlimited}}}
	if err := r.checkOthers(f.Rest); err != nil {
		return nil, err
	}
	for _, other := range f.Replaces {
		if err := r.checkOthers(other.Rest); err != nil {
			return nil, err
		}
		if other.Name == "" || other.Name == f.Name {
			return nil, fmt.Errorf("replaces has the name %.100q; give that of another rate_limit", other.Name)
		}
		l.replaces = append(l.replaces, other.Name)
	}
	length := unitLength(strings.ToUpper(f.Unit))
	switch {
	case f.Unlimited && length > 0:
		return nil, errors.New("both unlimited and a unit are given; keep one")
	case f.Unlimited:
		return l, nil
	case length == 0:
		return nil, fmt.Errorf("the unit is %.100q; use second, minute, hour, day, week, month or year", f.Unit)
	}
	count, countErr := wholeNumber("requests_per_unit", &f.RequestsPerUnit, 0)
	multiplier, err := wholeNumber("unit_multiplier", &f.UnitMultiplier, 1)
	if err := cmp.Or(countErr, err); err != nil {
		return nil, err
	}
	l.rule, err = fixedWindow(count, length, multiplier)
	l.rule.Name = f.Name
	return l, err
}

// wholeNumber returns the value of a field, which may be missing. The library would round a fraction down.
func wholeNumber(field string, n *yaml.Node, otherwise uint32) (value uint32, _ error) {
	if n.ShortTag() == "!!null" {
		return otherwise, nil
	}
	if n.ShortTag() != "!!int" || n.Decode(&value) != nil {
		return 0, fmt.Errorf("%s is %.40q; write a whole number below 2^32, in plain digits and without quotes", field, n.Value)
	}
	return value, nil
}

// parseLimit returns the limit of a rule's text.
func parseLimit(text string) (*limit, error) {
	rule, err := weir.ParseRule(text)
	switch {
	case err != nil:
		return nil, err
	case rule.Algorithm == weir.AlgorithmConcurrency:
		return nil, fmt.Errorf("%q counts requests in flight, but Envoy does not say when one ends; use a rate limit", rule)
	case rule.Algorithm == weir.AlgorithmCalendar && rule.Period == 24*time.Hour && rule.Zone == "":
		rule.Algorithm = weir.AlgorithmFixedWindow // which counts alike, and shares the counts of "unit: day"
	}
	return &limit{terms: terms{rule: rule}}, nil
}
