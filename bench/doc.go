// Package bench measures weir beside other Go rate limiters. It holds only
// tests and benchmarks; run them with `make bench` at the repository's root.
package bench
