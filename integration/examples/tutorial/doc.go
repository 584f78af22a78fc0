// Package tutorial has no code. Each directory in it is the program of docs/tutorial.md after
// one step, and its test runs the page's commands against them.
package tutorial
