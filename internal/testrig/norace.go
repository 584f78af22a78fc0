//go:build !race

package testrig

// SeedDivisor divides the seeds of the long seeded tests under the race detector.
const SeedDivisor = 1
