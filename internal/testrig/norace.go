//go:build !race

package testrig

// SeedDivisor divides the seeds of the long seeded tests under the race detector.
const SeedDivisor = 1

// RaceFlag makes go build reuse the packages that were compiled for the test.
const RaceFlag = "-race=false"
