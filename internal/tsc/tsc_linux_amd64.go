//go:build !purego

package tsc

import (
	"os"
	"sync"
)

// Read returns the TSC. The processor may read it ahead of earlier loads.
func Read() uint64

// ReadOrdered returns the TSC, with no load reordered across the reading.
func ReadOrdered() uint64

// IsUsable reports whether the kernel has found the TSC to run at one rate and to
// agree between cores.
var IsUsable = sync.OnceValue(func() bool {
	const dir = "/sys/devices/system/clocksource/clocksource0/"
	// A file that cannot be read vouches for nothing.
	current, _ := os.ReadFile(dir + "current_clocksource")
	available, _ := os.ReadFile(dir + "available_clocksource")
	return kernelTrustsTSC(string(current), string(available))
})
