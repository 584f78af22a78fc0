//go:build race

package testrig

// SeedDivisor divides the seeds of the long seeded tests. The race detector slows
// them tenfold, and they also run without it.
const SeedDivisor = 8
