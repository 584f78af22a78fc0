// Package manual has no code. Its tests run those of the manual's snippets that are not
// part of some package's Examples.
package manual
