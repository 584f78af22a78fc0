//go:build purego || !linux || !amd64

package weir

// Without a counter, the built-in clock is the runtime's.

func counterIsUsable() bool      { return false }
func readCounter() uint64        { return 0 }
func readCounterOrdered() uint64 { return 0 }
