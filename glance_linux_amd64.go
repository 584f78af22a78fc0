//go:build !purego && !race

package weir

// glance is glanceInGo in one piece, for a clock that has calibrated its counter.
// For any other it jumps there. It gives no spot if the counter is due to be
// anchored, and it writes nothing.
//
// The race detector cannot see that a load in assembly is atomic, and would
// report what follows it, so it gets the Go.
//
//go:noescape
func glance(l *Limiter, key string, long uint64) (tag uint64, p spot)
