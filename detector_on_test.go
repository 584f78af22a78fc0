//go:build race

package weir_test

// The race detector slows the long seeded tests tenfold, and they also run
// without it, so under it they take this many times fewer seeds.
const seedDivisor = 8
