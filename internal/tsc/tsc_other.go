//go:build purego || !linux || !amd64

package tsc

// IsUsable reports false: this build cannot read the TSC.
func IsUsable() bool { return false }

// Read returns 0 in this build.
func Read() uint64 { return 0 }

// ReadOrdered returns 0 in this build.
func ReadOrdered() uint64 { return 0 }
