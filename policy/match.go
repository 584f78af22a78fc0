package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/weir/weir/internal/clientkey"
	"github.com/weir/weir/internal/wildcard"
)

// A condition is what one attribute must be for a limit to apply: any of some values.
type condition struct {
	attribute int
	kind      kind

	empty    bool     // no value will do
	anything bool     // every other will
	exact    []string // sorted
	patterns []wildcard.Pattern
	networks []netip.Prefix
}

func newCondition(index int, a *attribute, values []string) (condition, error) {
	c := condition{attribute: index, kind: a.kind}
	if len(values) == 0 {
		return c, errors.New(`there is no value; write one, a list, "*" for any or "" for none`)
	}
	for _, value := range values {
		if err := c.add(a, value); err != nil {
			return c, err
		}
	}
	slices.Sort(c.exact)
	return c, nil
}

func (c *condition) add(a *attribute, value string) error {
	switch {
	case len(value) > maxValue:
		return fmt.Errorf("a value has %d bytes; use at most %d", len(value), maxValue)
	case value == "":
		c.empty = true
	case value == "*":
		c.anything = true
	case a.kind == kindIP:
		network, ok := clientkey.ParseNetwork(value)
		if !ok {
			return fmt.Errorf("%.60q is not valid; write an address, or a network such as 10.0.0.0/8", value)
		}
		c.networks = append(c.networks, network)
	case a.kind == kindPath && value[0] == '*':
		c.patterns = append(c.patterns, wildcard.New(withoutFinalSlash(value)))
	case a.kind == kindPath && (value[0] != '/' || strings.Contains(value, "?")):
		return fmt.Errorf("%.100q would match no path; begin it with /, and leave out any query", value)
	default:
		if value = a.spelt(value); a.kind == kindPath {
			value = withoutFinalSlash(value)
		}
		if strings.Contains(value, "*") {
			c.patterns = append(c.patterns, wildcard.New(value))
		} else {
			c.exact = append(c.exact, value)
		}
	}
	return nil
}

// holds reports whether a value, in its usual spelling, is one of c's.
func (c *condition) holds(value string) bool {
	switch {
	case value == "":
		return c.empty
	case c.anything:
		return true
	case c.kind == kindIP:
		addr := clientkey.Addr(addressOf(value))
		return slices.ContainsFunc(c.networks, func(n netip.Prefix) bool { return n.Contains(addr) })
	case c.has(value):
		return true
	}
	return c.kind == kindPath && value[len(value)-1] == '/' && c.has(withoutFinalSlash(value))
}

func (c *condition) has(value string) bool {
	for _, p := range c.patterns {
		if p.Matches(value) {
			return true
		}
	}
	_, found := slices.BinarySearch(c.exact, value)
	return found
}
