package envoy

import (
	"errors"
	"slices"
	"strings"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/wildcard"
)

// This file finds the limit of a descriptor, and the key that it counts under.

// A node is a domain, or a descriptor in a file.
type node struct {
	children map[string]*branch // by key
	limit    *limit             // nil if there is none
	shared   string             // the pattern, if all the values that fit it have one count
}

// A branch is the children of a node that have one key.
type branch struct {
	// byValue has them all, and under "" the one for any value.
	byValue  map[string]*node
	patterns []patternNode // in the file's order
}

type patternNode struct {
	wildcard.Pattern
	*node
}

// A limit is a node's rate_limit or rule.
type limit struct {
	terms
	replaces []string
	meter    *meter // set by the Service, unless the limit is unlimited
}

func (l *limit) isUnlimited() bool { return l.rule.Limit == weir.Unlimited }

func (n *node) add(key, value string, child *node) error {
	if n.children == nil {
		n.children = map[string]*branch{}
	}
	b := n.children[key]
	if b == nil {
		b = &branch{byValue: map[string]*node{}}
		n.children[key] = b
	}
	if b.byValue[value] != nil {
		return errors.New("an earlier one beside it has the same key and value; keep one")
	}
	if b.byValue[value] = child; strings.Contains(value, "*") {
		b.patterns = append(b.patterns, patternNode{wildcard.New(value), child})
	}
	return nil
}

// child returns the node for an entry: that of its value, of the first pattern that fits, or of any value.
func (n *node) child(entry *common.RateLimitDescriptor_Entry) *node {
	b, value := n.children[entry.GetKey()], entry.GetValue()
	if b == nil {
		return nil
	}
	if exact := b.byValue[value]; exact != nil && value != "" {
		return exact
	}
	if i := slices.IndexFunc(b.patterns, func(p patternNode) bool { return p.Matches(value) }); i >= 0 {
		return b.patterns[i].node
	}
	return b.byValue[""]
}

// match goes down one level for each entry, and never back. It returns the last node's limit, which
// may be nil, and the entries' key. Users have stored these keys.
func (n *node) match(domain string, entries []*common.RateLimitDescriptor_Entry) (_ *limit, key string) {
	parts := append(make([]string, 0, 1+2*MaxEntries), domain)
	for _, entry := range entries {
		if n = n.child(entry); n == nil {
			return nil, ""
		}
		if parts = append(parts, entry.GetKey(), entry.GetValue()); n.shared != "" {
			parts[len(parts)-1] = n.shared
		}
	}
	if n.limit == nil {
		return nil, ""
	}
	return n.limit, weir.JoinKey(parts...)
}

// keyOf returns the key of entries that no node has matched, as match would with no shared pattern.
func keyOf(domain string, entries []*common.RateLimitDescriptor_Entry) string {
	parts := append(make([]string, 0, 1+2*MaxEntries), domain)
	for _, entry := range entries {
		parts = append(parts, entry.GetKey(), entry.GetValue())
	}
	return weir.JoinKey(parts...)
}
