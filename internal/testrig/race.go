//go:build race

package testrig

// SeedDivisor divides the seeds of the long seeded tests. The race detector slows
// them tenfold, and they also run without it.
const SeedDivisor = 8

// RaceFlag makes go build reuse the packages that were compiled for the test.
const RaceFlag = "-race"
