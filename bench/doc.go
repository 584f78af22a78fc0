// Package bench measures weir beside other Go rate limiters. It holds only
// tests and benchmarks; README.md says how to run them.
package bench
