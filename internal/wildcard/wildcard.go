// Package wildcard matches text in which * stands for any run of characters.
package wildcard

import "strings"

// A Pattern is the texts round and between its wildcards, so it has at least two.
type Pattern []string

// New returns the pattern of a text that has at least one *.
func New(text string) Pattern { return strings.Split(text, "*") }

// Matches reports whether the whole of value fits p.
func (p Pattern) Matches(value string) bool {
	last := len(p) - 1
	rest, ok := strings.CutPrefix(value, p[0])
	for i := 1; ok && i < last; i++ {
		_, rest, ok = strings.Cut(rest, p[i])
	}
	return ok && strings.HasSuffix(rest, p[last])
}
