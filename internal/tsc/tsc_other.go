//go:build purego || !linux || !amd64

package tsc

// Without a counter, the built-in clock is the runtime's.

func IsUsable() bool      { return false }
func Read() uint64        { return 0 }
func ReadOrdered() uint64 { return 0 }
