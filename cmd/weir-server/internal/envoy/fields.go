package envoy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// This file takes the values out of YAML's mappings, with errors that give a line and a remedy.

// maxWarnings bounds those of a Config.
const maxWarnings = 100

// knownFields are those that envoyproxy/ratelimit accepts anywhere in a file, and ignores where they do not belong.
var knownFields = []string{
	"descriptors", "detailed_metric", "domain", "key", "metadata", "name", "quota_mode", "rate_limit", "replaces", "requests_per_unit",
	"shadow_mode", "share_threshold", "unit", "unit_multiplier", "unlimited", "value", "value_to_metric",
}

// A fileReader adds one file to a Config.
type fileReader struct {
	*Config
	path, domain string
	names        map[string]bool // of its limits
	replaced     map[string]int  // the names to replace, each with a line that has it
	err          error           // the first mistake in a field, after which all mappings read as empty
}

func (r *fileReader) fail(line int, format string, args ...any) {
	if r.err == nil {
		r.err = fmt.Errorf("line %d: %s", line, fmt.Sprintf(format, args...))
	}
}

func (r *fileReader) warn(line int, text string) {
	if len(r.Warnings) < maxWarnings {
		r.Warnings = append(r.Warnings, fmt.Sprintf("%s: line %d: %s", r.path, line, text))
	}
}

// fields are those of one mapping that have not been taken yet.
type fields struct {
	reader  *fileReader
	mapping *yaml.Node
	byName  map[string]yaml.Node
}

// fieldsOf returns those of n. An error calls it what.
func (r *fileReader) fieldsOf(what string, n *yaml.Node) *fields {
	f := &fields{reader: r, mapping: cmp.Or(n.Alias, n)}
	if r.err == nil && (f.mapping.Kind != yaml.MappingNode || n.Decode(&f.byName) != nil) {
		r.fail(n.Line, `%s is %s; write its fields, each as "name: value"`, what, show(f.mapping))
	}
	return f
}

// show returns a value as an error quotes it.
func show(n *yaml.Node) string {
	switch n.Kind {
	case yaml.SequenceNode:
		return "a list"
	case yaml.MappingNode:
		return "a mapping"
	}
	return fmt.Sprintf("%.40q", n.Value)
}

// take returns a field's value, or nil if it has none.
func (f *fields) take(name string) *yaml.Node {
	value, ok := f.byName[name]
	if !ok {
		return nil
	}
	if delete(f.byName, name); value.ShortTag() == "!!null" {
		f.reader.warn(value.Line, name+" is empty; give it a value, or remove it")
		return nil
	}
	return cmp.Or(value.Alias, new(value))
}

func (f *fields) text(name string) (text string) {
	if n := f.take(name); n != nil && n.Decode(&text) != nil {
		f.reader.fail(n.Line, "%s is %s; write one text, in quotes if it has brackets", name, show(n))
	}
	return text
}

func (f *fields) flag(name string) (isSet bool) {
	if n := f.take(name); n != nil && n.Decode(&isSet) != nil {
		f.reader.fail(n.Line, "%s is %s; write true or false, without quotes", name, show(n))
	}
	return isSet
}

// number does not leave it to the library, which would round a fraction down and read 010 as 8.
func (f *fields) number(name string, otherwise uint32) uint32 {
	n := f.take(name)
	if n == nil {
		return otherwise
	}
	digits := strings.ReplaceAll(strings.TrimPrefix(n.Value, "+"), "_", "")
	value, err := strconv.ParseUint(digits, 10, 32)
	if err != nil || n.ShortTag() != "!!int" || digits[0] == '0' && value > 7 {
		f.reader.fail(n.Line, "%s is %s; write a whole number below 2^32, in plain digits, without quotes or a leading zero", name, show(n))
	}
	return uint32(value)
}

func (f *fields) list(name string) []*yaml.Node {
	n := f.take(name)
	if n == nil {
		return nil
	}
	if n.Kind != yaml.SequenceNode {
		f.reader.fail(n.Line, "%s is %s; write a list, with a dash before each item", name, show(n))
	} else if f.reader.items += len(n.Content); f.reader.items > maxItems {
		f.reader.fail(n.Line, "the lists have more than %d items in all; leave out a value, or use a *, to match many", maxItems)
	}
	return n.Content
}

// checkRest warns of the fields that are left, or fails if one is unknown.
func (f *fields) checkRest() {
	for _, name := range slices.Sorted(maps.Keys(f.byName)) {
		if !slices.Contains(knownFields, name) {
			f.reader.fail(f.lineOf(name), "%.100q is not a field here; use a descriptor's rule, or one of %s", name, strings.Join(knownFields, ", "))
			return
		}
		f.reader.warn(f.lineOf(name), name+" is ignored where it stands; check its indentation")
	}
}

// finish is checkRest, and returns the first mistake in any field of the file.
func (f *fields) finish() error {
	f.checkRest()
	return f.reader.err
}

// lineOf returns the line of a field's name, or that of its value if it was merged in.
func (f *fields) lineOf(name string) int {
	for i := 0; i < len(f.mapping.Content); i += 2 {
		if key := f.mapping.Content[i]; key.Value == name {
			return key.Line
		}
	}
	return f.byName[name].Line
}
