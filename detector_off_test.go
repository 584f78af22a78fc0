//go:build !race

package weir_test

const seedDivisor = 1
