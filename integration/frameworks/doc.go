// Package frameworks holds the recipes for chi, gin, echo and fasthttp.
package frameworks
